"""How the harness calls the two peers that read a latent cache. Both are stand-ins."""

import sys

import pytest
import torch

from fabench.check.accuracy import Oracle
from fabench.contenders import flashmla, load_contender
from fabench.refusals import Unavailable, Unsupported
from fused_mqa import reference
from tests import fake_fa3
from tests.contenders.test_peers import results
from tests.inputs.cases import CPU, NO_SUITE, small_case, small_inputs

LATENT = {"op": "decode", "latent": True, "head_dim": 576, "head_dim_v": 512, "kv_heads": 1, "page_size": 64}
RAGGED = LATENT | {"seq_len": 150, "q_len": 2, "batch": 3, "ragged": True}


@pytest.fixture
def schedules(monkeypatch):
    """Installs both peers, and lists the schedules that FlashMLA has made."""
    made = []

    def dense_decode_fwd(q, kcache, head_size_v, seqlens_k, block_table, scale, is_causal, metadata, splits, out):
        assert (metadata is None) == (splits is None) and out is None
        if metadata is None:
            made.append(metadata := seqlens_k.clone())
        keys = (reference.read_cache(kcache, b, n, block_table)[None] for b, n in enumerate(metadata.tolist()))
        options = {"softmax_scale": scale, "causal": is_causal, "return_softmax_lse": True}
        parts = [reference.attention(q[None, b], k, k[..., :head_size_v], **options) for b, k in enumerate(keys)]
        return *map(torch.cat, zip(*parts, strict=True)), metadata, torch.zeros(len(q) + 1)

    fake_fa3.install(monkeypatch)
    monkeypatch.setattr(flashmla, "load_flashmla", lambda device: dense_decode_fwd)
    return made


@pytest.mark.parametrize("name", ["flashmla", "vllm-fa3"])
def test_every_setting_is_right(name, schedules):
    assert {result.fault for result in results(load_contender(NO_SUITE, name, CPU), small_inputs(**RAGGED))} == {None}


@pytest.mark.parametrize("keys", [RAGGED, {"head_dim": 192, "head_dim_v": 128}], ids=["latent", "192-128"])
def test_vllms_fa3_declines_sinks_where_v_is_narrower(keys, schedules):
    with pytest.raises(Unsupported, match="sinks"):
        results(load_contender(NO_SUITE, "vllm-fa3", CPU), small_inputs(**keys, sinks=True))


def test_flashmla_gets_the_values_of_an_e4m3_cache_in_16_bits(schedules):
    peer, inputs = load_contender(NO_SUITE, "flashmla", CPU), small_inputs(**RAGGED, kv_dtype="e4m3")
    inputs.layout["k_descale"].mul_(torch.tensor([[1], [0.5], [2]]))
    operands = peer.prepare(inputs)
    for index in range(3):
        torch.testing.assert_close(operands.sequence(index)[1], inputs.sequence(index)[1].half(), rtol=0, atol=0)
    assert [result.fault for result in results(peer, inputs)] == [None]
    assert (peer.preparation(inputs.case), peer.preparation(small_case(**RAGGED))) == ("excluded", None)
    inputs.layout["page_table"][1, 0] = inputs.layout["page_table"][0, 0]
    with pytest.raises(Unsupported, match="share"):
        peer.prepare(inputs)


def test_flashmlas_schedule_is_made_outside_the_timed_call(schedules):
    inputs = small_inputs(**RAGGED)
    call = load_contender(NO_SUITE, "flashmla", CPU).bind_with_lse(inputs, {})
    assert len(schedules) == 1
    assert Oracle(inputs).lse_error(inputs.lse_rows(call()[1])) < 0.02
    assert len(schedules) == 1


@pytest.mark.parametrize("keys", [{"latent": False}, {"page_size": 16}, {"window": 9}, {"sinks": True}, {"op": "step"}])
def test_flashmla_declines_what_it_would_ignore(keys, schedules):
    with pytest.raises(Unsupported, match="FlashMLA"):
        load_contender(NO_SUITE, "flashmla", CPU).prepare(small_inputs(**LATENT | keys))


def test_flashmla_says_why_it_is_unavailable(tmp_path, monkeypatch):
    with pytest.raises(Unavailable, match="Hopper"):
        flashmla.load_flashmla(CPU)
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.raises(Unavailable, match=r"built without FlashMLA.*pip install"):
        flashmla.load_flashmla(torch.device("cuda"))
    (tmp_path / "vllm" / "_flashmla_C.abi3.so").write_text("no library")
    with pytest.raises(Unavailable, match="no FlashMLA that loads"):
        flashmla.load_flashmla(torch.device("cuda"))
