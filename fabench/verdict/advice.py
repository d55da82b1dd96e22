"""What the figures suggest doing next, where doing it could help. Each piece gives its number; none fails a run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fabench.catalogue.precisions import PRECISIONS
from fabench.results import Record, Run
from fabench.suite import ERROR_METRICS, SPEEDUP_METRICS
from fabench.verdict.gates import GateResult
from fabench.verdict.limits import BANK_CONFLICT_PCT, at_hbm_peak, at_tensor_peak, is_ahead, waits_for_python
from fabench.verdict.wording import count, is_8_bit

SRAM_LOW_PCT = 75
SRAM_VERY_LOW_PCT = 60
PREFILL_HBM_PCT = 50
GPU_UTIL_PCT = 70
_REREADING = 1.2  # bytes counted over bytes that must move


@dataclass(frozen=True)
class Advice:
    topic: str
    finding: str
    next_step: str


@dataclass(frozen=True)
class _Rule:
    topic: str
    metric: str
    finding: str
    applies: Callable[[Record, float], bool]
    next_step: str
    settings: str = ""  # of our kernels, that take this step
    worst: Callable[..., Record] = min


def _sram_could_help(record: Record) -> bool:
    """A decode streams each key once, so it needs just enough buffers to keep HBM busy."""
    if at_hbm_peak(record) or at_tensor_peak(record):
        return False
    return not (record.case.bound == "memory" and is_ahead(record))


def _rereads(record: Record) -> bool:
    """Otherwise the case is just too short to be bound by compute."""
    counted, needed = record.hbm_gbps, record.effective_gbps
    return record.case.bound == "compute" and not (counted and needed and counted < _REREADING * needed)


def _graph_could_help(record: Record) -> bool:
    return record.timing != "eager" and (record.eager_us is None or waits_for_python(record))


_RULES = (
    _Rule(
        "sram-very-low",
        "sram_pct",
        f"SRAM occupancy is under {SRAM_VERY_LOW_PCT}%",
        lambda record, value: value < SRAM_VERY_LOW_PCT and _sram_could_help(record),
        "Much of the shared memory is idle. Try larger tiles{} as a variant, and keep them if the latency falls.",
        "block_k, then block_q",
    ),
    _Rule(
        "sram-low",
        "sram_pct",
        f"SRAM occupancy is under {SRAM_LOW_PCT}%",
        lambda record, value: SRAM_VERY_LOW_PCT <= value < SRAM_LOW_PCT and _sram_could_help(record),
        "There may be room for another K/V stage{}. Keep it if the latency falls.",
        "prefetch",
    ),
    _Rule(
        "hbm",
        "hbm_pct",
        f"prefill or backward uses over {PREFILL_HBM_PCT}% of the HBM peak",
        lambda record, value: value > PREFILL_HBM_PCT and _rereads(record),
        "K and V are read more than once. Share them between the heads of a group, or between more queries{}.",
        "pack_gqa, block_q",
        max,
    ),
    _Rule(
        "gpu-utilisation",
        "gpu_util_pct",
        f"GPU utilisation from a Python loop is under {GPU_UTIL_PCT}%",
        lambda record, value: value < GPU_UTIL_PCT and _graph_could_help(record),
        "The GPU waits for Python. Capture the call in a CUDA graph, or give it a larger batch.",
    ),
)


def advise(run: Run, gates: Sequence[GateResult]) -> list[Advice]:
    """Advice on failed gates first, then one piece for each rule and kernel, however many cases it concerns."""
    on_gates = (_on_gate(run, result) for result in gates if result.outcome == "failed" and result.estimate)
    return [*filter(None, on_gates), *_on_figures(run), *_on_throttling(run.records)]


def _on_figures(run: Run) -> Iterator[Advice]:
    # The peers' tiles are not the user's to change.
    specs = map(run.suite.kernel, {record.kernel for record in run.records})
    tunable = {spec.name: spec for spec in specs if not spec.is_peer}
    for rule in _RULES:
        by_kernel = defaultdict(list)
        for record in run.records:
            value = getattr(record, rule.metric)
            if record.kernel in tunable and record.status == "ok" and value is not None and rule.applies(record, value):
                by_kernel[record.kernel].append(record)
        for kernel, records in by_kernel.items():
            worst = rule.worst(records, key=lambda record, rule=rule: getattr(record, rule.metric))
            figure = f"{getattr(worst, rule.metric):.1f}% on {worst.case_id}"
            finding = f"{kernel}: {rule.finding} on {count(len(records), 'case')}; {figure}."
            yield Advice(rule.topic, finding, rule.next_step.format(f" ({rule.settings})" * tunable[kernel].is_own))


def _on_throttling(records: Sequence[Record]) -> Iterator[Advice]:
    """Dense work holds any GPU at its power limit, so that alone is nothing to mend."""
    if finding := throttling([record for record in records if set(record.throttle_reasons) - {"power_cap"}], records):
        step = "Check the GPU's cooling, supply and clock settings with `nvidia-smi -q -d PERFORMANCE`, and run again."
        yield Advice("throttling", finding, step)


def throttling(throttled: Sequence[Record], records: Sequence[Record]) -> str:
    """A sentence on the `throttled` among `records`; empty if there are none."""
    if not throttled:
        return ""
    reasons = sorted({reason for record in throttled for reason in record.throttle_reasons})
    finding = f"The GPU was throttled ({', '.join(reasons)}) on {len(throttled):,} of {count(len(records), 'record')}"
    if clocks := [record.sm_clock_mhz for record in throttled if record.sm_clock_mhz]:
        finding += f"; its SM clock fell to {min(clocks):,.0f} MHz"
    return f"{finding}."


def _on_gate(run: Run, result: GateResult) -> Advice | None:
    gate, worst = result.gate, result.worst
    record = run.record(worst.case.case_id, gate.kernel) if worst else None
    if record is None or result.estimate is None or (spec := run.suite.kernel(record.kernel)).is_peer:
        return None
    value = result.estimate.value
    finding = f"{result.name} fails at {result.figure}; the worst case is {record.case_id}."
    if gate.metric in SPEEDUP_METRICS and gate.min is not None and value < gate.min:
        rerun = "The interval holds the threshold, so first run it again on an idle GPU. " if result.close else ""
        return Advice("speedup", finding, rerun + _step_for_speed(record, spec.is_own))
    if gate.metric in ERROR_METRICS and is_8_bit(record) and spec.is_own:
        return Advice("fp8-error", finding, _step_for_error(record))
    return None


def _step_for_speed(record: Record, is_own: bool) -> str:
    if record.timing == "wall":
        return "These are times on a CPU, and no speed result. Run the suite on a GPU."
    if at_hbm_peak(record):
        return (
            f"It moves {record.effective_pct:.0f}% of the HBM peak, so only fewer bytes can help: "
            f"{'fewer bits in the cache' if is_8_bit(record) else 'an 8-bit cache'}, or fewer KV heads."
        )
    if record.case.operation.whole_model:
        return "Sweep its attention alone, at these shapes, to see where the time goes."
    if record.case.bound == "memory":
        share = f"It moves {record.effective_pct:.0f}% of the HBM peak. " if record.effective_pct else ""
        return f"{share}Split the keys otherwise{' (num_splits)' * is_own}, so that every SM has some to read."
    if (record.bank_conflict_pct or 0) >= BANK_CONFLICT_PCT:
        return (
            f"{record.bank_conflict_pct:.0f}% of its shared-memory wavefronts conflict. Swizzle or pad those buffers."
        )
    if record.tensor_pct is None:
        return "Profile that case (`profile: true`) to see whether the tensor pipe or the memory is the limit."
    if at_tensor_peak(record):
        return f"The tensor pipe is {record.tensor_pct:.0f}% busy, so only less work can help: skip masked tiles."
    return f"The tensor pipe is only {record.tensor_pct:.0f}% busy. Try other tiles or a deeper pipeline."


def _step_for_error(record: Record) -> str:
    parts = ""
    if record.quant_error is not None and record.kernel_error is not None:
        parts = f"Quantisation gives {record.quant_error:.3g} and the kernel {record.kernel_error:.3g}. "
        if record.kernel_error > record.quant_error:
            return f"{parts}Finer inputs cannot mend the larger part: use 16 bits for these inputs."
    if record.precision in PRECISIONS and PRECISIONS[record.precision].code_bits:
        return (
            f"{parts}Keep `incoherent` on, and give the cache more bits; "
            "fused_mqa.choose_precision(cache=True) tries each format on your tensors."
        )
    return (
        f"{parts}Keep `incoherent` on, then try `iterations: 2`, then `qk_int8: true`, then `fused-qk8`, "
        "then 16 bits; "
        "fused_mqa.choose_precision tries them on your tensors."
    )
