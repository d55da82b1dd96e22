"""The vector that a `KVCache` of under 16 bits takes off the keys of a sequence, for each KV head.

Softmax ignores a vector that all keys share, but rounding does not: its error grows with the whole key. So each channel
loses its mean, or as much of that as enlarges no key: a small one, such as a first token's, may hold most of the
attention. A mean that so few tokens could have by chance is left alone.

The centre is a continuous function of the first `sample_size` keys, which lie in the first page, and is kept with
the pages. So sequences that begin alike have the same centre, however their tokens were cut into appends, and can share
pages. Until a sequence has that many keys, each append chooses again, and rounds the earlier ones again from copies:

| `Encoding`   | Shape                         | Holds                                                              |
|--------------|-------------------------------|--------------------------------------------------------------------|
| `centres`    | [page or row, kv_head, dim]   | The rotated centre that the keys there lack                        |
| `first_keys` | [row, `SAMPLE`, kv_head, dim] | The copies, in 16 bits and after RoPE                              |
| `homes`      | [row], with pages             | The page that they are of. On another page, the centre stays       |
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa import reference
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import CacheFormat, Encoding
from fused_mqa.common.sequences import held_to, revealed
from fused_mqa.common.tensors import View, find_pages
from fused_mqa.formats import cache

SAMPLE = tl.constexpr(16)
# A mean counts as chance up to so many deviations, and in full from twice as many.
_DEVIATIONS = tl.constexpr(3.0)
_LEAST_CHANCE = tl.constexpr(1e-30)
_PAGES_AT_ONCE = 256


def allocate(k: Tensor, batch: int, dim: int, dtype: torch.dtype, page_size: int | None) -> tuple[Any, ...]:
    """The three tensors above, for a cache whose keys are `k`."""
    blocks, _, heads, _ = k.shape
    homes = k.new_full([batch], -1, dtype=torch.int32) if page_size else None
    return (
        k.new_zeros(blocks, heads, dim, dtype=dtype),
        k.new_zeros(batch, SAMPLE.value, heads, dim, dtype=dtype),
        homes,
    )


def sample_size(problem: Problem) -> int:
    return min(problem.page_size or SAMPLE.value, SAMPLE.value)


def noticed(problem: Problem) -> Tensor | None:
    """The centres, if attention needs them. They lower all of a row's products alike, which mostly changes nothing."""
    shows = problem.needs_true_logits or not problem.has_linear_scores
    return problem.encoding.centres if problem.encoding and shows else None


@triton.jit
def of_block(centres: tl.tensor, block: tl.tensor, head: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to the centres of a page, or of a row of a cache without pages."""
    return centres + (block.to(tl.int64) * heads + head) * DIM


@triton.jit
def of_row(
    centres: tl.tensor, k: View, row: tl.tensor, head: tl.tensor, heads: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """The same for the sequence in a row of the cache, or of its page table."""
    if k.page_size:
        page = find_pages(k.page_table, revealed(k.stride_table), row, row * 0, row >= 0, k.page_size)
        row = held_to(page, revealed(k.last_page))
    return of_block(centres, row, head, heads, DIM)


@triton.jit
def choose(keys: tl.tensor, count: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """[1, dim], for one head's float32 `keys`. They are 0 from row `count` and from column `DIM` on."""
    live, count = (tl.arange(0, SAMPLE) < count)[:, None], count.to(tl.float32)
    low = 2 * tl.minimum(tl.max(tl.where(live, keys, float("-inf")), 0, keep_dims=True), 0)
    high = 2 * tl.maximum(tl.min(tl.where(live, keys, float("inf")), 0, keep_dims=True), 0)
    mean = tl.minimum(tl.maximum(tl.sum(keys, 0, keep_dims=True) / count, low), high)
    spread = tl.sum(tl.where(live, tl.abs(keys - mean) + tl.abs(keys) / count, 0)) / (DIM * count)
    ratio = tl.abs(mean) / (_DEVIATIONS * spread / tl.sqrt(count) + _LEAST_CHANCE)
    return tl.where(ratio > 1, mean * tl.minimum(ratio - 1, 1), 0)


def choose_in_pytorch(keys: Tensor, counts: Tensor) -> Tensor:
    """[batch, kv_heads, dim], for the first `counts` of the float32 `keys`, [batch, tokens, kv_heads, dim]."""
    count = counts.clamp(min=1)[:, None, None, None]
    unused = torch.arange(keys.shape[1], device=keys.device)[:, None, None] >= count
    keys = keys.masked_fill(unused, 0)
    low = 2 * keys.masked_fill(unused, -torch.inf).amax(1, keepdim=True).clamp(max=0)
    high = 2 * keys.masked_fill(unused, torch.inf).amin(1, keepdim=True).clamp(min=0)
    mean = (keys.sum(1, keepdim=True) / count).clamp(low, high)
    # The keys' size counts as one more deviation from the mean, since a lone key has none.
    deviations = ((keys - mean).abs() + keys.abs() / count).masked_fill(unused, 0)
    spread = deviations.sum(1, keepdim=True).mean(3, keepdim=True) / count
    ratio = mean.abs() / (_DEVIATIONS.value * spread / count.sqrt() + _LEAST_CHANCE.value)
    return torch.where(ratio > 1, mean * (ratio - 1).clamp(max=1), 0)[:, 0]


def update(problem: Problem, new: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Does in PyTorch what the append kernel does to the centres, and returns them. The `new` keys have had RoPE."""
    assert problem.cache and problem.encoding
    encoding, rows, table = problem.encoding, problem.cache.cache_batch_idx, problem.cache.page_table
    rows = torch.arange(len(new), device=new.device) if rows is None else rows
    blocks, size = rows if table is None else table[rows, 0], sample_size(problem)
    chooses = (before < size) & (before < after)
    if encoding.homes is not None:
        has_copies = (before == 0) | (encoding.homes[rows] == blocks)
        encoding.homes[rows] = torch.where(chooses, torch.where(has_copies, blocks, -1), encoding.homes[rows])
        chooses &= has_copies
    zeros, counts = torch.zeros_like(before), after.clamp(max=size)
    copies = new[:, :size].to(encoding.first_keys.dtype)
    reference.write_cache(encoding.first_keys, copies, before, (counts - before) * chooses, rows)
    keys, largest = encoding.first_keys[rows, :size].float(), torch.finfo(encoding.centres.dtype).max
    chosen = cache.rotated(choose_in_pytorch(keys, counts), encoding).clamp(-largest, largest)
    kept = encoding.centres[blocks.clamp(0, len(encoding.centres) - 1)]
    centres = torch.where(chooses[:, None, None], chosen.to(kept.dtype), kept)[:, None]

    stored, scales = cache.rounded(cache.rotated(keys, encoding) - centres, cache.codes_of(problem.format)[0])
    for target, x in ((problem.k, stored), (cache.halves(encoding.scales)[0], scales)):
        reference.write_cache(target, x, zeros, before * chooses, rows, table)
    page = problem.k.shape[1]
    first = -(-before // page) * ~chooses
    opened = centres.expand(-1, new.shape[1] // page + 2, -1, -1)
    reference.write_cache(encoding.centres[:, None], opened, first, -(-after // page) - first, rows, table)
    return centres


def lend_first_keys(encoding: Encoding, table: Tensor, lengths: Tensor) -> None:
    """A sequence that was pointed to another's first page gets that one's copies, if it has enough of them."""
    first_keys, homes, pages = encoding.first_keys, encoding.homes, table[:, 0]
    offered, lenders = torch.where(homes == pages[:, None], lengths, -1).max(1)
    has_copies = homes == pages
    borrows = ~has_copies & (offered >= lengths.clamp(max=SAMPLE.value))
    first_keys.copy_(torch.where(borrows[:, None, None, None], first_keys[lenders], first_keys))
    homes.copy_(torch.where(has_copies | borrows, pages, -1))


def match_first_pages(k: Tensor, encoding: Encoding, codes: CacheFormat | None, table: Tensor, lengths: Tensor) -> None:
    """Rounds again each page whose centre is not that of its sequence's first. It waits for the device."""
    centres, (count, page_size, _, _) = encoding.centres, k.shape
    is_used = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    pages, firsts = (x.clamp(0, count - 1)[is_used].long() for x in (table, table[:, :1].expand_as(table)))
    differs = (centres[pages] != centres[firsts]).flatten(1).any(1)
    if not differs.any():
        return
    sources = torch.arange(count, device=k.device).index_put((pages[differs],), firsts[differs])
    if (clashes := pages[(centres[sources[pages]] != centres[firsts]).flatten(1).any(1)]).numel():
        raise ValueError(
            f"page_table gives page {int(clashes[0])} to sequences that begin with different keys, but a cache in a"
            " format can share only prefixes"
        )
    # PyTorch cannot index FP8 on every device.
    code, scales, bits = cache.codes_of(codes)[0], cache.halves(encoding.scales)[0], k.view(torch.int16)
    for some in pages[differs].unique().split(_PAGES_AT_ONCE):
        shifts = (centres[some].float() - centres[sources[some]])[:, None]
        stored, scales[some] = cache.rounded(cache.widened(bits[some].view(k.dtype), scales[some], code) + shifts, code)
        bits[some], centres[some] = stored.view(torch.int16), centres[sources[some]]
