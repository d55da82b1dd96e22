"""A sweep finds a wrong mask at the shape that it times, where random inputs would hide it."""

import pytest

from tests.runner.in_process import measure, write_suite

SOURCE = """
from tests.gallery.mistaken import in_fp8, tiled
def tree(q, k, v, causal, cache_seqlens):
    rows, keys = q.shape[1], k.shape[1]
    seen = torch.ones(rows, keys, dtype=bool).tril(keys - rows)
    seen[3, -3] = False  # the second token is no parent of the last
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v).transpose(1, 2)
def with_bug(bug): return lambda q, k, v, **keywords: tiled(q, k, v, bug=bug, **keywords)
too_wide, too_narrow, ahead, newest = map(
    with_bug, ("window_too_wide", "window_too_narrow", "sees_the_next_key", "drops_the_newest_key")
)
def one_slot_more(q, k, v, cache_seqlens, **keywords):
    return tiled(q, k, v, cache_seqlens=(cache_seqlens + 1).clamp(max=4096), **keywords)
"""
WRONG = {
    "tree": ("op: decode, q_len: 4, kv_len: 32K", "query 3, head 0 misses key 32765"),
    "ahead": ("q_len: 64, kv_len: 4K", "which the case's mask hides"),
    "newest": ("op: decode, kv_len: 8K, page_size: 16, kv_dtype: e4m3", "misses key 8191"),
    "too_wide": ("op: step, requests: [{kv_len: 5K}, {q_len: 3, kv_len: 6K}], window: 4K", "mask hides"),
    "too_narrow": ("op: decode, kv_len: 8K, window: 4K, softcap: 30, inputs: outliers", "misses key 4095"),
    "one_slot_more": ("op: decode, kv_len: 4K, batch: 2, ragged: true", "mask hides"),
}


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("name", WRONG)
def test_a_mask_that_is_off_by_one_key_is_wrong(tmp_path, name, precision):
    keys, words = WRONG[name]
    kernels = {name: f"precision: {precision}", "in_fp8": "precision: fp8"}
    records = measure(write_suite(tmp_path, SOURCE, kernels, f"{keys}, dtype: bf16", "baseline: reference"))
    assert [record.status for record in records.values()] == ["ok", "wrong", "ok"]
    if precision == "fp8":  # in 16 bits, random inputs may show it first
        assert words.replace("head 0 ", "") in records[name].reason.replace("head 0 ", "").replace("head 1 ", "")


def test_a_wrong_mask_in_a_backward_pass_is_wrong(tmp_path):
    keys = "op: backward, q_len: 32, kv_len: 4K, window: 2K, dtype: bf16, head_dim: 64"
    records = measure(write_suite(tmp_path, SOURCE, dict.fromkeys(["too_wide", "tiled"], ""), keys))
    assert [record.status for record in records.values()] == ["ok", "wrong", "ok"]


def test_a_kernel_may_not_refuse_the_values_that_would_show_it_up(tmp_path):
    source = """
def shy(q, k, v, causal):
    if q.float().norm(dim=-1).mean() > 20:
        raise NotImplementedError("too large")
    return attention(q, k, v, causal=causal)
"""
    record = measure(write_suite(tmp_path, source, {"shy": ""}))["shy"]
    assert (record.status, record.reason) == ("wrong", "it refused other values of the same shape: too large")
