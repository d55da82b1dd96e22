"""A program written for FA3 runs after changing its import."""

import inspect

import pytest
import torch

from fused_mqa import UnsupportedError, reference
from fused_mqa import flash_attn_interface as ours
from tests.fused_mqa.prefill.cases import Case, exact_attention, rel_error

E4M3 = torch.float8_e4m3fn
_DESCALES = "q_descale=None k_descale=None v_descale=None"
_PREFILL = (
    f"softmax_scale=None causal=False qv=None {_DESCALES} window_size=(-1,-1) attention_chunk=0 softcap=0.0 "
    "num_splits=1 pack_gqa=None deterministic=False sm_margin=0 return_attn_probs=False sinks=None"
)
PARAMETERS = {
    "flash_attn_func": f"q k v {_PREFILL}",
    "flash_attn_varlen_func": (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None seqused_k=None {_PREFILL}"
    ),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None {_DESCALES} softmax_scale=None causal=False window_size=(-1,-1) "
        "attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None "
        "sm_margin=0 return_softmax_lse=False sinks=None"
    ),
}


@pytest.fixture(params=["ours", pytest.param("FA3", marks=pytest.mark.hopper)])
def module(request):
    """Where FA3 is installed, it must pass the same tests."""
    return ours if request.param == "ours" else pytest.importorskip("flash_attn_interface")


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_parameters_their_order_and_their_defaults(name, module):
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    assert [str(each.replace(annotation=each.empty)).replace(" ", "") for each in parameters] == PARAMETERS[
        name
    ].split()
    assert all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)


def test_a_positional_scale_hints_and_a_window_as_a_tensor(module, device):
    qkv, hints = Case(40, 70).tensors(device), {"num_splits": 3, "pack_gqa": True, "sm_margin": 4}
    ignored = {"k_descale": torch.full((1, 1), 9.0, device=device)}
    window = torch.tensor([20, 5])
    out, lse = module.flash_attn_func(*qkv, 0.2, True, window_size=window, return_attn_probs=True, **hints, **ignored)
    exact = exact_attention(*qkv, softmax_scale=0.2, window_size=(20, 0), return_softmax_lse=True)
    assert max(map(rel_error, (out, lse), exact)) < 1e-3


def test_a_packed_batch_with_its_longest_length_as_a_tensor(module, ints, device):
    (q, k, v), cu, used = Case([30, 50]).tensors(device), ints([0, 30, 80]), ints([30, 41])
    longest = cu.diff().max()
    out, lse = module.flash_attn_varlen_func(
        q[0], k[0], v[0], cu, cu, longest, longest, None, used, return_attn_probs=True
    )
    exact, exact_lse = exact_attention(q[:, 30:], k[:, 30:71], v[:, 30:71], return_softmax_lse=True)
    assert max(rel_error(out[30:], exact[0]), rel_error(lse[:, 30:], exact_lse[0])) < 1e-3


def test_a_step_with_scheduler_metadata_and_rotary_seqlens_but_no_tables(module, draw, ints):
    q, (k, v), new, lengths = draw(2, 1, 8, 64), draw(2, 2, 256, 1, 64), draw(2, 1, 1, 64), ints([130, 130])
    metadata = module.get_scheduler_metadata(2, 1, 256, 8, 1, 64, lengths, q.dtype, max_seqlen_k_new=1)
    out, lse, _, _ = module.flash_attn_with_kvcache(
        q,
        k,
        v,
        new,
        new,
        cache_seqlens=lengths,
        rotary_seqlens=lengths,
        scheduler_metadata=metadata,
        return_softmax_lse=True,
    )
    assert torch.equal(k[:, 130:131], new)
    assert max(map(rel_error, (out, lse), exact_attention(q, k[:, :131], v[:, :131], return_softmax_lse=True))) < 1e-3


def test_e4m3_operands_with_descales(module, draw):
    q, k, v = (draw(1, 70, heads, 128, dtype=E4M3) for heads in (4, 1, 1))
    by = draw(3, 1, 1).float().abs() + 0.5
    out, _ = module.flash_attn_func(q, k, v, None, False, None, *by, return_attn_probs=True)
    assert out.dtype == torch.bfloat16
    assert rel_error(out, exact_attention(q.float() * by[0], k.float() * by[1], v.float() * by[2])) < 0.075


def test_e4m3_operands_may_require_a_gradient(module, draw):
    qkv = [draw(1, 20, heads, 128, dtype=E4M3).requires_grad_() for heads in (2, 1, 1)]
    out, _ = module.flash_attn_func(*qkv, return_attn_probs=True)
    assert rel_error(out.detach(), exact_attention(*(x.detach().float() for x in qkv))) < 0.075


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_combine_joins_splits_whose_lse_has_its_heads_last(dtype, draw):
    q, (k, v) = draw(2, 3, 4, 16).float(), draw(2, 2, 12, 4, 16).float()
    parts = [
        reference.attention(q, k[:, s], v[:, s], return_softmax_lse=True) for s in (slice(5), slice(5, 12), slice(0))
    ]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    exact, exact_lse = reference.attention(q, k, v, return_softmax_lse=True)
    out, lse = ours.flash_attn_combine(outs, lses.mT, out_dtype=dtype)
    torch.testing.assert_close((out, lse), (exact.to(dtype or torch.float32), exact_lse.mT))
    given = torch.empty_like(out)
    assert ours.flash_attn_combine(outs, lses.mT, given, dtype)[0] is given and torch.equal(given, out)
    with pytest.raises(ValueError, match="lse_partial"):
        ours.flash_attn_combine(outs, lses)
    with pytest.raises(ValueError, match="out must be"):
        ours.flash_attn_combine(outs, lses.mT, given[0])


def test_e4m3_rope_tables_with_an_e4m3_q(on_path, draw, ints):
    on_path(fp8=True)
    q, new, (k, v) = draw(1, 1, 8, 64, dtype=E4M3), draw(1, 1, 1, 64, dtype=E4M3), draw(2, 1, 16, 1, 64, dtype=E4M3)
    angles, position = draw(16, 16).float(), ints([9])
    cos, sin = angles.cos().to(E4M3), angles.sin().to(E4M3)
    out = ours.flash_attn_with_kvcache(q, k, v, new, new, None, cos, sin, position)
    rotated_q, rotated_k = (reference.rotate(x.float(), cos.float(), sin.float(), positions=position) for x in (q, new))
    assert torch.equal(k[:, 9:10].float(), rotated_k.to(E4M3).float())
    assert rel_error(out, exact_attention(rotated_q, k[:, :10], v[:, :10])) < 0.01


def test_pack_gqa_is_a_hint_even_where_heads_cannot_be_packed(device):
    qkv = Case(20, heads=3, dim=16).tensors(device)
    assert rel_error(ours.flash_attn_with_kvcache(*qkv, pack_gqa=True, num_splits=-1), exact_attention(*qkv)) < 1e-3


@pytest.mark.parametrize("function", PARAMETERS)
def test_sinks_chunks_and_packed_queries_are_passed_on(function, draw, ints):
    (q, k, v), cu = draw(3, 1, 9, 2, 16), ints([0, 9])
    options = {"sinks": draw(2), "attention_chunk": 4}
    arguments = (q[0], k[0], v[0], cu, cu, 9, 9) if "varlen" in function else (q, k, v)
    packing = {"cu_seqlens_q": cu, "max_seqlen_q": 9} if "kvcache" in function else {}
    out = getattr(ours, function)(q[0] if packing else arguments[0], *arguments[1:], **options, **packing)
    assert rel_error(out.view(q.shape), exact_attention(q, k, v, **options)) < 1e-3


@pytest.mark.parametrize("function", PARAMETERS)
def test_what_we_cannot_compute_is_refused_by_name(function, draw, ints):
    x, cu = draw(1, 4, 1, 16), ints([0, 4])
    arguments = (x[0], x[0], x[0], cu, cu, 4, 4) if "varlen" in function else (x, x, x)
    if "kvcache" not in function:
        with pytest.raises(UnsupportedError, match="qv"):
            getattr(ours, function)(*arguments, qv=x)
    with pytest.raises(UnsupportedError, match="head_dim is 32"):
        getattr(ours, function)(*arguments[:2], torch.cat([arguments[2]] * 2, -1), *arguments[3:])
