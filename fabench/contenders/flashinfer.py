"""FlashInfer, which plans a batch on the host and then runs each layer from that plan."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabench.contenders.base import Contender, Settings
from fabench.contenders.packages import import_peer
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec

_WORKSPACE_BYTES = 2**29
_PAGE_SIZE = 16
_HEAD_DIMS = (64, 128, 256)
_UNEQUAL_WIDTHS = (192, 128)  # of K and V, in prefill
_MOST_ROWS_WITHOUT_TENSOR_CORES = 2


class _Wrapper(NamedTuple):
    plan: Call
    run: Callable[..., Any]  # of q, the keys and values, and `out`


class FlashInfer(Contender):
    """A `backend` is a family of kernels, which compiles at its first plan.

    `fa2` and `fa3` are those of the prefill wrappers, and `fa2` is also what its decode wrapper runs on tensor cores.
    `cuda-cores` is that wrapper's own kernel, and `persistent` is `BatchAttention`, which is made for mixed steps.
    """

    reads_unused_slots = "FlashInfer does not promise to ignore a NaN past a sequence's length"

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._flashinfer = import_peer("flashinfer", "flashinfer", device)

    def prepare(self, inputs: Inputs) -> Inputs:
        case, lengths = inputs.case, inputs.lengths
        is_unequal = (case.head_dim, case.v_dim) == _UNEQUAL_WIDTHS and not case.operation.cached
        lacks = {
            "a backward pass": case.operation.gradients,
            "sinks": case.sinks,
            "attention_chunk": case.attention_chunk,
            "a window on both sides": case.window is not None and not case.causal,
            f"a head_dim of {case.head_dim}": case.head_dim not in _HEAD_DIMS and not is_unequal,
            f"a head_dim_v of {case.v_dim}": case.head_dim_v and not is_unequal,
            "an e4m3 cache with a scale for each sequence": case.kv_dtype and case.kv_layout != "interleaved",
            "an empty sequence, or a row that sees no key": any(
                not (q and kv) or (case.causal and q > kv) for q, kv in lengths
            ),
            "rows of no request": inputs.starts[-1].q < math.prod(inputs.q.shape[:-2]),
        }
        if lack := next((name for name, is_needed in lacks.items() if is_needed), None):
            raise Unsupported(f"FlashInfer's standard wrappers do not take {lack}")
        return inputs

    def candidates(self, case: Case) -> list[Settings]:
        if pinned := self.spec.options.get("backend"):
            return [{"backend": pinned}]
        backends = ["fa2"] if case.operation.cached or not self._is_hopper() else []
        backends += ["fa3"] if self._is_hopper() and not case.kv_dtype else []
        if case.operation.cached and case.q_len == 1 and case.heads <= _MOST_ROWS_WITHOUT_TENSOR_CORES * case.kv_heads:
            backends.append("cuda-cores")
        if len({each.q_len for each in case.requests}) > 1 and case.window is None:
            backends.append("persistent")
        return [{"backend": backend} for backend in backends]

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        call, shape = self._call(operands, settings), operands.out_shape
        return (lambda: call()[0].view(shape)) if settings["backend"] == "persistent" else lambda: call().view(shape)

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        asking = {} if settings["backend"] == "persistent" else {"return_lse": True}
        call, shape = self._call(operands, settings, **asking), operands.out_shape

        def both() -> tuple[Tensor, Tensor]:
            out, base_2 = call()
            return out.view(shape), (base_2 * math.log(2)).view(shape[:-1]).mT

        return both

    def planner(self, operands: Inputs, settings: Settings) -> Call:
        wrapper = (self._paged if operands.case.operation.cached else self._ragged)(operands, settings["backend"])

        def plan() -> dict[str, Any]:
            wrapper.plan()
            return {"run": wrapper.run}

        return plan

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "flashinfer", spell(settings)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or "Unsupported group_size" in str(error)

    def _is_hopper(self) -> bool:
        return torch.cuda.get_device_capability(self.device)[0] == 9

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.device)

    def _call(self, operands: Inputs, settings: Settings, **keywords: Any) -> Call:
        run, (q, k, v) = self.planned(operands, settings)["run"], operands.qkv
        if operands.case.kv_dtype:
            keywords |= {f"{name}_scale": float(operands.layout[f"{name}_descale"][0, 0]) for name in "kv"}
        if is_cached := operands.case.operation.cached:
            k, v = _pages(operands)

        def call() -> Any:
            rows = q.flatten(0, -3)
            cache = [(k, v)] if is_cached else [k.flatten(0, -3), v.flatten(0, -3)]
            out = rows.new_empty(*rows.shape[:2], v.shape[-1])  # or it would clear one first
            return run(rows, *cache, out=out, **keywords)

        return call

    def _ragged(self, operands: Inputs, backend: str) -> _Wrapper:
        if backend not in ("fa2", "fa3"):
            raise Unsupported(f"the backend {backend} needs a cache")
        case = operands.case
        wrapper = self._flashinfer.BatchPrefillWithRaggedKVCacheWrapper(self._workspace, "NHD", backend=backend)
        offsets = map(_on_host, zip(*operands.starts, strict=True))
        plan = partial(
            wrapper.plan, *offsets, case.heads, case.kv_heads, case.head_dim, case.v_dim, **_scores(operands)
        )
        return _Wrapper(partial(plan, causal=case.causal, window_left=case.window_size[0]), wrapper.run)

    def _paged(self, operands: Inputs, backend: str) -> _Wrapper:
        case, (all_pages, size) = operands.case, _pages(operands)[0].shape[:2]
        keys, table = [each.kv for each in operands.lengths], operands.layout.get("page_table")
        table = torch.arange(all_pages, dtype=torch.int32).view(case.batch, -1) if table is None else table
        pages = [math.ceil(length / size) for length in keys]
        indices = torch.cat([row[:count] for row, count in zip(table, pages, strict=True)]).to(operands.q.device)
        rows, offsets = _on_host([start.q for start in operands.starts]), _on_host([0, *accumulate(pages)])
        paging = offsets, indices, _on_host([(length - 1) % size + 1 for length in keys])
        shape, scores = (case.heads, case.kv_heads, case.head_dim), _scores(operands)
        if backend == "persistent":
            if case.window is not None:
                raise Unsupported("the backend persistent has no window")
            wrapper = self._flashinfer.BatchAttention("NHD", self.device)
            arguments = (rows, offsets, indices, _on_host(keys), *shape, case.head_dim, size)
            plan = partial(wrapper.plan, *arguments, causal=case.causal, **scores)
            return _Wrapper(plan, partial(wrapper.run, logits_soft_cap=case.softcap))
        scores["window_left"] = case.window_size[0]
        if backend == "cuda-cores":
            if case.q_len > 1:
                raise Unsupported("the backend cuda-cores takes one query for each sequence")
            wrapper = self._flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, "NHD", backend="fa2")
            return _Wrapper(partial(wrapper.plan, *paging, *shape, size, **scores), wrapper.run)
        wrapper = self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend=backend)
        causal = case.causal and case.q_len > 1  # a single query sees every key, and the kernel with no mask is faster
        return _Wrapper(partial(wrapper.plan, rows, *paging, *shape, size, causal=causal, **scores), wrapper.run)


def _pages(operands: Inputs) -> tuple[Tensor, Tensor]:
    """FlashInfer splits keys among the SMs only between pages, so a contiguous cache is viewed as many."""
    k, v = operands.k, operands.v
    size = math.gcd(k.shape[1], _PAGE_SIZE)
    if operands.case.page_size or any(len(x) > 1 and x.stride(0) != x.shape[1] * x.stride(1) for x in (k, v)):
        return k, v
    return k.view(-1, size, *k.shape[2:]), v.view(-1, size, *v.shape[2:])


def _scores(operands: Inputs) -> dict[str, Any]:
    """The keywords that every wrapper's plan takes."""
    return {
        "sm_scale": operands.softmax_scale,
        "logits_soft_cap": operands.case.softcap,
        "q_data_type": operands.q.dtype,
        "kv_data_type": operands.k.dtype,
    }


def _on_host(values: Any) -> Tensor:
    """Where a plan reads them, so that it need not wait for the GPU."""
    return torch.tensor(values, dtype=torch.int32)
