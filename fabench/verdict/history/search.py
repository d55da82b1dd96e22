"""The search for one series' steps: what its measurements show, and which ones it still wants.

It samples the range, and halves each stretch whose ends differ. Nothing is remembered between calls, so a search goes
on from any set of measurements: after a kill, over a longer range, or on a rewritten branch.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Literal, NamedTuple

from fabench.results import Estimate
from fabench.verdict.history.timeline import SAME, Timeline, chained, middle
from fabench.verdict.slowdown import cannot_tell, outcome_of, paired_tolerance

Kind = Literal["slower", "faster", "same", "unknown"]
Kinds = tuple[Kind, ...]

_MOST_ESTIMATES = 3  # of one change, of which two must agree
_CLEAR = 2  # tolerances: a change beyond so many is bisected on one estimate
# Both ends of a run of broken commits are always found. Working ones inside it are sought until so many have failed.
_MOST_BROKEN = 8


class Stage(IntEnum):
    """The order of work, which lets series share their checkouts and processes."""

    ENDS = 0
    SAMPLE = 1
    BISECT = 2
    CONFIRM = 3


class Want(NamedTuple):
    stage: Stage
    old: str
    new: str


class Difference(NamedTuple):
    kind: Kind
    cost: Estimate


@dataclass(frozen=True)
class Step:
    """Between two working commits, given by their positions. Any that lie between them could not be measured."""

    before: int
    after: int
    cost: Estimate
    stands: bool | None = False  # a slowdown that the last working commit still has; None where that is unknown
    undone_by: int | None = None  # None also where no single commit did

    @property
    def is_slower(self) -> bool:
        return self.cost.value > 1


class Creep(NamedTuple):
    """A slowdown from `since` to the last working commit, which no step accounts for."""

    since: int
    cost: Estimate


class Search:
    """`commits` is the range, oldest first. While there are `wants`, the findings are incomplete."""

    def __init__(self, timeline: Timeline, commits: Sequence[str], samples: int, tolerance: float, device: str) -> None:
        self.timeline = timeline
        self.tolerance = paired_tolerance(list(timeline.latency_us.values()), tolerance) if timeline.is_timed else 0
        self.wants: list[Want] = []
        self.steps: list[Step] = []
        self.unknown: list[tuple[int, int]] = []  # stretches whose times are too uncertain
        self.overall: Difference | None = None  # from the first working commit to the last
        self.creep: Creep | None = None
        self._commits = commits
        self._device = device
        self._fixed = timeline.fixed
        self._sample(math.ceil((len(commits) - 1) / samples))
        if working := timeline.working:
            self._narrow(-1, working[0])
            self._narrow(working[-1], len(commits))
        if len(working) > 1:
            self._find_steps(trusted=("same",))
            self._judge_end()
        # One pair of processes that was off can hide a step, so look again before a slowdown counts as gradual.
        if self.creep and not self.wants:
            self._find_steps(trusted=())

    @property
    def cannot_tell(self) -> bool:
        """Whether the times leave it open if a slowdown stands."""
        return (self.overall is not None and self.overall.kind == "unknown") or any(
            step.stands is None for step in self.steps
        )

    def levels(self) -> dict[int, Estimate]:
        """Each working commit's time over the first one's, as far as it is known."""
        found = dict.fromkeys(self.timeline.working[:1], SAME)
        for before, after in self.timeline.stretches():
            if direct := self._estimates(self.timeline.working[0], after):
                found[after] = middle(direct)
            elif before in found and (near := self._estimates(before, after)):
                found[after] = chained(found[before], middle(near))
        return found

    def _sample(self, stride: int) -> None:
        """Both ends, and enough commits between them that no stretch is longer than `stride`."""
        end, tried = len(self._commits) - 1, self.timeline.tried
        wanted = [(Stage.ENDS, each) for each in (0, end) if self._commits[each] not in self.timeline.attempts]
        for before, after in pairwise(sorted({0, *tried, end})):
            parts = math.ceil((after - before) / stride)
            wanted += [(Stage.SAMPLE, before + (after - before) * part // parts) for part in range(1, parts)]
        if wanted and self._fixed is None:  # none is known to work yet
            self._fixed = self._commits[wanted.pop(0)[1] if len(wanted) > 1 else wanted[0][1]]
        for stage, position in wanted:
            self._want(stage, position)

    def _narrow(self, before: int, after: int) -> bool:
        """Wants another commit of a stretch in which none is known to work, if one is worth trying."""
        tried = self.timeline.tried
        broken = tried[bisect_right(tried, before) : bisect_left(tried, after)]
        parts = list(pairwise([before, *broken, after]))
        outer = [part for part, end in ((parts[0], before), (parts[-1], after)) if 0 <= end < len(self._commits)]
        inner = parts[1:-1] if len(outer) == 2 and len(broken) < _MOST_BROKEN else []
        for choice in (outer, inner):
            low, high = max(choice, key=lambda part: part[1] - part[0], default=(0, 0))
            if high - low > 1:
                self._want(Stage.BISECT, (low + high) // 2)
                return True
        return False

    def _find_steps(self, trusted: Kinds) -> None:
        found, stretches = [], self.timeline.stretches()
        firsts = [self._kind(each[0]) if (each := self._estimates(*stretch)) else None for stretch in stretches]
        for index, (before, after) in enumerate(stretches):
            # One bad measurement looks like a step that is at once undone, and costs less to repeat than to bisect.
            is_spike = {"slower", "faster"} <= set(firsts[max(index - 1, 0) : index + 2])
            difference = self._compare(before, after, trusted if is_spike else (*trusted, "slower", "faster"))
            if difference and difference.kind in ("slower", "faster"):
                difference = None if self._narrow(before, after) else self._compare(before, after, ())
            if difference:
                found.append((before, after, difference))
        if trusted:
            self.unknown = [(before, after) for before, after, (kind, _) in found if kind == "unknown"]
            steps = [Step(before, after, cost) for before, after, (kind, cost) in found if kind in ("slower", "faster")]
            gains = [step.after for step in steps if not step.is_slower]
            self.steps = [self._followed(step, gains) if step.is_slower else step for step in steps]

    def _followed(self, step: Step, gains: Sequence[int]) -> Step:
        """A slowdown stands until some later commit is no slower than the one before it."""
        end, later = self.timeline.working[-1], [gain for gain in gains if gain > step.after]
        for position in dict.fromkeys([*later, end]):
            difference = self._compare(step.before, position, ("slower", "faster", "same") if later else ("slower",))
            if difference is None or (difference.kind == "unknown" and position == end):
                return Step(step.before, step.after, step.cost, stands=None)
            # With no gain after it, it takes more than a wide interval to call it undone.
            is_left = not later and difference.cost.value > 1 + self.tolerance
            if difference.kind in ("same", "faster") and not is_left:
                return Step(step.before, step.after, step.cost, undone_by=position if position in later else None)
        return Step(step.before, step.after, step.cost, stands=True)

    def _judge_end(self) -> None:
        start, end = self.timeline.working[0], self.timeline.working[-1]
        is_explained = any(step.stands for step in self.steps)
        self.overall = self._compare(start, end, ("same", "faster", "slower") if is_explained else ("same", "faster"))
        gains = [step.after for step in self.steps if not step.is_slower and step.after != end]
        for since in [] if is_explained else [*gains[-1:], start]:
            if (difference := self._compare(since, end, ("same", "faster"))) and difference.kind == "slower":
                self.creep = Creep(since, difference.cost)
                break

    def _compare(self, before: int, after: int, trusted: Kinds) -> Difference | None:
        """None while it wants another measurement. A single estimate settles it if it is plainly of a trusted kind."""
        if not (estimates := self._estimates(before, after)):
            # The later one first: that tells whether the machine is still the same.
            self._want(Stage.BISECT, before if self.timeline.has_level(self._commits[after]) else after)
            return None
        votes = [Difference(kind, cost) for cost in estimates if (kind := self._kind(cost)) != "unknown"]
        # An interval that is wide enough to hold a plain change is no evidence against it.
        changes = [vote.cost.value for vote in votes if vote.kind != "same" and self._is_plain(vote)]
        votes = [vote for vote in votes if vote.kind != "same" or not any(map(vote.cost.holds, changes))]
        for kind, number in Counter(vote.kind for vote in votes).most_common(1):
            latest = next(vote for vote in reversed(votes) if vote.kind == kind)
            if number > 1 or (len(votes) == 1 and kind in trusted and self._is_plain(latest)):
                return latest
        if len(estimates) >= (_MOST_ESTIMATES if votes else 2):
            return Difference("unknown", estimates[-1])
        self.wants.append(Want(Stage.CONFIRM, self._commits[before], self._commits[after]))
        return None

    def _kind(self, cost: Estimate) -> Kind:
        if cannot_tell(cost, self.tolerance, self._device):
            return "unknown"
        outcome = outcome_of(cost, self.tolerance)
        return "slower" if outcome == "regressed" else "faster" if outcome == "improved" else "same"

    def _is_plain(self, vote: Difference) -> bool:
        value, low, high = vote.cost
        if vote.kind == "same":  # within the tolerance, or within the inner half of a wider interval
            return abs(math.log(value)) <= max(math.log1p(self.tolerance), math.log((high or 1) / (low or 1)) / 4)
        return outcome_of(vote.cost, _CLEAR * self.tolerance) in ("regressed", "improved")

    def _estimates(self, before: int, after: int) -> list[Estimate]:
        return self.timeline.estimates(self._commits[before], self._commits[after])

    def _want(self, stage: Stage, position: int) -> None:
        assert self._fixed is not None
        self.wants.append(Want(stage, self._fixed, self._commits[position]))
