"""The verdict on a whole run."""

from collections import Counter
from dataclasses import dataclass

from fabench.errors import Exit
from fabench.results import FAILING_STATUSES, Record, Run
from fabench.verdict.advice import Advice, advise
from fabench.verdict.gates import GateResult, judge_gate
from fabench.verdict.wording import count


@dataclass(frozen=True)
class Verdict:
    gates: list[GateResult]
    faults: list[Record]  # wrong, crashed or timeout: these fail the run
    absent: list[Record]  # unsupported, unavailable or oom: these fail only a gate that needs them
    advice: list[Advice]
    notices: list[str]  # what a reader must know before trusting the figures
    gaps: tuple[str, ...] = ()  # under --strict: what was skipped or not measured, which then fails the run

    @property
    def passed(self) -> bool:
        return not (self.faults or self.gaps) and all(result.outcome != "failed" for result in self.gates)

    @property
    def exit_code(self) -> Exit:
        return Exit.OK if self.passed else Exit.FAILED

    @property
    def headline(self) -> str:
        """Such as `FAILED: 5 gates passed, 1 failed (1 close); 2 records wrong`."""
        outcomes = [result.outcome for result in self.gates]
        gates = [f"{count(outcomes.count('passed'), 'gate')} passed" if outcomes else "no gates"]
        gates += [f"{outcomes.count(outcome)} {outcome}" for outcome in ("failed", "skipped") if outcome in outcomes]
        close = sum(result.close for result in self.gates)
        statuses = [record.status for record in self.faults + self.absent]
        records = [f"{count(statuses.count(status), 'record')} {status}" for status in dict.fromkeys(statuses)]
        parts = [", ".join(gates) + (f" ({close} close)" if close else ""), *records]
        parts += [f"--strict allows no {' or '.join(self.gaps)}"] if self.gaps else []
        return f"{'PASSED' if self.passed else 'FAILED'}: {'; '.join(parts)}"


def judge(run: Run, strict: bool = False) -> Verdict:
    gates = [judge_gate(run, workload, gate) for workload in run.suite.workloads for gate in workload.gates]
    absent = [record for record in run.records if record.status not in ("ok", *FAILING_STATUSES)]
    gaps = {
        "skipped gate": any(result.outcome == "skipped" for result in gates),
        "missing record": bool(absent),
        "unfinished run": not run.finished,
    }
    return Verdict(
        gates=gates,
        faults=[record for record in run.records if record.status in FAILING_STATUSES],
        absent=absent,
        advice=advise(run, gates),
        notices=_notices(run),
        gaps=tuple(name for name, found in gaps.items() if found and strict),
    )


def _notices(run: Run) -> list[str]:
    notices = []
    if run.environment.device == "cpu":
        notices.append("No speed result: these are wall times on a CPU, where Triton's kernels run in its interpreter.")
    if pending := len(run.pending_cases()):
        notices.append(f"Unfinished: {pending:,} of {count(len(run.cases), 'case')} to go. Run it with --resume.")
    if len(run.cases) < (total := len(run.suite.cases)):
        notices.append(f"Partial: --only or --shard chose {len(run.cases):,} of the suite's {count(total, 'case')}.")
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
