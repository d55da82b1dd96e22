import json
from pathlib import Path

import pytest

from fabench.results import Record, read_run
from fabench.runner import DeviceRunner
from tests.cli.clock import TAKES
from tests.cli.repositories import suite as suite_of

SUITE = """
baseline: sdpa
kernels: {pinned: {use: fused, block_k: 32}}
defaults: {heads: 2, head_dim: 16, causal: true}
workloads:
  - {name: prefill, seq_len: [30, 32], kernels: [fused, pinned]}
  - {name: decode, op: decode, kv_len: 40, kernels: [fused]}
"""
TUNE = ("tune", "suite.yaml", "--device", "cpu")


@pytest.fixture(autouse=True)
def suite(tmp_path):
    (tmp_path / "suite.yaml").write_text(SUITE)


@pytest.mark.long
def test_the_search_climbs_past_a_wrong_setting_and_a_sweep_then_uses_its_table(fabench, monkeypatch):
    def made_up(runner, case, running, eager):
        """Prefill gains from two fields at once, and would gain most from a setting that is wrong."""
        workload, records = runner._suite.workload(case.workload), []
        for kernel in workload.kernels:
            gains = ("block_k=32" in kernel) + ("prefetch=1" in kernel) + 5 * ("block_q=16" in kernel)
            us = 100 * 0.9**gains if case.op == "prefill" else 100 + (kernel != "fused")
            status = "wrong" if "block_q=16" in kernel and case.op == "prefill" else "ok"
            records.append(Record(case=case, kernel=kernel, baseline="fused", status=status, samples_us=[us] * 6))
        return records

    with monkeypatch.context() as patch:
        patch.setattr(DeviceRunner, "measure", made_up)
        result = fabench(*TUNE)
    prefill, decode = result.stdout.splitlines()
    assert result.exit_code == 1 and "FAILED" in prefill
    assert "1.235x with block_k=32 prefetch=1" in prefill and "the default; the fastest other is 0.990x" in decode
    assert len(json.loads(Path("tuning.json").read_text())["entries"]) == 1

    monkeypatch.setenv("FUSED_MQA_TUNING", "tuning.json")
    assert fabench("sweep", "suite.yaml", "--device", "cpu", "--only", "=32", "--out", "run").exit_code == 0
    config = read_run(Path("run")).records[1].config
    assert "block_k=32 prefetch=1" in config and "tuned=True" in config


@pytest.mark.long
def test_every_setting_that_it_tries_is_right(fabench):
    result = fabench(*TUNE, "--only", "=32")
    assert result.exit_code == 0 and "settings tried" in result.stdout


def test_it_keeps_an_existing_table_and_says_when_there_is_nothing_to_tune(fabench):
    Path("tuning.json").write_text("mine")
    assert "--force" in fabench(*TUNE).stderr
    Path("suite.yaml").write_text(SUITE.replace("[fused, pinned]", "[pinned]"))
    assert "nothing to tune" in fabench(*TUNE, "--force", "--only", "prefill").stderr
    assert Path("tuning.json").read_text() == "mine"


@pytest.mark.long
def test_it_finds_the_fastest_right_variant_of_a_users_kernel_in_one_process(fabench, clock):
    Path("k.py").write_text(
        TAKES
        + """
from fused_mqa.reference import attention
def attend(q, k, v, causal, ms):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    if ms == 1:
        raise NotImplementedError
    takes(ms)
    return attention(q, k, v, causal=causal) * (ms > 0)
"""
    )
    Path("suite.yaml").write_text("""
kernels: {mine: {call: "k.py:attend", args: {ms: [0, 1, 21, 2, 20]}}}
workloads: [{seq_len: 8, heads: 1, head_dim: 16, kernels: mine}]
""")
    result = fabench(*TUNE)
    assert result.exit_code == 1
    assert " us with ms=2, " in result.stdout and "(5 variants, 1 WRONG, 1 unsupported)" in result.stdout
    assert [each["settings"] for each in json.loads(Path("tuning.json").read_text())["variants"]] == [{"ms": 2}]
    assert len(list(Path().glob("*.pid"))) == 2  # the heats and the final


@pytest.mark.long
def test_a_kernel_of_which_no_variant_runs_is_no_pass_and_leaves_no_table(fabench):
    Path("k.py").write_text("def attend(q, k, v, causal, ms): raise NotImplementedError")
    Path("suite.yaml").write_text(suite_of('call: "k.py:attend", args: {ms: [1, 2]}'))
    result = fabench(*TUNE)
    assert (result.exit_code, "no variant of mine ran" in result.stderr, Path("tuning.json").exists()) == (
        2,
        True,
        False,
    )
