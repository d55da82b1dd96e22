"""TMA copies of a box of rows, clipped at the end of its sequence.

TMA clips at a tensor's edge only, and a sequence may end anywhere inside its tensor. So a tensor is described as
[wrap, stop, row, head, dim]. `stop` moves to just past the box's last valid row, and a box with `n` of them starts at
2**30 - n on the row axis, whose edge then cuts the rest off: loads give zeros there, whatever the memory holds, and
stores leave it alone. `wrap` takes those 2**30 rows off again by overflowing the 64-bit address. Moving the base back
instead would fault, since a clipped load touches it.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fused_mqa.config import UnsupportedError
from fused_mqa.sm90.compat import descriptor_fields, descriptor_of, reinterpret, tma_load, tma_store

_EDGE_ROWS = 2**30
_EDGE = gl.constexpr(_EDGE_ROWS)
_LONGEST_AXIS = 0x7FFF0000


class Boxes(NamedTuple):
    descriptor: tma.tensor_descriptor
    stride_batch: gl.tensor
    """Steps along `stop` from one batch entry to the next."""
    stride_row: gl.tensor


class Box(NamedTuple):
    """What one copy moves."""

    dtype: torch.dtype
    rows: int
    heads: int
    columns: int


@functools.cache
def _blank(box: Box) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(box.columns * box.dtype.itemsize, 128), 8 * box.dtype.itemsize, rank=5)
    base = torch.empty(0, dtype=box.dtype, device="cpu")
    return TensorDescriptor(base, [1] * 5, [16, 16, 16, 16, 1], [1, 1, *box[1:]], layout)


def describe(x: torch.Tensor, box: Box) -> tuple[TensorDescriptor, int, int]:
    """The fields of the `Boxes` in `x`, which is [entry, row, head, dim]. Missing columns read as zeros."""
    (entries, length, heads, dim), (stride_batch, stride_row, stride_head, _) = x.shape, x.stride()
    # An axis of size 1 may have any stride in PyTorch, but not in TMA.
    strides = stride_batch if entries > 1 else 0, stride_row if length > 1 else dim, stride_head if heads > 1 else dim
    fields, stride_batch, stride_row = _geometry(box, heads, dim, *strides)
    if entries > 1 and entries * stride_batch + length * stride_row >= _LONGEST_AXIS:
        raise UnsupportedError(
            f"a tensor with strides {x.stride()} spans more than TMA can address; make it contiguous"
        )
    return descriptor_of(fields, x), stride_batch, stride_row


@functools.lru_cache(maxsize=256)
def _geometry(
    box: Box, heads: int, dim: int, stride_batch: int, stride_row: int, stride_head: int
) -> tuple[dict[str, Any], int, int]:
    unit = math.gcd(stride_batch, stride_row)
    shape = [_LONGEST_AXIS, _LONGEST_AXIS, _EDGE_ROWS, heads, dim]
    fields = descriptor_fields(_blank(box), shape, [2**34 - stride_row, unit, stride_row, stride_head, 1])
    return fields, stride_batch // unit, stride_row // unit


@gluon.jit
def matrices(
    count: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr, dtype: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Buffers with the swizzle of a `Box` of that many columns."""
    bits: gl.constexpr = dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMASharedLayout(min(columns * bits // 8, 128), bits)
    return gl.allocate_shared_memory(dtype, [count, rows, columns], layout)


@gluon.jit
def allocate(count: gl.constexpr, boxes: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """`count` matrices of (rows x heads) by columns."""
    shape: gl.constexpr = boxes.block_type.shape
    return matrices(count, shape[2] * shape[3], shape[4], boxes.dtype)


@gluon.jit
def _corner(boxes: Boxes, entry: gl.tensor, row: gl.tensor, end: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The box's place along `stop` and along the row axis."""
    rows: gl.constexpr = boxes.descriptor.block_type.shape[2]
    stop = min(row + rows, end)
    return entry * boxes.stride_batch + stop * boxes.stride_row, _EDGE - (stop - row)


@gluon.jit
def _as_box(boxes: tma.tensor_descriptor, buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(buffer, boxes.dtype, boxes.block_type.shape, boxes.layout)


@gluon.jit
def load(
    boxes: Boxes,
    entry: gl.tensor,
    row: gl.tensor,
    end: gl.tensor,
    head: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    tail: gl.shared_memory_descriptor = None,
) -> None:
    """A `tail` takes the columns after the buffer's. A box is then one strip of either."""
    stop, first = _corner(boxes, entry, row, end)
    _expect(full, buffer, tail)
    if tail is None:
        tma_load(boxes.descriptor, [_EDGE, stop, first, head, 0], full, _as_box(boxes.descriptor, buffer))
    else:
        _load_piece(boxes, stop, _EDGE - first, head, buffer, tail, 0, full)


@gluon.jit
def _expect(
    full: gl.shared_memory_descriptor, buffer: gl.shared_memory_descriptor, tail: gl.shared_memory_descriptor
) -> None:
    columns: gl.constexpr = buffer.shape[1] + (0 if tail is None else tail.shape[1])
    mbarrier.expect(full, buffer.shape[0] * columns * buffer.dtype.primitive_bitwidth // 8)


@gluon.jit
def load_pieces(
    boxes: Boxes,
    entries: gl.tensor,
    rows: gl.tensor,
    counts: gl.tensor,
    head: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    tail: gl.shared_memory_descriptor = None,
    column: gl.constexpr = 0,
) -> None:
    """Fills `buffer` from several boxes. Lane i has the place of box i and, unless all are whole, its valid rows."""
    size: gl.constexpr = boxes.descriptor.block_type.shape[2]
    lane = gl.arange(0, 32, entries.type.layout)
    stops = entries * boxes.stride_batch + (rows + (size if counts is None else counts)) * boxes.stride_row
    _expect(full, buffer, tail)
    if counts is None:
        for i in gl.static_range(buffer.shape[0] // size):
            _load_piece(boxes, gl.sum(gl.where(lane == i, stops, 0), 0), size, head, buffer, tail, i, full, column)
    else:
        for j in range(buffer.shape[0] // size):
            stop, count = gl.sum(gl.where(lane == j, stops, 0), 0), gl.sum(gl.where(lane == j, counts, 0), 0)
            _load_piece(boxes, stop, count, head, buffer, tail, j, full, column)


@gluon.jit
def _load_piece(
    boxes: Boxes, stop: gl.tensor, count: gl.tensor, head: gl.tensor, buffer: gl.shared_memory_descriptor,
    tail: gl.shared_memory_descriptor, piece: gl.tensor, full: gl.shared_memory_descriptor, column: gl.constexpr = 0,
) -> None:  # fmt: skip
    _load_strips(boxes, stop, count, head, column, buffer, piece, full)
    if tail is not None:
        _load_strips(boxes, stop, count, head, column + buffer.shape[1], tail, piece, full)


@gluon.jit
def _load_strips(
    boxes: Boxes, stop: gl.tensor, count: gl.tensor, head: gl.tensor, column: gl.constexpr,
    buffer: gl.shared_memory_descriptor, piece: gl.tensor, full: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """A swizzled matrix is stored in strips of 128 bytes, so a box is one copy for each strip."""
    box: gl.constexpr = boxes.descriptor.block_type.shape
    pieces: gl.constexpr = buffer.shape[0] // (box[2] * box[3])
    strips: gl.constexpr = buffer.shape[1] // box[4]
    targets = reinterpret(buffer, buffer.dtype, [strips * pieces, box[2] * box[3], box[4]], buffer.layout)
    for strip in gl.static_range(strips):
        target = _as_box(boxes.descriptor, targets.index(strip * pieces + piece))
        tma_load(boxes.descriptor, [_EDGE, stop, _EDGE - count, head, column + strip * box[4]], full, target)


@gluon.jit
def store(
    boxes: Boxes,
    entry: gl.tensor,
    row: gl.tensor,
    end: gl.tensor,
    head: gl.tensor,
    column: gl.constexpr,
    buffer: gl.shared_memory_descriptor,
) -> None:
    stop, first = _corner(boxes, entry, row, end)
    tma_store(boxes.descriptor, [_EDGE, stop, first, head, column], _as_box(boxes.descriptor, buffer))
