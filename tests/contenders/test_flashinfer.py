"""How the harness calls FlashInfer's XQA and its MLA wrapper. Both are stand-ins."""

from dataclasses import replace

import pytest
import torch

from fabench.check.accuracy import Oracle
from fabench.check.fresh import refill
from fabench.contenders import load_contender
from fabench.contenders.flashinfer.backend import Library
from fabench.refusals import Unavailable, Unsupported
from fabench.suite import load_suite, parse_suite
from tests.contenders import fake_peers
from tests.contenders.test_peers import results
from tests.inputs.cases import NO_SUITE, STEP, small_case, small_inputs

CUDA = torch.device("cuda")
DECODE = {"op": "decode", "batch": 3, "ragged": True, "head_dim": 64, "page_size": 16}
E4M3 = {"kv_dtype": "e4m3", "kv_layout": "interleaved"}
LATENT = DECODE | {"latent": True, "head_dim": 576, "head_dim_v": 512, "kv_heads": 1}
SINGLE_E4M3 = {"kv_dtype": "e4m3", "batch": 1, "dtype": "bf16"}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    fake_peers.install(monkeypatch)


def pinned(backend):
    suite = parse_suite(
        f"kernels: {{one: {{use: flashinfer, backend: {backend}}}}}\nworkloads: [{{seq_len: 8, kernels: [one]}}]"
    )
    return load_contender(suite, "one", CUDA)


def tried(case, name="flashinfer"):
    return [settings["backend"] for settings in load_contender(NO_SUITE, name, CUDA).candidates(case)]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"page_size": None, "seq_len": 256},
        {"causal": False, "kv_layout": "interleaved"},
        {"window": 0},
        {"window": 9, "sinks": True, "q_len": 4},
        {"q_len": 32, "sinks": True},
        {"head_dim": 96},
        {"head_dim": 512, **E4M3},
        {"q_len": 4, "sinks": True, **E4M3},
        STEP | {"ragged": False, **E4M3},
        {"op": "step", "ragged": False, "q_len": 1},
    ],
    ids=str,
)
def test_xqa_is_right(keys):
    inputs = replace(small_inputs(**DECODE | keys), softmax_scale=0.2)
    assert [result.fault for result in results(pinned("xqa"), inputs)] == [None]
    assert "xqa" in tried(inputs.case)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"op": "prefill", "page_size": None}, "without a cache"),
        ({"softcap": 2}, "softcap"),
        ({"page_size": 8}, "pages of 8"),
        ({"page_size": None, "seq_len": 50}, "pages of 2"),
        ({"head_dim": 72}, "head_dim of 72"),
        ({"head_dim_v": 32}, "head_dim_v of 32"),
        ({"heads": 128}, "64 heads"),
        ({"heads": 64, "head_dim": 512}, "32 heads"),
        ({"q_len": 33}, "33 queries"),
        ({"q_len": 2, "head_dim": 512}, "2 queries"),
        ({"q_len": 2, "causal": False}, "not causal"),
        ({"q_len": 8, "heads": 12, "sinks": True}, "sinks"),
        (E4M3, "flashinfer-fp8"),
        (E4M3 | {"q_len": 17}, "flashinfer-fp8"),
        ({"q_len": 2, "kv_dtype": "e4m3"}, "scale for each sequence"),
    ],
    ids=str,
)
def test_xqa_declines_what_it_would_get_wrong(keys, words):
    with pytest.raises(Unsupported, match=words):
        results(pinned("xqa"), small_inputs(**DECODE | keys))


def test_xqa_takes_a_strided_q_and_declines_a_cache_that_it_cannot_address():
    inputs = small_inputs(**DECODE)
    q, k, v = (torch.nn.functional.pad(x, (0, 8))[..., :-8] for x in inputs.qkv)
    assert [result.fault for result in results(pinned("xqa"), replace(inputs, q=q))] == [None]
    for other in (replace(inputs, v=v), replace(inputs, k=k, v=v)):
        with pytest.raises(Unsupported, match="strides"):
            results(pinned("xqa"), other)
    with pytest.raises(Unsupported, match="no LSE"):
        pinned("xqa").bind_with_lse(inputs, {"backend": "xqa"})


@pytest.mark.parametrize("keys", [{}, E4M3, E4M3 | {"sinks": True, "window": 9}, E4M3 | {"q_len": 17}], ids=str)
def test_xqa_in_fp8_errs_only_by_the_rounding_of_its_operands(keys):
    peer, inputs = load_contender(NO_SUITE, "flashinfer-fp8", CUDA), small_inputs(**DECODE | keys)
    (result,) = results(peer, inputs)
    assert result.fault is None and result.errors["quant_error"] > 0.01 > 5 * result.errors["kernel_error"]
    assert (peer.precision(inputs.case), peer.preparation(inputs.case)) == ("fp8", None if keys else "excluded")


def test_xqa_in_fp8_is_bound_anew_when_the_scales_of_its_cache_change():
    peer, inputs = load_contender(NO_SUITE, "flashinfer-fp8", CUDA), small_inputs(**DECODE)
    assert refill(peer.prepare(inputs), peer.prepare(replace(inputs, v=2 * inputs.v)), ()) == ["v_scale"]


@pytest.mark.parametrize("keys", [{"q_len": 16}, {"q_len": 17, "window": 9}, {"q_len": 8, "heads": 12}, STEP], ids=str)
def test_xqa_in_fp8_declines_the_drafts_that_it_has_no_kernel_for(keys):
    with pytest.raises(Unsupported, match=r"q in e4m3|whole tile"):
        load_contender(NO_SUITE, "flashinfer-fp8", CUDA).prepare(small_inputs(**DECODE | E4M3 | keys))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"q_len": 3, "page_size": None},
        {"q_len": 3, "causal": False},
        {"head_dim": 320, "head_dim_v": 256},
        STEP | {"ragged": False},
        SINGLE_E4M3,
    ],
    ids=str,
)
def test_the_mla_wrapper_is_right_with_its_lse(keys):
    peer, inputs = load_contender(NO_SUITE, "flashinfer", CUDA), small_inputs(**LATENT | keys)
    assert tried(inputs.case) == ["mla-fa3", "mla-fa2"]
    assert [result.fault for result in results(peer, inputs)] == [None, None]
    lse = peer.bind_with_lse(peer.prepare(inputs), {"backend": "mla-fa3"})()[1]
    assert Oracle(inputs).lse_error(inputs.lse_rows(lse)) < 0.02


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"latent": False}, "without a latent cache"),
        ({"kv_heads": 2}, "several KV heads"),
        ({"head_dim": 544}, "544 columns"),
        ({"sinks": True}, "sinks"),
        ({"window": 9}, "a window"),
        ({"softcap": 2}, "softcap"),
        (SINGLE_E4M3 | {"batch": 2}, "scale for each sequence"),
        (SINGLE_E4M3 | {"dtype": "fp16"}, "except in bf16"),
    ],
    ids=str,
)
def test_the_mla_wrapper_declines_what_it_would_ignore(keys, words):
    with pytest.raises(Unsupported, match=words):
        results(pinned("mla-fa2"), small_inputs(**LATENT | keys))


def test_a_batch_that_the_mla_wrapper_cannot_plan_is_a_refusal():
    peer = pinned("mla-fa3")
    inputs = small_inputs(
        **LATENT | {"batch": 16385, "seq_len": 1, "heads": 1, "page_size": 1, "head_dim": 192, "head_dim_v": 128}
    )
    with pytest.raises(ValueError, match="capacity") as raised:
        peer.bind(inputs, {"backend": "mla-fa3"})
    assert peer.is_refusal(raised.value) and not peer.is_refusal(ValueError("kv_len_arr must be nonnegative"))


def test_an_older_mla_wrapper_is_unavailable(monkeypatch):
    monkeypatch.delattr(fake_peers.mla, "MLAPlanMetadata")
    with pytest.raises(Unavailable, match=r"too old.*pip install"):
        results(pinned("mla-fa3"), small_inputs(**LATENT))


def test_other_gpus_get_only_the_fa2_kernels(monkeypatch):
    monkeypatch.setattr(Library, "is_hopper", False)
    assert (tried(small_case(**DECODE, heads=8)), tried(small_case(**LATENT))) == (["fa2"], ["mla-fa2"])


@pytest.mark.parametrize(
    ("suite", "workload", "kernel", "backend"),
    [
        ("peers", "decode", "flashinfer", "xqa"),
        ("peers", "drafts", "flashinfer", "xqa"),
        ("peers", "fp8-cache", "flashinfer-fp8", "xqa"),
        ("latent", "decode", "flashinfer", "mla-fa3"),
    ],
)
def test_the_bundled_suites_give_each_backend_cases_that_it_takes(suite, workload, kernel, backend):
    (found,) = (each for each in load_suite(suite).workloads if each.name == workload)
    assert kernel in found.kernels and all(backend in tried(case, kernel) for case in found.cases)
