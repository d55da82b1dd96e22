"""FlashInfer's standard wrappers, which plan a batch on the host and then run each layer from that plan."""

from functools import partial
from typing import Any

from fabench.contenders.flashinfer.backend import (
    Backend,
    Library,
    Paging,
    first_needed,
    needs_mask,
    on_host,
    pages_of,
    planning,
)
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.suite import Case

_HEAD_DIMS = (64, 128, 256)
_UNEQUAL_WIDTHS = (192, 128)  # of K and V, in prefill
_MOST_ROWS_WITHOUT_TENSOR_CORES = 2


class _Standard(Backend):
    def lack(self, case: Case) -> str | None:
        is_unequal = (case.head_dim, case.v_dim) == _UNEQUAL_WIDTHS and not case.operation.cached
        lacks = {
            "sinks": case.sinks,
            f"a head_dim of {case.head_dim}": case.head_dim not in _HEAD_DIMS and not is_unequal,
            f"a head_dim_v of {case.v_dim}": case.head_dim_v and not is_unequal,
        }
        return first_needed(lacks)

    def bind(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        return _call(operands, plan)

    def bind_with_lse(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        return _call(operands, plan, return_lse=True)


class Prefill(_Standard):
    """The prefill wrappers. Their `fa2` kernels are also what the decode wrapper runs on tensor cores."""

    def __init__(self, library: Library, kernels: str) -> None:
        super().__init__(library)
        self._kernels = kernels

    def is_worth_trying(self, case: Case) -> bool:
        if self._kernels == "fa2":
            return case.operation.cached or not self._library.is_hopper
        return self._library.is_hopper and not case.kv_dtype

    def planner(self, operands: Inputs) -> Call:
        case, flashinfer, workspace = operands.case, self._library.module, self._library.workspace
        shape, scores = (case.heads, case.kv_heads, case.head_dim), _scores(operands)
        if case.operation.cached:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=self._kernels)
            paging, causal = Paging.of(operands), needs_mask(case)
            arguments = paging.rows, *paging.with_last_page_lengths, *shape, paging.page_size
        else:
            wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend=self._kernels)
            rows, keys = map(on_host, zip(*operands.starts, strict=True))
            arguments, causal = (rows, keys, *shape, case.v_dim), case.causal  # type: ignore[assignment]
        plan = partial(wrapper.plan, *arguments, causal=causal, window_left=case.window_size[0], **scores)
        return planning(plan, wrapper.run)


class CudaCores(_Standard):
    """The decode wrapper's own kernel."""

    def lack(self, case: Case) -> str | None:
        lacks = {"a case without a cache": not case.operation.cached, "several queries a sequence": case.q_len > 1}
        return super().lack(case) or first_needed(lacks)

    def is_worth_trying(self, case: Case) -> bool:
        return case.heads <= _MOST_ROWS_WITHOUT_TENSOR_CORES * case.kv_heads

    def planner(self, operands: Inputs) -> Call:
        case, paging = operands.case, Paging.of(operands)
        wrapper = self._library.module.BatchDecodeWithPagedKVCacheWrapper(self._library.workspace, "NHD", backend="fa2")
        arguments = *paging.with_last_page_lengths, case.heads, case.kv_heads, case.head_dim, paging.page_size
        plan = partial(wrapper.plan, *arguments, window_left=case.window_size[0], **_scores(operands))
        return planning(plan, wrapper.run)


class Persistent(_Standard):
    """`BatchAttention`, which is made for mixed steps, and always returns the LSE."""

    def lack(self, case: Case) -> str | None:
        lacks = {"a case without a cache": not case.operation.cached, "a window": case.window is not None}
        return super().lack(case) or first_needed(lacks)

    def is_worth_trying(self, case: Case) -> bool:
        return len({each.q_len for each in case.requests}) > 1

    def planner(self, operands: Inputs) -> Call:
        case, (*batch, page_size) = operands.case, Paging.of(operands)
        wrapper = self._library.module.BatchAttention("NHD", self._library.device)
        arguments = *batch, case.heads, case.kv_heads, case.head_dim, case.head_dim, page_size
        plan = partial(wrapper.plan, *arguments, causal=case.causal, **_scores(operands))
        return planning(plan, partial(wrapper.run, logits_soft_cap=case.softcap))

    def bind(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        call = _call(operands, plan)
        return lambda: call()[0]

    def bind_with_lse(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        return _call(operands, plan)


def _call(operands: Inputs, plan: dict[str, Any], **keywords: Any) -> Call:
    run, (q, k, v) = plan["run"], operands.qkv
    if operands.case.kv_dtype:
        keywords |= {name: operands.layout[name] for name in ("k_scale", "v_scale")}
    if is_cached := operands.case.operation.cached:
        k, v = pages_of(operands)

    def call() -> Any:
        rows = q.flatten(0, -3)
        cache = [(k, v)] if is_cached else [k.flatten(0, -3), v.flatten(0, -3)]
        out = rows.new_empty(*rows.shape[:2], v.shape[-1])  # or it would clear one first
        return run(rows, *cache, out=out, **keywords)

    return call


def _scores(operands: Inputs) -> dict[str, Any]:
    """The keywords that every wrapper's plan takes."""
    return {
        "sm_scale": operands.softmax_scale,
        "logits_soft_cap": operands.case.softcap,
        "q_data_type": operands.q.dtype,
        "kv_data_type": operands.k.dtype,
    }
