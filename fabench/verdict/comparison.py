"""Regressions between two runs. A slowdown counts only when its whole interval lies beyond the tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fabench.errors import Exit
from fabench.results import FAILING_STATUSES, Estimate, Record, Run, median, paired_speedup
from fabench.verdict.differences import card_of, differences, mixed_pacings, on_one_card, paired, same_gpu
from fabench.verdict.gates import stored_speedup
from fabench.verdict.wording import count, crosses_precisions, status_of

Outcome = Literal["regressed", "improved", "unchanged", "unsure"]

# An error below float32's rounding is no signal: from 0, any rise would be infinite.
_ERROR_FLOOR = 1e-7
# The same code has speedups this far apart on two cards of one model, which no run's own interval shows.
_BETWEEN_CARDS = 0.04
# Paired runs have a tolerance under the noise of a long call, so an alarm needs a 99.9% interval instead of 95%.
_PAIRED_WIDENING = 3.29 / 1.96
# The same code can differ between two processes by under half of this, which matters in a call of 10 microseconds.
PAIRED_FLOOR_US = 0.2


@dataclass(frozen=True)
class Change:
    """How one figure of one record moved."""

    record: Record  # the new one
    metric: str  # speedup, latency_us, rel_error or status
    outcome: Outcome
    old: float | None = None
    new: float | None = None
    cost: Estimate | None = None  # new over old in time or error: over 1 is worse
    note: str = ""
    crosses_precisions: bool = False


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

    def having(self, outcome: Outcome) -> list[Change]:
        return [change for change in self.changes if change.outcome == outcome]

    @property
    def exit_code(self) -> Exit:
        if self.having("regressed") or (self.gaps and not self._obstacle):
            return Exit.FAILED
        return Exit.COULD_NOT_RUN if self._obstacle else Exit.OK

    @property
    def _obstacle(self) -> str | None:
        """Two runs that cannot be compared must not pass for two that agree."""
        if not self.compared:
            return "no kernel ran the same case in both runs"
        return mixed_pacings(self.old.suite, self.new.suite)

    @property
    def paired(self) -> bool:
        return paired(self.old, self.new)

    @property
    def passed(self) -> bool:
        return self.exit_code == Exit.OK

    @property
    def headline(self) -> str:
        if self.exit_code == Exit.COULD_NOT_RUN:
            return f"NOTHING TO COMPARE: {self._obstacle}"
        regressions = len(self.having("regressed"))
        others = {
            "improved": len(self.having("improved")),
            "unsure": len(self.having("unsure")),
            "new": len(self.added),
            "missing": len(self.missing),
        }
        head = f"REGRESSED: {count(regressions, 'regression')} in" if regressions else "NO REGRESSION in"
        tail = "".join(f"; {number:,} {word}" for word, number in others.items() if number)
        line = f"{head} {count(self.compared, 'record')}{tail}"
        return f"FAILED: --strict allows no {' or '.join(self.gaps)}. {line}" if self.gaps else line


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
            changes += _speed_changes(old, new, before, after, speed_tolerance)
            changes += _error_changes(before, after, error_tolerance)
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
    found = {"missing record": absent or dropped, "unfinished run": not (old.finished and new.finished)}
    gaps = tuple(name for name, is_found in found.items() if is_found and strict)
    return Comparison(old, new, speed_tolerance, error_tolerance, compared, changes, added, missing, notices, gaps)


def _status_regressed(old: Run, new: Run, before: Record | None, after: Record) -> bool:
    if after.status in FAILING_STATUSES:
        return True
    if before is None or after.status == "ok":
        return False
    # Another device may well lack the memory, a feature or a peer, but your own kernel must still load there.
    alike = same_gpu(old, new) or old.environment.device == new.environment.device == "cpu"
    return alike or (after.status == "unavailable" and not new.suite.kernel(after.kernel).is_peer)


def _speed_changes(old: Run, new: Run, before: Record, after: Record, tolerance: float) -> Iterator[Change]:
    """No change of the user's can slow a peer, so a peer's times are not judged."""
    if old.environment.device != new.environment.device or mixed_pacings(old.suite, new.suite):
        return
    if new.suite.kernel(after.kernel).is_peer:
        return
    if paired(old, new):
        yield from _paired_change(before, after, tolerance)
        return
    for baseline in dict.fromkeys((after.baseline, before.baseline)):
        was, now = _speedup(old, before, baseline), _speedup(new, after, baseline)
        if was and now:
            if baseline != after.kernel:
                cost = _ratio(was, now, 0 if card_of(old, before) == card_of(new, after) else _BETWEEN_CARDS)
                crosses = crosses_precisions(after, new.record(after.case_id, baseline))
                outcome = _outcome(cost, tolerance)
                yield Change(after, "speedup", outcome, was.value, now.value, cost, f"over {baseline}", crosses)
            break
    else:
        yield Change(after, "speedup", "unsure", note="no baseline ran it in both runs")
    if (
        on_one_card(old, new, before, after)
        and before.timing == after.timing
        and before.samples_us
        and after.samples_us
    ):
        was, now = median(before.samples_us), median(after.samples_us)
        cost = _ratio(now, was)
        yield Change(after, "latency_us", _outcome(cost, tolerance), was.value, now.value, cost)


def _paired_change(before: Record, after: Record, tolerance: float) -> Iterator[Change]:
    if (cost := paired_speedup(after.samples_us, before.samples_us)) is None or not before.latency_us:
        return
    value, low, high = cost
    widened = Estimate(value, *(end and value * (end / value) ** _PAIRED_WIDENING for end in (low, high)))
    outcome = _outcome(widened, max(tolerance, PAIRED_FLOOR_US / before.latency_us))
    note = "" if before.timing == after.timing else f"timing was {before.timing}, now {after.timing}"
    yield Change(after, "latency_us", outcome, before.latency_us, after.latency_us, cost, note)


def _speedup(run: Run, record: Record, baseline: str) -> Estimate | None:
    if baseline == record.baseline:
        return stored_speedup(record)
    other = run.record(record.case_id, baseline)
    return record.speedup_over(other) if other else None


def _ratio(top: Estimate, bottom: Estimate, drift: float = 0) -> Estimate:
    """The runs are independent, so the half-widths of their intervals add in squares, on a log scale."""
    value = top.value / bottom.value
    if not (top.low and top.high and bottom.low and bottom.high):
        return Estimate(value, None, None)
    down = math.hypot(math.log(top.value / top.low), math.log(bottom.high / bottom.value), drift)
    up = math.hypot(math.log(top.high / top.value), math.log(bottom.value / bottom.low), drift)
    return Estimate(value, value * math.exp(-down), value * math.exp(up))


def _outcome(cost: Estimate, tolerance: float) -> Outcome:
    limit = 1 + tolerance
    if math.isnan(cost.value) or (cost.low is not None and cost.low > limit):
        return "regressed"
    if cost.high is not None and cost.high < 1 / limit:
        return "improved"
    return "unsure" if cost.value > limit else "unchanged"


def _error_changes(before: Record, after: Record, tolerance: float) -> Iterator[Change]:
    was, now = before.rel_error, after.rel_error
    if was is None or not math.isfinite(was):
        return
    if now is None or not math.isfinite(now):
        yield Change(after, "rel_error", "regressed", was, note=f"now {'not measured' if now is None else now}")
        return
    # The inputs are seeded, so an error has no interval.
    ratio = max(now, _ERROR_FLOOR) / max(was, _ERROR_FLOOR)
    outcome = _outcome(Estimate(ratio, ratio, ratio), tolerance)
    yield Change(after, "rel_error", outcome, was, now, Estimate(ratio, None, None))
