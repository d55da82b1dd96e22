"""Long chunks over a cache, computed from a copy of their keys and values.

A copy in 8 bits serves `fp8=True`, and one in 16 bits a cache that TMA cannot read in place. The host does not know the
lengths, so it sets room aside by their bounds, and the device gives that to the long requests in turn.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Bounds, Problem
from fused_mqa.call.storage import Cached, Packing
from fused_mqa.common import rows, sequences
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import kernel
from fused_mqa.common.primitives import widen
from fused_mqa.common.rows import Strided
from fused_mqa.common.sequences import Batch, Span, Tables, tables_of

# A copy costs about as much as attending with this many tokens saves.
LEAST_TOKENS = 128
_ROOM_BYTES = 512 << 20
_REQUESTS = 256  # that `choose_kernel` takes at a time
_GATHERED = 64  # keys in one program


@triton.jit(do_not_specialize=[*sequences.SIZES, "left", "least", "room"])
def choose_kernel(
    tables: Tables, chosen: Tables, others: tl.tensor, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor,
    left: tl.tensor, least: tl.tensor, room: tl.tensor, chunk: tl.constexpr, size: tl.constexpr,
) -> None:  # fmt: skip
    """Fills in `chosen`, in which only the requests to copy have queries and keys, and the queries of the `others`."""
    batch, wanted, taken = Batch(tables, count, q_rows, k_rows), tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    tl.store(chosen.cu_k, 0)
    for start in range(0, count, size):
        request = start + tl.arange(0, size)
        exists, known = request < count, tl.minimum(request, count - 1)
        queries, keys = sequences.queries(batch, known), sequences.keys(batch, known)
        # Keys that no query sees are left behind. Whole chunks only, so that the others keep their edges.
        diagonal = keys.length - queries.length
        unseen = sequences.chunk_start(diagonal, chunk) if chunk else tl.maximum(diagonal - left, 0)
        is_long = exists & (queries.length >= least)
        need = tl.where(is_long, keys.length - unseen, 0)
        ends = wanted + tl.cumsum(need.to(tl.int64), 0)
        is_chosen = is_long & (ends <= room)
        offsets = taken + tl.cumsum(tl.where(is_chosen, need, 0).to(tl.int64), 0)
        wanted, taken = tl.max(ends), tl.max(offsets)
        tl.store(chosen.cu_k + request + 1, offsets, exists)
        tl.store(chosen.used_q + request, tl.where(is_chosen, queries.length, 0), exists)
        tl.store(others + request, tl.where(is_chosen, 0, queries.length), exists)
        tl.store(chosen.k_starts + request, keys.start + unseen, exists)
        tl.store(chosen.k_ends + request, tl.where(is_chosen, keys.start + keys.length, 0), exists)
        tl.store(chosen.k_entries + request, keys.entry, exists)


@triton.jit(do_not_specialize=rows.SIZES)
def gather_kernel(
    k: Strided, v: Strided, k_out: Strided, v_out: Strided, tables: Tables, count: tl.tensor, q_rows: tl.tensor,
    k_rows: tl.tensor, heads: tl.tensor, size: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0) % heads
    sequence, span, first, _ = rows.piece(Batch(tables, count, q_rows, k_rows), tl.program_id(0) // heads, size, False)
    if first < span.length:
        token, packed = first + tl.arange(0, size), Span(sequence * 0, tl.load(tables.cu_k + sequence), span.length)
        _copy(
            rows.starts(k, span, token, head),
            rows.starts(k_out, packed, token, head),
            token < span.length,
            head_dim,
            dim,
        )
        _copy(
            rows.starts(v, span, token, head), rows.starts(v_out, packed, token, head), token < span.length, v_dim, dim
        )


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, exists: tl.tensor, width: tl.constexpr, dim: tl.constexpr) -> None:
    column = tl.arange(0, dim)[None, :]
    inside = exists[:, None] & (column < width)
    tl.store(target + column, widen(tl.load(source + column, mask=inside, other=0.0), target.dtype.element_ty), inside)


def room_for(problem: Problem, requests: int) -> int:
    """The keys that are set aside for so many requests. One at the cache's full capacity always fits."""
    key_bytes = 2 * problem.kv_heads * problem.tile_dim * (1 if problem.options.fp8 else 2)
    return max(problem.capacity, min(requests * problem.capacity, _ROOM_BYTES // key_bytes))


def choose(problem: Problem, takes_all: bool) -> tuple[Problem, Tensor]:
    """The problem of the chosen requests, still over the cache, and how many queries are left of each request."""
    assert problem.cache
    count, q = problem.sequences, problem.q
    room = room_for(problem, count if takes_all else min(count, q.shape[0] * q.shape[1] // LEAST_TOKENS))
    # Rows of whole 16 bytes, since Triton specialises on alignment.
    tables = q.new_empty((6, 4 * cdiv(count + 1, 4)), dtype=torch.int32)
    offsets, used, others, starts, ends, entries = tables.unbind()
    chosen = Tables(cu_k=offsets, used_q=used, k_starts=starts, k_ends=ends, k_entries=entries)
    limits = problem.reach[0], 1 if takes_all else LEAST_TOKENS, room
    launch = kernel(choose_kernel, problem.options.attention_chunk, _REQUESTS)[(1,)]
    launch(tables_of(problem), chosen, others, *problem.sizes, *limits)
    packing = Packing(problem.packing.cu_seqlens_q if problem.packing else None, offsets, used)
    cache = Cached(ends, entries, starts, problem.cache.page_table)
    return replace(problem, packing=packing, cache=cache, bounds=Bounds(problem.max_q, problem.capacity, room)), others


def gather(problem: Problem) -> Problem:
    """What `choose` made, over packed copies in q's type. An e4m3 cache's descales still apply."""
    heads, widths = problem.kv_heads, (problem.head_dim, problem.v_dim)
    k, v = (problem.q.new_empty((1, problem.capacity, heads, width)) for width in widths)
    launch = kernel(gather_kernel, _GATHERED, *widths, problem.tile_dim)[(problem.k_slots(_GATHERED) * heads,)]
    sources = rows.stored(problem, problem.k, problem.v)
    launch(*sources, rows.strided(k), rows.strided(v), tables_of(problem), *problem.sizes, heads)
    return replace(problem, k=k, v=v, cache=None)
