"""Profiles records with Nsight Compute: many cases to one process, with the settings that were timed."""

import dataclasses
import fcntl
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fabench import ncu
from fabench.results import Environment, Profile, Record
from fabench.runner.process import python_command, worker_environment
from fabench.runner.protocol import Open, ProfileJob, failed_mark, finished_mark
from fabench.suite import Suite

_START_S = 120.0


def profile_records(
    suite: Suite, records: Sequence[Record], environment: Environment, device: str | None
) -> Iterator[Profile]:
    """One profile for each record, good or failed."""
    if environment.device != "cuda":
        yield from (_failed(record, "Nsight Compute needs a GPU, and the device is a CPU.") for record in records)
        return
    groups = defaultdict(list)
    for number, record in enumerate(records):
        groups[process_key(suite, record)].append(ProfileJob(f"fabench_{number}", record))
    for _, jobs in sorted(groups.items()):
        while jobs:
            results = run_jobs(Open(suite, device), jobs, capability=environment.capability or "")
            for job, result in zip(jobs, results, strict=False):
                yield _failed(job.record, result) if isinstance(result, str) else _summed(job.record, result)
            jobs = jobs[len(results) :]


def process_key(suite: Suite, record: Record) -> tuple[str, str]:
    """ncu either flushes the caches before every launch or before none; and a user's function shares no process."""
    spec = suite.kernel(record.kernel)
    return record.case.l2, (spec.variant_of or record.kernel) if spec.call else ""


def run_jobs(opening: Open, jobs: Sequence[ProfileJob], **options: Any) -> list[list[ncu.Launch] | str]:
    """Each job's launches, or why it has none, up to and including a job that ended the process.

    `options` are those of `ncu.profile_ranges`.
    """
    options.setdefault("timeout_s", _START_S + opening.suite.timeout_s * len(jobs))
    with tempfile.NamedTemporaryFile(prefix="fabench-jobs-") as plan:
        pickle.dump((opening, jobs), plan)
        plan.flush()
        # The profiled process waits for this lock, and ends if it gets it: the sweep has been killed.
        fcntl.flock(plan, fcntl.LOCK_EX)
        try:
            result = ncu.profile_ranges(
                [*python_command("fabench.runner.worker.profiled"), plan.name],
                [job.name for job in jobs],
                env=worker_environment(opening.revision),
                flush_caches=jobs[0].record.case.l2 == "cold",
                **options,
            )
        except ncu.NcuError as error:
            return [str(error)] * len(jobs)
    results: list[list[ncu.Launch] | str] = []
    for job in jobs:
        if failed_mark(job) in result.output:
            results.append(result.output.partition(failed_mark(job))[2].partition("\n")[0])
        elif finished_mark(job) not in result.output:
            return [*results, result.problem or "The profiled process ended during this call."]
        else:
            results.append(result.launches.get(job.name) or result.problem or "Nsight Compute saw no launch here.")
    return results


def _summed(record: Record, launches: Sequence[ncu.Launch]) -> Profile:
    return Profile(case_id=record.case_id, kernel=record.kernel, **dataclasses.asdict(ncu.summarise(launches)))


def _failed(record: Record, reason: str) -> Profile:
    return Profile(case_id=record.case_id, kernel=record.kernel, status="failed", reason=reason)
