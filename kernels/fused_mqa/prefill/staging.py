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
from fused_mqa.common import devices, rows, sequences
from fused_mqa.common.integers import cdiv, next_power_of_2
from fused_mqa.common.launcher import kernel
from fused_mqa.common.primitives import narrow, widen
from fused_mqa.common.rows import Strided
from fused_mqa.common.sequences import Batch, Span, Tables, tables_of
from fused_mqa.formats import rotation
from fused_mqa.formats.integer import words

# A copy costs about as much as attending with this many tokens saves.
LEAST_TOKENS = 128
_ROOM_BYTES = 512 << 20
_REQUESTS = 256  # that `choose_kernel` takes at a time
_GATHERED = 64  # keys at a time
_GATHERING_PER_SM = 8


@triton.jit(do_not_specialize=[*sequences.SIZES, "left", "least", "room", "places"])
def choose_kernel(
    tables: Tables, chosen: Tables, origins: tl.tensor, others: tl.tensor, count: tl.tensor, q_rows: tl.tensor,
    k_rows: tl.tensor, left: tl.tensor, least: tl.tensor, room: tl.tensor, places: tl.tensor, chunk: tl.constexpr,
    size: tl.constexpr,
) -> None:  # fmt: skip
    """Describes the requests to copy in the `places` of `chosen`, and writes how many queries the `others` have.

    Packed requests move up, so that the kernels which follow have few empty places. `origins` says where each was.
    """
    batch, wanted, taken, filled = Batch(tables, count, q_rows, k_rows), tl.zeros([], tl.int64), count * 0, count * 0
    for start in range(0, count, size):
        request = start + tl.arange(0, size)
        exists, known = request < count, tl.minimum(request, count - 1)
        queries, keys = sequences.queries(batch, known), sequences.keys(batch, known)
        # Keys that no query sees are left behind. Whole chunks only, so that the others keep their edges.
        diagonal = keys.length - queries.length
        unseen = sequences.chunk_start(diagonal, chunk) if chunk else tl.maximum(diagonal - left, 0)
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
        tl.store(origins + place, request, is_listed)
        tl.store(others + request, tl.where(is_chosen, 0, queries.length), exists)
        wanted, taken, filled = tl.max(ends), taken + tl.sum(need), filled + tl.sum(is_listed.to(tl.int32))
    for start in range(filled, places + 1, size):
        place = start + tl.arange(0, size)
        if tables.cu_q is not None:
            tl.store(chosen.cu_q + place, tl.load(tables.cu_q + count), place <= places)
        tl.store(chosen.cu_k + place, taken, place <= places)
        zeroed = chosen.used_q, chosen.k_starts, chosen.k_ends, chosen.k_entries, origins
        for i in tl.static_range(len(zeroed)):
            tl.store(zeroed[i] + place, 0, place < places)


@triton.jit(do_not_specialize=rows.SIZES)
def gather_kernel(
    k: Strided, v: Strided, k_out: Strided, v_out: Strided, steps: Strided, hadamard: tl.tensor, centre: tl.tensor,
    tables: Tables, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, size: tl.constexpr,
    head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, codes: tl.constexpr, gain: tl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(tables, count, q_rows, k_rows)
    for job in range(
        tl.program_id(0), sequences.first_slot(tables.cu_k, k_rows, count, size) * heads, tl.num_programs(0)
    ):
        head = tl.cast(job % heads, tl.int32)
        sequence, span, first, _ = rows.piece(batch, job // heads, size, False)
        token, packed = first + tl.arange(0, size), Span(sequence * 0, tl.load(tables.cu_k + sequence), span.length)
        exists = token < span.length
        if codes is None:
            _copy(rows.starts(k, span, token, head), rows.starts(k_out, packed, token, head), exists, head_dim, dim)
            _copy(rows.starts(v, span, token, head), rows.starts(v_out, packed, token, head), exists, v_dim, dim)
        else:
            K: tl.constexpr = codes.keys
            V: tl.constexpr = codes.values
            k_step, v_step = words.split_steps(tl.load(rows.starts(steps, span, token, head), exists[:, None], other=0))
            column = tl.arange(0, dim)[None, :]
            keys = words.levels(rows.starts(k, span, token, head), exists, hadamard, K, head_dim, dim) * (k_step * gain)
            keys += tl.load(centre + head * head_dim + column, column < head_dim, other=0.0)
            _store(rows.starts(k_out, packed, token, head), keys, exists, head_dim)
            values = words.levels(rows.starts(v, span, token, head), exists, hadamard, V, v_dim, dim) * (v_step * gain)
            _store(rows.starts(v_out, packed, token, head), values, exists, v_dim)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, exists: tl.tensor, width: tl.constexpr) -> None:
    column = tl.arange(0, x.shape[1])[None, :]
    DTYPE: tl.constexpr = target.dtype.element_ty
    tl.store(target + column, narrow(words.saturated(x, DTYPE), DTYPE), exists[:, None] & (column < width))


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, exists: tl.tensor, width: tl.constexpr, dim: tl.constexpr) -> None:
    column = tl.arange(0, dim)[None, :]
    inside = exists[:, None] & (column < width)
    tl.store(target + column, widen(tl.load(source + column, mask=inside, other=0.0), target.dtype.element_ty), inside)


def room_for(problem: Problem, requests: int) -> int:
    """The keys that are set aside for so many requests. One at the cache's full capacity always fits."""
    key_bytes = 2 * problem.kv_heads * problem.tile_dim * (1 if problem.options.fp8 else 2)
    return max(problem.capacity, min(requests * problem.capacity, _ROOM_BYTES // key_bytes))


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
    tables = problem.q.new_empty((8, 4 * cdiv(problem.sequences + 1, 4)), dtype=torch.int32)
    cu_q, cu_k, used, starts, ends, entries, origins, others = tables.unbind()
    packing = Packing(cu_q[: places + 1] if problem.packs_q else None, cu_k, used)
    limits = problem.reach[0], least, room, places
    launch = kernel(choose_kernel, problem.options.attention_chunk, _REQUESTS)[(1,)]
    launch(tables_of(problem), Tables(*packing, starts, ends, entries), origins, others, *problem.sizes, *limits)
    cache, descales = Cached(ends, entries, starts, problem.cache.page_table), problem.descales
    if descales is not None:
        descales = Descales(*(x if x is None else x.index_select(0, origins[:places]) for x in descales))
    bounds = Bounds(problem.max_q, problem.capacity, room)
    return replace(problem, packing=packing, cache=cache, descales=descales, bounds=bounds), others


def gather(problem: Problem) -> Problem:
    """What `choose` made, over packed copies in q's type. An e4m3 cache's descales still apply."""
    heads, widths = problem.kv_heads, (problem.head_dim, problem.v_dim)
    k, v = (problem.q.new_empty((1, problem.capacity, heads, width)) for width in widths)
    size = _GATHERED // 2 if problem.format and problem.tile_dim > 128 else _GATHERED
    programs = min(problem.k_slots(size) * heads, _GATHERING_PER_SM * devices.limits(k.device).sms)
    steps = hadamard = centre = None
    if encoding := problem.encoding:
        steps, hadamard = rows.stored(problem, encoding.scales, encoding.scales)[0], encoding.hadamard
        centre = encoding.plain_centre
    gain = rotation.gain(problem.head_dim, iterations=hadamard is not None)
    launch = kernel(gather_kernel, size, *widths, problem.tile_dim, problem.format, gain)[(programs,)]
    copies = *rows.stored(problem, problem.k, problem.v), rows.strided(k), rows.strided(v)
    launch(*copies, steps, hadamard, centre, tables_of(problem), *problem.sizes, heads)
    return replace(problem, k=k, v=v, cache=None, encoding=None, format=None)
