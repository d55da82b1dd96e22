"""Whether what one kernel is timed on gives right answers, before, during and after its rounds."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from fabench.check import fresh
from fabench.check.accuracy import TOLERANCES, Accuracy, Oracle, Rounded, Standard, stacks
from fabench.check.gradients import TOLERANCE_FACTOR, GradientOracle
from fabench.check.integrity import PoisonedAllocations, Wrong, fingerprint, finished_call, parts_of, poison
from fabench.contenders import Contender, Settings
from fabench.inputs.generate import DTYPES
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call, Replay
from fabench.refusals import Unsupported

_PLAIN_CALLS = 8
_QUICK_CALL_US = 10e3  # a built-in kernel that takes longer is called from Python only once more
# A kernel is this much slower on new values, every time, only if it remembers the old ones.
_MEMORY_RATIO = 3
_MEMORY_SLACK_US = 100
# A busy host can delay three calls in a row. After q, k and v, each of these gives another mix that is unseen.
_FURTHER_FLIPS = ("q", "k", "q")


class Answers:
    """The right answers of one case, as its inputs are flipped one after another. The case's kernels share them."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.flips = fresh.changeable(inputs)
        self._oracles: dict[int, Oracle | GradientOracle] = {}
        self.after(0)

    def after(self, flips: int) -> Oracle | GradientOracle:
        """The inputs must have had just so many flips."""
        if flips not in self._oracles:
            if self.inputs.case.operation.gradients:
                self._oracles[flips] = GradientOracle(self.inputs)
            else:
                self._oracles[flips] = Oracle(self.inputs, every_row=flips in (0, len(self.flips)))
        return self._oracles[flips]


class Audit:
    """Every method raises `Wrong`. The last of `operands` were prepared from `answers.inputs`, and are called last."""

    def __init__(self, contender: Contender, answers: Answers, operands: Sequence[Inputs]) -> None:
        self._contender = contender
        self._answers = answers
        self._oracle = answers.after(0)
        self._operands = operands[-1]
        self._storages = {x.untyped_storage().data_ptr() for each in operands for x in each.tensors}
        self._untouched = fingerprint(self._operands.tensors)
        self._lent = self._operands  # what the operands were last filled from, which they may point into
        self.standard = self._standard(self._operands)
        if self.standard.rounded and isinstance(self._oracle, Oracle):
            self.standard = replace(self.standard, rounded=self._oracle.over(self.standard.rounded.operands))
        self._passed: list[Any] | None = None
        self.caveat: str | None = None

    def is_right(self, out: Any) -> bool:
        return self._oracle.screen([out], self.standard) is None

    def first_call(self, call: Call, graphed: bool) -> Accuracy:
        """Returns a fault with its figures, and raises one that has none."""
        # A graph needs no such help: its own outputs are poisoned before it replays.
        with nullcontext() if graphed else PoisonedAllocations():
            out = finished_call(call, self._contender.device)
        self.inputs_unchanged()
        accuracy = self._oracle.check(out, self.standard)
        self.poison([out])
        return accuracy

    def lse_error(self, settings: Settings) -> float | None:
        if not isinstance(self._oracle, Oracle):
            return None
        try:
            lse = self._answers.inputs.lse_rows(self._contender.bind_with_lse(self._operands, settings)()[1])
        except Unsupported:
            return None
        if lse is not None and lse.isnan().any():
            raise Wrong("the LSE holds NaN")
        return None if lse is None else self._oracle.lse_error(lse)

    def poison(self, outs: Sequence[Any]) -> None:
        poison(outs, self._storages)

    def outputs(self, outs: Sequence[Any], when: str) -> None:
        """The GPU idles meanwhile, so bits that have passed before get only a checksum."""
        digest = _digest(outs)
        if digest is None or digest != self._passed:
            if fault := self._oracle.screen(outs, self.standard):
                raise Wrong(f"right at first, but not when {when}: {fault}")
            self._passed = digest

    def inputs_unchanged(self) -> None:
        if fingerprint(self._operands.tensors) != self._untouched:
            raise Wrong("the kernel changed its inputs")

    def fresh_values(self, replay: Replay, bind: Callable[[Inputs], Call], latency_us: float) -> None:
        """Changes one input after another in place. The timed call must follow each, and as quickly as it was timed."""
        inputs, flipped, slower = self._answers.inputs, [], []

        def slowdown(new_us: float) -> float:
            is_slow = new_us > _MEMORY_RATIO * latency_us + _MEMORY_SLACK_US
            return new_us / max(latency_us, replay.time_slice(0)) if is_slow else 1

        self.inputs_unchanged()
        try:
            for name in self._answers.flips:
                flipped.append(name)
                operands = self._change(name)
                # The last outputs stay as they are: a kernel that leaves them alone must be found out too.
                new_us = replay.time_slice(0)
                out = replay.out if operands is self._operands else bind(operands)()
                oracle, standard = self._answers.after(len(flipped)), self._standard(operands)
                if fault := oracle.check(out, standard).fault:
                    raise Wrong(f"{self._ignores(name)}: {fault}")
                slower.append(slowdown(new_us))
            many = self._contender.spec.call is not None or latency_us < _QUICK_CALL_US
            self._plain_calls(bind(operands), oracle, standard, _PLAIN_CALLS if many else 1)
            if len(slower) > 2 and min(slower) > _MEMORY_RATIO:
                for name in _FURTHER_FLIPS:
                    flipped.append(name)
                    self._change(name)
                    slower.append(slowdown(replay.time_slice(0)))
                if (least := min(slower)) > _MEMORY_RATIO:
                    raise Wrong(f"it keeps its answers: on values that it has not seen, it is {least:.0f}x slower")
        finally:
            for name in flipped:
                fresh.flip(inputs, name)
        self._refill()
        self._untouched = fingerprint(self._operands.tensors)

    def _plain_calls(self, call: Call, oracle: Oracle | GradientOracle, standard: Standard, count: int) -> None:
        """A graph runs the kernel's Python only while it is captured."""
        for number in range(count):
            out = finished_call(call, self._contender.device) if number < 2 else call()
            if fault := oracle.screen([out], standard):
                raise Wrong(f"right when timed, but not on call {number + 1} of {count} from Python: {fault}")
            self.poison([out])

    def _change(self, name: str) -> Inputs:
        inputs, spec = self._answers.inputs, self._contender.spec
        if name == "v" and spec.prepare:
            with PoisonedAllocations():  # so that a workspace repeats too
                if fresh.refill_values_apart(self._operands, inputs, self._contender.prepare):
                    return self._operands
            self.caveat = f"{spec.prepare} does not repeat itself, so it could be doing some of the work untimed"
        else:
            fresh.flip(inputs, name)
        return self._refill()

    def _refill(self) -> Inputs:
        self._lent = self._contender.prepare(self._answers.inputs)
        operands, exchanged = fresh.refill(self._operands, self._lent)
        if exchanged:
            self.caveat = f"{', '.join(exchanged)} cannot be refilled in place, so a kept answer could go unnoticed"
        return operands

    def _ignores(self, name: str) -> str:
        prepare = self._contender.spec.prepare
        cause = f"it keeps an answer, or {prepare} does the work" if prepare else "it may keep an answer"
        return f"the timed call does not follow new values in {name} ({cause})"

    def _standard(self, operands: Inputs) -> Standard:
        case, spec = operands.case, self._contender.spec
        precision = self._contender.precision(case)
        # Whatever a kernel computes in, its output is no finer than the case's dtype.
        usual = max(TOLERANCES[precision], TOLERANCES[case.dtype])
        if case.operation.gradients:
            return Standard(spec.tolerance or TOLERANCE_FACTOR * usual)
        eight_bit = precision not in DTYPES
        known = eight_bit and self._contender.knows_rounding(case)
        rounded = Rounded(partial(self._contender.rounded, operands)) if known else None
        return Standard(spec.tolerance or usual, eight_bit, rounded)


def _digest(outs: Sequence[Any]) -> list[Any] | None:
    """None unless all are tensors, or tuples of tensors, of one form."""
    parts = [parts_of(out) for out in outs]
    forms = {tuple((part.shape, part.dtype, part.device) for part in each) for each in parts}
    if len(forms) > 1 or not parts[0]:
        return None
    return [forms, *(fingerprint(stacks(same)) for same in zip(*parts, strict=True))]
