"""The gates `vs: best` and `over: time`."""

import pytest

from fabench.errors import SuiteError
from fabench.suite import parse_suite
from fabench.verdict import judge
from tests.verdict.runs import make_run, timed

BEST = {"metric": "speedup", "vs": "best", "peers": ("fa3", "cudnn"), "min": 1}


def gate_of(kernels, definitions="{}", /, **keywords):
    text = f"""
requires: sm90
kernels: {definitions}
workloads:
  - {{kv_len: 8, kernels: [{kernels}], gates: [{{kernel: {kernels.split(",")[0]}, metric: speedup, vs: best, min: 1}}]}}
"""
    return parse_suite(text, **keywords).workloads[0].gates[0]


def test_best_stands_for_the_workloads_peers_of_the_same_precision():
    everyone = "fused, fused-fp8, vllm-fa3, fa3-fp8, portable"
    assert gate_of(everyone).peers == ("fa3", "vllm-fa3")
    assert gate_of(f"fused-int8, {everyone}").peers == ("fa3-fp8",)
    assert gate_of(f"mine, {everyone}", "{mine: {call: 'k.py:f', precision: fp8}}").peers == ("fa3-fp8",)
    assert gate_of("vllm-fa3", kernels=["cudnn"]).peers == ("fa3", "cudnn")
    assert gate_of("fused", baseline="sdpa").peers == ("sdpa",)
    with pytest.raises(SuiteError, match=r":5: .* no peer of 'fused-fp8'"):
        gate_of("fused-fp8")


def test_a_kernel_that_is_named_best_keeps_its_name():
    assert gate_of("fused, best", "{best: {use: portable}}").rivals == ("best",)


def test_the_fastest_peer_counts_on_each_case_and_one_that_declines_is_passed_over():
    cudnn = {4096: timed(60), 16384: timed(200), 65536: {"status": "unsupported"}}
    run = make_run({"fused": timed(80), "cudnn": lambda case: cudnn[case.kv_len]}, [BEST, BEST | {"over": "geomean"}])
    each, mean = judge(run).gates
    assert [reading.estimate.value for reading in each.readings] == pytest.approx([0.75, 1.25, 1.25])
    assert (each.outcome, each.detail) == ("failed", "fails on 1 of 3 cases; worst: w/seq_len=4K; best: cudnn")
    assert (mean.outcome, mean.detail) == ("passed", "geomean of 3 cases; best: fa3 on 2, cudnn on 1")


@pytest.mark.parametrize("cudnn", [None, {"status": "unavailable"}, {"status": "oom"}])
def test_a_peer_that_might_have_been_the_best_fails_the_gate(cudnn):
    [result] = judge(make_run({"fused": timed(10), "cudnn": cudnn}, [BEST])).gates
    assert result.outcome == "failed" and "cudnn" in result.detail


def test_over_time_is_the_ratio_of_the_weighted_totals():
    kernels = {
        "fa3": lambda case: timed(case.kv_len, spread=0),
        "fused": lambda case: timed({10: 20, 900: 300}[case.kv_len]),
    }
    cases = [{"kv_len": 10, "weight": 30}, {"kv_len": 900, "weight": 2}]
    [result] = judge(make_run(kernels, [{"metric": "speedup", "over": "time", "min": 1.7}], cases=cases)).gates
    value, low, high = result.estimate
    assert value == pytest.approx((30 * 10 + 2 * 900) / (30 * 20 + 2 * 300))
    assert value * 0.998 < low < value < high < value * 1.002
    assert (result.outcome, result.name) == ("passed", "w: fused time-weighted speedup >= 1.7")
