"""Which slots of the cache a sequence's queries see, from the lengths on the device."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.mask import highest_key, lowest_key
from fused_mqa.common.sequences import Span
from fused_mqa.split.arguments import Lengths, Sizes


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
    """Whether the cache took all the sequence's tokens."""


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
    if lengths.is_lost is not None:
        fits = ~tl.load(lengths.is_lost + b)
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
def count_blocks(extent: Extent, spec: tl.constexpr) -> tl.tensor:
    """At least one, so that some worker writes the zeros of an empty sequence."""
    return tl.maximum(tl.cdiv(extent.end, spec.block_k) - extent.first // spec.block_k, 1)
