import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fabench.cli import main
from fabench.results import Environment, Record, RunInfo, RunWriter
from fabench.suite import Selection, parse_suite
from tests.cli.clock import Clock

SUITE = """
name: stored
baseline: fa3
workloads:
  - name: prefill
    seq_len: [4K, 16K]
    kernels: [fused]
    gates: [{kernel: fused, metric: speedup, min: 1.5, over: geomean}]
"""


@pytest.fixture
def fabench(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


@pytest.fixture
def clock(monkeypatch, tmp_path_factory):
    return Clock(monkeypatch, tmp_path_factory.mktemp("costs"))


@pytest.fixture
def ab(fabench, clock, tmp_path, monkeypatch):
    """In a folder that is to become a repository."""
    (tmp_path / "my repo").mkdir()
    monkeypatch.chdir(tmp_path / "my repo")
    return lambda *args: fabench("ab", *args, "--device", "cpu")


@pytest.fixture(scope="session")
def without_gpu():
    """The environment of a user whose machine has no GPU."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {
        "CUDA_VISIBLE_DEVICES": ""
    }


@pytest.fixture
def fabench_process(tmp_path, without_gpu):
    def run(*args, python=(), **env):
        command = [sys.executable, *python, "-m", "fabench", *map(str, args)]
        return subprocess.run(command, cwd=tmp_path, env=without_gpu | env, capture_output=True, text=True, timeout=600)

    return run


@pytest.fixture
def suite_text():
    return SUITE


@pytest.fixture
def store(tmp_path):
    """Writes a run of SUITE in which the baseline takes 200 microseconds."""

    def write(name, fused_us=100, status="ok", **selection):
        environment = Environment(device="cuda", gpu="Test GPU")
        info = RunInfo(environment=environment, suite=parse_suite(SUITE), selection=Selection(**selection))
        with RunWriter(tmp_path / name, info) as writer:
            for case in writer.run().cases:
                shared = {"case": case, "baseline": "fa3", "rel_error": 4e-4}
                baseline = Record(**shared, kernel="fa3", status="ok", samples_us=[200] * 6)
                writer.add_case([baseline, Record(**shared, kernel="fused", status=status, samples_us=[fused_us] * 6)])
        return writer.folder

    return write
