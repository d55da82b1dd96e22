"""`fabench history`: makes the measurements that the search wants, each as `ab` would, and stores them as they end."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from fabench.errors import FabenchError, MachineError
from fabench.lifetime import scratch_folder
from fabench.results import Environment, with_statistics
from fabench.results.digests import digest
from fabench.results.history import Attempt, History, HistoryFolder, Measurement, Series
from fabench.revisions import diff
from fabench.revisions.commits import commits_between, existing, split_range
from fabench.revisions.git import GitError
from fabench.revisions.imports import file_of
from fabench.runner.building import command_of, kernels_of
from fabench.runner.checkouts import Checkout, Checkouts, definitions_of, digest_of, rounded
from fabench.runner.pair import SIDES, Pair
from fabench.runner.process import Worker, WorkerLost
from fabench.runner.progress import SweepProgress, remark
from fabench.runner.project import Project, with_kernels
from fabench.runner.protocol import Describe
from fabench.runner.sources import code_files, input_sources
from fabench.suite import Case
from fabench.verdict.history.survey import Digests, Job, Question, Survey
from fabench.verdict.slowdown import paired_cost
from fabench.verdict.wording import count


class HistoryRun:
    """`suite` has just the kernels whose code the repository holds, and `outside` names the user's others."""

    def __init__(self, file: str, commits: str, added: Sequence[str] = ()) -> None:
        self.first, self.last = split_range(commits)
        self.project = Project(file, added)
        self.commits = commits_between(self.project.repository, self.first, self.last)
        with ExitStack() as stack:
            self._scratch = stack.enter_context(scratch_folder("fabench-history-"))
            self._end = self.project.side(self.commits[-1].short, self._scratch / "end")
            self.suite, self.outside = self.project.revised([self._end])
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def refuse_uncommitted(self, cases: Sequence[Case]) -> None:
        """A kernel's file that only the working tree has would fail at every commit."""
        for spec in kernels_of(self._end.suite, cases):
            files = (each for each in spec.functions if each.rpartition(":")[0].endswith(".py"))
            for target in () if command_of(spec) else files:
                if not file_of(self._end.revision, target, self.suite.home_of(spec)):
                    raise FabenchError(f"{self.last} does not have {target}. Only commits are measured: commit it")

    def run(
        self,
        folder: HistoryFolder,
        cases: Sequence[Case],
        device: str | None,
        samples: int,
        tolerance: float | None,
        retry: bool,
    ) -> Iterator[Survey]:
        """What is known before each measurement, and at last when the search wants no more."""
        self._folder, self._device, self._tolerance = folder, device, tolerance
        if device and (stored := folder.history.machines) and not device.startswith(stored[0].device):
            raise _other_model(stored[0], device)
        self._cases = {case.case_id: case for case in cases}
        self._checkouts = Checkouts(self.project, self._scratch, self._end, self.suite, cases)
        self._known = {commit.id: commit for commit in self.commits}
        fixed = {each.attempts[0].commit for each in folder.history.measurements if each.cost}
        others = {each.id: each for each in existing(self.project.repository, fixed - self._known.keys())}
        self._known |= others
        self._question = Question(self.commits, self._digests(cases), samples, tolerance, others)
        folder.store(Survey(self._question, folder.history).without_doubts(retry))
        while True:
            yield (survey := Survey(self._question, folder.history))
            if not (job := survey.next_job()):
                return
            self._measure(job)

    def _digests(self, cases: Sequence[Case]) -> dict[Series, Digests]:
        inputs = input_sources(self.suite)
        shared = sorted(digest([path]) for path in code_files(self.suite) if not self._end.revision.holds(path))
        return {
            Series(case.case_id, kernel): Digests(
                digest_of([*shared, *filter(None, [inputs.get(case.input_file or "")])]),
                definitions_of(self.suite.kernel(kernel)),
            )
            for case in cases
            for kernel in self.suite.workload(case.workload).kernels
        }

    def _measure(self, job: Job) -> None:
        first, second = self._known[job.old], self._known[job.new]
        remark(f"{second.short} against {first.short}, on {count(len({each.case_id for each in job.series}), 'case')}")
        checkouts = []
        for commit in (first, second):
            try:
                checkouts.append(self._checkouts.of(commit))
            except GitError as error:  # as when Git LFS has lost one of its files
                attempt = Attempt(commit=commit.id, status="unbuilt", reason=str(error))
                self._store([self._measurement(series, attempt) for series in job.series])
                return
        old, new = checkouts
        changed = diff.changed_files(old.side.revision, new.side.revision, False)
        failures = {
            each: failure for each in job.series if (failure := old.build(each.kernel) or new.build(each.kernel))
        }
        self._store([self._measurement(series, failure) for series, failure in failures.items()])
        if not (wanted := [series for series in job.series if series not in failures]):
            return
        pair = Pair(old.side, new.side, with_kernels(self.suite, {each.kernel for each in wanted}), self._tolerance)
        try:
            self._time(pair, checkouts, wanted, changed)
        except (MachineError, RuntimeError):
            if not (broken := self._unstartable(checkouts)):
                raise
            attempts = ((each, at.attempt(each.kernel, "unavailable", why)) for at, why in broken for each in wanted)
            self._store([self._measurement(series, attempt) for series, attempt in attempts])

    def _time(self, pair: Pair, checkouts: Sequence[Checkout], wanted: Sequence[Series], changed: list[Path]) -> None:
        """A case is stored once each commit is seen to run its own code, which may take until a later case."""
        cases = [self._cases[case_id] for case_id in dict.fromkeys(series.case_id for series in wanted)]
        held: list[Measurement] = []
        problem = None
        with pair.runner(cases, self._device) as runner, SweepProgress(len(cases)) as progress:
            history, machine = self._folder.history.on(_machine(runner.environment, self._folder.history))
            self._folder.store(history)
            runner.compile(cases, progress)
            for records in runner.measure_all(cases, progress):
                progress.end(with_statistics(records))
                for series in (each for each in wanted if each.case_id == records[0].case_id):
                    twins = [pair.record(records, series.kernel, side) for side in SIDES]
                    attempts = [checkout.outcome(record) for checkout, record in zip(checkouts, twins, strict=True)]
                    cost = paired_cost(twins[0].samples_us, twins[1].samples_us)
                    timed = {"machine": machine, "cost": cost and tuple(rounded(end or 0) for end in cost)}
                    held.append(self._measurement(series, *attempts, **timed))
                kernels = {each.kernel for each in held if each.cost}
                if not (problem := next(pair.problems(runner, changed, kernels), None) if kernels else None):
                    self._store(held)
                    held = []
        if problem:
            raise FabenchError(problem)

    def _unstartable(self, checkouts: Sequence[Checkout]) -> list[tuple[Checkout, str]]:
        """Those in which no worker starts, as when `fused_mqa` does not import. None if it is the machine's fault."""

        def problem(checkout: Checkout | None) -> str | None:
            with Worker(self.suite, self._device, checkout.side.revision if checkout else None) as worker:
                try:
                    worker.ask(Describe())
                except (MachineError, RuntimeError, WorkerLost) as error:
                    return str(error)
            return None

        broken = [(checkout, reason) for checkout in checkouts if (reason := problem(checkout))]
        return [] if len(broken) == len(checkouts) and problem(None) else broken

    def _measurement(self, series: Series, *attempts: Attempt, **timed: object) -> Measurement:
        inputs = self._question.series[series].inputs
        return Measurement.model_validate({**series._asdict(), "inputs": inputs, "attempts": attempts, **timed})

    def _store(self, measurements: Sequence[Measurement]) -> None:
        if measurements:
            history, trees = self._folder.history, {commit.id: commit.tree for commit in self._known.values()}
            self._folder.store(history.holding([*history.measurements, *measurements], trees))


def _machine(environment: Environment, history: History) -> Environment:
    """A CPU has no id, so its host's name stands for one."""
    for stored in history.machines:
        if (stored.gpu, stored.sm_count) != (environment.gpu, environment.sm_count):
            raise _other_model(stored, environment.gpu or "a CPU")
    return environment.model_copy(update={"git_commit": None, "card": environment.card or digest_of(platform.node())})


def _other_model(stored: Environment, now: str) -> MachineError:
    return MachineError(
        f"this history was measured on {stored.gpu or 'a CPU'}, and would go on with {now}. A change on one model of "
        "GPU says nothing about another: choose another --out, or start again with --force"
    )
