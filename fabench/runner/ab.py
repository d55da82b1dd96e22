"""`fabench ab`: one sweep in which every kernel has a twin from another revision, stored as two paired runs."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from fabench.errors import FabenchError
from fabench.lifetime import scratch_folder
from fabench.results import Record, Run, RunInfo, RunWriter
from fabench.revisions import diff
from fabench.revisions.checkout import commit_of, repository_of
from fabench.revisions.git import GitError, listed
from fabench.revisions.imports import is_installed
from fabench.runner.bench import Bench
from fabench.runner.building import command_of, kernels_of
from fabench.runner.sides import Side
from fabench.runner.twins import Twins
from fabench.suite import Case, KernelSpec, Selection, Suite, Workload, load_suite
from fabench.suite.loader import find_suite

SIDES = ("old", "new")


class AbRun:
    """`new` None is the working tree. `suite` has just the kernels whose code the repository holds."""

    def __init__(self, file: str, old: str, new: str | None, added: Sequence[str] = ()) -> None:
        whole = load_suite(file, kernels=added)
        self._path = find_suite(file).resolve()
        self._repository = _repository(whole, None if self._path != Path(file).resolve() else self._path.parent)
        commit_of(self._repository, new or "HEAD")  # first, so that a mistyped name costs no checkout
        with ExitStack() as stack:
            self._scratch = stack.enter_context(scratch_folder("fabench-ab-"))
            self._sides = {
                side: Side(self._repository, name, self._scratch / side, whole, self._path)
                for side, name in zip(SIDES, (old, new), strict=True)
            }
            self._old, self._new = self._sides.values()
            self._changed = diff.changed_files(self._old.revision, self._new.revision, new is None)
            self.suite, self._outside = self._revised_only(whole)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def remarks(self) -> list[str]:
        return self._old.remarks + self._new.remarks

    def run(
        self, selection: Selection, device: str | None, tolerance: float | None, out: Path | None, force: bool
    ) -> tuple[Run, Run, float]:
        """The two runs, and the speed tolerance that holds on this device. Nothing is written to `out` before."""
        cases = selection.cases(self.suite)
        kernels = [spec.name for spec in kernels_of(self.suite, cases)]
        self._find_new(kernels, cases)
        self._old.build([name for name in kernels if name not in self._new_kernels])
        self._new.build(kernels)

        both = self._both()
        revisions = {_twin(name, side): each.revision for side, each in self._sides.items() for name in kernels}
        twins = Twins(tuple((_twin(name, "old"), _twin(name, "new")) for name in kernels), tolerance)
        with Bench(both, cases, device, revisions, twins=twins) as bench:
            info = RunInfo(environment=bench.environment, settings=bench.settings, selection=selection, suite=both)
            with RunWriter(self._scratch / "both", info) as writer:
                bench.sweep(writer)
                measured = writer.run()
        loads = {each.revision: bench.loaded_by(each.revision) for each in self._sides.values()}
        shared = {"paired": uuid.uuid4().hex, "problems": tuple(self._problems(kernels, loads))[:3]}
        folder = out or self._scratch / "runs"
        old, new = (self._store(measured, side, shared, folder / side, force) for side in SIDES)
        return old, new, twins.tolerance_on(bench.environment.device)

    def _revised_only(self, suite: Suite) -> tuple[Suite, tuple[str, ...]]:
        """And the user's kernels that it leaves out."""
        specs = kernels_of(suite)
        revised = {spec.name for spec in specs if self._old.holds(spec.name) or self._new.holds(spec.name)}
        outside = [spec for spec in specs if spec.call and spec.name not in revised]
        for spec in outside:
            if spec.relative_to == "cwd":
                raise FabenchError(f"--kernel {spec.name}: {self._repository} does not hold the code of {spec.call}")
        if not revised:
            raise FabenchError(
                f"{self._repository} holds the code of none of this suite's kernels, so both revisions would run the "
                "same. Name yours with --kernel NAME=file.py:function, or with `call:` in a suite beside it"
            )
        workloads = [
            Workload(name=workload.name, baseline=kernels[0], kernels=kernels, cases=workload.cases)
            for workload in suite.workloads
            if (kernels := tuple(kernel for kernel in workload.kernels if kernel in revised))
        ]
        suite = suite.model_copy(update={"workloads": tuple(workloads), "pacing": "alternating"})
        return suite, tuple(dict.fromkeys(spec.variant_of or spec.name for spec in outside))

    def _find_new(self, kernels: Sequence[str], cases: Sequence[Case]) -> None:
        """The kernels, masks and scores that the new revision brings. The old one cannot be asked to run those."""
        self._new_kernels = {name for name in kernels if self._old.predates(name, self._new)}
        targets = {target for case in cases for target in case.functions}
        self._new_functions = {each for each in targets if self._old.lacks(each, self.suite.resolve("."), self._new)}
        if self._new_kernels == set(kernels):
            first = self.suite.kernel(kernels[0])
            is_tracked = self._new.revision.holds(self._path) and listed(self._repository, "ls-files", str(self._path))
            if first.relative_to == "cwd" or not is_tracked:  # so no pull request is adding it
                raise FabenchError(
                    f"{self._old.revision.label} does not have {first.call}, so there is nothing to compare with. "
                    "Commit the suite and the files that it names, and start from that revision"
                )

    def _both(self) -> Suite:
        kernels: dict[str, KernelSpec] = {}
        workloads = []
        for workload in self.suite.workloads:
            twins = {
                _twin(kernel, side): each.suite.kernel(kernel)
                for kernel in workload.kernels
                for side, each in self._sides.items()
            }
            kernels |= {name: self._from_root(spec).model_copy(update={"name": name}) for name, spec in twins.items()}
            workloads.append(workload.model_copy(update={"kernels": tuple(twins), "baseline": next(iter(twins))}))
        return self.suite.model_copy(update={"kernels": kernels, "workloads": tuple(workloads)})

    def _from_root(self, spec: KernelSpec) -> KernelSpec:
        """Started outside the repository, workers run in its root, where a typed path would lead elsewhere."""
        if spec.relative_to == "suite" or Path.cwd().resolve().is_relative_to(self._repository):
            return spec
        return spec.model_copy(update={key: _absolute(getattr(spec, key)) for key in ("call", "plan", "prepare")})

    def _problems(self, kernels: Sequence[str], loads: diff.Loads) -> Iterator[str]:
        """Signs that the two revisions ran the same code where their sources differ."""
        yield from diff.shared_code(self._changed, loads)
        specs = [self._new.suite.kernel(name) for name in kernels if name not in self._new_kernels]
        if any(map(command_of, specs)):
            yield from diff.unused_builds(self._changed, loads)
        elif silent := next((spec for spec in specs if spec.call and spec.build is None), None):
            yield from diff.unbuilt_sources(self._changed, loads, silent.variant_of or silent.name)

    def _store(self, measured: Run, side: str, shared: dict[str, Any], folder: Path, force: bool) -> Run:
        own = self._sides[side]
        keys = {
            "environment": measured.environment.model_copy(update={"git_commit": own.revision.commit}),
            "suite": self.suite.model_copy(update={"kernels": own.suite.kernels}),
            "outside": self._outside,
        }
        with RunWriter(folder, measured.info.model_copy(update=keys | shared), force=force) as writer:
            for case in measured.cases:
                kernels = self.suite.workload(case.workload).kernels
                writer.add_case([self._record(measured, case, kernel, side) for kernel in kernels])
            return writer.run()

    def _record(self, measured: Run, case: Case, kernel: str, side: str) -> Record:
        record = measured.record(case.case_id, _twin(kernel, side))
        assert record is not None
        record = record.model_copy(update={"kernel": kernel, "baseline": self.suite.workload(case.workload).baseline})
        # A new kernel may also be an old function with `args` that it did not take.
        is_new = kernel in self._new_kernels or (record.status == "crashed" and self._old.omits(kernel))
        new = [kernel] if is_new else sorted(self._new_functions.intersection(case.functions))
        if side == "old" and new and record.status != "ok":
            return record.failed("unsupported", f"{self._old.revision.label} does not have {new[0]} yet")
        return record


def _twin(kernel: str, side: str) -> str:
    return f"{kernel} ({side})"


def _repository(suite: Suite, folder: Path | None) -> Path:
    """The suite's, given its `folder`. A bundled suite, or one elsewhere than `--kernel`'s file, takes the user's."""
    typed = [spec.call.rpartition(":")[0] for spec in suite.kernels.values() if spec.call and spec.relative_to == "cwd"]
    if folder is None or is_installed(folder):
        return repository_of(Path.cwd())
    if not typed:
        return repository_of(folder)
    with suppress(GitError):
        own = repository_of(folder)
        places = [Path(os.path.expanduser(place)) if place.endswith(".py") else Path.cwd() for place in typed]
        if all(place.resolve().is_relative_to(own) for place in places):
            return own
    return repository_of(Path.cwd())


def _absolute(target: str | None) -> str | None:
    place, _, function = (target or "").rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{function}" if place.endswith(".py") else target
