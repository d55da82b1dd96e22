"""Searches our kernels' legal settings. Each pass is a sweep of its own, so it is checked, isolated and paired."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from fabench.catalogue.kernels import TILE_KEYS
from fabench.results import FAILING_STATUSES, Environment, Record, spell, with_statistics
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.progress import SweepProgress
from fabench.runner.protocol import Config, Space
from fabench.suite import Case, KernelSpec, Suite, Workload

_PASSES = 3
SCREEN = {"budget_s": 1.25, "slice_s": 0.04, "rounds": 2}
_WORTH_FOLLOWING = 1.02  # short slices scatter by about this much
_WORTH_A_FINAL = 1.005
_FINALISTS = 2


@dataclass
class Search:
    """One kernel on one case."""

    case: Case
    spec: KernelSpec
    space: Space
    speedups: dict[str, float] = field(default_factory=dict)  # over the default, as screened; 0 for a failure
    faults: list[Record] = field(default_factory=list)
    best: Config | None = None  # None where the default stands
    gain: float | None = None  # of the fastest other setting, won or not: from the final, if it got there

    def describe(self) -> str:
        changes = {name: value for name, value in (self.best or {}).items() if value != self.space.default[name]}
        fastest = f"; the fastest other is {self.gain:.3f}x" if self.gain else ""
        outcome = f"{self.gain:.3f}x with {spell(changes)}" if self.gain and changes else f"the default{fastest}"
        failed = f", {len(self.faults)} FAILED" if self.faults else ""
        tried = f"{len(self.speedups)} of {len(self.space.legal)} settings tried{failed}"
        return f"{self.case.case_id}  {self.spec.name}: {outcome} ({tried})"

    def ranked(self, least: float) -> list[Config]:
        """The settings that screened at this speedup or better, the fastest first."""
        tried = [config for config in self.space.legal if self.speedups.get(spell(config), 0) >= least]
        return sorted(tried, key=lambda each: (-self.speedups[spell(each)], _distance(each, self.space.default)))

    def untried(self) -> list[Config]:
        """For each value of each field, the legal setting that has it and is otherwise nearest to the best so far."""
        promising = self.ranked(_WORTH_FOLLOWING)
        centre = promising[0] if promising else self.space.default
        by_distance = sorted(self.space.legal, key=lambda config: _distance(config, centre))
        nearest = {item: config for config in reversed(by_distance) for item in config.items()}
        fresh = {spell(config): config for config in nearest.values() if config != self.space.default}
        return [config for name, config in sorted(fresh.items()) if name not in self.speedups]


def _distance(config: Config, centre: Config) -> tuple[int, int]:
    gaps = [abs(value - centre[name]) for name, value in config.items()]
    return sum(map(bool, gaps)), sum(gaps)


def tunable(suite: Suite, cases: Sequence[Case]) -> list[tuple[Case, KernelSpec]]:
    """A table is only consulted for calls that set no tiles, and not by the backward pass."""
    pairs = [(case, suite.kernel(name)) for case in cases for name in suite.workload(case.workload).kernels]
    return [
        (case, spec)
        for case, spec in pairs
        if spec.is_own
        and not spec.variant_of
        and case.operation.tunable
        and not spec.options.keys() & set(TILE_KEYS) - {"path"}
    ]


def start(suite: Suite, cases: Sequence[Case], device: str | None) -> tuple[Environment, list[Search]]:
    """A search for each key of the table, on the first case that has it."""
    searches: dict[str, Search] = {}
    with DeviceRunner(suite, (), device) as runner:
        for case, spec in tunable(suite, cases):
            if space := runner.space(case, spec.name):
                searches.setdefault(space.key, Search(case, spec, space))
        return runner.environment, list(searches.values())


def run(suite: Suite, searches: Sequence[Search], device: str | None) -> Iterator[Search]:
    """Climbs from the default in short slices, then times the best at the suite's pace. Yields each as it ends."""
    for _ in range(_PASSES):
        for search, timed in _measure(suite, [(each, each.untried()) for each in searches], device, SCREEN):
            search.speedups |= {spell(config): record.speedup or 0.0 for config, record in timed}
            search.gain = max(search.speedups.values())
    finals = [(search, search.ranked(_WORTH_A_FINAL)[:_FINALISTS]) for search in searches]
    with closing(_measure(suite, finals, device, {})) as results:
        for search, finalists in finals:
            if finalists:
                config, record = max(next(results)[1], key=lambda pair: pair[1].speedup or 0.0)
                search.gain = record.speedup
                search.best = config if (record.speedup_low or 0) > 1 else None
            yield search


def _measure(
    suite: Suite, plan: Sequence[tuple[Search, list[Config]]], device: str | None, pace: dict[str, Any]
) -> Generator[tuple[Search, list[tuple[Config, Record]]], None, None]:
    plan = [(search, configs) for search, configs in plan if configs]
    kernels, workloads = dict(suite.kernels), []
    for number, (search, configs) in enumerate(plan):
        spec, name = search.spec, f"{search.spec.name} {number + 1}"
        variants = {f"{spec.name} {spell(config)}": spec.options | config for config in configs}
        kernels |= {key: spec.model_copy(update={"name": key, "options": each}) for key, each in variants.items()}
        case = search.case.model_copy(update={"workload": name})
        workloads.append(Workload(name=name, baseline=spec.name, kernels=(spec.name, *variants), cases=(case,)))
    if not workloads:
        return
    timed = suite.model_copy(update={"kernels": kernels, "workloads": tuple(workloads), **pace})
    with DeviceRunner(timed, timed.cases, device) as runner, SweepProgress(len(plan)) as progress:
        runner.compile(timed.cases, progress)
        for (search, configs), case in zip(plan, timed.cases, strict=True):
            progress.begin(case)
            records = with_statistics(runner.measure(case, progress.running, eager=False))
            faults = [record for record in records if record.status in FAILING_STATUSES]
            search.faults += faults
            progress.end([records[0], *faults])
            yield search, list(zip(configs, records[1:], strict=True))
