"""Where each kernel does worst against its baseline, and what the two profiles suggest as the reason."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fabench.results import Record, Run
from fabench.suite import SPEEDUP_METRICS
from fabench.verdict.diagnosis import diagnose
from fabench.verdict.gates import judge_gate
from fabench.verdict.limits import BANK_CONFLICT_PCT, at_hbm_peak
from fabench.verdict.profiled_call import Call, call_of

_MORE_BYTES = 1.15
_BYTES_MATTER_PCT = 50  # of the HBM peak
_SHORT_CALL_US = 50  # in which one more launch shows
_FEWER_POINTS = 3
_SLOWER_CLOCK = 0.97
_LOSS = 0.97  # a speedup under which a profile can tell why
_MOST_EXPLAINED = 6
_OF_SPEED = (*SPEEDUP_METRICS, "latency_us", "tflops", "effective_gbps", "effective_pct")


class Loss(NamedTuple):
    record: Record
    baseline: Record
    reason: str


def worst_cases(run: Run) -> list[Loss]:
    """One for each kernel and op, the greatest loss first. A kernel that never loses has its least gain."""
    groups = defaultdict(list)
    for record in run.records:
        if record.speedup and record.kernel != record.baseline:
            groups[record.kernel, record.case.op].append(record)
    worst = sorted((min(records, key=_speedup) for records in groups.values()), key=_speedup)
    pairs = ((record, run.record(record.case_id, record.baseline)) for record in worst)
    return [
        Loss(each, baseline, likely_reason(each, baseline, call_of(run, each))) for each, baseline in pairs if baseline
    ]


def losses_to_explain(run: Run) -> list[list[Record]]:
    """The worst case of each failed gate on speed, then the worst losses. Each has the record that it lost to."""
    losses = [[record, baseline] for record, baseline, _ in worst_cases(run) if _is_clear_loss(record)]
    chosen: dict[tuple[str, str], list[Record]] = {}
    for record, *rival in [] if run.suite.deployment else [*_failed_gates(run), *losses]:
        if record.timing in ("graph", "eager") and not run.suite.kernel(record.kernel).is_peer:
            chosen.setdefault((record.case_id, record.kernel), [record, *rival])
    return list(chosen.values())[:_MOST_EXPLAINED]


def _is_clear_loss(record: Record) -> bool:
    return _speedup(record) < _LOSS and (record.speedup_high or 0) < 1


def _failed_gates(run: Run) -> Iterator[list[Record]]:
    for workload in run.suite.workloads:
        for gate in (each for each in workload.gates if each.metric in _OF_SPEED):
            result = judge_gate(run, workload, gate)
            if result.outcome == "failed" and result.estimate and (worst := result.worst):
                names = dict.fromkeys([gate.kernel, worst.best or gate.vs or workload.baseline])
                records = (run.record(worst.case.case_id, name) for name in names)
                yield [record for record in records if record and record.status == "ok"]


def likely_reason(record: Record, baseline: Record, call: Call | None = None) -> str:
    """Each figure stands before the baseline's. Nothing is said of a CPU's times, or a whole model's."""
    if record.timing == "wall":
        return ""
    if _speedup(record) >= 1:
        return "; ".join(["No loss", *_limits(record, baseline)]) + "."
    if call and (diagnosis := diagnose(call)).cause:
        return f"{diagnosis.finding.partition(': ')[0].removesuffix('.')}."
    causes = list(_causes(record, baseline))[:2] or list(_limits(record, baseline))
    if call:
        causes.append("no fault shows in its " + ("counters" if call.main.counters else "timeline"))
    elif absent := [each.kernel for each in (record, baseline) if each.profile_status != "ok"]:
        remark = "neither was profiled here" if absent[1:] else f"{absent[0]} was not profiled here"
        causes.append(remark if causes else f"unknown: {remark}")
    text = "; ".join(causes) or "nothing stands out in the two profiles"
    return f"{text[0].upper()}{text[1:]}."


def _speedup(record: Record) -> float:
    return record.speedup or 0.0


def _causes(own: Record, base: Record) -> Iterator[str]:
    """The more specific first."""
    if own.timing == "eager" and base.timing == "graph":
        yield "it cannot be captured in a graph, so its time holds the host's delays"
    bytes_matter = own.case.bound == "memory" or (own.hbm_pct or 0) >= _BYTES_MATTER_PCT
    if bytes_matter and own.dram_bytes and base.dram_bytes and own.dram_bytes > _MORE_BYTES * base.dram_bytes:
        yield f"more HBM traffic, {own.dram_bytes / 1e6:,.1f} MB against {base.dram_bytes / 1e6:,.1f}"
    conflicts, theirs = own.bank_conflict_pct or 0, base.bank_conflict_pct
    if theirs is not None and conflicts >= max(BANK_CONFLICT_PCT, 2 * theirs):
        yield f"bank conflicts on {conflicts:.0f}% of wavefronts against {theirs:.0f}%"
    if own.launches and base.launches and own.launches > base.launches and (own.latency_us or 0) < _SHORT_CALL_US:
        yield f"{own.launches} launches against {base.launches} in a short call"
    if own.preparation == "included" and base.preparation != "included":
        yield "its time includes preparing the inputs"
    if own.case.bound == "memory":
        if own.effective_pct and base.effective_pct and own.effective_pct <= base.effective_pct - _FEWER_POINTS:
            yield f"it streams {own.effective_pct:.0f}% of the HBM peak against {base.effective_pct:.0f}%"
        return
    if own.tensor_pct and base.tensor_pct and own.precision == base.precision:
        busy = f"{own.tensor_pct:.0f}% busy against {base.tensor_pct:.0f}%"
        if own.tensor_pct <= base.tensor_pct - _FEWER_POINTS:
            yield f"the tensor pipe waits, {busy}"
        elif own.tensor_pct >= base.tensor_pct + _FEWER_POINTS and not _clocks_lower(own, base):
            yield f"it does more tensor work, such as masked tiles, {busy}"
    if _clocks_lower(own, base):
        yield f"a lower SM clock, {own.sm_clock_mhz:,.0f} MHz against {base.sm_clock_mhz:,.0f}"


def _clocks_lower(own: Record, base: Record) -> bool:
    """By enough to explain half of the loss."""
    if not (own.sm_clock_mhz and base.sm_clock_mhz):
        return False
    return own.sm_clock_mhz / base.sm_clock_mhz < min(_SLOWER_CLOCK, _speedup(own) ** 0.5)


def _limits(own: Record, base: Record) -> Iterator[str]:
    if at_hbm_peak(own) and at_hbm_peak(base):
        yield f"both are bound by HBM, at {own.effective_pct:.0f}% and {base.effective_pct:.0f}% of its peak"
    elif own.case.bound == "compute" and own.tensor_pct and base.tensor_pct:
        yield f"the tensor pipe is {own.tensor_pct:.0f}% busy against {base.tensor_pct:.0f}%"
