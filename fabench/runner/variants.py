"""Finds the fastest variant of each kernel that lists several values. Each pass is a sweep of its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fabench.results import FAILING_STATUSES, Record, with_statistics
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.progress import SweepProgress
from fabench.runner.tuner import SCREEN
from fabench.suite import Case, Suite, Workload

_HEAT = 8  # variants that are timed together, each with its outputs in memory
_FINALISTS = 4


@dataclass
class Race:
    """One kernel's variants on one case."""

    case: Case
    kernel: str
    variants: list[str]
    records: dict[str, Record] = field(default_factory=dict)  # the latest of each
    podium: list[Record] = field(default_factory=list)  # those that were right in the final, the fastest first

    @property
    def faults(self) -> list[Record]:
        return [record for record in self.records.values() if record.status in FAILING_STATUSES]

    def finalists(self) -> list[str]:
        if len(self.variants) <= _FINALISTS:
            return self.variants
        return [record.kernel for record in _fastest_first(list(self.records.values()))[:_FINALISTS]]

    def describe(self) -> str:
        others = Counter(record.status for record in self.records.values() if record.status != "ok")
        counts = [f"{n} {status.upper() if status in FAILING_STATUSES else status}" for status, n in others.items()]
        tried = ", ".join([f"{len(self.variants)} variants", *counts])
        return f"{self.case.case_id}  {self.kernel}: {self._outcome()} ({tried})"

    def _outcome(self) -> str:
        if not self.podium:
            return f"none ran right; {next(iter(self.records.values())).reason}"
        best, *others = self.podium
        outcome = f"{best.latency_us:.4g} us with {self._settings(best)}"
        if others and (lead := best.speedup_over(others[0])):
            margin = f"{lead.value:.3f}x over" if (lead.low or 0) > 1 else "level with"
            outcome += f", {margin} {self._settings(others[0])}"
        return outcome

    def _settings(self, record: Record) -> str:
        return record.kernel.removeprefix(f"{self.kernel} ")


def races(suite: Suite, cases: Sequence[Case]) -> list[Race]:
    found = defaultdict(list)
    for case in cases:
        for name in suite.workload(case.workload).kernels:
            if family := suite.kernel(name).variant_of:
                found[case, family].append(name)
    return [Race(*key, variants) for key, variants in found.items()]


def run(suite: Suite, entered: Sequence[Race], device: str | None) -> Iterator[Race]:
    """Heats in short slices, then a final at the suite's pace. Yields each race as it ends."""
    heats = [
        (race, race.variants[start : start + _HEAT])
        for race in entered
        if len(race.variants) > _FINALISTS
        for start in range(0, len(race.variants), _HEAT)
    ]
    list(_measure(suite, heats, device, SCREEN))
    finals = [(race, race.finalists()) for race in entered]
    yield from (race for race, finalists in finals if not finalists)
    for race, records in _measure(suite, [final for final in finals if final[1]], device, {}):
        race.podium = _fastest_first(records)
        yield race


def _measure(
    suite: Suite, plan: Sequence[tuple[Race, list[str]]], device: str | None, pace: dict[str, Any]
) -> Iterator[tuple[Race, list[Record]]]:
    workloads = []
    for number, (race, variants) in enumerate(plan, 1):
        case = race.case.model_copy(update={"workload": f"{race.kernel} {number}"})
        workloads.append(Workload(name=case.workload, baseline=variants[0], kernels=tuple(variants), cases=(case,)))
    if not workloads:
        return
    timed = suite.model_copy(update={"workloads": tuple(workloads), **pace})
    with DeviceRunner(timed, timed.cases, device) as runner, SweepProgress(len(plan)) as progress:
        runner.compile(timed.cases, progress)
        for (race, _), case in zip(plan, timed.cases, strict=True):
            progress.begin(case)
            records = with_statistics(runner.measure(case, progress.running, eager=False))
            race.records |= {record.kernel: record for record in records}
            progress.end(records)
            yield race, records


def _fastest_first(records: Sequence[Record]) -> list[Record]:
    return sorted((record for record in records if record.status == "ok"), key=lambda record: record.latency_us or 0)
