"""One layer's attention in one step of vLLM. It imports nothing of vLLM's, and takes its objects by their fields."""

import os
from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import fused_mqa_kernel
from fused_mqa.call.checks import MAX_REQUESTS
from fused_mqa.call.storage import E4M3
from fused_mqa.config import UnsupportedError

FP8_KEY = "fused_mqa_fp8"
_CACHE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def start_up(config: Any, *, has_alibi: bool) -> bool:
    """Refuses what vLLM does not ask a back end about, given its `VllmConfig`. Returns whether long chunks take FP8.

    From here on a kernel that fails raises, in this whole process: a server must not carry on on the reference.
    """
    model, cache_type = config.model_config, config.cache_config.cache_dtype
    lacks = {
        "ALiBi": has_alibi,
        "decode context parallelism": config.parallel_config.decode_context_parallel_size > 1,
        f"max_num_seqs over {MAX_REQUESTS}": config.scheduler_config.max_num_seqs > MAX_REQUESTS,
        "reference sliding windows (R-SWA)": model.rswa_window is not None,
        "diffusion models, whose masks differ between requests": model.is_diffusion,
        f"a {cache_type} cache under a model of another type": _CACHE_TYPES.get(cache_type, model.dtype) != model.dtype,
        "FLASH_ATTN_VERSION=3, which would reroute every call": os.environ.get("FLASH_ATTN_VERSION") == "3",
    }
    if found := [name for name, is_wanted in lacks.items() if is_wanted]:
        raise UnsupportedError(f"fused_mqa's vLLM back end does not support {'; '.join(found)}")
    extras = config.additional_config if isinstance(config.additional_config, dict) else {}
    for key, value in extras.items():
        if str(key).startswith("fused_mqa") and (key != FP8_KEY or not isinstance(value, bool)):
            raise ValueError(f"additional_config has {key}={value!r}, and fused_mqa takes {FP8_KEY}, true or false")
    os.environ["FUSED_MQA_FALLBACK"] = "0"
    return extras.get(FP8_KEY, False)


def attend(impl: Any, layer: Any, q: Tensor, cache: Tensor, step: Any, out: Tensor, fp8: bool) -> Tensor:
    """Writes `out`. `step` is a `FlashAttentionMetadata`, and `cache` is [pages, kv_heads, page, 2 x dim].

    vLLM has written the step's keys and values already, and the lengths count them. The options are read from
    `impl`, a `FlashAttentionImpl`, in every step: vLLM sets a transformers model's scale after it has built the layer.
    """
    if step is None:  # vLLM is measuring its memory
        return out.zero_()
    if isinstance(step.causal, Tensor):
        raise UnsupportedError("fused_mqa's vLLM back end does not support masks that differ between requests")
    options: dict[str, Any] = {}
    if cache.itemsize == 1:
        cache, shape = cache.view(E4M3), (step.seq_lens.shape[0], cache.shape[1])
        options = {"k_descale": layer._k_scale.expand(shape), "v_descale": layer._v_scale.expand(shape)}
        if q.dtype == E4M3:  # a draft model may round its own
            options["q_descale"] = layer._q_scale.expand(shape)
            if out.dtype != torch.bfloat16:  # which is the type of such a q's output
                return out.copy_(attend(impl, layer, q, cache, step, out.bfloat16(), fp8))
    k, v = cache.transpose(1, 2).split(q.shape[2], dim=-1)
    tokens, window = step.num_actual_tokens, impl.sliding_window[0]
    is_whole = tokens == q.shape[0]  # a piecewise graph pads q and out
    fused_mqa_kernel(
        *(q if is_whole else q[:tokens], k, v),
        cu_seqlens_q=step.query_start_loc,
        max_seqlen_q=step.max_query_len,
        cache_seqlens=step.seq_lens,
        page_table=step.block_table,
        softmax_scale=impl.scale,
        window_size=(window, 0 if step.causal else window),
        softcap=impl.logits_soft_cap,
        sinks=impl.sinks,
        fp8=fp8,
        out=out if is_whole else out[:tokens],
        **options,
    )
    return out
