"""Which keys each worker reads, decided on the device from the actual lengths. Triton and Gluon kernels share it.

A worker is one program for each tile of query rows, so that they all read the same keys at the same time. A unit is up
to `sizes.q_len` queries of a sequence: usually all of them. A worker that takes only some of a unit's blocks of keys
leaves a partial result in a slot, and the combine kernel repeats this arithmetic to find the slots.

Under the fixed schedule, each sequence's blocks are dealt out in turn to `sizes.workers` workers of its own. Under
stream-K the units lie end to end, each as its blocks behind a gap, and `sizes.workers` workers take equal shares:

    units      ..######..###########..##..#######
    workers    |    0    |    1    |    2    |  3

| `spacing`  | The gaps                                                                                         |
|------------|--------------------------------------------------------------------------------------------------|
| "none"     | There are none                                                                                   |
| "padded"   | Pad all units to one length that the shares divide evenly, which leaves fewer partial results    |
| "cheapest" | The same if lengths are alike, and else `FIXED_OVERHEAD_BLOCKS`, a unit's cost beside its blocks |

A sequence of more than `sizes.q_len` queries has no room among the partial results:

| `long_queries` | Such a sequence                                                               |
|----------------|-------------------------------------------------------------------------------|
| ""             | Cannot occur, nor can one without queries                                     |
| "units"        | Has several units, and each goes whole to the worker of its first block       |
| "whole"        | Counts as one block, and that block's worker does all of it                   |
| "skip"         | Is another kernel's                                                           |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.split.arguments import Lengths, Sizes
from fused_mqa.split.extents import Extent, count_blocks, extent_of, part_of

# Estimates, in the time of a block: loading Q and storing the output, and writing and merging partial results.
FIXED_OVERHEAD_BLOCKS, _MERGING = tl.constexpr(2), tl.constexpr(3)
# With more rows than this, a partial result takes longer to write and merge than a block takes to compute.
FEW_ROWS = tl.constexpr(32)
# Up to here memory bounds the kernel, and loses nothing to a few idle SMs.
_MEMORY_BOUND_ROWS = tl.constexpr(64)


class StreamK(NamedTuple):
    """A unit of n blocks takes up `max(n + gap, least)`."""

    gap: tl.tensor
    least: tl.tensor
    share: tl.tensor


class Cursor(NamedTuple):
    """Unit `part` of sequence b, which starts at `start`. The worker is done when that reaches `end`."""

    b: tl.tensor
    part: tl.tensor
    start: tl.tensor
    end: tl.tensor


class Piece(NamedTuple):
    """A worker's blocks of one unit: `first` to `stop` - 1, counted from the start of the cache. There may be none."""

    extent: Extent
    first: tl.tensor
    stop: tl.tensor
    leads: tl.tensor
    """Whether they include the unit's first."""
    is_whole: tl.tensor
    slot: tl.tensor
    """Unless it is whole, where the result goes among the partial ones."""


class Splits(NamedTuple):
    """For each sequence: its workers, its first slot, and how many sequences up to it have more than one worker."""

    workers: tl.tensor
    slot: tl.tensor
    rank: tl.tensor


@triton.jit
def count_slots(sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    """Under stream-K a piece's slot is its worker plus its unit's first. So a unit's are consecutive, and unique."""
    return 2 * sizes.workers - 1 if spec.batch_block else sizes.workers * sizes.batch


@triton.jit
def _measure(extent: Extent, lengths: Lengths, sizes: Sizes, spec: tl.constexpr) -> tuple:
    """A sequence's units, and the blocks that each counts as."""
    units, blocks, queries = 1, count_blocks(extent, spec), extent.queries.length
    if spec.long_queries == "units":
        units = tl.cdiv(queries, sizes.q_len)
    elif lengths.cu_q is not None or lengths.used_q is not None:
        if spec.long_queries == "skip":
            units = ((queries > 0) & (queries <= sizes.q_len)).to(tl.int32)
        else:
            units, blocks = (queries > 0).to(tl.int32), tl.where(queries > sizes.q_len, 1, blocks)
    return units, blocks


@triton.jit
def _span(blocks: tl.tensor, stream: StreamK, spec: tl.constexpr) -> tl.tensor:
    return blocks if spec.spacing == "none" else tl.maximum(blocks + stream.gap, stream.least)


@triton.jit
def _with_gaps(units: tl.tensor, blocks: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> StreamK:
    CHOOSES: tl.constexpr = spec.spacing == "cheapest"
    count = sizes.batch if spec.long_queries == "" else tl.maximum(tl.sum(units), 1)
    longest = tl.maximum(tl.max(blocks), 1)
    fewest = tl.where(sizes.q_len * spec.heads > FEW_ROWS, 2, 1) if CHOOSES else 1
    piece = tl.maximum(tl.cdiv(longest, tl.maximum(sizes.workers // (count if CHOOSES else sizes.batch), 1)), fewest)
    splits = tl.cdiv(longest, piece)
    rounds = tl.cdiv(count * splits, sizes.workers)
    gap, least, share = piece * 0, piece * splits, piece * rounds
    if CHOOSES:
        FIXED: tl.constexpr = FIXED_OVERHEAD_BLOCKS
        even_share = tl.maximum(tl.cdiv(tl.sum(units * (blocks + FIXED)), sizes.workers), fewest)
        slack = tl.where(sizes.q_len * spec.group > _MEMORY_BOUND_ROWS, 0, even_share // 32)
        pads = rounds * (piece + FIXED) <= even_share + FIXED + slack + tl.where(splits > 1, 0, _MERGING)
        gap, least, share = tl.where(pads, 0, FIXED), tl.where(pads, least, 0), tl.where(pads, share, even_share)
    return StreamK(gap, least, share)


@triton.jit
def _lay_out(lengths: Lengths, sizes: Sizes, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """The stream and its end; and for each sequence its units, the blocks of each, and where they end."""
    units, blocks = _measure(extent_of(lengths, sizes, tl.minimum(b, sizes.batch - 1), spec), lengths, sizes, spec)
    units = tl.where(b < sizes.batch, units, 0)
    blocks = tl.where(units > 0, blocks, 0)
    if spec.spacing == "none":
        spans = units * blocks if spec.long_queries == "units" else blocks
        stops, end = tl.cumsum(spans, 0), tl.sum(spans)
        stream = StreamK(0, 0, tl.maximum(tl.cdiv(end, sizes.workers), 1))
    else:
        stream = _with_gaps(units, blocks, sizes, spec)
        stops = tl.cumsum(units * _span(blocks, stream, spec), 0)
        end = tl.max(stops)
    return stream, end, units, blocks, stops


@triton.jit
def begin(lengths: Lengths, sizes: Sizes, worker: tl.tensor, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """The stream, and the worker's first unit. `b` counts up to `spec.batch_block`, in a layout of the caller's."""
    stream, end, _, blocks, stops = _lay_out(lengths, sizes, b, spec)
    low = worker * stream.share
    done = stops <= low
    first, start, part = tl.sum(done.to(tl.int32)), tl.max(tl.where(done, stops, 0)), low * 0
    if spec.long_queries == "units":
        span = tl.maximum(tl.max(tl.where(b == first, _span(blocks, stream, spec), 0)), 1)
        part = (low - start) // span
        start += part * span
    return stream, Cursor(first, part, start, tl.minimum(low + stream.share, end))


@triton.jit
def take(
    lengths: Lengths, sizes: Sizes, stream: StreamK, worker: tl.tensor, cursor: Cursor, spec: tl.constexpr
) -> tuple:
    """The worker's piece of the unit at the cursor, and the cursor of the next unit."""
    extent = extent_of(lengths, sizes, cursor.b, spec)
    units, blocks = _measure(extent, lengths, sizes, spec)
    end = cursor.start + _span(blocks, stream, spec)
    origin = end - blocks
    skip, stop = tl.maximum(worker * stream.share - origin, 0), tl.minimum(cursor.end - origin, blocks)
    b, part = cursor.b + 1, cursor.part
    if spec.long_queries == "units":
        extent = part_of(extent, part * sizes.q_len, sizes, spec)
        blocks = tl.where(units > 1, count_blocks(extent, spec), blocks)
        stop = tl.where(units > 1, tl.where((skip == 0) & (stop > 0), blocks, 0), stop)
        is_last = part + 1 >= units
        b, part = cursor.b + is_last.to(tl.int32), tl.where(is_last, 0, part + 1)
    if lengths.cu_q is not None or lengths.used_q is not None:
        end, stop = tl.where(units > 0, end, cursor.start), tl.where(units > 0, stop, 0)
    first, is_whole = extent.first // spec.block_k, (skip == 0) & (stop == blocks)
    piece = Piece(extent, first + skip, first + stop, skip == 0, is_whole, worker + origin // stream.share)
    return piece, Cursor(b, part, end, cursor.end)


@triton.jit
def deal(lengths: Lengths, sizes: Sizes, worker: tl.tensor, spec: tl.constexpr) -> tuple:
    """Under the fixed schedule: the worker's sequence, and a piece of which it takes every `sizes.workers`th block."""
    b = worker // sizes.workers
    extent = extent_of(lengths, sizes, b, spec)
    units, blocks = _measure(extent, lengths, sizes, spec)
    first, skip = extent.first // spec.block_k, worker - b * sizes.workers
    is_whole = tl.minimum(blocks, sizes.workers) == 1
    return b, Piece(extent, first + skip, first + units * blocks, skip == 0, is_whole, worker)


@triton.jit
def find_splits(lengths: Lengths, sizes: Sizes, spec: tl.constexpr) -> Splits:
    stream, _, units, blocks, stops = _lay_out(lengths, sizes, tl.arange(0, spec.batch_block), spec)
    first_worker = (stops - blocks) // stream.share
    workers = tl.where(units == 1, (stops - 1) // stream.share - first_worker + 1, 1)
    return Splits(workers, 2 * first_worker, tl.cumsum((workers > 1).to(tl.int32), 0))


@triton.jit
def split_at(splits: Splits, index: tl.tensor, spec: tl.constexpr) -> tuple:
    """Of the sequences that are split, number `index`: which it is, its workers and its first slot. Or three zeros."""
    chosen = (splits.workers > 1) & (splits.rank == index + 1)
    b = tl.sum(tl.where(chosen, tl.arange(0, spec.batch_block), 0))
    return b, tl.sum(tl.where(chosen, splits.workers, 0)), tl.sum(tl.where(chosen, splits.slot, 0))


@triton.jit
def dealt_to(lengths: Lengths, sizes: Sizes, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """The same for sequence b under the fixed schedule."""
    units, blocks = _measure(extent_of(lengths, sizes, b, spec), lengths, sizes, spec)
    return b, tl.minimum(units * blocks, sizes.workers), b * sizes.workers
