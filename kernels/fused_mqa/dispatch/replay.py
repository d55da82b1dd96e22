"""A plan's launches with all their arguments made, so that a call only puts in its addresses and its tokens."""

import copy
import threading
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.common.launcher import Recorded
from fused_mqa.common.recording import Operand, Tokens, recording
from fused_mqa.common.stages import Work
from fused_mqa.dispatch.plan import Stages

_ALIGNMENT = 256  # of each part of the scratch memory, in bytes


class Repeat:
    """One launch. It is compiled when it first runs."""

    def __init__(self, recorded: Recorded) -> None:
        self.kernel, self._grid, arguments = recorded
        self._places = [place - len(arguments) - len(self.kernel.constants) for place in _tokens_in(arguments)]
        self._arguments = [2 if isinstance(x, Tokens) else x for x in arguments]
        self._key = self.kernel.key(tuple(self._arguments))
        self._run: Any = None

    def __call__(self, stream: int, tokens: int) -> None:
        if self._run is None:
            if self._key not in self.kernel.compiled:
                self.kernel.compile(tuple(self._arguments))
            code = self.kernel.compiled[self._key]
            self._run, self._arguments = (
                code.run,
                [*self._grid, 0, *code.preamble, *self._arguments, *self.kernel.constants],
            )
        arguments = self._arguments
        arguments[3] = stream
        for place in self._places:
            arguments[place] = tokens
        self._run(*arguments)


def _tokens_in(arguments: tuple[Any, ...]) -> list[int]:
    return [place for place, x in enumerate(arguments) if isinstance(x, Tokens)]


class Replay:
    """For problems of one `shape_key` and route. Raises TypeError or AttributeError if a stage needs PyTorch."""

    def __init__(self, stages: Stages, problem: Problem, out: Any, lse: Any) -> None:
        self.scratch: list[Operand] = []
        self._tokens = Tokens() if problem.is_step and problem.q.shape[1] > 1 else None
        self.problem = own = copy.copy(problem)
        own.set_groups([group and [self._operand(x) for x in group] for group in problem.groups])
        own.k, own.v = self._operand(problem.k), self._operand(problem.v)
        own.q, own.qv = self._operand(problem.q, 1), self._operand(problem.qv, 1)
        self.out, self.lse = self._operand(out, 1), self._operand(lse, 2)
        self.operands = [*tensors_of(own, self.out, self.lse)]
        work, ends = Work(own, self.out, self.lse), []
        with recording() as recorded:
            for stage in stages.stages:
                stage.run(work)
                ends.append(len(recorded))
        self.launches = [Repeat(launch) for launch in recorded]
        self.scheduling = ends[0] if ends and stages.stages[0].kind == "schedule" else 0
        """So many launches come first, and depend on the lengths alone."""
        sizes = [-(-x.numel() * x.itemsize // _ALIGNMENT) * _ALIGNMENT for x in self.scratch]
        *self._offsets, self.scratch_bytes = 0, *accumulate(sizes)
        self._lock = threading.Lock()

    def _operand(self, x: Any, token_axis: int | None = None) -> Any:
        if x is None:
            return None
        shape, strides = list(x.shape), x.stride()
        if self._tokens and token_axis:  # the strides of the axes before it change with the tokens too
            shape[token_axis], strides = (
                self._tokens,
                (*[0 if token_axis == 1 else None] * token_axis, *strides[token_axis:]),
            )
        return Operand(shape, x.dtype, x.device, strides, x.data_ptr(), self.scratch)

    def places_in(self, memory: Tensor) -> list[int]:
        """The addresses of `scratch`."""
        start = memory.data_ptr()
        return [start + offset for offset in self._offsets]

    def __call__(self, problem: Problem, out: Any, lse: Any, stream: int) -> None:
        pointers = [x.data_ptr() for x in tensors_of(problem, out, lse)]
        if self.scratch:
            memory = problem.k.new_empty(self.scratch_bytes, dtype=torch.uint8)
            pointers += self.places_in(memory)
        self.run(self.operands + self.scratch, pointers, self.launches, stream, self._tokens and problem.q.shape[1])

    def run(
        self, operands: Iterable[Operand], pointers: list[int], launches: list[Repeat], stream: int, tokens: Any
    ) -> None:
        with self._lock:
            for operand, pointer in zip(operands, pointers):  # noqa: B905 (a keyword makes zip slow)
                operand.pointer = pointer
            for launch in launches:
                launch(stream, tokens)


def tensors_of(problem: Problem, out: Any, lse: Any) -> list[Any]:
    """All that a call has, in a fixed order."""
    groups = (problem.q, problem.k, problem.v, out, lse), *problem.groups
    return [x for group in groups if group is not None for x in group if x is not None]
