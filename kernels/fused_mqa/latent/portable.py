"""The latent kernel in plain Triton: for any GPU, and for every option and layout that the Gluon kernel lacks."""

import triton
import triton.language as tl

from fused_mqa.common import padding_rows
from fused_mqa.common.mask import hide
from fused_mqa.common.primitives import dot, narrow
from fused_mqa.common.scores import Scores, logits
from fused_mqa.common.tensors import (
    Cache,
    View,
    cache_row,
    element_pointers,
    find_blocks,
    row_offsets,
    token_offsets,
    within,
)
from fused_mqa.decode.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.decode.scheduler import visible_slots
from fused_mqa.latent import scheduler
from fused_mqa.latent.results import finish_softmax, out_rows, partial_rows
from fused_mqa.latent.scheduler import Piece
from fused_mqa.sm90 import pdl


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit(do_not_specialize=Sizes._fields)
def portable_kernel(
    q_main: View, q_rope: View, cache: Cache, lengths: Lengths, scoring: Scores, results: Destinations,
    batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)
    line, cursor = scheduler.begin(lengths, sizes, tl.arange(0, spec.batch_block), spec)
    while cursor.start < cursor.end:
        piece, following = scheduler.take(lengths, sizes, line, cursor, spec)
        if piece.first < piece.stop:
            _attend(q_main, q_rope, cache, cache_row(cache, cursor.b), scoring, results, piece, sizes, spec)
        cursor = following
    if lengths.cu_q is not None:
        rows = padding_rows.OutRows(results.out, spec.heads * spec.v_dim, spec.v_dim, spec.v_dim)
        padding_rows.clear(
            rows, results.lse, lengths.cu_q, batch, q_rows, spec.heads, tl.arange(0, _padded(spec.v_dim))
        )


@triton.jit
def _load(x: View, offsets: tl.tensor, exists: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, _padded(WIDTH))
    return tl.load(
        element_pointers(x, offsets, FIRST + dims), exists[:, None] & within(dims, WIDTH)[None, :], other=0.0
    )


@triton.jit
def _attend(
    q_main: View, q_rope: View, cache: Cache, row: tl.tensor, scoring: Scores, results: Destinations,
    piece: Piece, sizes: Sizes, spec: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = spec.block_q
    KEYS: tl.constexpr = spec.block_k
    extent, offsets = piece.extent, tl.arange(0, ROWS)
    _, kv_head, _ = scheduler.locate(spec)
    tokens, heads, exists = scheduler.rows_of(extent, offsets, spec)
    entry, q_tokens = extent.queries.entry, extent.queries.start + tokens
    main = _load(q_main, row_offsets(q_main, entry, q_tokens, heads), exists, 0, spec.main_dim)
    if spec.rope_dim:
        rope = _load(q_rope, row_offsets(q_rope, entry, q_tokens, heads), exists, spec.rope_start, spec.rope_dim)
    lowest, highest = visible_slots(extent, tokens, sizes, spec)

    top, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, _padded(spec.v_dim)], tl.float32)
    ahead = find_blocks(cache, row, piece.first * KEYS + tl.arange(0, KEYS), extent.end)
    for block in range(piece.first, piece.stop):
        keys = block * KEYS + tl.arange(0, KEYS)
        present = (keys >= extent.first) & (keys < extent.end)  # other slots may hold NaN
        pages, ahead = ahead, find_blocks(cache, row, keys + KEYS, extent.end)
        in_k = tl.multiple_of(token_offsets(cache, cache.k, pages, keys, kv_head), cache.alignment)
        in_v = tl.multiple_of(token_offsets(cache, cache.v, pages, keys, kv_head), cache.alignment)
        values = _load(cache.v, in_v, present, 0, spec.v_dim)
        scores = dot(main, tl.trans(_load(cache.k, in_k, present, 0, spec.main_dim) if spec.own_values else values))
        if spec.rope_dim:
            scores = dot(rope, tl.trans(_load(cache.k, in_k, present, spec.rope_start, spec.rope_dim)), scores)
        scores = hide(logits(scores * scoring.scale, scoring), keys[None, :], lowest[:, None], highest[:, None])

        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        out = dot(narrow(weights, values.dtype), values, out * decay[:, None])

    out *= finish_softmax(results, scoring, piece, offsets, top, total, sizes, spec)[:, None]
    dims = tl.arange(0, out.shape[1])
    in_value = within(dims, spec.v_dim)[None, :]
    if spec.split and not piece.is_whole:
        partial, wanted = partial_rows(results, piece, offsets, sizes, spec)
        tl.store(partial + dims, out, wanted & in_value)
    else:
        whole, wanted = out_rows(results, piece, offsets, sizes, spec)
        tl.store(whole + dims, narrow(out, results.out.dtype.element_ty), wanted & in_value)
