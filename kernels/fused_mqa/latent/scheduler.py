"""Which keys each worker reads, decided on the device from the actual lengths. Triton and Gluon kernels share it.

A worker is one program for each tile of query rows, so that they all read the same keys at the same time. A unit is up
to `sizes.q_len` queries of a sequence: usually all of them. The units lie end to end on a line, each as its blocks of
keys behind a gap, and the workers take equal shares of the line:

    units      ..######..###########..##..#######
    workers    |    0    |    1    |    2    |  3

The gaps are either `_TOLL`, for what it costs to begin and end a unit, or else pad all units to one length that the
shares divide evenly. That leaves fewer partial results, and wins where lengths are alike.

A sequence of several units has no room among the partial results, so each goes whole to the worker of its first block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.decode.arguments import Lengths, Sizes
from fused_mqa.decode.scheduler import Extent, count_tiles, extent_of, part_of

# Estimates, in the time of a block: loading Q and storing the output, and writing and merging partial results.
TOLL, _MERGING = tl.constexpr(2), tl.constexpr(3)
# With more rows than this, a partial result takes longer to write and merge than a block takes to compute.
FEW_ROWS = tl.constexpr(32)
# Up to here memory bounds the kernel, and loses nothing to a few idle SMs.
_MEMORY_BOUND_ROWS = tl.constexpr(64)


class Line(NamedTuple):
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
def locate(spec: tl.constexpr) -> tuple:
    """This program's worker, KV head and first row. A row is one head of the group, of one token."""
    KV_HEADS: tl.constexpr = spec.heads // spec.group
    index, tile = tl.program_id(0) // spec.row_tiles, tl.program_id(0) % spec.row_tiles
    return index // KV_HEADS, index % KV_HEADS, tile * spec.block_q


@triton.jit
def rows_of(extent: Extent, offsets: tl.tensor, spec: tl.constexpr) -> tuple:
    """The token and the head of each of this program's rows, and whether the unit has that token."""
    _, kv_head, first_row = locate(spec)
    rows = (first_row + offsets).to(tl.uint32)
    tokens = (rows // spec.group).to(tl.int32)
    return tokens, kv_head * spec.group + (rows % spec.group).to(tl.int32), tokens < extent.queries.length


@triton.jit
def count_slots(sizes: Sizes) -> tl.tensor:
    """A piece's slot is its worker plus its unit's first worker. So a unit's are consecutive, and no two are alike."""
    return 2 * sizes.workers


@triton.jit
def _count_units(extent: Extent, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    return tl.cdiv(extent.queries.length, sizes.q_len) if spec.has_parts else 1


@triton.jit
def _lay_out(lengths: Lengths, sizes: Sizes, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """The line and, for each sequence, its units, the blocks of each, their length on the line and where they end."""
    extents = extent_of(lengths, sizes, tl.minimum(b, sizes.batch - 1), spec)
    units = tl.where(b < sizes.batch, _count_units(extents, sizes, spec), 0)
    blocks = tl.where(units > 0, count_tiles(extents, spec), 0)
    count, longest = tl.maximum(tl.sum(units), 1) if spec.has_parts else sizes.batch, tl.maximum(tl.max(blocks), 1)
    fewest = tl.where(sizes.q_len * spec.heads > FEW_ROWS, 2, 1) if spec.balances else 1

    piece = tl.maximum(
        tl.cdiv(longest, tl.maximum(sizes.workers // (count if spec.balances else sizes.batch), 1)), fewest
    )
    splits = tl.cdiv(longest, piece)
    rounds = tl.cdiv(count * splits, sizes.workers)
    gap, least, share = piece * 0, piece * splits, piece * rounds
    if spec.balances:
        even_share = tl.maximum(tl.cdiv(tl.sum(units * (blocks + TOLL)), sizes.workers), fewest)
        slack = tl.where(sizes.q_len * spec.group > _MEMORY_BOUND_ROWS, 0, even_share // 32)
        pads = rounds * (piece + TOLL) <= even_share + TOLL + slack + tl.where(splits > 1, 0, _MERGING)
        gap, least, share = tl.where(pads, 0, TOLL), tl.where(pads, least, 0), tl.where(pads, share, even_share)
    spans = tl.maximum(blocks + gap, least)
    return Line(gap, least, share), units, blocks, spans, tl.cumsum(units * spans, 0)


@triton.jit
def begin(lengths: Lengths, sizes: Sizes, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """The line, and this worker's first unit. `b` counts up to `spec.batch_block`, in a layout of the caller's."""
    line, _, _, spans, stops = _lay_out(lengths, sizes, b, spec)
    worker, _, _ = locate(spec)
    low = worker * line.share
    done = stops <= low
    first, start, part = tl.sum(done.to(tl.int32)), tl.max(tl.where(done, stops, 0)), low * 0
    if spec.has_parts:
        span = tl.maximum(tl.max(tl.where(b == first, spans, 0)), 1)
        part = (low - start) // span
        start += part * span
    return line, Cursor(first, part, start, tl.minimum(low + line.share, tl.max(stops)))


@triton.jit
def take(lengths: Lengths, sizes: Sizes, line: Line, cursor: Cursor, spec: tl.constexpr) -> tuple:
    """This program's piece of the unit at the cursor, and the cursor of the next unit."""
    worker, _, first_row = locate(spec)
    extent = extent_of(lengths, sizes, cursor.b, spec)
    blocks, low = count_tiles(extent, spec), worker * line.share
    end = cursor.start + tl.maximum(blocks + line.gap, line.least)
    origin = end - blocks
    skip, stop = tl.maximum(low - origin, 0), tl.minimum(cursor.end - origin, blocks)
    following = Cursor(cursor.b + 1, cursor.part, end, cursor.end)
    if spec.has_parts:
        units = _count_units(extent, sizes, spec)
        extent = part_of(extent, cursor.part * sizes.q_len, sizes, spec)
        blocks = tl.where(units > 1, count_tiles(extent, spec), blocks)
        stop = tl.where(units > 1, tl.where((skip == 0) & (stop > 0), blocks, 0), stop)
        stop = tl.where(first_row < extent.queries.length * spec.group, stop, 0)
        is_last = cursor.part + 1 >= units
        b, part = cursor.b + is_last.to(tl.int32), tl.where(is_last, 0, cursor.part + 1)
        following = Cursor(b, part, tl.where(units > 0, end, cursor.start), cursor.end)
    first, is_whole = extent.first // spec.block_k, (skip == 0) & (stop == blocks)
    return Piece(extent, first + skip, first + stop, skip == 0, is_whole, worker + origin // line.share), following


@triton.jit
def find_splits(lengths: Lengths, sizes: Sizes, spec: tl.constexpr) -> Splits:
    line, units, blocks, _, stops = _lay_out(lengths, sizes, tl.arange(0, spec.batch_block), spec)
    first_worker = (stops - blocks) // line.share
    workers = tl.where(units == 1, (stops - 1) // line.share - first_worker + 1, 1)
    return Splits(workers, 2 * first_worker, tl.cumsum((workers > 1).to(tl.int32), 0))
