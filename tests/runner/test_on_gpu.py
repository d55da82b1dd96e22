"""What a simulated GPU cannot show: real graphs, real peers and a CUDA context that really dies."""

import pytest

from fabench.results import with_statistics
from fabench.runner import DeviceRunner
from fabench.suite import parse_suite
from tests.runner.in_process import write_suite

pytestmark = pytest.mark.gpu

HAZARDS = """
def writes_nothing(q, k, v, causal):
    return torch.empty_like(q)
def waits(q, k, v, causal):
    q.sum().item()
    return attention(q, k, v, causal=causal)
def poisons(q, k, v, causal):
    return q[torch.full((1,), 99, device=q.device)]
"""


def test_hazards_of_a_gpu_cost_their_own_records_only(tmp_path):
    kernels = dict.fromkeys(["writes_nothing", "waits", "poisons"], "")
    suite = write_suite(
        tmp_path, HAZARDS, kernels, "seq_len: 256, l2: warm", "baseline: fa2\nbudget_s: 0.1\nslice_s: 0.02"
    )
    with DeviceRunner(suite, suite.cases) as runner:
        records = runner.measure(suite.cases[0])
    outcomes = [(record.status, record.timing) for record in records]
    assert outcomes == [("ok", "graph"), ("wrong", None), ("ok", "eager"), ("crashed", None)]
    assert records[0].peak_mib > 0


PEERS = """
baseline: fa2
budget_s: 0.1
slice_s: 0.02
defaults: {heads: 8, kv_heads: 2, causal: true, batch: 4}
workloads:
  - name: prefill
    cases: [{seq_len: 1K, ragged: true}, {q_len: 256, kv_len: 1K, window: 100}]
    kernels: &peers [fa3, fa3-fp8, cudnn]
  - name: decode
    op: decode
    cases: [{kv_len: 4K, ragged: true}, {q_len: 4, kv_len: 4K, page_size: 64}]
    kernels: *peers
"""


def test_every_peer_is_right_or_declines_on_the_less_common_layouts():
    suite = parse_suite(PEERS)
    with DeviceRunner(suite, suite.cases) as runner:
        records = [record for case in suite.cases for record in runner.measure(case)]
    failed = [record for record in records if record.status not in ("ok", "unsupported", "unavailable")]
    assert [(record.case_id, record.kernel, record.reason) for record in failed] == []
    assert sum(record.status == "ok" for record in records if record.kernel == "fa2") == 3
    assert {record.timing for record in records if record.status == "ok"} == {"graph"}


def test_a_calls_energy_is_a_power_that_the_board_can_draw():
    suite = parse_suite("{energy: true, baseline: sdpa, workloads: [{seq_len: 4K, causal: true, kernels: fused}]}")
    with DeviceRunner(suite, suite.cases) as runner:
        records = with_statistics(runner.measure(suite.cases[0]))
    for record in records:
        assert 0.2 < 1e3 * record.energy_mj / record.latency_us / runner.environment.power_limit_w < 1.15
