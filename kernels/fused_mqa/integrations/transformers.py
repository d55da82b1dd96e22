"""`attn_implementation="fused_mqa"`, `"fused_mqa_qk8"` and `"fused_mqa_fp8"`. Importing this module registers them.

A layer's mask is None, with the meaning that it has for transformers' SDPA; or one of `transformers_mask`; or any 4-D
tensor, which our kernels cannot take; or a 2-D tensor of the keys that are no padding, which is causal.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from fused_mqa.api import attention_varlen, autocast, fused_mqa_kernel
from fused_mqa.config import UnsupportedError
from fused_mqa.integrations.deferred import Deferred
from fused_mqa.integrations.handover import hand_over
from fused_mqa.integrations.pattern import NO_WINDOW, Pattern
from fused_mqa.integrations.sdpa import is_decode, obstacle, top_left
from fused_mqa.integrations.transformers_mask import Mask, additive, make_mask, span_of
from fused_mqa.integrations.transformers_models import check_at_load, eager_attention, own_arguments
from fused_mqa.integrations.transformers_stored import Stored

NAMES = ("fused_mqa", "fused_mqa_qk8", "fused_mqa_fp8")
_CAUSAL = (-1, 0)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    fp8: bool = False,
    qk_int8: bool = False,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, seq, dim] and returns [batch, seq, heads, dim], as transformers wants."""
    if extras.get("block_indices") is not None:
        raise UnsupportedError("this model selects blocks of keys, and makes their mask for 'sdpa' and 'eager' only")
    source, rounding = type(module).__module__, {"fp8": fp8, "qk_int8": qk_int8}
    # transformers' own layers leave the attribute out only where they are not causal.
    causal = getattr(module, "is_causal", not source.startswith("transformers.")) if is_causal is None else is_causal
    mask = _understood(attention_mask, query, key, extras.get("sliding_window"))
    options: dict[str, Any] = {"softmax_scale": scaling, "softcap": extras.get("softcap") or 0.0}
    if extras.get("s_aux") is not None:
        options["sinks"] = extras["s_aux"]
    is_packed = extras.get("cu_seq_lens_q") is not None and extras.get("cu_seq_lens_k") is not None
    own = [name for name in own_arguments(source) if extras.get(name) is not None]
    reason = "our kernels have no dropout" if dropout else f"our kernels take no {own[0]}" if own else None

    if isinstance(key, Stored) and not (reason or is_packed):
        out = key.attend(autocast(query).transpose(1, 2), value, mask, causal, options)
        if out is not None:
            return out, None
    q, k, v = (autocast(x.computed() if isinstance(x, Deferred) else x) for x in (query, key, value))
    reason = reason or obstacle(q, k, v, grouped=True, narrower_v=True)
    if is_packed:
        is_plain = mask is None or (isinstance(mask, Pattern) and mask.is_only_a_window)
        if is_plain and not reason:
            window = mask.window_size if isinstance(mask, Pattern) else _window(causal, extras.get("sliding_window"))
            return _attend_documents(q, k, v, extras, window_size=window, **rounding, **options), None
        mask = _within_documents(_pattern(q, k, causal) if mask is None else mask, q, k, extras)
    if not reason:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if mask is None:
            return top_left(q, k, v, q.shape[1] > 1 and causal, **rounding, **options), None
        if isinstance(mask, Pattern):
            if not (reason := mask.obstacle):
                return mask.attend(q, k, v, rounding, **options), None
        elif (
            (span := span_of(mask)) is not None
            and mask.shape == (len(q), 1, 1, k.shape[1])
            and is_decode(q, k, v, options.get("sinks"))
        ):
            return fused_mqa_kernel(q, k, v, cache_leftpad=span[0], cache_seqlens=span[1], **options), None
        elif torch.compiler.is_compiling():
            reason = "a mask with padding, a window or a static cache is dense where torch.compile traces its making"
        else:
            reason = "the model or its caller has a mask of its own, such as one with a bias or with chosen keys"
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    dense = mask.dense() if isinstance(mask, Pattern) else mask
    if not (options["softcap"] or "sinks" in options or set(own) - {"position_bias"}):
        hand_over(reason)
        return sdpa_attention_forward(module, q, k, v, dense, dropout, scaling, is_causal=causal, **extras)
    eager = eager_attention(source)
    if eager is None:
        raise UnsupportedError(f"{reason}, and PyTorch's attention has no softcap or sinks")
    hand_over(reason, "the model's eager code")
    dense = additive(_pattern(q, k, causal).dense() if dense is None else dense, q.dtype)
    return eager(module, q, k, v, dense, dropout=dropout, scaling=scaling, **extras)


def _understood(mask: Tensor | None, q: Tensor, k: Tensor, window: int | None) -> Pattern | Tensor | None:
    """The pattern of a mask that has one."""
    if mask is None:
        return None
    (batch, _, q_len, _), kv_len = q.shape, k.shape[2]
    if isinstance(mask, Mask):
        pattern = mask.pattern
        fits = (pattern.batch, pattern.q_len, pattern.kv_len) == (batch, q_len, kv_len)
        return pattern.on(q.device) if fits and mask.is_intact else mask.computed()
    if mask.ndim == 2:
        return Pattern(batch, q_len, kv_len, kv_len - q_len, q.device, _window(True, window), kept=mask.bool())
    return mask


def _window(causal: bool, size: int | None) -> tuple[int, int]:
    left = size - 1 if size else -1
    return left, 0 if causal else left


def _pattern(q: Tensor, k: Tensor, causal: bool) -> Pattern:
    """What a mask of None means."""
    batch, _, q_len, _ = q.shape
    return Pattern(batch, q_len, k.shape[2], 0, q.device, _CAUSAL if causal and q_len > 1 else NO_WINDOW)


def _attend_documents(q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any], **options: Any) -> Tensor:
    """`cu_seq_lens_q` and `cu_seq_lens_k` count through the whole batch, as for FlashAttention."""
    packed: list[Any] = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    offsets = [extras[f"cu_seq_lens_{side}"].to(q.device, torch.int32) for side in "qk"]
    if q.shape[2] != k.shape[2] and [int(each[-1]) for each in offsets] != [len(x) for x in packed[:2]]:
        raise UnsupportedError("cu_seq_lens_q and cu_seq_lens_k must count this call's queries and all of its keys")
    longest = [extras.get(f"max_length_{side}") or x.shape[2] for side, x in zip("qk", (q, k), strict=True)]
    out = attention_varlen(*packed, *offsets, *longest, **options)
    return out.unflatten(0, (len(q), -1))


def _within_documents(mask: Pattern | Tensor, q: Tensor, k: Tensor, extras: dict[str, Any]) -> Pattern | Tensor:
    batch, _, length, _ = q.shape
    if length != k.shape[2]:
        raise UnsupportedError("cu_seq_lens_q and cu_seq_lens_k cannot be combined with both this mask and a cache")
    tokens = torch.arange(batch * length, device=q.device).view(batch, length)
    documents = torch.searchsorted(extras["cu_seq_lens_q"].to(tokens), tokens, right=True)
    if isinstance(mask, Pattern):
        return mask.split(documents)
    apart = documents[:, None, :, None] != documents[:, None, None, :]
    return torch.where(apart, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min, mask)


for _name in NAMES:
    AttentionInterface.register(_name, partial(attend, fp8=_name.endswith("fp8"), qk_int8=_name.endswith("qk8")))
    AttentionMaskInterface.register(_name, make_mask)
check_at_load(PreTrainedModel, NAMES)
