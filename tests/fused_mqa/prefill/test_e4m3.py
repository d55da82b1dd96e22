"""Prefill from operands that the caller has rounded already."""

import pytest
import torch

from fused_mqa import UnsupportedError, attention, attention_varlen
from tests.fused_mqa.prefill.cases import FP8_KERNEL_ERROR, LAYOUTS, PATHS, Case, config_for, exact_attention, rel_error

E4M3 = torch.float8_e4m3fn
on_every_path = pytest.mark.parametrize("path", PATHS)


def operands(case, sequences, device):
    """q, k and v, their descales, and a function that gives a sequence's true values."""
    qkv = [(x * 30).to(E4M3) for x in case.tensors(device)]
    descales = (
        0.5 + torch.rand(3, sequences, case.kv_heads, generator=torch.Generator().manual_seed(1)).to(device)
    ) / 30

    def true(b, index):
        return [
            x[index].double() * by[b].repeat_interleave(x.shape[2] // case.kv_heads)[:, None]
            for x, by in zip(qkv, descales, strict=True)
        ]

    return qkv, dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)), true


def check(out, lse, qkv):
    exact, exact_lse = exact_attention(*qkv, causal=True, return_softmax_lse=True)
    assert out.dtype == torch.bfloat16 and rel_error(out, exact) <= FP8_KERNEL_ERROR
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.15, rtol=0)


@on_every_path
@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (72, 40)])
def test_a_batch(dim, v_dim, path, device):
    qkv, descales, true = operands(Case(40, 150, batch=2, heads=8, kv_heads=2, dim=dim, v_dim=v_dim), 2, device)
    options = {"causal": True, "return_softmax_lse": True, "config": config_for(path), **descales}
    out, lse = attention(*qkv, **options)
    for b in range(2):
        check(out[b, None], lse[b, None], true(b, slice(b, b + 1)))
    if dim == 128:
        for name in ("heads first", "misaligned"):
            assert torch.equal(attention(*map(LAYOUTS[name], qkv), **options)[0], out)


@on_every_path
def test_a_packed_batch(path, ints, device):
    (qkv, descales, true), cu = operands(Case([140, 0, 30]), 3, device), ints([0, 140, 140, 170])
    options = {"causal": True, "return_softmax_lse": True, "config": config_for(path), **descales}
    out, lse = attention_varlen(*(x[0] for x in qkv), cu, cu, 140, 140, **options)
    for b, rows in ((0, slice(0, 140)), (2, slice(140, 170))):
        check(out[None, rows], lse[None, :, rows], true(b, (slice(None), rows)))


@on_every_path
def test_values_are_not_rounded_again_and_a_missing_descale_is_one(path, draw):
    q, k, v = (draw(1, 1, heads, 128, dtype=E4M3) for heads in (4, 1, 1))
    out, _ = attention(q, k, v, return_softmax_lse=True, config=config_for(path))
    assert torch.equal(out, v.bfloat16().expand_as(out))


def test_the_reference_path(without_triton):
    qkv, descales, true = operands(Case(5, 9, batch=2, kv_heads=2), 2, "cpu")
    assert rel_error(attention(*qkv, **descales)[1:], exact_attention(*true(1, slice(1, 2)))) < 4e-3


def test_errors_name_the_argument(draw):
    x, table = draw(1, 4, 1, 16, dtype=E4M3), draw(4, 8)
    for changes, kind, message in [
        ({"q": x.half()}, TypeError, "k is torch.float8_e4m3fn"),
        ({"k_descale": table}, ValueError, r"k_descale must be float32 \[1, 1\]"),
        ({"qk_int8": True, "fp8": True}, ValueError, "qk_int8"),
        ({"rotary_cos": table, "rotary_sin": table}, UnsupportedError, "rotary_cos"),
    ]:
        with pytest.raises(kind, match=message):
            attention(**{"q": x, "k": x, "v": x, **changes})
