"""Whole sweeps in a process of their own, on a machine that shows no GPU."""

import csv
import os
import signal
import subprocess
import sys
import time

import pytest
import triton

from fabench.results import read_run

GATED_KERNEL = """
import pathlib, time
from fused_mqa import reference

def attend(q, k, v, causal):
    if k.shape[1] == 16 and not pathlib.Path("go").exists():
        pathlib.Path("waiting").touch()
        time.sleep(600)
    return reference.attention(q, k, v, causal=causal)
"""
GATED_SUITE = """
name: ../a$b$
budget_s: 0.01
kernels: {mine: {call: "mine.py:attend"}}
workloads: [{seq_len: [8, 16], heads: 2, head_dim: 16, kernels: [mine]}]
"""


def test_smoke_passes_and_writes_every_report(fabench_process, tmp_path):
    result = fabench_process("sweep", "smoke")
    assert result.returncode == 0, result.stdout + result.stderr
    (folder,) = tmp_path.glob("reports/smoke-*")
    # `make test-newest` names the release that it has put on the path.
    wanted = os.environ.get("FABENCH_TEST_TRITON", triton.__version__)
    assert read_run(folder).environment.versions["triton"] == triton.__version__ == wanted
    with (folder / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["op"], row["kernel"], row["status"]) for row in rows} == {
        (op, kernel, "ok") for op in ("prefill", "decode") for kernel in ("sdpa", "portable", "portable-fp8")
    }
    assert all(float(row["speedup"]) > 0 and 0 < float(row["rel_error"]) < 0.1 for row in rows)
    assert {row["path"] for row in rows if row["kernel"] != "sdpa"} == {"portable"}
    for text in (result.stdout, (folder / "report.md").read_text(), (folder / "report.html").read_text()):
        assert "no speed result" in text.lower()
    assert (folder / "junit.xml").read_text().count("<testcase") >= 4
    assert list(folder.glob("plots/*"))


def test_a_hopper_suite_without_a_hopper_gpu_points_to_what_does_run(fabench_process, tmp_path):
    result = fabench_process("sweep", "ci")
    assert result.returncode == 2
    assert "smoke.yaml" in result.stderr
    assert "--dry-run" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.long
def test_a_stopped_sweep_keeps_its_cases_and_resumes(fabench_process, without_gpu, tmp_path, stop, code):
    (tmp_path / "mine.py").write_text(GATED_KERNEL)
    (tmp_path / "suite.yaml").write_text(GATED_SUITE)
    with subprocess.Popen(
        [sys.executable, "-m", "fabench", "sweep", "suite.yaml"],
        cwd=tmp_path,
        env=without_gpu,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as sweep:
        while not (tmp_path / "waiting").exists():
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.05)
        os.killpg(sweep.pid, stop)
        _, remarks = sweep.communicate(timeout=60)
    assert sweep.returncode == code
    (folder,) = tmp_path.glob("reports/a-b-*")
    assert stop == signal.SIGKILL or f"--resume --out reports/{folder.name}" in remarks
    kept = read_run(folder).records
    assert [record.case.kv_len for record in kept] == [8, 8]

    (tmp_path / "go").touch()
    result = fabench_process("sweep", "suite.yaml", "--out", folder, "--resume")
    assert result.returncode == 0, result.stdout + result.stderr
    run = read_run(folder)
    assert run.finished
    assert run.records[:2] == kept
