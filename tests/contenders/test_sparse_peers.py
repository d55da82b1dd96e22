"""How the harness calls the peers over chosen keys. Both are stand-ins."""

from itertools import product

import pytest

from fabench.check.accuracy import Oracle, OutputJudge
from fabench.contenders import load_contender, sparse_peers
from fabench.inputs.generate import make_inputs
from fabench.inputs.work import sequence_lengths
from fabench.refusals import Unsupported
from fabench.suite import parse_suite
from fused_mqa import flash_mla_interface
from fused_mqa.common import devices
from tests import fake_fa3
from tests.inputs.cases import CPU, NO_SUITE

STEP = "requests: [{q_len: 5, kv_len: 70}, {kv_len: 30, count: 2}]"
V4 = "head_dim: 512, extra_topk: 9, sinks: true"


def sparse_prefill_fwd(q, kv, indices, *others):
    assert q.shape[1] == 64 and indices.shape[2] % 128 == 0 and len(others) == 5
    return flash_mla_interface.flash_mla_sparse_fwd(q, kv, indices, *others)


def sparse_decode_fwd(q, kv, indices, lengths, sinks, schedule, splits, extra, extra_indices, extra_lengths, *others):
    assert q.shape[2] == 64 and indices.shape[2] % 64 == 0 and kv.shape[3] in (656, 584)
    v_dim, scale, out = others
    arguments = q, kv, None, None, v_dim, None, None, scale, False, True, indices, sinks, extra, extra_indices
    return *flash_mla_interface.flash_mla_with_kvcache(*arguments, lengths, extra_lengths, out), "schedule", "splits"


@pytest.fixture(autouse=True)
def peers(monkeypatch):
    fake_fa3.install(monkeypatch)
    monkeypatch.setattr(sparse_peers, "load_flashmla", lambda device, operator: globals()[operator])
    monkeypatch.setattr(devices, "INTERPRETED", False)


def inputs_of(keys):
    lengths = "" if "requests" in keys else ", batch: 2, q_len: 3, kv_len: 70, ragged: true"
    shape = f"op: sparse, heads: 2, topk: 40{lengths}"
    return make_inputs(NO_SUITE, parse_suite(f"workloads: [{{kernels: [fused], {shape}, {keys}}}]").cases[0], CPU)


@pytest.mark.parametrize(
    ("name", "keys"), [*product(("flashmla", "flashmla-fp8", "vllm-fa3"), ("", STEP)), ("flashmla-fp8", V4)]
)
def test_every_setting_is_right(name, keys):
    peer, inputs = load_contender(NO_SUITE, name, CPU, "sparse"), inputs_of(keys)
    operands, oracle = peer.prepare(inputs), Oracle(inputs)
    for settings in peer.candidates(inputs.case):
        assert OutputJudge(oracle, peer.precision(inputs.case)).check(peer.bind(operands, settings)()).fault is None
    if not keys:
        assert oracle.lse_error(inputs.lse_rows(peer.bind_with_lse(operands, settings)()[1])) < 0.05


@pytest.mark.parametrize("name", ["flashmla", "vllm-fa3"])
def test_a_peer_declines_a_second_cache_that_it_would_ignore(name):
    with pytest.raises(Unsupported, match="one contiguous cache"):
        load_contender(NO_SUITE, name, CPU, "sparse").prepare(inputs_of("extra_topk: 9"))


def test_vllms_fa3_is_tuned_for_the_tokens_of_a_step():
    step, tokens = inputs_of(STEP).case, inputs_of("requests: [{kv_len: 70, count: 7}]").case
    dense = sparse_peers._as_decode(step)
    assert sequence_lengths(dense) == [(1, 40)] * 7 and dense == sparse_peers._as_decode(tokens)


def test_vllms_fa3_declines_sinks():
    with pytest.raises(Unsupported, match="sinks"):
        load_contender(NO_SUITE, "vllm-fa3", CPU, "sparse").prepare(inputs_of("sinks: true"))
