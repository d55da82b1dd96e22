"""vLLM's own build of FlashAttention-3, through the function that its backend calls."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fabench.contenders.base import Settings
from fabench.contenders.fa3 import Fa3Build, InE4m3, varlen_splits
from fabench.errors import install_hint
from fabench.inputs.layout import Inputs, is_packed
from fabench.measure.replay import Call
from fabench.refusals import Unavailable, Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec

INSTALL = f"Install vLLM 0.26 with {install_hint('vllm')}."
_PACKAGE = "fabench_vllm_flash_attn"
# FA3's names for what vLLM's function calls otherwise.
_RENAMED = {"cache_seqlens": "seqused_k", "page_table": "block_table", "sinks": "s_aux"}


def vllm_folders() -> list[Path]:
    vllm = importlib.util.find_spec("vllm")
    if vllm is None or not vllm.submodule_search_locations:
        raise Unavailable(f"vLLM is not installed. {INSTALL}")
    return [Path(each) for each in vllm.submodule_search_locations]


def import_vllm_fa3() -> ModuleType:
    """Loads just the folder that holds it. Importing `vllm` would patch PyTorch's compiler under the other kernels."""
    if _PACKAGE not in sys.modules:
        spec = ModuleSpec(_PACKAGE, None, is_package=True)
        spec.submodule_search_locations = [str(folder / "vllm_flash_attn") for folder in vllm_folders()]
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        interface = importlib.import_module(f"{_PACKAGE}.flash_attn_interface")
    except ImportError as error:
        raise Unavailable(f"this vLLM has no FA3 that loads: {error}. {INSTALL}") from None
    if not interface.FA3_AVAILABLE:
        raise Unavailable(f"this vLLM has no FA3 that loads: {interface.FA3_UNAVAILABLE_REASON}. {INSTALL}")
    return interface


class VllmFa3(Fa3Build):
    """The build takes only packed queries, and always packs a group's heads."""

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._fa3 = import_vllm_fa3()

    def prepare(self, inputs: Inputs) -> Inputs:
        if inputs.case.operation.gradients:
            raise Unsupported("vLLM's FA3 has no backward pass")
        if inputs.case.attention_chunk:
            raise Unsupported("vLLM's FA3 has no attention_chunk")
        if inputs.case.sinks and inputs.case.v_dim != inputs.case.head_dim:
            raise Unsupported("vLLM's FA3 has sinks only where K and V have one width")
        return super().prepare(inputs)

    def candidates(self, case: Case) -> list[Settings]:
        if is_packed(case):  # metadata is made from a cache's lengths
            counts = (0, 1, *varlen_splits(case, self._sm_count))
            return [{"num_splits": count, "scheduler_metadata": False} for count in counts]
        return self._varlen_candidates(case)

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        attend = self._call(operands, settings)
        return attend if operands.q.ndim == 3 else lambda: attend().view(operands.out_shape)

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        attend, q = self._call(operands, settings), operands.q

        def call() -> tuple[Tensor, Tensor]:
            out, lse = attend(return_softmax_lse=True)
            return out.view(operands.out_shape), lse.T.unflatten(0, q.shape[:-2]).mT

        return call

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "vllm-fa3", spell(settings)

    def _call(self, operands: Inputs, settings: Settings) -> Callable[..., Any]:
        keywords = self._keywords(operands) | {"num_splits": settings["num_splits"], "fa_version": 3}
        keywords |= self.planned(operands, settings)
        (q, k, v), case = operands.qkv, operands.case
        if start := _first_column(case):
            keywords.setdefault("softmax_scale", case.head_dim**-0.5)
            k = k[..., start:]

        def attend(**more: bool) -> Any:
            rows = q if q.ndim == 3 else q.flatten(0, 1)  # a copy, if q's strides allow no view
            if start:
                return self._fa3.flash_attn_varlen_func(
                    rows[..., start:], k, v, q_v=rows[..., :start], **keywords, **more
                )
            return self._fa3.flash_attn_varlen_func(rows, k, v, **keywords, **more)

        return attend

    def _keywords(self, operands: Inputs) -> dict[str, Any]:
        """A dense batch becomes packed queries over a full cache."""
        case, device = operands.case, operands.q.device
        keywords = {"max_seqlen_q": case.q_len, "max_seqlen_k": case.kv_len}
        keywords |= {_RENAMED.get(name, name): value for name, value in operands.keywords.items()}
        more = {}
        if "cu_seqlens_q" not in keywords:
            more["cu_seqlens_q"] = case.q_len * torch.arange(case.batch + 1, dtype=torch.int32, device=device)
        if not (is_packed(case) or case.operation.cached):
            more["seqused_k"] = torch.full((case.batch,), case.kv_len, dtype=torch.int32, device=device)
        return keywords | more

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        """vLLM calls it once a step for all its layers."""
        if not settings["scheduler_metadata"]:
            return None
        case, keywords = operands.case, self._keywords(operands)
        metadata = partial(
            self._fa3.get_scheduler_metadata,
            *(case.batch, case.q_len, case.kv_len, case.heads, case.kv_heads, case.head_dim - _first_column(case)),
            cache_seqlens=keywords["seqused_k"],
            qkv_dtype=operands.q.dtype,
            headdim_v=case.v_dim,
            cu_seqlens_q=keywords["cu_seqlens_q"],
            page_size=case.page_size,
            causal=case.causal,
            window_size=case.window_size,
            has_softcap=case.softcap > 0,
            num_splits=settings["num_splits"],
        )
        return lambda: {"scheduler_metadata": metadata()}


def _first_column(case: Case) -> int:
    """Of those that FA3 gets as q and k. As in vLLM's MLA back end, a latent's columns go to it as `q_v` and v."""
    return case.v_dim if case.latent and case.v_dim in (256, 512) and 0 < case.head_dim - case.v_dim <= 64 else 0


class VllmFa3Fp8(InE4m3, VllmFa3): ...
