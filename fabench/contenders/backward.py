"""The backward pass of any contender whose call autograd can follow."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from fabench.contenders.base import Contender, Settings
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.suite import Case


class Backward(Contender):
    """The forward pass runs once, untimed. The timed call returns the gradients of q, k, v and any sinks."""

    def __init__(self, forward: Contender) -> None:
        super().__init__(forward.spec, forward.device)
        self._forward = forward
        self.interpreted = forward.interpreted
        self.takes_mods = forward.takes_mods

    def precision(self, case: Case) -> str:
        return self._forward.precision(case)

    def preparation(self, case: Case) -> Literal["included", "excluded"] | None:
        return self._forward.preparation(case)

    def prepare(self, inputs: Inputs) -> Inputs:
        if self.precision(inputs.case) == "fp8":
            raise Unsupported("8-bit kernels have no backward pass")
        operands = self._forward.prepare(inputs)
        if any(ours.shape != theirs.shape for ours, theirs in zip(operands.qkv, inputs.qkv, strict=True)):
            raise Unsupported("`prepare` changes the shapes of q, k or v, so their gradients cannot be checked")
        return operands

    def candidates(self, case: Case) -> list[Settings]:
        return self._forward.candidates(case)

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        leaves: dict[str, Any] = {name: x.detach().requires_grad_() for name, x in operands.leaves.items()}
        with torch.enable_grad():
            out = self._forward.bind(replace(operands, **leaves), settings)()
        if not getattr(out, "requires_grad", False):
            raise Unsupported("the kernel has no backward pass: its output is not tracked by autograd")
        gradients = partial(torch.autograd.grad, out, tuple(leaves.values()), operands.d_out, retain_graph=True)
        return self._forward.own(gradients)

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        return self._forward.planner(operands, settings)

    def planned(self, operands: Inputs, settings: Settings, plan: Call | None = None) -> dict[str, Any]:
        return self._forward.planned(operands, settings, plan)

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return self._forward.describe(operands, settings)

    def is_refusal(self, error: Exception) -> bool:
        return self._forward.is_refusal(error)
