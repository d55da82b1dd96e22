"""`fused_mqa.sparse_attention`, over the case's cache or over a copy in a format of bytes."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

import fused_mqa
from fabench.contenders.base import Contender, Settings
from fabench.contenders.fused import Fused
from fabench.inputs.layout import QKV, Inputs, gather_pages, latent_values
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.suite import Case

_WIDTHS = {656: 576, 584: 512, 528: 512, 288: 512}  # by a token's bytes; a width's first is its usual format
_TOKENS_AT_ONCE = 2**17


class InBytes(Contender):
    """Reads a cache of bytes, which is filled before the timed call."""

    def token_bytes(self, case: Case) -> int:
        usual = next((size for size, width in _WIDTHS.items() if width == case.head_dim), 656)
        return self.spec.options.get("cache_bytes", usual)

    def precision(self, case: Case) -> str:
        return "int4" if self.token_bytes(case) < case.v_dim else "fp8"

    def preparation(self, case: Case) -> Literal["excluded"]:
        return "excluded"

    def prepare(self, inputs: Inputs) -> Inputs:
        case, size, keys = inputs.case, self.token_bytes(inputs.case), inputs.k.flatten(0, 2)
        if (case.head_dim, case.v_dim) != (_WIDTHS[size], 512):
            raise Unsupported(f"a cache of {size} bytes a token holds {_WIDTHS[size]} columns, with a V of 512")
        operands = super().prepare(inputs)
        cache = fused_mqa.new_sparse_cache(len(inputs.k), inputs.k.shape[1], size, keys.device)
        slots = torch.arange(len(keys), device=keys.device)
        for some, places in zip(keys.split(_TOKENS_AT_ONCE), slots.split(_TOKENS_AT_ONCE), strict=True):
            fused_mqa.write_sparse_cache(cache, some, places)
        return replace(operands, k=cache, v=cache)

    def element_bytes(self, operands: Inputs) -> tuple[float, float, float]:
        size = self.token_bytes(operands.case) / operands.case.head_dim
        return 2, size, size

    def rounded(self, operands: Inputs, sequence: int) -> QKV:
        case, cache, (start, end) = operands.case, operands.k, operands.starts[sequence : sequence + 2]
        slots = torch.arange(cache.shape[0] * cache.shape[1], device=cache.device).view(-1, cache.shape[1], 1, 1)
        own = gather_pages(slots, operands.layout["page_table"][sequence])[: end.kv - start.kv, 0]
        k = operands.without_unchosen(fused_mqa.read_sparse_cache(cache, own), sequence)[None]
        return operands.q[None, start.q : end.q, : case.heads], k, latent_values(case, k)


class FusedSparse(Fused):
    takes_chosen_keys = True

    def prepare(self, inputs: Inputs) -> Inputs:
        if not hasattr(fused_mqa, "sparse_attention"):  # `ab` may bring such a revision
            raise Unsupported("this revision of fused_mqa has no sparse attention")
        if others := self.spec.options.keys() & {"incoherent", "seed", "iterations", "qk_int8"}:
            raise Unsupported(f"sparse attention takes no {min(others)}")
        return inputs

    def planner(self, operands: Inputs, settings: Settings) -> None:
        return None

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        plan = fused_mqa.explain_sparse(operands.q, operands.k, **self._keywords(operands))
        return plan.path, plan.describe()

    def _unplanned(self, operands: Inputs) -> Call:
        return partial(fused_mqa.sparse_attention, operands.q, operands.k, **self._keywords(operands))

    def _keywords(self, operands: Inputs) -> dict[str, Any]:
        return operands.keywords | self._options(operands.case) | {"head_dim_v": operands.case.v_dim}


class FusedSparseBytes(InBytes, FusedSparse): ...
