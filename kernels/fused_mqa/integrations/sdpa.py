"""PyTorch's `scaled_dot_product_attention`, on our kernels wherever they can compute it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import attention, autocast, fused_mqa_kernel
from fused_mqa.call import checks
from fused_mqa.call.problem import is_tracked
from fused_mqa.common import devices
from fused_mqa.dispatch.routes import MAX_DECODE_TOKENS
from fused_mqa.fallback.pytorch import torch_sdpa

_lock = threading.Lock()
_replaced: list[Any] = []


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As PyTorch's: tensors are [batch, heads, seq, dim], and `is_causal` aligns top-left.

    A mask, dropout, float32 and whatever else the kernels lack go to PyTorch unchanged.
    """
    if attn_mask is None and dropout_p == 0:
        q, k, v = autocast(query), autocast(key), autocast(value)
        if can_run(q, k, v, enable_gqa) and devices.runs_triton(q.device):
            out = _laid_out_as(q)
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return top_left(q, k, v, is_causal, softmax_scale=scale, out=out).transpose(1, 2)
    return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _laid_out_as(q: Tensor) -> Tensor | None:
    """PyTorch's output has its axes in the order of q's. None where the kernels' own has them so too."""
    batch_step, head_step, row_step, last = q.stride()
    if last != 1:
        return q.new_empty(q.shape).transpose(1, 2)
    return None if batch_step >= row_step > head_step else torch.empty_like(q).transpose(1, 2)


@contextmanager
def use_for_sdpa() -> Iterator[None]:
    """Inside, `torch.nn.functional.scaled_dot_product_attention` is ours, in every thread.

    Code that bound PyTorch's function to a name of its own beforehand keeps it.
    """
    functional: Any = torch.nn.functional
    with _lock:
        _replaced.append(functional.scaled_dot_product_attention)
        functional.scaled_dot_product_attention = scaled_dot_product_attention
    try:
        yield
    finally:
        with _lock:
            functional.scaled_dot_product_attention = _replaced.pop()


def can_run(q: Any, k: Any, v: Any, grouped: bool) -> bool:
    """Whether the kernels take these [batch, heads, seq, dim] tensors. Subclasses have rules of their own."""
    plain = (Tensor, torch.nn.Parameter)
    if not all(
        (type(x) in plain or torch.compiler.is_compiling()) and not x.is_nested and x.ndim == 4 for x in (q, k, v)
    ):
        return False
    (batch, heads, _, dim), kv_heads = q.shape, k.shape[1]
    return (
        q.dtype in checks.DTYPES
        and q.dtype == k.dtype == v.dtype
        and q.device == k.device == v.device
        and k.shape == v.shape
        and (k.shape[0], k.shape[3]) == (batch, dim)
        and 0 < dim <= checks.MAX_HEAD_DIM
        and dim % 8 == 0
        and kv_heads > 0
        and (kv_heads == heads or kv_heads == 1 or (grouped and heads % kv_heads == 0))
    )


def is_decode(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the decode kernel suits these [batch, seq, heads, dim] tensors. It has no backward pass."""
    return q.shape[1] <= MAX_DECODE_TOKENS and not is_tracked(q, k, v)


def bottom_right(q: Tensor, k: Tensor, v: Tensor, fp8: bool = False, **mask: Any) -> Tensor:
    """`attention`, or for a few queries the decode kernel, which splits the keys and stays in 16 bits."""
    return fused_mqa_kernel(q, k, v, **mask) if is_decode(q, k, v) else attention(q, k, v, fp8=fp8, **mask)


def top_left(q: Tensor, k: Tensor, v: Tensor, causal: bool, **options: Any) -> Tensor:
    """`bottom_right`, with a causal mask under which query i sees keys 0 to i."""
    if not causal:
        return bottom_right(q, k, v, **options)
    k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    return bottom_right(q, k, v, window_size=(-1, q.shape[1] - k.shape[1]), **options)
