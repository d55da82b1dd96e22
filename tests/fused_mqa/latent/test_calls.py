"""The ways to call the latent kernels, and the calls that they refuse."""

import json
from dataclasses import replace

import pytest
import torch

from fused_mqa import KernelConfig, KVCache, UnsupportedError, explain, fused_mqa_kernel, reference
from fused_mqa.flash_attn_interface import flash_attn_with_kvcache
from tests.fused_mqa.latent.cases import CAUSAL, NARROW, SMS, Call, Case
from tests.offline import as_gpu

FEW_SMS = {"sm_margin": SMS - 2}


def test_the_reference_adds_qvs_scores_and_counts_its_columns(draw):
    q, qv, k, v = (draw(1, tokens, 1, dim).double() for tokens, dim in ((1, 8), (1, 24), (5, 8), (5, 24)))
    weights = ((k[0, :, 0] @ q[0, 0, 0] + v[0, :, 0] @ qv[0, 0, 0]) / 32**0.5).softmax(0)
    torch.testing.assert_close(reference.attention(q, k, v, qv=qv)[0, 0, 0], weights @ v[0, :, 0])


def test_fa3s_function_takes_qv(device, assert_rows_close):
    call = Call(Case((70, 9), tokens=2, form="qv", options=CAUSAL), device)
    call.check(flash_attn_with_kvcache(*call.tensors, **call.keywords)[:2], assert_rows_close)


def test_a_copy_of_v_is_not_taken_for_a_view(on_path, device, draw, assert_rows_close):
    """The two calls agree in every shape and stride."""
    q, (k, other) = draw(1, 1, 8, 576), draw(2, 1, 40, 1, 576)
    config = on_path()
    config = config if config and config.path == "portable" else None
    for v in (k[..., :512], other[..., :512]):
        out = fused_mqa_kernel(q, k, v, config=config, **FEW_SMS)
        assert_rows_close(out, reference.attention(q.double(), k.double(), v.double()))


def test_new_tokens_are_appended_to_a_latent_and_out_is_written(on_path, draw, ints, assert_rows_close):
    q, whole = draw(2, 2, 16, 576), draw(2, 72, 1, 576)
    cache, new, out = whole.clone(), whole[:, 63:65], q.new_empty(2, 2, 16, 512)
    cache[:, 63:] = torch.nan
    keywords = {"cache_seqlens": ints([63, 63]), "causal": True, "out": out, "config": on_path(), **FEW_SMS}
    assert fused_mqa_kernel(q, cache, cache[..., :512], new, new[..., :512], **keywords) is out
    assert torch.equal(cache[:, :65], whole[:, :65]) and cache[:, 65:].isnan().all()
    keys = whole[:, :65].double()
    assert_rows_close(out, reference.attention(q.double(), keys, keys[..., :512], causal=True))


def test_beside_qv_rope_turns_q_and_the_new_k_alone(on_path, draw, ints, assert_rows_close):
    q, qv, k, v = (draw(1, tokens, heads, dim) for tokens, heads in ((1, 16), (10, 1)) for dim in (64, 512))
    angles = draw(10, 32).float()
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    k_cache, v_cache = (torch.cat([x[:, :9], x[:, 9:] * torch.nan], 1) for x in (k, v))
    out = fused_mqa_kernel(q, k_cache, v_cache, k[:, 9:], v[:, 9:], qv=qv, cache_seqlens=9, config=on_path(), **tables,
                           **FEW_SMS)  # fmt: skip
    q, k[:, 9:] = (reference.rotate(x, *tables.values(), positions=ints([9])) for x in (q, k[:, 9:]))
    assert_rows_close(out, reference.attention(q.double(), k.double(), v.double(), qv=qv.double()))
    assert torch.equal(v_cache, v)


def test_a_kv_cache_may_be_512_wide(device, draw, assert_rows_close):
    q, (k, v) = draw(1, 1, 4, 512), draw(2, 1, 21, 1, 512)
    cache = KVCache(1, 32, 1, 512, dtype=q.dtype, device=device, page_size=16)
    cache.append(k[:, :20], v[:, :20])
    out = cache.attend(q, k[:, 20:], v[:, 20:], num_splits=1)
    assert_rows_close(out, reference.attention(q.double(), k.double(), v.double()))


@pytest.mark.parametrize("form", ["view", "qv"])
def test_torch_compile_keeps_the_call_whole(form, device):
    call = Call(Case((40,), form=form, sms=1), device)
    compiled = torch.compile(fused_mqa_kernel, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, *(f(*call.tensors, **call.keywords) for f in (compiled, fused_mqa_kernel))))


def test_a_tuning_table_is_followed(device, tmp_path, monkeypatch, fresh_plans):
    call = Call(Case((40,)), device)
    plan = explain(*call.tensors, op="decode", **call.keywords)
    gpu = torch.cuda.get_device_name() if device == "cuda" else None
    table = {"format_version": 1, "gpu": gpu, "entries": {plan.key: {"config": {"persistent": False}}}}
    (tmp_path / "table.json").write_text(json.dumps(table))
    monkeypatch.setenv("FUSED_MQA_TUNING", str(tmp_path / "table.json"))
    assert plan.key.startswith("latent") and plan.config.persistent
    assert explain(*call.tensors, op="decode", **call.keywords).config == replace(plan.config, persistent=False)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case((9,), form="own"), "neither a view"),
        (Case((9,), widths=NARROW, form="qv"), "widths"),
        (Case((9,), page_size=24), "pages"),
        (Case((9,), options={"window_size": (3, 0)}), "window"),
        (Case((9,), leftpad=(2,)), "cache_leftpad"),
        (Case((9,), options={"softcap": 3.0}), "softcap"),
        (Case((9,), options={"softmax_scale": 0.0}), "softmax_scale"),
    ],
)
def test_what_the_hopper_kernel_lacks_goes_to_the_portable_one_and_explain_says_so(case, cause):
    call = Call(case, "cpu")
    with as_gpu("hopper"):
        assert explain(*call.tensors, op="decode", **call.keywords).path == "portable"
        with pytest.raises(UnsupportedError, match=cause):
            explain(*call.tensors, op="decode", config=KernelConfig(path="hopper"), **call.keywords)


def test_new_tokens_are_rounded_into_an_e4m3_cache(on_path, device, draw, assert_rows_close):
    q, new = draw(2, 1, 8, 576), draw(2, 5, 1, 576)
    cache, descale = new.new_zeros(2, 64, 1, 576).to(torch.float8_e4m3fn), torch.full((2, 1), 0.25, device=device)
    keywords = {"cache_seqlens": 0, "k_descale": descale, "v_descale": descale, "config": on_path(fp8=True)}
    out = fused_mqa_kernel(q, cache, cache[..., :512], new, new[..., :512], **keywords)
    stored = (new.float() * 4).to(cache.dtype).double() / 4
    assert torch.equal(cache[:, :5].double() / 4, stored)
    assert_rows_close(out, reference.attention(q.double(), stored, stored[..., :512]))


def zeros(*shape, dtype=torch.float16):
    return torch.zeros((), dtype=dtype).expand(shape)


Q, K, QV = zeros(1, 1, 8, 576), zeros(1, 9, 1, 576), zeros(1, 1, 8, 512)
V, E4M3_K = K[..., :512], zeros(1, 9, 1, 576, dtype=torch.float8_e4m3fn)
ROPE = {"k": K[:, :1], "v": V[:, :1], "cache_seqlens": 3, "rotary_cos": zeros(9, 32), "rotary_sin": zeros(9, 32)}
REFUSED = {
    "up to 576": (zeros(1, 1, 8, 584), zeros(1, 9, 1, 584), V, {}),
    "the limit is 512": (Q, K, K, {}),
    "8 bits take only": (E4M3_K, E4M3_K, E4M3_K[..., :512], {}),
    "qv needs a float16": (Q[..., :64], E4M3_K[..., :64], E4M3_K[..., :512], {"qv": QV}),
    r"qv must have shape \[1, 1, 8, 512\]": (Q[..., :64], K[..., :64], V, {"qv": Q}),
    "qv is torch.bfloat16": (Q[..., :64], K[..., :64], V, {"qv": QV.bfloat16()}),
    "up to 128": (Q, K, V, {"qv": QV}),
    "up to 4096 sequences": (zeros(4097, 1, 8, 576), zeros(4097, 9, 1, 576), zeros(4097, 9, 1, 512), {}),
    "RoPE would turn": (Q, K, V, ROPE),
    "block_q of 16, 32 or 64": (Q, K, V, {"config": KernelConfig(block_q=128)}),
    "has pack_gqa=True": (Q, K, V, {"pack_gqa": False}),
    "has pingpong=False": (Q, K, V, {"config": KernelConfig(pingpong=True)}),
    "num_splits must be 0": (Q, K, V, {"config": KernelConfig(persistent=True), "num_splits": 2}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_an_error_names_its_cause(words):
    *tensors, keywords = REFUSED[words]
    with as_gpu("portable"), pytest.raises((ValueError, TypeError), match=words):
        fused_mqa_kernel(*tensors, **keywords)
