"""vLLM's `CUSTOM` attention back end. The cache's layout, its writes and the metadata stay FlashAttention's."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends import flash_attn

from fused_mqa.call.checks import MAX_HEAD_DIM
from fused_mqa.config import UnsupportedError
from fused_mqa.integrations.vllm_start import Reserve, start_up, warm_layers
from fused_mqa.integrations.vllm_step import attend


class FusedMqaImpl(flash_attn.FlashAttentionImpl):
    can_return_lse_for_decode = False
    supports_dcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.attn_type != AttentionType.DECODER:  # a model may hand its layers a back end without asking it
            raise UnsupportedError(f"fused_mqa's vLLM back end does not support {self.attn_type} attention")
        self.supports_quant_query_input = False  # q stays in 16 bits over an FP8 cache
        config = get_current_vllm_config()
        self.fp8 = start_up(config, has_alibi=self.alibi_slopes is not None)
        self.max_model_len, self.reserve = config.model_config.max_model_len, Reserve.current()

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
            self.reserve.hold(self, output.device)
            return output.zero_()
        return attend(self, layer, query, kv_cache, attn_metadata, output)


class FusedMqaBuilder(flash_attn.FlashAttentionMetadataBuilder):
    # Whole graphs hold decode and drafts. Which kernels a mixed step takes depends on its longest chunk.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.aot_schedule = False  # FA3's
        warm_layers(vllm_config, layer_names, kv_cache_spec, FusedMqaBackend, device)

    def use_cascade_attention(self, *args: Any, **kwargs: Any) -> bool:
        return False


class FusedMqaBackend(flash_attn.FlashAttentionBackend):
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
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_HEAD_DIM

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
