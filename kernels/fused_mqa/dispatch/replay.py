"""A plan's launches with all their arguments made, so that a call only puts in its addresses and its lengths.

Those are a list of numbers: the addresses of `tensors_of` the call, then of what its stages `Made`, then its `varying`.
"""

import copy
import threading
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.common.launcher import Recorded
from fused_mqa.common.recording import Length, Made, Operand, recording, resolved
from fused_mqa.common.stages import Work
from fused_mqa.dispatch.plan import Stages

_ALIGNMENT = 256  # of each part of the scratch memory, in bytes


def tensors_of(problem: Problem, out: Any, lse: Any) -> list[Any]:
    """All that a call has, in a fixed order."""
    groups = (problem.q, problem.k, problem.v, out, lse), *problem.groups
    return [x for group in groups if group is not None for x in group if x is not None]


class Repeat:
    """One launch. It is compiled when it first runs."""

    def __init__(self, recorded: Recorded, places: dict[Any, int]) -> None:
        self.kernel, self._recorded, self._places = recorded.kernel, recorded, places
        self._example = resolved(recorded.arguments)
        self._key = self.kernel.key(self._example)
        self._run: Any = None

    def __call__(self, stream: int, numbers: list[int]) -> None:
        if self._run is None:
            self._bind()
        arguments = self._arguments
        arguments[3] = stream
        for holder, index, place in self._numbers:
            holder[index] = numbers[place]
        for index, place, encode in self._descriptors:
            arguments[index] = encode(numbers[place])
        self._run(*arguments)

    def _bind(self) -> None:
        if self._key not in self.kernel.compiled:
            self.kernel.compile(self._example)
        kernel, grid, given = self._recorded
        run, self._arguments, descriptors = kernel.compiled[self._key].opened(grid, (*given, *kernel.constants))
        self._descriptors = [(index, self._places[base], encode) for index, base, encode in descriptors]
        self._numbers: list[tuple[list[Any], int, int]] = []
        self._find_numbers(self._arguments)
        self._run = run

    def _find_numbers(self, holder: list[Any]) -> None:
        """Triton takes an address for a tensor, and a list for a tuple."""
        for index, x in enumerate(holder):
            if isinstance(x, Operand | Length):
                self._numbers.append((holder, index, self._places[x]))
            elif hasattr(x, "_fields"):
                holder[index] = list(x)
                self._find_numbers(holder[index])


class Replay:
    """For problems of one `shape_key` and route. Raises TypeError or AttributeError if a stage needs PyTorch."""

    def __init__(self, stages: Stages, problem: Problem, out: Any, lse: Any) -> None:
        scratch, views, fetched = made = Made([], {}, {})
        lengths = [Length(value) for value in problem.varying]

        def operand(x: Any, sizes: dict[int, Any], strides: dict[int, Any]) -> Any:
            if x is None:
                return None
            shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
            own = tuple([strides.get(axis, stride) for axis, stride in enumerate(x.stride())])
            return Operand(shape, x.dtype, x.device, own, x.data_ptr(), made)

        self.problem = own = copy.copy(problem)
        own.set_groups([group and [operand(x, {}, {}) for x in group] for group in problem.groups])
        tokens, packed = ({1: lengths[0]}, {0: 0}) if problem.is_step else ({}, {})
        own.q, own.qv, self.out = (operand(x, tokens, packed) for x in (problem.q, problem.qv, out))
        self.lse = operand(lse, tokens and {2: lengths[0]}, tokens and {0: None, 1: None})
        if lengths and not problem.is_step:
            own.k = operand(problem.k, {1: lengths[0]}, {0: lengths[1], 2: lengths[2]})
            own.v = operand(problem.v, {1: lengths[0]}, {0: lengths[3], 2: lengths[4]})
        else:
            own.k, own.v = operand(problem.k, {}, {}), operand(problem.v, {}, {})
        self.operands = tensors_of(own, self.out, self.lse)
        work, ends = Work(own, self.out, self.lse), []
        with recording() as recorded:
            for stage in stages.stages:
                stage.run(work)
                ends.append(len(recorded))
        places = {x: place for place, x in enumerate([*self.operands, *scratch, *views, *fetched, *lengths])}
        self.launches = [Repeat(launch, places) for launch in recorded]
        launching = [(stage.kind, end) for stage, end in zip(stages.stages, ends, strict=True) if end]
        self.scheduling = launching[0][1] if launching and launching[0][0] == "schedule" else 0
        """So many launches come first, and depend on the lengths alone."""
        sizes = [-(-x.numel() * x.itemsize // _ALIGNMENT) * _ALIGNMENT for x in scratch]
        *self._offsets, self.scratch_bytes = 0, *accumulate(sizes)
        self._offsets += [self._offsets[scratch.index(base)] + start for base, start in views.values()]
        self._fetches = list(fetched.values())
        self.lock = threading.Lock()
        """Held while the launches' arguments are in use."""

    def numbers(self, problem: Problem, out: Any, lse: Any, memory: Tensor | None) -> list[int]:
        numbers = [x.data_ptr() for x in tensors_of(problem, out, lse)]
        start = 0 if memory is None else memory.data_ptr()
        for offset in self._offsets:
            numbers.append(start + offset)
        for fetch in self._fetches:
            numbers.append(fetch().data_ptr())
        numbers += problem.varying
        return numbers

    def __call__(self, problem: Problem, out: Any, lse: Any, stream: int) -> None:
        memory = problem.k.new_empty(self.scratch_bytes, dtype=torch.uint8) if self.scratch_bytes else None
        numbers = self.numbers(problem, out, lse, memory)
        with self.lock:
            for launch in self.launches:
                launch(stream, numbers)
