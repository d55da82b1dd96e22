"""The kernels of `fused_mqa`, called as a user would call them: no search, and only the suite's options."""

from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal

import torch

import fused_mqa
from fabench.catalogue import KERNELS
from fabench.contenders.base import Contender, Settings
from fabench.inputs.layout import QKV, Inputs, gather_pages, is_packed
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec
from fused_mqa.config import KernelConfig, Plan, UnsupportedError

_CONFIG_FIELDS = {field.name for field in fields(KernelConfig)}
_ROTATION = {"incoherent": True, "seed": 42, "iterations": 1}
_WIDEST_FORMAT = 256


class Fused(Contender):
    """`fused` and `portable`."""

    reads_lengths = True
    zeroes_spare_rows = True

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._chosen = KERNELS[str(spec.use)].preset | spec.options
        tiles = {name: value for name, value in self._chosen.items() if name in _CONFIG_FIELDS}
        self._config = KernelConfig(**tiles) if tiles else None

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        if step := self.planned(operands, settings).get("step"):
            return partial(step.run, *operands.qkv, **_of_a_layer(operands.keywords))
        return self._unplanned(operands)

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        return partial(self._unplanned(operands), return_softmax_lse=True)  # type: ignore[call-arg]

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        """An engine plans once a step for all its layers. `ab` may bring a revision that cannot."""
        if not operands.case.operation.cached or "cache" in operands.layout or not hasattr(fused_mqa, "plan_step"):
            return None
        keywords = operands.keywords | self._options(operands.case)
        return lambda: {"step": fused_mqa.plan_step(*operands.qkv, **keywords)}

    def follow_lengths(self, operands: Inputs, settings: Settings) -> None:
        if step := self.planned(operands, settings).get("step"):
            step.update()

    def _unplanned(self, operands: Inputs) -> Call:
        function: Any
        if operands.case.operation.cached:
            function = fused_mqa.fused_mqa_kernel
        else:
            function = fused_mqa.attention_varlen if is_packed(operands.case) else fused_mqa.attention
        return partial(function, *operands.qkv, **operands.keywords, **self._options(operands.case))

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        plan = self.plan(operands)
        return plan.path, plan.describe()

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, UnsupportedError)

    def plan(self, operands: Inputs, config: KernelConfig | None = None) -> Plan:
        """What the call would do, or with `config` in place of the suite's."""
        options = self._options(operands.case) | {"config": config or self._config}
        if (cache := operands.layout.get("cache")) is not None:
            return cache.explain(operands.q, **cache_keywords(operands), **options)
        q, k, v = operands.qkv
        op = "decode" if operands.case.operation.cached else operands.case.op
        return fused_mqa.explain(q, k, v, op=op, **operands.keywords, **options)

    def _options(self, case: Case) -> dict[str, Any]:
        options: dict[str, Any] = {"config": self._config}
        if "num_splits" in self.spec.options:
            if not case.operation.cached:
                raise Unsupported("num_splits is an option of decode")
            options["num_splits"] = self.spec.options["num_splits"]
        if "cache_bytes" in self.spec.options and not case.operation.sparse:
            raise Unsupported("cache_bytes is an option of sparse attention")
        if "deterministic" in self.spec.options:
            if not case.operation.gradients:
                raise Unsupported("deterministic is an option of backward")
            options["deterministic"] = self.spec.options["deterministic"]
        if case.operation.gradients and self._config and self._config.given().keys() - {"path"}:
            raise Unsupported("the backward pass takes no tiles")
        return options


class Rotating(Fused):
    """Rotates what it rounds."""

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._rotation = {name: spec.options.get(name, default) for name, default in _ROTATION.items()}

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        path, config = super().describe(operands, settings)
        chosen = {name: value for name, value in self._rotation.items() if value != _ROTATION[name]}
        return path, f"{config} {spell(chosen)}".strip()


class FusedQk8(Rotating):
    """int8 scores, and P x V in the case's dtype. It rounds Q and K inside the timed call."""

    def precision(self, case: Case) -> str:
        return "qk8"

    def preparation(self, case: Case) -> Literal["included"]:
        return "included"

    def knows_rounding(self, case: Case) -> bool:
        """A sink would notice that the rounded keys are smoothed."""
        return not case.sinks

    def rounded(self, operands: Inputs, sequence: int) -> QKV | None:
        if not self.knows_rounding(operands.case):
            return None
        q, k, v = operands.sequence(sequence)
        return fused_mqa.round_trip(q, k, v, **self._rotation, fp8=False, qk_int8=True, softcap=operands.case.softcap)

    def _options(self, case: Case) -> dict[str, Any]:
        if case.operation.cached or case.operation.gradients:
            raise Unsupported("qk_int8 is an option of prefill")
        return super()._options(case) | self._rotation | {"qk_int8": True}


class FusedFp8(Rotating):
    """Prefill and a step quantise inside the timed call. Decode reads an FP8 `KVCache` that was filled before it."""

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._qk_int8 = self._chosen.get("qk_int8", False)

    def preparation(self, case: Case) -> Literal["included", "excluded"]:
        return "excluded" if _fills_a_cache(case) else "included"

    def prepare(self, inputs: Inputs) -> Inputs:
        case = inputs.case
        if not _fills_a_cache(case):
            return inputs
        if self._qk_int8:
            raise Unsupported("qk_int8 is an option of prefill; the FP8 cache holds e4m3")
        cache = filled_cache(inputs, "fp8", self._rotation)
        if any(torch.linalg.vector_norm(x, torch.inf) > torch.finfo(torch.float16).max for x in (inputs.k, inputs.v)):
            raise Unsupported("the FP8 cache holds only values within float16's range")
        return replace(inputs, layout={"cache": cache})

    def element_bytes(self, operands: Inputs) -> tuple[float, float, float]:
        return (2, 1, 1) if _fills_a_cache(operands.case) else super().element_bytes(operands)

    def _unplanned(self, operands: Inputs) -> Call:
        if not _fills_a_cache(operands.case):
            return super()._unplanned(operands)
        return partial(operands.layout["cache"].attend, operands.q, **operands.mask, **self._options(operands.case))

    def knows_rounding(self, case: Case) -> bool:
        """In a step the kernel chooses which requests it rounds."""
        return not case.operation.mixed

    def rounded(self, operands: Inputs, sequence: int) -> QKV | None:
        if not self.knows_rounding(operands.case):
            return None
        if operands.case.operation.cached:
            k, v = operands.layout["cache"].read(sequence)
            return operands.q[None, sequence], k[None], v[None]
        q, k, v = operands.sequence(sequence)
        return fused_mqa.round_trip(q, k, v, **self._rotation, qk_int8=self._qk_int8, softcap=operands.case.softcap)

    def _options(self, case: Case) -> dict[str, Any]:
        options = super()._options(case)
        if _fills_a_cache(case):
            return options
        chosen = {name: value for name, value in self._chosen.items() if name in (*_ROTATION, "qk_int8")}
        if case.operation.mixed and chosen:
            raise Unsupported(f"a step takes no {' or '.join(chosen)}")
        return options | chosen | {"fp8": True}


def filled_cache(inputs: Inputs, format_name: str, rotation: dict[str, Any]) -> fused_mqa.KVCache:
    """With the keys and values of a case over a cache, and its pages in no order."""
    case, k, v, table = inputs.case, inputs.k, inputs.v, inputs.layout.get("page_table")
    if case.kv_dtype or case.kv_layout != "separate":
        raise Unsupported("it fills a `KVCache` of its own; `fused` reads the case's cache as it is")
    if v.shape[3] != case.head_dim or case.head_dim > _WIDEST_FORMAT:
        raise Unsupported(f"a `KVCache` in {format_name} holds keys and values of one width, up to {_WIDEST_FORMAT}")
    if table is not None:
        k, v = gather_pages(k, table), gather_pages(v, table)
    options = {"dtype": k.dtype, "device": k.device, "page_size": case.page_size, **rotation}
    options |= {"fp8": True} if format_name == "fp8" else {"format": format_name}  # which `ab`'s older revisions take
    cache, lengths = fused_mqa.KVCache(*k.shape, **options), [each.kv for each in inputs.lengths]
    if cache.page_table is not None and table is not None:
        if case.operation.mixed:  # whose table has one page for all unused places
            table = torch.randperm(table.numel(), generator=torch.Generator().manual_seed(0)).view(table.shape)
        cache.page_table.copy_(table)
    if min(lengths) < k.shape[1]:  # the unused slots get what the case has in them, but no say in the keys' centre
        cache.append(k, v, counts=lengths)
        cache.truncate([0] * len(lengths))
    cache.append(k, v)
    cache.truncate(lengths)
    return cache


def cache_keywords(operands: Inputs) -> dict[str, Any]:
    """Those of the case that `KVCache.attend` takes."""
    return operands.mask | {name: x for name, x in operands.layout.items() if name in ("cu_seqlens_q", "max_seqlen_q")}


def _of_a_layer(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in keywords.items() if name in ("sinks", "k_descale", "v_descale", "qv")}


def _fills_a_cache(case: Case) -> bool:
    return case.operation.cached and not case.operation.mixed
