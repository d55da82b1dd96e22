"""Lists the tiles of a call over a cache, from lengths that only the device knows.

Requests with the longest tiles come first. Where the tiles would leave SMs idle, their keys are split: several ways to
split are weighed by the time that the last SM would finish. The list is int32: the number of tiles, that of the partial
results, and then each field of `Entry` for every request.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.sequences import SIZES, Batch, Tables
from fused_mqa.sm90 import pdl

REQUESTS = tl.constexpr(8)  # that one program enters
_WAYS = tl.constexpr(16)
_HEADER = tl.constexpr(2)
# Times, in that of one block of keys: to change tiles, to store a partial result, and to merge them all.
_TILE_COST, _PARTIAL_COST, _MERGE_COST = tl.constexpr(1.0), tl.constexpr(1.0), tl.constexpr(1.5)


class Entry(NamedTuple):
    first_tile: tl.tensor
    tiles: tl.tensor
    """Head sets x `slots` x `splits`."""
    first_slot: tl.tensor
    """Among the partial results, if the request is split."""
    slots: tl.tensor
    """The tiles that its rows fill."""
    splits: tl.tensor
    section: tl.tensor
    """See `scheduler`."""


class _Load(NamedTuple):
    slots: tl.tensor
    most: tl.tensor
    """The blocks of the request's longest tile."""
    mean: tl.tensor


def words(requests: int) -> int:
    return _HEADER.value + len(Entry._fields) * requests


@triton.jit
def entry_of(table: tl.tensor, count: tl.tensor, request: tl.tensor) -> Entry:
    at = table + _HEADER + request
    return Entry(
        tl.load(at), tl.load(at + count), tl.load(at + 2 * count), tl.load(at + 3 * count), tl.load(at + 4 * count),
        tl.load(at + 5 * count),
    )  # fmt: skip


@triton.jit
def holds_tile(table: tl.tensor, count: tl.tensor, request: tl.tensor, index: tl.tensor) -> tl.tensor:
    entry = entry_of(table, count, tl.minimum(request, count - 1))
    return (request < count) & (index >= entry.first_tile) & (index < entry.first_tile + entry.tiles)


@triton.jit
def first_row(rows: tl.tensor, from_end: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Of a tile of `size` rows. The last tile ends with the warpgroup that has the last row."""
    return (rows + 63) // 64 * 64 - (from_end + 1) * size


@triton.jit
def _load(batch: Batch, request: tl.tensor, left: tl.tensor, right: tl.tensor, spec: tl.constexpr) -> _Load:
    known = tl.minimum(request, batch.count - 1)
    q_len, k_len = sequences.queries(batch, known).length + known * 0, sequences.keys(batch, known).length
    slots = tl.where(request < batch.count, tl.cdiv(q_len * spec.packed_heads, 64 * spec.warpgroups), 0)
    most, least = _seen(k_len - 1, k_len, left, right, spec), _seen(k_len - q_len, k_len, left, right, spec)
    most = tl.maximum(most, least)
    return _Load(slots, tl.where(slots > 0, most, 1.0), (most + least) * 0.5)


@triton.jit
def _seen(diagonal: tl.tensor, k_len: tl.tensor, left: tl.tensor, right: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    first = tl.maximum(sequences.lowest_key(diagonal, left, spec.chunk), 0)
    end = tl.minimum(sequences.highest_key(diagonal, right, spec.chunk) + 1, k_len)
    return tl.maximum(tl.cdiv(end, spec.block_k) - first // spec.block_k, 1).to(tl.float32)


@triton.jit
def _splits(most: tl.tensor, span: tl.tensor) -> tl.tensor:
    """Into how many parts of at most `span` blocks. The half keeps the rounding of a division from mattering."""
    return tl.ceil((most - 0.5) / span)


@triton.jit
def _best_span(load: _Load, head_sets: tl.tensor, sms: tl.tensor, room: tl.tensor, most_splits: tl.tensor) -> tl.tensor:
    """The most blocks that a tile should have."""
    tiles, longest, way = (load.slots * head_sets).to(tl.float32), tl.max(load.most), tl.arange(0, _WAYS)
    # Eight ways cut the longest tile into 1 to 8 parts. The others aim at one round of tiles, or two, with some slack.
    even = tl.sum(tiles * load.most) / sms * (1 + 0.07 * (way % 4) * (way % 4)) / (1 + way // 12)
    span = tl.ceil(tl.maximum(tl.where(way < 8, longest / (way + 1), even), longest / most_splits) - 0.01)

    splits = _splits(load.most[None, :], span[:, None])
    overhead = tl.where(splits > 1, _TILE_COST + _PARTIAL_COST, _TILE_COST)
    each, count = load.mean[None, :] / splits + overhead, tiles[None, :] * splits
    work, partials = tl.sum(count * each, 1), tl.sum(tl.where(splits > 1, count, 0), 1)
    # Tiles of one length run in rounds. Unequal ones fill each other's gaps, as their weighted mean length allows for.
    typical = tl.maximum(tl.sum(count * each * each, 1), 1.0) / tl.maximum(work, 1.0)
    slowest = tl.max(tl.ceil(load.most[None, :] / splits) + overhead, 1)
    time = tl.maximum(tl.ceil(work / (sms * typical) - 0.001) * typical, slowest)
    time += tl.where(partials > 0, _MERGE_COST + partials / sms, 0)
    best = tl.argmin(tl.where(partials <= room, time, float("inf")), 0)
    return tl.sum(tl.where(way == best, span, 0))


@triton.jit(do_not_specialize=[*SIZES, "head_sets", "kv_heads", "left", "right", "sms", "room", "most_splits", "in_l2"])
def worklist_kernel(
    table: tl.tensor, tables: Tables, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor, head_sets: tl.tensor,
    kv_heads: tl.tensor, left: tl.tensor, right: tl.tensor, sms: tl.tensor, room: tl.tensor, most_splits: tl.tensor,
    in_l2: tl.tensor, size: tl.constexpr, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Every program weighs all the requests, of which there are at most `size`, and enters its own."""
    pdl.await_previous_kernel(True)
    pdl.release_next_kernel(True)
    batch, other = Batch(tables, count, q_rows, k_rows), tl.arange(0, size)
    own = tl.program_id(0) * REQUESTS + tl.arange(0, REQUESTS)
    every, load = _load(batch, other, left, right, spec), _load(batch, own, left, right, spec)
    span = _best_span(every, head_sets, sms, room, most_splits)
    all_splits, splits = _splits(every.most, span).to(tl.int32), _splits(load.most, span).to(tl.int32)
    all_tiles = every.slots * head_sets * all_splits
    all_partials = tl.where(all_splits > 1, all_tiles, 0)

    all_blocks, blocks = tl.cdiv(every.most.to(tl.int32), all_splits)[None, :], tl.cdiv(load.most.to(tl.int32), splits)
    is_earlier = other[None, :] < own[:, None]
    goes_first = (all_blocks > blocks[:, None]) | ((all_blocks == blocks[:, None]) & is_earlier)
    entry = Entry(
        tl.sum(tl.where(goes_first, all_tiles[None, :], 0), 1),
        load.slots * head_sets * splits,
        tl.sum(tl.where(is_earlier, all_partials[None, :], 0), 1),
        load.slots,
        splits,
        tl.minimum(tl.maximum(in_l2 // blocks, 1), kv_heads * splits) * (head_sets // kv_heads),
    )
    for field in tl.static_range(len(entry)):
        tl.store(table + _HEADER + field * count + own, entry[field], own < count)
    if tl.program_id(0) == 0:
        tl.store(table, tl.sum(all_tiles))
        tl.store(table + 1, tl.sum(all_partials))
