"""FlashMLA's functions, with its arguments and its results, on our kernels.

Its LSE leaves the sink out, and is +inf for a token without keys.
"""

from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import fused_mqa_kernel
from fused_mqa.call.values import check_tensor
from fused_mqa.sparse.api import run
from fused_mqa.sparse.call import Call

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Holds nothing, since our kernels find their schedule on the device. So one serves any lengths and shapes."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Like FlashMLA's, it ignores the arguments that its first releases took."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, `[batch, seq, heads, head_dim_v]`, and the LSE, `[batch, heads, seq]`.

    With `indices`, `[batch, seq, topk]`, it is sparse, and the two lengths are `[batch]`. Without, it is dense over
    `block_table` and `cache_seqlens`. `tile_scheduler_metadata` and `num_splits` are what `get_mla_metadata` returns.
    """
    if check_tensor("q", q).ndim != 4:
        raise ValueError(f"q must be [batch, seq, heads, dim], but its shape is {list(q.shape)}")
    if is_fp8_kvcache and check_tensor("k_cache", k_cache).itemsize != 1:
        raise ValueError(f"is_fp8_kvcache is set, but k_cache is {k_cache.dtype}")
    if indices is None:
        sparse = attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length
        if is_fp8_kvcache or any(x is not None for x in sparse):
            raise ValueError("is_fp8_kvcache, attn_sink, the extra cache and the topk lengths need indices")
        if block_table is None or cache_seqlens is None:
            raise ValueError("without indices, block_table and cache_seqlens are required")
        keywords: dict[str, Any] = {"page_table": block_table, "cache_seqlens": cache_seqlens, "causal": causal}
        values = check_tensor("k_cache", k_cache)[..., :head_dim_v]
        result, lse = fused_mqa_kernel(
            q, k_cache, values, **keywords, softmax_scale=softmax_scale, return_softmax_lse=True, out=out
        )
        return result, lse.masked_fill(lse == -torch.inf, torch.inf)
    if causal:
        raise ValueError("causal must be False with indices, which say all that a token sees")
    outer = q.shape[:2]
    keys = k_cache, _by_token("indices", indices, outer), _repeated("topk_length", topk_length, outer)
    extra_indices = _by_token("extra_indices_in_kvcache", extra_indices_in_kvcache, outer)
    extra = extra_k_cache, extra_indices, _repeated("extra_topk_length", extra_topk_length, outer)
    call = Call(q.flatten(0, 1), *keys, *extra, attn_sink, head_dim_v, softmax_scale, statistics="flash_mla")
    if out is not None and not check_tensor("out", out).is_contiguous():
        raise ValueError("out must be contiguous")
    result, statistics = run(call, _by_token("out", out, outer))
    return result.unflatten(0, outer) if out is None else out, statistics[1].unflatten(0, outer).mT.contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """q is `[tokens, heads, dim]`, kv `[keys, 1, dim]` and indices `[tokens, 1, topk]`.

    Returns the output, and as `[tokens, heads]` the largest logit and the LSE, both in natural log.
    """
    for name, x, form in (("kv", kv, "[keys, 1, dim]"), ("indices", indices, "[tokens, 1, topk]")):
        if check_tensor(name, x).ndim != 3 or x.shape[1] != 1:
            raise ValueError(f"{name} must be {form}, but its shape is {list(x.shape)}")
    keys = kv[:, None], indices[:, 0], topk_length, None, None, None
    result, statistics = run(Call(q, *keys, attn_sink, d_v, sm_scale, statistics="flash_mla"), out)
    return result, statistics[0], statistics[1]


def _by_token(name: str, x: Tensor | None, outer: torch.Size) -> Any:
    if x is not None and check_tensor(name, x).shape[:2] != outer:
        raise ValueError(f"{name} must begin with q's sizes {list(outer)}, but its shape is {list(x.shape)}")
    return None if x is None else x.flatten(0, 1)


def _repeated(name: str, lengths: Tensor | None, outer: torch.Size) -> Tensor | None:
    if lengths is not None and check_tensor(name, lengths).shape != outer[:1]:
        raise ValueError(f"{name} must be [{outer[0]}], one for each sequence, not {list(lengths.shape)}")
    return None if lengths is None else lengths[:, None].expand(outer).flatten()
