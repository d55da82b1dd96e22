"""The sweep loop: one long-lived worker measures case after case, and is replaced after a fault."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Self

from fabench.errors import MachineError
from fabench.measure.rounds import TARGET_INTERVAL, Pace
from fabench.results import Environment, Record, RunWriter
from fabench.runner.precompile import precompile
from fabench.runner.process import Worker, WorkerLost
from fabench.runner.profiling import profile_records
from fabench.runner.progress import SweepProgress
from fabench.runner.protocol import Describe, Dropped, Explore, Load, Measure, Notice, Running, Space, Uncapturable
from fabench.suite import Case, Suite


class Bench:
    """This machine, checked against what `cases` need. Raises `MachineError` where it falls short.

    `device` is `cpu`, `cuda` or `cuda:N`; None takes a GPU if there is one.
    """

    def __init__(self, suite: Suite, cases: Sequence[Case], device: str | None = None) -> None:
        self._suite = suite
        self._device = device
        self._uncapturable: dict[str, set[str]] = {workload.name: set() for workload in suite.workloads}
        self._worker = Worker(suite, device)
        try:
            self.environment = self._describe()
            chosen = {case.workload for case in cases}
            for baseline in sorted({workload.baseline for workload in suite.workloads if workload.name in chosen}):
                self._require(baseline)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    @property
    def settings(self) -> dict[str, str | int | float | bool]:
        """How times are taken, for run.json."""
        pace = Pace.on(self.environment.device, self._suite.budget_s, self._suite.slice_s)
        return {**asdict(pace), "target_interval": TARGET_INTERVAL}

    def sweep(self, writer: RunWriter) -> None:
        """Measures and profiles whatever the run still lacks, storing each case as it ends."""
        cases = writer.run().pending_cases()
        with SweepProgress(len(cases)) as progress:
            self.compile(cases, progress)
            for case in cases:
                progress.begin(case)
                progress.end(writer.add_case(self.measure(case, progress.running)))
            self.close()  # Nsight Compute needs the GPU and its memory to itself
            if records := writer.run().pending_profiles():
                with progress.stage(f"profiling {len(records)} calls"):
                    for profile in profile_records(self._suite, records, self.environment, self._device):
                        writer.add_profile(profile)
                        progress.profiled(profile)

    def compile(self, cases: Sequence[Case], progress: SweepProgress) -> None:
        if self.environment.device == "cuda":
            with progress.stage("compiling"):
                precompile(self._suite, cases, self._device)

    def space(self, case: Case, kernel: str) -> Space | None:
        try:
            return self._worker.ask(Explore(case, kernel))
        except WorkerLost as lost:
            raise MachineError(f"cannot list the settings of {kernel} on {case.case_id}: {lost}") from None

    def measure(
        self, case: Case, running: Callable[[str | None], None] = lambda kernel: None, *, eager: bool = True
    ) -> list[Record]:
        """A record for each kernel. After a fault the others start the case again, so their rounds stay paired."""
        workload = self._suite.workload(case.workload)
        uncapturable = self._uncapturable[workload.name]
        records: dict[str, Record] = {}

        def notify(notice: Notice) -> None:
            match notice:
                case Running(kernel):
                    running(kernel)
                case Dropped(record):
                    records[record.kernel] = record
                case Uncapturable(kernel):
                    uncapturable.add(kernel)

        while kernels := tuple(kernel for kernel in workload.kernels if kernel not in records):
            if not self._worker.usable:
                self._worker = Worker(self._suite, self._device)
            try:
                timed = self._worker.ask(Measure(case, kernels, frozenset(uncapturable), eager), notify)
                records |= {record.kernel: record for record in timed or ()}
            except WorkerLost as lost:
                reason = str(lost) if lost.kernel else f"outside any kernel, {lost}"
                for kernel in [lost.kernel] if lost.kernel else kernels:
                    record = Record(case=case, kernel=kernel, baseline=workload.baseline, status=lost.status)
                    records.setdefault(kernel, record.model_copy(update={"reason": reason}))
        return [records[kernel] for kernel in workload.kernels]

    def _describe(self) -> Environment:
        try:
            environment: Environment = self._worker.ask(Describe())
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

    def _require(self, baseline: str) -> None:
        try:
            problem = self._worker.ask(Load(baseline))
        except WorkerLost as lost:
            problem = f"While it loaded, {lost}."
        if problem:
            raise MachineError(f"the baseline {baseline!r} cannot run. {problem} --baseline names another")
