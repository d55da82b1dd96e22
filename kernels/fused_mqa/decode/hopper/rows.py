"""What is done once for a piece's query rows: making an operand of them, and turning their output back."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from fused_mqa.common.primitives import reciprocal
from fused_mqa.common.sequences import Span
from fused_mqa.common.tensors import Cache, View, row_offsets
from fused_mqa.decode import pieces
from fused_mqa.decode.arguments import Factors, Walk
from fused_mqa.decode.hopper import ring
from fused_mqa.decode.hopper.ring import DIM
from fused_mqa.decode.pieces import RowTile
from fused_mqa.formats import centre
from fused_mqa.formats.cache import SCALE_UNIT
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import boxes
from fused_mqa.sm90.compat import async_load, barrier
from fused_mqa.split.arguments import Destinations, Sizes
from fused_mqa.split.results import store
from fused_mqa.split.scheduler import Piece

BY_ROW = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
COLUMNS = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
_TOTALS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


class Queries(NamedTuple):
    """A row's score is `(operand x codes x unit + middle) x K's scale`."""

    operand: gl.shared_memory_descriptor
    unit: gl.tensor
    middle: gl.tensor
    shift: gl.tensor
    """Its score of the keys' centre."""


@gluon.jit
def fetch_rotation(hadamard: gl.tensor) -> gl.shared_memory_descriptor:
    """Starts to copy it, as one group."""
    matrix = boxes.matrices(1, DIM, DIM, hadamard.dtype.element_ty).index(0)
    dims, columns = gl.arange(0, DIM, gl.SliceLayout(1, BY_ROW)), gl.arange(0, DIM, gl.SliceLayout(0, BY_ROW))
    async_load(matrix, hadamard + dims[:, None] * DIM + columns[None, :])
    async_copy.commit_group()
    return matrix


@gluon.jit
def read(q: View, row_tile: RowTile, span: Span, layout: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """[dim, row]"""
    tokens, heads = pieces.rows_of(row_tile, gl.arange(0, spec.block_q, gl.SliceLayout(0, layout)), spec)
    dims = gl.arange(0, DIM, gl.SliceLayout(1, layout))[:, None].to(gl.int64)
    pointers = q.data + row_offsets(q, span.entry, span.start + tokens, heads)[None, :] + dims * q.stride_dim
    return gl.load(pointers, (tokens < span.length)[None, :], other=0.0)


@gluon.jit
def _product(matrix: gl.shared_memory_descriptor, x: gl.tensor, layout: gl.constexpr, LATER: gl.constexpr) -> gl.tensor:
    """Of the rotation, after which `LATER` groups of copies were started, and [dim, row]."""
    operand = boxes.matrices(1, x.shape[1], DIM, matrix.dtype).index(0).permute((1, 0))
    operand.store(x.to(matrix.dtype))
    async_copy.wait_group(LATER)
    fence_async_shared()
    barrier()
    return warpgroup_mma(matrix, operand, gl.zeros(x.shape, gl.float32, layout), use_acc=False)


@gluon.jit
def as_operand(
    x: gl.tensor, cache: Cache, factors: Factors, walk: Walk, layout: gl.constexpr, spec: gl.constexpr
) -> Queries:
    """Of the rows that `read` gave. `layout` is that of the products."""
    K: gl.constexpr = spec.format.keys
    PARTS: gl.constexpr = K.parts
    STAGES: gl.constexpr = spec.stages
    scale = factors.scores.scale
    if spec.hadamard_q:
        x = _product(factors.hadamard.permute((1, 0)), x, layout, STAGES) * (scale * spec.gain)
    else:
        x = x.to(gl.float32) * scale
    dims = gl.arange(0, DIM, gl.SliceLayout(1, layout))[:, None]
    gains = gl.zeros([DIM, 1], gl.float32, layout)
    for part in gl.static_range(PARTS):
        gains = gl.where(dims // (DIM // PARTS) == part, K.gains[part], gains)
    unit = words.unit_of(gl.abs(x), 0)
    rounded = (x * reciprocal(unit) * reciprocal(gains)).to(gl.float16)
    operand = boxes.matrices(1, spec.block_q, DIM, gl.float16).index(0).permute((1, 0))
    operand.store(ring.transposed_dims(rounded, 2) if K.is_e4m3 else rounded)
    fence_async_shared()
    middle = gl.sum(rounded.to(gl.float32) * gains, 0, keep_dims=True) * unit * -K.middle
    shift = gl.zeros([x.shape[1]], gl.float32, gl.SliceLayout(0, layout))
    if factors.centres is not None:
        own = centre.of_row(factors.centres, cache.k, walk.row, walk.kv_head, spec.kv_heads, DIM)
        shift = gl.sum(x * gl.load(own + dims).to(gl.float32), 0)
    return Queries(operand, unit * (SCALE_UNIT if K.is_e4m3 else 1 / words.UNIT), middle, shift)


@gluon.jit
def _undo_hadamard(sums: gl.tensor, matrix: gl.shared_memory_descriptor) -> gl.tensor:
    """That is linear, so a partial result can have it done."""
    layout: gl.constexpr = sums.type.layout
    if matrix.dtype == gl.float16:
        unit = words.unit_of(gl.abs(sums), 0)
        out = _product(matrix, ring.in_order(sums * reciprocal(unit)), layout, 0) * unit
    else:
        out = _product(matrix, ring.in_order(sums), layout, 0)
    return out


@gluon.jit
def finish(
    sums: gl.tensor, totals: gl.tensor, top: gl.tensor, factors: Factors, results: Destinations, sizes: Sizes,
    row_tile: RowTile, piece: Piece, spec: gl.constexpr,
) -> None:  # fmt: skip
    """Stores the rows whose weights, relative to `top`, give these `sums` of `ring.values` and add up to `totals`."""
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, BY_ROW)
    total = gl.sum(gl.convert_layout(gl.permute(totals, (1, 0)), _TOTALS), 1)
    total = gl.convert_layout(total, EACH_ROW, assert_trivial=True)
    divisor = gl.where(total == 0, 1, total)
    lse = gl.where(total == 0, float("-inf"), gl.convert_layout(top, EACH_ROW) + gl.log2(divisor))
    GAIN: gl.constexpr = SCALE_UNIT if spec.format.values.is_e4m3 else spec.gain / ring.LEVEL_UNIT
    if spec.format.values.is_e4m3:  # such values are not rotated
        out = ring.transposed_dims(ring.in_order(sums), DIM // 2)
    else:
        out = ring.in_order(sums) if factors.hadamard is None else _undo_hadamard(sums, factors.hadamard)
    out = gl.convert_layout(gl.permute(out, (1, 0)), BY_ROW)
    out = words.saturated(out * (GAIN / divisor)[:, None], results.out.dtype.element_ty)
    tokens, heads = pieces.rows_of(row_tile, gl.arange(0, spec.block_q, EACH_ROW), spec)
    dims = gl.arange(0, DIM, gl.SliceLayout(0, BY_ROW))
    store(out, lse, factors.scores, results, piece, tokens, heads, dims, sizes, spec)
