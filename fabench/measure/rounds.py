"""Paired rounds in shuffled order, until the speedups are known well enough or the time is up."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

from fabench.catalogue import OPS
from fabench.catalogue.ops import Bound
from fabench.results import MIN_ROUNDS, median, paired_speedup

Samples = dict[str, list[float]]
# Runs one kernel for about so many seconds, and returns the microseconds of one call.
Timer = Callable[[float], float]

TARGET_INTERVAL = 0.01
LEAD_IN_SHARE = 0.25  # of a slice, which is not timed
_CLOSE_GATE_BUDGETS = 3
_LONGEST_WAIT_BUDGETS = 6
_LONGEST_WAIT_S = 30.0
# Decode waits for memory, so it need not wait for the power controller to settle the clock.
_DECODE_SLICE_SHARE = 0.2
_CPU_SLICE_S = 0.002
# At its power limit, an H100's speed swings by a few percent with a period of one second. Four rounds of quarter-second
# slices run interleaved, so that the slices of one round meet the same point of that swing.
_INTERLEAVED_ROUNDS = 4
_MOST_CATCHING_UP = 0.2  # of a slice
# Slices this short share one clock, so a ratio settles ten times finer within a second.
_ALTERNATING_SLICE_S = 0.002
_ALTERNATING_INTERVAL = 0.001
_ALTERNATING_LEAST_S = 0.5
_ALTERNATING_CPU_BUDGET_S = 0.5
_ROUNDS_LOOKED_AT_SINGLY = 64


@dataclass(frozen=True)
class Pace:
    budget_s: float
    slice_s: float
    interleaved: int = 1
    target_interval: float = TARGET_INTERVAL
    least_s: float = 0.0  # of rounds, however narrow the interval is before

    @classmethod
    def on(cls, device: str, budget_s: float, slice_s: float, pacing: str = "sustained") -> "Pace":
        """A CPU gives no speed result, so it runs few more rounds than an interval needs."""
        if pacing == "alternating":
            budget_s = min(budget_s, _ALTERNATING_CPU_BUDGET_S) if device == "cpu" else budget_s
            return cls(budget_s, _ALTERNATING_SLICE_S, 1, _ALTERNATING_INTERVAL, min(budget_s, _ALTERNATING_LEAST_S))
        return cls(0.0, _CPU_SLICE_S) if device == "cpu" else cls(budget_s, slice_s, _INTERLEAVED_ROUNDS)

    def of(self, op: str, bound: Bound | None = None) -> "Pace":
        """One pace for all kernels of a case: at its power limit, a GPU runs a short burst faster than a long one.

        `bound` is the case's own, where that differs from its op's.
        """
        if (bound or OPS[op].bound) == "memory" and not self.least_s:
            return Pace(self.budget_s, self.slice_s * _DECODE_SLICE_SHARE)
        return self

    @property
    def settings(self) -> dict[str, str | int | float | bool]:
        return {name: value for name, value in asdict(self).items() if name != "least_s"}


def longest_wait_s(budget_s: float, timeout_s: float) -> float:
    """For rounds that cannot tell yet. They count towards each kernel's timeout."""
    return min(max(_LONGEST_WAIT_S, _LONGEST_WAIT_BUDGETS * budget_s), timeout_s / 2)


def run_rounds(
    timers: Mapping[str, Timer],
    baseline: str,
    pace: Pace,
    *,
    warm_up_s: float,
    gate_is_close: Callable[[Samples], bool],
    cannot_tell: Callable[[Samples], bool] | None = None,
    longest_s: float = 0.0,
    fewest: int = MIN_ROUNDS,
    clock: Callable[[], float] = time.perf_counter,
) -> Samples:
    """Sample i of every kernel comes from round i. While `cannot_tell`, rounds go on for up to `longest_s`."""
    orders = [list(timers) for _ in range(min(pace.interleaved, fewest))]
    shuffler = random.Random(0)
    began, turn = clock(), 0
    while clock() - began < warm_up_s:
        timers[orders[0][turn % len(timers)]](pace.slice_s)
        turn += 1

    samples: Samples = {name: [] for name in timers}
    began = due = clock()
    leeway = _MOST_CATCHING_UP * pace.slice_s if pace.interleaved > 1 else 0.0
    extended, next_look = False, fewest
    while True:
        rounds: list[dict[str, float]] = [{} for _ in orders]
        for order in orders:
            shuffler.shuffle(order)
        for names in zip(*orders, strict=True):
            for times, name in zip(rounds, names, strict=True):
                # A slice holds whole calls and so misses its length a little, which the next one makes up for.
                now = clock()
                seconds = pace.slice_s - min(max(now - due, -leeway), leeway)
                times[name], due = timers[name](seconds), now + seconds
        for name, taken in samples.items():
            taken += [times[name] for times in rounds]
        if len(taken) < next_look or (spent := clock() - began) < pace.least_s:
            continue
        if len(taken) > _ROUNDS_LOOKED_AT_SINGLY:  # the GPU idles while intervals are worked out
            next_look = len(taken) * 9 // 8
        if cannot_tell and spent < longest_s and cannot_tell(samples):
            continue
        if gate_is_close(samples):
            # With many kernels the fewest rounds alone outlast three budgets, and a close gate still gets more.
            if not pace.budget_s or (extended and spent >= _CLOSE_GATE_BUDGETS * pace.budget_s):
                return samples
            extended = True
        elif spent >= pace.budget_s or _settled(samples, baseline, pace.target_interval):
            return samples


def _settled(samples: Samples, baseline: str, share: float) -> bool:
    """With nothing to pair, the latencies themselves must settle."""
    if baseline in samples and len(samples) > 1:
        estimates = [paired_speedup(samples[baseline], times) for times in samples.values()]
    else:
        estimates = [median(times) for times in samples.values()]
    return all(estimate is not None and estimate.within(share) for estimate in estimates)
