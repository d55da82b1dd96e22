"""The verdict on two runs: what regressed, and whether they give the evidence for saying that nothing did."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fabench.errors import Exit
from fabench.results import FAILING_STATUSES, Record, Run
from fabench.verdict import evidence
from fabench.verdict.changes import Change, error_changes, speed_changes
from fabench.verdict.differences import differences, mixed_pacings, paired, same_gpu
from fabench.verdict.slowdown import Outcome, must_rule_out
from fabench.verdict.wording import count, status_of


@dataclass(frozen=True)
class Comparison:
    old: Run
    new: Run
    speed_tolerance: float
    error_tolerance: float
    compared: int  # records that ran in both
    changes: list[Change]
    added: list[Record]
    missing: list[Record]  # the old records
    notices: list[str]
    gaps: tuple[str, ...] = ()  # under --strict: what was not measured, which then fails
    obstacles: tuple[str, ...] = ()  # why the two cannot be compared, which must not pass for two that agree

    def having(self, outcome: Outcome) -> list[Change]:
        return [change for change in self.changes if change.outcome == outcome]

    @property
    def exit_code(self) -> Exit:
        if self.having("regressed") and not self.new.info.problems:
            return Exit.FAILED
        if self.obstacles:
            return Exit.COULD_NOT_RUN
        if self.gaps:
            return Exit.FAILED
        return Exit.CANNOT_TELL if any(change.cannot_tell for change in self.changes) else Exit.OK

    @property
    def paired(self) -> bool:
        return paired(self.old, self.new)

    @property
    def passed(self) -> bool:
        return self.exit_code == Exit.OK

    @property
    def ruled_out(self) -> float | None:
        """The slowdown, as a share, that every timed record's interval excludes. None without such intervals."""
        highs: dict[tuple[str, str], float] = {}
        for change in self.changes:
            if change.is_of_time and change.cost:
                key = change.record.case_id, change.record.kernel
                highs[key] = min(highs.get(key, math.inf), change.cost.high or math.inf)
        worst = max(highs.values(), default=math.inf)
        return None if worst == math.inf else max(worst - 1, self.speed_tolerance)

    @property
    def headline(self) -> str:
        """Such as `NO REGRESSION in 9 records; a slowdown of over 0.6% is ruled out; 1 improved`."""
        if self.exit_code == Exit.COULD_NOT_RUN:
            return f"{'INCOMPLETE' if self.compared else 'NOTHING TO COMPARE'}: {'; '.join(self.obstacles)}"
        others = {
            "improved": len(self.having("improved")),
            "unsure": len(self.having("unsure")),
            "new": len(self.added),
            "missing": len(self.missing),
        }
        parts = [self._finding(), *(f"{number:,} {word}" for word, number in others.items() if number)]
        line = "; ".join([*parts, *self.obstacles])
        line += f"; not covered: {', '.join(uncovered)}" if (uncovered := self._not_covered()) else ""
        return f"FAILED: --strict allows no {' or '.join(self.gaps)}. {line}" if self.gaps else line

    def _finding(self) -> str:
        records = count(self.compared, "record")
        if regressions := len(self.having("regressed")):
            return f"REGRESSED: {count(regressions, 'regression')} in {records}"
        if too_wide := {(each.record.case_id, each.record.kernel) for each in self.changes if each.cannot_tell}:
            limit = must_rule_out(self.new.environment.device, self.speed_tolerance)
            return (
                f"CANNOT TELL: the times of {len(too_wide):,} of {records} are too uncertain to rule out a slowdown "
                f"of {100 * limit:g}%. Measure again on a quieter machine, or for more rounds"
            )
        if (share := self.ruled_out) is None:
            return f"NO REGRESSION in {records}; no slowdown is ruled out"
        return f"NO REGRESSION in {records}; a slowdown of over {math.ceil(1e3 * share - 1e-6) / 10:g}% is ruled out"

    def _not_covered(self) -> list[str]:
        found = evidence.not_covered(self.new)
        timed = {(change.record.case_id, change.record.kernel) for change in self.changes if change.is_of_time}
        untimed = sum((each.case_id, each.kernel) not in timed for each in _timed_in_both(self.old, self.new))
        found += [f"the times of {count(untimed, 'record')}"] if untimed else []
        return found + [f"{kernel}, whose code lies outside the repository" for kernel in self.new.info.outside]


def compare(
    old: Run, new: Run, speed_tolerance: float = 0.03, error_tolerance: float = 0.1, strict: bool = False
) -> Comparison:
    """Judge speedups over the in-run baseline and errors anywhere, and latencies too on the same card."""
    changes: list[Change] = []
    added, compared = [], 0
    accounted_for = set()
    for after in new.records:
        before = old.record(after.case_id, after.kernel)
        if before and before.status != "ok" and after.status not in ("ok", *FAILING_STATUSES):
            continue
        if _status_regressed(old, new, before, after):
            note = f"was {before.status if before else 'absent'}, now {status_of(after)}"
            changes.append(Change(after, "status", "regressed", note=note))
        elif after.status != "ok":
            continue
        elif before is None or before.status not in ("ok", *FAILING_STATUSES):
            added.append(after)
            continue
        elif before.status != "ok":
            changes.append(Change(after, "status", "improved", note=f"was {before.status}, now ok"))
        else:
            changes += speed_changes(old, new, before, after, speed_tolerance)
            changes += error_changes(before, after, error_tolerance)
        compared += before is not None
        accounted_for.add((after.case_id, after.kernel))

    in_suite = {case.case_id for case in new.suite.cases}
    missing = [
        record
        for record in old.records
        if record.status == "ok"
        and (record.case_id, record.kernel) not in accounted_for
        and not (record.case_id in in_suite and new.left_out(record.case))
    ]
    notices = differences(old, new)
    absent = any(record.status not in ("ok", *FAILING_STATUSES) for record in new.records)
    dropped = any(record.status == "ok" and not new.record(record.case_id, record.kernel) for record in old.records)
    gaps = ("missing record",) if strict and (absent or dropped) else ()
    obstacles = list(_obstacles(old, new, changes))
    # A revision may bring a repository's first kernel.
    if not (compared or obstacles or (added and paired(old, new))):
        obstacles.append("no kernel ran the same case in both runs")
    tolerances = speed_tolerance, error_tolerance
    return Comparison(old, new, *tolerances, compared, changes, added, missing, notices, gaps, tuple(obstacles))


def _obstacles(old: Run, new: Run, changes: list[Change]) -> Iterator[str]:
    yield from new.info.problems
    side = "revision" if paired(old, new) else "run"
    for age, run in (("old", old), ("new", new)):
        yield from (f"in the {age} {side}, {part}" for part in evidence.missing_parts(run))
    yield from (f"in the new {side}, {idle}" for idle in evidence.idle_kernels(new))
    were, are = evidence.records_by_kernel(old), evidence.records_by_kernel(new)
    if were and not were.keys() & are.keys():
        yield f"the new {side} lacks {', '.join(were)}"
    for kernel, records in are.items():
        befores = (old.record(record.case_id, record.kernel) for record in records if record.status == "ok")
        if unmeasured := _unmeasured([before for before in befores if before], paired(old, new)):
            yield f"in the old {side}, {kernel} could not be measured ({status_of(unmeasured)})"
    if mixed := mixed_pacings(old.suite, new.suite):
        yield mixed
    elif "cpu" not in (old.environment.device, new.environment.device):
        timed = {change.record.kernel for change in changes if change.is_of_time}
        for kernel in sorted({record.kernel for record in _timed_in_both(old, new)} - timed):
            yield f"no time of {kernel} compares: that takes one card, or another kernel as the baseline of both runs"


def _unmeasured(befores: list[Record], is_paired: bool) -> Record | None:
    """Of the old records of a kernel's cases that now run. One that was wrong is mended, and one unsupported is new."""
    failed = [record for record in befores if record.status not in ("ok", "wrong", "unsupported")]
    if any(record.status in ("ok", "wrong") for record in befores):
        # Two revisions have one machine and the same input files, so what one of them lacks is its own.
        failed = [record for record in failed if is_paired and record.status == "unavailable"]
    return next(iter(failed), None)


def _timed_in_both(old: Run, new: Run) -> Iterator[Record]:
    """The new records, without the peers'."""
    for record in new.records:
        before = old.record(record.case_id, record.kernel)
        is_timed = before and all(each.status == "ok" and each.samples_us for each in (before, record))
        if is_timed and not new.suite.kernel(record.kernel).is_peer:
            yield record


def _status_regressed(old: Run, new: Run, before: Record | None, after: Record) -> bool:
    if after.status in FAILING_STATUSES:
        return True
    if before is None or after.status == "ok":
        return False
    # Another device may well lack the memory, a feature or a peer, but your own kernel must still load there.
    alike = same_gpu(old, new) or old.environment.device == new.environment.device == "cpu"
    return alike or (after.status == "unavailable" and not new.suite.kernel(after.kernel).is_peer)
