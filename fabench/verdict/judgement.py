"""The verdict on a whole run."""

from collections import Counter
from dataclasses import dataclass

from fabench.errors import Exit
from fabench.results import FAILING_STATUSES, Record, Run
from fabench.verdict import evidence
from fabench.verdict.advice import Advice, advise
from fabench.verdict.gates import GateResult, judge_gate
from fabench.verdict.wording import count


@dataclass(frozen=True)
class Verdict:
    gates: list[GateResult]
    faults: list[Record]  # wrong, crashed or timeout: these fail the run
    absent: list[Record]  # unsupported, unavailable or oom: these count as not covered
    advice: list[Advice]
    notices: list[str]  # what a reader must know before trusting the figures
    gaps: tuple[str, ...] = ()  # under --strict: what was skipped or not measured, which then fails the run
    obstacles: tuple[str, ...] = ()  # what the run lacks for any pass: a kernel that never ran, a shard, its end
    timed: int = 0  # records
    not_covered: tuple[str, ...] = ()
    shard: str | None = None  # such as `2/4`, where the verdict is on that part alone

    @property
    def passed(self) -> bool:
        return self.exit_code == Exit.OK

    @property
    def exit_code(self) -> Exit:
        failed = [result for result in self.gates if result.outcome == "failed"]
        # A gate that fails for want of a figure says no more than the obstacle does.
        if self.obstacles and not (self.faults or any(result.estimate for result in failed)):
            return Exit.COULD_NOT_RUN
        return Exit.FAILED if self.faults or self.gaps or failed else Exit.OK

    @property
    def headline(self) -> str:
        """Such as `FAILED: 5 gates passed, 1 failed; 9 records timed and checked; not covered: 2 records oom`."""
        outcomes = [result.outcome for result in self.gates]
        gates = [f"{count(outcomes.count('passed'), 'gate')} passed" if outcomes else "no gates"]
        gates += [f"{outcomes.count(outcome)} {outcome}" for outcome in ("failed", "skipped") if outcome in outcomes]
        close = sum(result.close for result in self.gates)
        faults = Counter(record.status for record in self.faults)
        parts = [*self.obstacles, ", ".join(gates) + (f" ({close} close)" if close else "")]
        parts += [f"{count(number, 'record')} {status}" for status, number in faults.items()]
        parts += [f"{count(self.timed, 'record')} timed and checked"]
        parts += [f"not covered: {', '.join(self.not_covered)}"] if self.not_covered else []
        parts += [f"--strict allows no {' or '.join(self.gaps)}"] if self.gaps else []
        parts += [f"this is shard {self.shard}, and `fabench merge` judges the whole"] if self.shard else []
        word = {Exit.OK: "PASSED", Exit.FAILED: "FAILED", Exit.COULD_NOT_RUN: "INCOMPLETE"}[self.exit_code]
        return f"{word}: {'; '.join(parts)}"


def judge(run: Run, strict: bool = False) -> Verdict:
    gates = [judge_gate(run, workload, gate) for workload in run.suite.workloads for gate in workload.gates]
    absent = [record for record in run.records if record.status not in ("ok", *FAILING_STATUSES)]
    gaps = {"skipped gate": any(result.outcome == "skipped" for result in gates), "missing record": bool(absent)}
    selection = run.info.selection
    return Verdict(
        gates=gates,
        faults=[record for record in run.records if record.status in FAILING_STATUSES],
        absent=absent,
        advice=advise(run, gates),
        notices=_notices(run),
        gaps=tuple(name for name, found in gaps.items() if found and strict),
        obstacles=(*evidence.missing_parts(run), *evidence.idle_kernels(run), *evidence.unprofiled_gates(run)),
        timed=sum(record.status == "ok" for record in run.records),
        not_covered=tuple(evidence.not_covered(run)),
        shard=f"{selection.shards[0]}/{selection.shard_count}" if evidence.is_shard(run) else None,
    )


def _notices(run: Run) -> list[str]:
    notices = []
    if run.environment.device == "cpu":
        notices.append("No speed result: these are wall times on a CPU, where Triton's kernels run in its interpreter.")
    if run.environment.exclusive and any(spec.call for spec in run.suite.kernels.values()):
        notices.append("The GPU's compute mode allows one process, so your kernels shared it with the others.")
    caveats = Counter((each.kernel, each.reason) for each in run.records if each.status == "ok" and each.reason)
    notices += [f"{kernel}, on {count(cases, 'case')}: {reason}." for (kernel, reason), cases in caveats.items()]
    metered = {workload.name for workload in run.suite.workloads if run.suite.wants_energy(workload)}
    wanting = [each for each in run.records if each.status == "ok" and each.case.workload in metered]
    if unmetered := sum(each.energy_mj is None for each in wanting):
        notices.append(f"No energy for {count(unmetered, 'record')}: it takes a GPU whose energy counter NVML reads.")
    failed = [record for record in run.records if record.status == "ok" and record.profile_status == "failed"]
    if failed:
        notices.append(
            f"No HBM, SRAM or tensor-pipe figures for {count(len(failed), 'record')}: {failed[0].profile_reason}"
        )
    return notices
