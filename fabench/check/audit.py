"""Whether what one kernel is timed on gives right answers, before, during and after its rounds."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from fabench.check import fresh
from fabench.check.accuracy import Oracle, OutputJudge
from fabench.check.aims import Aims
from fabench.check.bounds import Bounds
from fabench.check.gradients import GradientJudge
from fabench.check.integrity import PoisonedAllocations, Watch, Wrong, fingerprint, finished_call, parts_of, poison
from fabench.check.outputs import Accuracy, Judge, stacks
from fabench.contenders import Contender, Settings
from fabench.inputs.layout import Inputs
from fabench.inputs.visibility import count_seen
from fabench.measure.replay import Call, Replay
from fabench.refusals import Misuse, Unsupported

_PLAIN_CALLS = 8
_QUICK_CALL_US = 10e3  # a built-in kernel that takes longer is called from Python only once more
# A kernel is this much slower on new values, every time, only if it remembers the old ones.
_MEMORY_RATIO = 3
_MEMORY_SLACK_US = 100
# A busy host can delay three calls in a row. After q, k and v, each of these gives another mix that is unseen.
_FURTHER_FLIPS = ("q", "k", "q")


class Answers:
    """The right answers of one case, for each set of values that its inputs go through. Its kernels share them."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.flips = fresh.changeable(inputs)
        self.aims = Aims(inputs)
        self.seen = count_seen(inputs) if inputs.has_own_mask else None
        self._oracles: dict[Hashable, Oracle] = {}
        self._bounds: dict[tuple[Hashable, str], Bounds] = {}
        # Now, so that no kernel is blamed if it fails.
        if inputs.case.operation.gradients:
            self.bounds(0, inputs.case.dtype)
        else:
            self.oracle(0)

    def oracle(self, flips: int) -> Oracle:
        """The inputs must have had just so many flips."""
        if flips not in self._oracles:
            self._oracles[flips] = Oracle(self.inputs, every_row=flips in (0, len(self.flips)))
        return self._oracles[flips]

    def bounds(self, values: Hashable, precision: str) -> Bounds:
        """`values` names those that the inputs hold now."""
        if (values, precision) not in self._bounds:
            self._bounds[values, precision] = Bounds(self.inputs, precision)
        return self._bounds[values, precision]


class Audit:
    """Every method raises `Wrong`. The last of `operands` were prepared from `answers.inputs`, and are called last."""

    def __init__(self, contender: Contender, answers: Answers, operands: Sequence[Inputs]) -> None:
        self._contender = contender
        self._answers = answers
        self._precision = contender.precision(answers.inputs.case)
        self._operands = operands[-1]
        self._storages = {x.untyped_storage().data_ptr() for each in operands for x in each.tensors}
        self._watch = Watch(self._operands)
        self._lent = self._operands  # what the operands were last filled from, which they may point into
        self._judge = self._new_judge(0)
        self.tolerance = self._judge.tolerance
        self._passed: list[Any] | None = None

    def is_right(self, out: Any) -> bool:
        return self._judge.screen([out]) is None

    def first_call(self, call: Call, graphed: bool) -> Accuracy:
        """Returns a fault with its figures, and raises one that has none."""
        # A graph needs no such help: its own outputs are poisoned before it replays.
        with nullcontext() if graphed else PoisonedAllocations():
            out = finished_call(call, self._contender.device)
        self.inputs_unchanged()
        accuracy = self._judge.check(out)
        self.poison([out])
        return accuracy

    def lse_error(self, settings: Settings) -> float | None:
        inputs = self._answers.inputs
        if inputs.case.operation.gradients:
            return None
        try:
            lse = inputs.lse_rows(self._contender.bind_with_lse(self._operands, settings)()[1])
        except Unsupported:
            return None
        if lse is not None and lse.isnan().any():
            raise Wrong("the LSE holds NaN")
        return None if lse is None else self._answers.oracle(0).lse_error(lse)

    def poison(self, outs: Sequence[Any]) -> None:
        poison(outs, self._storages)

    def outputs(self, outs: Sequence[Any], when: str) -> None:
        """The GPU idles meanwhile, so bits that have passed before get only a checksum."""
        digest = _digest(outs)
        if digest is None or digest != self._passed:
            if fault := self._judge.screen(outs):
                raise Wrong(f"right at first, but not when {when}: {fault}")
            self._passed = digest

    def inputs_unchanged(self) -> None:
        self._watch.check()

    def other_values(self, replay: Replay, bind: Callable[[Inputs], Call], latency_us: float) -> None:
        """The timed call must follow new values in its tensors, and show the right mask on them."""
        self.inputs_unchanged()
        try:
            self._flipped_values(replay, bind, latency_us)
            self._deciding_keys(replay, bind)
        except Exception as error:
            if self._contender.is_refusal(error):
                raise Wrong(f"it refused other values of the same shape: {error}") from None
            raise
        self._refill()
        self._watch.reset()

    def _flipped_values(self, replay: Replay, bind: Callable[[Inputs], Call], latency_us: float) -> None:
        """Changes one input after another in place. The timed call must follow each, and as quickly as it was timed."""
        inputs, flipped, slower = self._answers.inputs, [], []

        def slowdown(new_us: float) -> float:
            is_slow = new_us > _MEMORY_RATIO * latency_us + _MEMORY_SLACK_US
            return new_us / max(latency_us, replay.time_slice(0)) if is_slow else 1

        try:
            for name in self._answers.flips:
                flipped.append(name)
                self._flip(name)
                # The last outputs stay as they are: a kernel that leaves them alone must be found out too.
                new_us = replay.time_slice(0)
                judge = self._new_judge(len(flipped))
                if fault := judge.check(replay.out).fault:
                    raise Wrong(f"{self._ignores(name)}: {fault}")
                slower.append(slowdown(new_us))
            many = self._contender.spec.call is not None or latency_us < _QUICK_CALL_US
            self._plain_calls(bind(self._operands), judge, _PLAIN_CALLS if many else 1)
            if len(slower) > 2 and min(slower) > _MEMORY_RATIO:
                for name in _FURTHER_FLIPS:
                    flipped.append(name)
                    self._flip(name)
                    slower.append(slowdown(replay.time_slice(0)))
                if (least := min(slower)) > _MEMORY_RATIO:
                    raise Wrong(f"it keeps its answers: on values that it has not seen, it is {least:.0f}x slower")
        finally:
            for name in flipped:
                fresh.flip(inputs, name)

    def _deciding_keys(self, replay: Replay, bind: Callable[[Inputs], Call]) -> None:
        aims, tolerance = self._answers.aims, self._contender.spec.tolerance
        with aims.planted():
            for number in range(aims.rounds):
                aims.aim(number)
                in_place = not self._refill()  # a scale that `prepare` gives as a number follows the magnitudes
                if self._answers.inputs.case.operation.gradients:  # which takes a new forward pass
                    judge = GradientJudge(self._answers.bounds(("aims", number), self._precision), tolerance)
                    fault = judge.check(bind(self._lent)()).fault
                else:
                    out = (replay.time_slice(0), replay.out)[1] if in_place else bind(self._lent)()
                    fault = aims.fault(number, out, tolerance)
                if fault:
                    raise Wrong(f"on inputs where one key decides each row, {fault}")

    def _plain_calls(self, call: Call, judge: Judge, count: int) -> None:
        """A graph runs the kernel's Python only while it is captured."""
        for number in range(count):
            out = finished_call(call, self._contender.device) if number < 2 else call()
            if fault := judge.screen([out]):
                raise Wrong(f"right when timed, but not on call {number + 1} of {count} from Python: {fault}")
            self.poison([out])

    def _flip(self, name: str) -> None:
        inputs, prepare = self._answers.inputs, self._contender.spec.prepare
        if prepare and name in ("k", "v"):
            changed = fresh.refill_apart(self._operands, inputs, name, self._contender.prepare, self._watch.written)
        else:
            fresh.flip(inputs, name)
            changed = self._refill()
        if changed:
            raise Misuse(
                f"{prepare or 'the kernel'} gives another {', '.join(changed)} for other values, so fabench cannot "
                "copy new inputs into the timed call. Return what depends on values as a tensor of a fixed shape, and "
                "anything else from a `plan`"
            )

    def _refill(self) -> list[str]:
        """The names of the arguments that could not take the inputs' present values in place."""
        self._lent = self._contender.prepare(self._answers.inputs)
        return fresh.refill(self._operands, self._lent, self._watch.written)

    def _ignores(self, name: str) -> str:
        cause = "it may keep an answer"
        if prepare := self._contender.spec.prepare:
            cause = f"it keeps an answer, or {prepare} does the work or is not deterministic"
        return f"the timed call does not follow new values in {name} ({cause})"

    def _new_judge(self, flips: int) -> Judge:
        case, fixed = self._operands.case, self._contender.spec.tolerance
        if case.operation.gradients:
            return GradientJudge(self._answers.bounds(flips, self._precision), fixed)
        rounded = partial(self._contender.rounded, self._operands) if self._contender.knows_rounding(case) else None
        return OutputJudge(self._answers.oracle(flips), self._precision, fixed, rounded)


def _digest(outs: Sequence[Any]) -> list[Any] | None:
    """None unless all are tensors, or tuples of tensors, of one form."""
    parts = [parts_of(out) for out in outs]
    forms = {tuple((part.shape, part.dtype, part.device) for part in each) for each in parts}
    if len(forms) > 1 or not parts[0]:
        return None
    return [forms, *(fingerprint(stacks(same)) for same in zip(*parts, strict=True))]
