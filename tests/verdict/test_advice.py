import pytest

from fabench.verdict import judge
from tests.verdict.runs import make_run, timed


def advice_on(fields, gates=(), kernel="fused", **options):
    return judge(make_run({kernel: timed(80, **fields)}, gates, **options)).advice


@pytest.mark.parametrize(
    ("fields", "topic", "number", "step"),
    [
        ({"sram_pct": 74.9}, "sram-low", "74.9%", "prefetch"),
        ({"sram_pct": 59}, "sram-very-low", "59.0%", "block_k"),
        ({"hbm_pct": 51}, "hbm", "51.0%", "pack_gqa"),
        ({"gpu_util_pct": 69}, "gpu-utilisation", "69.0%", "CUDA graph"),
        ({"throttle_reasons": ["thermal"], "sm_clock_mhz": 1400}, "throttling", "1,400 MHz", "cooling"),
        ({"throttle_reasons": ["power_cap", "thermal"]}, "throttling", "3 of 6 records", "cooling"),
    ],
)
def test_each_piece_comes_once_with_its_number_and_next_step(fields, topic, number, step):
    (advice,) = advice_on(fields)
    assert advice.topic == topic
    assert number in advice.finding
    assert step in advice.next_step


def test_good_figures_peers_and_a_decodes_bandwidth_need_no_advice():
    assert advice_on({"sram_pct": 75, "hbm_pct": 50, "gpu_util_pct": 70}) == []
    assert advice_on({"sram_pct": 10}, kernel="cudnn") == []
    assert advice_on({"hbm_pct": 90}, cases=[{"op": "decode", "kv_len": 4096}]) == []


@pytest.mark.parametrize(
    ("latency_us", "fields", "op", "topics"),
    [
        (55, {"sram_pct": 18}, "decode", []),
        (110, {"sram_pct": 18}, "decode", ["sram-very-low"]),
        (110, {"sram_pct": 18, "effective_gbps": 2700}, "decode", []),
        (110, {"sram_pct": 70, "tensor_pct": 90}, "prefill", []),
        (100, {"hbm_pct": 60, "hbm_gbps": 1800, "effective_gbps": 1750}, "prefill", []),
        (100, {"hbm_pct": 60, "hbm_gbps": 1800, "effective_gbps": 900}, "prefill", ["hbm"]),
        (100, {"gpu_util_pct": 50, "eager_us": 105}, "decode", []),
        (100, {"gpu_util_pct": 50, "eager_us": 200}, "decode", ["gpu-utilisation"]),
        (100, {"gpu_util_pct": 50, "eager_us": 200, "timing": "eager"}, "decode", []),
        (100, {"throttle_reasons": ["power_cap"]}, "prefill", []),
    ],
)
def test_advice_comes_only_where_following_it_could_help(latency_us, fields, op, topics):
    run = make_run({"fused": timed(latency_us, **fields)}, cases=[{"op": op, "kv_len": 4096}])
    assert [advice.topic for advice in judge(run).advice] == topics


def test_our_settings_are_not_advised_for_another_kernel():
    (advice,) = advice_on({"sram_pct": 59}, kernel="mine")
    assert "larger tiles as" in advice.next_step
    assert advice_on({}, [{"kernel": "cudnn", "metric": "speedup", "min": 2}], kernel="cudnn") == []


@pytest.mark.parametrize(
    ("fields", "op", "step"),
    [
        ({"effective_gbps": 2700}, "decode", "90% of the HBM peak, so only fewer bytes"),
        ({"effective_gbps": 900}, "decode", "num_splits"),
        ({"tensor_pct": 55}, "prefill", "only 55% busy"),
        ({"tensor_pct": 85}, "prefill", "less work"),
        ({"bank_conflict_pct": 30}, "prefill", "Swizzle"),
        ({}, "prefill", "profile: true"),
    ],
)
def test_a_speedup_under_its_gate_points_to_the_limit(fields, op, step):
    (advice,) = advice_on(fields, [{"metric": "speedup", "min": 2}], cases=[{"op": op, "kv_len": 4096}])
    assert "1.250" in advice.finding
    assert step in advice.next_step


@pytest.mark.parametrize(("quantisation", "step"), [(0.09, "qk_int8"), (0.01, "use 16 bits")])
def test_an_fp8_error_over_its_gate_points_to_its_larger_part(quantisation, step):
    fields = {"precision": "fp8", "rel_error": 0.1, "quant_error": quantisation, "kernel_error": 0.04}
    (advice,) = advice_on(fields, [{"metric": "rel_error", "max": 0.075}])
    assert (advice.topic, "0.1000" in advice.finding) == ("fp8-error", True)
    assert step in advice.next_step
