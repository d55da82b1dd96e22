"""Profiles records with Nsight Compute: many cases to one process, with the settings that were timed."""

import dataclasses
import fcntl
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence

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
    # ncu either flushes the caches before every launch or before none; and a user's function shares no process.
    groups = defaultdict(list)
    for number, record in enumerate(records):
        owner = record.kernel if suite.kernel(record.kernel).call else ""
        groups[record.case.l2, owner].append(ProfileJob(f"fabench_{number}", record))
    for (l2, _), jobs in sorted(groups.items()):
        while jobs:
            profiles = _profile(Open(suite, device), jobs, environment.capability or "", flush_caches=l2 == "cold")
            yield from profiles
            jobs = jobs[len(profiles) :]


def _profile(opening: Open, jobs: list[ProfileJob], capability: str, *, flush_caches: bool) -> list[Profile]:
    """The profiles of the leading jobs, up to and including one that ended the process."""
    with tempfile.NamedTemporaryFile(prefix="fabench-jobs-") as plan:
        pickle.dump((opening, jobs), plan)
        plan.flush()
        # The profiled process waits for this lock, and ends if it gets it: the sweep has been killed.
        fcntl.flock(plan, fcntl.LOCK_EX)
        try:
            result = ncu.profile_ranges(
                [*python_command("fabench.runner.worker.profiled"), plan.name],
                [job.name for job in jobs],
                env=worker_environment(),
                timeout_s=_START_S + opening.suite.timeout_s * len(jobs),
                flush_caches=flush_caches,
                capability=capability,
            )
        except ncu.NcuError as error:
            return [_failed(job.record, str(error)) for job in jobs]
    profiles = []
    for job in jobs:
        record = job.record
        if failed_mark(job) in result.output:
            profiles.append(_failed(record, result.output.partition(failed_mark(job))[2].partition("\n")[0]))
        elif finished_mark(job) not in result.output:
            return [*profiles, _failed(record, result.problem or "The profiled process ended during this call.")]
        elif job.name not in result.launches:
            profiles.append(_failed(record, result.problem or "Nsight Compute saw no launch in this call."))
        else:
            counters = dataclasses.asdict(ncu.summarise(result.launches[job.name]))
            profiles.append(Profile(case_id=record.case_id, kernel=record.kernel, **counters))
    return profiles


def _failed(record: Record, reason: str) -> Profile:
    return Profile(case_id=record.case_id, kernel=record.kernel, status="failed", reason=reason)
