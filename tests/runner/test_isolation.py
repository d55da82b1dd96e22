"""Real worker processes, and kernels and users that end them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fabench.errors import MachineError
from fabench.results import RunInfo, RunWriter, read_run
from fabench.runner import DeviceRunner
from fabench.runner.process import Worker
from fabench.runner.protocol import Enter
from tests.runner.in_process import write_suite

DEADLY = """
import ctypes
def right(q, k, v, causal):
    assert (os.environ["TRITON_INTERPRET"], os.environ["FUSED_MQA_FALLBACK"]) == ("1", "0")
    assert "FLASH_ATTN_VERSION" not in os.environ
    assert torch.get_num_threads() == 1
    print("chatter")
    return attention(q, k, v, causal=causal)
def on_the_first_case(fault):
    return lambda q, k, v, causal: fault() if q.shape[1] == 16 else right(q, k, v, causal)
exits = on_the_first_case(lambda: os._exit(7))
segfaults = on_the_first_case(lambda: ctypes.string_at(0))
hangs = on_the_first_case(lambda: time.sleep(600))
"""


class Impatient(Worker):
    """Only the call that hangs has a short timeout, so that a busy host makes no other miss it."""

    def ask(self, request, *notify):
        hangs = isinstance(request, Enter) and request.kernels == ("hangs",) and request.case.q_len == 16
        self._timeout_s = 1 if hangs else 600
        return super().ask(request, *notify)


@pytest.mark.long
def test_a_kernel_that_ends_or_stalls_its_process_costs_its_own_record_only(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    kernels = dict.fromkeys(["right", "exits", "segfaults", "hangs"], "")
    suite = write_suite(tmp_path, DEADLY, kernels, "seq_len: [16, 32], profile: true", "baseline: right")
    with DeviceRunner(suite, suite.cases, "cpu", start=Impatient) as runner:
        info = RunInfo(environment=runner.environment, settings=runner.settings, suite=suite)
        with RunWriter(tmp_path / "run", info) as writer:
            runner.sweep(writer)
    run = read_run(tmp_path / "run")
    first, second = ([run.record(case.case_id, kernel) for kernel in kernels] for case in suite.cases)
    assert [record.status for record in first] == ["ok", "crashed", "crashed", "timeout"]
    assert [record.status for record in second] == ["ok"] * 4
    assert "status 7" in first[1].reason
    assert "signal 11" in first[2].reason
    assert run.finished
    assert "needs a GPU" in second[0].profile_reason
    assert {"torch", "triton", "python"} <= set(run.environment.versions)
    out, err = capfd.readouterr()
    assert out == ""
    assert "chatter" in err
    assert f"[2/2] {suite.cases[1].case_id} in " in err
    assert err.count("not profiled") == 1


STALLS = """
import ctypes, pathlib, subprocess
def stalls(q, k, v, causal):
    here = pathlib.Path(__file__).parent
    with open(here / "calls", "a") as log:
        print(q.shape[1], file=log)
    if q.shape[1] == 32 and not (here / "go").exists():
        child = subprocess.Popen(["sleep", "600"])
        (here / "pids.new").write_text(f"{os.getpid()} {child.pid}")
        (here / "pids.new").rename(here / "pids")
        ctypes.PyDLL(None).sleep(600)  # holds the GIL
    return attention(q, k, v, causal=causal)
"""


NEIGHBOUR = """
import pathlib, threading
here = pathlib.Path(__file__).parent
def spin():
    while True:
        (here / "beat").write_text(str(time.monotonic_ns()))
        time.sleep(0.001)
def noisy(q, k, v, causal):
    if threading.active_count() == 1:
        threading.Thread(target=spin, daemon=True).start()
    return attention(q, k, v, causal=causal)
def listens(q, k, v, causal):
    time.sleep(0.02)
    before = (here / "beat").read_text()
    time.sleep(0.02)
    assert (here / "beat").read_text() == before
    return attention(q, k, v, causal=causal)
"""


def test_what_a_kernel_leaves_running_stands_still_during_anothers_turn(tmp_path):
    (tmp_path / "beat").touch()
    suite = write_suite(tmp_path, NEIGHBOUR, {"noisy": "", "listens": ""}, top="baseline: noisy")
    with DeviceRunner(suite, suite.cases, "cpu") as runner:
        assert [record.status for record in runner.measure(suite.cases[0])] == ["ok", "ok"]
    assert (tmp_path / "beat").stat().st_mtime_ns > (tmp_path / "mine.py").stat().st_mtime_ns


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_kill_and_ctrl_c_lose_only_the_case_in_flight_and_leave_no_process(tmp_path):
    write_suite(tmp_path, STALLS, {"stalls": ""}, "seq_len: [16, 32]")
    # A test run in the background inherits an ignored SIGINT.
    start = "import signal; signal.signal(2, signal.default_int_handler); from fabench.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        start,
        "sweep",
        tmp_path / "suite.yaml",
        "--device",
        "cpu",
        "--out",
        tmp_path / "run",
    ]
    pids = tmp_path / "pids"
    for flags, stop, code in (([], signal.SIGKILL, -9), (["--resume"], signal.SIGINT, 130)):
        with subprocess.Popen([*command, *flags]) as sweep:
            try:
                wait_for(lambda sweep=sweep: pids.exists() or sweep.poll() is not None)
                os.kill(sweep.pid, stop)
                assert sweep.wait(60) == code
            finally:
                sweep.kill()
        wait_for(lambda: all(map(is_gone, pids.read_text().split())))
        pids.unlink()
        assert {record.case.kv_len for record in read_run(tmp_path / "run").records} == {16}
        calls = (tmp_path / "calls").read_text().split()
        assert ("16" in calls) == (not flags)
        (tmp_path / "calls").unlink()

    (tmp_path / "go").touch()
    assert subprocess.run([*command, "--resume"], check=False).returncode == 0
    assert read_run(tmp_path / "run").finished
    assert set((tmp_path / "calls").read_text().split()) == {"32"}


@pytest.mark.parametrize(
    ("top", "device", "words"),
    [
        ("baseline: sdpa\nrequires: sm90", "cpu", r"needs a Hopper GPU.*smoke\.yaml.*--dry-run"),
        ("baseline: fa3", "cpu", r"baseline 'fa3' cannot run.*--baseline"),
        ("baseline: sdpa", "cuda:99", "there is no cuda:99"),
    ],
)
def test_a_machine_that_falls_short_is_refused_before_anything_runs(tmp_path, top, device, words):
    suite = write_suite(tmp_path, "unused = attention", {"unused": ""}, top=top)
    with pytest.raises(MachineError, match=words):
        DeviceRunner(suite, suite.cases, device)
