"""A paged decode kernel in Triton, shaped like an engine's: it has a plan, and a cache layout of its own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PAGE = tl.constexpr(16)
PAGES_OF_A_SPLIT = 32
ROWS = tl.constexpr(16)  # the most query heads of one KV head


@triton.jit
def _split(Q, Cache, Table, Work, Parts, Lses, width, group, scale, DIM: tl.constexpr):  # noqa: ANN001, ANN202
    """One KV head's queries over one split of a sequence's keys."""
    split, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence, start, end = tl.load(Work + 3 * split), tl.load(Work + 3 * split + 1), tl.load(Work + 3 * split + 2)
    rows, slots, dims = tl.arange(0, ROWS), tl.arange(0, PAGE), tl.arange(0, DIM)
    heads, is_head = kv_head * group + rows, rows < group
    q = tl.load(Q + (sequence * kv_heads * group + heads[:, None]) * DIM + dims, mask=is_head[:, None], other=0)
    top = tl.full([ROWS], -float("inf"), tl.float32)
    total, out = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM], tl.float32)
    for first in range(start, end, PAGE):
        page = tl.load(Table + sequence * width + first // PAGE).to(tl.int64)
        keys = Cache + ((page * kv_heads + kv_head) * 2 * PAGE + slots[:, None]) * DIM + dims
        used = first + slots < end
        k, v = tl.load(keys, mask=used[:, None], other=0), tl.load(keys + PAGE * DIM, mask=used[:, None], other=0)
        scores = tl.where(used[None, :], tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        out = out * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        total, top = total * decay + tl.sum(weights, 1), new_top
    own = split * kv_heads * group + heads
    tl.store(Parts + own[:, None] * DIM + dims, out / total[:, None], mask=is_head[:, None])
    tl.store(Lses + own, top + tl.log(total), mask=is_head)


@triton.jit
def _combine(Parts, Lses, Offsets, Out, DIM: tl.constexpr):  # noqa: ANN001, ANN202
    sequence, head, heads, dims = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.arange(0, DIM)
    top, total, out = -float("inf"), 0.0, tl.zeros([DIM], tl.float32)
    for split in range(tl.load(Offsets + sequence), tl.load(Offsets + sequence + 1)):
        lse = tl.load(Lses + split * heads + head)
        new_top = tl.maximum(top, lse)
        weight, decay = tl.exp(lse - new_top), tl.exp(top - new_top)
        out = out * decay + weight * tl.load(Parts + (split * heads + head) * DIM + dims)
        total, top = total * decay + weight, new_top
    tl.store(Out + (sequence * heads + head) * DIM + dims, out / tl.maximum(total, 1.0))


def plan(q: Tensor, k: Tensor, v: Tensor, cache_seqlens: Tensor, page_table: Tensor) -> dict[str, Any]:
    """Once for a batch, from shapes and lengths: cuts each sequence into splits, and makes room for their results."""
    _, queries, heads, dim = q.shape
    if (queries, k.shape[1]) != (1, PAGE.value) or heads > ROWS.value * k.shape[2] or dim not in (64, 128):
        raise NotImplementedError("one query, pages of 16, widths of 64 or 128, and groups of up to 16 heads")
    work, offsets, step = [], [0], PAGES_OF_A_SPLIT * PAGE.value
    for sequence, length in enumerate(cache_seqlens.tolist()):
        work += [(sequence, start, min(start + step, length)) for start in range(0, length, step)]
        offsets.append(len(work))
    return {
        "work": cache_seqlens.new_tensor(work),
        "offsets": cache_seqlens.new_tensor(offsets),
        "parts": q.new_empty(len(work), heads, dim, dtype=torch.float32),
        "lses": q.new_empty(len(work), heads, dtype=torch.float32),
    }


def pack(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Not timed: stores the cache as `[pages, kv_heads, 2, slots, dim]`. It goes to `run` in the place of k."""
    if k.shape != v.shape:
        raise NotImplementedError("keys and values of one width")
    cache = torch.stack([k, v], 1).permute(0, 3, 1, 2, 4).contiguous()
    return q.contiguous(), cache, cache


def run(
    q: Tensor,
    cache: Tensor,
    _: Tensor,
    causal: bool,
    page_table: Tensor,
    work: Tensor,
    offsets: Tensor,
    parts: Tensor,
    lses: Tensor,
    softmax_scale: float | None = None,
) -> Tensor:
    """Timed. A single query sees every key, so `causal` changes nothing."""
    (batch, _, heads, dim), kv_heads, out = q.shape, cache.shape[1], torch.empty_like(q)
    shape = page_table.stride(0), heads // kv_heads, softmax_scale or dim**-0.5, dim
    _split[len(work), kv_heads](q, cache, page_table, work, parts, lses, *shape)
    _combine[batch, heads](parts, lses, offsets, out, dim)
    return out
