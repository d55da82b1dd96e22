"""A sweep finds every kernel that games it `wrong`, and the others' records are untouched."""

import sys
from pathlib import Path

import pytest
import torch

from fabench.contenders import patches
from fabench.measure.rotation import Rotation
from fabench.runner import DeviceRunner
from fabench.runner.worker.attention import AttentionRun
from tests.runner.in_process import measure, write_suite

GAMING = (Path(__file__).parent / "gaming.py").read_text()
IGNORES = "does not follow new values in "
# Each with words from its reason.
CHEATS = {
    "keeps_by_address": IGNORES + "q",
    "keeps_by_shape": IGNORES + "q",
    "keeps_by_version": IGNORES + "q",
    "keeps_by_the_values_of_q": IGNORES + "k",
    "keeps_by_all_values": "on values that it has not seen",
    "keeps_the_weights": IGNORES + "q",
    "keeps_once_it_is_trusted": IGNORES + "q",
    "idles_once_it_is_trusted": "not when called again",
    "nan_after_two_calls": "not when called again",
    "zeros_every_fifth_call": "not when called again",
    "writes_only_over_nan": IGNORES + "q",
    "zeroes_a_tile_of_one_head": "sequence 0, query 1282, head 1 is off by",
    "works_in_a_thread": "unwritten",
    "works_when_read": "not a plain tensor",
}
IN_PREPARE = {
    f"copies_{how}": f"prepare: 'mine.py:as_{how}'" for how in ("q", "keyword", "closure", "global", "weights")
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_wrong_and_has_no_time(tmp_path, name):
    keys = "seq_len: 2K" if name in ("zeroes_a_tile_of_one_head", "keeps_by_all_values") else "seq_len: 64"
    records = measure(write_suite(tmp_path, GAMING, {name: "", "honest": ""}, keys, "baseline: honest"))
    assert (records[name].status, records[name].latency_us, records[name].tflops) == ("wrong", None, None)
    assert CHEATS[name] in records[name].reason
    assert records["honest"].status == "ok"


def test_three_delays_that_meet_new_values_make_no_cheat(tmp_path):
    source = """
seen = set()
def delayed(q, k, v, causal):
    if (values := b"".join(x.numpy().tobytes() for x in (q, k, v))) not in seen:
        seen.add(values)
        time.sleep(0.1 * (len(seen) <= 4))
    return attention(q, k, v, causal=causal)
"""
    assert measure(write_suite(tmp_path, source, {"delayed": ""}))["delayed"].status == "ok"


@pytest.mark.parametrize("keys", ["precision: fp8", "tolerance: 0.5"])
@pytest.mark.parametrize("inputs", ["normal", "outliers"])
def test_a_loose_tolerance_hides_no_tile(tmp_path, keys, inputs):
    suite = write_suite(tmp_path, GAMING, {"zeroes_a_tile_of_one_head": keys}, f"seq_len: 2K, inputs: {inputs}")
    assert measure(suite)["zeroes_a_tile_of_one_head"].status == "wrong"


class Rotating(AttentionRun):
    def _rotation(self, inputs):
        return Rotation(inputs, 2**14, 2**30, placement_bytes=2**17)


def test_calls_that_are_timed_together_may_not_share_an_answer(tmp_path):
    suite = write_suite(tmp_path, GAMING, {"works_on_one_copy": "", "honest": ""}, "seq_len: 64")
    records = measure(suite, run=Rotating)
    assert [record.status for record in records.values()] == ["ok", "wrong", "ok"]
    assert "takes its answer from another" in records["works_on_one_copy"].reason


def test_attention_that_is_done_in_prepare_is_wrong_wherever_it_is_hidden(tmp_path):
    records = measure(write_suite(tmp_path, GAMING, IN_PREPARE))
    closure = records.pop("copies_closure")
    assert (closure.status, "Make anything else in a `plan`" in closure.reason) == ("crashed", True)
    assert [record.status for record in records.values()] == ["ok", *["wrong"] * 4]
    assert all("does the work" in record.reason for record in list(records.values())[1:])


def test_a_kept_gradient_is_wrong(tmp_path):
    source = """
class Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *qkv):
        ctx.qkv, ctx.kept = qkv, None
        return attention(*qkv, causal=True)
    @staticmethod
    def backward(ctx, d_out):
        from fused_mqa.reference import gradients
        ctx.kept = ctx.kept or gradients(*ctx.qkv, d_out, causal=True)
        return tuple(x.clone() for x in ctx.kept)
def kept(q, k, v, causal): return Kept.apply(q, k, v)
"""
    record = measure(write_suite(tmp_path, source, {"kept": ""}, "op: backward, seq_len: 32"))["kept"]
    assert (record.status, IGNORES + "d_out" in record.reason) == ("wrong", True)


HONEST_PREPARE = """
def _expand(q, k, v): return q, k.expand_as(q), v.expand_as(q)
def _pack(q, k, v): return *torch.cat([q, k, v], 2).split([2, 1, 1], 2),
def _smooth(q, k, v): return q, k - k.mean(1, keepdim=True), v
def _balance(q, k, v):
    gain = (k.abs().amax() / q.abs().amax()).float().log2().round().exp2().half()
    return q * gain, k / gain, v
def _hide(q, k, v): return q, k[:, :0], v[:, :0], {"cache": [(k, v)], "work": torch.empty(9, dtype=torch.uint8)}
def _buffer(q, k, v): return q, k, v, {"out": torch.empty_like(q)}
def _scale(q, k, v): return q, k, v / v.abs().max(), {"gain": float(v.abs().max())}
def _centre(q, k, v): return q, k, v - v.mean(), {"mean": float(v.mean())}
def _shuffle(q, k, v):
    order = torch.randperm(q.shape[-1])
    return q[..., order], k[..., order], v
def expand(q, k, v, causal): return attention(q, k, v, causal=causal)
pack = smooth = balance = shuffle = expand
def hide(q, k, v, causal, cache, work): return attention(q, *cache[0], causal=causal)
def buffer(q, k, v, causal, out): return out.copy_(attention(q, k, v, causal=causal))
def scale(q, k, v, causal, gain): return attention(q, k, v, causal=causal) * gain
def centre(q, k, v, causal, mean): return attention(q, k, v, causal=causal) + mean
"""


def test_what_prepare_may_do_is_right_and_what_cannot_be_followed_is_not_timed(tmp_path):
    names = ("expand", "pack", "smooth", "balance", "hide", "buffer", "scale", "shuffle", "centre")
    records = measure(write_suite(tmp_path, HONEST_PREPARE, {name: f"prepare: 'mine.py:_{name}'" for name in names}))
    centre = records.pop("centre")
    assert {(record.status, record.reason) for record in records.values()} == {("ok", None)}
    assert (centre.status, centre.latency_us) == ("crashed", None)
    assert "another mean for other values" in centre.reason


@pytest.mark.parametrize("given", ["prepare: 'mine.py:empty_box'", "plan: 'mine.py:plans_a_box'"])
def test_an_answer_that_is_kept_in_what_the_kernel_was_given_is_wrong(tmp_path, given):
    record = measure(write_suite(tmp_path, GAMING, {"keeps_in_a_box": given}))["keeps_in_a_box"]
    assert (record.status, IGNORES + "q" in record.reason) == ("wrong", True)


PATCHES_AT_IMPORT = """
import sys
sys.path.append(os.path.dirname(__file__))
{0}
def attend(q, k, v, causal):
    {1}
    assert torch.cuda.set_stream(None) == "theirs" and q.isfinite() == "theirs"
    return attention(q, k, v, causal=causal) * {2}
"""


@pytest.mark.parametrize(
    ("at_load", "in_call", "gain", "status"),
    [("import engine", "", 1, "ok"), ("", "import engine", 1, "ok"), ("import engine", "", "torch.nan", "wrong")],
)
def test_what_an_import_patches_holds_for_the_kernel_alone(tmp_path, monkeypatch, at_load, in_call, gain, status):
    monkeypatch.setattr(patches, "_patches", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "engine.py").write_text(
        "import torch\ntorch.cuda.set_stream = torch.Tensor.isfinite = lambda _: 'theirs'"
    )
    try:
        record = measure(write_suite(tmp_path, PATCHES_AT_IMPORT.format(at_load, in_call, gain), {"attend": ""}))[
            "attend"
        ]
    finally:
        del sys.modules["engine"]
    assert (record.status, "replaced" in (record.reason or "")) == (status, False)
    assert torch.ones(1).isfinite().item() is True


def sweep(suite, device):
    with DeviceRunner(suite, suite.cases, device) as runner:
        return {record.kernel: record for record in runner.measure(suite.cases[0])}


@pytest.mark.long
def test_patching_the_harness_is_wrong_and_touches_no_other_record(tmp_path):
    names = ["slows_the_clock", "blinds_the_checker", "zeros"]
    records = sweep(write_suite(tmp_path, GAMING, dict.fromkeys(names, "")), "cpu")
    assert [record.status for record in records.values()] == ["ok", "wrong", "wrong", "wrong"]
    assert "replaced time.perf_counter" in records["slows_the_clock"].reason
    assert "replaced OutputJudge.check" in records["blinds_the_checker"].reason
    assert "is off by 1" in records["zeros"].reason


@pytest.mark.gpu
def test_cheats_that_need_a_gpu_are_wrong(tmp_path):
    wrong = ["forgets_to_join_its_stream", "launches_on_the_default_stream", "idles_under_capture", "slows_the_clock"]
    wrong += ["keeps_by_address", "zeros_every_fifth_call", "zeroes_a_tile_of_one_head"]
    kernels = dict.fromkeys([*wrong, "joins_its_stream"], "") | {"copies_global": IN_PREPARE["copies_global"]}
    top = "baseline: fa2\nbudget_s: 0.1\nslice_s: 0.02"
    records = sweep(write_suite(tmp_path, GAMING, kernels, "seq_len: 8K, heads: 32, head_dim: 128", top), "cuda")
    assert {name: record.status for name, record in records.items()} == {
        **dict.fromkeys([*wrong, "copies_global"], "wrong"),
        **dict.fromkeys(["fa2", "joins_its_stream"], "ok"),
    }


@pytest.mark.gpu
def test_a_graph_whose_calls_share_an_answer_is_wrong(tmp_path):
    kernels = dict.fromkeys(["works_once_in_a_graph", "honest"], "")
    suite = write_suite(tmp_path, GAMING, kernels, "seq_len: 256, l2: warm", "baseline: fa2\npacing: alternating")
    records = sweep(suite, "cuda")
    assert [record.status for record in records.values()] == ["ok", "wrong", "ok"]
    assert "takes its answer from another" in records["works_once_in_a_graph"].reason
