"""A call that was profiled launch by launch, with its record and its baseline."""

from collections.abc import Callable
from dataclasses import dataclass

from fabench.results import Environment, KernelLaunch, LaunchCounters, LaunchProfile, Record, Run
from fabench.results.launches import function_name

MUCH_PCT = 30  # of a call's time: worth mending even where the baseline is no faster
LITTLE_PCT = 3  # of a call's time: not worth mending even where it is the whole loss


@dataclass(frozen=True)
class Call:
    record: Record
    profile: LaunchProfile
    environment: Environment
    baseline: "Call | None" = None

    @property
    def sm_count(self) -> int:
        return self.environment.sm_count or 1

    @property
    def main(self) -> KernelLaunch:
        return self.profile.main

    @property
    def counters(self) -> LaunchCounters:
        return self.main.counters or LaunchCounters()

    @property
    def name(self) -> str:
        return function_name(self.main.name)

    @property
    def needed_bytes(self) -> float:
        """The inputs and the output, once each."""
        return (self.record.effective_gbps or 0) * (self.record.latency_us or 0) * 1e3

    @property
    def loss_pct(self) -> float:
        """The share of its time by which it trails the baseline."""
        return 100 * max(0, 1 - (self.record.speedup or 1))

    def busy_pct(self, unit: str) -> float:
        return self.counters.units_pct.get(unit, 0)

    def costs_time(self, share_pct: Callable[["Call"], float]) -> bool:
        """Whether a share of its time is large, or else exceeds the baseline's by half of the loss."""
        if share_pct(self) >= MUCH_PCT:
            return True
        if self.baseline is None or self.loss_pct < LITTLE_PCT:
            return False
        theirs = share_pct(self.baseline) * (self.record.speedup or 1)
        return share_pct(self) - theirs >= max(LITTLE_PCT, self.loss_pct / 2)


def call_of(run: Run, record: Record) -> Call | None:
    """None unless the record has a timeline."""
    if (profile := run.launches(record)) is None:
        return None
    other = run.record(record.case_id, record.baseline) if record.kernel != record.baseline else None
    return Call(record, profile, run.environment, call_of(run, other) if other else None)


def calls_of(run: Run) -> list[Call]:
    return [call for record in run.records if (call := call_of(run, record))]


def untraced_kernels(run: Run) -> list[str]:
    """Those that were timed, and have a timeline on no case."""
    traced = {record.kernel for record in run.records if run.launches(record)}
    return list(dict.fromkeys(each.kernel for each in run.records if each.status == "ok" and each.kernel not in traced))
