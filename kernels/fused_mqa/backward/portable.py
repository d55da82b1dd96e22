"""Gradients in plain Triton. One kernel owns blocks of keys; dQ comes from its atomics, or from a second kernel."""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.backward.preprocess import TILE, first_tile, shared_arguments
from fused_mqa.backward.unpack import Layout, unpack
from fused_mqa.call.problem import Problem
from fused_mqa.common import devices, rows, sequences
from fused_mqa.common.launcher import kernel
from fused_mqa.common.mask import (
    earliest_query,
    hide,
    highest_key,
    k_block_range,
    latest_query,
    lowest_key,
    q_block_range,
)
from fused_mqa.common.primitives import dot, narrow
from fused_mqa.common.scores import Scores, logits_and_slope
from fused_mqa.common.sequences import Batch, Span, Tables
from fused_mqa.common.tensors import View, row_starts, strided
from fused_mqa.config import padded_dim

_SIZES = [*rows.SIZES, "group", "left", "right", "slots"]
# For each width, the tiles of the key kernel and of the query kernel: the rows that a program owns, the rows of each
# step, the warps and the stages. Larger ones would spill, or not fit the shared memory that each table is named for.
_H100 = {
    64: ((128, 64, 4, 3), (128, 64, 4, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3)),
    256: ((64, 32, 8, 3), (128, 32, 8, 3)),
    512: ((16, 32, 8, 2), (16, 32, 8, 2)),
}
_A100 = {
    64: ((128, 32, 4, 2), (128, 32, 4, 3)),
    128: ((128, 32, 8, 3), (128, 64, 8, 3)),
    256: ((64, 64, 8, 2), (32, 64, 4, 2)),
    512: _H100[512],
}
_99_KIB = {
    64: ((128, 16, 4, 3), (128, 32, 4, 3)),
    128: ((128, 16, 8, 3), (128, 16, 4, 3)),
    256: ((32, 32, 4, 3), (32, 32, 4, 3)),
    512: _H100[512],
}


@triton.jit
def _load(
    x: View, span: Span, first: tl.tensor, head: tl.tensor, size: tl.constexpr, width: tl.constexpr, dim: tl.constexpr
) -> tl.tensor:
    """`size` rows from `first`."""
    row, column = tl.arange(0, size), tl.arange(0, dim)[None, :]
    if dim > 128:  # no registers are left to keep the rows' addresses from one step to the next
        pointers = row_starts(x, span, first + row, head) + column
    else:
        pointers = row_starts(x, span, row, head) + column + tl.cast(first, tl.int64) * x.stride_row
    return tl.load(pointers, mask=(row < span.length - first)[:, None] & (column < width), other=0.0)


@triton.jit
def _store(x: View, span: Span, token: tl.tensor, head: tl.tensor, value: tl.tensor, width: tl.constexpr) -> None:
    column = tl.arange(0, value.shape[1])[None, :]
    inside = (token < span.length)[:, None] & (column < width)
    tl.store(row_starts(x, span, token, head) + column, narrow(value, x.data.dtype.element_ty), mask=inside)


@triton.jit
def _weights(
    products: tl.tensor, lse: tl.tensor, first: tl.tensor, column: tl.tensor, lowest: tl.tensor, highest: tl.tensor,
    scores: Scores, hopper: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The softmax weights, and the same times their logits' slope.

    A row sees the positions `first + column` from `lowest` to `highest`. Every block is masked, since around a branch
    Triton would give the products different layouts, and spill.
    """
    x, slope = logits_and_slope(products, scores, hopper)
    weights = tl.exp2(hide(x - lse, column, None if lowest is None else lowest - first, highest - first))
    return weights, weights * slope


@triton.jit(do_not_specialize=_SIZES)
def key_gradients_kernel(
    q: View, k: View, v: View, d_out: View, stats: tl.tensor, d_k: View, d_v: View, q_sums: tl.tensor,
    tables: Tables, scores: Scores, gain: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, left: tl.tensor, right: tl.tensor, slots: tl.tensor, owned: tl.constexpr,
    step: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, out_dim: tl.constexpr,
    window: tl.constexpr, mask: tl.constexpr, hopper: tl.constexpr, layout: tl.constexpr,
) -> None:  # fmt: skip
    """What one query head adds to the gradients of `owned` keys. `d_k` and `d_v` have a head for each of q's."""
    batch, blocks = Batch(tables, count, q_rows, k_rows), tl.num_programs(0) // heads
    head = tl.program_id(0) // blocks
    sequence, keys, first, _ = rows.piece(batch, tl.program_id(0) % blocks, owned, False)
    if first >= keys.length:
        return
    queries, key = sequences.queries(batch, sequence), first + tl.arange(0, owned)
    k_block = _load(k, keys, first, head // group, owned, head_dim, dim)
    v_block = _load(v, keys, first, head // group, owned, v_dim, out_dim)
    seen = q_block_range(first, owned, queries.length, keys.length, left, right, mask, step)
    # Positions are negated, so that the bound which only a window has is the lower one, as it is for a query.
    lowest = -latest_query(key, left, mask)[:, None] if window else None
    highest = -tl.where(key < keys.length, earliest_query(key, right, mask), keys.length + TILE)[:, None]
    tile = first_tile(batch, sequence, head, slots).to(tl.int64)
    k_sum, v_sum = tl.zeros([owned, dim], tl.float32), tl.zeros([owned, out_dim], tl.float32)
    for token in range(seen.first * step, seen.stop * step, step):
        q_tile = _load(q, queries, token, head, step, head_dim, dim)
        d_out_tile = _load(d_out, queries, token, head, step, v_dim, out_dim)
        at = stats + (2 * tile + token // TILE) * TILE + token + tl.arange(0, step)
        lse, mean = tl.load(at)[None, :], tl.load(at + TILE)[None, :]
        products, position = dot(k_block, tl.trans(q_tile)), token + keys.length - queries.length
        weights, slopes = _weights(
            products, lse, -position, -tl.arange(0, step)[None, :], lowest, highest, scores, hopper
        )
        v_sum = dot(narrow(weights, q_tile.dtype), d_out_tile, v_sum)
        d_scores = narrow(slopes * (dot(v_block, tl.trans(d_out_tile)) - mean), q_tile.dtype)
        k_sum = dot(d_scores, q_tile, k_sum)
        if q_sums is not None:
            # The warps share out the columns of dQ. Where they share out the other products' rows, it is transposed.
            d_q = tl.trans(dot(tl.trans(k_block), d_scores)) if owned >= dim else dot(tl.trans(d_scores), k_block)
            # Given no wider alignment, Triton has neighbouring threads add to neighbouring sums.
            sums = tl.multiple_of(q_sums + (tile * TILE + token) * dim + tl.arange(0, step * dim), 4)
            tl.atomic_add(sums, d_q.reshape(layout.shape).permute(layout.order).reshape(step * dim), sem="relaxed")
    _store(d_k, keys, key, head, k_sum * gain, head_dim)
    _store(d_v, keys, key, head, v_sum, v_dim)


@triton.jit(do_not_specialize=_SIZES)
def query_gradients_kernel(
    q: View, k: View, v: View, d_out: View, stats: tl.tensor, d_q: View, tables: Tables,
    scores: Scores, gain: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, left: tl.tensor, right: tl.tensor, slots: tl.tensor, owned: tl.constexpr,
    step: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, out_dim: tl.constexpr,
    window: tl.constexpr, mask: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    batch, tiles = Batch(tables, count, q_rows, k_rows), tl.num_programs(0) // heads
    head = tl.program_id(0) // tiles
    # Last tokens first: under a causal mask they take longest.
    sequence, queries, first, offset = rows.piece(batch, tiles - 1 - tl.program_id(0) % tiles, owned, True)
    if first >= queries.length:
        return
    keys, token = sequences.keys(batch, sequence), first + tl.arange(0, owned)
    q_tile = _load(q, queries, first, head, owned, head_dim, dim)
    d_out_tile = _load(d_out, queries, first, head, owned, v_dim, out_dim)
    at = stats + (first_tile(batch, sequence, head, slots).to(tl.int64) * 2 + token // TILE) * TILE + token
    lse = tl.load(at, mask=token < queries.length, other=float("inf"))[:, None]
    mean = tl.load(at + TILE, mask=token < queries.length, other=0.0)[:, None]
    last = tl.minimum(first + owned, queries.length) - 1
    seen = k_block_range(first, last, queries.length, keys.length, left, right, mask, step)
    lowest = lowest_key(token + offset, left, mask)[:, None] if window else None
    highest = tl.minimum(highest_key(token + offset, right, mask), keys.length - 1)[:, None]
    q_sum = tl.zeros([owned, dim], tl.float32)
    for key in range(seen.first * step, seen.stop * step, step):
        k_block = _load(k, keys, key, head // group, step, head_dim, dim)
        v_block = _load(v, keys, key, head // group, step, v_dim, out_dim)
        _, slopes = _weights(
            dot(q_tile, tl.trans(k_block)), lse, key, tl.arange(0, step)[None, :], lowest, highest, scores, hopper
        )
        d_scores = slopes * (dot(d_out_tile, tl.trans(v_block)) - mean)
        q_sum = dot(narrow(d_scores, q_tile.dtype), k_block, q_sum)
    _store(d_q, queries, token, head, q_sum * gain, head_dim)


def adds_d_q(problem: Problem) -> bool:
    """Whether the key kernel also makes dQ, which saves two of seven products. Only an A100's tiles gain by it."""
    return _tiles(problem) is _A100 and problem.tile_dim <= 256 and not problem.options.deterministic


def key_gradients(problem: Problem, d_out: Tensor, stats: Tensor, d_q: Tensor | None, d_k: Tensor, d_v: Tensor) -> None:
    """With `d_q` where `adds_d_q` says so."""
    tiles = owned, step, warps, _ = _tiles(problem)[problem.tile_dim][0]
    dim = problem.tile_dim

    def layout(rows: int) -> Layout:
        """That of the registers of `mma.sync`, which spares dQ a way through shared memory."""
        if owned >= dim:
            return Layout((rows // 8, 4, 2, dim // 16, 2, 8), (0, 4, 2, 3, 5, 1))
        return Layout((rows // 16, 2, 8, dim // 8 // warps, warps, 4, 2), (0, 1, 3, 6, 4, 2, 5))

    sums = None if d_q is None else stats.new_zeros(*stats.shape[:2], TILE.value * dim)
    arguments = stats, strided(d_k), strided(d_v), sums
    _launch(key_gradients_kernel, problem, tiles, problem.k_slots(owned), d_out, arguments, False, layout(step))
    if d_q is not None and sums is not None:
        unpack(problem, sums, layout(TILE.value), d_q)


def query_gradients(problem: Problem, d_out: Tensor, stats: Tensor, d_q: Tensor, hopper: bool) -> None:
    """With `hopper`, logits are rounded as in that path's forward pass."""
    tiles = _tiles(problem)[problem.tile_dim][1]
    _launch(query_gradients_kernel, problem, tiles, problem.q_slots(tiles[0]), d_out, (stats, strided(d_q)), hopper)


def _launch(
    function: Any, problem: Problem, tiles: tuple[int, ...], slots: int, d_out: Tensor, arguments: Any, *constants: Any
) -> None:
    owned, step, warps, stages = tiles
    widths = problem.head_dim, problem.v_dim, problem.tile_dim, padded_dim(problem.v_dim)
    constants = owned, step, *widths, problem.has_left_edge, problem.mask, *constants
    kernel(function, *constants, num_warps=warps, num_stages=stages)[(slots * problem.heads,)](
        *map(strided, (problem.q, problem.k, problem.v, d_out)), *arguments, *shared_arguments(problem)
    )


def _tiles(problem: Problem) -> Mapping[int, tuple[tuple[int, int, int, int], ...]]:
    kib = devices.limits(problem.q.device).shared_bytes >> 10
    is_plain = not (problem.has_left_edge or problem.options.softcap)  # each takes registers
    return _H100 if kib >= 227 else _A100 if kib >= 163 and is_plain else _99_KIB
