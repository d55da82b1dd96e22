"""Sweeps over several CPU workers, for real: on this machine, and through Ray on loopback."""

import ipaddress
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fabench.results import read_run
from tests.runner.in_process import write_suite

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# The case of 16 loses its worker once. That of 24 keeps the other device busy until 16 has begun again.
KERNEL = """
import pathlib, signal
def mine(q, k, v, causal, notes):
    notes, length = pathlib.Path(notes), q.shape[1]
    if length == 16 and (notes / "victim").exists():
        victim = (notes / "victim").read_text()
        (notes / "victim").unlink()
        if victim == "node":
            (notes / "actor").write_text(str(os.getppid()))
            time.sleep(600)
        if victim == "actor":
            pathlib.Path(__file__).write_text("raise SystemExit('edited')")
        os.kill(os.getppid() if victim == "actor" else os.getpid(), signal.SIGKILL)
        time.sleep(600)
    if length == 16:
        if __file__ != str(notes / "mine.py"):
            (notes / "mine.py").write_text(pathlib.Path(__file__).read_text())
        (notes / "again").write_text(__file__)
    while length == 24 and not (notes / "again").exists():
        time.sleep(0.05)
    return attention(q, k, v, causal=causal)
"""


@pytest.fixture
def folder(tmp_path):
    kernels = {"mine": f"args: {{notes: '{tmp_path}'}}"}
    write_suite(tmp_path, KERNEL, kernels, "seq_len: [8, 16, 24, 32], profile: {seq_len: 8}")
    return tmp_path


def start_sweep(folder, *flags, **variables):
    # Drawing the plots would take as long as the sweep.
    start = "import fabench.report.folder as f; f.draw_plots = lambda *_: []; from fabench.cli import main; main()"
    command = [sys.executable, "-c", start, "sweep", "suite.yaml", "--device", "cpu,cpu", "--out", "run", *flags]
    environment = os.environ | {"RAY_ADDRESS": ""} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def finish(sweep, folder, meanwhile=lambda: None):
    """The stored run, and what the sweep said on stderr."""
    with sweep:
        try:
            for _ in range(1200):
                try:
                    out, err = sweep.communicate(timeout=0.25)
                    break
                except subprocess.TimeoutExpired:
                    meanwhile()
        finally:
            sweep.kill()
    assert sweep.returncode == 0, out + err
    assert re.match(r"suite: \d x CPU, ", out) and out.splitlines()[-1].startswith("PASSED")
    run = read_run(folder / "run")
    assert run.finished and [record.status for record in run.records] == ["ok"] * 8
    assert len((folder / "run/results.jsonl").read_text().splitlines()) == 8 + 2
    assert all(len({run.record(case.case_id, name).device for name in ("sdpa", "mine")}) == 1 for case in run.cases)
    assert err.count("runs again") == 1 and "seq_len=16,heads=2,head_dim=16,causal=true runs again" in err
    return run, err


def listening(pid):
    """The addresses on which a process and its descendants listen."""
    family, sockets = [pid], set()
    for member in family:
        try:
            for children in Path(f"/proc/{member}/task").glob("*/children"):
                family += children.read_text().split()
            sockets |= {os.readlink(link) for link in Path(f"/proc/{member}/fd").iterdir()}
        except OSError:  # it has just ended, or closed a file
            continue
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    for row in rows:
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
            words = bytes.fromhex(row[1].partition(":")[0])
            address = ipaddress.ip_address(b"".join(words[n : n + 4][::-1] for n in range(0, len(words), 4)))
            yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.long
def test_each_executor_outlives_a_killed_worker_and_ray_resumes_the_others_run(folder):
    (folder / "victim").write_text("worker")
    run, err = finish(start_sweep(folder), folder)
    assert {record.device for record in run.records} == {"cpu:0", "cpu:1"}
    assert "[4/4]" in err and " on cpu:1 in " in err

    results = folder / "run/results.jsonl"
    results.write_text("".join(line for line in results.read_text().splitlines(True)[:8] if "seq_len=8," in line))
    (folder / "again").unlink()
    (folder / "victim").write_text("actor")
    sweep, addresses = start_sweep(folder, "--resume", "--executor", "ray"), set()
    resumed, err = finish(sweep, folder, lambda: addresses.update(listening(sweep.pid)))
    assert [record.samples_us for record in resumed.records[:2]] == [record.samples_us for record in run.records[:2]]
    assert len({record.device for record in resumed.records[2:]}) == 2
    assert resumed.record(run.cases[1].case_id, "mine").device == "127.0.0.1/cpu:2"
    # The new actor did not find the kernel's file as it was, and so ran the shipped one.
    assert Path((folder / "again").read_text()) != folder / "mine.py"
    assert addresses and all(address.is_loopback for address in addresses)


NODES = """
import os, pathlib, subprocess, sys, time
from fabench.runner.executors.connection import private_start
with private_start():
    import ray.cluster_utils, psutil
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    small = {"object_store_memory": 2**27, "include_dashboard": False}
    cluster = ray.cluster_utils.Cluster(True, head_node_args={"num_cpus": 0, "_system_config": quick, **small})
    nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
    print(cluster.address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    if actor := sys.stdin.readline():
        parents = {parent.pid for parent in psutil.Process(int(actor)).parents()}
        (node,) = [each for each in nodes if each.all_processes["raylet"][0].process.pid in parents]
        cluster.remove_node(node, allow_graceful=False)
        sys.stdin.read()
    cluster.shutdown()
"""


@pytest.mark.skipif(not os.environ.get("FABENCH_TEST_CLUSTER"), reason="starts three Ray nodes: make test-cluster")
def test_a_cluster_that_loses_a_node_goes_on_without_it(folder):
    (folder / "victim").write_text("node")
    (folder / "again").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NODES], text=True, **pipes) as cluster:
        address, token = cluster.stdout.readline().split()

        def remove_the_node():
            if (folder / "actor").exists() and (pid := (folder / "actor").read_text()):
                (folder / "actor").unlink()
                print(pid, file=cluster.stdin, flush=True)

        variables = {"RAY_ADDRESS": address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        sweep = start_sweep(folder, "--executor", "ray", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", **variables)
        run, err = finish(sweep, folder, remove_the_node)
    assert f"its worker on {run.record(run.cases[1].case_id, 'mine').device} was lost" not in err
