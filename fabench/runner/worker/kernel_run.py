"""One kernel on one case: prepared, tuned, and then timed a slice at a time. Its `Audit` sees every output."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import torch

from fabench.check.audit import Answers, Audit
from fabench.check.integrity import Wrong
from fabench.check.sharing import shares_answers
from fabench.contenders import Contender, Settings
from fabench.inputs.layout import Inputs
from fabench.inputs.work import work_of
from fabench.measure.eager import EagerLoops
from fabench.measure.energy import call_energy_mj
from fabench.measure.replay import Call, Replay, Timing, synchronize
from fabench.measure.rotation import Rotation
from fabench.measure.telemetry import Nvml, Reading, summarise
from fabench.results import median
from fabench.runner.protocol import Entry
from fabench.runner.worker.search import best_settings

_Result = TypeVar("_Result")
_PLANS = 5
_READING_PERIOD_S = 0.04  # asking NVML can take as long as a short slice


class KernelRun:
    """Fills `figures`, the record's fields, as it goes, so that a kernel that fails keeps what was known by then."""

    def __init__(
        self,
        contender: Contender,
        rotation: Rotation,
        answers: Answers,
        timing: Timing,
        figures: dict[str, Any],
        wants_lse: bool = False,
    ) -> None:
        self._contender = contender
        self._timing = timing
        self._figures = figures
        self._readings: list[Reading] = []
        self._next_reading = 0.0
        self._energies_mj: list[float] = []
        case = rotation.inputs.case
        figures |= {"precision": contender.precision(case), "preparation": contender.preparation(case)}

        contender.admit(rotation.inputs)
        first = contender.prepare(rotation.inputs)
        self._work = work_of(case, contender.element_bytes(first), answers.seen)
        *others, self._operands = sets = self._operand_sets(rotation, first)
        self._audit = Audit(contender, answers, [operands for each in sets for operands in each])
        self._settings = settings = best_settings(contender.candidates(case), self._candidate, self._audit.is_right)
        if plan := contender.planner(first, settings):
            figures["plan_us"] = _wall_us(partial(contender.planned, first, settings, plan), contender.device)
            del plan  # with the zeros that it was given
        self._calls = self._bind(self._operands, settings)
        path, config = contender.describe(first, settings)
        figures |= {"path": path, "config": config or None, "settings": settings}
        figures["tolerance"] = self._audit.tolerance

        accuracy = self._audit.first_call(self._calls[-1], graphed=timing == "graph")
        figures |= accuracy.errors
        if accuracy.fault:
            raise Wrong(accuracy.fault)
        if wants_lse or contender.gives_lse:
            figures["lse_error"] = self._audit.lse_error(settings)
        self._sets = [*((self._bind(each, settings), each) for each in others), (self._calls, self._operands)]
        self._replays = [Replay(calls, timing, self._work, keep=True) for calls, _ in self._sets]
        self._turns = cycle(self._replays)
        call_us = min(self.time_slice(0) for _ in self._replays)
        self._audit.inputs_unchanged()
        shortfall = rotation.shortfall(self._work.input_bytes)
        figures |= {"timing": timing, "reason": shortfall}
        self.entry = Entry(self._work, call_us, from_hbm=case.l2 == "cold" and shortfall is None)

    def time_slice(self, seconds: float, nvml: Nvml | None = None) -> float:
        def read() -> None:
            if nvml and (now := time.perf_counter()) >= self._next_reading:
                self._next_reading = now + _READING_PERIOD_S
                self._readings.append(nvml.read())

        return self._audited(lambda replay: replay.time_slice(seconds, read))

    def energy(self, nvml: Nvml) -> None:
        """One more slice towards the median."""
        if nvml.energy_mj() is None:
            return
        if millijoules := self._audited(lambda replay: call_energy_mj(replay.time_slice, nvml.energy_mj)):
            self._energies_mj.append(millijoules)
            self._figures["energy_mj"] = median(self._energies_mj).value

    def loop(self, loops: EagerLoops, latency_us: float) -> None:
        self._figures |= loops.measure(self._calls, latency_us)
        self._audit.outputs([loops.out], "called from a Python loop")

    def conclude(self, samples_us: Sequence[float]) -> None:
        """Enters the figures of the timed rounds, if the timed call also follows new values."""
        latency_us = median(samples_us).value
        replay = self._replays[-1]
        self._audit.other_values(replay, lambda each: self._contender.bind(each, self._settings), latency_us)
        timed = [pair for each in self._sets[-2:] for pair in list(zip(*each, strict=True)) * replay.repeats]
        if shares_answers(timed, self._timing):
            raise Wrong("one timed call takes its answer from another")
        self._figures |= summarise(self._readings[-len(samples_us) :]) | {
            "samples_us": tuple(samples_us),
            "tflops": self._work.flops / latency_us / 1e6,
            "effective_gbps": self._work.moved_bytes / latency_us / 1e3,
        }
        if self._timing == "wall":
            self._figures["eager_us"] = latency_us  # the rounds were that loop

    def _audited(self, run: Callable[[Replay], _Result]) -> _Result:
        """What is timed must be right too: work that is left out, or on another stream, would be fast and absent."""
        replay = next(self._turns)
        self._audit.poison(replay.outs)
        result = run(replay)
        again = "replayed from a CUDA graph" if self._timing == "graph" else "called again"
        self._audit.outputs(list(replay.outs), again)
        return result

    def _operand_sets(self, rotation: Rotation, first: Inputs) -> list[list[Inputs]]:
        """One for each placement. `first` comes last, since a kernel may write every call's output to one buffer."""
        count, placements = rotation.count(self._work.input_bytes), rotation.placements(self._work)
        if self._contender.spec.prepare:  # which makes copies of its own
            sources = [rotation.inputs] * (count * placements)
        else:
            sources = rotation.copies(self._work.input_bytes, placements)
        operands = [*map(self._contender.prepare, sources[1:]), first]
        return [operands[start : start + count] for start in range(0, len(operands), count)]

    def _bind(self, operands: Sequence[Inputs], settings: Settings) -> list[Call]:
        return [self._contender.bind(each, settings) for each in operands]

    def _candidate(self, settings: Settings) -> Replay:
        calls = self._bind(self._operands, settings)
        calls[0]()
        return Replay(calls, self._timing, self._work)


def _wall_us(plan: Call, device: torch.device) -> float:
    """The median time from an idle GPU until the plan is on it."""
    times = []
    for _ in range(_PLANS):
        synchronize(device)
        began = time.perf_counter()
        plan()
        synchronize(device)
        times.append((time.perf_counter() - began) * 1e6)
    return median(times).value
