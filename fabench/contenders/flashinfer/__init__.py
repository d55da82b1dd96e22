"""FlashInfer as a peer. A `backend` is a family of its kernels, which compiles each variant at its first use."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch

from fabench.contenders.base import Contender, Settings
from fabench.contenders.flashinfer.backend import Backend, Library, first_needed
from fabench.contenders.flashinfer.mla import Mla
from fabench.contenders.flashinfer.standard import CudaCores, Persistent, Prefill
from fabench.contenders.flashinfer.xqa import Xqa, XqaFp8
from fabench.contenders.packages import import_peer
from fabench.inputs.e4m3 import E4M3
from fabench.inputs.layout import QKV, Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec


class FlashInfer(Contender):
    """Its kernels that multiply in 16 bits, whatever the cache holds."""

    reads_unused_slots = "FlashInfer does not promise to ignore a NaN past a sequence's length"

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._library = Library(import_peer("flashinfer", "flashinfer", device), device)

    def prepare(self, inputs: Inputs) -> Inputs:
        """The scales of an e4m3 cache become the two numbers that FlashInfer takes."""
        case, lengths = inputs.case, inputs.lengths
        has_one_scale = case.kv_layout == "interleaved" or case.batch * case.kv_heads == 1
        lacks = {
            "a backward pass": case.operation.gradients,
            "attention_chunk": case.attention_chunk,
            "a window on both sides": case.window is not None and not case.causal,
            "an e4m3 cache with a scale for each sequence and KV head": case.kv_dtype and not has_one_scale,
            "an empty sequence, or a row that sees no key": any(
                not (q and kv) or (case.causal and q > kv) for q, kv in lengths
            ),
            "rows of no request": inputs.starts[-1].q < math.prod(inputs.q.shape[:-2]),
        }
        if lack := first_needed(lacks):
            raise Unsupported(f"FlashInfer does not take {lack}")
        self._backends_for(case)
        if not case.kv_dtype:
            return inputs
        scales = {f"{name}_scale": float(inputs.layout[f"{name}_descale"][0, 0]) for name in "kv"}
        return replace(inputs, layout=inputs.layout | scales)

    def candidates(self, case: Case) -> list[Settings]:
        return [{"backend": name} for name in self._backends_for(case)]

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        call, shape = (
            self._backends[settings["backend"]].bind(operands, self.planned(operands, settings)),
            operands.out_shape,
        )
        return lambda: call().view(shape)

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        backend, shape = self._backends[settings["backend"]], operands.out_shape
        call = backend.bind_with_lse(operands, self.planned(operands, settings))

        def both() -> tuple[torch.Tensor, torch.Tensor]:
            out, base_2 = call()
            return out.view(shape), (base_2 * math.log(2)).view(shape[:-1]).mT

        return both

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        return self._backends[settings["backend"]].planner(operands)

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "flashinfer", spell(settings)

    def is_refusal(self, error: Exception) -> bool:
        is_mlas = type(error).__name__ == "_BackendPlanUnsupportedError"  # a class that it does not export
        return is_mlas or isinstance(error, NotImplementedError) or "Unsupported group_size" in str(error)

    @cached_property
    def _backends(self) -> dict[str, Backend]:
        """Of those that are worth trying on a case, the first is the default."""
        library = self._library
        return {
            "fa2": Prefill(library, "fa2"),
            "fa3": Prefill(library, "fa3"),
            "cuda-cores": CudaCores(library),
            "persistent": Persistent(library),
            "xqa": Xqa(library),
            "mla-fa3": Mla(library, "fa3"),
            "mla-fa2": Mla(library, "fa2"),
        }

    def _backends_for(self, case: Case) -> list[str]:
        """Raises `Unsupported`, with each backend's reason, where none takes the case."""
        pinned = self.spec.options.get("backend")
        lacks = {name: self._backends[name].lack(case) for name in ([pinned] if pinned else self._backends)}
        if able := [name for name, lack in lacks.items() if not lack]:
            return [name for name in able if self._backends[name].is_worth_trying(case)] or able
        groups = {lack: ", ".join(name for name in lacks if lacks[name] == lack) for lack in lacks.values()}
        raise Unsupported(
            "FlashInfer does not take " + "; ".join(f"{lack} ({names})" for lack, names in groups.items())
        )


class FlashInferFp8(FlashInfer):
    """XQA's kernel for an e4m3 cache on Hopper, which also rounds q and the probabilities to e4m3."""

    def preparation(self, case: Case) -> Literal["excluded"] | None:
        return None if case.kv_dtype else "excluded"

    def prepare(self, inputs: Inputs) -> Inputs:
        """A 16-bit cache is rounded as vLLM stores it, with one scale for K and one for V."""
        case = inputs.case
        self._backends_for(case)
        if not case.kv_dtype:
            as_in_vllm = case.model_copy(update={"kv_dtype": "e4m3", "kv_layout": "interleaved", "latent": False})
            inputs = replace(inputs, case=as_in_vllm).in_e4m3("kv")
        return super().prepare(inputs)

    def rounded(self, operands: Inputs, sequence: int) -> QKV:
        """q gets no scale."""
        (q, k, v), largest = operands.sequence(sequence), torch.finfo(E4M3).max
        return q.clamp(-largest, largest).to(E4M3).float(), k, v

    @cached_property
    def _backends(self) -> dict[str, Backend]:
        return {"xqa": XqaFp8(self._library)}
