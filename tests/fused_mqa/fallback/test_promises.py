"""A call that FLASH_ATTN_VERSION=3 sends to FA3 must give what our own kernels promise, where FA3 alone would not."""

from unittest import mock

import pytest
import torch

from fused_mqa import KVCache, attention, attention_varlen, fused_mqa_kernel, reference
from fused_mqa.fallback import pytorch
from tests import fake_fa3
from tests.fused_mqa.backward.test_results import gradients_of
from tests.fused_mqa.prefill.cases import LAYOUTS, Case, exact_attention, rel_error


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.hopper)], autouse=True)
def rerouted(request, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    if request.param == "real":
        pytest.importorskip("flash_attn_interface")
    else:
        fake_fa3.install_as_fallback(monkeypatch)
    return request.param


@pytest.fixture
def only_fa3(monkeypatch):
    monkeypatch.setattr(pytorch, "_attend", mock.Mock(side_effect=AssertionError("FA3 did not take the call")))
    monkeypatch.setattr(pytorch, "attend_fused", lambda problem: None)


def test_a_full_cache_gets_no_new_token(only_fa3, draw, ints):
    q, (k, v), new = draw(2, 1, 4, 128), draw(2, 2, 16, 1, 128), draw(2, 1, 1, 128)
    expected_k, expected_v = k.clone(), v.clone()
    expected_k[1, 3] = expected_v[1, 3] = new[1, 0]
    out = fused_mqa_kernel(q, k, v, new, new, cache_seqlens=ints([16, 3]))
    assert torch.equal(k, expected_k) and torch.equal(v, expected_v)
    assert out[0].isnan().all() and rel_error(out[1:], exact_attention(q[1:], k[1:, :4], v[1:, :4])) < 1e-3


def test_lengths_and_padding_are_held_to_the_cache(only_fa3, draw, ints):
    q, (k, v) = draw(3, 1, 4, 128), draw(2, 4, 16, 1, 128)
    lengths = {"cache_seqlens": ints([2**31 - 1, -5, 4]), "cache_leftpad": ints([-3, 0, 9])}
    out, lse = fused_mqa_kernel(q, k, v, **lengths, return_softmax_lse=True)
    assert rel_error(out[:1], exact_attention(q[:1], k[:1], v[:1])) < 1e-3
    assert not out[1:].any() and (lse[1:] == -torch.inf).all()


def test_unused_slots_may_hold_nan(draw, ints):
    q, (k, v) = draw(1, 1, 4, 128), draw(2, 1, 256, 1, 128)
    k[:, 20:] = v[:, 20:] = torch.nan
    assert (
        rel_error(fused_mqa_kernel(q, k, v, cache_seqlens=ints([20])), exact_attention(q, k[:, :20], v[:, :20])) < 1e-3
    )


def test_a_kv_cache_keeps_its_lengths_and_flags(only_fa3, draw, device, monkeypatch):
    cache, (k, v), q = (
        KVCache(2, 10, 1, 128, dtype=torch.float16, device=device, page_size=16),
        draw(2, 2, 10, 1, 128),
        draw(2, 1, 4, 128),
    )
    cache.append(k, v, counts=[10, 4])
    monkeypatch.setattr(cache, "_capturing", lambda: True)
    out = cache.attend(q, k[:, 4:5], v[:, 4:5])
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([10, 5], [True, False])
    assert rel_error(out[1:], exact_attention(q[1:], k[1:, :5], v[1:, :5])) < 1e-3


@pytest.mark.parametrize("function", [attention, fused_mqa_kernel])
def test_any_layout(function, only_fa3, device):
    qkv = Case(5, 40).tensors(device)
    rows_132_apart = lambda x: torch.nn.functional.pad(x, (0, 4))[..., :128]  # noqa: E731
    for layout in (rows_132_apart, *LAYOUTS.values()):
        assert rel_error(function(*map(layout, qkv), causal=True), exact_attention(*qkv, causal=True)) < 1e-3


def test_max_seqlen_is_only_a_hint(only_fa3, ints, device):
    qkv, cu = Case(512).tensors(device), ints([0, 512])
    out = attention_varlen(*(x[0] for x in qkv), cu, cu, 128, 128, window_size=(200, 0))
    assert rel_error(out, exact_attention(*qkv, window_size=(200, 0))[0]) < 1e-3


def test_rows_of_no_sequence_and_offsets_past_the_end(only_fa3, ints, device):
    (q, k, v), given = Case(64).tensors(device), torch.full((64, 4, 128), torch.nan, dtype=torch.float16, device=device)
    layout = ints([4, 20, 40]), ints([0, 30, 999]), 20, 34
    out, lse = attention_varlen(q[0], k[0], v[0], *layout, seqused_q=ints([10, 99]), return_softmax_lse=True, out=given)
    assert out is given
    for queries, keys in ((slice(4, 14), slice(0, 30)), (slice(20, 40), slice(30, 64))):
        assert rel_error(out[queries], exact_attention(q[:, queries], k[:, keys], v[:, keys])[0]) < 1e-3
    unowned = [*range(4), *range(14, 20), *range(40, 64)]
    assert not out[unowned].any() and (lse[:, unowned] == -torch.inf).all()


def test_a_nan_reaches_its_own_sequence_only(ints, device):
    (q, k, v), cu = Case(80).tensors(device), ints([0, 30, 80])
    v[0, 31] = torch.nan
    out = attention_varlen(q[0], k[0], v[0], cu, cu, 50, 50)
    assert rel_error(out[:30], exact_attention(q[:, :30], k[:, :30], v[:, :30])[0]) < 1e-3


def test_gradients_of_rows_of_no_sequence_are_zero(ints, device):
    qkv, cu = Case(64).tensors(device), ints([0, 40])
    ours = gradients_of(lambda *x: attention_varlen(*(y[0] for y in x), cu, cu, 40, 40)[None], qkv, qkv[0])
    exact = gradients_of(reference.attention, [x[:, :40].double() for x in qkv], qkv[0][:, :40])
    assert all(rel_error(x[:, :40], y) < 2e-3 and not x[:, 40:].any() for x, y in zip(ours, exact, strict=True))


def test_e4m3_operands(draw):
    qkv, descale = [draw(1, 70, heads, 128, dtype=torch.float8_e4m3fn) for heads in (4, 1, 1)], draw(1, 1).float()
    out = attention(*qkv, v_descale=descale)
    assert out.dtype == torch.bfloat16 and rel_error(out, exact_attention(*qkv) * descale) < 0.075


@pytest.mark.gpu
def test_a_graph_can_hold_a_step(rerouted, only_fa3, draw, ints):
    if rerouted != "real":
        pytest.skip("the stand-in reads the lengths on the host")
    q, (k, v), new, lengths = draw(1, 1, 4, 128), draw(2, 1, 16, 1, 128), draw(1, 1, 1, 128), ints([3])
    fused_mqa_kernel(q, k, v, new, new, cache_seqlens=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fused_mqa_kernel(q, k, v, new, new, cache_seqlens=lengths)
    lengths += 6
    graph.replay()
    assert torch.equal(k[:, 9:10], new) and rel_error(out, exact_attention(q, k[:, :10], v[:, :10])) < 1e-3
