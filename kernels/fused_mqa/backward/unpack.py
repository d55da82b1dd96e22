"""Makes a gradient of its sums, which lie in tiles of 64 rows in the order of the registers that made them."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.backward.preprocess import TILE
from fused_mqa.call.problem import Problem
from fused_mqa.common import rows
from fused_mqa.common.launcher import kernel
from fused_mqa.common.primitives import narrow
from fused_mqa.common.sequences import Batch, Tables, tables_of
from fused_mqa.common.tensors import View, row_starts, strided


@dataclass(frozen=True)
class Layout:
    """A tile [row, column] lies in memory as `tile.reshape(layout.shape).permute(layout.order)`."""

    shape: tuple[int, ...]
    order: tuple[int, ...]


@triton.jit(do_not_specialize=[*rows.SIZES, "shares"])
def unpack_kernel(
    sums: tl.tensor, written: tl.tensor, gradient: View, gain: tl.tensor, tables: Tables, count: tl.tensor,
    q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, shares: tl.tensor, of_queries: tl.constexpr,
    slot_rows: tl.constexpr, width: tl.constexpr, dim: tl.constexpr, layout: tl.constexpr,
) -> None:  # fmt: skip
    """Each of the gradient's heads has so many `shares` among the sums'. A tile that is not `written` counts as 0.

    `layout` is the inverse of the tiles'.
    """
    tile, head, tiles = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.num_programs(0) // heads
    per_slot: tl.constexpr = slot_rows // TILE
    _, span, first, _ = rows.piece(Batch(tables, count, q_rows, k_rows), tile // per_slot, slot_rows, of_queries)
    x = tl.zeros([TILE * dim], tl.float32)
    for share in range(head * shares, (head + 1) * shares):
        at = (tiles * share + tile).to(tl.int64)
        exists = True if written is None else tl.load(written + at) != 0
        x += tl.load(sums + at * (TILE * dim) + tl.arange(0, TILE * dim), exists, other=0.0)
    x = narrow(x * gain, gradient.data.dtype.element_ty)
    x = x.reshape(layout.shape).permute(layout.order).reshape(TILE, dim)
    token, column = first + tile % per_slot * TILE + tl.arange(0, TILE), tl.arange(0, dim)[None, :]
    tl.store(row_starts(gradient, span, token, head) + column, x, (token < span.length)[:, None] & (column < width))


def unpack(
    problem: Problem, sums: Tensor, layout: Layout, gradient: Tensor, block_k: int = 0, shares: int = 1,
    written: Tensor | None = None,
) -> None:  # fmt: skip
    """`gradient` is dK or dV, in slots of `block_k` keys, or without that dQ, which still lacks the softmax's scale."""
    slot_rows, (_, _, heads, width) = block_k or TILE.value, gradient.shape
    slots, gain = (
        (problem.k_slots(block_k), 1.0) if block_k else (problem.q_slots(slot_rows), problem.options.softmax_scale)
    )
    shape = tuple(layout.shape[axis] for axis in layout.order)
    order = tuple(map(layout.order.index, range(len(shape))))
    kernel(unpack_kernel, not block_k, slot_rows, width, problem.tile_dim, Layout(shape, order))[
        (slots * slot_rows // TILE.value * heads,)
    ](sums, written, strided(gradient), gain, tables_of(problem), *problem.sizes, heads, shares)
