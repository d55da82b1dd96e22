"""Several devices, with made-up runners and workers."""

import socket
import threading
from types import SimpleNamespace

import pytest

from fabench.errors import MachineError
from fabench.results import Environment, Record, RunInfo, RunWriter
from fabench.runner import executors
from fabench.runner.case_runner import CaseRunner
from fabench.runner.executors import connection, devices, local, open_executor
from fabench.runner.process import WorkerLost
from fabench.runner.protocol import Slice
from fabench.runner.workers import Workers
from fabench.suite import parse_suite
from tests.runner.in_process import CPU, InProcess

SUITE = parse_suite("{baseline: sdpa, workloads: [{seq_len: [8, 16, 24], heads: 2, head_dim: 16, kernels: reference}]}")


def gpu(name="H100", **facts):
    return Environment(**{"device": "cuda", "gpu": name, "sm_count": 132, "versions": {"torch": "2.11"}} | facts)


@pytest.fixture
def machine(monkeypatch):
    """Makes each `cuda:N` a runner with the Nth environment, which calls `before` ahead of each case."""

    def build(*environments, before=lambda device: None):
        def runner(suite, cases, device, start):
            def measure(case):
                before(device)
                shared = {"case": case, "baseline": "sdpa", "status": "ok", "samples_us": [1], "device": device}
                return [Record(kernel=kernel, **shared) for kernel in ("sdpa", "reference")]

            steps = {"measure": measure, "compile": lambda *_: None, "close": lambda: None}
            return SimpleNamespace(name=device, environment=environments[int(device[-1])], sources={}, **steps)

        monkeypatch.setattr(local, "DeviceRunner", runner)
        monkeypatch.setattr(devices, "_gpu_count", lambda: len(environments))

    return build


def sweep(folder):
    with open_executor(SUITE, SUITE.cases, "all") as executor:
        info = RunInfo(environment=executor.environment, suite=SUITE)
        with RunWriter(folder, info) as writer:
            executor.sweep(writer)
            return writer.run()


def test_all_devices_measure_at_once_and_the_run_names_no_one_card(machine, tmp_path):
    together = threading.Barrier(3, timeout=60)
    machine(*(gpu(card=card) for card in "abc"), before=lambda device: together.wait())
    run = sweep(tmp_path)
    assert [record.device for record in run.records[::2]] == ["cuda:0", "cuda:1", "cuda:2"]
    assert (run.environment.gpu, run.environment.card) == ("H100", None)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (gpu("A100"), r"the GPU differs \(H100 and A100\)"),
        (gpu(sm_count=60), "the number of SMs differs"),
        (gpu(versions={"torch": "2.12"}), "torch differs"),
    ],
)
def test_devices_of_different_models_are_refused(machine, tmp_path, other, words):
    machine(gpu(), gpu(), other)
    with pytest.raises(MachineError, match=f"cuda:0 and cuda:2 cannot share a run: {words}"):
        sweep(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_device_that_fails_leaves_its_case_to_the_others_and_the_last_one_ends_the_sweep(machine, tmp_path, capsys):
    broken = {"cuda:0"}

    def fail(device):
        if device in broken:
            raise MachineError(f"cannot use {device}")

    machine(gpu(), gpu(), before=fail)
    run = sweep(tmp_path / "one")
    assert run.finished and {record.device for record in run.records} == {"cuda:1"}
    assert "cuda:0 leaves the sweep" in capsys.readouterr().err
    broken.add("cuda:1")
    with pytest.raises(MachineError, match="cannot use"):
        sweep(tmp_path / "both")


@pytest.mark.parametrize(("kills", "killed", "status"), [(1, True, "ok"), (2, True, "crashed"), (1, False, "crashed")])
def test_only_a_kill_from_outside_earns_a_second_run_and_no_third(kills, killed, status):
    losses = [WorkerLost("reference", "crashed", "ended", killed)] * kills

    class Mortal(InProcess):
        def ask(self, request, notify=lambda notice: None):
            if isinstance(request, Slice) and request.kernel == "reference" and losses:
                self.close()
                raise losses.pop()
            return super().ask(request, notify)

    case_runner = CaseRunner(SUITE, SUITE.cases[0], Workers(SUITE, "cpu", {}, Mortal), CPU, set(), lambda kernel: None)
    assert [record.status for record in case_runner.run(lambda: 0, eager=False)] == ["ok", status]


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(executors, "find_spec", lambda name: None)
    with pytest.raises(MachineError, match=r"\.\[ray\]"):
        open_executor(SUITE, SUITE.cases, executor="ray")


@pytest.mark.parametrize(("device", "words"), [("cpu", "cannot join the Ray cluster"), ("cuda:1", "picks its GPUs")])
def test_a_cluster_that_does_not_answer_or_a_gpu_by_number_is_refused_at_once(monkeypatch, device, words):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(MachineError, match=words):
            open_executor(SUITE, SUITE.cases, device, "ray")


def test_ray_is_shown_the_gpus_that_this_process_calls_by_those_numbers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 7")
    assert connection._visible(1) == "7"
    with pytest.raises(MachineError, match="there is no cuda:2"):
        connection._visible(2)
