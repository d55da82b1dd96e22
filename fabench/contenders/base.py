"""What the harness asks of a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import torch

from fabench.inputs.layout import QKV, Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec

# A choice among a kernel's tuning knobs. It is stored with the record, so it must be JSON.
Settings = dict[str, Any]


class Contender(ABC):
    """Only the call that `bind` returns is timed. Any step may raise `Unsupported`."""

    gives_lse = False  # whether its timed call has been seen to return more than the output
    reads_unused_slots: str | None = None  # why a cache may hold no NaN past its lengths, if that is so
    reads_lengths = False  # whether the timed call takes a step's lengths from their tensors, and not from a plan
    zeroes_spare_rows = False  # whether it promises 0 in the rows of a step that belong to no request
    takes_mods = False  # whether it follows a case's own mask and scores
    takes_chosen_keys = False  # whether it follows the lists of a sparse case
    interpreted = False  # a user's Triton kernel on a CPU

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device

    def precision(self, case: Case) -> str:
        return "fp8" if self.spec.is_8_bit else case.dtype

    def preparation(self, case: Case) -> Literal["included", "excluded"] | None:
        """Whether the time covers making the operands, where they differ from the case's inputs."""
        return None

    def admit(self, inputs: Inputs) -> None:
        """Refuses what it would otherwise leave out in silence."""
        if inputs.mods and not self.takes_mods:
            raise Unsupported("it takes no mask or score of a case's own; flex, sdpa and reference do")
        if inputs.mods and inputs.case.operation.sparse:
            raise Unsupported("a sparse case takes no mask or score; its lists say all that a query sees")
        if inputs.case.operation.sparse and not self.takes_chosen_keys:
            raise Unsupported("it takes no chosen keys; fused, fused-fp8, flashmla, flashmla-fp8 and vllm-fa3 do")

    def own(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a function as running the kernel's code."""
        return function

    def prepare(self, inputs: Inputs) -> Inputs:
        """The operands of the timed call. `inputs` is shared with other kernels, and must not change."""
        return inputs

    def element_bytes(self, operands: Inputs) -> tuple[float, float, float]:
        """Of Q, K and V. A kernel that widens its operands gets no credit for the extra bytes."""
        q, k, v = (min(2, x.element_size()) for x in operands.qkv)
        return q, k, v

    def candidates(self, case: Case) -> list[Settings]:
        """Settings worth trying. The first is the kernel's default, and wins a tie."""
        return [{}]

    @abstractmethod
    def bind(self, operands: Inputs, settings: Settings) -> Call:
        """A call that returns the output in the shape of the case's q."""

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        """A call that returns the output and its log-sum-exp."""
        raise Unsupported("it returns no LSE")

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        """The step that plans a batch from its shapes and lengths, if there is one. It returns a dict for `bind`."""
        return None

    def planned(self, operands: Inputs, settings: Settings, plan: Call | None = None) -> dict[str, Any]:
        """One plan serves every copy of the inputs. Given a planner's `plan`, this makes it anew."""
        key = self, spell(settings)
        if plan or key not in operands.plans:
            plan = plan or self.planner(operands, settings)
            operands.plans[key] = plan() if plan else {}
        return operands.plans[key]

    def follow_lengths(self, operands: Inputs, settings: Settings) -> None:  # noqa: B027 (most have nothing to do)
        """What an engine does between two replays of a graph, once it has changed the lengths in place."""

    @abstractmethod
    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        """The record's `path` and `config`."""

    def knows_rounding(self, case: Case) -> bool:
        """Whether `rounded` answers."""
        return type(self).rounded is not Contender.rounded

    def rounded(self, operands: Inputs, sequence: int) -> QKV | None:
        """One sequence's q, k and v as an 8-bit kernel sees them, rescaled; None where that is not known."""
        return None

    def is_refusal(self, error: Exception) -> bool:
        """Whether this is the kernel's own way to say that it does not cover a case."""
        return False
