"""Device code that finds a sequence in its batch, and the keys that its queries see.

The Triton and the Gluon kernels share it. A slot is a piece of a sequence: a tile of queries or a block of keys.
In a packed batch, sequence i owns the slots from `offsets[i] // size + i`, which is always enough for it and needs
no prefix sum. Its last slot may be empty.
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


_NO_TABLES = Tables()


def tables_of(problem: Problem, shortest: int | None = None) -> Tables:
    if cache := problem.cache:
        places = cache.cache_leftpad, cache.cache_seqlens, cache.cache_batch_idx
        return Tables._make((*map(contiguous, (*(problem.packing or Packing()), *places)), shortest))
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


class Blocks(NamedTuple):
    """Some queries see key blocks first to stop - 1, and all of them see every key of whole_first to whole_stop - 1."""

    first: tl.tensor
    stop: tl.tensor
    whole_first: tl.tensor
    whole_stop: tl.tensor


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
        entry = tl.load(batch.tables.k_entries + sequence)
    return _used(_clamped(entry, start, end, batch.k_rows), batch.tables.used_k, sequence)


@triton.jit
def all_rows(offsets: tl.tensor, count: tl.tensor, rows: tl.tensor) -> Span:
    """From the first packed sequence's start to the last one's end."""
    return _clamped(count * 0, tl.load(offsets), tl.load(offsets + count), rows)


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
        low, high = slot * 0, count
        while high - low > 1:
            middle = (low + high) >> 1
            if first_slot(offsets, rows, middle, size, per_token) <= slot:
                low = middle
            else:
                high = middle
    return low


@triton.jit
def chunk_start(position: tl.tensor, chunk: tl.constexpr) -> tl.tensor:
    return tl.maximum(position, 0) // chunk * chunk


@triton.jit
def lowest_key(diagonal: tl.tensor, left: tl.tensor, chunk: tl.constexpr) -> tl.tensor:
    """The first key that the query at position `diagonal` may see. `chunk` is the `attention_chunk`."""
    key = diagonal - left
    if chunk:
        key = tl.maximum(key, chunk_start(diagonal, chunk))
    return key


@triton.jit
def highest_key(diagonal: tl.tensor, right: tl.tensor, chunk: tl.constexpr) -> tl.tensor:
    """The last one. A query before the first key lies in a chunk that has none."""
    key = diagonal + right
    if chunk:
        key = tl.minimum(key, chunk_start(diagonal, chunk) + chunk * (diagonal >= 0).to(tl.int32) - 1)
    return key


@triton.jit
def _reached(
    low: tl.tensor, high: tl.tensor, origin: tl.tensor, length: tl.tensor, left: tl.tensor, right: tl.tensor,
    chunk: tl.constexpr, size: tl.constexpr,
) -> Blocks:  # fmt: skip
    """Of `length` positions from `origin`, the blocks within reach of positions `low` to `high`."""
    end = min(max(highest_key(high, right, chunk) + 1 - origin, 0), length)
    whole_end = min(max(highest_key(low, right, chunk) + 1 - origin, 0), length)
    stop = (end + size - 1) // size
    first = min(max(lowest_key(low, left, chunk) - origin, 0) // size, stop)
    whole_first = min((max(lowest_key(high, left, chunk) - origin, 0) + size - 1) // size, stop)
    return Blocks(first, stop, whole_first, max(whole_end // size, whole_first))


@triton.jit
def visible_blocks(
    first_token: tl.tensor, last_token: tl.tensor, q_len: tl.tensor, k_len: tl.tensor, left: tl.tensor,
    right: tl.tensor, chunk: tl.constexpr, size: tl.constexpr,
) -> Blocks:  # fmt: skip
    """The last query's diagonal is the last key."""
    return _reached(first_token + k_len - q_len, last_token + k_len - q_len, 0, k_len, left, right, chunk, size)


@triton.jit
def watching_blocks(
    first_key: tl.tensor, keys: tl.constexpr, q_len: tl.tensor, k_len: tl.tensor, left: tl.tensor, right: tl.tensor,
    chunk: tl.constexpr, size: tl.constexpr,
) -> Blocks:  # fmt: skip
    """The blocks of queries that see `keys` keys from `first_key`. None sees them all if the sequence ends first."""
    seen = _reached(first_key, min(first_key + keys, k_len) - 1, k_len - q_len, q_len, right, left, chunk, size)
    return Blocks(seen.first, seen.stop, seen.whole_first, seen.whole_stop * (first_key + keys <= k_len))
