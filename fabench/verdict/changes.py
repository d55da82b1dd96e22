"""How one record moved between two runs. A slowdown counts only when its whole interval lies beyond the tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fabench.results import Estimate, Record, Run, median
from fabench.verdict.differences import card_of, mixed_pacings, on_one_card, paired
from fabench.verdict.gates import stored_speedup
from fabench.verdict.slowdown import Outcome, cannot_tell, must_rule_out, outcome_of, paired_cost, paired_tolerance
from fabench.verdict.wording import crosses_precisions

# An error below float32's rounding is no signal: from 0, any rise would be infinite.
_ERROR_FLOOR = 1e-7
# The same code has speedups this far apart on two cards of one model, which no run's own interval shows.
_BETWEEN_CARDS = 0.04
_VAGUE = 1.5


@dataclass(frozen=True)
class Change:
    """How one figure of one record moved."""

    record: Record  # the new one
    metric: str  # speedup, latency_us, rel_error or status
    outcome: Outcome
    old: float | None = None
    new: float | None = None
    cost: Estimate | None = None  # new over old in time or error, with the interval that was judged: over 1 is worse
    note: str = ""
    crosses_precisions: bool = False
    cannot_tell: bool = False  # the interval is too wide for a pass

    @property
    def is_of_time(self) -> bool:
        return self.metric in ("speedup", "latency_us") and self.cost is not None


def speed_changes(old: Run, new: Run, before: Record, after: Record, tolerance: float) -> list[Change]:
    """No change of the user's can slow a peer, so a peer's times are not judged."""
    device = new.environment.device
    if old.environment.device != device or mixed_pacings(old.suite, new.suite):
        return []
    if new.suite.kernel(after.kernel).is_peer or not (before.samples_us and after.samples_us):
        return []
    if paired(old, new):
        return [_paired_change(before, after, tolerance, device)]
    changes = list(_stored_changes(old, new, before, after, tolerance))
    costs = [change.cost for change in changes if change.cost]

    def is_open(cost: Estimate) -> bool:
        """Unchanged code has such wide intervals between stored runs that more must speak against it than in `ab`."""
        is_vague = device == "cuda" and (cost.high or math.inf) > _VAGUE
        return cannot_tell(cost, tolerance, device) and (is_vague or cost.value > 1 + must_rule_out(device, tolerance))

    # A speedup and a latency are two views of one time, and either can settle it.
    if costs and all(map(is_open, costs)):
        return [replace(change, outcome="unsure", cannot_tell=True) for change in changes]
    return changes


def _paired_change(before: Record, after: Record, tolerance: float, device: str) -> Change:
    cost, was = paired_cost(before.samples_us, after.samples_us), median(before.samples_us).value
    assert cost is not None
    tolerance = paired_tolerance(before.samples_us, tolerance)
    too_wide = cannot_tell(cost, tolerance, device)
    note = "" if before.timing == after.timing else f"timing was {before.timing}, now {after.timing}"
    # The new run's own median may come from rounds in which the machine was slower than in the old one's.
    outcome = "unsure" if too_wide else outcome_of(cost, tolerance)
    return Change(after, "latency_us", outcome, was, was * cost.value, cost, note, cannot_tell=too_wide)


def _stored_changes(old: Run, new: Run, before: Record, after: Record, tolerance: float) -> Iterator[Change]:
    for baseline in dict.fromkeys((after.baseline, before.baseline)):
        was, now = _speedup(old, before, baseline), _speedup(new, after, baseline)
        if was and now:
            if baseline != after.kernel:
                cost = _ratio(was, now, 0 if card_of(old, before) == card_of(new, after) else _BETWEEN_CARDS)
                crosses = crosses_precisions(after, new.record(after.case_id, baseline))
                outcome = outcome_of(cost, tolerance)
                yield Change(after, "speedup", outcome, was.value, now.value, cost, f"over {baseline}", crosses)
            break
    else:
        yield Change(after, "speedup", "unsure", note="no baseline ran it in both runs")
    if on_one_card(old, new, before, after) and before.timing == after.timing:
        was, now = median(before.samples_us), median(after.samples_us)
        cost = _ratio(now, was)
        yield Change(after, "latency_us", outcome_of(cost, tolerance), was.value, now.value, cost)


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


def error_changes(before: Record, after: Record, tolerance: float) -> Iterator[Change]:
    was, now = before.rel_error, after.rel_error
    if was is None or not math.isfinite(was):
        return
    if now is None or not math.isfinite(now):
        yield Change(after, "rel_error", "regressed", was, note=f"now {'not measured' if now is None else now}")
        return
    # The inputs are seeded, so an error has no interval.
    ratio = max(now, _ERROR_FLOOR) / max(was, _ERROR_FLOOR)
    outcome = outcome_of(Estimate(ratio, ratio, ratio), tolerance)
    yield Change(after, "rel_error", outcome, was, now, Estimate(ratio, None, None))
