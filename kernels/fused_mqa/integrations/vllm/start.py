"""What every back end does while vLLM starts: refusing, setting memory aside, and compiling."""

import math
import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fused_mqa.call.checks import MAX_REQUESTS
from fused_mqa.config import UnsupportedError

_TABLE_UNIT = 128  # tokens, to which vLLM rounds a page table's width
FP8_KEY = "fused_mqa_fp8"
_CACHE_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
IN_16_BITS = ("auto", *_CACHE_TYPES)


def refuse(lacks: dict[str, Any]) -> None:
    """Raises with the name of each feature that is wanted."""
    if found := [name for name, is_wanted in lacks.items() if is_wanted]:
        raise UnsupportedError(f"fused_mqa's vLLM back end does not support {'; '.join(found)}")


def start_up(config: Any) -> bool:
    """Refuses what vLLM does not ask a back end about, given its `VllmConfig`. Returns whether long chunks take FP8.

    From here on a kernel that fails raises, in this whole process: a server must not carry on on the reference.
    """
    model, cache_type, parallel = config.model_config, config.cache_config.cache_dtype, config.parallel_config
    lacks = {
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        f"max_num_seqs over {MAX_REQUESTS}": config.scheduler_config.max_num_seqs > MAX_REQUESTS,
        "reference sliding windows (R-SWA)": model.rswa_window is not None,
        "diffusion models, whose masks differ between requests": model.is_diffusion,
        f"a {cache_type} cache under a model of another type": _CACHE_TYPES.get(cache_type, model.dtype) != model.dtype,
        "FLASH_ATTN_VERSION=3, which would reroute every call": os.environ.get("FLASH_ATTN_VERSION") == "3",
    }
    refuse(lacks)
    extras = config.additional_config if isinstance(config.additional_config, dict) else {}
    for key, value in extras.items():
        if str(key).startswith("fused_mqa") and (key != FP8_KEY or not isinstance(value, bool)):
            raise ValueError(f"additional_config has {key}={value!r}, and fused_mqa takes {FP8_KEY}, true or false")
    os.environ["FUSED_MQA_FALLBACK"] = "0"
    return extras.get(FP8_KEY, False)


class Start:
    """What the layers of one engine share while it starts."""

    def __init__(self) -> None:
        self.reserved: Tensor | None = None
        self._is_measured = False
        self._warm: set[Hashable] = set()

    @staticmethod
    def current() -> "Start":
        """That of the engine being built."""
        if not _starts or _starts[0]._is_measured:
            _starts[:] = [Start()]
        return _starts[0]

    def reserve(self, size: int, device: torch.device) -> None:
        """Holds the most that our scratch memory can take while vLLM measures its peak, so that the peak counts it."""
        if not self._is_measured and (self.reserved is None or len(self.reserved) < size):
            self.reserved = None
            self.reserved = torch.empty(size, dtype=torch.uint8, device=device)

    def release(self) -> None:
        self.reserved, self._is_measured = None, True

    def is_cold(self, cache: Tensor, *others: Hashable) -> bool:
        """True for the first layer that has such a cache and these `others`."""
        key = cache.shape[1:], cache.stride(), cache.dtype, *others
        is_new = key not in self._warm
        self._warm.add(key)
        return is_new


_starts: list[Start] = []


class WarmingBuilder:
    """Goes before one of vLLM's metadata builders, and has its layers `warm`: compile for their cache and page table.

    The caches do not exist yet when a builder is made. vLLM 0.26 says how they will be laid out, and may build no step
    before the first request, so there two pages stand in. Later releases do not say, but build steps while they start.
    """

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # type: ignore[call-arg]
        self._cold = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        page = kv_cache_spec.block_size
        unit = max(_TABLE_UNIT // page, 1)
        width = math.ceil(vllm_config.model_config.max_model_len / page / unit) * unit
        for layer in self._cold:
            layer.impl.start.release()
            if hasattr(layer.attn_backend, "get_kv_cache_stride_order"):
                layer.impl.warm(layer, _two_pages(layer, kv_cache_spec, device), width)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        if self._cold and all(layer.kv_cache.numel() for layer in self._cold):
            while self._cold:
                layer = self._cold.pop()
                layer.impl.warm(layer, layer.kv_cache, common_attn_metadata.block_table_tensor.shape[1])
        return super().build(common_prefix_len, common_attn_metadata, fast_build)  # type: ignore[misc]


def _two_pages(layer: Any, spec: Any, device: torch.device) -> Tensor:
    backend = layer.attn_backend
    shape = backend.get_kv_cache_shape(2, spec.block_size, spec.num_kv_heads, spec.head_size, layer.kv_cache_dtype)
    page = torch.empty_permuted(shape, backend.get_kv_cache_stride_order(), dtype=spec.dtype, device=device)
    if spec.page_size_padded is None:
        return page
    return page.new_empty_strided(shape, (spec.page_size_padded // page.itemsize, *page.stride()[1:]))
