"""The verdict on a range of commits: what stands at its end, and whether there is evidence for saying nothing does."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fabench.errors import Exit
from fabench.results import FAILING_STATUSES
from fabench.results.history import Attempt, Series
from fabench.suite import Suite
from fabench.verdict.history.search import Creep, Search, Step
from fabench.verdict.history.survey import LASTING, Survey
from fabench.verdict.wording import count

_LONGEST_REASON = 300


class HistoryVerdict:
    """`outside` names the user's kernels whose code the repository does not hold."""

    def __init__(self, survey: Survey, suite: Suite, strict: bool = False, outside: Sequence[str] = ()) -> None:
        self.survey = survey
        self.suite = suite
        self._outside = outside
        self._first, self._last = survey.commits[0], survey.commits[-1]
        searches = survey.searches.items()
        self.finished = not any(search.wants for _, search in searches)
        found = [(series, step) for series, search in searches for step in search.steps]
        self.steps: list[tuple[Series, Step]] = sorted(found, key=lambda each: each[1].after)
        self.standing = [(series, step) for series, step in self.steps if step.stands]
        self.creeps: list[tuple[Series, Creep]] = [(series, each.creep) for series, each in searches if each.creep]
        self.faults = [(series, fault) for series, search in searches if (fault := self._fault(search))]
        self.unknown = [series for series, search in searches if search.cannot_tell]
        self.obstacles = list(dict.fromkeys(self._obstacles())) if self.finished else []
        whole = [0, len(survey.commits) - 1]
        self._compared = [search for _, search in searches if search.overall]
        self._partial = sum([each.timeline.working[0], each.timeline.working[-1]] != whole for each in self._compared)
        self._uncompared = len(searches) - len(self._compared)
        self._strict_fails = strict and bool(self._partial or self._uncompared)

    @property
    def exit_code(self) -> Exit:
        if self.finished and (self.standing or self.creeps or self.faults):
            return Exit.FAILED
        if self.obstacles or not self.finished:
            return Exit.COULD_NOT_RUN
        if self._strict_fails:
            return Exit.FAILED
        return Exit.CANNOT_TELL if self.unknown else Exit.OK

    @property
    def headline(self) -> str:
        """Such as `REGRESSED: 1 slowdown stands at 3f2a1c9, since 81d0b7e; 1 step; 11 of 33 commits measured`."""
        measured = f"{len(self.survey.tried):,} of {len(self.survey.commits):,} commits measured"
        if not self.finished:
            return f"UNFINISHED: {measured} so far. The same command goes on from here"
        if self.exit_code == Exit.COULD_NOT_RUN:
            return f"INCOMPLETE: {'; '.join(self.obstacles)}"
        line = "; ".join([self._finding(), count(len(self.steps), "step"), measured, *self.obstacles])
        line += f"; not covered: {', '.join(uncovered)}" if (uncovered := list(self._not_covered())) else ""
        return f"FAILED: --strict allows no record that an end lacks. {line}" if self._strict_fails else line

    def _finding(self) -> str:
        parts, last = [], self._last.short
        if number := len(self.standing) + len(self.creeps):
            culprits = dict.fromkeys(self._culprit(step) for _, step in self.standing)
            since = f", since {' and '.join(culprits)}" if 0 < len(culprits) <= 3 and not self.creeps else ""
            parts.append(f"{count(number, 'slowdown')} {'stands' if number == 1 else 'stand'} at {last}{since}")
        if self.faults:
            statuses = " or ".join(dict.fromkeys(fault.status for _, fault in self.faults))
            parts.append(f"{count(len(self.faults), 'record')} {statuses} at {last}")
        if parts:
            return f"REGRESSED: {'; '.join(parts)}"
        records = count(len(self._compared), "record")
        if self.unknown:
            return (
                f"CANNOT TELL: the times of {len(self.unknown):,} of {records} are too uncertain to say whether "
                f"{last} is slower. Run it again on a quieter machine"
            )
        share = max(max((each.overall.cost.high or 1) - 1, each.tolerance) for each in self._compared if each.overall)
        percent = math.ceil(1e3 * share - 1e-6) / 10
        return f"NO REGRESSION at {last} in {records}; a slowdown of over {percent:g}% is ruled out"

    def _culprit(self, step: Step) -> str:
        before, after = (self.survey.commits[position].short for position in (step.before, step.after))
        return after if step.after - step.before == 1 else f"one of {before}..{after}"

    def _fault(self, search: Search) -> Attempt | None:
        """At the last commit: a failure of the kernel's own, or a case that it has stopped running."""
        attempt = search.timeline.attempts.get(self._last.id)
        is_lost = attempt and attempt.status in ("unsupported", "oom") and search.timeline.working
        return attempt if attempt and (attempt.status in FAILING_STATUSES or is_lost) else None

    def _obstacles(self) -> Iterator[str]:
        """As in `ab`, the last commit must run each kernel, and the first one each that it has."""
        cases = {case.case_id: case for case in self.suite.cases}
        groups: dict[str, list[Search]] = defaultdict(list)
        for series, search in self.survey.searches.items():
            spec = self.suite.kernel(series.kernel)
            for name in (spec.variant_of or spec.name, *cases[series.case_id].functions):
                groups[name].append(search)
        for name, searches in groups.items():
            firsts, lasts = ([s.timeline.attempts[end.id] for s in searches] for end in (self._first, self._last))
            absent = [attempt for attempt in lasts if attempt.status in ("unbuilt", "unavailable")]
            if absent or not any(attempt.status in ("ok", *FAILING_STATUSES) for attempt in lasts):
                yield f"at {self._last.short}, {name} could not be measured ({status_of([*absent, *lasts][0])})"
            elif failed := _unmeasured(firsts):
                starts = [search.timeline.working[0] for search in searches if search.timeline.working]
                later = self.survey.commits[min(starts)] if starts else self._last
                hint = "" if later == self._last else f". Start the range at {later.short}"
                yield f"at {self._first.short}, {name} could not be measured ({status_of(failed)}){hint}"
        ran = [search for search in self.survey.searches.values() if search.timeline.working]
        if ran and not any(search.overall for search in ran):
            yield "no kernel ran the same case at two commits"

    def _not_covered(self) -> Iterator[str]:
        if self._uncompared:
            yield f"{count(self._uncompared, 'record')} that no two commits ran"
        if self._partial:
            yield f"part of the range in {count(self._partial, 'record')}"
        if number := sum(bool(search.unknown) for search in self.survey.searches.values() if not search.cannot_tell):
            yield f"stretches with too uncertain times in {count(number, 'record')}"
        if number := len(self.suite.cases) - len({series.case_id for series in self.survey.searches}):
            yield f"{number:,} of {count(len(self.suite.cases), 'case')} left out by --only"
        yield from (f"{kernel}, whose code lies outside the repository" for kernel in self._outside)


def _unmeasured(attempts: Sequence[Attempt]) -> Attempt | None:
    """Of a kernel at the first commit. One that was wrong there has been mended, and one unsupported is new."""
    failed = [attempt for attempt in attempts if attempt.status not in LASTING]
    if any(attempt.status in ("ok", "wrong") for attempt in attempts):
        failed = [attempt for attempt in failed if attempt.status in ("unbuilt", "unavailable")]
    return next(iter(failed), None)


def status_of(attempt: Attempt) -> str:
    reason = " ".join((attempt.reason or "").split())
    if len(reason) > _LONGEST_REASON:  # a build's output ends with its cause
        reason = f"{reason[: _LONGEST_REASON // 3]} … {reason[-2 * _LONGEST_REASON // 3 :]}"
    return f"{attempt.status}: {reason}" if reason else attempt.status
