"""`op: sparse`, from a suite's keys to a verdict on a user's kernel."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from fabench.errors import SuiteError
from fabench.inputs.chosen import chosen_keys
from fabench.inputs.generate import make_inputs
from fabench.inputs.visibility import count_seen
from fabench.inputs.work import Lengths, work_of
from fabench.suite import parse_suite
from fabench.testing import assert_right
from fused_mqa import reference
from tests.runner.in_process import measure, write_suite

CPU = torch.device("cpu")
KERNELS = """
from fused_mqa.reference import sparse_attention

def right(q, k, v, **keywords):
    return sparse_attention(q, k, head_dim_v=v.shape[-1], **keywords)

def short(q, k, v, indices, **keywords):
    return right(q, k, v, indices=indices[:, :-1], **keywords)

def one_cache(q, k, v, extra_cache, **keywords):
    return right(q, k, v, extra_cache=k, **keywords)

def flat(q, k, v):
    return q, k.flatten(0, 1)[:, None], v

def dense(q, k, v, cache_seqlens, page_table, causal):
    return q
"""
STEP = "[{q_len: 40, kv_len: 300}, {kv_len: 70, count: 2}, {q_len: 2, kv_len: 5}]"
V32 = {
    **{"model_type": "deepseek_v32", "num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128},
    **{"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"index_topk": 1024, "index_n_heads": 64, "index_head_dim": 128},
}


def suite_of(keys, path=None):
    return parse_suite(f"baseline: reference\nworkloads: [{{kernels: [fused], {keys}}}]", *[path] * bool(path))


def test_the_defaults_are_deepseeks_head():
    (case,), (narrow,) = (suite_of(f"op: sparse, kv_len: 4K, {keys}").cases for keys in ("", "head_dim: 512"))
    assert (case.head_dim, case.v_dim, case.latent, case.page_size, case.topk) == (576, 512, True, 64, 2048)
    assert (case.q_len, case.dtype, case.causal, narrow.v_dim) == (1, "bf16", True, 512)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("op: decode, topk: 8", "topk has no effect: it needs `op: sparse`"),
        ("op: sparse, window: 8", "window: a sparse case has window=none"),
        ("op: sparse, kv_heads: 2", "kv_heads: a sparse case has kv_heads=1"),
        ("op: sparse, overlap: 1.5", "a share from 0 to 1"),
        ("op: sparse, topk: 2000000", "at most 1,048,576 keys"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(SuiteError, match=re.escape(message)):
        suite_of(f"kv_len: 64, {keys}")


@pytest.mark.parametrize("overlap", [0, 0.8, 1])
def test_neighbours_share_keys_as_asked(overlap):
    (case,) = suite_of(f"op: sparse, q_len: 16, kv_len: 16K, topk: 256, overlap: {overlap}").cases
    rows = [set(row) for row in chosen_keys(case, 0, Lengths(16, 16384), CPU).tolist()]
    assert all(len(row) == 256 and min(row) >= 0 and max(row) <= 16368 + n for n, row in enumerate(rows))
    assert sum(len(a & b) for a, b in pairwise(rows)) / 15 / 256 == pytest.approx(overlap, abs=0.03)


def test_the_work_counts_chosen_keys():
    suite = suite_of("op: sparse, heads: 2, q_len: 6, kv_len: 8, topk: 4, extra_topk: 1")
    inputs = make_inputs(suite, case := suite.cases[0], CPU)
    own, extra = inputs.keywords["indices"], inputs.keywords["extra_indices"]
    slots = torch.cat([own[own >= 0], extra[extra >= 0] + 64])
    work = work_of(case, seen=count_seen(inputs))
    assert len(slots) == 3 + 4 + 4 * 5 and work.flops == work_of(case).flops == 2 * (576 + 512) * 2 * len(slots)
    assert work.input_bytes == 2 * 576 * (6 * 2 + len(slots.unique())) + 4 * 6 * 5


@pytest.mark.parametrize("lengths", ["batch: 2, q_len: 3, kv_len: 300, ragged: true", f"requests: {STEP}"])
def test_a_sweep_tells_right_kernels_from_wrong_ones(lengths, tmp_path):
    keys = f"op: sparse, {lengths}, topk: 20, extra_topk: 9, sinks: true"
    kernels = dict.fromkeys(("right", "short", "one_cache", "dense"), "")
    kernels["right"] = "prepare: 'mine.py:flat'"
    records = measure(write_suite(tmp_path, KERNELS, kernels, keys, "baseline: reference"))
    statuses = {"reference": "ok", "right": "ok", "short": "wrong", "one_cache": "wrong", "dense": "unsupported"}
    assert {name: record.status for name, record in records.items()} == statuses


@pytest.mark.long
def test_each_format_is_timed_and_a_dense_peer_declines():
    suite = parse_suite(
        "baseline: fused\n"
        "kernels: {four: {use: fused-fp8, cache_bytes: 288}, wide: {use: fused-fp8, cache_bytes: 656}}\n"
        "workloads: [{op: sparse, heads: 2, head_dim: 512, kv_len: 64, topk: 9,"
        " kernels: [fused-fp8, four, wide, sdpa]}]"
    )
    records = measure(suite)
    assert [records[name].status for name in ("wide", "sdpa")] == ["unsupported"] * 2
    assert records["fused"].rel_error < 5e-3 < records["fused-fp8"].rel_error < 0.06 < records["four"].rel_error
    assert max(records[name].kernel_error for name in ("fused-fp8", "four")) < 5e-3


@pytest.mark.parametrize(
    ("feature", "spoil"),
    [
        ("holes", lambda k, indices: (k, indices.clamp(min=0))),
        ("list-lengths", lambda k, indices: (k, indices[:, : max(1, indices.shape[1] // 64 * 64)])),
        ("unused-slots", lambda k, indices: (k + 0 * k.sum(1, keepdim=True), indices)),
    ],
)
def test_check_finds_a_mistake_with_the_lists(feature, spoil):
    def kernel(spoil):
        return lambda q, k, v, indices: reference.sparse_attention(q, *spoil(k, indices))

    options = {"op": "sparse", "dtype": "bf16", "only": f"/{feature}/", "device": "cpu"}
    assert_right(kernel(lambda *same: same), **options)
    with pytest.raises(AssertionError, match=r"off by|NaN|not finite"):
        assert_right(kernel(spoil), **options)


@pytest.mark.parametrize(("op", "q_len"), [("prefill", 4096), ("decode", 1), ("step", 1), ("sparse", 1)])
def test_a_config_with_chosen_keys_gives_sparse_cases(op, q_len, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V32))
    (case,) = suite_of(f"config: config.json, tp: 8, op: {op}, kv_len: 4K, overlap: 0.5", tmp_path / "s.yaml").cases
    assert (case.op, case.q_len, case.heads, case.head_dim, case.v_dim) == ("sparse", q_len, 16, 576, 512)
    assert (case.topk, case.overlap) == (1024, 0.5)
    with pytest.raises(SuiteError, match="chosen keys, for which there is no backward pass"):
        suite_of("config: config.json, op: backward, kv_len: 4K", tmp_path / "s.yaml")


def test_the_requests_of_a_step_hold_only_their_own_pages_and_choose_their_own_keys():
    suite = suite_of(f"op: sparse, heads: 2, topk: 20, requests: {STEP}")
    inputs = make_inputs(suite, suite.cases[0], CPU)
    assert inputs.q.shape == (44, 2, 576) and len(inputs.k) == 5 + 2 + 2 + 1 + 1
    for indices, pages in zip(
        inputs.keywords["indices"].split([40, 1, 1, 2]), inputs.layout["page_table"], strict=True
    ):
        assert torch.isin(indices[indices >= 0] // 64, pages).all()
    assert (inputs.keywords["indices"] >= 0).sum(1).tolist() == [20] * 42 + [4, 5]


@pytest.mark.parametrize(
    ("heads", "q_len", "bound"), [(16, 1, "memory"), (128, 1, "compute"), (16, 8, "memory"), (16, 512, "compute")]
)
def test_requests_have_the_bound_of_an_equal_batch(heads, q_len, bound):
    one = f"q_len: {q_len}, kv_len: 16K"
    forms = f"batch: 32, {one}", f"requests: [{{count: 32, {one}}}]"
    assert [suite_of(f"op: sparse, heads: {heads}, {form}").cases[0].bound for form in forms] == [bound] * 2


@pytest.mark.parametrize("sampling", ["simple", "stratified"])
def test_a_trace_gives_sparse_steps(sampling, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V32))
    keys = f"config: config.json, trace: mix, steps: 6, sampling: {sampling}"
    cases = suite_of(f"op: step, tp: 8, {keys}", tmp_path / "s.yaml").cases
    assert {(case.op, case.heads, case.topk, case.page_size) for case in cases} == {("sparse", 16, 1024, 64)}
    assert all(case.requests and case.weight >= 61 for case in cases)
    with pytest.raises(SuiteError, match="trace has no effect: it needs `op: step`"):
        suite_of(f"op: decode, {keys}", tmp_path / "s.yaml")


@pytest.mark.long
@pytest.mark.parametrize(("name", "heads"), [("DeepseekV32Config", 128), ("GlmMoeDsaConfig", 64)])
def test_the_configs_that_transformers_saves(name, heads, tmp_path):
    getattr(pytest.importorskip("transformers"), name)().save_pretrained(tmp_path)
    (case,) = suite_of("config: config.json, op: decode, kv_len: 4K", tmp_path / "s.yaml").cases
    assert (case.op, case.heads, case.head_dim, case.v_dim, case.topk) == ("sparse", heads, 576, 512, 2048)


@pytest.mark.long
def test_the_manuals_examples():
    page, names = (Path(__file__).parents[2] / "docs/sparse.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["out"].shape == (2, 16, 512) and names["out"].isfinite().all()
    assert len(parse_suite(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]).cases) == 2
