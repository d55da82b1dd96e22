"""Whether a gate's threshold lies inside the interval measured so far, so that more rounds could decide it."""

from collections.abc import Mapping

from fabench.inputs.work import Work
from fabench.measure.rounds import Samples
from fabench.results import Estimate, median, paired_speedup
from fabench.suite import SPEEDUP_METRICS, Case, Gate, Workload


def gate_is_close(workload: Workload, case: Case, work: Mapping[str, Work], samples: Samples) -> bool:
    """Gates on a mean over cases are left out: one case's rounds cannot tell how close those are."""
    for gate in workload.gates:
        if gate.over == "each" and case.matches(gate.where):
            estimate = _estimate(gate, workload.baseline, work, samples)
            if estimate and any(bound is not None and estimate.holds(bound) for bound in (gate.min, gate.max)):
                return True
    return False


def _estimate(gate: Gate, baseline: str, work: Mapping[str, Work], samples: Samples) -> Estimate | None:
    def figures(kernel: str) -> list[float]:
        """The gate's figure in each round."""
        times = samples.get(kernel, [])
        if gate.metric == "tflops":
            return [work[kernel].flops / us / 1e6 for us in times]
        if gate.metric == "effective_gbps":
            return [work[kernel].moved_bytes / us / 1e3 for us in times]
        return times if gate.metric in ("latency_us", *SPEEDUP_METRICS) else []

    own = figures(gate.kernel)
    best = min(
        (peer for peer in gate.peers if samples.get(peer)), key=lambda peer: median(samples[peer]).value, default=None
    )
    other = best or gate.vs or (baseline if gate.metric in SPEEDUP_METRICS else None)
    if other is None:
        return median(own) if own else None
    if gate.metric in ("tflops", "effective_gbps"):
        return paired_speedup(own, figures(other))
    return paired_speedup(figures(other), own)
