"""Moves rows of Q and of the output where a group, such as one of 5 heads, makes them no box for TMA.

The strides of these views count 16 bytes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fused_mqa.common.tensors import View
from fused_mqa.prefill.hopper import scheduler
from fused_mqa.prefill.hopper.arguments import Rings
from fused_mqa.prefill.hopper.scheduler import Tile
from fused_mqa.sm90.compat import async_load, barrier


@gluon.constexpr_function
def _layout(columns: int, bits: int) -> gl.BlockedLayout:
    across = columns * bits // 128
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _pointers(
    x: View, tile: Tile, first: gl.constexpr, columns: gl.constexpr, width: gl.constexpr, warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """To `columns` from `first` of the warpgroup's rows, and which of those exist in a tensor of that `width`."""
    bits: gl.constexpr = x.data.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = _layout(columns, bits)
    token, head, exists = scheduler.rows_of(tile, warpgroup * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout)), spec)
    steps = tile.q_entry.to(gl.int64) * x.stride_batch + (tile.q_start + token).to(gl.int64) * x.stride_row
    steps += head.to(gl.int64) * x.stride_head
    column = first + gl.arange(0, columns, gl.SliceLayout(0, layout))[None, :]
    return x.data + (steps * (128 // bits))[:, None] + column, exists[:, None] & (column < width)


@gluon.jit
def fetch(q: View, tile: Tile, rings: Rings, warpgroup: gl.constexpr, spec: gl.constexpr) -> None:
    """Starts to copy a tile's Q, once the warpgroup has done with the last one."""
    width: gl.constexpr = spec.dim if spec.qk8 and not spec.rotates_q else spec.head_dim
    pointers, inside = _pointers(q, tile, 0, spec.dim, width, warpgroup, spec)
    barrier()
    async_load(rings.q.buffers.index(warpgroup), pointers, inside)
    if spec.tail:
        tail_pointers, tail_inside = _pointers(q, tile, spec.dim, spec.tail, width, warpgroup, spec)
        async_load(rings.q_tail.buffers.index(warpgroup), tail_pointers, tail_inside)
    async_copy.commit_group()


@gluon.jit
def await_fetch() -> None:
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def store(
    out: View, tile: Tile, first: gl.constexpr, buffer: gl.shared_memory_descriptor, warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> None:  # fmt: skip
    pointers, inside = _pointers(out, tile, first, spec.out_columns, spec.v_dim, warpgroup, spec)
    gl.store(pointers, buffer.load(pointers.type.layout), inside)
