"""Two revisions on one device: every kernel gets a twin from each, and the twins are timed in alternation."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from pathlib import Path

from fabench.results import LaunchProfile, Record, Run
from fabench.revisions import diff
from fabench.runner.building import command_of, kernels_of
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.launch_profiling import Effort
from fabench.runner.sides import Side
from fabench.runner.twins import Twins
from fabench.suite import Case, KernelSpec, Suite
from fabench.verdict.slowdown import outcome_of, paired_cost, paired_tolerance

SIDES = ("old", "new")
_MOST_TRACED, _MOST_COUNTED = 8, 2  # pairs of twins
_PROFILING_S = 40.0  # enough to start Nsight Compute once for each side


class Pair:
    """`suite` names the kernels to time, and each side defines them. `self.suite` has their twins."""

    def __init__(self, old: Side, new: Side, suite: Suite, tolerance: float | None) -> None:
        self.sides = dict(zip(SIDES, (old, new), strict=True))
        self._kernels = [spec.name for spec in kernels_of(suite)]
        self._baselines = {workload.name: workload.baseline for workload in suite.workloads}
        self.suite = self._twinned(suite)
        self.twins = Twins(tuple((_twin(name, "old"), _twin(name, "new")) for name in self._kernels), tolerance)

    def runner(self, cases: Sequence[Case], device: str | None) -> DeviceRunner:
        """Both sides must be built by now."""
        revisions = {_twin(name, side): each.revision for side, each in self.sides.items() for name in self._kernels}
        return DeviceRunner(self.suite, cases, device, revisions, twins=self.twins)

    def record(self, records: Sequence[Record], kernel: str, side: str) -> Record:
        """Out of those of one case, and under the kernel's own name."""
        record = next(each for each in records if each.kernel == _twin(kernel, side))
        return record.model_copy(update={"kernel": kernel, "baseline": self._baselines[record.case.workload]})

    def profiles(self, run: Run, elapsed_s: float) -> tuple[list[Record], Effort]:
        """Timelines of the twins whose times differ most, and for the worst regressions counters too."""
        tolerance = self.twins.tolerance_on(run.environment.device)
        twins = []
        for case, names in product(run.cases, self.twins.pairs):
            old, new = (run.record(case.case_id, name) for name in names)
            if old and new and (cost := paired_cost(old.samples_us, new.samples_us)):
                has_regressed = outcome_of(cost, paired_tolerance(old.samples_us, tolerance)) == "regressed"
                twins.append((has_regressed, max(cost.value, 1 / cost.value), (new, old)))
        twins = sorted(twins, key=lambda each: each[:2], reverse=True)[:_MOST_TRACED]
        counted = min(_MOST_COUNTED, sum(has_regressed for has_regressed, *_ in twins))
        records = [record for *_, both in twins for record in both]
        return records, Effort(seconds=max(_PROFILING_S, elapsed_s / 4), counted=2 * counted)

    def launch_profiles(self, run: Run, side: str) -> Iterator[LaunchProfile]:
        """Those of one side, under the kernels' own names."""
        names = {_twin(kernel, side): kernel for kernel in self._kernels}
        for profile in run.launch_profiles.values():
            if profile.kernel in names:
                yield profile.model_copy(update={"kernel": names[profile.kernel]})

    def problems(self, runner: DeviceRunner, changed: Collection[Path], kernels: Collection[str]) -> Iterator[str]:
        """Signs that the two revisions have run the same code so far, where their sources differ."""
        loads = {each.revision: runner.loaded_by(each.revision) for each in self.sides.values()}
        yield from diff.shared_code(changed, loads)
        specs = [self.sides["new"].suite.kernel(name) for name in kernels]
        if any(map(command_of, specs)):
            yield from diff.unused_builds(changed, loads)
        elif silent := next((spec for spec in specs if spec.call and spec.build is None), None):
            yield from diff.unbuilt_sources(changed, loads, silent.variant_of or silent.name)

    def _twinned(self, suite: Suite) -> Suite:
        kernels: dict[str, KernelSpec] = {}
        workloads = []
        for workload in suite.workloads:
            twins = {
                _twin(kernel, side): each.suite.kernel(kernel)
                for kernel in workload.kernels
                for side, each in self.sides.items()
            }
            kernels |= {name: self._from_root(spec).model_copy(update={"name": name}) for name, spec in twins.items()}
            workloads.append(workload.model_copy(update={"kernels": tuple(twins), "baseline": next(iter(twins))}))
        return suite.model_copy(update={"kernels": kernels, "workloads": tuple(workloads)})

    def _from_root(self, spec: KernelSpec) -> KernelSpec:
        """Started outside the repository, workers run in its root, where a typed path would lead elsewhere."""
        if spec.relative_to == "suite" or Path.cwd().resolve().is_relative_to(self.sides["new"].revision.repository):
            return spec
        return spec.model_copy(update={key: _absolute(getattr(spec, key)) for key in ("call", "plan", "prepare")})


def _twin(kernel: str, side: str) -> str:
    return f"{kernel} ({side})"


def _absolute(target: str | None) -> str | None:
    place, _, function = (target or "").rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{function}" if place.endswith(".py") else target
