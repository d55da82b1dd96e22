"""Profiles calls launch by launch: a timeline from the workers that timed them, then counters from Nsight Compute."""

import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fabench import ncu
from fabench.errors import FabenchError
from fabench.lifetime import scratch_folder
from fabench.measure.launches import read_launches, within
from fabench.ncu.launch_counters import collection_flags, with_counters
from fabench.ncu.source_lines import hottest_lines
from fabench.results import Environment, KernelLaunch, LaunchProfile, Record, write_file, writing
from fabench.results.launches import MOST_LAUNCHES
from fabench.results.ownership import PROFILES_FOLDER, free_path
from fabench.revisions.checkout import Revision
from fabench.revisions.imports import site_of
from fabench.runner.process import WorkerLost
from fabench.runner.profiling import process_key, run_jobs
from fabench.runner.protocol import Open, Problem, ProfileJob, Timeline, Trace
from fabench.runner.workers import Workers
from fabench.suite import Suite

NO_TIME = "There was no time left for counters; `fabench profile` takes them."
_LEAST_TRACE_S = 1.0
# What Nsight Compute takes, as seen on an H100.
_NCU_START_S = 9.0  # to import torch under it, and make the inputs
_LAUNCH_S = 0.8  # for all passes over a launch of no length
_READING_S = 2.5  # kept back to read ncu's report
_REPLAYS = 100  # times the launch's own length, since the passes that count each instruction are slow
_LINES_FROM_PCT = 10  # of a call's time; a shorter launch gets no source lines


@dataclass(frozen=True)
class Effort:
    seconds: float = math.inf
    counted: int | None = None  # how many of the leading records get counters; None is all
    folder: Path | None = None  # a run's, which then keeps the timelines and ncu's reports


class LaunchProfiler:
    """Call `trace`, end the workers, and call `count`. What is under way when the time is up is ended."""

    def __init__(
        self,
        suite: Suite,
        environment: Environment,
        device: str | None,
        revisions: Mapping[str, Revision],
        effort: Effort,
    ) -> None:
        self._suite = suite
        self._capability = environment.capability or ""
        self._device = device
        self._revisions = revisions
        self._effort = effort
        self._deadline = time.monotonic() + effort.seconds
        self._profiles: dict[str, LaunchProfile] = {}  # by the name of the job
        self._jobs: list[ProfileJob] = []

    def trace(self, records: Sequence[Record], workers: Workers) -> None:
        for number, record in enumerate(records):
            if self._left_s() < _LEAST_TRACE_S:
                break
            workers.keep_only(self._suite.workload(record.case.workload).kernels)
            job = ProfileJob(f"{_call_name(record).replace('-', '_')}_{number}", record)
            profile = self._traced(record, self._timeline(record, workers))
            if profile.launches and (self._effort.counted is None or number < self._effort.counted):
                self._jobs.append(job)
                profile = profile.model_copy(update={"reason": NO_TIME})  # until it is counted
            self._profiles[job.name] = profile

    def count(self) -> list[LaunchProfile]:
        """Peers come last, in a process of their own, so that a lack of time costs their counters first."""
        groups = defaultdict(list)
        for job in sorted(self._jobs, key=self._is_peer):
            # A limit on launches holds for a whole process of ncu, so a call that needs one has its own.
            apart = job.name if self._profiles[job.name].count > MOST_LAUNCHES else ""
            process = self._is_peer(job), process_key(self._suite, job.record)
            groups[self._revisions.get(job.record.kernel), process, apart].append(job)
        for (revision, _, apart), jobs in groups.items():
            while jobs := self._fitting(jobs):
                jobs = jobs[self._count(Open(self._suite, self._device, revision), jobs, once_each=bool(apart)) :]
        return list(self._profiles.values())

    def _is_peer(self, job: ProfileJob) -> bool:
        return self._suite.kernel(job.record.kernel).is_peer

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _fitting(self, jobs: Sequence[ProfileJob]) -> list[ProfileJob]:
        """Those that one process of ncu is likely to finish in time."""
        left_s, fitting = self._left_s() - _NCU_START_S - _READING_S, []
        for job in jobs:
            profile = self._profiles[job.name]
            if (cost_s := _LAUNCH_S * len(profile.launches) + _REPLAYS * profile.span_us / 1e6) < left_s:
                left_s -= cost_s
                fitting.append(job)
        return fitting

    def _timeline(self, record: Record, workers: Workers) -> Timeline | Problem:
        worker = workers.of(record.kernel)
        timer = threading.Timer(min(self._left_s(), threading.TIMEOUT_MAX), worker.kill)
        timer.daemon = True
        timer.start()
        try:
            return worker.ask(Trace(record))
        except (WorkerLost, FabenchError) as error:
            return Problem(str(error) if self._left_s() > 0 else "there was no time left.")
        finally:
            timer.cancel()

    def _traced(self, record: Record, result: Timeline | Problem) -> LaunchProfile:
        def failed(reason: str) -> LaunchProfile:
            return LaunchProfile(
                case_id=record.case_id, kernel=record.kernel, status="failed", reason=f"No timeline: {reason}"
            )

        if isinstance(result, Problem):
            return failed(result.message)
        try:
            launches = read_launches(result.trace, result.calls, result.local_bytes)
        except (ValueError, KeyError) as error:
            return failed(f"the trace of PyTorch's profiler cannot be read ({type(error).__name__}: {error}).")
        if not launches:
            return failed("PyTorch's profiler saw no launch on the GPU.")
        launches = within(launches, record.latency_us or 0) if record.timing == "eager" else launches
        timeline = self._keep(f"{_call_name(record)}.json", result.trace)
        return LaunchProfile(case_id=record.case_id, kernel=record.kernel, launches=launches, timeline=timeline)

    def _count(self, opening: Open, jobs: Sequence[ProfileJob], once_each: bool) -> int:
        """Runs one process of ncu, and says how many of the jobs that has settled."""
        flags = collection_flags(self._capability, once_each)
        limits = {"timeout_s": self._left_s() - _READING_S, "import_s": _READING_S} if self._left_s() < math.inf else {}
        with scratch_folder("fabench-profile-") as scratch:
            report = scratch / "profile.ncu-rep"
            results = run_jobs(opening, jobs, collect=flags, report=report, **limits)
            owners = (self._suite.kernel(job.record.kernel).variant_of or job.record.kernel for job in jobs)
            name = _call_name(jobs[0].record) if once_each else _file_name(" ".join(dict.fromkeys(owners)))
            kept = self._keep(f"{name}.ncu-rep", report.read_bytes()) if report.exists() else None
            with ThreadPoolExecutor(4) as threads:
                finished = threads.map(lambda job, result: self._counted(job, result, report, kept), jobs, results)
                self._profiles |= dict(zip((job.name for job in jobs), finished, strict=False))
        return len(results)

    def _counted(
        self, job: ProfileJob, result: list[ncu.Launch] | str, report: Path, kept: str | None
    ) -> LaunchProfile:
        profile = self._profiles[job.name]
        if isinstance(result, str):
            return profile.model_copy(update={"reason": result}) if self._left_s() > _READING_S else profile
        # Reading the source page of a kernel as large as FA3's takes many seconds, and only its authors have the files.
        is_reference = self._is_peer(job) and job.record.kernel == job.record.baseline
        least_pct = math.inf if is_reference or self._revisions else _LINES_FROM_PCT
        launches = tuple(
            self._with_lines(launch, report) if profile.share_pct(launch) >= least_pct else launch
            for launch in with_counters(profile.launches, result)
        )
        reason = (
            None if any(each.counters for each in launches) else "Nsight Compute saw other launches than the timeline."
        )
        return profile.model_copy(update={"launches": launches, "reason": reason, "report": kept})

    def _with_lines(self, launch: KernelLaunch, report: Path) -> KernelLaunch:
        if launch.counters and (left_s := self._left_s()) > 0:
            with suppress(ncu.NcuError):
                lines = hottest_lines(ncu.source_page(report, launch.counters.report_id, min(left_s, 600)))
                lines = tuple(each.model_copy(update={"file": _shown(Path(each.file))}) for each in lines)
                return launch.model_copy(update={"counters": launch.counters.model_copy(update={"lines": lines})})
        return launch

    def _keep(self, name: str, content: bytes) -> str | None:
        if (folder := self._effort.folder) is None:
            return None
        with writing(folder):
            path = free_path(folder / PROFILES_FOLDER / name)
        write_file(path, content)
        return str(path.relative_to(folder))


def _shown(file: Path) -> str:
    """From the working folder, and for an installed file from its package."""
    root = site_of(file) or Path.cwd()
    return str(file.relative_to(root) if file.is_relative_to(root) else file)


def _call_name(record: Record) -> str:
    return _file_name(f"{record.case.workload[:30]} {record.case.kv_len} {record.kernel}")


def _file_name(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9]+", text[:90])) or "kernel"
