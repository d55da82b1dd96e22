"""What the back end does while vLLM starts. It imports nothing of vLLM's, and takes its objects by their fields."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from fused_mqa.call.checks import MAX_REQUESTS
from fused_mqa.config import UnsupportedError
from fused_mqa.integrations.vllm_step import keys_and_values, options_of, scales_of
from fused_mqa.warming import scratch_bytes, warm_up

_TABLE_UNIT = 128  # tokens, to which vLLM rounds a page table's width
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


class Reserve:
    """Holds the most that our scratch memory can take while vLLM measures its peak, so that the peak counts it."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None
        self._is_over = False

    @staticmethod
    def current() -> "Reserve":
        """The one that the layers of the engine being built share."""
        if not _reserves or _reserves[0]._is_over:
            _reserves[:] = [Reserve()]
        return _reserves[0]

    def hold(self, impl: Any, device: torch.device) -> None:
        copies = impl.fp8 or impl.kv_cache_dtype.startswith("fp8")
        size = scratch_bytes(impl.num_kv_heads, impl.head_size, impl.max_model_len, copies=copies)
        if not self._is_over and (self._memory is None or len(self._memory) < size):
            self._memory = None
            self._memory = torch.empty(size, dtype=torch.uint8, device=device)

    def release(self) -> None:
        self._memory, self._is_over = None, True


_reserves: list[Reserve] = []


def warm_layers(config: Any, names: list[str], spec: Any, backend: Any, device: torch.device) -> None:
    """Compiles for the layers that share a metadata builder. Their caches may not exist yet, so two pages stand in."""
    page, scheduler = spec.block_size, config.scheduler_config
    unit = max(_TABLE_UNIT // page, 1)
    table = torch.empty(0, math.ceil(config.model_config.max_model_len / page / unit) * unit)
    order, seen = backend.get_kv_cache_stride_order(), set()
    for layer in (config.compilation_config.static_forward_context[name] for name in names):
        impl, options = layer.impl, options_of(layer.impl, causal=True)
        impl.reserve.release()
        shape = backend.get_kv_cache_shape(2, page, impl.num_kv_heads, impl.head_size)
        if (key := (shape, impl.num_heads, impl.sinks is None, *options.values())) in seen:
            continue
        seen.add(key)
        cache = torch.empty_permuted(shape, order, dtype=spec.dtype, device=device)
        k, v = keys_and_values(cache, impl.head_size)
        warm_up(
            k,
            v,
            heads=impl.num_heads,
            max_batch=scheduler.max_num_seqs,
            max_tokens=scheduler.max_num_batched_tokens,
            dtype=config.model_config.dtype,
            page_table=table,
            sinks=impl.sinks,
            **options | scales_of(layer, cache, 2),
        )
