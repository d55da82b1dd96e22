"""The backward kernel's shared memory, and the barriers that pass it from role to role.

    producer --K, V, Q, dO--> consumers --dS--> a step's owner --dQ, in an outbox--> its adder --> sums

A thread block counts its steps across jobs. Step n belongs to consumer n % 2 and to adder n % 2.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from fused_mqa.backward.preprocess import TILE
from fused_mqa.sm90 import boxes, mailbox, pipeline, ptx
from fused_mqa.sm90.pipeline import Ring

# Raw barriers, one for each owner: dS is written, and read; the outbox is filled, and free for this owner.
SCORES_FULL, SCORES_FREE, OUTBOX_FULL, OUTBOX_FREE = map(gl.constexpr, (8, 10, 12, 14))


class Buffers(NamedTuple):
    jobs: Ring
    k: Ring
    """A slot for each consumer's half of the block. `v` goes with it."""
    v: gl.shared_memory_descriptor
    q: Ring
    """`d_out` and two rows of `stats` go with each slot."""
    d_out: gl.shared_memory_descriptor
    stats: gl.shared_memory_descriptor
    d_scores: gl.shared_memory_descriptor
    """[owner, half of the keys]"""


@gluon.constexpr_function
def outboxes(dim: int) -> int:
    """Where there is room, each owner has its own, and need not wait until the other's dQ has been sent."""
    return 2 if dim <= 64 else 1


@gluon.constexpr_function
def outbox_start(owner: int, dim: int) -> int:
    """In floats."""
    return owner % outboxes(dim) * TILE.value * dim


@gluon.jit
def allocate(rows: tma.tensor_descriptor, stats: tma.tensor_descriptor) -> Buffers:
    dim: gl.constexpr = rows.block_type.shape[4]
    stages: gl.constexpr = 4 if dim <= 64 else 3
    ptx.declare()
    ptx.declare_outbox(outboxes(dim) * TILE * dim)
    for owner in gl.static_range(2):
        ptx.raw_init(SCORES_FULL + owner, 8)
        ptx.raw_init(SCORES_FREE + owner, 4)
        ptx.raw_init(OUTBOX_FULL + owner, 4)
        ptx.raw_init(OUTBOX_FREE + owner, 1)
    return Buffers(
        pipeline.make_ring(mailbox.allocate(1, 16), 0, 2, lone_warps=2),
        pipeline.make_ring(boxes.allocate(2, rows), 2, 2, loads=2),
        boxes.allocate(2, rows),
        pipeline.make_ring(boxes.allocate(stages, rows), 4, 2, loads=3),
        boxes.allocate(stages, rows),
        gl.allocate_shared_memory(gl.float32, [2 * stages, TILE], stats.layout),
        boxes.matrices(4, TILE, TILE, rows.dtype),
    )


@gluon.jit
def phase_of(step: gl.tensor) -> gl.tensor:
    """Of the barriers that each owner has."""
    return (step >> 1 & 1).to(gl.int32)
