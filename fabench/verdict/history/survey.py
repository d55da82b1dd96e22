"""The searches of all series over one range: the next measurement that they share, and which ones to make again."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fabench.results.history import History, Measurement, Series
from fabench.revisions.commits import Commit
from fabench.verdict.history.search import Search
from fabench.verdict.history.timeline import Timeline
from fabench.verdict.slowdown import PAIRED_TOLERANCES

# What another try would find again. Any other failure may have been the machine's.
LASTING = ("ok", "wrong", "unsupported")


class Digests(NamedTuple):
    """What a stored measurement must have, to be one of today's suite."""

    inputs: str = ""
    definitions: Collection[str] = ("",)


class Job(NamedTuple):
    old: str
    new: str
    series: list[Series]


@dataclass(frozen=True)
class Question:
    commits: Sequence[Commit]  # oldest first
    series: Mapping[Series, Digests]
    samples: int
    tolerance: float | None = None  # None: that of the device
    others: Collection[str] = field(default=())  # commits outside the range that can still be checked out


class Survey:
    def __init__(self, question: Question, history: History) -> None:
        self.question = question
        self.history = history
        self.commits = question.commits
        self.device = history.machines[0].device if history.machines else "cpu"
        self.tolerance = PAIRED_TOLERANCES[self.device] if question.tolerance is None else question.tolerance
        self._ids = [commit.id for commit in self.commits]
        self._positions = {commit: position for position, commit in enumerate(self._ids)}
        by_tree = {commit.tree: commit.id for commit in self.commits}
        moved = ((old, tree) for old, tree in history.trees.items() if old not in self._positions)
        self._renamed = {old: by_tree[tree] for old, tree in moved if tree in by_tree}
        self.measurements = [self._as_rewritten(each) for each in history.measurements if self._is_current(each)]
        by_series = defaultdict(list)
        for measurement in self.measurements:
            by_series[measurement.series].append(measurement)
        self.searches = {series: self._search(by_series[series]) for series in question.series}

    @property
    def tried(self) -> list[int]:
        """The positions of the commits that were measured or failed, in any series."""
        return sorted({position for search in self.searches.values() for position in search.timeline.tried})

    def next_job(self) -> Job | None:
        """Of the earliest stage, the pair of commits that most series want."""
        wants = Counter(want for search in self.searches.values() for want in dict.fromkeys(search.wants))
        if not wants:
            return None
        _, *pair = min(wants, key=lambda want: (want.stage, -wants[want]))
        askers = [series for series, search in self.searches.items() if any([*w[1:]] == pair for w in search.wants)]
        return Job(pair[0], pair[1], askers)

    def without_doubts(self, retry: bool) -> History:
        """Less what a new run should measure again: whatever may be the machine's fault and stands in a pass's way.

        With `retry`, every failure and every stretch that was too uncertain.
        """
        kept = (each for each in self.history.measurements if not (self._is_current(each) and self._doubt(each, retry)))
        return self.history.holding(kept)

    def _doubt(self, stored: Measurement, retry: bool) -> bool:
        search, attempts = self.searches[stored.series], self._as_rewritten(stored).attempts
        positions = [self._positions.get(attempt.commit) for attempt in attempts]
        end = len(self._ids) - 1
        if stored.cost:
            unknown = {position for stretch in search.unknown for position in stretch} if retry else ()
            is_open = search.cannot_tell and not search.wants
            return (is_open and search.timeline.working[-1] in positions) or positions[-1] in unknown
        return retry or any(
            attempt.status not in LASTING and (position in (0, end) or not search.timeline.is_timed)
            for attempt, position in zip(attempts, positions, strict=True)
        )

    def _search(self, measurements: Iterable[Measurement]) -> Search:
        timeline = Timeline(measurements, self._positions, self.question.others)
        return Search(timeline, self._ids, self.question.samples, self.tolerance, self.device)

    def _is_current(self, measurement: Measurement) -> bool:
        digests = self.question.series.get(measurement.series)
        if digests is None or digests.inputs != measurement.inputs:
            return False
        return all(attempt.definition in digests.definitions for attempt in measurement.attempts)

    def _as_rewritten(self, measurement: Measurement) -> Measurement:
        """A commit that has left the range stands for the one in it that has the same files."""
        if not any(attempt.commit in self._renamed for attempt in measurement.attempts):
            return measurement
        names = ((each, self._renamed.get(each.commit, each.commit)) for each in measurement.attempts)
        return measurement.model_copy(update={"attempts": tuple(a.model_copy(update={"commit": c}) for a, c in names)})
