"""Whether a gate holds. A figure that the user left out skips it; one missing for any other reason fails it."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fabench.results import Estimate, Record, Run, average
from fabench.results.stats import paired_speedup
from fabench.suite import METRICS, PROFILE_METRICS, SPEEDUP_METRICS, Case, Gate, Workload
from fabench.verdict.totals import time_weighted
from fabench.verdict.wording import CROSSES_MARK, count, crosses_precisions, four_digits, status_of

Outcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Reading:
    """A gate's figure on one case, or the reason why there is none."""

    case: Case
    outcome: Outcome
    estimate: Estimate | None = None
    reason: str | None = None
    crosses_precisions: bool = False
    latency_us: float | None = None  # of the gate's kernel
    best: str | None = None  # the peer that `vs: best` stood for


@dataclass(frozen=True)
class GateResult:
    workload: str
    gate: Gate
    outcome: Outcome
    estimate: Estimate | None  # the average, or the case that is nearest to failing or furthest beyond
    close: bool  # an interval holds the threshold, so another run might judge otherwise
    detail: str
    readings: tuple[Reading, ...]

    @property
    def name(self) -> str:
        return f"{self.workload}: {self.gate.describe()}"

    @property
    def crosses_precisions(self) -> bool:
        return any(reading.crosses_precisions for reading in self.readings)

    @property
    def figure(self) -> str:
        mark = CROSSES_MARK if self.crosses_precisions else ""
        return four_digits(self.estimate.value) + mark if self.estimate else ""

    @property
    def worst(self) -> Reading | None:
        return _worst(self.gate, self.readings)


def judge_gate(run: Run, workload: Workload, gate: Gate) -> GateResult:
    readings = tuple(_read(run, gate, case) for case in workload.cases_of(gate))
    estimates = [reading.estimate for reading in readings if reading.estimate]
    missing = [reading for reading in readings if reading.outcome == "failed" and not reading.estimate]
    skipped = [reading for reading in readings if reading.outcome == "skipped"]

    def result(outcome: Outcome, detail: str, estimate: Estimate | None = None, close: bool = False) -> GateResult:
        return GateResult(workload.name, gate, outcome, estimate, close, detail, readings)

    if missing:
        first = missing[0]
        return result("failed", f"no figure on {_share(missing, readings)}; {first.case.case_id}: {first.reason}")
    if skipped and (gate.over != "each" or not estimates):
        return result("skipped", f"{_share(skipped, readings)} {skipped[0].reason}")
    if gate.over != "each":
        if gate.over == "time":
            mean = time_weighted(
                [(each.case, each.latency_us or 0, each.estimate) for each in readings if each.estimate]
            )
        else:
            mean = average(estimates, geometric=gate.over == "geomean")
        detail = f"{'total time' if gate.over == 'time' else gate.over} of {count(len(readings), 'case')}"
        if bests := Counter(reading.best for reading in readings if reading.best):
            detail += "; best: " + ", ".join(f"{peer} on {cases}" for peer, cases in bests.most_common())
        return result(_outcome(gate, mean), detail, mean, _is_close(gate, mean))

    worst = _worst(gate, readings)
    assert worst is not None
    failed = [reading for reading in readings if reading.outcome == "failed"]
    detail = f"fails on {_share(failed, readings)}; worst" if failed else f"worst of {count(len(estimates), 'case')}"
    detail += f": {worst.case.case_id}" + (f"; best: {worst.best}" if worst.best else "")
    detail += f"; {len(skipped)} skipped" if skipped else ""
    # A failure is close only if every failing case is: one clear miss settles it.
    deciding = [_is_close(gate, reading.estimate) for reading in failed or readings if reading.estimate]
    return result(worst.outcome, detail, worst.estimate, all(deciding) if failed else any(deciding))


def _read(run: Run, gate: Gate, case: Case) -> Reading:
    if run.left_out(case):
        return Reading(case, "skipped", reason="left out by --only or --shard")
    best = _best_peer(run, gate, case) if gate.peers else None
    names = (gate.kernel, best or gate.vs) if gate.vs else (gate.kernel,)
    records = [record for name in names if (record := run.record(case.case_id, name))]
    if gate.metric in PROFILE_METRICS and any(record.profile_status == "skipped" for record in records):
        return Reading(case, "skipped", reason="left out of profiling")
    if gate.metric in SPEEDUP_METRICS and not gate.vs and records:
        names = (gate.kernel, records[0].baseline)
    records = []
    for name in names:
        record = run.record(case.case_id, name)
        if flaw := _flaw(record, gate.metric):
            return Reading(case, "failed", reason=f"{name} {flaw}")
        assert record is not None
        records.append(record)

    estimate = _estimate(gate, *records)
    if estimate is None or math.isnan(estimate.value):
        return Reading(case, "failed", reason=f"{gate.kernel} has no {gate.metric}")
    crosses = crosses_precisions(records[0], records[-1])
    return Reading(case, _outcome(gate, estimate), estimate, None, crosses, records[0].latency_us, best)


def _best_peer(run: Run, gate: Gate, case: Case) -> str:
    """The fastest. One that is missing or failed might have been faster, so it comes first, and fails the gate."""

    def rank(peer: str) -> float:
        if (record := run.record(case.case_id, peer)) is None:
            return 0
        return math.inf if record.status == "unsupported" else record.latency_us or 0

    return min(gate.peers, key=rank)


def _flaw(record: Record | None, metric: str) -> str | None:
    if record is None:
        return "was not measured"
    if record.status != "ok":
        return f"has status {status_of(record)}"
    if metric in SPEEDUP_METRICS:
        return None
    value = getattr(record, metric)
    if value is None:
        reason = record.profile_reason if metric in PROFILE_METRICS else None
        return f"has no {metric}" + (f": {reason}" if reason else "")
    return None if math.isfinite(value) else f"has {metric} {value}"


def _estimate(gate: Gate, record: Record, other: Record | None = None) -> Estimate | None:
    if gate.metric in SPEEDUP_METRICS:
        assert other is not None
        speedup = record.speedup_over(other) if gate.vs else stored_speedup(record)
        if speedup is None or gate.metric == "speedup":
            return speedup
        end = speedup.low if gate.metric == "speedup_low" else speedup.high
        return None if end is None else Estimate(end, None, None)
    if other is None:
        return record.estimate(gate.metric)
    if paired := paired_speedup(other.samples_of(gate.metric), record.samples_of(gate.metric)):
        return paired
    value, theirs = getattr(record, gate.metric), getattr(other, gate.metric)
    top, bottom = (theirs, value) if METRICS[gate.metric] == "lower" else (value, theirs)
    return Estimate(1.0 if top == bottom else top / bottom if bottom else math.inf, None, None)


def stored_speedup(record: Record) -> Estimate | None:
    """The record's speedup over its own baseline."""
    return None if record.speedup is None else Estimate(record.speedup, record.speedup_low, record.speedup_high)


def geomean(values: Sequence[float]) -> float:
    return statistics.geometric_mean(values) if min(values) > 0 else 0.0


def _margin(gate: Gate, value: float) -> float:
    """How far inside its bounds a value lies; negative outside."""
    above = math.inf if gate.min is None else value - gate.min
    return min(above, math.inf if gate.max is None else gate.max - value)


def _outcome(gate: Gate, estimate: Estimate) -> Outcome:
    # An average of figures that all equal the bound may differ from it in the last bit.
    on_bound = any(math.isclose(estimate.value, bound, rel_tol=1e-12) for bound in _bounds(gate))
    return "passed" if on_bound or _margin(gate, estimate.value) > 0 else "failed"


def _is_close(gate: Gate, estimate: Estimate) -> bool:
    return any(estimate.holds(bound) for bound in _bounds(gate))


def _bounds(gate: Gate) -> list[float]:
    return [bound for bound in (gate.min, gate.max) if bound is not None]


def _worst(gate: Gate, readings: Sequence[Reading]) -> Reading | None:
    margins = [(_margin(gate, reading.estimate.value), n) for n, reading in enumerate(readings) if reading.estimate]
    return readings[min(margins)[1]] if margins else None


def _share(some: Sequence[Reading], readings: Sequence[Reading]) -> str:
    return f"{len(some):,} of {count(len(readings), 'case')}"
