"""Every option and tensor has one row, and whatever does not list it refuses it."""

import inspect

import pytest
import torch

import fused_mqa
from fused_mqa import KVCache, UnsupportedError, attention, fused_mqa_kernel, reference
from fused_mqa.api import prefill_problem
from fused_mqa.backward import launch as backward
from fused_mqa.call import features
from fused_mqa.decode import launch as decode
from fused_mqa.fallback import fa3, pytorch
from fused_mqa.latent import tiling as latent
from fused_mqa.prefill import launch as prefill

ROWS = features.OPTIONS | features.TENSORS
NOT_FEATURES = {"q", "k", "v", "k_cache", "v_cache", "out", "max_seqlen_q", "max_seqlen_k", "options"}


def parameters(*functions):
    return {name: x.default for function in functions for name, x in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize(
    ("call", "functions"), [("prefill", (attention, fused_mqa.attention_varlen)), ("decode", (fused_mqa_kernel,))]
)
def test_the_entry_points_take_the_rows_with_their_defaults(call, functions):
    taken = parameters(*functions)
    assert taken.keys() - NOT_FEATURES == {name for name, row in ROWS.items() if call in row.calls} - NOT_FEATURES
    assert all(taken[name] == x for name, x in features.Options._field_defaults.items() if name in taken)


def test_whatever_weighs_keys_reaches_the_reference_and_a_kv_cache():
    assert set(features.WEIGHING) <= parameters(reference.attention).keys() & parameters(KVCache.attend).keys()


def test_each_list_names_only_features():
    lists = [x.SUPPORTS for x in (prefill, decode, latent, backward, fa3, pytorch)] + [latent.HOPPER_SUPPORTS]
    assert set().union(*lists) <= {*ROWS, "e4m3", "format", "head_dim_v"}


def trained(q, k, v, **options):
    attention(q.requires_grad_(), k, v, **options).sum().backward()


@pytest.mark.parametrize(
    ("kernel", "function", "width"),
    [
        (prefill, attention, 64),
        (decode, fused_mqa_kernel, 64),
        (latent, fused_mqa_kernel, 576),
        (backward, trained, 64),
    ],
)
def test_a_kernel_refuses_what_it_does_not_list(kernel, function, width, monkeypatch, fresh_plans, draw):
    monkeypatch.setattr(kernel, "SUPPORTS", kernel.SUPPORTS - {"attention_chunk"})
    q, k = draw(1, 1, 2, width), draw(1, 8, 1, width)
    with pytest.raises(UnsupportedError, match="does not support attention_chunk"):
        function(q, k, k[..., :512], attention_chunk=4)


def test_pytorchs_own_kernels_get_only_what_they_list():
    qkv = torch.randn(3, 1, 8, 1, 64).half()
    assert pytorch.attend_fused(prefill_problem(*qkv, causal=True)) is not None
    for unlisted in ({"attention_chunk": 4}, {"softcap": 1.0}, {"sinks": torch.zeros(1)}, {"return_softmax_lse": True}):
        assert pytorch.attend_fused(prefill_problem(*qkv, causal=True, **unlisted)) is None
