"""The back end for DeepSeek-V3.2's sparse attention. vLLM's indexer chooses the keys."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
from vllm.v1.attention.backends.mla import flashattn_mla_sparse

from fused_mqa.integrations.vllm.latent_layer import LatentLayer
from fused_mqa.integrations.vllm.slots import find_slots
from fused_mqa.integrations.vllm.start import IN_16_BITS, WarmingBuilder, refuse
from fused_mqa.sparse.api import sparse_attention
from fused_mqa.warming import compile_ahead, spread

_PACKED, _PACKED_BYTES = "fp8_ds_mla", 656
_PAGE = 64  # the indexer's
_EVERY_COUNT = 512  # up to so many tokens, each number may split the keys differently


class SparseImpl(LatentLayer, sparse_mla_attention.SparseMLACommonImpl):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        is_half = self.config.model_config.dtype != torch.bfloat16
        refuse({f"an {_PACKED} cache under a float16 model": is_half and self.kv_cache_dtype == _PACKED})

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return self._attend(q, kv_c_and_k_pe_cache, attn_metadata.req_id_per_token, attn_metadata.block_table), None

    def _attend(self, q: Tensor, cache: Tensor, requests: Tensor, table: Tensor) -> Tensor:
        """`cache` is vLLM's [pages, page, columns or bytes]."""
        slots, lengths = find_slots(self.topk_indices_buffer[: len(q)], requests, table, cache.shape[1])
        options = {"head_dim_v": self.kv_lora_rank, "softmax_scale": self.scale}
        return sparse_attention(q, cache.unsqueeze(2), slots, lengths=lengths, **options)

    def _scratch_bytes(self) -> int:
        return super()._scratch_bytes() + self.topk_indices_buffer.nbytes * 9 // 4  # the slots, and merged lists

    def _warm_over_cache(self, cache: Tensor, table_width: int) -> None:
        most = min(self.config.scheduler_config.max_num_batched_tokens, len(self.topk_indices_buffer))
        q = cache.new_empty(most, self.num_heads, self.head_size, dtype=self.config.model_config.dtype)
        requests, table = cache.new_zeros(most, dtype=torch.int32), cache.new_zeros(1, table_width, dtype=torch.int32)
        calls = (partial(self._attend, q[:tokens], cache, requests, table) for tokens in spread(most, _EVERY_COUNT))
        compile_ahead(calls, cache.device)


class SparseBuilder(WarmingBuilder, flashattn_mla_sparse.FlashAttnMLASparseMetadataBuilder):
    """Nothing in that builder's metadata is FlashAttention's own."""


class SparseBackend(mla_attention.MLACommonBackend):
    supported_kv_cache_dtypes = [*IN_16_BITS, _PACKED]  # noqa: RUF012 (vLLM's own is a list)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, _PACKED_BYTES if cache_dtype_str == _PACKED else head_size

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [_PAGE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def is_sparse(cls) -> bool:
        return True
