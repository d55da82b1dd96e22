"""The plain PyTorch definition of every operation. The kernels are tested against it.

Tensors are `[batch, seq, heads, dim]`. Float64 inputs are computed in float64 and all others in float32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# The most scores, or widened keys, held at once: 256 MiB in float32.
_CHUNK_ELEMENTS = 2**26
# Of the step between a row's integer codes. The margin keeps the row's largest value in range as the step is rounded.
STEP_RANGE, STEP_MARGIN = (2.0**-50, 2.0**50), 1 + 2.0**-7


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    return_softmax_lse: bool = False,
    rows: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    qv: Tensor | None = None,
) -> Any:
    """Attention of q over k and v, in q's dtype, with memory linear in the length.

    Masks align bottom-right: query i stands at key position `i + kv_len - q_len`, and sees `window_size[0]` keys
    before that and `window_size[1]` after it. A negative side is unbounded, and `causal` makes the right side 0.
    With `attention_chunk`, positions are cut into chunks of that many, and a query sees no key outside its own.
    A row that sees no key gives 0, and an LSE of -inf. `sinks` holds a logit for each head, which joins the softmax's
    denominator and the LSE, and has no value. With `qv`, which has V's width, the scores are `q x k + qv x v`, and
    the default scale counts the columns of both.

    `rows`, a 1-D tensor of query indices, computes only those: the output is `[batch, len(rows), heads, dim]`.
    With `return_softmax_lse` the result is `(out, lse)`; lse is `[batch, heads, seq]`, in natural log.
    """
    if qv is not None:
        q, k = torch.cat((q, qv), -1), torch.cat((k, v), -1)
    batch, q_len, heads, head_dim = q.shape
    dtype, count = _working_dtype(q), q_len if rows is None else len(rows)
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    out = q.new_zeros(batch, count, heads, v.shape[-1])
    lse = q.new_full((batch, heads, count), -torch.inf, dtype=dtype)
    if sinks is not None:
        lse[:] = sinks[:, None]
    for batches, chunk, _, hidden, keys, values in _pieces(q, k, v, rows, causal, window_size, attention_chunk):
        queries = q[batches, chunk if rows is None else rows[chunk].to(q.device)]
        scores = _scores(_grouped(queries.to(dtype), k.shape[2]), keys, scale, softcap)
        weights, total, row_lse = _exponentials(scores, hidden, sinks)
        out[batches, chunk] = _ungrouped(weights @ values / total, heads)
        lse[batches, :, chunk] = row_lse.view(len(queries), heads, -1)
    return (out, lse) if return_softmax_lse else out


def gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """A loss's gradients in q, k and v, given those in `attention`'s output and LSE. Memory is linear in the length."""
    dtype, kv_heads = _working_dtype(q), k.shape[2]
    scale = q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale
    d_q, d_k, d_v = q.new_zeros(q.shape), *(x.new_zeros(x.shape, dtype=dtype) for x in (k, v))
    for batches, chunk, span, hidden, keys, values in _pieces(q, k, v, None, causal, window_size, attention_chunk):
        queries, d_rows = (_grouped(x[batches, chunk].to(dtype), kv_heads) for x in (q, d_out))
        scores = _scores(queries, keys, scale, softcap)
        weights, total, _ = _exponentials(scores, hidden, sinks)
        weights /= total
        d_weights = d_rows @ values.mT
        d_weights -= torch.linalg.vecdot(weights, d_weights)[..., None]
        if d_lse is not None:
            d_weights += d_lse[batches, :, chunk].reshape(total.shape)
        d_scores = d_weights.mul_(weights)
        if softcap > 0:
            d_scores *= 1 - (scores / softcap) ** 2
        d_q[batches, chunk] = _ungrouped(d_scores @ keys * scale, q.shape[2])
        d_k[batches, span] += (d_scores.mT @ queries * scale).transpose(1, 2)
        d_v[batches, span] += (weights.mT @ d_rows).transpose(1, 2)
    return d_q, d_k.to(q.dtype), d_v.to(q.dtype)


def sink_gradients(sinks: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None) -> Tensor:
    """The same loss's gradient in `sinks`. A row with an LSE of -inf belongs to no sequence, and adds nothing."""
    slope = -(out.to(lse.dtype) * d_out).sum(-1).mT
    if d_lse is not None:
        slope = slope + d_lse
    return torch.where(lse == -torch.inf, 0, torch.exp(sinks[:, None] - lse) * slope).sum((0, 2)).to(sinks.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = True, positions: Tensor | None = None) -> Tensor:
    """Rotary position embedding of x, in x's dtype.

    `cos` and `sin` are `[max_position, rotary_dim / 2]`; dimensions past `rotary_dim` are left as they are.
    `interleaved` pairs dimensions 0 and 1, 2 and 3, ... (GPT-J); otherwise 0 pairs with `rotary_dim / 2` (GPT-NeoX).
    `positions` is `[seq]` or `[batch, seq]`, and counts from 0 if left out.
    """
    dtype = _working_dtype(x)
    half = cos.shape[-1]
    if positions is None:
        positions = torch.arange(x.shape[1], device=x.device)
    c, s = (table[positions.long()].unsqueeze(-2).to(dtype) for table in (cos, sin))
    pairs = x[..., : 2 * half].to(dtype)
    a, b = (pairs[..., 0::2], pairs[..., 1::2]) if interleaved else pairs.chunk(2, dim=-1)
    rotated = torch.stack((a * c - b * s, a * s + b * c), dim=-1 if interleaved else -2).flatten(-2)
    return torch.cat((rotated.to(x.dtype), x[..., 2 * half :]), dim=-1)


def held_to(indices: Tensor, count: int) -> Tensor:
    """Page ids or cache rows, with the last of `count` in place of any that is out of range."""
    return indices.where((indices >= 0) & (indices < count), count - 1)


def read_cache(cache: Tensor, row: int, length: int, page_table: Tensor | None = None) -> Tensor:
    """The first `length` tokens of a row of `cache`, which is `[rows, max_len, ...]` or `[pages, page_size, ...]`."""
    row = row if 0 <= row < len(cache if page_table is None else page_table) else -1
    if page_table is None:
        return cache[row, :length]
    pages = held_to(page_table[row, : -(-length // cache.shape[1])], len(cache))
    return _indexable(cache)[pages].view(cache.dtype).flatten(0, 1)[:length]


def write_cache(
    cache: Tensor,
    new: Tensor,
    starts: Tensor,
    counts: Tensor,
    rows: Tensor | None = None,
    page_table: Tensor | None = None,
) -> None:
    """Puts the first `counts[b]` tokens of `new[b]` into row `rows[b]` of `cache`, from position `starts[b]` on.

    A token whose row or page is out of range is left out.
    """
    if new.numel() == 0 or cache.numel() == 0 or (page_table is not None and page_table.numel() == 0):
        return
    tokens, cache, new = new.shape[1], _indexable(cache), _indexable(new)
    index = torch.arange(len(new) * tokens, device=new.device)
    b, token = index // tokens, index % tokens
    block, position, is_taken = b if rows is None else rows[b], starts[b] + token, token < counts[b]
    if page_table is not None:
        row, page = held_to(block, len(page_table)), held_to(position // cache.shape[1], page_table.shape[1])
        is_taken, block, position = is_taken & (row == block), page_table[row, page], position % cache.shape[1]
    is_taken &= block == held_to(block, len(cache))
    # Selecting the taken tokens would wait for the device. So the others repeat the first of them, and if there is
    # none, all rewrite the cache's first slot with what it holds.
    index, has_any = torch.where(is_taken, index, is_taken.int().argmax()), is_taken.any()
    written = torch.where(has_any, new[b[index], token[index]], cache[0, 0])
    cache[block[index] * has_any, position[index] * has_any] = written


def quantise(x: Tensor, bits: int, widest_step: float | None = None) -> tuple[Tensor, Tensor]:
    """Each row of x as int16 words of `bits`-bit codes, and a bfloat16 step. Code c stands for `c - (2**bits - 1) / 2`.

    The levels span the row, unless that makes the step wider than `widest_step` times its RMS. A row that is not finite
    gets a step of NaN. Word w holds values w, w + words, ..., from its low bits up.
    """
    x, middle, half = x.float(), (2**bits - 1) / 2, 2 ** (bits - 1)
    step = x.abs().amax(-1, keepdim=True) * (STEP_MARGIN / middle)
    if widest_step is not None:
        step = step.minimum(x.square().mean(-1, keepdim=True).sqrt() * widest_step)
    step = (step.clamp(*STEP_RANGE).view(torch.int32) & -0x10000).view(torch.float32)
    # By magnitude, since 16-bit inputs often tie, and ties that all go one way add up over a long sequence.
    size = (x.abs() / step).nan_to_num(0).clamp(max=middle).int()
    codes = torch.where(x < 0, half - 1 - size, half + size).unflatten(-1, (16 // bits, -1))
    words = (codes << torch.arange(0, 16, bits, device=x.device)[:, None]).sum(-2)
    return words.to(torch.int16), step[..., 0].masked_fill(~x.isfinite().all(-1), torch.nan).bfloat16()


def dequantise(words: Tensor, step: Tensor, bits: int) -> Tensor:
    """The float32 rows that the results of `quantise` stand for."""
    codes = torch.cat([words >> shift & 2**bits - 1 for shift in range(0, 16, bits)], -1)
    return (codes - (2**bits - 1) / 2) * step.float()[..., None]


def _indexable(x: Tensor) -> Tensor:
    """PyTorch cannot index FP8 by tensors on every device."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _hidden(positions: Tensor, keys: Tensor, left: int, right: int, attention_chunk: int) -> Tensor:
    """`[rows, keys]`: true where the key lies outside the row's window or its chunk."""
    ahead = keys - positions[:, None]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    return hidden | (keys // attention_chunk != positions[:, None] // attention_chunk) if attention_chunk else hidden


def _pieces(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor | None,
    causal: bool,
    window_size: tuple[int, int],
    attention_chunk: int,
) -> Iterator[tuple[slice, slice, slice, Tensor, Tensor, Tensor]]:
    """Slices of the batch, of `rows` and of the keys that those see; the mask; and k and v, heads first and widened."""
    (batch, q_len, heads, head_dim), (kv_len, kv_heads) = q.shape, k.shape[1:3]
    left, right = window_size[0], 0 if causal else window_size[1]
    # The host's copy bounds each chunk's keys without waiting for the device.
    indices = range(q_len) if rows is None else rows.tolist()
    if rows is not None and any(not 0 <= index < q_len for index in indices):
        raise ValueError(f"rows must lie in [0, {q_len}), the positions of q")
    shift = kv_len - q_len
    positions = shift + (torch.arange(q_len, device=q.device) if rows is None else rows.to(q.device))
    rows_at_once = max(1, min(len(indices), _CHUNK_ELEMENTS // max(1, heads * kv_len)))
    batch_at_once = max(1, _CHUNK_ELEMENTS // max(1, kv_len * max(heads * rows_at_once, kv_heads * head_dim)))
    for b in range(0, batch, batch_at_once):
        batches = slice(b, b + batch_at_once)
        keys, values = (x[batches].transpose(1, 2).to(_working_dtype(q)).contiguous() for x in (k, v))
        for r in range(0, len(indices), rows_at_once):
            chunk = slice(r, r + rows_at_once)
            first = 0 if left < 0 else max(0, min(indices[chunk]) + shift - left)
            end = kv_len if right < 0 else min(kv_len, max(indices[chunk]) + shift + right + 1)
            if attention_chunk:
                first = max(first, (min(indices[chunk]) + shift) // attention_chunk * attention_chunk)
            if first < end:
                hidden = _hidden(
                    positions[chunk], torch.arange(first, end, device=q.device), left, right, attention_chunk
                )
                yield batches, chunk, slice(first, end), hidden, keys[:, :, first:end], values[:, :, first:end]


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """`[batch, kv_heads, group x rows, dim]`: a group's heads share one product, so K and V are never repeated."""
    return x.transpose(1, 2).reshape(len(x), kv_heads, -1, x.shape[3])


def _ungrouped(x: Tensor, heads: int) -> Tensor:
    return x.view(len(x), heads, -1, x.shape[3]).transpose(1, 2)


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float) -> Tensor:
    scores = (q * scale) @ k.mT
    return softcap * torch.tanh(scores / softcap) if softcap > 0 else scores


def _exponentials(scores: Tensor, hidden: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax's numerators and denominators, and the LSE."""
    scores, empty = scores.unflatten(2, (-1, len(hidden))).masked_fill(hidden, -torch.inf), hidden.all(-1, keepdim=True)
    if sinks is not None:  # as one more key, whose weight is dropped at the end
        column = sinks.to(scores.dtype).reshape(1, *scores.shape[1:3], 1, 1)
        scores, empty = torch.cat((scores, column.expand(*scores.shape[:4], 1)), -1), empty & (column == -torch.inf)
    top = scores.detach().amax(-1, keepdim=True).masked_fill(empty, 0)
    weights = torch.exp(scores - top)
    total, weights = weights.sum(-1, keepdim=True).masked_fill(empty, 1), weights[..., : hidden.shape[1]]
    return weights.flatten(2, 3), total.flatten(2, 3), (top + total.log()).masked_fill(empty, -torch.inf).flatten(2, 3)


def sparse_attention(
    q: Tensor, cache: Tensor, indices: Tensor, *, return_softmax_lse: bool = False, **keywords: Any
) -> Any:
    """Each token of q, `[tokens, heads, dim]`, over its own slots of a cache. The LSE is `[heads, tokens]`.

    The keywords are those of `sparse_statistics`.
    """
    out, lse, _, _ = sparse_statistics(q, cache, indices, **keywords)
    return (out, lse.T) if return_softmax_lse else out


def sparse_statistics(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    lengths: Tensor | None = None,
    head_dim_v: int = 512,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    read: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output; and as `[tokens, heads]` the LSE, the LSE without the sinks, and the largest logit.

    A cache is `[pages, page_size, 1, dim]`, and an index is `page x page_size + offset`. One that is outside the cache,
    or past the token's entry of `lengths`, is no key. A value is the first `head_dim_v` columns of its key. For a cache
    of bytes, give `fused_mqa.read_sparse_cache` as `read`.
    """
    (tokens, heads, dim), dtype = q.shape, _working_dtype(q)
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    lists: list[Any] = [(cache, indices, lengths), (extra_cache, extra_indices, extra_lengths)]
    lists = [(x, _chosen_slots(x, *chosen)) for x, *chosen in lists if x is not None and len(x) and chosen[0].numel()]
    out = q.new_zeros(tokens, heads, head_dim_v)
    keys_lse, top = q.new_full((2, tokens, heads), -torch.inf, dtype=dtype)
    sink = -torch.inf if sinks is None else sinks.to(dtype)
    at_once = max(1, _CHUNK_ELEMENTS // max(1, sum(slots.shape[1] for _, slots in lists) * max(heads, dim)))
    for start in range(0, tokens if lists else 0, at_once):
        chunk = slice(start, start + at_once)
        hidden = torch.cat([slots[chunk] for _, slots in lists], 1) < 0
        keys = torch.cat([(read or _read_slots)(x, slots[chunk]).to(dtype) for x, slots in lists], 1)
        keys = keys.masked_fill(hidden[..., None], 0)
        scores = _scores(q[chunk].to(dtype), keys, scale, 0.0).masked_fill(hidden[:, None], -torch.inf)
        keys_lse[chunk], top[chunk] = scores.logsumexp(-1), scores.amax(-1)
        weights = scores.softmax(-1) * (keys_lse[chunk] - sink).sigmoid()[..., None]
        out[chunk] = weights.masked_fill(hidden[:, None], 0) @ keys[..., :head_dim_v]
    return out, keys_lse if sinks is None else keys_lse.logaddexp(sinks.to(dtype)), keys_lse, top


def _chosen_slots(cache: Tensor, indices: Tensor, lengths: Tensor | None) -> Tensor:
    """With -1 for each index that is no key."""
    is_key = (indices >= 0) & (indices.long() < cache.shape[0] * cache.shape[1])
    if lengths is not None:
        is_key &= torch.arange(indices.shape[1], device=indices.device) < lengths[:, None]
    return indices.long().where(is_key, -1)


def _read_slots(cache: Tensor, slots: Tensor) -> Tensor:
    return _indexable(cache)[slots // cache.shape[1], slots % cache.shape[1], 0].view(cache.dtype)
