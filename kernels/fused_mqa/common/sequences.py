"""Device code that finds a sequence in its batch.

The Triton and the Gluon kernels share it. A slot is a piece of a sequence: a tile of queries or a block of keys.
In a packed batch, sequence i owns the slots from `offsets[i] // size + i`, which is always enough for it and needs
no prefix sum. Its last slot may be empty.

An engine may pad its offsets with a lower number, such as 0 or -1. The sequences from there on are empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import Packing, contiguous

# Kernels take a `Batch`'s integers one by one, under these names, since Triton specialises on any inside a tuple.
SIZES = ["count", "q_rows", "k_rows"]


class Tables(NamedTuple):
    """Pointers or None: those of `storage.Packing`, and for a cache each sequence's first row, end and batch entry."""

    cu_q: tl.tensor = None
    cu_k: tl.tensor = None
    used_q: tl.tensor = None
    used_k: tl.tensor = None
    k_starts: tl.tensor = None
    k_ends: tl.tensor = None
    k_entries: tl.tensor = None
    shortest: tl.tensor = None
    """An integer. A sequence with fewer queries is another kernel's, and here has none."""
    last_entry: tl.tensor = None
    """The highest that `k_entries` may be. It is `opaque`."""


_NO_TABLES = Tables()


def opaque(count: int) -> int:
    """A count as a number that is never 1 or even, so that Triton compiles one kernel for all. See `revealed`."""
    return ~(count << 1)


def plain(number: int | None) -> int:
    """What `opaque` was given, or 0 for None."""
    return 0 if number is None else ~number >> 1


def tables_of(problem: Problem, shortest: int | None = None) -> Tables:
    if cache := problem.cache:
        places = cache.cache_leftpad, cache.cache_seqlens, cache.cache_batch_idx
        last_entry = None if cache.cache_batch_idx is None else opaque(problem.cache_rows - 1)
        return Tables._make((*map(contiguous, (*(problem.packing or Packing()), *places)), shortest, last_entry))
    return _NO_TABLES if problem.packing is None else Tables(*map(contiguous, problem.packing))


class Batch(NamedTuple):
    tables: Tables
    count: tl.tensor
    q_rows: tl.tensor
    k_rows: tl.tensor


class Span(NamedTuple):
    """A sequence's queries or keys: `length` rows from `start` in batch entry `entry`."""

    entry: tl.tensor
    start: tl.tensor
    length: tl.tensor


@triton.jit
def revealed(x: tl.tensor) -> tl.tensor:
    return (-1 - x) >> 1


@triton.jit
def held_to(index: tl.tensor, last: tl.tensor) -> tl.tensor:
    """`last` for an index that is negative or past it."""
    return tl.minimum(index.to(tl.uint32), last.to(tl.uint32)).to(tl.int32)


@triton.jit
def _clamped(entry: tl.tensor, start: tl.tensor, end: tl.tensor, rows: tl.tensor) -> Span:
    # Offsets live on the device, where no check can raise. Clamping keeps wrong ones inside the tensor.
    start = tl.minimum(tl.maximum(start, 0), rows)
    return Span(entry, start, tl.minimum(tl.maximum(end, start), rows) - start)


@triton.jit
def _used(span: Span, used: tl.tensor, sequence: tl.tensor) -> Span:
    if used is not None:
        span = Span(span.entry, span.start, tl.minimum(tl.maximum(tl.load(used + sequence), 0), span.length))
    return span


@triton.jit
def span_of(offsets: tl.tensor, used: tl.tensor, rows: tl.tensor, sequence: tl.tensor) -> Span:
    """A sequence's share of a tensor that has `rows` in each entry, and is packed if it has `offsets`."""
    zero = sequence * 0
    if offsets is None:
        span = Span(sequence, zero, rows)
    else:
        span = _clamped(zero, tl.load(offsets + sequence), tl.load(offsets + sequence + 1), rows)
    return _used(span, used, sequence)


@triton.jit
def queries(batch: Batch, sequence: tl.tensor) -> Span:
    span = span_of(batch.tables.cu_q, batch.tables.used_q, batch.q_rows, sequence)
    if batch.tables.shortest is not None:
        span = Span(span.entry, span.start, span.length * (span.length >= batch.tables.shortest).to(tl.int32))
    return span


@triton.jit
def keys(batch: Batch, sequence: tl.tensor) -> Span:
    entry, start, end = sequence, sequence * 0, batch.k_rows
    if batch.tables.cu_k is not None:
        entry, start, end = start, tl.load(batch.tables.cu_k + sequence), tl.load(batch.tables.cu_k + sequence + 1)
    if batch.tables.k_starts is not None:
        start = tl.load(batch.tables.k_starts + sequence)
    if batch.tables.k_ends is not None:
        end = tl.load(batch.tables.k_ends + sequence)
    if batch.tables.k_entries is not None:
        entry = held_to(tl.load(batch.tables.k_entries + sequence), revealed(batch.tables.last_entry))
    return _used(_clamped(entry, start, end, batch.k_rows), batch.tables.used_k, sequence)


@triton.jit
def all_rows(offsets: tl.tensor, count: tl.tensor, rows: tl.tensor, lanes: tl.tensor) -> Span:
    """From the first packed sequence's start to the highest offset. `lanes` counts from 0, in the caller's layout."""
    start, end, first = tl.load(offsets), tl.load(offsets + count), count * 0
    while (end < rows) & (first < count):
        end = tl.maximum(end, tl.max(tl.load(offsets + first + lanes, first + lanes < count, other=0), 0))
        first += lanes.shape[0]
    return _clamped(count * 0, start, end, rows)


@triton.jit
def unpadded(offsets: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The number of sequences before the offsets fall, and at least 1."""
    if offsets is not None:
        end, index = tl.load(offsets + count), count
        while (end < rows) & (index > 1):
            start = tl.load(offsets + index - 1)
            count = tl.where(start > end, index - 1, count)
            index, end = tl.where(start < end, 0, index - 1), start
    return count


@triton.jit
def first_slot(
    offsets: tl.tensor, rows: tl.tensor, sequence: tl.tensor, size: tl.constexpr, per_token: tl.constexpr = 1
) -> tl.tensor:
    """A token fills `per_token` of a slot's `size` places: one for each head, where heads are packed."""
    if offsets is None:
        slot = sequence * ((rows * per_token + size - 1) // size)
    else:
        slot = min(max(tl.load(offsets + sequence), 0), rows) * per_token // size + sequence
    return slot


@triton.jit
def count_slots(offsets: tl.tensor, rows: tl.tensor, count: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return first_slot(offsets, rows, unpadded(offsets, count, rows), size)


@triton.jit
def owner(
    offsets: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    slot: tl.tensor,
    size: tl.constexpr,
    per_token: tl.constexpr = 1,
) -> tl.tensor:
    """The sequence that `slot` belongs to."""
    if offsets is None:
        low = slot // ((rows * per_token + size - 1) // size)
    else:
        low, high = slot * 0, unpadded(offsets, count, rows)
        while high - low > 1:
            middle = (low + high) >> 1
            if first_slot(offsets, rows, middle, size, per_token) <= slot:
                low = middle
            else:
                high = middle
    return low
