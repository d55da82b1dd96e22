"""Two revisions on one device: every kernel gets a twin from each, and the twins are timed in alternation."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from fabench.results import Record
from fabench.revisions import diff
from fabench.runner.building import command_of, kernels_of
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.sides import Side
from fabench.runner.twins import Twins
from fabench.suite import Case, KernelSpec, Suite

SIDES = ("old", "new")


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
