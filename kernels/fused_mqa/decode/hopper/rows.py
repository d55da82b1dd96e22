"""What is done once for a piece's query rows: making an operand of them, and turning their output back."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from fused_mqa.common.addressing import View, element_pointers, row_offsets
from fused_mqa.common.primitives import LOG2_E, reciprocal
from fused_mqa.decode import pieces
from fused_mqa.decode.arguments import Destinations, Factors, Sizes, Walk
from fused_mqa.decode.hopper import ring
from fused_mqa.decode.hopper.ring import DIM
from fused_mqa.decode.pieces import RowTile, Share
from fused_mqa.decode.scheduler import Extent
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import boxes
from fused_mqa.sm90.compat import async_load, barrier

_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_TOTALS = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


class Queries(NamedTuple):
    """A row's score is `(operand x codes x unit + middle) x K's step`."""

    operand: gl.shared_memory_descriptor
    unit: gl.tensor
    middle: gl.tensor
    shift: gl.tensor
    """Its score of the keys' centre, which a softcap, a sink and the LSE notice."""


@gluon.jit
def load_queries(
    q: View, factors: Factors, row_tile: RowTile, walk: Walk, layout: gl.constexpr, spec: gl.constexpr
) -> Queries:
    K: gl.constexpr = spec.format.keys
    PARTS: gl.constexpr = K.parts
    ROWS: gl.constexpr = spec.block_q
    span, dims = walk.extent.queries, gl.arange(0, DIM, gl.SliceLayout(0, _ROWS))
    tokens, heads = pieces.rows_of(row_tile, gl.arange(0, ROWS, gl.SliceLayout(1, _ROWS)), spec)
    pointers = element_pointers(q, row_offsets(q, span.entry, span.start + tokens, heads), dims)
    x = gl.load(pointers, (tokens < span.length)[:, None], other=0.0).to(gl.float32)
    x *= factors.scale / factors.softcap if spec.softcap else factors.scale * LOG2_E
    gains, shrink = gl.zeros([1, DIM], gl.float32, _ROWS), gl.zeros([1, DIM], gl.float32, _ROWS)
    for part in gl.static_range(PARTS):
        is_part = dims[None, :] // (DIM // PARTS) == part
        gains, shrink = gl.where(is_part, K.gains[part], gains), gl.where(is_part, 1 / K.gains[part], shrink)
    unit = words.unit_of(gl.abs(x))
    rounded = (x * reciprocal(unit) * shrink).to(gl.float16)
    operand = boxes.matrices(1, ROWS, DIM, gl.float16).index(0)
    operand.store(rounded)
    fence_async_shared()
    unit, shift = gl.max(unit, 1), gl.zeros([ROWS], gl.float32, layout)
    middle = gl.sum(rounded.to(gl.float32) * gains, 1) * unit * -K.middle
    if factors.centre is not None:
        shift = gl.convert_layout(gl.sum(x * gl.load(factors.centre + walk.kv_head * DIM + dims[None, :]), 1), layout)
    unit, middle = gl.convert_layout(unit * (1 / words.UNIT), layout), gl.convert_layout(middle, layout)
    return Queries(operand.permute((1, 0)), unit, middle, shift)


@gluon.jit
def _fetch_rotation(hadamard: gl.tensor) -> gl.shared_memory_descriptor:
    matrix = boxes.matrices(1, DIM, DIM, hadamard.dtype.element_ty).index(0)
    dims, columns = gl.arange(0, DIM, gl.SliceLayout(1, _ROWS)), gl.arange(0, DIM, gl.SliceLayout(0, _ROWS))
    async_load(matrix, hadamard + dims[:, None] * DIM + columns[None, :])
    async_copy.commit_group()
    return matrix


@gluon.jit
def _turned_back(sums: gl.tensor, matrix: gl.shared_memory_descriptor) -> gl.tensor:
    """That is linear, so a partial result can have it done."""
    rotated = ring.in_order(sums)
    if matrix.dtype == gl.float16:
        unit = words.unit_of(gl.abs(rotated))
        rotated *= reciprocal(unit)
    operand = boxes.matrices(1, sums.shape[1], DIM, matrix.dtype).index(0)
    operand.store(rotated.to(matrix.dtype))
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()
    out = warpgroup_mma(matrix, operand.permute((1, 0)), sums, use_acc=False)
    if matrix.dtype == gl.float16:
        out *= gl.convert_layout(gl.max(unit, 1), gl.SliceLayout(0, sums.type.layout), assert_trivial=True)[None, :]
    return gl.permute(out, (1, 0))


@gluon.jit
def finish(
    sums: gl.tensor, totals: gl.tensor, top: gl.tensor, factors: Factors, results: Destinations, sizes: Sizes,
    row_tile: RowTile, extent: Extent, share: Share, spec: gl.constexpr,
) -> None:  # fmt: skip
    """Stores the rows whose weights, relative to `top`, give these `sums` of `ring.values` and add up to `totals`."""
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, _ROWS)
    matrix = None if factors.hadamard is None else _fetch_rotation(factors.hadamard)
    total = gl.sum(gl.convert_layout(gl.permute(totals, (1, 0)), _TOTALS), 1)
    total = gl.convert_layout(total, EACH_ROW, assert_trivial=True)
    divisor = gl.where(total == 0, 1, total)
    lse = gl.where(total == 0, float("-inf"), gl.convert_layout(top, EACH_ROW) + gl.log2(divisor))
    out = gl.convert_layout(ring.in_order(sums) if matrix is None else _turned_back(sums, matrix), _ROWS)
    out = words.saturated(out * (spec.gain / ring.LEVEL_UNIT / divisor)[:, None], results.out.dtype.element_ty)
    tokens, heads = pieces.rows_of(row_tile, gl.arange(0, spec.block_q, EACH_ROW), spec)
    dims = gl.arange(0, DIM, gl.SliceLayout(0, _ROWS))
    pieces.store(out, lse, factors, results, sizes, extent.queries, share, tokens, heads, dims, spec)
