"""A case's own mask and scores, through a sweep and through `check`."""

from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from fabench.contenders import flex
from fabench.testing import assert_right
from tests.inputs.cases import small_inputs
from tests.runner.in_process import measure, write_suite

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "masks.py"
SOURCE = f"""
exec(open({str(EXAMPLES)!r}).read().replace("DOCUMENT = 1000", "DOCUMENT = 50"))
def by_head(b, h, q_idx, kv_idx): return (kv_idx % (h + b + 2) == 0) | (kv_idx < 130)
def squashed(score, b, h, q_idx, kv_idx): return score.tanh()
def numbers(b, h, q_idx, kv_idx): return kv_idx - q_idx
def needs_more(b, h, q_idx, kv_idx, offsets): return kv_idx <= q_idx
def plain(q, k, v, **keywords): return attention(q, k, v, causal=keywords["causal"])
def general(q, k, v, causal, mask_mod=None, score_mod=None):
    b, h, rows, keys = torch.meshgrid(*map(torch.arange, (len(q), q.shape[2], q.shape[1], k.shape[1])), indexing="ij")
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    scores = score_mod(scores, b, h, rows, keys) if score_mod else scores
    seen = (keys <= rows + k.shape[1] - q.shape[1]) | (not causal)
    seen = seen & mask_mod(b, h, rows, keys) if mask_mod else seen
    weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).to(q.dtype)
"""
CASES = {
    "documents": "seq_len: 300, mask: 'mine.py:documents'",
    "prefix": "seq_len: 150, causal: false, mask: 'mine.py:prefix_lm', score: 'mine.py:alibi'",
    "heads": "seq_len: 300, batch: 2, mask: 'mine.py:by_head'",
    "backward": "op: backward, seq_len: 70, mask: 'mine.py:documents', score: 'mine.py:alibi'",
    "packed": "seq_len: 200, batch: 3, ragged: true, mask: 'mine.py:documents', score: 'mine.py:alibi'",
    "tree": "op: decode, q_len: 7, kv_len: 300, batch: 2, ragged: true, mask: 'mine.py:tree', score: 'mine.py:alibi'",
    "step": "op: step, requests: [{kv_len: 40}, {q_len: 7, kv_len: 90}], mask: 'mine.py:tree'",
}


def sweep(tmp_path, keys, kernels=("plain",), peers="reference, flex, fused"):
    suite = write_suite(tmp_path, SOURCE, dict.fromkeys(kernels, ""), keys)
    workload = suite.workloads[0]
    workload = workload.model_copy(update={"kernels": (*workload.kernels, *peers.split(", "))})
    return measure(suite.model_copy(update={"workloads": (workload,)}))


@pytest.fixture(autouse=True)
def flex_is_not_compiled(monkeypatch):
    monkeypatch.setattr(flex, "compiled", lambda function, autotune: function)


@pytest.mark.parametrize("name", CASES)
def test_peers_follow_them_and_a_kernel_that_does_not_is_never_ok(tmp_path, name):
    is_dense = name in ("documents", "prefix", "heads", "backward")
    records = sweep(tmp_path, CASES[name], ["plain", "general"] if is_dense else ["general"])
    expected = {"sdpa": "ok", "reference": "ok", "flex": "ok", "fused": "unsupported"}
    expected |= {"plain": "wrong", "general": "ok"} if is_dense else {"general": "unsupported"}
    expected |= {"flex": "unsupported"} if name in ("step", "backward") else {}
    expected |= {"reference": "unsupported"} if name == "backward" else {}
    assert {kernel: record.status for kernel, record in records.items()} == expected


def test_flops_count_the_keys_that_are_seen(tmp_path):
    record = sweep(tmp_path, CASES["documents"], peers="reference")["sdpa"]
    assert record.tflops * record.latency_us * 1e6 == pytest.approx(4 * 16 * 2 * 6 * (50 * 51 / 2))


def test_sdpa_takes_only_scores_that_add(tmp_path):
    records = sweep(tmp_path, "seq_len: 40, score: 'mine.py:squashed'", ["general"], "reference, flex")
    assert [record.status for record in records.values()] == ["unsupported", "ok", "ok", "ok"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("numbers", "not true or false"), ("needs_more", "requires offsets"), ("tre", "did you mean 'tree'")],
)
def test_a_mask_that_is_none_says_why(tmp_path, name, words):
    records = sweep(tmp_path, f"seq_len: 40, mask: 'mine.py:{name}'", peers="reference")
    assert all(record.status != "ok" and words in record.reason for record in records.values())


@pytest.fixture
def functions():
    exec("from fused_mqa.reference import attention\n" + SOURCE, found := {})
    return found


def test_flex_gets_the_blocks_that_pytorch_would_find(functions):
    from dataclasses import replace

    from fabench.inputs.mods import Mod, Mods

    inputs = replace(small_inputs(seq_len=640, batch=2), mods=Mods(Mod("mask", functions["by_head"], "by_head")))
    ours = flex.block_mask(inputs)
    theirs = create_block_mask(ours.mask_mod, 2, 4, 640, 640, device="cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks) and ours.full_kv_num_blocks.any()


def test_check_plants_its_keys_at_the_edges_of_the_mask(functions):
    def mask(b, h, q_idx, kv_idx, width=0):
        return (kv_idx < 20_000) | (kv_idx >= 21_000 - width)

    def kernel(width):
        return lambda q, k, v, causal: functions["general"](q, k, v, causal, lambda *at: mask(*at, width))

    options = {"mask": mask, "only": "long/q=4,", "dtype": "bf16", "device": "cpu"}
    assert assert_right(kernel(0), **options).statuses["ok"] == 2
    with torch.no_grad(), pytest.raises(AssertionError, match="is off by"):
        assert_right(kernel(1), **options)
