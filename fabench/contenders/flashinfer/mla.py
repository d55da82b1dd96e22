"""FlashInfer's wrapper for a latent cache, `BatchMLAPagedAttentionWrapper`."""

from functools import partial
from typing import Any

from fabench.contenders.flashinfer.backend import (
    Backend,
    Library,
    Paging,
    first_needed,
    needs_mask,
    pages_of,
    planning,
)
from fabench.errors import install_hint
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unavailable
from fabench.suite import Case

_V_DIMS, _ROPE_DIMS = (128, 256, 512), (0, 64)


class Mla(Backend):
    """Its plan refuses further cases, by the GPU's shared memory and the batch's size."""

    def __init__(self, library: Library, kernels: str) -> None:
        super().__init__(library)
        self._kernels = kernels

    def lack(self, case: Case) -> str | None:
        has_widths = case.v_dim in _V_DIMS and case.head_dim - case.v_dim in _ROPE_DIMS
        lacks = {
            "a case without a latent cache": not (case.latent and case.operation.cached),
            "a GPU other than Hopper": (self._kernels == "fa3" or case.kv_dtype) and not self._library.is_hopper,
            "several KV heads": case.kv_heads > 1,
            f"a latent cache of {case.head_dim} columns with a V of {case.v_dim}": not has_widths,
            "sinks": case.sinks,
            "a window": case.window is not None,
            "softcap": case.softcap,
            "an e4m3 cache, except in bf16 with a V of 512": case.kv_dtype
            and (case.dtype, case.v_dim) != ("bf16", 512),
        }
        return first_needed(lacks)

    def planner(self, operands: Inputs, lse_mode: str = "none") -> Call:
        case, mla, (*batch, page_size) = operands.case, self._library.module.mla, Paging.of(operands)
        if not hasattr(mla, "MLAPlanMetadata"):  # as in the release that vLLM installs
            raise Unavailable(
                f"this FlashInfer's MLA wrapper is too old. Install it with {install_hint('flashinfer')}."
            )
        wrapper = mla.BatchMLAPagedAttentionWrapper(self._library.workspace, backend=self._kernels)
        plan = partial(
            wrapper.plan,
            metadata=mla.MLAPlanMetadata.csr(*batch),
            num_heads=case.heads,
            head_dim_ckv=case.v_dim,
            head_dim_kpe=case.head_dim - case.v_dim,
            page_size=page_size,
            causal=needs_mask(case),
            sm_scale=operands.scale,
            q_data_type=operands.q.dtype,
            kv_data_type=operands.k.dtype,
            lse_mode=lse_mode,
        )
        return planning(plan, wrapper.run)

    def bind(self, operands: Inputs, plan: dict[str, Any], **keywords: Any) -> Call:
        run, q, cache, v_dim = plan["run"], operands.q, pages_of(operands)[0][:, :, 0], operands.case.v_dim
        if operands.case.kv_dtype:
            keywords |= dict.fromkeys(("ckv_scale", "kpe_scale"), operands.layout["k_scale"])

        def call() -> Any:
            rows = q.flatten(0, -3)
            return run(query=rows, kv_cache=cache, out=rows.new_empty(*rows.shape[:2], v_dim), **keywords)

        return call

    def bind_with_lse(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        """A plan fixes whether its runs return the LSE, so this takes one of its own."""
        return self.bind(operands, self.planner(operands, "base2")(), return_lse=True)
