"""The kernel that merges the partial results of split sequences, always in the same order. LSEs are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.primitives import narrow
from fused_mqa.sm90 import pdl
from fused_mqa.split import scheduler
from fused_mqa.split.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.split.results import normaliser, out_rows, partial_rows, store_lse


class Merged(NamedTuple):
    """The sum of some partial rows and of their weights, which are relative to `top`."""

    top: tl.tensor
    total: tl.tensor
    rows: tl.tensor


@triton.jit
def initial_state(like: tl.tensor, DIMS: tl.constexpr) -> Merged:
    """`like` has an element for each row, and a last axis of 1 unless it is a scalar."""
    total = tl.zeros(like.shape, tl.float32)
    return Merged(tl.full(like.shape, NO_SCORE, tl.float32), total, total + tl.zeros([DIMS], tl.float32))


@triton.jit
def add_parts(state: Merged, lse: tl.tensor, rows: tl.tensor, factor: tl.tensor = 1.0) -> Merged:
    """Partial `rows` that `factor` normalises: one for each row of `state`, or several along the last axis but one."""
    if len(state.top.shape) == 2:
        top = tl.maximum(state.top, lse)
        total = tl.exp2(lse - top)
        rows *= factor * total
    else:
        MANY: tl.constexpr = len(lse.shape) == 3
        top = tl.maximum(state.top, tl.max(lse, 1, keep_dims=True) if MANY else tl.max(tl.max(lse, 0)))
        weights = tl.exp2(lse - top)
        total = tl.sum(weights, 1, keep_dims=True) if MANY else tl.sum(tl.sum(weights, 0))
        rows = tl.sum(rows * (factor * weights), -2, keep_dims=MANY)
    decay = tl.exp2(state.top - top)
    return Merged(top, state.total * decay + total, state.rows * decay + rows)


@triton.jit(do_not_specialize=Sizes._fields)
def combine_kernel(
    lengths: Lengths, results: Destinations, batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
    tile: tl.constexpr,
) -> None:  # fmt: skip
    """It finds its work beside the attention kernel, which does not write the lengths.

    One program awaits that kernel even without work, since the next kernel waits for this one alone.
    """
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.release_next_kernel(spec.hopper and tile.releases_early)
    if tile.loops:
        ACROSS: tl.constexpr = (spec.v_dim + tile.dims - 1) // tile.dims
        splits, per_sequence = scheduler.find_splits(lengths, sizes, spec), q_len * spec.heads // tile.rows * ACROSS
        tiles = tl.max(splits.rank) * per_sequence
        _await_attention(tl.program_id(0) < tiles, spec, tile)
        for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
            b, count, slot = scheduler.split_at(splits, index // per_sequence, spec)
            queries = sequences.span_of(lengths.cu_q, lengths.used_q, q_rows, b)
            row = index % per_sequence // ACROSS * tile.rows
            _merge(results, queries, count, slot, row, index % ACROSS, sizes, spec, tile)
    else:
        first = tl.program_id(0) * tile.rows
        index, row = first // (q_len * spec.heads), first % (q_len * spec.heads)
        if spec.batch_block:
            b, count, slot = scheduler.split_at(scheduler.find_splits(lengths, sizes, spec), index, spec)
        else:
            b, count, slot = scheduler.dealt_to(lengths, sizes, index, spec)
        queries = sequences.span_of(lengths.cu_q, lengths.used_q, q_rows, b)
        _await_attention(count > 1, spec, tile)
        if count > 1:
            _merge(results, queries, count, slot, row, tl.program_id(1), sizes, spec, tile)


@triton.jit
def _await_attention(has_work: tl.tensor, spec: tl.constexpr, tile: tl.constexpr) -> None:
    if has_work or tl.program_id(0) == 0:
        pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper and not tile.releases_early)


@triton.jit
def _merge(
    results: Destinations, queries: sequences.Span, count: tl.tensor, slot: tl.tensor, row: tl.tensor,
    across: tl.tensor, sizes: Sizes, spec: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the `count` partial results from `slot` on: the rows from `row` on, and tile `across` of the columns."""
    ROWS: tl.constexpr = tile.rows
    PARTS: tl.constexpr = tile.parts
    DIMS: tl.constexpr = tile.dims
    if ROWS > 1:  # a lone row gets no axis, or Triton would have every thread load all its LSEs
        row += tl.arange(0, ROWS)[:, None, None]
    dims, parts = across * DIMS + tl.arange(0, DIMS), tl.arange(0, PARTS)[:, None]
    outs, lses = partial_rows(results, slot, row, sizes, spec)
    state, in_head = initial_state(row, DIMS), dims < spec.v_dim
    for left_over in range(count, 0, -PARTS):
        lse = tl.load(lses + parts, parts < left_over, other=float("-inf"))
        partial = tl.load(outs + dims + parts * spec.v_dim, (parts < left_over) & in_head, other=0.0)
        state, outs, lses = add_parts(state, lse, partial), outs + PARTS * spec.v_dim, lses + PARTS

    factor, merged_lse = normaliser(state.top, state.total)
    exists = row < queries.length * spec.heads
    pointers = out_rows(results, queries, row, sizes, spec) + dims
    tl.store(pointers, narrow(state.rows * factor, results.out.dtype.element_ty), in_head & exists)
    store_lse(results, merged_lse, queries, row // spec.heads, row % spec.heads, exists & (across == 0), sizes, spec)
