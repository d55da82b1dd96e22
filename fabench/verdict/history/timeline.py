"""What has been measured of one kernel on one case, over the commits of a range."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise

from fabench.results import Estimate
from fabench.results.history import Attempt, Measurement

SAME = Estimate(1.0, 1.0, 1.0)


class Timeline:
    """`positions` numbers the range's commits from 0. `others` lie outside it, and can still be checked out."""

    def __init__(
        self, measurements: Iterable[Measurement], positions: Mapping[str, int], others: Collection[str] = ()
    ) -> None:
        self.attempts: dict[str, Attempt] = {}  # the latest of each commit
        self.latency_us: dict[str, float] = {}  # the first
        self._positions = positions
        self._others = others
        self._machine: int | None = None  # of the latest times
        self._direct: dict[tuple[str, str], list[Estimate]] = defaultdict(list)
        self._levels: dict[tuple[str, int | None], dict[str, list[Estimate]]] = {}  # by fixed commit and machine
        for measurement in measurements:
            self._add(measurement)
        self.tried = sorted(positions[commit] for commit in self.attempts if commit in positions)
        self.working = sorted(positions[commit] for commit in self.attempts if commit in positions and self._ok(commit))

    @property
    def is_timed(self) -> bool:
        return bool(self._levels)

    @property
    def fixed(self) -> str | None:
        """The commit that others are timed against: the same one for as long as it runs, even outside the range."""
        earlier = (commit for commit, _ in self._levels if commit in self._positions or commit in self._others)
        known = sorted(self.attempts.keys() & self._positions.keys(), key=self._positions.__getitem__)
        return next(filter(self._ok, [*earlier, *known]), None)

    def has_level(self, commit: str) -> bool:
        """Whether it was timed against the fixed commit on the latest machine."""
        return commit == self.fixed or commit in self._levels.get((self.fixed or "", self._machine), ())

    def estimates(self, old: str, new: str) -> list[Estimate]:
        """Of the new commit's time over the old one's: first by way of a third commit, then from their own rounds.

        Times against a third commit compare only if one machine took both, since a card may favour either side.
        """
        direct = self._direct.get((old, new), [])
        for levels in self._levels.values():
            if old in levels and new in levels:
                return [chained(inverse(middle(levels[old])), middle(levels[new])), *direct]
        return list(direct)

    def stretches(self) -> list[tuple[int, int]]:
        """From each working commit to the next."""
        return list(pairwise(self.working))

    def _ok(self, commit: str) -> bool:
        return self.attempts[commit].status == "ok"

    def _add(self, measurement: Measurement) -> None:
        for attempt in measurement.attempts:
            self.attempts[attempt.commit] = attempt
            if attempt.latency_us:
                self.latency_us.setdefault(attempt.commit, attempt.latency_us)
        if cost := measurement.estimate:
            old, new = (attempt.commit for attempt in measurement.attempts)
            if old != new:
                self._machine = measurement.machine
                self._direct[old, new].append(cost)
                self._direct[new, old].append(inverse(cost))
                self._levels.setdefault((old, measurement.machine), {}).setdefault(new, []).append(cost)


def inverse(cost: Estimate) -> Estimate:
    value, low, high = cost
    return Estimate(1 / value, high and 1 / high, low and 1 / low)


def chained(*costs: Estimate) -> Estimate:
    """Their product. They were measured apart, so the half-widths of their intervals add in squares."""
    value = math.prod(cost.value for cost in costs)
    down = math.hypot(*(math.log(cost.value / (cost.low or cost.value)) for cost in costs))
    up = math.hypot(*(math.log((cost.high or cost.value) / cost.value) for cost in costs))
    return Estimate(value, value * math.exp(-down), value * math.exp(up))


def middle(costs: Collection[Estimate]) -> Estimate:
    """The median one, and of two the one that is nearer to no change."""
    ordered = sorted(costs)
    return min(ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2], key=lambda cost: abs(math.log(cost.value)))
