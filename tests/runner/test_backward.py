"""`op: backward`, measured as the worker does it."""

import pytest

from fabench.inputs.work import work_of
from fabench.suite import parse_suite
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


@pytest.mark.parametrize("inputs", ["sink", "peaked"])
def test_the_bound_on_gradients_follows_pytorchs_own_error(tmp_path, inputs):
    source = FAULTY + "from tests.gallery.mistaken import unfused\n"
    keys = f"op: backward, dtype: bf16, seq_len: 512, head_dim: 128, inputs: {inputs}"
    records = measure(write_suite(tmp_path, source, {"unfused": "", "doubles_d_v": ""}, keys))
    assert [record.status for record in records.values()] == ["ok", "ok", "wrong"]
    assert records["unfused"].worst_row_error < records["unfused"].tolerance < 1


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
