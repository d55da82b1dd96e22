"""What release 0.1.0 offered, which programs rely on. It may grow, but nothing here may change."""

import importlib
import inspect
import json
from unittest import mock

import pytest
import torch

import fused_mqa
from fused_mqa import KernelConfig, explain, reference
from fused_mqa.common import devices
from tests.fused_mqa.prefill.cases import Case, exact_attention, rel_error

_MASK = "causal=False softmax_scale=None window_size=(-1,-1) softcap=0.0"
_ROPE = "rotary_cos=None rotary_sin=None rotary_interleaved=True"
_ROTATION = "incoherent=True seed=42 iterations=1"
_RESULTS = "return_softmax_lse=False config=None"
_PREFILL = f"{_MASK} {_ROPE} {_ROTATION} {_RESULTS} fp8=False qk_int8=False deterministic=False"
# Each name's positional parameters in their order, and its keywords.
SIGNATURES = {
    "attention": ("q k v", _PREFILL),
    "attention_varlen": ("q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k", ""),
    "fused_mqa_kernel": (
        "q k_cache v_cache k=None v=None",
        f"{_MASK} {_ROPE} {_RESULTS} cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None "
        "rotary_seqlens=None q_descale=None k_descale=None v_descale=None num_splits=0 pack_gqa=None sm_margin=0",
    ),
    "explain": ("q k v", "op='prefill'"),
    "choose_precision": ("q k v", "tolerance rows=64 seed=42"),
    "round_trip": ("q k v", f"{_ROTATION} qk_int8=False softcap=0.0"),
    "scaled_dot_product_attention": (
        "query key value attn_mask=None dropout_p=0.0 is_causal=False",
        "scale=None enable_gqa=False",
    ),
    "use_for_sdpa": ("", ""),
    "Choice": ("options error meets_tolerance reason errors", ""),
    "Plan": ("path config details=() key=''", ""),
    "KernelConfig": (
        "block_q=None block_k=None prefetch=None num_warpgroups=None pingpong=None persistent=None pack_gqa=None "
        "path=None block_v=None",
        "",
    ),
    "KVCache": ("batch max_len kv_heads head_dim", f"dtype device fp8=False page_size=None {_ROTATION}"),
    "KVCache.append": ("self k v", f"counts=None {_ROPE}"),
    "KVCache.attend": ("self q k=None v=None", f"{_MASK} {_ROPE} {_RESULTS} cache_leftpad=None num_splits=0"),
    "KVCache.explain": ("self q k=None v=None", ""),
    "KVCache.truncate": ("self lengths", ""),
    "KVCache.read": ("self index", ""),
    "reference.attention": ("q k v", f"{_MASK} return_softmax_lse=False rows=None"),
    "reference.gradients": ("q k v d_out d_lse=None", _MASK),
    "reference.rotate": ("x cos sin interleaved=True positions=None", ""),
    "integrations.transformers_cache.FusedCache": ("config max_len", "fp8=False"),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    if "transformers" in name:
        importlib.import_module("fused_mqa.integrations.transformers_cache")
    target = fused_mqa
    for part in name.split("."):
        target = getattr(target, part)
    parameters = inspect.signature(target).parameters.values()
    spelled = {str(each.replace(annotation=each.empty)).replace(" ", ""): each for each in parameters}
    positional, keywords = (part.split() for part in SIGNATURES[name])
    gained = ["format=None"] if name.endswith("FusedCache") else []
    assert [text for text, each in spelled.items() if each.kind is each.POSITIONAL_OR_KEYWORD] == positional + gained
    assert set(keywords) <= spelled.keys()
    added = [each for text, each in spelled.items() if text not in positional + keywords]
    assert all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in added)


def test_other_names_and_the_keywords_of_a_packed_batch(ints, device):
    assert issubclass(fused_mqa.UnsupportedError, ValueError) and issubclass(fused_mqa.FallbackWarning, RuntimeWarning)
    assert (fused_mqa.config.Plan, fused_mqa.config.KernelConfig) == (fused_mqa.Plan, KernelConfig)
    assert fused_mqa.kv_cache.KVCache is fused_mqa.KVCache and "flash_attn_interface" in fused_mqa.fallback.FA3_MODULES
    names = [each.partition("=")[0] for each in _PREFILL.split()]
    keywords = {name: fused_mqa.attention.__kwdefaults__[name] for name in names}
    qkv, cu = Case(9).tensors(device), ints([0, 9])
    out = fused_mqa.attention_varlen(*(x[0] for x in qkv), cu, cu, 9, 9, **keywords)
    assert rel_error(out, exact_attention(*qkv)[0]) < 1e-3


_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_q, Tensor? cu_k, Tensor? cos, Tensor? sin, SymInt max_q, SymInt max_k, "
    "float scale, SymInt left, SymInt right, float softcap, bool interleaved, int[] rounding, int[] config, "
    "bool deterministic"
)
_STEP = (
    "Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, "
    "Tensor? cache_leftpad, Tensor? page_table, Tensor? rotary_seqlens, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, SymInt? length, float? softmax_scale, bool causal, SymInt[] window_size, float softcap, "
    "bool rotary_interleaved, int num_splits, bool? pack_gqa, int sm_margin, bool return_softmax_lse, int[] config"
)
_UPSTREAM = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
SCHEMAS = {
    "attention": f"({_PROBLEM}, bool want_lse) -> (Tensor, Tensor)",
    "attention_backward": f"({_PROBLEM}, {_UPSTREAM}) -> (Tensor, Tensor, Tensor)",
    "decode": f"(Tensor q, Tensor k_cache, Tensor v_cache, {_STEP}) -> (Tensor, Tensor)",
    "append_decode": f"(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_STEP}) -> (Tensor, Tensor)",
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_operator_schemas(name):
    released = torch._C.parse_schema(f"fused_mqa::{name}{SCHEMAS[name]}")
    assert getattr(torch.ops.fused_mqa, name).default._schema.is_backward_compatible_with(released)


def test_operators_take_their_arguments_in_the_same_sense(device):
    q, k, v = (x.requires_grad_() for x in Case(9).tensors(device))
    out, lse = torch.ops.fused_mqa.attention(q, k, v, *[None] * 4, 9, 9, 0.3, 4, 0, 0.0, False, [], [], False, True)
    mask = {"softmax_scale": 0.3, "window_size": (4, 0)}
    assert max(map(rel_error, (out, lse), exact_attention(q, k, v, **mask, return_softmax_lse=True))) < 1e-3
    exact = reference.gradients(*(x.detach().double() for x in (q, k, v, out)), **mask)
    assert max(map(rel_error, torch.autograd.grad(out, (q, k, v), out.detach()), exact)) < 2e-3
    q, k, v = (x.detach() for x in (q, k, v))
    out, _ = torch.ops.fused_mqa.decode(q, k, v, *[None] * 12, 7, 0.3, True, [4, -1], 0.0, True, 0, None, 0, False, [])
    assert rel_error(out, exact_attention(q, k[:, :7], v[:, :7], **mask)) < 1e-3


_HOPPER = "pingpong=True persistent=True pack_gqa=True"
_CU = torch.zeros(4, dtype=torch.int32)
# The query tokens, the options, and what `explain` gives on an H100: the key in a tuning table, and the description.
PLANS = [
    (
        3000,
        {"causal": True},
        "prefill hopper bfloat16 causal heads=32/8x128 batch=4 q=4096 k=4096",
        f"block_q=128 block_k=128 prefetch=2 num_warpgroups=2 {_HOPPER}",
    ),
    (
        3000,
        {"fp8": True, "qk_int8": True, "window_size": (9, 0), "cu_seqlens_q": _CU, "cu_seqlens_k": _CU},
        "prefill hopper bfloat16 int8 window packed heads=32/8x128 batch=4 q=128 k=256",
        f"block_q=128 block_k=128 prefetch=4 num_warpgroups=2 {_HOPPER} qk=int8 iterations=1",
    ),
    (
        1,
        {"op": "decode", "page_table": _CU.view(4, 1)},
        "decode hopper bfloat16 paged heads=32/8x128 batch=4 q=1 k=4096",
        "block_q=16 block_k=128 prefetch=2 num_warpgroups=1 persistent=True pack_gqa=True workers=16",
    ),
    (
        3000,
        {"op": "decode"},
        "prefill hopper bfloat16 heads=32/8x128 batch=4 q=4096 k=4096",
        f"block_q=128 block_k=128 prefetch=2 num_warpgroups=2 {_HOPPER} kernel=prefill",
    ),
]


@pytest.mark.parametrize(("q_len", "options", "key", "description"), PLANS, ids=range(len(PLANS)))
def test_plans_and_tuning_tables_of_format_1(q_len, options, key, description, tmp_path, monkeypatch):
    q, k = (torch.empty(3, length, heads, 128, dtype=torch.bfloat16) for length, heads in ((q_len, 32), (3000, 8)))
    if "cu_seqlens_q" in options:
        q, k, options = q[0], k[0], options | {"max_seqlen_q": 100, "max_seqlen_k": 200}
    with mock.patch.object(devices, "choose_path", return_value="hopper"):
        plan = explain(q, k, k, **options)
        assert (plan.key, plan.describe()) == (key, description)
        table = {"format_version": 1, "gpu": None, "entries": {key: {"config": {"prefetch": 1}}}}
        (tmp_path / "table.json").write_text(json.dumps(table))
        monkeypatch.setenv("FUSED_MQA_TUNING", str(tmp_path / "table.json"))
        assert explain(q, k, k, **options).config.prefetch == 1
