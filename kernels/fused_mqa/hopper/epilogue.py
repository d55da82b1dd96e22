"""Normalises a warpgroup's rows and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fused_mqa.fp8.codes import LOG2_GAIN
from fused_mqa.hopper import boxes, eight_bit, softmax
from fused_mqa.hopper.arguments import Results
from fused_mqa.hopper.compat import barrier
from fused_mqa.hopper.eight_bit import Scales
from fused_mqa.hopper.softmax import Sums
from fused_mqa.hopper.tiles import Shape, Tile
from fused_mqa.primitives import LN_2


@gluon.jit
def row_offsets(
    tile: Tile, shape: Shape, q_rows: gl.tensor, layout: gl.constexpr, me: gl.constexpr, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each row's place in an [entry, head, row] tensor, and whether the row exists."""
    row = me * 64 + gl.arange(0, 64, layout)
    tokens, head = tile.token + row // spec.packed_heads, tile.head + row % spec.packed_heads
    offsets = (tile.q_entry.to(gl.int64) * shape.heads + head) * q_rows + tile.q_start + tokens
    return offsets, (tokens >= 0) & (tokens < tile.q_len)


@gluon.jit
def _store_columns(
    x: gl.tensor, results: Results, staging: gl.shared_memory_descriptor, tile: Tile, token: gl.tensor, at: gl.constexpr
) -> None:
    tma.store_wait(0)
    barrier()
    staging.store(x)
    fence_async_shared()
    barrier()
    boxes.store(results.out, tile.q_entry, tile.q_start + token, tile.q_start + tile.q_len, tile.head, at, staging)


@gluon.jit
def finish(
    sums: Sums,
    tile: Tile,
    shape: Shape,
    results: Results,
    staging: gl.shared_memory_descriptor,
    scales: Scales,
    me: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    if spec.fp8:
        v_scale = gl.load(scales.v + tile.kv_head)
        out, total = eight_bit.both_levels(sums, staging, spec)
    else:
        v_scale, out, total = 1.0, sums.out, softmax.row_totals(sums, spec)
    out = (out * softmax.by_row(gl.where(total == 0, 0.0, v_scale / total), out)).to(staging.dtype)
    # A warpgroup before its sequence's start has a box that lies wholly past the end.
    token = tile.token + me * (64 // spec.packed_heads)
    token = gl.where(token < 0, tile.q_len, token)
    if spec.out_columns == spec.dim:
        _store_columns(out, results, staging, tile, token, 0)
    else:
        left, right = gl.split(out.reshape([64, 2, spec.out_columns]).permute([0, 2, 1]))
        _store_columns(left, results, staging, tile, token, 0)
        _store_columns(right, results, staging, tile, token, spec.out_columns)

    if results.lse is not None:
        rows: gl.constexpr = total.type.layout
        offsets, exists = row_offsets(tile, shape, results.q_rows, rows, me, spec)
        lse = (sums.reference + gl.log2(total) - (LOG2_GAIN if spec.fp8 else 0.0)) * LN_2
        if spec.fp8:
            lse += gl.load(scales.q_shift + offsets, mask=exists)
        gl.store(results.lse + offsets, lse, mask=exists)
