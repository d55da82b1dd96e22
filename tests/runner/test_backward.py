"""`op: backward`, measured as the worker does it."""

import pytest

from fabench.check.accuracy import Standard
from fabench.check.gradients import GradientOracle, exact_gradients
from fabench.inputs.work import work_of
from fabench.suite import parse_suite
from tests.inputs.cases import small_inputs
from tests.runner.in_process import measure, write_suite

SUITE = """
baseline: sdpa
kernels: {repeatable: {use: fused, deterministic: true}, tiled: {use: fused, block_q: 32}}
defaults: {op: backward, heads: 2, head_dim: 16, causal: true}
workloads:
  - cases: [{seq_len: 70, inputs: outliers}, {seq_len: 40, batch: 2, ragged: true, window: 9}, {seq_len: 1}]
    kernels: [fused, repeatable, reference, fused-fp8, tiled]
"""


@pytest.mark.parametrize("index", range(3))
@pytest.mark.long
def test_gradients_are_checked_and_timed(index):
    suite = parse_suite(SUITE)
    case = suite.cases[index]
    records = measure(suite, case)
    *timed, fp8, tiled = map(records.get, suite.workloads[0].kernels)
    assert all(record.status == "ok" and record.rel_error < 2e-3 and record.speedup for record in timed)
    assert (fp8.status, tiled.status) == ("unsupported", "unsupported")
    assert work_of(case).flops == 2.5 * work_of(case.model_copy(update={"op": "prefill"})).flops


def test_an_early_query_is_judged_beside_its_neighbours():
    inputs = small_inputs(op="backward", seq_len=1024, heads=4, dtype="bf16")
    oracle, exact = GradientOracle(inputs), exact_gradients(inputs, 0, inputs.d_out[0])
    exact["q"][:, 1, 0] = oracle._exact[0][1, 0] = 0  # as when one key dominates it
    usual, faults = exact["q"].norm(dim=-1).square().mean().sqrt(), []
    for token in (1, 1000):
        d_q = exact["q"].clone()
        d_q[:, token, 0, 0] += 0.2 * usual
        faults.append(oracle.check([x.bfloat16() for x in (d_q, exact["k"], exact["v"])], Standard(0.1)).fault)
    assert faults[0] is None and "gradient of q" in faults[1]


FAULTY = """
def right(q, k, v, causal):
    return attention(q, k, v, causal=causal)
def untracked(q, k, v, causal):
    return attention(q, k, v, causal=causal).detach()
def forgets_late_keys(q, k, v, causal):
    return attention(q, torch.cat([k[:, :24], k[:, 24:].detach()], 1), v, causal=causal)
def doubles_d_v(q, k, v, causal):
    return attention(q, k, 2 * v - v.detach(), causal=causal)
"""


def test_a_right_output_with_a_wrong_gradient_is_wrong(tmp_path):
    kernels = dict.fromkeys(["right", "untracked", "forgets_late_keys", "doubles_d_v"], "")
    records = measure(write_suite(tmp_path, FAULTY, kernels, "op: backward, seq_len: 32"))
    right, untracked, forgets, doubles = map(records.get, kernels)
    assert [record.status for record in (right, untracked, forgets, doubles)] == ["ok", "unsupported", "wrong", "wrong"]
    assert "gradient of k" in forgets.reason and "gradient of v" in doubles.reason
