"""The sums of a gradient, in tiles of 64 rows, and the kernel that makes the gradient of them.

A tile lies in the order of the threads' registers, so that a warp adds 512 bytes in a row. Tiles are [head, slot].
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.backward.preprocess import TILE
from fused_mqa.common import rows
from fused_mqa.common.sequences import Batch, Tables
from fused_mqa.common.tensors import View, row_starts
from fused_mqa.sm90 import ptx


@gluon.jit
def places(x: gl.tensor) -> gl.tensor:
    """Where in its tile each four registers of a product begin."""
    row = gl.arange(0, TILE, gl.SliceLayout(1, x.type.layout))[:, None]
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    thread = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    return thread * 4 + column // 8 * (8 * TILE)


@gluon.jit
def deliver(sums: gl.tensor, tile: gl.tensor, x: gl.tensor) -> None:
    """Adds to float32 sums, or stores a share in 16 bits."""
    pointers = sums + tile.to(gl.int64) * (TILE * x.shape[1]) + places(x)
    if sums.dtype.element_ty == gl.float32:
        ptx.add_quads(pointers, x)
    else:
        ptx.store_quads(pointers, x)


@triton.jit(do_not_specialize=[*rows.SIZES, "shares"])
def unpack_kernel(
    sums: tl.tensor, written: tl.tensor, gradient: View, gain: tl.tensor, tables: Tables, count: tl.tensor,
    q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, shares: tl.tensor, of_queries: tl.constexpr,
    slot_rows: tl.constexpr, width: tl.constexpr, dim: tl.constexpr,
) -> None:  # fmt: skip
    """Each of the gradient's heads has so many `shares` among the sums'. A tile that is not `written` counts as 0."""
    tile, head, tiles = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.num_programs(0) // heads
    per_slot: tl.constexpr = slot_rows // TILE
    _, span, first, _ = rows.piece(Batch(tables, count, q_rows, k_rows), tile // per_slot, slot_rows, of_queries)
    x = tl.zeros([TILE * dim], tl.float32)
    for share in range(head * shares, (head + 1) * shares):
        at = (share * tiles + tile).to(tl.int64)
        exists = True if written is None else tl.load(written + at) != 0
        x += tl.load(sums + at * (TILE * dim) + tl.arange(0, TILE * dim), exists, other=0.0)
    x = (x * gain).to(gradient.data.dtype.element_ty)
    # A tile is [8 columns, warp, row, pair of columns, 8 rows, column].
    x = x.reshape(dim // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(TILE, dim)
    token, column = first + tile % per_slot * TILE + tl.arange(0, TILE), tl.arange(0, dim)[None, :]
    tl.store(row_starts(gradient, span, token, head) + column, x, (token < span.length)[:, None] & (column < width))
