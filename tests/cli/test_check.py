"""`fabench check` as a user runs it."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

KERNELS = """
import os, time
from fused_mqa.reference import attention
def ignores_softcap(q, k, v, causal, softcap=0.0):
    return attention(q, k, v, causal=causal)
def declines(q, k, v, **keywords):
    raise NotImplementedError("[nothing]")
def hangs(q, k, v, causal):
    time.sleep(600 * (q.shape[1] == 2))
    return attention(q, k, v, causal=causal)
def exits(q, k, v, causal):
    return os._exit(7) if q.shape[1] == 2 else attention(q, k, v, causal=causal)
def heads_first(q, k, v):
    return q.transpose(1, 2), k, v
def prepared(q, k, v, causal):
    return attention(q.transpose(1, 2), k, v, causal=causal)
"""


@pytest.fixture
def check(fabench):
    Path("my kernels.py").write_text(KERNELS)
    return lambda name, *flags: fabench("check", f"my kernels.py:{name}", "--device", "cpu", *flags)


def test_a_failure_comes_with_a_line_that_reproduces_it_and_with_junit(check, fabench):
    result = check("ignores_softcap", "--only", "/soft", "--dtype", "bf16", "--seed", 3, "--out", "out")
    assert result.exit_code == 1
    assert "WRONG: prefill, softcap" in result.output and "softmax_scale" in result.output
    [failure] = json.loads(Path("out/check.json").read_text())["failures"]
    assert failure["reproduce"] in result.output
    again = fabench(*shlex.split(failure["reproduce"])[1:], "--json")
    assert again.exit_code == 1
    assert [case["reason"] for case in json.loads(again.stdout)["cases"]] == [failure["reason"]]
    tests = ElementTree.parse("out/check.xml").iter("testcase")
    assert {test.get("name"): test[0].tag for test in tests} == {"softcap": "failure", "softmax scale": "skipped"}


@pytest.mark.long
def test_a_kernel_that_declines_everything_does_not_pass(check):
    result = check("declines", "--op", "decode")
    assert result.exit_code == 2
    assert "NO CASE COULD RUN" in result.output and "[nothing]" in result.output


@pytest.mark.parametrize(("name", "status", "not_run"), [("hangs", "timeout", 3), ("exits", "crashed", 0)])
def test_a_kernel_that_ends_or_stalls_its_process_is_a_finding(check, name, status, not_run):
    result = check(name, "--only", "huge-logits", "--dtype", "fp16", "--timeout", 3, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["counts"][status], found["not_run"]) == (1, 1, not_run)


def test_prepare_and_a_width_reach_the_function(check):
    flags = ("--prepare", "my kernels.py:heads_first", "--head-dim", 24, "--only", "batches", "--json")
    result = check("prepared", *flags)
    assert result.exit_code == 0
    assert all("dim=24" in case["case"] for case in json.loads(result.stdout)["cases"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["my kernels.py:prepard"], "did you mean 'prepared'"),
        (["my kernels.py"], "name its function too"),
        (["fuesd"], "did you mean 'fused'"),
        (["fused", "--precision", "fp8"], "a function of your own"),
        (["fa3", "--device", "cpu"], "needs a Hopper GPU"),
    ],
)
def test_what_cannot_be_checked_exits_2(check, fabench, args, message):
    result = fabench("check", *args)
    assert result.exit_code == 2
    assert message in result.output
