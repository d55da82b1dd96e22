"""What the layers of dense and of sparse latent attention share."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config

from fused_mqa.integrations.vllm import latent_prefill
from fused_mqa.integrations.vllm.start import FP8_KEY, Start, refuse, start_up

_RESERVED_BYTES = 64 << 20  # for the partial results of split keys


class LatentLayer:
    """Goes before one of vLLM's implementations, which keeps the cache's writes and the expansion of chunks."""

    can_return_lse_for_decode = supports_dcp = supports_pcp = False
    num_heads: int
    kv_lora_rank: int

    def __init__(self, **arguments: Any) -> None:
        self.config = config = get_current_vllm_config()
        lacks = {
            f"{FP8_KEY} with latent attention": start_up(config),
            "a window over a latent cache": arguments["sliding_window"] is not None,
            "a softcap over a latent cache": arguments["logits_soft_cap"],
            "sinks over a latent cache": arguments.get("sinks") is not None,
        }
        refuse(lacks)
        super().__init__(**arguments)
        self.supports_quant_query_input = False  # q stays in 16 bits
        latent_prefill.choose_for(config)
        # vLLM does not call such a layer while it measures its peak, so this counts as part of the weights.
        self.start = Start.current()
        self.start.reserve(self._scratch_bytes(), config.device_config.device)

    def warm(self, layer: Any, cache: Tensor, table_width: int) -> None:
        if self.start.is_cold(cache, table_width, self.num_heads):
            self._warm_over_cache(cache, table_width)
            if isinstance(layer.prefill_backend, latent_prefill.LatentPrefillBackend):
                layer.prefill_backend.warm(cache.device)

    def _scratch_bytes(self) -> int:
        return _RESERVED_BYTES

    def _warm_over_cache(self, cache: Tensor, table_width: int) -> None:
        raise NotImplementedError
