"""`fabench ab`: one sweep in which every kernel has a twin from another revision, stored as two paired runs."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from fabench.errors import FabenchError
from fabench.lifetime import scratch_folder
from fabench.results import Run, RunInfo, RunWriter
from fabench.revisions import diff
from fabench.revisions.checkout import commit_of
from fabench.revisions.git import listed
from fabench.runner.building import kernels_of
from fabench.runner.launch_profiling import Effort
from fabench.runner.pair import SIDES, Pair
from fabench.runner.project import Project
from fabench.runner.sides import Additions
from fabench.suite import Selection


class AbRun:
    """`new` None is the working tree. `suite` has just the kernels whose code the repository holds."""

    def __init__(self, file: str, old: str, new: str | None, added: Sequence[str] = ()) -> None:
        self._project = project = Project(file, added)
        commit_of(project.repository, new or "HEAD")  # first, so that a mistyped name costs no checkout
        with ExitStack() as stack:
            self._scratch = stack.enter_context(scratch_folder("fabench-ab-"))
            self._old, self._new = project.side(old, self._scratch / "old"), project.side(new, self._scratch / "new")
            self._changed = diff.changed_files(self._old.revision, self._new.revision, new is None)
            self.suite, self._outside = project.revised([self._old, self._new])
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def remarks(self) -> list[str]:
        return self._old.remarks + self._new.remarks

    def run(
        self,
        selection: Selection,
        device: str | None,
        tolerance: float | None,
        out: Path | None,
        force: bool,
        profile: bool = True,
    ) -> tuple[Run, Run, float]:
        """The two runs, and the speed tolerance that holds on this device. Nothing is written to `out` before."""
        cases = selection.cases(self.suite)
        kernels = [spec.name for spec in kernels_of(self.suite, cases)]
        self._additions = Additions(self._old, self._new, kernels, cases)
        if not (compared := [name for name in kernels if name not in self._additions.kernels]):
            self._refuse_untracked(kernels[0])
        self._old.build(compared)
        self._new.build(kernels)

        self._pair = pair = Pair(self._old, self._new, self.suite, tolerance)
        with pair.runner(cases, device) as runner:
            environment = runner.environment
            info = RunInfo(environment=environment, settings=runner.settings, selection=selection, suite=pair.suite)
            with RunWriter(self._scratch / "both", info) as writer:
                runner.sweep(writer, pair.profiles if profile else lambda run, elapsed_s: ([], Effort()))
                measured = writer.run()
        shared = {"paired": uuid.uuid4().hex, "problems": tuple(pair.problems(runner, self._changed, compared))[:3]}
        folder = out or self._scratch / "runs"
        old, new = (self._store(measured, side, shared, folder / side, force) for side in SIDES)
        return old, new, pair.twins.tolerance_on(environment.device)

    def _refuse_untracked(self, kernel: str) -> None:
        """Where every kernel is new, and no pull request is adding the suite."""
        spec, path = self.suite.kernel(kernel), self._project.path
        is_tracked = self._new.revision.holds(path) and listed(self._project.repository, "ls-files", str(path))
        if spec.relative_to == "cwd" or not is_tracked:
            raise FabenchError(
                f"{self._old.revision.label} does not have {spec.call}, so there is nothing to compare with. "
                "Commit the suite and the files that it names, and start from that revision"
            )

    def _store(self, measured: Run, side: str, shared: dict[str, Any], folder: Path, force: bool) -> Run:
        own = self._pair.sides[side]
        keys = {
            "environment": measured.environment.model_copy(update={"git_commit": own.revision.commit}),
            "suite": self.suite.model_copy(update={"kernels": own.suite.kernels}),
            "outside": self._outside,
        }
        with RunWriter(folder, measured.info.model_copy(update=keys | shared), force=force) as writer:
            for case in measured.cases:
                names = self._pair.suite.workload(case.workload).kernels
                twins = [record for name in names if (record := measured.record(case.case_id, name))]
                records = [self._pair.record(twins, each, side) for each in self.suite.workload(case.workload).kernels]
                writer.add_case([self._additions.excused(each) for each in records] if side == "old" else records)
            for profile in self._pair.launch_profiles(measured, side):
                writer.add_profile(profile)
            return writer.run()
