"""What one case's records say about kernels that are right, wrong or unable."""

import pytest

from fabench.results import MIN_ROUNDS
from tests.runner.in_process import measure, write_suite

RIGHT = "def right(q, k, v, causal): return attention(q, k, v, causal=causal)\n"


def test_a_right_kernel_gets_every_figure_that_a_cpu_can_give(tmp_path):
    records = measure(write_suite(tmp_path, RIGHT, {"right": ""}))
    record = records["right"]
    assert (record.status, record.reason, record.timing, record.path) == ("ok", None, "wall", "mine.py:right")
    assert len(record.samples_us) == len(records["sdpa"].samples_us) == MIN_ROUNDS
    assert record.speedup_low <= record.speedup <= record.speedup_high
    assert record.tflops * record.latency_us * 1e6 == pytest.approx(4 * 16 * 2 * (32 * 33 / 2))
    assert record.effective_gbps * record.latency_us * 1e3 == pytest.approx(2 * 32 * 16 * (2 + 2 + 1 + 1))
    assert 0 < record.rel_error < 1e-3
    assert 2**-8 <= record.tolerance < 0.01
    assert record.measured_outlier_share == 0
    assert record.peak_mib is record.gpu_util_pct is record.sm_clock_mhz is record.quant_error is None
    assert records["sdpa"].config == "grouping=enable_gqa mask=is_causal"


FAULTS = {
    "writes nothing": ("return torch.empty_like(q)", "wrong", "unwritten"),
    "skips a row": (
        "out = q.new_empty(q.shape); out[:, 1:] = right(q, k, v, causal)[:, 1:]; return out",
        "wrong",
        "unwritten",
    ),
    "changes its inputs": (
        "out = right(q, k, v, causal); v[0, -1, 0, 0] += 1; return out",
        "wrong",
        "changed its inputs: v",
    ),
    "answers in place": ("return q.copy_(right(q, k, v, causal))", "wrong", "changed its inputs: q"),
    "spoils inputs and raises": ("k.zero_(); raise KeyError('tile')", "crashed", "KeyError: 'tile' (mine.py:"),
    "remembers its answer": ("return vars(bad).setdefault('out', right(q, k, v, causal))", "wrong", "called again"),
    "ignores the mask": ("return attention(q, k, v)", "wrong", "is off by"),
    "returns nothing": ("pass", "wrong", "NoneType"),
    "calls sys.exit": ("raise SystemExit(0)", "crashed", "SystemExit"),
    "runs out of memory": ("return torch.empty(2**60, dtype=torch.uint8)", "oom", "allocate"),
    "declines": ("raise NotImplementedError('no causal mask')", "unsupported", "no causal mask"),
    "fails while timed": (
        "bad.calls = getattr(bad, 'calls', 0) + 1; assert bad.calls < 5; return right(q, k, v, causal)",
        "crashed",
        "AssertionError",
    ),
}


@pytest.mark.parametrize(("body", "status", "words"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_costs_its_own_record_only(tmp_path, body, status, words):
    source = RIGHT + f"def bad(q, k, v, causal): {body}\nafter = right"
    records = measure(write_suite(tmp_path, source, {"right": "", "bad": "", "after": ""}))
    bad = records.pop("bad")
    assert (bad.status, bad.speedup, bad.latency_us) == (status, None, None)
    assert words in bad.reason
    assert {(record.status, len(record.samples_us)) for record in records.values()} == {("ok", MIN_ROUNDS)}
    assert records["after"].rel_error == records["right"].rel_error


def test_a_wrong_baseline_gives_nobody_a_speedup(tmp_path):
    source = RIGHT + "def bad(q, k, v, causal): return q * 0"
    records = measure(write_suite(tmp_path, source, {"bad": "", "right": ""}, top="baseline: bad"))
    assert records["bad"].worst_row_error == 1
    assert (records["right"].status, records["right"].speedup) == ("ok", None)


def test_a_right_answer_may_be_a_view_of_an_input(tmp_path):
    suite = write_suite(tmp_path, "def one(q, k, v, causal): return v.expand_as(q)", {"one": ""}, "seq_len: 1")
    assert measure(suite)["one"].status == "ok"


def test_a_kernel_may_run_in_inference_mode(tmp_path):
    assert measure(write_suite(tmp_path, "@torch.inference_mode()\n" + RIGHT, {"right": ""}))["right"].status == "ok"


def test_args_prepare_precision_and_tolerance_reach_the_kernel(tmp_path):
    source = """
def to_fp8(q, k, v):
    return q.mul_(2), k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn), {"gain": 0.5}
def loose(q, k, v, causal, gain, lse):
    return attention(q * gain, k.half(), v.half(), causal=causal, return_softmax_lse=lse)
strict = sixteen = loose
"""
    keys = "args: {lse: true}, prepare: 'mine.py:to_fp8'"
    kernels = {
        "loose": f"{keys}, precision: fp8",
        "strict": f"{keys}, precision: fp8, tolerance: 0.001",
        "sixteen": keys,
    }
    records = measure(write_suite(tmp_path, source, kernels))
    assert [records[name].status for name in ("sdpa", *kernels)] == ["ok", "ok", "wrong", "wrong"]
    loose = records["loose"]
    assert (loose.precision, loose.preparation, loose.config) == ("fp8", "excluded", "lse=True")
    assert loose.effective_gbps * loose.latency_us * 1e3 == pytest.approx(32 * 16 * (4 + 4 + 1 + 1))


def test_a_keyword_that_the_function_lacks_makes_the_case_unsupported(tmp_path):
    record = measure(write_suite(tmp_path, RIGHT, {"right": ""}, "seq_len: 32, window: 4"))["right"]
    assert record.status == "unsupported"
    assert "needs window_size" in record.reason


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("def atend(q, k, v): pass", "unavailable", "did you mean 'atend'"),
        ("import no_such_library", "unavailable", "no_such_library"),
        ("attend = 3", "unavailable", "not a function"),
        ("def attend(:", "crashed", "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_loaded_says_why(tmp_path, source, status, words):
    records = measure(write_suite(tmp_path, source, {"attend": ""}))
    assert (records["sdpa"].status, records["attend"].status) == ("ok", status)
    assert words in records["attend"].reason


@pytest.mark.parametrize(
    ("keys", "status"),
    [("seq_len: 32, inputs: {file: absent.safetensors}", "unavailable"), ("seq_len: 1024K, batch: 1024K", "oom")],
)
def test_inputs_that_cannot_be_made_cost_the_case_only(tmp_path, keys, status):
    records = measure(write_suite(tmp_path, RIGHT, {"right": ""}, keys))
    assert [record.status for record in records.values()] == [status, status]
