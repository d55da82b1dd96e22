"""Each fault is injected into a kernel's launch, and the call must still give the right result."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources, PTXASError

from fused_mqa import (
    FallbackWarning,
    KernelConfig,
    KVCache,
    UnsupportedError,
    attention,
    fused_mqa_kernel,
    reference,
)
from fused_mqa.common import launcher
from fused_mqa.fallback import fa3, pytorch
from tests import fake_fa3
from tests.fused_mqa.backward import test_results as backward
from tests.fused_mqa.prefill.cases import Case, exact_attention, rel_error, run_and_check

FAULTS = {
    "compile": PTXASError("ptxas fell over"),
    "resources": OutOfResources(300_000, 232_448, "shared memory"),
    "launch": RuntimeError("Triton Error [CUDA]: invalid argument"),
    "allocation": torch.OutOfMemoryError("CUDA out of memory"),
}


def failing(error):
    """Every launch, compiled or interpreted, raises."""
    return mock.patch.object(launcher.Launch, "run", side_effect=error)


@pytest.fixture
def qkv(device):
    return Case(40, batch=2, dim=16).tensors(device)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("function", [attention, fused_mqa_kernel])
def test_a_fault_gives_one_warning_and_the_right_result(function, fault, qkv):
    q, k, v = qkv[0][:, -3:], *qkv[1:]
    with (
        failing(FAULTS[fault]) as launches,
        pytest.warns(FallbackWarning, match=type(FAULTS[fault]).__name__) as warned,
    ):
        results = [function(q, k, v, causal=True) for _ in range(3)]
    assert all(rel_error(out, exact_attention(q, k, v, causal=True)) < 1e-3 for out in results)
    assert sum(each.category is FallbackWarning for each in warned) == 1
    assert launches.call_count == (3 if fault == "allocation" else 1)


@pytest.mark.filterwarnings("ignore::fused_mqa.FallbackWarning")
@pytest.mark.parametrize("name", ["causal", "5 queries, 2 keys", "softcap", "two-sided window", "packed, unequal"])
def test_both_passes_fall_back_with_any_feature(name, device):
    with failing(FAULTS["launch"]):
        run_and_check(backward.CASES[name], device, "portable", {})
        backward.run_and_check(backward.CASES[name], device, None)


@pytest.mark.parametrize(("format", "error"), [(None, 1e-3), ("fp8", 0.06), ("int8", 0.015)])
def test_a_cache_stays_whole_when_attention_fails_after_the_append(format, error, qkv, device):
    q, k, v = qkv
    cache = KVCache(2, 40, 1, 16, dtype=q.dtype, device=device, format=format)
    cache.append(k[:, :39], v[:, :39])
    with (
        mock.patch("fused_mqa.decode.launch.scores_of", side_effect=FAULTS["launch"]),
        pytest.warns(FallbackWarning),
    ):
        out = cache.attend(q[:, 39:], k[:, 39:], v[:, 39:])
    assert cache.lengths.tolist() == [40, 40]
    assert rel_error(out, exact_attention(q[:, 39:], k, v)) < error


def test_the_fallback_can_be_turned_off_even_after_a_fault(qkv, monkeypatch):
    with failing(FAULTS["launch"]):
        with pytest.warns(FallbackWarning):
            attention(*qkv)
        monkeypatch.setenv("FUSED_MQA_FALLBACK", "0")
        with pytest.raises(RuntimeError, match="invalid argument"):
            attention(*qkv)


def test_one_threads_failure_turns_nothing_off_for_another(qkv):
    with ThreadPoolExecutor(1) as thread, failing(FAULTS["launch"]), pytest.warns(FallbackWarning):
        thread.submit(attention, *qkv).result()
    with mock.patch.object(pytorch, "run", side_effect=AssertionError("rerouted")):
        assert rel_error(attention(*qkv), exact_attention(*qkv)) < 1e-3


def test_a_callers_mistake_is_never_rerouted(qkv):
    with pytest.raises(UnsupportedError, match="block_k"):
        attention(*qkv, config=KernelConfig(block_k=48))


def test_flash_attn_version_3_sends_calls_to_fa3_and_on_from_there(qkv, monkeypatch):
    fake_fa3.install_as_fallback(monkeypatch)
    monkeypatch.setattr(pytorch, "attend_fused", after_fa3 := mock.Mock(wraps=pytorch.attend_fused))
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    with failing(AssertionError("ours ran")), warnings.catch_warnings(action="error", category=FallbackWarning):
        for function in (attention, fused_mqa_kernel):
            for softcap in (0.0, 2.0):
                out = function(*qkv, causal=True, softcap=softcap)
                assert rel_error(out, exact_attention(*qkv, causal=True, softcap=softcap)) < 1e-3
    assert [call.args[0].options.softcap for call in after_fa3.call_args_list] == [2.0, 2.0]


def test_without_fa3_that_variable_warns_and_goes_to_pytorch(qkv, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    monkeypatch.setattr(fa3, "installed", lambda: None)
    spy = mock.patch.object(pytorch, "torch_sdpa", wraps=pytorch.torch_sdpa)
    with spy as sdpa, pytest.warns(FallbackWarning, match="does not import"):
        assert rel_error(attention(*qkv, causal=True), exact_attention(*qkv, causal=True)) < 1e-3
    assert sdpa.call_count == 1


@pytest.mark.hopper
def test_the_real_fa3_takes_the_calls(qkv, monkeypatch, device):
    pytest.importorskip("flash_attn_interface")
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    q, k, v = Case(200, batch=2).tensors(device)
    exact, exact_lse = exact_attention(q, k, v, causal=True, return_softmax_lse=True)
    with mock.patch.object(reference, "_scores", None), mock.patch.object(pytorch, "torch_sdpa", None):
        out, lse = attention(q, k, v, causal=True, return_softmax_lse=True)
        last = fused_mqa_kernel(q[:, -1:], k.clone(), v.clone(), k[:, -1:], v[:, -1:], cache_seqlens=199, causal=True)
    assert max(rel_error(out, exact), rel_error(lse, exact_lse), rel_error(last, exact[:, -1:])) < 1e-3
