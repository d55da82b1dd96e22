"""The split-KV attention kernel, in plain Triton."""

import triton
import triton.language as tl

from fused_mqa.common.mask import hide
from fused_mqa.common.primitives import dot, narrow, widen
from fused_mqa.common.scores import Scores, logits, shifted_lse
from fused_mqa.common.tensors import (
    Cache,
    Descale,
    View,
    element_pointers,
    load_descale,
    look_up_tile,
    row_offsets,
    tile_blocks,
    token_offsets,
    within,
)
from fused_mqa.decode import integer_loop, pieces
from fused_mqa.decode.arguments import Factors
from fused_mqa.decode.pieces import RowTile
from fused_mqa.formats import centre
from fused_mqa.formats.cache import SCALE_UNIT, widen_byte
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import pdl
from fused_mqa.split.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.split.extents import visible_slots
from fused_mqa.split.results import store
from fused_mqa.split.scheduler import Piece


@triton.jit(do_not_specialize=Sizes._fields)
def attend_kernel(
    q: View, cache: Cache, lengths: Lengths, q_descale: Descale, k_descale: Descale, v_descale: Descale,
    centres: tl.tensor, hadamard: tl.tensor, scores: Scores, results: Destinations,
    batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor, cached: tl.tensor,
    new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    factors = Factors(q_descale, k_descale, v_descale, centres, hadamard, scores)
    sequences, dims = tl.arange(0, spec.batch_block or 1), tl.arange(0, spec.block_d)
    pieces.attend_to_all(_attend_piece, q, cache, factors, results, lengths, sizes, sequences, dims, spec)


@triton.jit
def _attend_piece(
    q: View, cache: Cache, factors: Factors, results: Destinations, sizes: Sizes, row_tile: RowTile, b: tl.tensor,
    piece: Piece, stride: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to a piece of sequence b, and stores the result."""
    walk = pieces.walk_of(cache, sizes, row_tile, b, piece, stride, spec)
    row, kv_head, first_tile, end_tile, stride, extent = walk
    span, first, end = extent.queries, extent.first, extent.end
    pdl.await_previous_kernel(spec.hopper and spec.follows_append)

    tokens, heads = pieces.rows_of(row_tile, tl.arange(0, spec.block_q), spec)
    dims, live = tl.arange(0, spec.block_d), tokens < span.length
    if spec.format is not None:
        q_rows = row_offsets(q, span.entry, span.start + tokens, heads)
        out, lse = integer_loop.attend(q, q_rows, tokens, cache, factors, sizes, walk, spec)
        out = words.saturated(out, results.out.dtype.element_ty)
    else:
        FP8: tl.constexpr = cache.k.data.dtype.element_ty.is_fp8()
        in_head = within(dims, spec.head_dim)[None, :]
        pointers = element_pointers(q, row_offsets(q, span.entry, span.start + tokens, heads), dims)
        # A sequence without keys gets zeros, even if its q is NaN.
        queries = tl.load(pointers, (live & (first < end))[:, None] & in_head, other=0.0)
        descale = load_descale(factors.q_descale, b, kv_head) * load_descale(factors.k_descale, b, kv_head)
        UNIT: tl.constexpr = 1.0 if cache.scales is None else SCALE_UNIT
        scale = factors.scores.scale * descale * UNIT
        if factors.centres is not None:
            own = centre.of_row(factors.centres, cache.k, row, kv_head, spec.kv_heads, spec.head_dim) + dims[None, :]
            shift = tl.sum(queries.to(tl.float32) * tl.load(own, in_head, other=0.0), 1) * (scale * (1 / UNIT))
        if FP8:
            # e4m3 widens to float16 in one instruction a pair, so the products run in float16, whatever q's range.
            queries = queries.to(tl.float32)
            largest = tl.maximum(tl.max(tl.abs(queries), 1, keep_dims=True), 1e-30)
            largest = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            queries, scale = (queries * (1 / largest)).to(tl.float16), scale * largest

        if spec.pairs:
            q_even, q_odd = tl.split(tl.reshape(queries, spec.block_q, spec.block_d // 2, 2))

        row_first, row_last = visible_slots(extent, tokens, sizes, spec)
        ROWS: tl.constexpr = spec.block_q
        KEYS: tl.constexpr = spec.block_k
        WIDTH: tl.constexpr = spec.block_d // 2 if spec.pairs else spec.block_d
        top = tl.full([ROWS], NO_SCORE, tl.float32)
        totals = tl.zeros([ROWS, KEYS if spec.sums_late else 1], tl.float32)
        out, out_odd = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
        ahead = look_up_tile(cache, row, first_tile, end, KEYS)
        for tile in range(first_tile, end_tile, stride):
            keys = tile * KEYS + tl.arange(0, KEYS)
            # Slots outside the range may hold anything, NaN too, so they are never read.
            present = (keys >= first) & (keys < end) if spec.starts_late else keys < end
            # Looked up a tile ahead, the pages leave all of Triton's pipeline stages to K and V.
            blocks, ahead = tile_blocks(ahead, KEYS), look_up_tile(cache, row, tile + stride, end, KEYS)
            k = _load_tile(cache, cache.k, blocks, keys, kv_head, present, spec.head_dim, spec)
            v = _load_tile(cache, cache.v, blocks, keys, kv_head, present, spec.v_dim, spec)

            if spec.pairs:
                scores = dot(q_even, tl.trans(widen_byte(k, 0, spec.hopper)))
                scores = dot(q_odd, tl.trans(widen_byte(k, 1, spec.hopper)), scores) * scale
            else:
                scores = dot(queries, tl.trans(widen(k, queries.dtype))) * scale
            if cache.scales is not None:
                at = token_offsets(cache, cache.scales, blocks, keys, kv_head)
                scales = tl.load(cache.scales.data + at, present, other=0)[None, :]
                scores *= (scales << 16).to(tl.float32, bitcast=True)
            scores = logits(scores, factors.scores, None if factors.centres is None else shift[:, None])
            if spec.row_mask:
                scores = hide(scores, keys[None, :], row_first[:, None], row_last[:, None])
            else:  # a select would hold a predicate for each key, and ptxas would then issue the products one by one
                scores += tl.where(present[None, :], 0, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            decay, probs = tl.exp2(top - new_top)[:, None], tl.exp2(scores - new_top[:, None])
            top, totals = new_top, totals * decay + (probs if spec.sums_late else tl.sum(probs, 1, keep_dims=True))
            if cache.scales is not None:
                probs *= (scales & -0x10000).to(tl.float32, bitcast=True)
            probs = narrow(probs, queries.dtype)
            if spec.pairs:
                out = dot(probs, widen_byte(v, 0, spec.hopper), out * decay)
                out_odd = dot(probs, widen_byte(v, 1, spec.hopper), out_odd * decay)
            else:
                out = dot(probs, widen(v, queries.dtype), out * decay)

        if spec.pairs:
            out = tl.interleave(out, out_odd)
        total = tl.sum(totals, 1)
        out *= (load_descale(factors.v_descale, b, kv_head) * UNIT / tl.where(total == 0, 1, total))[:, None]
        lse = tl.where(total == 0, float("-inf"), top + tl.log2(tl.where(total == 0, 1, total)))
        if factors.centres is not None:
            lse = shifted_lse(lse, factors.scores, shift)
    store(out, lse, factors.scores, results, piece, tokens, heads, dims, sizes, spec)


@triton.jit
def _load_tile(
    cache: Cache,
    tensor: View,
    blocks: tl.tensor,
    keys: tl.tensor,
    kv_head: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """A tile of K or V. With `spec.pairs`, two neighbouring FP8 values come as one 16-bit element.

    V must be transposed on its way out of shared memory, and ldmatrix does that for 16-bit elements only.
    """
    offsets = tl.multiple_of(token_offsets(cache, tensor, blocks, keys, kv_head), cache.alignment)
    if spec.pairs:
        dims = tl.arange(0, spec.block_d // 2)
        pointers = (tensor.data + offsets[:, None]).to(tl.pointer_type(tl.int16)) + dims[None, :]
        in_head = within(dims, WIDTH // 2)
    else:
        dims = tl.arange(0, spec.block_d)
        pointers = element_pointers(tensor, offsets, dims)
        in_head = within(dims, WIDTH)
    return tl.load(pointers, present[:, None] & in_head[None, :], other=0.0, eviction_policy="evict_first")
