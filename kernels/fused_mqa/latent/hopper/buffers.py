"""The kernel's shared memory, which is all that an SM has.

A block of 64 keys fills four of `latents`' eleven slots, and one of the three stages of everything else:

    latents    | block n         | block n + 1     | block n + 2 |
    ropes      | n | n + 1 | n + 2 |

So block n + 3 is complete only once all of block n's slots have been freed. That frees the block's stage too, which
needs no barrier of its own. Blocks are counted through all of a program's pieces, as uint32.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fused_mqa.sm90 import boxes, ptx
from fused_mqa.sm90.pipeline import Ring, make_ring

ROWS, KEYS = gl.constexpr(64), gl.constexpr(64)
SLOT_COLUMNS, ROPE_COLUMNS = gl.constexpr(128), gl.constexpr(64)
BLOCK_SLOTS, _SLOTS, STAGES = gl.constexpr(4), gl.constexpr(11), gl.constexpr(3)
# The numbers of the raw barriers, after those that free the slots.
_FACTORS_FREE, _WEIGHED = gl.constexpr(11), gl.constexpr(12)


class Buffers(NamedTuple):
    latents: Ring
    ropes: Ring
    """A block's weights overwrite its RoPE columns."""
    decays: gl.shared_memory_descriptor
    """For each stage, what the output must be multiplied by before those weights are added."""
    factors: Ring
    """For each piece, what normalises its output."""
    q_last: gl.shared_memory_descriptor
    """The columns of Q that registers have no room for."""
    q_rope: gl.shared_memory_descriptor


@gluon.jit
def _stages(buffers: gl.shared_memory_descriptor) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        ptx.raw_init(_WEIGHED + stage, 4)
    return Ring(buffers, full, 0)


@gluon.jit
def _row_values(count: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [count, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def allocate(dtype: gl.constexpr) -> Buffers:
    latents = make_ring(boxes.matrices(_SLOTS, KEYS, SLOT_COLUMNS, dtype), 0, 1)
    ropes = boxes.matrices(STAGES, KEYS, ROPE_COLUMNS, dtype)
    q_last, q_rope = boxes.matrices(1, ROWS, SLOT_COLUMNS, dtype), boxes.matrices(1, ROWS, ROPE_COLUMNS, dtype)
    factors = make_ring(_row_values(1), _FACTORS_FREE, 2)
    return Buffers(latents, _stages(ropes), _row_values(STAGES), factors, q_last, q_rope)


@gluon.jit
def stage_of(n: gl.tensor) -> gl.tensor:
    return (n % STAGES).to(gl.int32)


@gluon.jit
def announce_weights(n: gl.tensor, when: gl.tensor = True) -> None:
    """Each warp does, for its own rows."""
    ptx.raw_arrive(_WEIGHED + stage_of(n), when)


@gluon.jit
def await_weights(buffers: Buffers, n: gl.tensor) -> gl.shared_memory_descriptor:
    ptx.raw_wait(_WEIGHED + stage_of(n), n // STAGES & 1)
    return buffers.ropes.buffers.index(stage_of(n))
