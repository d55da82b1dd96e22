"""Chunks of prompts under latent attention. vLLM expands the latent into a K and a V for each head, and we attend."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

from fused_mqa.api import attention_varlen, prefill_problem
from fused_mqa.call.checks import MAX_HEAD_DIM
from fused_mqa.integrations.vllm.start import refuse
from fused_mqa.warming import compile_ahead, run_stages, spread


def choose_for(config: Any) -> None:
    """vLLM has a setting of its own for these chunks. Where the user has left that open, it becomes ours."""
    ours, custom = f"{__name__}.{LatentPrefillBackend.__name__}", MLAPrefillBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_mla_prefill_backend(custom, ours)
    if config.attention_config.mla_prefill_backend is None:
        is_taken = custom.get_path() != ours
        refuse({"another plugin's CUSTOM for MLA prefill, unless mla_prefill_backend names it": is_taken})
        config.attention_config.mla_prefill_backend = custom


class LatentPrefillBackend(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def supports_mla_dimensions(cls, mla_dimensions: Any) -> bool:
        dim, v_dim = mla_dimensions.qk_nope_head_dim + mla_dimensions.qk_rope_head_dim, mla_dimensions.v_head_dim
        return dim % 8 == 0 and v_dim % 8 == 0 and v_dim <= dim <= MAX_HEAD_DIM

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """Each chunk attends to itself."""
        refuse({"quantising its output": output_scale is not None})
        queries = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        results = self._attend(q, k, v, queries, queries, out, causal=True)
        return results if return_softmax_lse else results[0]

    def run_prefill_context_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, chunk: Any = None, chunk_idx: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The chunks attend to a part of their earlier tokens. vLLM 0.26 gives its index, and later releases itself."""
        if chunk is None:
            step, parts = self._prefill_metadata, self._prefill_metadata.chunked_context
            keys = parts.cu_seq_lens[chunk_idx], parts.max_seq_lens[chunk_idx]
        else:
            step, keys = chunk, (chunk.cu_seq_lens, chunk.max_seq_len)
        return self._attend(q, k, v, (step.query_start_loc, step.max_query_len), keys, out, causal=False)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: tuple[Tensor, int], keys: tuple[Tensor, int],
        out: Tensor | None, *, causal: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Offsets that are not aligned, and calls without the LSE, would each need kernels of their own."""
        cu_q, cu_k = (x.clone() if x.data_ptr() % 16 else x for x in (queries[0], keys[0]))
        return attention_varlen(q, k, v, cu_q, cu_k, queries[1], keys[1], out=out, **self._options(causal))

    def _options(self, causal: bool) -> dict[str, Any]:
        return {"causal": causal, "softmax_scale": self.scale, "return_softmax_lse": True}

    def warm(self, device: torch.device) -> None:
        model, scheduler = self.vllm_config.model_config, self.vllm_config.scheduler_config
        most, nope = scheduler.max_num_batched_tokens, self.qk_nope_head_dim
        new = partial(torch.empty, most, self.num_heads, dtype=model.dtype, device=device)
        q, v = new(nope + self.qk_rope_head_dim), new(nope + self.v_head_dim)[..., nope:]
        offsets = q.new_zeros(scheduler.max_num_seqs + 1, dtype=torch.int32)

        def run(batch: int, tokens: int, keys: int, causal: bool) -> None:
            lengths = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets[: batch + 1])
            options = self._options(causal) | {"max_seqlen_q": tokens, "max_seqlen_k": keys}
            run_stages(prefill_problem(q[:tokens], q[:tokens], v[:tokens], **lengths, **options))

        calls = product(spread(scheduler.max_num_seqs), spread(most), (1, model.max_model_len), (True, False))
        compile_ahead((partial(run, *call) for call in calls), device)
