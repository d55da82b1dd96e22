"""The kernel that merges the partial results of split sequences. Only the device knows which those are."""

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.decode.arguments import Destinations, Lengths, Sizes
from fused_mqa.decode.combine import merge_rows
from fused_mqa.latent import scheduler
from fused_mqa.sm90 import pdl


@triton.jit(do_not_specialize=Sizes._fields)
def merge_kernel(
    lengths: Lengths, results: Destinations, batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
    tile: tl.constexpr,
) -> None:  # fmt: skip
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    ROWS: tl.constexpr = tile.rows
    DIMS: tl.constexpr = tile.dims
    ACROSS: tl.constexpr = (spec.v_dim + DIMS - 1) // DIMS
    # The attention kernel does not write the lengths, so this part runs beside it.
    splits = scheduler.find_splits(lengths, sizes, spec)
    per_sequence = q_len * spec.heads // ROWS * ACROSS
    tiles, slots = tl.max(splits.rank) * per_sequence, scheduler.count_slots(sizes).to(tl.int64)
    # One program waits even without work, since the next kernel waits for this one alone.
    if tl.program_id(0) < tl.maximum(tiles, 1):
        pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)

    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        chosen = (splits.workers > 1) & (splits.rank == index // per_sequence + 1)
        b = tl.sum(tl.where(chosen, tl.arange(0, spec.batch_block), 0))
        count, slot = tl.sum(tl.where(chosen, splits.workers, 0)), tl.sum(tl.where(chosen, splits.slot, 0))
        row, across = index % per_sequence // ACROSS * ROWS, index % ACROSS
        if ROWS > 1:
            row += tl.arange(0, ROWS)[:, None, None]
        first = row * slots + slot
        outs = results.partials + first * spec.v_dim
        lses = results.partials + q_len * spec.heads * slots * spec.v_dim + first
        queries = sequences.span_of(lengths.cu_q, lengths.used_q, q_rows, b)
        dims = across * DIMS + tl.arange(0, DIMS)
        merge_rows(results, outs, lses, count, queries, q_rows, row, dims, dims < spec.v_dim, across, tile)
