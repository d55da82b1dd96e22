import math

import pytest
import torch

from fabench.check.accuracy import Oracle
from fabench.inputs.generate import make_inputs
from fabench.runner.worker import calibration
from fabench.suite import parse_suite

CPU = torch.device("cpu")


def test_the_caches_rounding_and_a_kernels_own_error_add_in_squares():
    """The kernel here rounds q, and is judged as a sweep judges it: against attention over the rounded cache."""
    suite = parse_suite("workloads: [{op: step, q_len: 16, kv_len: 700, heads: 4, kv_dtype: e4m3, kernels: fused}]")
    exact = make_inputs(suite, suite.cases[0].model_copy(update={"kv_dtype": None}), CPU)
    truth, judge = Oracle(exact), Oracle(exact.in_e4m3("kv"))
    out = judge.sample(judge.inputs.in_e4m3("q").sequence)[0]
    recorded, whole = (each.relative(out - each.exact, each.exact) for each in (judge, truth))
    assert whole > 1.5 * recorded
    assert math.hypot(recorded, calibration.calibrate(suite, CPU)["e4m3_error"]) == pytest.approx(whole, rel=0.1)


def test_a_rate_is_a_products_operations_over_its_time(monkeypatch):
    monkeypatch.setattr(calibration.Replay, "time_slice", lambda replay, seconds: 2.0)
    rates = calibration.matmul_tflops(torch.bfloat16, CPU)
    assert rates == pytest.approx({tokens: tokens * 32 * 32 / 1e6 for tokens in calibration._TOKENS}, rel=1e-3)


@pytest.mark.gpu
def test_on_a_gpu_every_number_of_tokens_gets_a_rate():
    rates = calibration.matmul_tflops(torch.bfloat16, torch.device("cuda"))
    assert tuple(rates) == calibration._TOKENS and all(0 < rate < math.inf for rate in rates.values())
