"""FA3's functions, with its parameters in its order, so that a program only has to change its import.

docs/api.md lists what differs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fused_mqa.api import attention, attention_varlen, fused_mqa_kernel
from fused_mqa.call.checks import DTYPES, check_tensor
from fused_mqa.call.storage import E4M3
from fused_mqa.config import UnsupportedError
from fused_mqa.merge import merge_attention
from fused_mqa.packed_append import append_and_attend
from fused_mqa.scheduler_metadata import SchedulerMetadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
    sinks: Tensor | None = None,
) -> Any:  # fmt: skip
    """`attention`. With `return_attn_probs` it returns `(out, lse)`."""
    _refuse_qv(qv)
    return attention(
        q, k, v, causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        q_descale=_of(q, q_descale), k_descale=_of(k, k_descale), v_descale=_of(v, v_descale),
        return_softmax_lse=return_attn_probs, deterministic=deterministic, sinks=sinks, attention_chunk=attention_chunk,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, max_seqlen_q: int | None,
    max_seqlen_k: int | None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False, sinks: Tensor | None = None,
) -> Any:  # fmt: skip
    """`attention_varlen`. With `return_attn_probs` it returns `(out, lse)`."""
    _refuse_qv(qv)
    return attention_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=seqused_q, seqused_k=seqused_k,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap,
        q_descale=_of(q, q_descale), k_descale=_of(k, k_descale), v_descale=_of(v, v_descale),
        return_softmax_lse=return_attn_probs, deterministic=deterministic, sinks=sinks, attention_chunk=attention_chunk,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Any = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:  # fmt: skip
    """`fused_mqa_kernel`. With `return_softmax_lse`: out, lse, and two empty tensors for FA3's partial results."""
    q_descale, k_descale, v_descale = _of(q, q_descale), _of(k_cache, k_descale), _of(v_cache, v_descale)
    attend: Any = fused_mqa_kernel
    if cu_seqlens_k_new is not None or (cu_seqlens_q is not None and k is not None):
        attend = partial(append_and_attend, offsets=cu_seqlens_k_new)
    elif type(scheduler_metadata) is SchedulerMetadata and not is_compiling():
        key = scheduler_metadata.key(
            (q, k_cache, v_cache),
            (cache_seqlens, page_table, cu_seqlens_q, cache_batch_idx, cache_leftpad, rotary_cos, rotary_sin,
             rotary_seqlens),
            (max_seqlen_q, softmax_scale, causal, window_size, attention_chunk, softcap, rotary_interleaved, num_splits,
             pack_gqa, sm_margin, return_softmax_lse),
        )  # fmt: skip
        if step := scheduler_metadata.plans.get(key):
            results = step.run(
                q, k_cache, v_cache, None, sinks, k_descale, v_descale, q_descale=q_descale, k=k, v=v, qv=qv
            )
            return _with_partials(results, q) if return_softmax_lse else results
        attend = partial(scheduler_metadata.attend, key)
    results = attend(
        q, k_cache, v_cache, k, v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, page_table=page_table,
        rotary_seqlens=rotary_seqlens, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, softmax_scale=softmax_scale, causal=causal, window_size=window_size,
        softcap=softcap, rotary_interleaved=rotary_interleaved, num_splits=max(num_splits, 0),
        pack_gqa=None if pack_gqa else pack_gqa,  # heads are packed wherever they can be
        sm_margin=sm_margin, return_softmax_lse=return_softmax_lse, cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q, sinks=sinks, attention_chunk=attention_chunk, qv=qv,
    )  # fmt: skip
    return _with_partials(results, q) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention`, of [splits, batch, seq, heads, dim] and [splits, batch, seq, heads].

    Unlike the other functions' LSE, this one's is [batch, seq, heads].
    """
    shape = check_tensor("out_partial", out_partial).shape
    if len(shape) != 5 or check_tensor("lse_partial", lse_partial, out_partial.device).shape != shape[:4]:
        raise ValueError(
            "out_partial must be [splits, batch, seq, heads, dim] and lse_partial [splits, batch, seq, heads], "
            f"not {list(shape)} and {list(getattr(lse_partial, 'shape', ()))}"
        )
    dtype = out_dtype or (out_partial if out is None else check_tensor("out", out)).dtype
    if dtype not in (*DTYPES, torch.float32):
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32, not {dtype}")
    if out is not None and (check_tensor("out", out, out_partial.device).dtype, out.shape) != (dtype, shape[1:]):
        raise ValueError(f"out must be {dtype} {list(shape[1:])}, not {out.dtype} {list(out.shape)}")
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(*arguments: Any, **keywords: Any) -> SchedulerMetadata | None:
    """A plan for the calls that are given it. It is made from those calls, since these arguments lack their tensors."""
    return None if is_compiling() else SchedulerMetadata()


def _with_partials(results: tuple[Tensor, Tensor], q: Tensor) -> tuple[Tensor, ...]:
    return *results, *q.new_empty(2, 0, dtype=torch.float32)


def _refuse_qv(qv: Tensor | None) -> None:
    if qv is not None:
        raise UnsupportedError("fused_mqa computes FA3's qv only over a cache, in flash_attn_with_kvcache")


def _of(x: Tensor, descale: Tensor | None) -> Tensor | None:
    """FA3 ignores the descale of a 16-bit tensor, and its callers count on that."""
    return descale if descale is not None and getattr(x, "dtype", None) == E4M3 else None
