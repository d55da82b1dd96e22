"""Which keys each worker reads, decided on the device from the actual lengths.

A sequence's visible keys are cut into tiles. Where a worker takes only some of them, it
leaves a partial result in a slot, and the combine kernel repeats this arithmetic to find the slots.

- Fixed schedule: every sequence has `sizes.workers` workers, among which its tiles are dealt out.
- Persistent schedule: the batch's tiles are laid end to end, and `sizes.workers` workers share those equally.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.mask import highest_key, lowest_key
from fused_mqa.common.sequences import Span
from fused_mqa.decode.arguments import Lengths, Sizes


class Extent(NamedTuple):
    """Some queries of a sequence, and the cache positions that they see: `first` to `end` - 1."""

    queries: Span
    first: tl.tensor
    end: tl.tensor
    origin: tl.tensor
    """Where the sequence's first key lies in the cache."""
    diagonal: tl.tensor
    """The first query's position, counted from there."""
    fits: tl.tensor
    """Whether the cache took the sequence's new tokens."""


@triton.jit
def wanted_extent(lengths: Lengths, sizes: Sizes, b: tl.tensor) -> tuple:
    """The tokens that sequence b has in the cache before this call, how many the call brings, and whether they fit.

    The host cannot check lengths without waiting for the device, so they are held to their bounds here.
    """
    cached, new, room = sizes.cached, sizes.new, sizes.capacity
    if lengths.cached is not None:
        cached = tl.minimum(tl.maximum(tl.load(lengths.cached + b), 0), sizes.capacity)
    if lengths.new is not None:
        new = tl.minimum(tl.maximum(tl.load(lengths.new + b), 0), sizes.new)
    if lengths.room is not None:
        room = tl.load(lengths.room + b)
    return cached, new, cached + new <= room


@triton.jit
def cache_extent(lengths: Lengths, sizes: Sizes, b: tl.tensor) -> tuple:
    """The same tokens, but a sequence gets no new one unless all of them fit."""
    cached, new, fits = wanted_extent(lengths, sizes, b)
    return cached, tl.where(fits, new, 0)


@triton.jit
def extent_of(lengths: Lengths, sizes: Sizes, b: tl.tensor, spec: tl.constexpr) -> Extent:
    """Of all the queries of sequence b."""
    cached, new, fits = wanted_extent(lengths, sizes, b)
    end = cached + tl.where(fits, new, 0)
    queries, origin = sequences.span_of(lengths.cu_q, lengths.used_q, sizes.q_rows, b), b * 0
    if lengths.leftpad is not None:
        origin = tl.minimum(tl.maximum(tl.load(lengths.leftpad + b), 0), end)
    diagonal = end - origin - queries.length
    first = origin + tl.maximum(lowest_key(diagonal, sizes.left, spec.mask), 0)
    return Extent(queries, first, end, origin, diagonal, fits)


@triton.jit
def part_of(whole: Extent, done: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> Extent:
    """Of the `sizes.q_len` queries that follow the first `done`."""
    count, diagonal = tl.minimum(whole.queries.length - done, sizes.q_len), whole.diagonal + done
    first = whole.origin + tl.maximum(lowest_key(diagonal, sizes.left, spec.mask), 0)
    end = whole.origin + tl.maximum(highest_key(diagonal + count - 1, sizes.right, spec.mask) + 1, 0)
    queries = Span(whole.queries.entry, whole.queries.start + done, count)
    return Extent(queries, first, tl.minimum(end, whole.end), whole.origin, diagonal, whole.fits)


@triton.jit
def visible_slots(extent: Extent, tokens: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> tuple:
    """The first and the last slot that each of these query tokens sees."""
    _, first, end, origin, diagonal, _ = extent
    first = tl.maximum(origin + lowest_key(diagonal + tokens, sizes.left, spec.mask), first)
    return first, tl.minimum(origin + highest_key(diagonal + tokens, sizes.right, spec.mask), end - 1)


@triton.jit
def spoilt(x: tl.tensor, extent: Extent, spec: tl.constexpr) -> tl.tensor:
    """NaN if the sequence's new tokens did not fit, since a result without them would look right."""
    return tl.where(extent.fits, x, float("nan")) if spec.spoils else x


@triton.jit
def count_tiles(extent: Extent, spec: tl.constexpr) -> tl.tensor:
    """At least one, so that some worker writes the zeros of an empty sequence."""
    return tl.maximum(tl.cdiv(extent.end, spec.block_k) - extent.first // spec.block_k, 1)


@triton.jit
def shared_tiles(extent: Extent, lengths: Lengths, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    """How many tiles there are to deal out.

    A sequence of more queries than the host expected has no room among the partial results. Unless another kernel
    takes it, it counts as one tile, and one worker does all of it.
    """
    tiles = count_tiles(extent, spec)
    if lengths.cu_q is not None or lengths.used_q is not None:
        tiles = tl.where(extent.queries.length > sizes.q_len, 0 if spec.skip_long_queries else 1, tiles)
        tiles = tl.where(extent.queries.length == 0, 0, tiles)
    return tiles


@triton.jit
def _end_to_end(lengths: Lengths, sizes: Sizes, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """Each sequence's `[start, stop)` among the batch's tiles, and the tiles per worker."""
    extents = extent_of(lengths, sizes, tl.minimum(b, sizes.batch - 1), spec)
    tiles = tl.where(b < sizes.batch, shared_tiles(extents, lengths, sizes, spec), 0)
    stop = tl.cumsum(tiles, 0)
    return stop - tiles, stop, tl.maximum(tl.cdiv(tl.sum(tiles), sizes.workers), 1)


@triton.jit
def persistent_share(lengths: Lengths, sizes: Sizes, worker: tl.tensor, b: tl.tensor, spec: tl.constexpr) -> tuple:
    """The worker's range of the sequences `b`, how many tiles of the first belong to others, and its tiles in all."""
    start, stop, share = _end_to_end(lengths, sizes, b, spec)
    done = stop <= worker * share
    reached = (start < (worker + 1) * share) & (start < stop)
    if lengths.cu_q is None and lengths.used_q is None:
        # One reduction counts both, in the halves of a word.
        counts = tl.sum(done.to(tl.int32) + (reached.to(tl.int32) << 16))
        b_first, b_end = counts & 0xFFFF, counts >> 16
    else:  # sequences without tiles may lie among them
        b_first, b_end = tl.sum(done.to(tl.int32)), tl.max(tl.where(reached, b + 1, 0))
    return b_first, b_end, worker * share - tl.max(tl.where(done, stop, 0)), share


@triton.jit
def split_sequence(lengths: Lengths, sizes: Sizes, index: tl.tensor, spec: tl.constexpr) -> tuple:
    """The combine kernel's job `index`: a sequence, its first worker and its number of workers (under 2: no job)."""
    if spec.batch_block:
        start, stop, share = _end_to_end(lengths, sizes, tl.arange(0, spec.batch_block), spec)
        first_worker = start // share
        count = (stop - 1) // share - first_worker + 1
        # Fewer sequences are split than there are workers, so jobs go to those alone.
        chosen = (count > 1) & (tl.cumsum((count > 1).to(tl.int32), 0) == index + 1)
        b = tl.sum(tl.where(chosen, tl.arange(0, spec.batch_block), 0))
        first_worker, count = tl.sum(tl.where(chosen, first_worker, 0)), tl.sum(tl.where(chosen, count, 0))
    else:
        tiles = shared_tiles(extent_of(lengths, sizes, index, spec), lengths, sizes, spec)
        b, first_worker, count = index, index * sizes.workers, tl.minimum(tiles, sizes.workers)
    return b, first_worker, count


@triton.jit
def partial_slot(worker: tl.tensor, b: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A sequence's slots are consecutive. A persistent worker may have several sequences, each a slot further on."""
    return (worker + b if spec.batch_block else worker).to(tl.int64)


@triton.jit
def count_slots(sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    workers = sizes.workers.to(tl.int64)
    return workers + sizes.batch if spec.batch_block else workers * sizes.batch
