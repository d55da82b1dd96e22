"""The attention kernel's loop over a cache of integer codes, whatever their bits.

The tensor cores multiply the codes as they are. Their middle and each token's scales are applied to the products:

    score = (q x codes - middle x sum(q)) x K's scale
    p     = exp2(score + log2(V's scale) - top)           the softmax weight times V's scale
    out  += p x codes - middle x sum(p)                   total += p / V's scale

With V's scale inside the maximum, p fills float16's range however large or small the values are. A slot that is not
read has scales of 0, whose logarithm masks it.
"""

import triton
import triton.language as tl

from fused_mqa.common.mask import hide
from fused_mqa.common.primitives import dot, log2, narrow, reciprocal
from fused_mqa.common.scores import logits, shifted_lse
from fused_mqa.common.tensors import Cache, View, element_pointers, find_blocks, token_offsets, within
from fused_mqa.decode.arguments import Factors, Walk
from fused_mqa.formats import centre
from fused_mqa.formats.integer import words
from fused_mqa.formats.integer.words import UNIT
from fused_mqa.split.arguments import NO_SCORE, Sizes
from fused_mqa.split.extents import visible_slots


@triton.jit
def attend(
    q: View, q_rows: tl.tensor, tokens: tl.tensor, cache: Cache, factors: Factors, sizes: Sizes, walk: Walk,
    spec: tl.constexpr,
) -> tuple:  # fmt: skip
    """The output and the LSE, in base 2, of the rotated queries at offsets `q_rows`."""
    K: tl.constexpr = spec.format.keys
    K_PARTS: tl.constexpr = K.parts
    V: tl.constexpr = spec.format.values
    V_PARTS: tl.constexpr = V.parts
    ROWS: tl.constexpr = spec.block_q
    KEYS: tl.constexpr = spec.block_k
    row, kv_head, first_tile, end_tile, stride, extent = walk
    first, end, live = extent.first, extent.end, tokens < extent.queries.length
    row_first, row_last = visible_slots(extent, tokens, sizes, spec)
    scale = factors.scores.scale

    own = None
    if factors.centres is not None:
        own = centre.of_row(factors.centres, cache.k, row, kv_head, spec.kv_heads, spec.head_dim)
    queries, q_unit, q_sum, shift = _load_queries(q, q_rows, live, scale, own, spec)
    q_middle, q_unit = tl.broadcast_to(q_sum * (-K.middle * UNIT), ROWS, KEYS), q_unit * (1 / UNIT)

    WIDTH: tl.constexpr = spec.block_d // V_PARTS
    top, totals = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS, KEYS if spec.sums_late else 1], tl.float32)
    outs: tl.tuple = ()
    for _ in tl.static_range(V_PARTS):
        outs += (tl.zeros([ROWS, WIDTH], tl.float32),)
    ahead = find_blocks(cache, row, first_tile * KEYS + tl.arange(0, KEYS), end)
    for tile in range(first_tile, end_tile, stride):
        keys = tile * KEYS + tl.arange(0, KEYS)
        present = (keys >= first) & (keys < end) if spec.starts_late else keys < end
        blocks, ahead = ahead, find_blocks(cache, row, keys + stride * KEYS, end)
        k = _load_words(cache, cache.k, blocks, keys, kv_head, present, K_PARTS, spec)
        v = _load_words(cache, cache.v, blocks, keys, kv_head, present, V_PARTS, spec)
        scales = tl.load(
            cache.scales.data + token_offsets(cache, cache.scales, blocks, keys, kv_head), present, other=0
        )
        k_scale, v_scale = words.split_scales(scales[None, :])

        scores = q_middle
        for part in tl.static_range(K_PARTS):
            scores = dot(queries[part], tl.trans(words.operand(k, part, K)), scores)
        scores = logits(scores * k_scale * q_unit, factors.scores, shift[:, None]) + log2(v_scale)
        if spec.row_mask:
            scores = hide(scores, keys[None, :], row_first[:, None], row_last[:, None])

        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, probs = tl.exp2(top - new_top)[:, None], tl.exp2(scores - new_top[:, None])
        weights = probs * reciprocal(v_scale + 2.0**-100)
        top, totals = new_top, totals * decay + (weights if spec.sums_late else tl.sum(weights, 1, keep_dims=True))
        probs = probs.to(tl.float16)
        # The middle comes off in every tile: the tensor cores round towards zero, which would bias a large sum.
        p_sum = dot(probs, tl.full([KEYS, WIDTH], 1, tl.float16))
        summed: tl.tuple = ()
        for part in tl.static_range(V_PARTS):
            rest = outs[part] * decay - p_sum * (V.middle * V.gains[part] * UNIT)
            summed += (dot(probs, words.operand(v, part, V), rest),)
        outs = summed

    total = tl.sum(totals, 1)
    divisor = tl.where(total == 0, 1, total)
    lse = tl.where(total == 0, float("-inf"), top + tl.log2(divisor))
    if factors.centres is not None:
        lse = shifted_lse(lse, factors.scores, shift)
    return _undo_hadamard(outs, 1 / (divisor * UNIT), factors.hadamard, spec), lse


@triton.jit
def _load_queries(
    q: View, q_rows: tl.tensor, live: tl.tensor, scale: tl.tensor, own_centre: tl.tensor, spec: tl.constexpr
) -> tuple:
    """The scaled queries as an operand for each part of K; and each row's unit, its sum, and its centre's score."""
    K: tl.constexpr = spec.format.keys
    PARTS: tl.constexpr = K.parts
    WORDS: tl.constexpr = spec.head_dim // PARTS
    columns = tl.arange(0, spec.block_d // PARTS)
    exists, zeros = within(columns, WORDS)[None, :], tl.zeros([live.shape[0], columns.shape[0]], tl.float32)
    parts: tl.tuple = ()
    sizes, shifts = zeros, zeros
    for part in tl.static_range(PARTS):
        dims = part * WORDS + columns
        x = tl.load(element_pointers(q, q_rows, dims), live[:, None] & exists, other=0.0).to(tl.float32) * scale
        parts += (x,)
        sizes = tl.maximum(sizes, tl.abs(x))
        if own_centre is not None:
            shifts += x * tl.load(own_centre + dims[None, :], exists, other=0.0)
    operands: tl.tuple = ()
    unit, sums = words.unit_of(sizes), zeros
    for part in tl.static_range(PARTS):
        operands += ((parts[part] * (1 / (unit * K.gains[part]))).to(tl.float16),)
        sums += operands[part].to(tl.float32) * K.gains[part]
    return operands, unit, tl.sum(sums, 1, keep_dims=True), tl.sum(shifts, 1)


@triton.jit
def _load_words(
    cache: Cache, tensor: View, blocks: tl.tensor, keys: tl.tensor, kv_head: tl.tensor, present: tl.tensor,
    PARTS: tl.constexpr, spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets = tl.multiple_of(token_offsets(cache, tensor, blocks, keys, kv_head), cache.alignment)
    columns = tl.arange(0, spec.block_d // PARTS)
    inside = present[:, None] & within(columns, spec.head_dim // PARTS)[None, :]
    return tl.load(element_pointers(tensor, offsets, columns), inside, other=0, eviction_policy="evict_first")


@triton.jit
def _undo_hadamard(parts: tl.tuple, factor: tl.tensor, hadamard: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The rows whose rotated parts these are, times `factor`. That is linear, so a partial result can have it done."""
    V: tl.constexpr = spec.format.values
    V_PARTS: tl.constexpr = V.parts
    sizes = tl.abs(parts[0]) * (1 / V.gains[0])
    for part in tl.static_range(1, V_PARTS):
        sizes = tl.maximum(sizes, tl.abs(parts[part]) * (1 / V.gains[part]))
    unit, out = words.unit_of(sizes), tl.zeros([sizes.shape[0], sizes.shape[1] * V_PARTS], tl.float32)
    for part in tl.static_range(V_PARTS):
        matrix = words.inverse_hadamard(hadamard, part, V, spec.head_dim, spec.block_d)
        out = dot(narrow(parts[part] * (1 / (unit * V.gains[part])), matrix.dtype), matrix, out)
    return out * (unit * factor[:, None] * spec.gain)
