"""What a run has measured, and what it lacks for a pass."""

from collections import Counter, defaultdict

from fabench.results import FAILING_STATUSES, Record, Run
from fabench.suite import PROFILE_METRICS
from fabench.verdict.wording import count, status_of


def is_shard(run: Run) -> bool:
    """Whether it is one job's part of a sweep, which leaves the verdict on the whole to `merge`."""
    selection = run.info.selection
    return selection.shard_count > 1 and len(selection.shards) == 1 and not run.info.merged


def records_by_kernel(run: Run) -> dict[str, list[Record]]:
    """Those of the user's kernels and of ours. The variants of a kernel count as one, since some may not be legal."""
    records = defaultdict(list)
    for record in run.records:
        if not (spec := run.suite.kernel(record.kernel)).is_peer:
            records[spec.variant_of or spec.name].append(record)
    return records


def missing_parts(run: Run) -> list[str]:
    """The shards and cases that the run was to have, each as a phrase."""
    found, selection = [], run.info.selection
    if not is_shard(run) and (lacking := selection.shard_count - len(selection.shards)):
        found.append(f"the merge lacks {lacking:,} of {selection.shard_count:,} shards")
    if pending := len(run.pending_cases()):
        found.append(f"{pending:,} of {count(len(run.cases), 'case')} did not run, which --resume finishes")
    elif pending := len(run.pending_profiles()):
        found.append(f"{count(pending, 'profile')} did not run, which --resume finishes")
    return found


def idle_kernels(run: Run) -> list[str]:
    """A phrase for each kernel that was neither timed nor found at fault on any case. Peers may be idle.

    A mask or score function that no kernel ran with counts as one too.
    """
    # A shard's few cases may be just those that a kernel does not support.
    excused = ("ok", *FAILING_STATUSES, *(("unsupported", "oom") if is_shard(run) else ()))
    kernels = records_by_kernel(run) or {"the suite": list(run.records)}
    for record in run.records:
        for function in record.case.functions:
            kernels.setdefault(function, []).append(record)
    return [
        f"{kernel} ran on no case ({status_of(records[0])})"
        for kernel, records in kernels.items()
        if records and not any(record.status in excused for record in records)
    ]


def unprofiled_gates(run: Run) -> list[str]:
    """A phrase for each gate that no run of this suite can judge."""
    return [
        f"the gate `{gate.describe()}` needs a `profile` of its cases in workload {workload.name}"
        for workload in (run.suite.workloads if run.info.selection.profile else ())
        for gate in workload.gates
        if gate.metric in PROFILE_METRICS
        and not any(workload.profiles(case, gate.kernel) for case in workload.cases_of(gate))
    ]


def not_covered(run: Run) -> list[str]:
    """Such as `2 records unsupported`."""
    statuses = Counter(record.status for record in run.records if record.status not in ("ok", *FAILING_STATUSES))
    return [f"{count(number, 'record')} {status}" for status, number in statuses.items()] + _left_out(run)


def _left_out(run: Run) -> list[str]:
    selection = run.info.selection
    if not (number := len(run.suite.cases) - len(run.cases)):
        return []
    flags = " and ".join(["--only"] * (selection.only is not None) + ["--shard"] * (selection.shard_count > 1))
    return [f"{number:,} of {count(len(run.suite.cases), 'case')} left out by {flags}"]
