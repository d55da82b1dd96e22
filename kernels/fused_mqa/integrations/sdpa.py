"""PyTorch's `scaled_dot_product_attention`, on our kernels wherever they can compute it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import attention, autocast, fused_mqa_kernel
from fused_mqa.call import checks
from fused_mqa.common import devices
from fused_mqa.dispatch import derivatives
from fused_mqa.dispatch.routes import MAX_DECODE_TOKENS
from fused_mqa.fallback.pytorch import torch_sdpa
from fused_mqa.integrations.handover import hand_over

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

    A mask, dropout, float32 and whatever else the kernels lack go to PyTorch unchanged, with one warning.
    """
    if attn_mask is not None or dropout_p != 0:
        reason: str | None = "our kernels take no attn_mask and no dropout"
    else:
        q, k, v = autocast(query), autocast(key), autocast(value)
        reason = obstacle(q, k, v, enable_gqa) or (
            None if devices.runs_triton(q.device) else "the tensors are on no GPU"
        )
    if reason:
        hand_over(reason)
        return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    out = None if derivatives.is_transformed() else _laid_out_as(q)  # torch.vmap may map k or v, and not q
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return top_left(q, k, v, is_causal, softmax_scale=scale, out=out).transpose(1, 2)


def _laid_out_as(q: Tensor) -> Tensor | None:
    """PyTorch's output has its axes in the order of q's. None where the kernels' own has them so too."""
    batch_step, stride_head, stride_row, last = q.stride()
    if last != 1:
        return q.new_empty(q.shape).transpose(1, 2)
    return None if batch_step >= stride_row > stride_head else torch.empty_like(q).transpose(1, 2)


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


def obstacle(q: Any, k: Any, v: Any, grouped: bool, narrower_v: bool = False) -> str | None:
    """Why the kernels do not take these [batch, heads, seq, dim] tensors. It names no length, since those vary."""
    plain = (Tensor, torch.nn.Parameter)
    if not all(
        (type(x) in plain or torch.compiler.is_compiling()) and not x.is_nested and x.ndim == 4 for x in (q, k, v)
    ):
        return "our kernels take plain tensors of four dimensions"  # subclasses have rules of their own
    if derivatives.is_forward_mode():
        return derivatives.NO_FORWARD_MODE
    if q.dtype not in checks.DTYPES or not q.dtype == k.dtype == v.dtype:
        return "q, k and v are not all float16 or all bfloat16; load the model in 16 bits"
    (batch, heads, _, dim), kv_heads, v_dim = q.shape, k.shape[1], v.shape[3]
    if not 0 < dim <= checks.MAX_HEAD_DIM or dim % 8:
        return f"the width of a head is not a multiple of 8 up to {checks.MAX_HEAD_DIM}"
    if v_dim != dim and not (narrower_v and 0 < v_dim < dim and v_dim % 8 == 0):
        return "our kernels do not take values of this width beside these keys"
    agree = q.device == k.device == v.device and k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (batch, dim)
    if not (agree and kv_heads > 0 and (kv_heads == heads or kv_heads == 1 or (grouped and heads % kv_heads == 0))):
        return "q, k and v differ in their devices, batches or heads"
    return None


def is_decode(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> bool:
    """Whether the decode kernel suits these [batch, seq, heads, dim] tensors.

    It has no backward pass, which an exported program may be asked for at any length.
    """
    if checks.is_exporting() or q.shape[1] > MAX_DECODE_TOKENS or derivatives.is_transformed():
        return False
    learns_sinks = sinks is not None and sinks.requires_grad
    return not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad or learns_sinks))


def bottom_right(q: Tensor, k: Tensor, v: Tensor, fp8: bool = False, qk_int8: bool = False, **mask: Any) -> Tensor:
    """`attention`, or for a few queries the decode kernel, which splits the keys and stays in 16 bits."""
    if is_decode(q, k, v, mask.get("sinks")):
        return fused_mqa_kernel(q, k, v, **mask)
    return attention(q, k, v, fp8=fp8, qk_int8=qk_int8, **mask)


def top_left(q: Tensor, k: Tensor, v: Tensor, causal: bool, **options: Any) -> Tensor:
    """`bottom_right`, with a causal mask under which query i sees keys 0 to i."""
    if not causal:
        return bottom_right(q, k, v, **options)
    if checks.is_exporting() or k.shape[1] > q.shape[1]:
        seen = min(q.shape[1], k.shape[1])
        k, v = k.narrow(1, 0, seen), v.narrow(1, 0, seen)
    return bottom_right(q, k, v, window_size=(-1, q.shape[1] - k.shape[1]), **options)
