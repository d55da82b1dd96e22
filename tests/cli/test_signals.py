"""SIGTERM and Ctrl-C end a command with their own exit codes, and leave nothing behind."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cli.repositories import commit, suite
from tests.runner.test_isolation import is_gone, wait_for

pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

STALLS = """
import os, time
def attend(q, k, v, causal, block):
    with open(os.environ["TEST_PID"], "w") as file:
        print(os.getpid(), file=file)
    time.sleep(600)
"""
KEYS = 'call: "k.py:attend", args: {block: [1, 2]}'
BUILD = ', build: "echo $$ > $TEST_PID; exec sleep 600"'


@pytest.mark.parametrize(
    ("command", "keys", "stop"),
    [
        ("ab s.yaml HEAD --out out", KEYS, signal.SIGTERM),
        ("ab s.yaml HEAD --out out", KEYS + BUILD, signal.SIGINT),
        ("ab s.yaml HEAD --out out", KEYS + BUILD, signal.SIGKILL),
        ("tune s.yaml --out out", KEYS, signal.SIGINT),
        ("sweep s.yaml --out run --executor ray", KEYS, signal.SIGTERM),
    ],
)
def test_a_stopped_command_leaves_no_process_and_no_folder(tmp_path, monkeypatch, without_gpu, command, keys, stop):
    monkeypatch.chdir(tmp_path)
    commit({"k.py": STALLS, "s.yaml": suite(keys)})
    pid = tmp_path / "pid"
    # Ray's sockets need a shorter path than pytest's.
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "fabench", *command.split(), "--device", "cpu"],
            env=without_gpu | {"TMPDIR": scratch, "TEST_PID": str(pid), "RAY_ADDRESS": ""},
            # A test run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or (pid.exists() and pid.read_text()))
            process.send_signal(stop)
            assert process.wait(120) == (-stop if stop == signal.SIGKILL else 128 + stop)
        finally:
            process.kill()
        wait_for(lambda: is_gone(pid.read_text().strip()))
        wait_for(lambda: not [name for name in os.listdir(scratch) if name.startswith(("fabench", "ray"))])
    assert not Path("out").exists()
