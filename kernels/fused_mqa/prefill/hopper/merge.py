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
from fused_mqa.sm90 import pdl
from fused_mqa.split import combine
from fused_mqa.split.results import normaliser

ROOM = tl.constexpr(3 * 132 * 128)  # rows: three rounds of tiles on an H100
_PARTS = tl.constexpr(4)  # that are loaded at a time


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
        place, of_set = (job - entry.first_job) * step + tl.arange(0, step), span.length * spec.packed_heads
        exists, row = place < span.length * heads, place % of_set
        token, head = row // spec.packed_heads, place // of_set * spec.packed_heads + row % spec.packed_heads
        pointers = row_starts(out, span, token, head) + column
        pdl.await_previous_kernel(True)
        result, row_lse = _merged(
            partials, entry.first_partial + place, exists, span.length * heads, entry.splits, spec.out_dim
        )
        result, row_lse = with_sink(result, row_lse, scores, head, exists)
        tl.store(pointers, result, exists[:, None] & (column < v_dim))
        if lse is not None:
            offsets = (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token
            tl.store(lse + offsets, row_lse * LN_2, exists)
    if tl.program_id(0) == 0:  # the next kernel waits for this one alone
        pdl.await_previous_kernel(True)


@triton.jit
def _merged(
    partials: tl.tensor, place: tl.tensor, exists: tl.tensor, stride: tl.tensor, splits: tl.tensor, dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    place, exists = place[:, None], exists[:, None]
    state, parts = combine.initial_state(place, dim), _parts(partials, place, exists, stride, splits, dim)
    # Loaded a pass ahead. Within one pass, ptxas would move each load down to its use, to wait for the one before.
    for done in range(_PARTS, splits + _PARTS, _PARTS):
        for part in tl.static_range(_PARTS):
            state = combine.add_parts(state, *parts[part])
        parts = _parts(partials, place + done * stride, exists, stride, splits - done, dim)
    factor, lse = normaliser(state.top, state.total)
    return state.rows * factor, lse.reshape(place.shape[0])


@triton.jit
def _parts(
    partials: tl.tensor, place: tl.tensor, exists: tl.tensor, stride: tl.tensor, left: tl.tensor, dim: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The LSE, the rows and the factor of each of the next parts, of which so many are `left`."""
    parts = ()
    for part in tl.static_range(_PARTS):
        at, is_there = place + part * stride, exists & (part < left)
        lse = tl.load(partials + ROOM * dim + 2 * at, is_there, other=float("-inf"))
        factor = tl.load(partials + ROOM * dim + 2 * at + 1, is_there, other=0.0)
        values = tl.load(partials + at * dim + tl.arange(0, dim)[None, :], is_there, other=0.0)
        parts += ((lse, values, factor),)  # type: ignore[assignment]
    return parts
