"""FlashAttention-4: `flash_attn.cute`, which compiles each variant at its first call."""

from functools import partial

import torch

from fabench.contenders.base import Contender, Settings
from fabench.contenders.packages import import_peer
from fabench.inputs.layout import Inputs, is_packed
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec

_RENAMED = {"cache_seqlens": "seqused_k", "sinks": "learnable_sink"}


class Fa4(Contender):
    reads_unused_slots = "FA4 reads whole tiles of a cache, and does not promise to ignore a NaN past a length"
    reads_lengths = True

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._fa4 = import_peer("flash_attn.cute", "fa4", device)

    def prepare(self, inputs: Inputs) -> Inputs:
        if inputs.case.attention_chunk:
            raise Unsupported("FA4 has no attention_chunk")
        if inputs.case.kv_dtype:
            raise Unsupported("FA4 reads no e4m3 cache with 16-bit queries")
        if "deterministic" in self.spec.options and not inputs.case.operation.gradients:
            raise Unsupported("deterministic is an option of backward")
        return inputs

    def candidates(self, case: Case) -> list[Settings]:
        """`num_splits=0` leaves the splits to FA4, which has none on Hopper. The backward pass ignores both."""
        packings = [None] if case.heads == case.kv_heads or case.operation.gradients else [True, False]
        fixed = {"num_splits": 0 if case.operation.cached else 1, **self.spec.options}
        return [fixed | {"pack_gqa": packing} for packing in packings]

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        call = self._call(operands, settings)
        return lambda: call()[0]

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        return self._call(operands, settings | {"return_lse": True})

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "fa4", spell(settings)

    def is_refusal(self, error: Exception) -> bool:
        phrases = ("not support", "only support", "GQA backward requires")
        declines = isinstance(error, AssertionError | ValueError) and any(phrase in str(error) for phrase in phrases)
        return declines or isinstance(error, NotImplementedError)

    def _call(self, operands: Inputs, settings: Settings) -> Call:
        case = operands.case
        keywords = {_RENAMED.get(name, name): value for name, value in operands.keywords.items()} | settings
        if not (case.operation.cached or is_packed(case)):
            return partial(self._fa4.flash_attn_func, *operands.qkv, **keywords)
        longest = {"max_seqlen_q": case.q_len, "max_seqlen_k": case.kv_len}
        return partial(self._fa4.flash_attn_varlen_func, *operands.qkv, **keywords | longest)
