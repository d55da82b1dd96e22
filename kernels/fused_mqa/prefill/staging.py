"""Long chunks over a cache, computed from a copy of their keys and values.

A copy in 8 bits serves `fp8=True`, and one in 16 bits a cache that TMA cannot read in place, such as one of integer
codes. The host does not know the lengths, so it sets room aside by their bounds, and the device gives that to the long
requests in turn.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Bounds, Problem
from fused_mqa.call.storage import Cached, Descales, Packing
from fused_mqa.common import sequences
from fused_mqa.common.integers import cdiv, next_power_of_2
from fused_mqa.common.launcher import kernel
from fused_mqa.common.mask import droppable_keys
from fused_mqa.common.sequences import Batch, Tables, tables_of
from fused_mqa.common.tensors import Descale, descale, load_descale

# A copy costs about as much as attending with this many tokens saves.
LEAST_TOKENS = 128
ROOM_BYTES = 512 << 20
_REQUESTS = 256  # that `choose_kernel` takes at a time


@triton.jit(do_not_specialize=[*sequences.SIZES, "left", "least", "room", "places"])
def choose_kernel(
    tables: Tables, chosen: Tables, others: tl.tensor, q_descale: Descale, k_descale: Descale, v_descale: Descale,
    factors: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor, left: tl.tensor, least: tl.tensor,
    room: tl.tensor, places: tl.tensor, mask: tl.constexpr, size: tl.constexpr, kv_heads: tl.constexpr,
) -> None:  # fmt: skip
    """Describes the requests to copy in the `places` of `chosen`, and writes how many queries the `others` have.

    Packed requests move up, so that the kernels which follow have few empty places.
    Their descales move with them, into `factors`.
    """
    batch, wanted, taken, filled = Batch(tables, count, q_rows, k_rows), tl.zeros([], tl.int64), count * 0, count * 0
    padded = tl.cdiv(places, 4) * 4
    for start in range(0, count, size):
        request = start + tl.arange(0, size)
        exists, known = request < count, tl.minimum(request, count - 1)
        queries, keys = sequences.queries(batch, known), sequences.keys(batch, known)
        unseen = droppable_keys(keys.length - queries.length, left, mask)
        is_long = exists & (queries.length >= least)
        ends = wanted + tl.cumsum(tl.where(is_long, keys.length - unseen, 0).to(tl.int64), 0)
        is_chosen = is_long & (ends <= room)
        is_listed = exists if tables.cu_q is None else is_chosen
        place = filled + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        is_listed, is_chosen = is_listed & (place < places), is_chosen & (place < places)
        need = tl.where(is_chosen, keys.length - unseen, 0)
        if tables.cu_q is not None:
            tl.store(chosen.cu_q + place, queries.start, is_listed)
        tl.store(chosen.cu_k + place, taken + tl.cumsum(need, 0) - need, is_listed)
        tl.store(chosen.used_q + place, tl.where(is_chosen, queries.length, 0), is_listed)
        tl.store(chosen.k_starts + place, keys.start + unseen, is_listed)
        tl.store(chosen.k_ends + place, keys.start + unseen + need, is_listed)
        tl.store(chosen.k_entries + place, keys.entry, is_listed)
        for head in range(0 if factors is None else kv_heads):
            _move(q_descale, known, head, factors, place * kv_heads + head, is_listed)
            _move(k_descale, known, head, factors, (padded + place) * kv_heads + head, is_listed)
            _move(v_descale, known, head, factors, (2 * padded + place) * kv_heads + head, is_listed)
        tl.store(others + request, tl.where(is_chosen, 0, queries.length), exists)
        wanted, taken, filled = tl.max(ends), taken + tl.sum(need), filled + tl.sum(is_listed.to(tl.int32))
    if tables.cu_q is not None:
        owned = sequences.all_rows(tables.cu_q, count, q_rows, tl.arange(0, size))
    for start in range(filled, places + 1, size):
        place = start + tl.arange(0, size)
        if tables.cu_q is not None:
            tl.store(chosen.cu_q + place, owned.start + owned.length, place <= places)
        tl.store(chosen.cu_k + place, taken, place <= places)
        zeroed = chosen.used_q, chosen.k_starts, chosen.k_ends, chosen.k_entries
        for i in tl.static_range(len(zeroed)):
            tl.store(zeroed[i] + place, 0, place < places)


@triton.jit
def _move(
    descale: Descale, request: tl.tensor, head: tl.tensor, factors: tl.tensor, at: tl.tensor, is_listed: tl.tensor
) -> None:
    if descale is not None:
        tl.store(factors + at, load_descale(descale, request, head), is_listed)


def room_for(problem: Problem, requests: int) -> int:
    """The keys that are set aside for so many requests. One at the cache's full capacity always fits."""
    key_bytes = 2 * problem.kv_heads * problem.tile_dim * (1 if problem.options.fp8 else 2)
    return max(problem.capacity, min(requests * problem.capacity, ROOM_BYTES // key_bytes))


def most_copies(problem: Problem, least: int = LEAST_TOKENS) -> int:
    """How many requests can be long. It is rounded up, so that few numbers of tokens need plans of their own."""
    most = next_power_of_2(problem.q.shape[1] // least) if problem.packs_q else problem.sequences
    return min(most, problem.sequences)


def choose(problem: Problem, places: int, least: int) -> tuple[Problem, Tensor]:
    """Chooses among requests of `least` queries or more.

    Returns the problem of those, still over the cache, and how many queries are left of each request.
    """
    assert problem.cache
    room = room_for(problem, places)
    # Rows of whole 16 bytes, since Triton specialises on alignment.
    tables = problem.q.new_empty((6, 4 * cdiv(problem.sequences + 1, 4)), dtype=torch.int32)
    cu_k, used, starts, ends, entries, others = tables.unbind()
    packing = Packing(problem.q.new_empty(places + 1, dtype=torch.int32) if problem.packs_q else None, cu_k, used)
    limits = problem.reach[0], least, room, places
    descales, factors = problem.descales, None
    if descales is not None:
        factors = problem.q.new_empty((3, 4 * cdiv(places, 4), problem.kv_heads), dtype=torch.float32)
    kernel(choose_kernel, problem.mask, _REQUESTS, problem.kv_heads)[(1,)](
        *(tables_of(problem), Tables(*packing, starts, ends, entries), others),
        *(*map(descale, descales or Descales()), factors, *problem.sizes, *limits),
    )
    if descales is not None and factors is not None:
        descales = Descales(*(x if x is None else moved for x, moved in zip(descales, factors.unbind(), strict=True)))
    cache = Cached(ends, entries, starts, problem.cache.page_table)
    bounds = Bounds(problem.max_q, problem.capacity, room)
    return replace(problem, packing=packing, cache=cache, descales=descales, bounds=bounds), others
