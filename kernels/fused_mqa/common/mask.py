"""Which keys a query sees: one run of them, whose ends never fall from one query to the next. Every kernel asks here.

The window's `left` and `right` are run-time integers. The other options are compiled in, as the constant `mask`, which
is a `features.Mask`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Blocks(NamedTuple):
    """Some queries see key blocks first to stop - 1, and all of them see every key of whole_first to whole_stop - 1."""

    first: tl.tensor
    stop: tl.tensor
    whole_first: tl.tensor
    whole_stop: tl.tensor


@triton.jit
def _chunk_start(position: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    return tl.maximum(position, 0) // mask.attention_chunk * mask.attention_chunk


@triton.jit
def lowest_key(diagonal: tl.tensor, left: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    """The first key that the query at position `diagonal` may see."""
    key = diagonal - left
    if mask.attention_chunk:
        key = tl.maximum(key, _chunk_start(diagonal, mask))
    return key


@triton.jit
def highest_key(diagonal: tl.tensor, right: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    """The last one. A query before the first key lies in a chunk that has none."""
    key = diagonal + right
    if mask.attention_chunk:
        key = tl.minimum(key, _chunk_start(diagonal, mask) + mask.attention_chunk * (diagonal >= 0).to(tl.int32) - 1)
    return key


@triton.jit
def earliest_query(key: tl.tensor, right: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    """The position of the first query that may see a key. Seen from a key, the window's sides change places."""
    return lowest_key(key, right, mask)


@triton.jit
def latest_query(key: tl.tensor, left: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    return highest_key(key, left, mask)


@triton.jit
def droppable_keys(diagonal: tl.tensor, left: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    """How many leading keys can be cut off, from this query on, so that every query still sees the same keys."""
    return _chunk_start(diagonal, mask) if mask.attention_chunk else tl.maximum(diagonal - left, 0)


@triton.jit
def hide(logits: tl.tensor, keys: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """-inf for the keys outside their row's range. `lowest` may be None."""
    visible = keys <= highest
    if lowest is not None:
        visible &= keys >= lowest
    return tl.where(visible, logits, float("-inf"))


@triton.jit
def _blocks(
    lowest: tl.tensor, whole_lowest: tl.tensor, whole_highest: tl.tensor, highest: tl.tensor, origin: tl.tensor,
    length: tl.tensor, size: tl.constexpr,
) -> Blocks:  # fmt: skip
    """Of `length` positions from `origin`, the blocks that the outer bounds reach and that the inner ones cover."""
    end, whole_end = min(max(highest + 1 - origin, 0), length), min(max(whole_highest + 1 - origin, 0), length)
    stop = (end + size - 1) // size
    first = min(max(lowest - origin, 0) // size, stop)
    whole_first = min((max(whole_lowest - origin, 0) + size - 1) // size, stop)
    return Blocks(first, stop, whole_first, max(whole_end // size, whole_first))


@triton.jit
def k_block_range(
    first_token: tl.tensor, last_token: tl.tensor, q_len: tl.tensor, k_len: tl.tensor, left: tl.tensor,
    right: tl.tensor, mask: tl.constexpr, size: tl.constexpr,
) -> Blocks:  # fmt: skip
    """The blocks of keys that these queries see. The last query's diagonal is the last key."""
    low, high = first_token + k_len - q_len, last_token + k_len - q_len
    lowest, whole_lowest = lowest_key(low, left, mask), lowest_key(high, left, mask)
    return _blocks(lowest, whole_lowest, highest_key(low, right, mask), highest_key(high, right, mask), 0, k_len, size)


@triton.jit
def q_block_range(
    first_key: tl.tensor, keys: tl.constexpr, q_len: tl.tensor, k_len: tl.tensor, left: tl.tensor, right: tl.tensor,
    mask: tl.constexpr, size: tl.constexpr,
) -> Blocks:  # fmt: skip
    """The blocks of queries that see `keys` keys from `first_key`. None sees them all if the sequence ends first."""
    last_key = min(first_key + keys, k_len) - 1
    earliest, whole_earliest = earliest_query(first_key, right, mask), earliest_query(last_key, right, mask)
    whole_latest, latest = latest_query(first_key, left, mask), latest_query(last_key, left, mask)
    seen = _blocks(earliest, whole_earliest, whole_latest, latest, k_len - q_len, q_len, size)
    return Blocks(seen.first, seen.stop, seen.whole_first, seen.whole_stop * (first_key + keys <= k_len))
