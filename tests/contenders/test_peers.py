import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend

from fabench.check.accuracy import Oracle, OutputJudge
from fabench.contenders import fa3, load_contender, sdpa, vllm_fa3
from fabench.refusals import Unavailable, Unsupported
from fabench.suite import KernelSpec
from fused_mqa import reference
from tests import fake_fa3
from tests.inputs.cases import CPU, EXTRAS, LAYOUTS, NO_SUITE, small_case, small_inputs

every_layout = pytest.mark.parametrize("keys", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture
def with_fa3(monkeypatch):
    fake_fa3.install(monkeypatch)


def results(contender, inputs):
    """The accuracy of each of the contender's candidate settings."""
    oracle, operands = Oracle(inputs), contender.prepare(inputs)
    rounded = partial(contender.rounded, operands) if contender.knows_rounding(inputs.case) else None
    judge = OutputJudge(oracle, contender.precision(inputs.case), operands=rounded)
    candidates = contender.candidates(inputs.case)
    assert all(contender.describe(operands, settings)[0] for settings in candidates)
    return [judge.check(contender.bind(operands, settings)()) for settings in candidates]


@every_layout
@pytest.mark.parametrize("name", ["sdpa", "reference", "fa3"])
def test_every_setting_of_a_peer_is_right(with_fa3, name, keys):
    assert {result.fault for result in results(load_contender(NO_SUITE, name, CPU), small_inputs(**keys))} == {None}


@pytest.mark.parametrize("layout", LAYOUTS | EXTRAS)
@pytest.mark.parametrize("name", ["vllm-fa3", "vllm-fa3-fp8"])
def test_vllms_fa3_is_right_or_says_what_it_lacks(with_fa3, name, layout):
    contender, inputs = load_contender(NO_SUITE, name, CPU), small_inputs(**(LAYOUTS | EXTRAS)[layout])
    if layout == "chunked" or ("e4m3" in layout and name == "vllm-fa3"):
        with pytest.raises(Unsupported, match=r"attention_chunk|as vllm-fa3-fp8 has them"):
            results(contender, inputs)
    else:
        assert {result.fault for result in results(contender, inputs)} == {None}


@pytest.mark.parametrize("keys", EXTRAS.values(), ids=EXTRAS)
def test_sinks_and_e4m3_caches_reach_the_peers_that_have_them(with_fa3, keys):
    inputs = small_inputs(**keys)
    for name in ("reference", "fa3-fp8" if "kv_dtype" in keys else "fa3"):
        assert {result.fault for result in results(load_contender(NO_SUITE, name, CPU), inputs)} == {None}
    with pytest.raises(Unsupported, match=r"no sinks|no e4m3 cache"):
        results(load_contender(NO_SUITE, "sdpa", CPU), inputs)


def test_vllms_fa3_loads_without_importing_vllm(tmp_path, monkeypatch):
    folder = tmp_path / "vllm" / "vllm_flash_attn"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").write_text("raise SystemExit")
    (folder / "extension.py").write_text("")
    (folder / "flash_attn_interface.py").write_text("from . import extension\nFA3_AVAILABLE = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setattr(vllm_fa3, "_PACKAGE", "fabench_test_vllm")
    interface = vllm_fa3.import_vllm_fa3()
    interface.FA3_AVAILABLE, interface.FA3_UNAVAILABLE_REASON = False, "no libcudart"
    with pytest.raises(Unavailable, match=r"no libcudart.*pip install"):
        vllm_fa3.import_vllm_fa3()


@pytest.mark.parametrize(
    ("keys", "splits"),
    [
        ({"q_len": 2048, "batch": 1}, {0, 1}),
        ({"q_len": 1, "batch": 1}, {0, 1, 9, 17, 33}),
        ({"q_len": 1, "batch": 64}, {0, 1}),
    ],
)
def test_fa3_tries_splits_on_a_step_only_where_it_would_use_them(with_fa3, keys, splits):
    case = small_case(op="step", page_size=16, seq_len=16384, heads=32, kv_heads=8, **keys)
    assert {each["num_splits"] for each in load_contender(NO_SUITE, "fa3", CPU).candidates(case)} == splits


@every_layout
def test_fa3_fp8_errs_only_by_the_rounding_of_its_operands(with_fa3, keys):
    for result in results(load_contender(NO_SUITE, "fa3-fp8", CPU), small_inputs(**keys)):
        assert 0.01 < result.errors["quant_error"] < 0.08
        assert result.errors["kernel_error"] < 0.005


@pytest.mark.parametrize("layout", ["window", "packed", "paged", "step"])
def test_fa3_fp8_scales_each_sequence_and_kv_head_to_the_full_range(with_fa3, layout):
    inputs = small_inputs(**LAYOUTS[layout])
    operands = load_contender(NO_SUITE, "fa3-fp8", CPU).prepare(inputs)
    codes = replace(operands, layout=inputs.layout)
    for index, lengths in enumerate(inputs.lengths):
        for x in codes.sequence(index)[: 1 if layout == "step" and lengths.kv % 16 else 3]:  # unused slots count too
            assert x.float().unflatten(2, (2, -1)).abs().amax((0, 1, 3, 4)).tolist() == [448, 448]


def test_fa3_is_offered_enough_splits_to_fill_the_gpu(with_fa3):
    case = small_case(op="decode", kv_len=131_072, heads=32, kv_heads=1)
    offered = load_contender(NO_SUITE, "fa3", CPU).candidates(case)
    ways = {(each["num_splits"], each["cache_seqlens"], each["scheduler_metadata"]) for each in offered}
    assert {(0, True, True), (132, True, True), (0, False, False), (64, False, False), (1, True, False)} <= ways
    assert len(offered) <= 20


def test_fa3_tries_only_packing_on_a_prefill_that_fills_the_gpu(with_fa3):
    offered = load_contender(NO_SUITE, "fa3", CPU).candidates(small_case(seq_len=16384, heads=32))
    assert offered == [{"num_splits": 1, "pack_gqa": False}, {"num_splits": 1, "pack_gqa": True}]


@pytest.mark.parametrize(
    ("options", "keys", "expected"),
    [({}, {}, {True, False}), ({}, {"ragged": True}, {True}), ({"cache_seqlens": True}, {}, {True})],
)
def test_fa3_drops_cache_seqlens_only_where_it_may(with_fa3, options, keys, expected):
    contender = fa3.Fa3(KernelSpec(name="x", use="fa3", options=options), CPU)
    assert {each["cache_seqlens"] for each in contender.candidates(small_case(op="decode", **keys))} == expected


def test_a_feature_that_the_fa3_build_lacks_is_a_refusal(with_fa3):
    contender = load_contender(NO_SUITE, "fa3", CPU)
    with pytest.raises(RuntimeError) as raised:
        results(contender, small_inputs(softcap=30))
    assert contender.is_refusal(raised.value)
    assert not contender.is_refusal(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_a_missing_or_broken_fa3_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setattr(fa3, "FA3_MODULES", ("no_such_fa3", "no_such_package.interface"))
    with pytest.raises(Unavailable, match=r"not installed.*pip install"):
        fa3.import_fa3()
    (tmp_path / "no_such_fa3.py").write_text("import its_extension")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match=r"does not load.*its_extension.*pip install"):
        fa3.import_fa3()


@pytest.mark.parametrize("name", ["fa3", "vllm-fa3", "cudnn", "fa2"])
def test_a_gpu_peer_is_unavailable_on_a_cpu_and_never_replaced(name):
    with pytest.raises(Unavailable, match="GPU"):
        load_contender(NO_SUITE, name, CPU)


def flash_attention_forward(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, debug, **keywords):
    mask = {"causal": causal, "window_size": (keywords["window_size_left"], keywords["window_size_right"])}
    if q_starts is None:
        return (reference.attention(q, k, v, **mask),)
    used = k_starts.diff() if keywords["seqused_k"] is None else keywords["seqused_k"]
    outs = []
    for b, count in enumerate(used):
        keys = slice(k_starts[b], k_starts[b] + count)
        outs.append(
            reference.attention(q[None, q_starts[b] : q_starts[b + 1]], k[None, keys], v[None, keys], **mask)[0]
        )
    return (torch.cat(outs),)


@every_layout
def test_fa2_is_right_or_declines_pages(monkeypatch, keys):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention_forward)
    contender = sdpa.Fa2(KernelSpec(name="fa2", use="fa2"), torch.device("cuda"))
    if keys.keys() & {"page_size", "attention_chunk", "head_dim_v"}:
        with pytest.raises(Unsupported, match=r"paged|attention_chunk|one width"):
            results(contender, small_inputs(**keys))
    else:
        assert {result.fault for result in results(contender, small_inputs(**keys))} == {None}


def test_cudnn_never_falls_back_to_another_backend():
    contender = sdpa.Cudnn(KernelSpec(name="cudnn", use="cudnn"), torch.device("cuda"))
    assert contender.backend == SDPBackend.CUDNN_ATTENTION
    with pytest.raises(RuntimeError) as raised:
        results(contender, small_inputs())
    assert contender.is_refusal(raised.value)
