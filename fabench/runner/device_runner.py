"""One device: long-lived workers measure case after case, and one that is lost is replaced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fabench.errors import FabenchError, MachineError, SuiteError
from fabench.results import Environment, LaunchProfile, Profile, Record
from fabench.results.compatibility import changed_sources
from fabench.results.digests import edited_files
from fabench.revisions.checkout import Revision
from fabench.runner.case_runner import CaseRunner
from fabench.runner.launch_profiling import Effort, LaunchProfiler
from fabench.runner.loaded import edited, is_cached, named_sources
from fabench.runner.precompile import precompile
from fabench.runner.process import Worker, WorkerLost
from fabench.runner.profiling import profile_records
from fabench.runner.progress import SweepProgress, remark
from fabench.runner.protocol import Describe, Explore, Load, LoadMods, Problem, Space
from fabench.runner.sources import code_sources, input_sources
from fabench.runner.sweep import Executor
from fabench.runner.twins import Twins
from fabench.runner.workers import Workers
from fabench.suite import Case, Suite, Workload

# From idle, a GPU runs fast until it reaches its power limit. It is there already unless a worker has just started.
_FIRST_WARM_UP_S = 1.0
_WARM_UP_S = 0.1
_FIRST_DEVICES = {"cuda": "cuda:0", "cpu": "cpu"}


class DeviceRunner(Executor):
    """This machine, checked against what `cases` need. Raises `MachineError` where it falls short.

    `device` is `cpu`, `cuda` or `cuda:N`; None takes a GPU if there is one, and `cpu:N` tells CPU workers apart.
    `revisions` gives, for every kernel, the one that it is taken from. `start` makes a worker, as `Worker` does.
    With `twins`, rounds go on until those can be told apart or not, and nothing but the rounds is measured.
    """

    def __init__(
        self,
        suite: Suite,
        cases: Sequence[Case],
        device: str | None = None,
        revisions: Mapping[str, Revision] | None = None,
        start: Callable[..., Worker] = Worker,
        twins: Twins | None = None,
    ) -> None:
        self._twins = twins
        self._started: list[Worker] = []
        self._suite = suite
        self._device = "cpu" if device and device.startswith("cpu:") else device
        self._new_worker = start
        self._revisions = revisions or {}
        self._uncapturable: dict[str, set[str]] = {workload.name: set() for workload in suite.workloads}
        self._workers = Workers(suite, self._device, self._revisions, self._start)
        self._warmed_at = 0
        self._code: dict[str, str] = {}
        names = {case.workload for case in cases}
        workloads = [workload for workload in suite.workloads if workload.name in names]
        try:
            code = code_sources(suite)
            self._open(workloads)
            self._code = code
            self.name = device if device and device != "cuda" else _FIRST_DEVICES[self.environment.device]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._workers.close()

    @property
    def sources(self) -> dict[str, str]:
        return self._code | input_sources(self._suite)

    @property
    def loaded(self) -> dict[str, str]:
        return named_sources(self._suite, (each for worker in self._started for each in worker.loaded.items()))

    def loaded_by(self, revision: Revision) -> set[Path]:
        """Without what lies in the caches that revisions share."""
        paths = {path for worker in self._started if worker.revision == revision for path in worker.loaded}
        return {path for path in paths if revision.owns(path) or not is_cached(path, revision.repository)}

    def measure_all(self, cases: Sequence[Case], progress: SweepProgress) -> Iterator[list[Record]]:
        for case in cases:
            progress.begin(case)
            yield self.measure(case, progress.running, eager=self._twins is None)

    def profile(self, records: Sequence[Record]) -> Iterator[Profile]:
        self.close()  # Nsight Compute needs the GPU and its memory to itself
        self._refuse_edits()
        return profile_records(self._suite, records, self.environment, self._device)

    def profile_launches(self, records: Sequence[Record], effort: Effort) -> list[LaunchProfile]:
        profiler = LaunchProfiler(self._suite, self.environment, self._device, self._revisions, effort)
        try:
            self._refuse_edits()
            profiler.trace(records, self._workers)
        except FabenchError as error:
            if effort.folder:
                raise
            remark(f"not profiled: {error}")  # nobody asked for it, and the times stand
            return []
        self.close()  # Nsight Compute needs the GPU and its memory to itself
        return profiler.count()

    def compile(self, cases: Sequence[Case], progress: SweepProgress) -> None:
        if self.environment.device == "cuda":
            with progress.stage("compiling"):
                precompile(self._suite, cases, self._device, self._revisions)

    def space(self, case: Case, kernel: str) -> Space | None:
        try:
            return self._workers.of(kernel).ask(Explore(case, kernel))
        except WorkerLost as lost:
            raise MachineError(f"cannot list the settings of {kernel} on {case.case_id}: {lost}") from None

    def measure(
        self, case: Case, running: Callable[[str | None], None] = lambda kernel: None, *, eager: bool = True
    ) -> list[Record]:
        """A record for each kernel."""
        uncapturable = self._uncapturable[case.workload]
        case_runner = CaseRunner(self._suite, case, self._workers, self.environment, uncapturable, running, self._twins)
        place = {"device": self.name, "card": self.environment.card}
        return [record.model_copy(update=place) for record in case_runner.run(self._warm_up_s, eager)]

    def _warm_up_s(self) -> float:
        warm, self._warmed_at = self._warmed_at == self._workers.started, self._workers.started
        return 0.0 if self.environment.device == "cpu" else _WARM_UP_S if warm else _FIRST_WARM_UP_S

    def _start(self, *arguments: Any, **keywords: Any) -> Worker:
        self._refuse_edits()
        self._started.append(self._new_worker(*arguments, **keywords))
        return self._started[-1]

    def _refuse_edits(self) -> None:
        """A new process reads the kernels' files anew."""
        changed = changed_sources(self._code, code_sources(self._suite)) if self._code else []
        if changed := changed or edited_files(self._suite, self.loaded):
            raise edited(changed)

    def _open(self, workloads: Sequence[Workload]) -> None:
        first = workloads[0].kernels if workloads else ()
        self._workers.gather(first if self._revisions else ())
        self.environment = self._describe(self._workers.of(first[-1] if self._revisions and first else None))
        if self.environment.exclusive and self._revisions:
            raise MachineError("two revisions need two processes, and the GPU's compute mode allows only one")
        self._workers.apart = not self.environment.exclusive
        if not self._revisions:  # of which either may lack a kernel
            self._load(workloads)
            self._load_mods(workloads)

    def _load(self, workloads: Sequence[Workload]) -> None:
        """Finds a misspelt function or a missing baseline before anything is measured."""
        problems: dict[str, Problem | None] = {}
        for workload in reversed(workloads):  # which leaves the first one's processes running
            wanted = [name for name in workload.kernels if name == workload.baseline or self._suite.kernel(name).call]
            if new := [name for name in wanted if name not in problems]:
                self._workers.keep_only(workload.kernels)
                self._workers.gather(new)
            for name in new:
                try:
                    problems[name] = self._workers.of(name).ask(Load(name))
                except WorkerLost as lost:
                    problems[name] = Problem(f"While it loaded, {lost}.")
                if (problem := problems[name]) and problem.misnamed:
                    raise SuiteError(f"kernel {name!r}: {problem.message}")
            if problem := problems[workload.baseline]:
                advice = f"{problem.message} --baseline names another"
                raise MachineError(f"the baseline {workload.baseline!r} cannot run. {advice}")

    def _load_mods(self, workloads: Sequence[Workload]) -> None:
        cases = {tuple(case.functions): case for workload in workloads for case in workload.cases if case.functions}
        for functions, case in cases.items():
            try:
                problem = self._workers.of(None).ask(LoadMods(case))
            except WorkerLost as lost:
                problem = Problem(f"While it loaded, {lost}.")
            if problem:
                raise SuiteError(f"{' or '.join(functions)} cannot be used. {problem.message}")

    def _describe(self, worker: Worker) -> Environment:
        try:
            environment: Environment = worker.ask(Describe())
        except WorkerLost as lost:
            raise MachineError(f"the worker did not start: {lost}. Run `fabench doctor`") from None
        requires = self._suite.requires
        has_hopper = (environment.capability or "").startswith("9.")
        if (requires == "sm90" and not has_hopper) or (requires == "cuda" and environment.device != "cuda"):
            needed = "a Hopper GPU (SM90)" if requires == "sm90" else "a CUDA GPU"
            raise MachineError(
                f"suite {self._suite.name!r} needs {needed}, and this sweep would run on {environment.gpu or 'a CPU'}. "
                "`fabench sweep smoke` (suites/smoke.yaml) runs anywhere, and --dry-run lists this suite's cases"
            )
        return environment
