"""Gradients in plain Triton. One kernel owns blocks of keys and another tiles of queries, so neither needs atomics."""

import torch
import triton
import triton.language as tl

from fused_mqa.backward.preprocess import TILE, first_tile, shared_arguments
from fused_mqa.call.problem import Problem
from fused_mqa.common import devices, rows, sequences
from fused_mqa.common.launcher import kernel
from fused_mqa.common.mask import hide, highest_key, k_block_range, lowest_key, q_block_range
from fused_mqa.common.primitives import dot, narrow
from fused_mqa.common.scores import Scores, logits_and_slope
from fused_mqa.common.sequences import Batch, Span, Tables
from fused_mqa.common.tensors import View, row_starts, strided
from fused_mqa.config import padded_dim

_SIZES = [*rows.SIZES, "group", "left", "right", "slots"]


@triton.jit
def _load(
    x: View, span: Span, token: tl.tensor, head: tl.tensor, head_dim: tl.constexpr, dim: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, dim)[None, :]
    inside = (token < span.length)[:, None] & (column < head_dim)
    return tl.load(row_starts(x, span, token, head) + column, mask=inside, other=0.0)


@triton.jit
def _store(x: View, span: Span, token: tl.tensor, head: tl.tensor, value: tl.tensor, head_dim: tl.constexpr) -> None:
    column = tl.arange(0, value.shape[1])[None, :]
    inside = (token < span.length)[:, None] & (column < head_dim)
    tl.store(row_starts(x, span, token, head) + column, narrow(value, x.data.dtype.element_ty), mask=inside)


@triton.jit
def _weights(
    products: tl.tensor, lse: tl.tensor, diagonal: tl.tensor, key: tl.tensor, k_len: tl.tensor, masked: tl.tensor,
    scores: Scores, left: tl.tensor, right: tl.tensor, hopper: tl.constexpr, mask: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The softmax weights, and the same times their logits' slope. Queries and keys may lie along either axis."""
    x, slope = logits_and_slope(products, scores, hopper)
    x -= lse
    if masked:
        x = hide(x, key, lowest_key(diagonal, left, mask), tl.minimum(highest_key(diagonal, right, mask), k_len - 1))
    weights = tl.exp2(x)
    return weights, weights * slope


@triton.jit(do_not_specialize=_SIZES)
def key_gradients_kernel(
    q: View, k: View, v: View, d_out: View, stats: tl.tensor, d_k: View, d_v: View, tables: Tables,
    scores: Scores, gain: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, left: tl.tensor, right: tl.tensor, slots: tl.tensor, owned: tl.constexpr,
    step: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, out_dim: tl.constexpr,
    hopper: tl.constexpr, mask: tl.constexpr,
) -> None:  # fmt: skip
    """What one query head adds to the gradients of `owned` keys. `d_k` and `d_v` have a head for each of q's."""
    batch, blocks = Batch(tables, count, q_rows, k_rows), tl.num_programs(0) // heads
    head = tl.program_id(0) // blocks
    sequence, keys, first, _ = rows.piece(batch, tl.program_id(0) % blocks, owned, False)
    if first >= keys.length:
        return
    queries = sequences.queries(batch, sequence)
    key = first + tl.arange(0, owned)
    k_block = _load(k, keys, key, head // group, head_dim, dim)
    v_block = _load(v, keys, key, head // group, v_dim, out_dim)
    seen = q_block_range(first, owned, queries.length, keys.length, left, right, mask, step)
    stats += first_tile(batch, sequence, head, slots).to(tl.int64) * (2 * TILE)
    k_sum, v_sum = tl.zeros([owned, dim], tl.float32), tl.zeros([owned, out_dim], tl.float32)
    for block in range(seen.first, seen.stop):
        token = block * step + tl.arange(0, step)
        q_tile = _load(q, queries, token, head, head_dim, dim)
        d_out_tile = _load(d_out, queries, token, head, v_dim, out_dim)
        at = stats + block * step // TILE * TILE + token
        lse, mean = tl.load(at)[None, :], tl.load(at + TILE)[None, :]
        diagonal, masked = token + keys.length - queries.length, (block < seen.whole_first) | (block >= seen.whole_stop)
        products = dot(k_block, tl.trans(q_tile))
        weights, slopes = _weights(
            products, lse, diagonal[None, :], key[:, None], keys.length, masked, scores, left, right, hopper, mask
        )
        v_sum = dot(narrow(weights, q_tile.dtype), d_out_tile, v_sum)
        d_scores = slopes * (dot(v_block, tl.trans(d_out_tile)) - mean)
        k_sum = dot(narrow(d_scores, q_tile.dtype), q_tile, k_sum)
    _store(d_k, keys, key, head, k_sum * gain, head_dim)
    _store(d_v, keys, key, head, v_sum, v_dim)


@triton.jit(do_not_specialize=_SIZES)
def query_gradients_kernel(
    q: View, k: View, v: View, d_out: View, stats: tl.tensor, d_q: View, tables: Tables,
    scores: Scores, gain: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    heads: tl.tensor, group: tl.tensor, left: tl.tensor, right: tl.tensor, slots: tl.tensor, owned: tl.constexpr,
    step: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, out_dim: tl.constexpr,
    hopper: tl.constexpr, mask: tl.constexpr,
) -> None:  # fmt: skip
    batch, tiles = Batch(tables, count, q_rows, k_rows), tl.num_programs(0) // heads
    head = tl.program_id(0) // tiles
    # Last tokens first: under a causal mask they take longest.
    sequence, queries, first, offset = rows.piece(batch, tiles - 1 - tl.program_id(0) % tiles, owned, True)
    if first >= queries.length:
        return
    keys, token = sequences.keys(batch, sequence), first + tl.arange(0, owned)
    q_tile = _load(q, queries, token, head, head_dim, dim)
    d_out_tile = _load(d_out, queries, token, head, v_dim, out_dim)
    at = stats + (first_tile(batch, sequence, head, slots).to(tl.int64) * 2 + token // TILE) * TILE + token
    lse = tl.load(at, mask=token < queries.length, other=float("inf"))[:, None]
    mean = tl.load(at + TILE, mask=token < queries.length, other=0.0)[:, None]
    last = tl.minimum(first + owned, queries.length) - 1
    seen = k_block_range(first, last, queries.length, keys.length, left, right, mask, step)
    q_sum = tl.zeros([owned, dim], tl.float32)
    for block in range(seen.first, seen.stop):
        key, masked = block * step + tl.arange(0, step), (block < seen.whole_first) | (block >= seen.whole_stop)
        k_block = _load(k, keys, key, head // group, head_dim, dim)
        v_block = _load(v, keys, key, head // group, v_dim, out_dim)
        products = dot(q_tile, tl.trans(k_block))
        _, slopes = _weights(
            products,
            lse,
            (token + offset)[:, None],
            key[None, :],
            keys.length,
            masked,
            scores,
            left,
            right,
            hopper,
            mask,
        )
        d_scores = slopes * (dot(d_out_tile, tl.trans(v_block)) - mean)
        q_sum = dot(narrow(d_scores, q_tile.dtype), k_block, q_sum)
    _store(d_q, queries, token, head, q_sum * gain, head_dim)


def launch(
    problem: Problem, d_out: torch.Tensor, stats: torch.Tensor, targets: tuple[torch.Tensor, ...], hopper: bool
) -> None:
    """`targets` is (d_q,) or (d_k, d_v). With `hopper`, logits are rounded as in that path's forward pass."""
    owned, step, stages = _tiles(problem)
    of_queries = len(targets) == 1
    kernel(
        query_gradients_kernel if of_queries else key_gradients_kernel,
        *(owned, step, problem.head_dim, problem.v_dim, problem.tile_dim, padded_dim(problem.v_dim)),
        *(hopper, problem.mask),
        num_warps=8 if owned * problem.tile_dim >= 128 * 128 or problem.tile_dim > 256 else 4,
        num_stages=stages,
    )[((problem.q_slots(owned) if of_queries else problem.k_slots(owned)) * problem.heads,)](
        *map(strided, (problem.q, problem.k, problem.v, d_out)),
        stats,
        *map(strided, targets),
        *shared_arguments(problem),
    )


def _tiles(problem: Problem) -> tuple[int, int, int]:
    """The rows that a program owns, the rows of each step, and the stages: the largest that fit."""
    budget = devices.limits(problem.q.device).shared_bytes
    choices = [(128, 64, 3), (128, 64, 2)] if problem.tile_dim <= 128 else []
    choices += [(64, 32, 3), (64, 32, 2), (32, 32, 2)] if problem.tile_dim <= 256 else [(16, 32, 2), (16, 16, 2)]
    for owned, step, stages in choices:
        if 2 * (owned + stages * step) * (problem.tile_dim + padded_dim(problem.v_dim)) + 4 * owned * step <= budget:
            return owned, step, stages
    return choices[-1][0], 16, 1
