import pytest

from fabench.verdict.losses import worst_cases
from tests.verdict.runs import make_run, timed

PROFILE = {"profile_status": "ok", "tensor_pct": 75, "bank_conflict_pct": 1, "dram_bytes": 5e7, "launches": 1}
BASE = {**PROFILE, "timing": "graph", "sm_clock_mhz": 1700, "effective_gbps": 2700}


def test_each_kernel_has_its_worst_case_of_each_op_and_the_greatest_loss_leads():
    cases = [{"op": op, "kv_len": length} for op in ("prefill", "decode") for length in (1024, 2048)]
    kernels = {
        "fused": lambda case: timed({"prefill": 40, "decode": 60}[case.op] * case.kv_len / 1024),
        "cudnn": lambda case: timed(150) if case.kv_len == 1024 and case.op == "decode" else {"status": "wrong"},
    }
    found = [
        (each.kernel, each.case.op, each.case.kv_len) for each, _, _ in worst_cases(make_run(kernels, cases=cases))
    ]
    assert found == [("cudnn", "decode", 1024), ("fused", "decode", 2048), ("fused", "prefill", 2048)]


@pytest.mark.parametrize(
    ("op", "latency_us", "fields", "reason"),
    [
        ("prefill", 125, {"tensor_pct": 60}, "The tensor pipe waits, 60% busy against 75%."),
        ("prefill", 125, {"tensor_pct": 90}, "It does more tensor work, such as masked tiles, 90% busy against 75%."),
        ("prefill", 125, {"bank_conflict_pct": 30}, "Bank conflicts on 30% of wavefronts against 1%."),
        ("prefill", 110, {"sm_clock_mhz": 1550}, "A lower SM clock, 1,550 MHz against 1,700."),
        ("prefill", 200, {"sm_clock_mhz": 1550, "effective_gbps": 9}, "The tensor pipe is 75% busy against 75%."),
        ("prefill", 80, {"tensor_pct": 90, "effective_gbps": 9}, "No loss; the tensor pipe is 90% busy against 75%."),
        ("decode", 125, {"dram_bytes": 1e8}, "More HBM traffic, 100.0 MB against 50.0."),
        ("decode", 125, {"effective_gbps": 2160}, "It streams 72% of the HBM peak against 90%."),
        ("decode", 101, {}, "Both are bound by HBM, at 90% and 90% of its peak."),
        ("decode", 125, {"profile_status": "skipped", "effective_gbps": None}, "Unknown: fused was not profiled here."),
        ("decode", 125, {"timing": "wall"}, ""),
    ],
)
def test_the_reason_sets_the_kernels_figure_beside_the_baselines(op, latency_us, fields, reason):
    kernels = {"fa3": timed(100, **BASE), "fused": timed(latency_us, **BASE | fields)}
    (loss,) = worst_cases(make_run(kernels, cases=[{"op": op, "kv_len": 4096}]))
    assert loss.reason == reason
