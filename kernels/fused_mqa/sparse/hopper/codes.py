"""The keys of the kernel for few heads: two blocks in shared memory, which stay codes until a product needs them.

The L1 and shared memory have one pipe between them, which limits the kernel. Widening the codes on their way in would
use it twice as much.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fused_mqa.sm90 import ptx
from fused_mqa.sm90.compat import async_load
from fused_mqa.sparse.arguments import Keys
from fused_mqa.sparse.hopper.operands import COPY, GROUPS, KEYS, SHARED, Share, is_key, key_rows

_COPY_SCALES = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
# Each thread gets all four scales of the two keys whose scores it holds.
_SCALES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )
)
_WIDEN = gl.constexpr(
    "{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0xA280; prmt.b32 b, $2, 0, 0xB391; shl.b32 a, a, 4; shl.b32 b, b, 4; "
    "and.b32 $0, a, 0x87F087F0; and.b32 $1, b, 0x87F087F0; }"
)


class Ring(NamedTuple):
    codes: tuple  # for each group, [2, keys, 64] pairs of codes
    rope: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    indices: gl.shared_memory_descriptor  # of those two blocks, and of the next two


@gluon.jit
def allocate() -> Ring:
    codes = ()
    for _ in gl.static_range(GROUPS):
        codes += (gl.allocate_shared_memory(gl.int16, [2, KEYS, 64], SHARED),)  # type: ignore[assignment]
    rope = gl.allocate_shared_memory(gl.int16, [2, KEYS, 64], SHARED)
    scales = gl.allocate_shared_memory(gl.int32, [2, KEYS, 4], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    indices = gl.allocate_shared_memory(gl.int32, [4, KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(codes, rope, scales, indices)


@gluon.jit
def indices_of(ring: Ring, share: Share, block: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Past the share's end they are -1."""
    is_listed = block * KEYS + gl.arange(0, KEYS, LAYOUT) < share.count
    return gl.where(is_listed, ring.indices.index(block & 3).load(LAYOUT), -1)


@gluon.jit
def gather(ring: Ring, block: gl.tensor, keys: Keys, share: Share, chosen: gl.tensor, spec: gl.constexpr) -> None:
    """Starts the copies of one block, as one group. The row of an index that is no key is filled with zeros.

    The indices of the block after next come with it. An SM's loads return in order, so a plain load of those would
    wait for the following block too.
    """
    stage, places = block & 1, (block + 2) * KEYS + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
    async_load(ring.indices.index(block + 2 & 3), share.indices + places, places < share.count)
    rows, exists = key_rows(keys, chosen, spec.page_size), is_key(share, chosen)
    pairs = rows.to(gl.pointer_type(gl.int16))[:, None] + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :]
    for group in gl.static_range(GROUPS):
        async_load(ring.codes[group].index(stage), pairs + 64 * group, exists[:, None])
    async_load(ring.rope.index(stage), pairs + 264, exists[:, None])
    ROWS: gl.constexpr = gl.SliceLayout(1, _COPY_SCALES)
    words = gl.multiple_of(gl.convert_layout(rows, ROWS), 16).to(gl.pointer_type(gl.int32))[:, None]
    scales = words + 128 + gl.arange(0, 4, gl.SliceLayout(0, _COPY_SCALES))[None, :]
    async_load(ring.scales.index(stage), scales, gl.convert_layout(exists, ROWS)[:, None])
    async_copy.commit_group()


@gluon.jit
def widen(pairs: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The even columns and the odd ones. Each is a bfloat16 of 2**-120 times its code."""
    return gl.inline_asm_elementwise(_WIDEN, "=r,=r,r", [pairs], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2)


@gluon.jit
def to_halves(pairs: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The even pairs of columns and the odd ones, in float16. That takes a third of `widen`'s work, and keeps a NaN."""
    code: gl.constexpr = ptx.widen_quad(True)
    return gl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2)


@gluon.jit
def load_scales(ring: Ring, stage: gl.tensor, SCORES: gl.constexpr) -> tuple:
    """For each group, its scales as a column beside scores of that layout."""
    scales = ring.scales.index(stage).load(_SCALES).to(gl.float32, bitcast=True)
    even, odd = gl.split(scales.reshape([KEYS, 2, 2]))
    halves, columns = (gl.split(even), gl.split(odd)), ()
    for group in gl.static_range(GROUPS):
        column = gl.convert_layout(halves[group % 2][group // 2], gl.SliceLayout(1, SCORES), assert_trivial=True)
        columns += (column[:, None],)  # type: ignore[assignment]
    return columns
