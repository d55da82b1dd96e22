"""Merges the partial results of requests whose keys were split, always in the same order.

A request's partial rows are [split, head set, row], from its `first_partial`. They are float32, and after all the room
for rows each has its LSE in base 2 and the factor that normalises it.
"""

import triton
import triton.language as tl

from fused_mqa.common import rows, sequences
from fused_mqa.common.primitives import LN_2
from fused_mqa.common.scores import Scores, with_sink
from fused_mqa.common.sequences import Batch, Tables
from fused_mqa.common.tensors import View, row_starts
from fused_mqa.prefill.hopper import worklist
from fused_mqa.prefill.hopper.worklist import PARTS
from fused_mqa.sm90 import pdl
from fused_mqa.split import combine
from fused_mqa.split.combine import Merged
from fused_mqa.split.results import normaliser

ROOM = tl.constexpr(3 * 132 * 128)  # rows: three rounds of tiles on an H100


@triton.jit(do_not_specialize=rows.SIZES)
def merge_kernel(
    table: tl.tensor, partials: tl.tensor, out: View, lse: tl.tensor, scores: Scores, tables: Tables,
    count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, v_dim: tl.constexpr, size: tl.constexpr,
    spec: tl.constexpr,
) -> None:  # fmt: skip
    """There are at most `size` requests."""
    step: tl.constexpr = worklist.MERGED_VALUES // spec.out_dim
    # The prefill kernel has waited for the list, so that can be read while it runs.
    request, column = tl.arange(0, size), tl.arange(0, spec.out_dim)[None, :]
    first_jobs = worklist.entry_of(table, count, tl.minimum(request, count - 1)).first_job
    for job in range(tl.program_id(0), worklist.header_of(table).merge_jobs, tl.num_programs(0)):
        sequence = tl.sum(((request < count) & (first_jobs <= job)).to(tl.int32)) - 1
        entry = worklist.entry_of(table, count, sequence)
        span = sequences.queries(Batch(tables, count, q_rows, k_rows), sequence)
        lanes, of_set = worklist.lanes_per_row(entry.splits, spec), span.length * spec.packed_heads
        height = step // lanes
        place, lane = (job - entry.first_job) * height + tl.arange(0, step) % height, tl.arange(0, step) // height
        exists, row = place < span.length * heads, place % of_set
        token, head = row // spec.packed_heads, place // of_set * spec.packed_heads + row % spec.packed_heads
        pointers = row_starts(out, span, token, head) + column
        pdl.await_previous_kernel(True)
        state = _sum_of_parts(
            partials, entry.first_partial + place, exists, span.length * heads, entry.splits, lane, lanes, spec.out_dim
        )
        for power in tl.static_range(1, 4):
            if 1 << power <= step:  # noqa: SIM102 (the outer test is made at compile time)
                if lanes == 1 << power:
                    state = _across_lanes(state, 1 << power)
        factor, row_lse = normaliser(state.top, state.total)
        exists &= lane == 0
        result, row_lse = with_sink(state.rows * factor, row_lse.reshape(step), scores, head, exists)
        tl.store(pointers, result, exists[:, None] & (column < v_dim))
        if lse is not None:
            offsets = (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token
            tl.store(lse + offsets, row_lse * LN_2, exists)
    if tl.program_id(0) == 0:  # the next kernel waits for this one alone
        pdl.await_previous_kernel(True)


@triton.jit
def _sum_of_parts(
    partials: tl.tensor, place: tl.tensor, exists: tl.tensor, stride: tl.tensor, splits: tl.tensor, lane: tl.tensor,
    lanes: tl.tensor, dim: tl.constexpr,
) -> Merged:  # fmt: skip
    """A row's `lanes` take its parts in turn."""
    column = tl.arange(0, dim)[None, :]
    place, exists = place[:, None], exists[:, None]
    state = combine.initial_state(place, dim)
    for first in range(0, splits, lanes * PARTS):
        for turn in tl.static_range(PARTS):
            part = first + turn * lanes + lane[:, None]
            at, is_there = place + part * stride, exists & (part < splits)
            part_lse = tl.load(partials + ROOM * dim + 2 * at, is_there, other=float("-inf"))
            factor = tl.load(partials + ROOM * dim + 2 * at + 1, is_there, other=0.0)
            part_rows = tl.load(partials + at * dim + column, is_there, other=0.0)
            state = combine.add_parts(state, part_lse, part_rows, factor)
    return state


@triton.jit
def _across_lanes(state: Merged, LANES: tl.constexpr) -> Merged:
    """Every lane of a row gets the sum of them all."""
    tops = state.top.reshape(LANES, state.top.shape[0] // LANES, 1)
    top = tl.max(tops, 0, keep_dims=True).broadcast_to(tops.shape).reshape(state.top.shape)
    weight = tl.exp2(state.top - top)
    return Merged(top, _summed(state.total * weight, LANES), _summed(state.rows * weight, LANES))


@triton.jit
def _summed(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    lanes = x.reshape(LANES, x.shape[0] // LANES, x.shape[1])
    return tl.sum(lanes, 0, keep_dims=True).broadcast_to(lanes.shape).reshape(x.shape)
