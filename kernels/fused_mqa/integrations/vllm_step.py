"""One layer's attention in one step of vLLM. It imports nothing of vLLM's, and takes its objects by their fields."""

from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import fused_mqa_kernel
from fused_mqa.call.storage import E4M3
from fused_mqa.config import UnsupportedError
from fused_mqa.step import StepPlan


def options_of(impl: Any, causal: bool) -> dict[str, Any]:
    """They are read when they are used: vLLM sets a transformers model's scale after it has built the layer."""
    window = impl.sliding_window[0]
    window_size = window, 0 if causal else window
    return {"softmax_scale": impl.scale, "window_size": window_size, "softcap": impl.logits_soft_cap, "fp8": impl.fp8}


def keys_and_values(cache: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Of vLLM's [pages, kv_heads, page, K's and V's columns]."""
    rows = (cache.view(E4M3) if cache.itemsize == 1 else cache).transpose(1, 2)
    return rows[..., :head_dim], rows[..., head_dim:]


def scales_of(layer: Any, cache: Tensor, requests: int) -> dict[str, Any]:
    if cache.itemsize > 1:
        return {}
    shape = requests, cache.shape[1]
    return {"k_descale": layer._k_scale.expand(shape), "v_descale": layer._v_scale.expand(shape)}


def attend(impl: Any, layer: Any, q: Tensor, cache: Tensor, step: Any, out: Tensor) -> Tensor:
    """Writes `out`. `impl` is the layer's `FusedMqaImpl`, and `step` a `FlashAttentionMetadata`.

    vLLM has written the step's keys and values already, and the lengths count them.
    """
    if isinstance(step.causal, Tensor):
        raise UnsupportedError("fused_mqa's vLLM back end does not support masks that differ between requests")
    requests, tokens = step.seq_lens.shape[0], step.num_actual_tokens
    own = scales_of(layer, cache, requests)
    if q.dtype == E4M3:  # a draft model may round its own
        own["q_descale"] = layer._q_scale.expand(requests, cache.shape[1])
        if out.dtype != torch.bfloat16:  # which is the type of such a q's output
            return out.copy_(attend(impl, layer, q, cache, step, out.bfloat16()))
    q, own["out"] = (q, out) if tokens == q.shape[0] else (q[:tokens], out[:tokens])  # a piecewise graph pads both
    k, v = keys_and_values(cache, q.shape[2])
    shared = options_of(impl, step.causal) | {"max_seqlen_q": step.max_query_len}
    tables = {"cu_seqlens_q": step.query_start_loc, "cache_seqlens": step.seq_lens, "page_table": step.block_table}
    if q.is_cuda and torch.cuda.is_current_stream_capturing():  # the graph would outlive a plan's memory
        fused_mqa_kernel(q, k, v, sinks=impl.sinks, **own, **shared, **tables)
        return out
    # The plans live as long as the step. A copy of it with another page table shares them, so tables are in the key.
    plans = vars(step).setdefault("fused_mqa_plans", {})
    key = (
        *shared.values(),
        *map(id, tables.values()),
        q.shape,
        q.stride(),
        q.dtype,
        cache.shape,
        cache.stride(),
        k.dtype,
    )
    if (plan := plans.get(key)) is None:
        plan = plans[key] = StepPlan(q, k, v, shared | tables | own | {"sinks": impl.sinks}, keeps_layer=False)
    plan.run(q, k, v, sinks=impl.sinks, **own)
    return out
