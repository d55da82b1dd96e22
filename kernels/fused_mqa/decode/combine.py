"""The kernel that merges the partial results of split sequences, always in the same order."""

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.primitives import LN_2, narrow
from fused_mqa.common.sequences import Span
from fused_mqa.decode import scheduler
from fused_mqa.decode.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.sm90 import pdl


@triton.jit(do_not_specialize=Sizes._fields)
def combine_kernel(
    lengths: Lengths, results: Destinations, batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = spec.rows
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.release_next_kernel(spec.hopper and spec.releases_early)
    rows = q_len * spec.heads
    job, row = tl.program_id(0) * ROWS // rows, tl.program_id(0) * ROWS % rows
    if ROWS > 1:  # a lone row gets no axis, or Triton would have every thread load all its LSEs
        row += tl.arange(0, ROWS)[:, None, None]
    dims = tl.program_id(1) * spec.dims + tl.arange(0, spec.dims)
    in_head = dims < spec.v_dim
    # The attention kernel does not write the lengths, so this part runs beside it.
    b, first_worker, count = scheduler.split_sequence(lengths, sizes, job, spec)
    queries = sequences.span_of(lengths.cu_q, lengths.used_q, q_rows, b)
    slots = scheduler.count_slots(sizes, spec)
    first = row * slots + scheduler.partial_slot(first_worker, b, spec)
    outs, lses = results.partials + first * spec.v_dim, results.partials + rows * slots * spec.v_dim + first
    # One program waits even without a job, since the next kernel waits for this one alone.
    if count > 1 or tl.program_id(0) == 0:
        pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper and not spec.releases_early)

    if count > 1:
        merge_rows(results, outs, lses, count, queries, q_rows, row, dims, in_head, tl.program_id(1), spec)


@triton.jit
def merge_rows(
    results: Destinations, outs: tl.tensor, lses: tl.tensor, count: tl.tensor, queries: Span, q_rows: tl.tensor,
    row: tl.tensor, dims: tl.tensor, in_head: tl.tensor, across: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the `count` partial results at `outs` and `lses`. `dims` are tile `across` of the columns."""
    ROWS: tl.constexpr = spec.rows
    PARTS: tl.constexpr = spec.parts
    DIMS: tl.constexpr = spec.dims
    top, total = tl.full(row.shape, NO_SCORE, tl.float32), tl.zeros(row.shape, tl.float32)
    out, parts = total + tl.zeros([DIMS], tl.float32), tl.arange(0, PARTS)[:, None]
    for left_over in range(count, 0, -PARTS):
        lse = tl.load(lses + parts, parts < left_over, other=float("-inf"))
        partial = tl.load(outs + dims + parts * spec.v_dim, (parts < left_over) & in_head, other=0.0)
        outs, lses = outs + PARTS * spec.v_dim, lses + PARTS
        new_top = tl.maximum(top, tl.max(lse, 1, keep_dims=True) if ROWS > 1 else tl.max(tl.max(lse, 0)))
        decay, weights = tl.exp2(top - new_top), tl.exp2(lse - new_top)
        added = tl.sum(weights, 1, keep_dims=True) if ROWS > 1 else tl.sum(tl.sum(weights, 0))
        top, total = new_top, total * decay + added
        out = out * decay + tl.sum(partial * weights, -2, keep_dims=ROWS > 1)

    divisor, entry = tl.where(total == 0, 1, total), queries.entry.to(tl.int64)
    first_row, exists = (entry * q_rows + queries.start) * spec.heads, row < queries.length * spec.heads
    result = narrow(out * (1 / divisor), results.out.dtype.element_ty)
    tl.store(results.out + (first_row + row) * spec.v_dim + dims, result, in_head & exists)
    if results.lse is not None:
        merged = tl.where(total == 0, float("-inf"), (top + tl.log2(divisor)) * LN_2)
        position = (entry * spec.heads + row % spec.heads) * q_rows + queries.start + row // spec.heads
        tl.store(results.lse + position, merged, exists & (across == 0))
