"""The pieces of a plan. A stage launches one kernel or a few, and leaves in the `Work` what later stages need."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from fused_mqa.call.problem import Problem


class Work:
    """One call on its way through a plan's stages."""

    __slots__ = ("copied", "given", "held", "lse", "out", "problem", "q")

    def __init__(self, problem: Problem, out: Any, lse: Any) -> None:
        self.given, self.out, self.lse = problem, out, lse
        self.problem = self.copied = problem
        """What is left to do over the caller's keys and values, and what is to be done over a copy of them."""
        self.q = problem.q
        """After any rotation."""
        self.held: dict[Any, Any] = {}
        """Arguments and scratch memory, by their owner. They live until the call's last launch."""


class Stage(NamedTuple):
    kind: Literal["append", "copy", "schedule", "attend", "combine", "advance"]
    run: Callable[[Work], None]
