"""Normalises a warpgroup's rows and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fused_mqa.common.primitives import LN_2, LOG2_E
from fused_mqa.common.scores import Scores, with_sink
from fused_mqa.formats.codes import LOG2_GAIN
from fused_mqa.formats.operands import load_factor
from fused_mqa.prefill.hopper import fp8, gathered, scheduler, softmax
from fused_mqa.prefill.hopper.arguments import Outputs
from fused_mqa.prefill.hopper.fp8 import Scales
from fused_mqa.prefill.hopper.merge import ROOM
from fused_mqa.prefill.hopper.scheduler import Shape, Tile
from fused_mqa.prefill.hopper.softmax import Sums
from fused_mqa.sm90 import boxes
from fused_mqa.sm90.compat import barrier


@gluon.jit
def row_offsets(
    tile: Tile, shape: Shape, q_rows: gl.tensor, layout: gl.constexpr, warpgroup: gl.constexpr, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each row's place in an [entry, head, row] tensor, and whether the row exists."""
    token, head, exists = scheduler.rows_of(tile, warpgroup * 64 + gl.arange(0, 64, layout), spec)
    return (tile.q_entry.to(gl.int64) * shape.heads + head) * q_rows + tile.q_start + token, exists


@gluon.jit
def _store_columns(
    x: gl.tensor, outputs: Outputs, staging: gl.shared_memory_descriptor, tile: Tile, at: gl.constexpr,
    warpgroup: gl.constexpr, spec: gl.constexpr,
) -> None:  # fmt: skip
    tma.store_wait(0)
    barrier()
    staging.store(x)
    if spec.gathers:
        gathered.store(outputs.out, tile, at, staging, warpgroup, spec)
    else:
        fence_async_shared()
        barrier()
        # A warpgroup before its sequence's start has a box that lies wholly past the end.
        row = tile.row + warpgroup * 64
        token = gl.where(row < 0, tile.q_len, scheduler.token_of(row, spec))
        boxes.store(outputs.out, tile.q_entry, tile.q_start + token, tile.q_start + tile.q_len, tile.head, at, staging)


@gluon.jit
def _store_partial(
    out: gl.tensor,
    factor: gl.tensor,
    lse: gl.tensor,
    tile: Tile,
    partials: gl.tensor,
    warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    row = warpgroup * 64 + gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))
    _, _, exists = scheduler.rows_of(tile, row, spec)
    place, column = tile.partial + tile.row + row, gl.arange(0, spec.out_dim, gl.SliceLayout(0, out.type.layout))
    gl.store(partials + (place * spec.out_dim)[:, None] + column[None, :], out, exists[:, None])
    pairs = partials + ROOM * spec.out_dim + 2 * place
    gl.store(pairs, gl.convert_layout(lse, row.type.layout, assert_trivial=True), exists)
    gl.store(pairs + 1, gl.convert_layout(factor, row.type.layout, assert_trivial=True), exists)


@gluon.jit
def finish(
    sums: Sums,
    tile: Tile,
    shape: Shape,
    scores: Scores,
    outputs: Outputs,
    staging: gl.shared_memory_descriptor,
    scales: Scales,
    warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    v_scale = 1.0 if scales.v is None else load_factor(scales.v, tile.kv_head, scales.period)
    if spec.fp8:
        out, total = fp8.both_levels(sums, staging, spec)
    else:
        out, total = sums.out, softmax.row_totals(sums, spec)
    rows: gl.constexpr = total.type.layout
    factor = gl.where(total == 0, 0.0, v_scale / total)
    lse = sums.reference + gl.log2(total) - (LOG2_GAIN if spec.fp8 else 0.0)
    offsets, exists = row_offsets(tile, shape, outputs.q_rows, rows, warpgroup, spec)
    if scales.q_shift is not None:
        lse += gl.load(scales.q_shift + offsets, mask=exists) * LOG2_E
    if spec.listed and tile.partial >= 0:
        _store_partial(out, factor, lse, tile, outputs.partials, warpgroup, spec)
    else:
        _, head, _ = scheduler.rows_of(tile, warpgroup * 64 + gl.arange(0, 64, rows), spec)
        factor, lse = with_sink(factor, lse, scores, head)
        result = (out * softmax.by_row(factor, out)).to(staging.dtype)
        if spec.out_columns == spec.out_dim:
            _store_columns(result, outputs, staging, tile, 0, warpgroup, spec)
        else:
            left, right = gl.split(result.reshape([64, 2, spec.out_columns]).permute([0, 2, 1]))
            _store_columns(left, outputs, staging, tile, 0, warpgroup, spec)
            _store_columns(right, outputs, staging, tile, spec.out_columns, warpgroup, spec)
        if outputs.lse is not None:
            gl.store(outputs.lse + offsets, lse * LN_2, mask=exists)
