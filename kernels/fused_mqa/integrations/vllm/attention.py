"""The back end for heads of up to 256 columns. The metadata, and the caches other than int8, stay FlashAttention's."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash_diffkv

from fused_mqa.call.checks import MAX_HEAD_DIM
from fused_mqa.config import UnsupportedError
from fused_mqa.integrations.vllm import int8
from fused_mqa.integrations.vllm.start import FP8_KEY, IN_16_BITS, Start, WarmingBuilder, refuse, start_up
from fused_mqa.integrations.vllm.step import attend, options_of, unpack
from fused_mqa.warming import compile_ahead, scratch_bytes, warm_up

_CACHE_TYPES = (*IN_16_BITS, "fp8", "fp8_e4m3", int8.NAME)


def _without_int8(kv_cache_dtype: str | None) -> str | None:
    """For FlashAttention's own checks, which know nothing of that cache."""
    return "auto" if kv_cache_dtype == int8.NAME else kv_cache_dtype


class FusedMqaImpl(flash_attn.FlashAttentionImpl):
    can_return_lse_for_decode = False
    supports_dcp = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: Any,
        sliding_window: int | None, kv_cache_dtype: str, *args: Any, **kwargs: Any,
    ) -> None:  # fmt: skip
        heads = num_heads, head_size, scale, num_kv_heads
        super().__init__(*heads, alibi_slopes, sliding_window, _without_int8(kv_cache_dtype), *args, **kwargs)
        self.kv_cache_dtype, self.supports_quant_query_input = kv_cache_dtype, False  # q stays in 16 bits
        self.config = config = get_current_vllm_config()
        self.fp8, is_int8 = start_up(config), kv_cache_dtype == int8.NAME
        lacks = {  # a model may hand its layers a back end without asking it
            "ALiBi": alibi_slopes is not None,
            f"{self.attn_type} attention": self.attn_type != AttentionType.DECODER,
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            f"a {kv_cache_dtype} cache": kv_cache_dtype not in _CACHE_TYPES,
            f"{FP8_KEY} over an {int8.NAME} cache, which it would round again": is_int8 and self.fp8,
            f"a KV connector with an {int8.NAME} cache, whose layout is its own": is_int8 and config.kv_transfer_config,
        }
        refuse(lacks)
        self.start = Start.current()

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.kv_cache_dtype == int8.NAME:
            if kv_cache.numel():
                int8.write(key, value, kv_cache, slot_mapping)
        elif value.shape[-1] == key.shape[-1]:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        else:
            scaling = self.kv_cache_dtype, layer._k_scale, layer._v_scale
            triton_reshape_and_cache_flash_diffkv(key, value, kv_cache.transpose(1, 2), slot_mapping, *scaling)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("fused_mqa's vLLM back end does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring its memory
            copies, max_len = self.fp8 or self.kv_cache_dtype not in IN_16_BITS, self.config.model_config.max_model_len
            self.start.reserve(scratch_bytes(self.num_kv_heads, self.head_size, max_len, copies=copies), output.device)
            return output.zero_()
        return attend(self, layer, query, kv_cache, attn_metadata, output)

    def warm(self, layer: Any, cache: Tensor, table_width: int) -> None:
        options, dtype = options_of(self, causal=True), self.config.model_config.dtype
        if not self.start.is_cold(cache, table_width, self.num_heads, self.sinks is None, *options.values()):
            return
        k, v, scales = unpack(layer, cache, self.head_size, 2)
        if cache.dtype == torch.int8:
            options |= int8.keywords(self.head_size, dtype, cache.device)
            key = cache.new_empty(1, self.num_kv_heads, self.head_size, dtype=dtype)
            compile_ahead([partial(int8.write, key, key, cache, key.new_empty(1, dtype=torch.int64))], cache.device)
        scheduler = self.config.scheduler_config
        sizes = {"max_batch": scheduler.max_num_seqs, "max_tokens": scheduler.max_num_batched_tokens}
        options |= {"page_table": torch.empty(0, table_width), "sinks": self.sinks}
        warm_up(k, v, heads=self.num_heads, dtype=dtype, **sizes, **options, **scales)


class FusedMqaBuilder(WarmingBuilder, flash_attn.FlashAttentionMetadataBuilder):
    # Whole graphs hold decode and drafts. Which kernels a mixed step takes depends on its longest chunk.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        is_narrow = getattr(kv_cache_spec, "head_size_v", kv_cache_spec.head_size) != kv_cache_spec.head_size
        refuse({f"an {int8.NAME} cache whose V is narrower than K": is_narrow and kv_cache_spec.dtype == torch.int8})
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.aot_schedule = False  # FA3's

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        return False


class FusedMqaBackend(flash_attn.FlashAttentionBackend):
    supported_kv_cache_dtypes = list(_CACHE_TYPES)  # noqa: RUF012 (vLLM's own is a list)
    supports_kv_cache_update_bypass = False  # a model's own kernel would not write our int8 format

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[FusedMqaImpl]:
        return FusedMqaImpl

    @staticmethod
    def get_builder_cls() -> type[FusedMqaBuilder]:
        return FusedMqaBuilder

    @classmethod
    def get_kv_cache_shape(
        cls, num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """vLLM 0.26 asks this, and later releases `customize_spec`."""
        scales = int8.SCALE_BYTES if cache_dtype_str == int8.NAME else 0
        return num_blocks, num_kv_heads, block_size, head_size + cls._value_width(head_size) + scales

    @classmethod
    def _value_width(cls, head_size: int) -> int:
        return head_size

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.dtype != torch.int8:
            return spec
        return replace(spec, state_content_bytes=spec.head_size + spec.head_size_v + int8.SCALE_BYTES)

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return super().supports_kv_cache_dtype(_without_int8(kv_cache_dtype))

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *args: Any, **kwargs: Any
    ) -> str | None:
        return super().supports_combination(head_size, dtype, _without_int8(kv_cache_dtype), *args, **kwargs)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and head_size_v % 8 == 0 and 0 < head_size_v <= head_size

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.DECODER

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_rswa(cls) -> bool:
        return False


class NarrowValuesBackend(FusedMqaBackend):
    """What vLLM 0.26 expects of `FLASH_ATTN_DIFFKV`, which MiMo takes there in place of the back end asked for."""

    _head_size_v = 0

    @classmethod
    def is_supported_on_current_device(cls, head_size: int, head_size_v: int, has_sinks: bool) -> bool:
        return cls.supports_head_size_v(head_size, head_size_v)

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        cls._head_size_v = head_size_v

    @classmethod
    def _value_width(cls, head_size: int) -> int:
        return cls._head_size_v
