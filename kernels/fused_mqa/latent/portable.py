"""The latent kernel in plain Triton: for any GPU, and for every option and layout that the Gluon kernel lacks."""

import triton
import triton.language as tl

from fused_mqa.common.mask import hide
from fused_mqa.common.primitives import dot, narrow, widen
from fused_mqa.common.scores import Scores, logits
from fused_mqa.common.tensors import (
    Cache,
    Descale,
    View,
    cache_row,
    element_pointers,
    find_blocks,
    load_descale,
    row_offsets,
    token_offsets,
    within,
)
from fused_mqa.latent import pieces
from fused_mqa.sm90 import pdl
from fused_mqa.split import scheduler
from fused_mqa.split.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.split.extents import visible_slots
from fused_mqa.split.results import clear_padding, normaliser, store
from fused_mqa.split.scheduler import Piece


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit(do_not_specialize=Sizes._fields)
def portable_kernel(
    q_main: View, q_rope: View, cache: Cache, k_descale: Descale, v_descale: Descale, lengths: Lengths, scoring: Scores,
    results: Destinations, batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)
    stream, cursor = scheduler.begin(lengths, sizes, pieces.locate(spec)[0], tl.arange(0, spec.batch_block), spec)
    while cursor.start < cursor.end:
        piece, following = pieces.take(pieces.Work(lengths, sizes, stream), cursor, spec)
        if piece.first < piece.stop:
            row, kv_head = cache_row(cache, cursor.b), pieces.locate(spec)[1]
            descales = load_descale(k_descale, cursor.b, kv_head), load_descale(v_descale, cursor.b, kv_head)
            _attend(q_main, q_rope, cache, row, descales, scoring, results, piece, sizes, spec)
        cursor = following
    clear_padding(results, lengths, tl.arange(0, _padded(spec.v_dim)), sizes, spec)


@triton.jit
def _load(x: View, offsets: tl.tensor, exists: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, _padded(WIDTH))
    return tl.load(
        element_pointers(x, offsets, FIRST + dims), exists[:, None] & within(dims, WIDTH)[None, :], other=0.0
    )


@triton.jit
def _attend(
    q_main: View, q_rope: View, cache: Cache, row: tl.tensor, descales: tl.tuple, scoring: Scores,
    results: Destinations, piece: Piece, sizes: Sizes, spec: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = spec.block_q
    KEYS: tl.constexpr = spec.block_k
    extent, offsets = piece.extent, tl.arange(0, ROWS)
    _, kv_head, _ = pieces.locate(spec)
    tokens, heads, exists = pieces.rows_of(extent, offsets, spec)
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
        values = widen(_load(cache.v, in_v, present, 0, spec.v_dim), main.dtype)
        own = widen(_load(cache.k, in_k, present, 0, spec.main_dim), main.dtype) if spec.own_values else values
        scores = dot(main, tl.trans(own))
        if spec.rope_dim:
            own_rope = widen(_load(cache.k, in_k, present, spec.rope_start, spec.rope_dim), main.dtype)
            scores = dot(rope, tl.trans(own_rope), scores)
        scores = hide(
            logits(scores * (scoring.scale * descales[0]), scoring), keys[None, :], lowest[:, None], highest[:, None]
        )

        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        out = dot(narrow(weights, values.dtype), values, out * decay[:, None])

    factor, lse = normaliser(top, total)
    out *= (factor * descales[1])[:, None]
    store(out, lse, scoring, results, piece, tokens, heads, tl.arange(0, out.shape[1]), sizes, spec)
