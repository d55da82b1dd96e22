import math

import pytest

from fabench.results import Profile
from fabench.suite import Selection
from fabench.verdict import judge
from tests.verdict.runs import make_run, timed

SPEEDUPS = {4096: 1.0, 16384: 2.0, 65536: 4.0}
RISING = {"fused": lambda case: timed(100 / SPEEDUPS[case.kv_len])}


def result_of(kernels, gate, **options):
    verdict = judge(make_run(kernels, [gate], **options))
    (result,) = verdict.gates
    return result


@pytest.mark.parametrize(
    ("gate", "outcome", "value"),
    [
        ({"min": 1.5}, "failed", 1.0),
        ({"min": 0.9}, "passed", 1.0),
        ({"max": 3}, "failed", 4.0),
        ({"min": 0.5, "max": 4.2}, "passed", 4.0),
        ({"min": 1.5, "where": {"seq_len": [16384, 65536]}}, "passed", 2.0),
        ({"min": 2.1, "over": "geomean"}, "failed", 2.0),
        ({"min": 2.0, "over": "geomean"}, "passed", 2.0),
        ({"min": 2.1, "over": "mean"}, "passed", 7 / 3),
    ],
)
def test_bounds_filters_and_averages(gate, outcome, value):
    result = result_of(RISING, {"metric": "speedup", **gate})
    assert (result.outcome, result.estimate.value) == (outcome, pytest.approx(value))


def test_a_failed_gate_names_its_worst_case_and_fails_the_run():
    verdict = judge(make_run(RISING, [{"metric": "speedup", "min": 3}]))
    assert verdict.gates[0].detail == "fails on 2 of 3 cases; worst: w/seq_len=4K"
    assert verdict.exit_code == 1
    assert verdict.headline == "FAILED: 0 gates passed, 1 failed; 6 records timed and checked"


def test_vs_pairs_speeds_and_divides_errors():
    kernels = {
        "fused": timed(25, rel_error=0.04, precision="fp8"),
        "fa3-fp8": timed(50, rel_error=0.1, precision="fp8"),
    }
    speed = result_of(kernels, {"metric": "speedup", "vs": "fa3-fp8", "min": 1.2})
    error = result_of(kernels, {"metric": "rel_error", "vs": "fa3-fp8", "min": 2.6})
    assert (speed.outcome, speed.figure) == ("passed", "2.000")
    assert (error.outcome, error.figure) == ("failed", "2.500")
    assert result_of(kernels, {"metric": "speedup", "min": 1}).figure == "4.000†"


def test_an_error_of_zero_is_better_than_any():
    result = result_of(
        {"fused": timed(50, rel_error=0)}, {"metric": "rel_error", "vs": "fa3", "min": 2, "over": "geomean"}
    )
    assert (result.outcome, result.estimate.value) == ("passed", math.inf)


@pytest.mark.parametrize(
    ("gate", "outcome", "close"),
    [
        ({"metric": "speedup", "min": 1.98}, "passed", True),
        ({"metric": "speedup", "min": 2.02}, "failed", True),
        ({"metric": "speedup", "min": 2.02, "over": "geomean"}, "failed", True),
        ({"metric": "speedup", "min": 1.9}, "passed", False),
        ({"metric": "speedup_low", "min": 1.98}, "failed", False),
        ({"metric": "latency_us", "max": 50.5}, "passed", True),
        ({"metric": "tflops", "min": 605}, "failed", True),
    ],
)
def test_a_close_gate_exits_as_its_median_says(gate, outcome, close):
    result = result_of({"fused": timed(50, spread=0.02, tflops=600)}, gate)
    assert (result.outcome, result.close) == (outcome, close)


def test_one_clear_miss_is_not_close():
    assert not result_of(RISING, {"metric": "speedup", "min": 2.001}).close


@pytest.mark.parametrize("over", ["each", "geomean", "mean"])
@pytest.mark.parametrize("bound", [{"max": 1}, {"min": 0}])
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (timed(50, rel_error=math.nan), "has rel_error nan"),
        (timed(50, rel_error=math.inf), "has rel_error inf"),
        (timed(50, rel_error=None), "has no rel_error"),
        ({"status": "unsupported", "reason": "no softcap"}, "unsupported: no softcap"),
        ({"status": "wrong"}, "status wrong"),
        (None, "was not measured"),
    ],
)
def test_nan_or_a_missing_figure_fails(fields, reason, bound, over):
    kernels = {"fused": lambda case: fields if case.kv_len == 16384 else timed(50)}
    result = result_of(kernels, {"metric": "rel_error", "over": over, **bound})
    assert result.outcome == "failed"
    assert reason in result.detail


def test_a_speedup_needs_its_baseline():
    result = result_of({"fa3": {"status": "oom"}, "fused": timed(50)}, {"metric": "speedup", "min": 1})
    assert result.outcome == "failed"
    assert "fa3 has status oom" in result.detail


def test_a_shard_judges_its_own_cases_and_skips_averages():
    shard = Selection(shards=(2,), shard_count=3)
    each = result_of(RISING, {"metric": "speedup", "min": 1.5}, selection=shard)
    assert each.outcome == "passed"
    assert "2 skipped" in each.detail
    verdict = judge(make_run(RISING, [{"metric": "speedup", "min": 9, "over": "geomean"}], selection=shard))
    assert (verdict.gates[0].outcome, verdict.exit_code) == ("skipped", 0)
    assert "2 of 3 cases left out by --shard" in verdict.headline


SRAM = {"metric": "sram_pct", "min": 80}
AT_4K = {"seq_len": [4096]}


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({}, "skipped"),
        ({"profile": {}, "selection": Selection(profile=False)}, "skipped"),
        ({"profile": AT_4K, "profiles": [Profile(case_id="w/seq_len=4K", kernel="fused", sram_pct=90)]}, "passed"),
        ({"profile": AT_4K, "profiles": [Profile(case_id="w/seq_len=4K", kernel="fused")]}, "failed"),
        ({"profile": AT_4K}, "failed"),
    ],
)
def test_only_a_profile_that_the_user_left_out_skips_its_gate(options, outcome):
    assert result_of(RISING, SRAM, **options).outcome == outcome


def test_when_ncu_fails_the_cause_is_named_and_the_timings_stay():
    failed = Profile(case_id="w/seq_len=4K", kernel="fused", status="failed", reason="ERR_NVGPUCTRPERM")
    profile = AT_4K | {"kernel": ["fused"]}
    verdict = judge(make_run(RISING, [SRAM, {"metric": "speedup", "min": 0.9}], profile=profile, profiles=[failed]))
    assert [result.outcome for result in verdict.gates] == ["failed", "passed"]
    assert "ERR_NVGPUCTRPERM" in verdict.gates[0].detail
    assert "ERR_NVGPUCTRPERM" in verdict.notices[0]


@pytest.mark.parametrize(
    ("status", "code"),
    [("wrong", 1), ("crashed", 1), ("timeout", 1), ("unsupported", 0), ("unavailable", 0), ("oom", 0)],
)
def test_exit_code_of_a_record_that_no_gate_needs(status, code):
    verdict = judge(make_run({"fused": timed(50), "cudnn": {"status": status}}, [{"metric": "speedup", "min": 1}]))
    assert verdict.exit_code == code
    assert f"3 records {status}" in verdict.headline
