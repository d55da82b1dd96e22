"""One layer's attention in one step of vLLM."""

from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import attend_to_cache
from fused_mqa.call.storage import E4M3
from fused_mqa.config import UnsupportedError
from fused_mqa.integrations.vllm import int8
from fused_mqa.step import StepPlan


def options_of(impl: Any, causal: bool) -> dict[str, Any]:
    """They are read when they are used: vLLM sets a transformers model's scale after it has built the layer."""
    window = impl.sliding_window[0]
    window_size = window, 0 if causal else window
    return {"softmax_scale": impl.scale, "window_size": window_size, "softcap": impl.logits_soft_cap, "fp8": impl.fp8}


def unpack(layer: Any, cache: Tensor, head_dim: int, requests: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """K and V of vLLM's [pages, kv_heads, page, K's and V's columns], and the keywords of the layer's scales."""
    if cache.dtype == torch.int8:
        k, v, scales = int8.views(cache)
        return k, v, {"scales": scales}
    rows, factors = (cache.view(E4M3) if cache.itemsize == 1 else cache).transpose(1, 2), {}
    if cache.itemsize == 1:
        shape = requests, cache.shape[1]
        factors = {"k_descale": layer._k_scale.expand(shape), "v_descale": layer._v_scale.expand(shape)}
    return rows[..., :head_dim], rows[..., head_dim:], factors


def attend(impl: Any, layer: Any, q: Tensor, cache: Tensor, step: Any, out: Tensor) -> Tensor:
    """Writes `out`. `impl` is the layer's `FusedMqaImpl`, and `step` a `FlashAttentionMetadata`.

    The step's keys and values are written already, and the lengths count them.
    """
    if isinstance(step.causal, Tensor):
        raise UnsupportedError("fused_mqa's vLLM back end does not support masks that differ between requests")
    requests, tokens = step.seq_lens.shape[0], step.num_actual_tokens
    k, v, own = unpack(layer, cache, q.shape[2], requests)
    if q.dtype == E4M3:  # a draft model may round its own
        own["q_descale"] = layer._q_scale.expand(requests, cache.shape[1])
        if out.dtype != torch.bfloat16:  # which is the type of such a q's output
            return out.copy_(attend(impl, layer, q, cache, step, out.bfloat16()))
    q, own["out"] = (q, out) if tokens == q.shape[0] else (q[:tokens], out[:tokens])  # a piecewise graph pads both
    options = options_of(impl, step.causal)
    if cache.dtype == torch.int8:
        options |= int8.keywords(q.shape[2], out.dtype, q.device)
    run_planned(step, q, k, v, options, own | {"sinks": impl.sinks})
    return out


def run_planned(step: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], own: dict[str, Any]) -> Tensor:
    """The layers that have the same `options` share a plan, and each brings its `own` tensors."""
    tables = {"cu_seqlens_q": step.query_start_loc, "cache_seqlens": step.seq_lens, "page_table": step.block_table}
    shared = options | tables | {"max_seqlen_q": step.max_query_len}
    if q.is_cuda and torch.cuda.is_current_stream_capturing():  # the graph would outlive a plan's memory
        return attend_to_cache(q, k, v, shared | own)
    # The plans live as long as the step. A copy of it with another page table shares them, so tables are in the key.
    plans = vars(step).setdefault("fused_mqa_plans", {})
    layouts = q.shape, q.stride(), q.dtype, k.shape, k.stride(), k.dtype, v.shape
    key = *[id(x) if isinstance(x, Tensor) else x for x in shared.values()], *layouts
    if (plan := plans.get(key)) is None:
        plan = plans[key] = StepPlan(q, k, v, shared | own, keeps_layer=False)
    return plan.run(q, k, v, **own)
