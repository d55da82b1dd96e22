"""What the docs of release 0.1.0 show, and the tuning tables that it wrote."""

import importlib
import inspect
import json
from unittest import mock

import pytest
import torch

import fused_mqa
from fused_mqa import explain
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
    names = [each.partition("=")[0] for each in _PREFILL.split()]
    keywords = {name: fused_mqa.attention.__kwdefaults__[name] for name in names}
    qkv, cu = Case(9).tensors(device), ints([0, 9])
    out = fused_mqa.attention_varlen(*(x[0] for x in qkv), cu, cu, 9, 9, **keywords)
    assert rel_error(out, exact_attention(*qkv)[0]) < 1e-3


_CU = torch.zeros(4, dtype=torch.int32)
# The query tokens, the options, and the call's key in a tuning table on an H100.
KEYS = [
    (
        3000,
        {"causal": True},
        "prefill hopper bfloat16 causal heads=32/8x128 batch=4 q=4096 k=4096",
    ),
    (
        3000,
        {"fp8": True, "qk_int8": True, "window_size": (9, 0), "cu_seqlens_q": _CU, "cu_seqlens_k": _CU},
        "prefill hopper bfloat16 int8 window packed heads=32/8x128 batch=4 q=128 k=256",
    ),
    (
        1,
        {"op": "decode", "page_table": _CU.view(4, 1)},
        "decode hopper bfloat16 paged heads=32/8x128 batch=4 q=1 k=4096",
    ),
    (
        3000,
        {"op": "decode"},
        "prefill hopper bfloat16 heads=32/8x128 batch=4 q=4096 k=4096",
    ),
]


@pytest.mark.parametrize(("q_len", "options", "key"), KEYS, ids=range(len(KEYS)))
def test_tuning_tables_of_format_1(q_len, options, key, tmp_path, monkeypatch):
    q, k = (torch.empty(3, length, heads, 128, dtype=torch.bfloat16) for length, heads in ((q_len, 32), (3000, 8)))
    if "cu_seqlens_q" in options:
        q, k, options = q[0], k[0], options | {"max_seqlen_q": 100, "max_seqlen_k": 200}
    with mock.patch.object(devices, "choose_path", return_value="hopper"):
        assert explain(q, k, k, **options).key == key
        table = {"format_version": 1, "gpu": None, "entries": {key: {"config": {"prefetch": 1}}}}
        (tmp_path / "table.json").write_text(json.dumps(table))
        monkeypatch.setenv("FUSED_MQA_TUNING", str(tmp_path / "table.json"))
        assert explain(q, k, k, **options).config.prefetch == 1
