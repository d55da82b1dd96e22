"""A call that reuses an earlier one's launches must give what it would have given alone."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from fused_mqa import attention, attention_varlen, fused_mqa_kernel
from fused_mqa.call import checks
from fused_mqa.dispatch import plan_cache
from fused_mqa.dispatch.planner import Planner
from tests.fused_mqa.prefill.cases import (
    LAYOUTS,
    PATHS,
    PRECISIONS,
    Case,
    config_for,
    exact_attention,
    offsets,
    rel_error,
)

pytestmark = pytest.mark.usefixtures("fresh_plans")


def calls(device, seed, **options):
    """Calls of one shape that each differ from another in one thing. The seed changes only addresses and values."""
    qkv = Case(24, heads=2, dim=64).tensors(device, seed)
    table = qkv[1][0, :, 0, :32].contiguous()
    tables = {"rotary_cos": table.cos(), "rotary_sin": table.sin()}
    changes = [{}, {"causal": True}, {"softmax_scale": 0.5}, {"return_softmax_lse": True}, tables]
    changes += [{**tables, "rotary_interleaved": False}, {**tables, "rotary_cos": LAYOUTS["misaligned"](table.cos())}]
    for change in changes:
        yield lambda change=change: attention(*qkv, **options, **change)
    for name in ("heads first", "misaligned"):
        yield lambda name=name: attention(*map(LAYOUTS[name], qkv), **options)
    for lengths in ([4 + seed, 20 - seed], [8, 8 + seed, 8 - seed]):
        cu = offsets(lengths, device)
        yield lambda cu=cu: attention_varlen(*(x[0] for x in qkv), cu, cu, 24, 24, **options)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
def test_kept_launches_give_the_bits_of_fresh_ones(precision, path, device):
    options = {"config": config_for(path), **precision}
    for call in calls(device, 0, **options):
        call()
    with mock.patch.object(Planner, "bind", side_effect=AssertionError("planned again")):
        reused = [call() for call in calls(device, 1, **options)]
    for call, result in zip(calls(device, 1, **options), reused, strict=True):
        plan_cache.clear()
        torch.testing.assert_close(result, call(), rtol=0, atol=0)


@pytest.mark.parametrize(("function", "options"), [(attention, {}), (attention, {"fp8": True}), (fused_mqa_kernel, {})])
def test_nothing_kept_holds_a_tensor(function, options, device):
    qkv = Case(4).tensors(device)
    watched = [weakref.ref(x) for x in (*qkv, function(*qkv, **options))]
    del qkv
    gc.collect()
    assert all(ref() is None for ref in watched)


@pytest.mark.parametrize("function", [attention, fused_mqa_kernel])
def test_a_new_length_needs_no_new_variant_but_is_checked(function, device):
    q, k, v = Case(3, 40).tensors(device)
    function(q, k, v)
    with mock.patch.object(checks, "check_static", side_effect=AssertionError("checked again")):
        for length in (1, 17):
            qkv = q[:, :2], k[:, :length], v[:, :length]
            assert rel_error(function(*qkv), exact_attention(*qkv)) < 1e-3
        with pytest.raises(ValueError, match="has shape"):
            function(q, k, v[:, :9])


@pytest.mark.parametrize(
    ("name", "valid", "equal"),
    [("num_splits", 2, 2.0), ("sm_margin", 1, True), ("window_size", (2, 0), (2.0, 0)), ("cache_seqlens", 2, 2.0)],
)
def test_an_equal_option_of_another_type_is_checked_as_in_a_first_call(name, valid, equal, device):
    qkv = Case(1, 8).tensors(device)
    fused_mqa_kernel(*qkv, **{name: valid})
    with pytest.raises(ValueError, match=name):
        fused_mqa_kernel(*qkv, **{name: equal})


@pytest.mark.parametrize("function", [attention, fused_mqa_kernel])
def test_an_option_that_changes_in_place_is_read_anew(function, device):
    qkv, causal, window, side = Case(4).tensors(device), torch.tensor(False), [-1, -1], torch.tensor(-1)
    for options in ({"causal": causal}, {"window_size": window}, {"window_size": (-1, side)}):
        function(*qkv, **options)
    causal.fill_(True), side.fill_(0), window.__setitem__(1, 0)
    for options in ({"causal": causal}, {"window_size": window}, {"window_size": (-1, side)}):
        assert rel_error(function(*qkv, **options), exact_attention(*qkv, causal=True)) < 1e-3


def test_a_full_cache_evicts_its_oldest_entry(monkeypatch, without_triton):
    monkeypatch.setattr(plan_cache, "_MAX_VARIANTS", 2)
    monkeypatch.setattr(plan_cache, "_MAX_CALLS", 2)
    q, k, v = Case(4).tensors("cpu")
    for scale in (1.0, 2.0, 3.0):
        for length in (1, 2, 3):
            attention(q[:, :length], k, v, softmax_scale=scale)
    assert [(variant.options.softmax_scale, len(variant.calls)) for variant in plan_cache._variants.values()] == [
        (2, 2),
        (3, 2),
    ]
    with mock.patch.object(Planner, "bind", autospec=True, side_effect=Planner.bind) as bind:
        for length in (3, 2, 1):
            attention(q[:, :length], k, v, softmax_scale=3.0)
    assert bind.call_count == 1
