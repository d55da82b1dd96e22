"""Gradients in plain Triton. One kernel owns blocks of keys and another tiles of queries, so neither needs atomics."""

import torch
import triton
import triton.language as tl

from fused_mqa.backward.preprocess import TILE, first_tile, shared_arguments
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
# The rows that a program owns, the rows of each step, the warps and the stages: for each width, with the shared memory
# of an H100, of an A100 and of the others, which have 99 KiB. Larger tiles would spill.
_TILES = {
    64: ((128, 64, 4, 3), (128, 32, 4, 3), (128, 16, 4, 3)),
    128: ((128, 64, 8, 3), (128, 32, 8, 3), (128, 16, 8, 3)),
    256: ((64, 32, 8, 3), (64, 64, 8, 2), (32, 32, 4, 3)),
    512: ((16, 32, 8, 2), (16, 32, 8, 2), (16, 32, 8, 2)),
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
    q: View, k: View, v: View, d_out: View, stats: tl.tensor, d_k: View, d_v: View, tables: Tables,
    scores: Scores, gain: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, left: tl.tensor, right: tl.tensor, slots: tl.tensor, owned: tl.constexpr,
    step: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, out_dim: tl.constexpr,
    hopper: tl.constexpr, window: tl.constexpr, mask: tl.constexpr,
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
    _store(d_k, keys, key, head, k_sum * gain, head_dim)
    _store(d_v, keys, key, head, v_sum, v_dim)


@triton.jit(do_not_specialize=_SIZES)
def query_gradients_kernel(
    q: View, k: View, v: View, d_out: View, stats: tl.tensor, d_q: View, tables: Tables,
    scores: Scores, gain: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, left: tl.tensor, right: tl.tensor, slots: tl.tensor, owned: tl.constexpr,
    step: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, out_dim: tl.constexpr,
    hopper: tl.constexpr, window: tl.constexpr, mask: tl.constexpr,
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


def launch(
    problem: Problem, d_out: torch.Tensor, stats: torch.Tensor, targets: tuple[torch.Tensor, ...], hopper: bool
) -> None:
    """`targets` is (d_q,) or (d_k, d_v). With `hopper`, logits are rounded as in that path's forward pass."""
    of_queries = len(targets) == 1
    owned, step, warps, stages = _tiles(problem, of_queries)
    kernel(
        query_gradients_kernel if of_queries else key_gradients_kernel,
        *(owned, step, problem.head_dim, problem.v_dim, problem.tile_dim, padded_dim(problem.v_dim)),
        *(hopper, problem.has_left_edge, problem.mask),
        num_warps=warps,
        num_stages=stages,
    )[((problem.q_slots(owned) if of_queries else problem.k_slots(owned)) * problem.heads,)](
        *map(strided, (problem.q, problem.k, problem.v, d_out)),
        stats,
        *map(strided, targets),
        *shared_arguments(problem),
    )


def _tiles(problem: Problem, of_queries: bool) -> tuple[int, int, int, int]:
    kib = devices.limits(problem.q.device).shared_bytes >> 10
    is_plain = not (problem.has_left_edge or problem.options.softcap)  # each takes registers
    return _TILES[problem.tile_dim][0 if kib >= 227 else 1 if kib >= 163 and is_plain else 2]
