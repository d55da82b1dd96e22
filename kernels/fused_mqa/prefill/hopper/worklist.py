"""Lists the tiles of a call over a cache, from lengths that only the device knows.

A request of one tile for each KV head waits for memory, and a longer one for the tensor cores. A step that has both is
done soonest if they run side by side, so thread blocks take tiles from both ends of the list until they meet:

    front -->  chunks, the longest tiles first  |  requests of one tile, the longest last  <-- back

`balance` decides how many blocks work at the front, and which keys are split. The list is int32: a `Header`, and then
each field of `Entry` for every request.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.mask import highest_key, lowest_key
from fused_mqa.common.sequences import SIZES, Batch, Tables
from fused_mqa.prefill.hopper import balance
from fused_mqa.prefill.hopper.balance import Load
from fused_mqa.sm90 import pdl

REQUESTS = tl.constexpr(8)  # that one program enters
MERGED_VALUES = tl.constexpr(1024)  # of the output, in one job of the merge kernel


class Header(NamedTuple):
    from_front: tl.tensor
    """These two count the tiles that have been taken since each block's first."""
    from_back: tl.tensor
    tiles: tl.tensor
    front_blocks: tl.tensor
    merge_jobs: tl.tensor


class Entry(NamedTuple):
    first_tile: tl.tensor
    tiles: tl.tensor
    """Head sets x `slots` x `splits`."""
    slots: tl.tensor
    """The tiles that its rows fill."""
    splits: tl.tensor
    section: tl.tensor
    """See `scheduler`."""
    first_partial: tl.tensor
    """For these two, see `merge`."""
    first_job: tl.tensor


_HEADER = tl.constexpr(len(Header._fields))


def words(requests: int) -> int:
    return len(Header._fields) + len(Entry._fields) * requests


@triton.jit
def header_of(table: tl.tensor) -> Header:
    return Header(tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3), tl.load(table + 4))


@triton.jit
def entry_of(table: tl.tensor, count: tl.tensor, request: tl.tensor) -> Entry:
    at = table + _HEADER + request
    return Entry(
        tl.load(at), tl.load(at + count), tl.load(at + 2 * count), tl.load(at + 3 * count), tl.load(at + 4 * count),
        tl.load(at + 5 * count), tl.load(at + 6 * count),
    )  # fmt: skip


@triton.jit
def holds_tile(table: tl.tensor, count: tl.tensor, request: tl.tensor, index: tl.tensor) -> tl.tensor:
    entry = entry_of(table, count, tl.minimum(request, count - 1))
    return (request < count) & (index >= entry.first_tile) & (index < entry.first_tile + entry.tiles)


@triton.jit
def _load(
    batch: Batch, request: tl.tensor, head_sets: tl.tensor, left: tl.tensor, right: tl.tensor, spec: tl.constexpr
) -> Load:
    known = tl.minimum(request, batch.count - 1)
    q_len, k_len = sequences.queries(batch, known).length, sequences.keys(batch, known).length
    rows = tl.where(request < batch.count, q_len * spec.packed_heads, 0)
    slots = tl.cdiv(rows, 64 * spec.warpgroups)
    last, first = _seen(k_len - 1, k_len, left, right, spec), _seen(k_len - q_len, k_len, left, right, spec)
    most = tl.where(slots > 0, tl.maximum(first, last), 1.0)
    return Load(slots, slots * head_sets, rows * head_sets, most, (first + last) * 0.5)


@triton.jit
def _seen(diagonal: tl.tensor, k_len: tl.tensor, left: tl.tensor, right: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    first = tl.maximum(lowest_key(diagonal, left, spec.mask), 0)
    end = tl.minimum(highest_key(diagonal, right, spec.mask) + 1, k_len)
    return tl.maximum(tl.cdiv(end, spec.block_k) - first // spec.block_k, 1).to(tl.float32)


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
    every, load = _load(batch, other, head_sets, left, right, spec), _load(batch, own, head_sets, left, right, spec)
    choice = balance.choose(every, sms, room, most_splits, spec)
    all_splits, all_ranks = balance.apply(choice, every)
    splits, ranks = balance.apply(choice, load)
    all_tiles, all_partials = every.tiles * all_splits, tl.where(all_splits > 1, every.rows * all_splits, 0)
    all_jobs = tl.where(all_splits > 1, tl.cdiv(every.rows, MERGED_VALUES // spec.out_dim), 0)

    is_earlier = other[None, :] < own[:, None]
    goes_first = (all_ranks[None, :] > ranks[:, None]) | ((all_ranks[None, :] == ranks[:, None]) & is_earlier)
    kv_heads_in_l2 = tl.minimum(tl.maximum((in_l2 / tl.abs(ranks)).to(tl.int32), 1), kv_heads * splits)
    entry = Entry(
        tl.sum(tl.where(goes_first, all_tiles[None, :], 0), 1),
        load.tiles * splits,
        load.slots,
        splits,
        kv_heads_in_l2 * (head_sets // kv_heads),
        tl.sum(tl.where(is_earlier, all_partials[None, :], 0), 1),
        tl.sum(tl.where(is_earlier, all_jobs[None, :], 0), 1),
    )
    for field in tl.static_range(len(entry)):
        tl.store(table + _HEADER + field * count + own, entry[field], own < count)
    if tl.program_id(0) == 0:
        tiles = tl.sum(all_tiles)
        header = Header(0, 0, tiles, tl.where(tiles > sms, choice.front_blocks, sms), tl.sum(all_jobs))
        for field in tl.static_range(len(header)):
            tl.store(table + field, header[field])
