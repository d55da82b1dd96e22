"""The back end for dense latent attention, as in DeepSeek-V3. Short requests read the latent cache in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from fused_mqa.integrations.vllm.latent_layer import LatentLayer
from fused_mqa.integrations.vllm.start import WarmingBuilder
from fused_mqa.integrations.vllm.step import run_planned
from fused_mqa.warming import warm_up

# At DeepSeek's widths, expanding a key takes as many FLOPs as 171 query tokens then save on it.
_MOST_TOKENS_IN_PLACE = 128


@dataclass
class ShortRequests(mla_attention.MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class LatentImpl(LatentLayer, mla_attention.MLACommonImpl):
    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        latent, rope = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], -1)
        k, v = self._split(kv_c_and_k_pe_cache)
        return run_planned(attn_metadata.decode, rope, k, v, self._options(), {"qv": latent}), None

    def _split(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The RoPE columns and the latent of vLLM's [pages, page, columns]."""
        rows = cache.unsqueeze(2)
        return rows[..., self.kv_lora_rank :], rows[..., : self.kv_lora_rank]

    def _options(self) -> dict[str, Any]:
        return {"softmax_scale": self.scale, "causal": True}

    def _warm_over_cache(self, cache: Tensor, table_width: int) -> None:
        scheduler, qv = self.config.scheduler_config, cache.new_empty(1, self.num_heads, self.kv_lora_rank)
        (k, v), table = self._split(cache), torch.empty(0, table_width)
        sizes = {"max_batch": scheduler.max_num_seqs, "max_tokens": scheduler.max_num_batched_tokens}
        warm_up(k, v, heads=self.num_heads, page_table=table, qv=qv, **sizes, **self._options())


class LatentBuilder(WarmingBuilder, mla_attention.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla_attention.QueryLenSupport.VARLEN
    reorder_batch_threshold = _MOST_TOKENS_IN_PLACE

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor, **others: Any,
    ) -> ShortRequests:  # fmt: skip
        longest = int(query_start_loc_cpu.diff().max())
        return ShortRequests(block_table_tensor, seq_lens_device, None, query_start_loc_device, longest)  # type: ignore[call-arg]


class LatentBackend(mla_attention.MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [320, 576]
