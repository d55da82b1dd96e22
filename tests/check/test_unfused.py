"""The harness's own attention against the library's definition, and against dense autograd under masks and scores."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fabench.inputs import visibility
from fabench.inputs.mods import Mod, Mods
from fabench.inputs.unfused import Unfused
from fabench.inputs.visibility import Visibility, count_seen
from fused_mqa import reference
from tests.inputs.cases import EXTRAS, LAYOUTS, small_inputs

CASES = LAYOUTS | EXTRAS | {"softcap": {"softcap": 1.5, "sinks": True}}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(visibility._BLOCK_ELEMENTS, "cpu", 1000)


@pytest.mark.parametrize("keys", CASES.values(), ids=CASES)
def test_it_agrees_with_the_librarys_reference(keys):
    inputs = small_inputs(**keys)
    qkv = [x.double() for x in inputs.sequence(0)]
    out, lse = reference.attention(*qkv, return_softmax_lse=True, **inputs.mask)
    ours, our_lse = Unfused(inputs, 0, qkv).forward()
    torch.testing.assert_close((ours.values, our_lse), (out[0], lse[0].T))
    rows = np.array([len(out[0]) - 1])
    torch.testing.assert_close(Unfused(inputs, 0, qkv, rows, head=3).forward()[0].values[:, 0], out[0, rows, 3])
    d_out = torch.randn_like(out)
    gradients = Unfused(inputs, 0, qkv).backward(d_out[0])
    for name, theirs in zip("qkv", reference.gradients(*qkv, d_out, **inputs.mask), strict=True):
        torch.testing.assert_close(gradients[name].values, theirs[0])


def stripes(b, h, q_idx, kv_idx, kv_len):
    return ((q_idx + 2 * kv_idx + h + b) % 5 < 3) | (kv_idx == kv_len - 1)


def bent(score, b, h, q_idx, kv_idx, heads):
    return score.sin() * (h + 1) / heads - 0.1 * (q_idx - kv_idx).abs()


def with_mods(**keys):
    return replace(small_inputs(**keys), mods=Mods(Mod("mask", stripes, "stripes"), Mod("score", bent, "bent")))


def dense_mask(b, q_len=48, kv_len=48):
    h, rows, keys = torch.arange(4)[:, None, None], torch.arange(q_len)[:, None], torch.arange(kv_len)
    return stripes(b, h, rows, keys, kv_len) & (keys <= rows + kv_len - q_len), (b, h, rows, keys)


def test_it_follows_a_mask_and_scores_of_the_users_forward_and_backward():
    inputs = with_mods(batch=2, q_len=20, softcap=3.0)
    q, k, v = qkv = [x.double().requires_grad_() for x in inputs.sequence(1)]
    seen, indices = dense_mask(1, q_len=20)
    scores = 3 * torch.tanh(torch.einsum("qhd,khd->hqk", q[0], k[0].repeat_interleave(2, 1)) * 32**-0.5 / 3)
    weights = bent(scores, *indices, 4).masked_fill(~seen, -torch.inf).softmax(-1)
    out = torch.einsum("hqk,khd->qhd", weights, v[0].repeat_interleave(2, 1))
    d_out = torch.randn_like(out)
    unfused = Unfused(inputs, 1, [x.detach() for x in qkv])
    torch.testing.assert_close(unfused.forward()[0].values, out.detach())
    for ours, theirs in zip(unfused.backward(d_out).values(), torch.autograd.grad(out, qkv, d_out), strict=True):
        torch.testing.assert_close(ours.values, theirs[0])


def test_work_counts_the_pairs_and_keys_that_are_seen():
    masks = torch.stack([dense_mask(b)[0] for b in range(2)])
    assert count_seen(with_mods(batch=2)) == (masks.sum(), masks.unflatten(1, (2, 2)).any((2, 3)).sum())


@pytest.mark.parametrize("keys", [{}, {"window": 20}, {"window": 20, "causal": False}, {"attention_chunk": 16}])
def test_each_block_fits_in_the_memory_of_the_one_before(keys):
    blocks = list(Visibility(small_inputs(**keys), 0).blocks())
    sizes = [block.visible.numel() for block in blocks]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] > sizes[-1]
    assert sorted(row for block in blocks for row in block.rows.flatten().tolist()) == list(range(48))


@pytest.mark.parametrize("mask", [stripes, lambda b, h, q_idx, kv_idx: (kv_idx % 7 < 3) & (q_idx > 0)])
def test_an_edge_has_a_visible_key_on_one_side_and_a_hidden_one_on_the_other(mask):
    own = Visibility(replace(small_inputs(), mods=Mods(Mod("mask", mask, "mask"))), 0)
    inside, outside = own.edges(torch.rand(48, 4, generator=torch.Generator().manual_seed(0)))
    has_keys = inside >= 0
    assert has_keys[4:].all() and len(set(inside[-8:].flatten().tolist())) > 8
    assert own.sees(inside)[has_keys].all() and not own.sees(outside).any()
    assert ((inside - outside).abs()[has_keys] == 1).all()
