"""Our kernels over a `KVCache` of integer codes, which is filled before the timed call."""

from dataclasses import replace
from functools import partial
from typing import Literal

from fabench.catalogue.kernels import KERNELS
from fabench.catalogue.precisions import PRECISIONS
from fabench.contenders.fused import Rotating, cache_keywords, filled_cache
from fabench.inputs.layout import QKV, Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.suite import Case

_STEP_BYTES = 2  # of each key, and of each value


class FusedCodes(Rotating):
    """`fused-kv8`, `fused-k8v4` and `fused-kv4`."""

    @property
    def _format(self) -> str:
        return str(KERNELS[str(self.spec.use)].cache_format)

    def precision(self, case: Case) -> str:
        return self._format

    def preparation(self, case: Case) -> Literal["excluded"]:
        return "excluded"

    def prepare(self, inputs: Inputs) -> Inputs:
        if not inputs.case.operation.cached:
            raise Unsupported(f"{self._format} is a format of the cache, so it runs decode and steps")
        cache = filled_cache(inputs, self._format, self._rotation)
        return replace(inputs, layout=inputs.layout | {"cache": cache, "cache_seqlens": cache.lengths})

    def element_bytes(self, operands: Inputs) -> tuple[float, float, float]:
        (keys, values), step = PRECISIONS[self._format].code_bits, _STEP_BYTES / operands.case.head_dim
        return 2, keys / 8 + step, values / 8 + step

    def _unplanned(self, operands: Inputs) -> Call:
        attend = operands.layout["cache"].attend
        return partial(attend, operands.q, **cache_keywords(operands), **self._options(operands.case))

    def rounded(self, operands: Inputs, sequence: int) -> QKV:
        k, v = operands.layout["cache"].read(sequence)
        return operands.sequence(sequence)[0], k[None], v[None]
