"""Measures a case as a sweep does, but with workers that live in the test's process."""

from functools import partial
from unittest import mock

import torch

from fabench.measure.telemetry import Nvml
from fabench.results import Environment, with_statistics
from fabench.runner.case_runner import CaseRunner
from fabench.runner.worker import server
from fabench.runner.worker.attention import AttentionRun
from fabench.runner.workers import Workers
from fabench.suite import parse_suite

CPU = Environment(device="cpu")


def write_suite(folder, source, kernels, keys="seq_len: 32", top="baseline: sdpa"):
    """`kernels` maps names to further keys of their `call:`, each a function of that name in `source`."""
    header = "import os, time, torch\nfrom fused_mqa.reference import attention\n"
    (folder / "mine.py").write_text(header + source)
    calls = ", ".join(f"{name}: {{call: 'mine.py:{name}', {extra}}}" for name, extra in kernels.items())
    path = folder / "suite.yaml"
    path.write_text(
        f"{top}\nkernels: {{{calls}}}\ndefaults: {{heads: 2, head_dim: 16, causal: true}}\n"
        f"workloads: [{{name: w, {keys}, kernels: [{', '.join(kernels)}]}}]\n"
    )
    return parse_suite(path.read_text(), path)


class InProcess:
    """Stands in for `Worker`."""

    def __init__(self, suite, device, revision=None, pauses=False, nvml=None):
        self.usable = True
        self._server = server.Server(suite, torch.device("cpu"), lambda notice: self._notify(notice))
        self._server._nvml = nvml or Nvml(None)

    def ask(self, request, notify=lambda notice: None):
        self._notify = notify
        with torch.no_grad():
            done = self._server.answer(request)
        self.usable = not done.spent
        return done.result

    def close(self):
        self.usable = False


def measure(suite, case=None, run=AttentionRun, nvml=None, environment=CPU):
    workers = Workers(suite, "cpu", {}, partial(InProcess, nvml=nvml))
    with mock.patch.object(server, "AttentionRun", run):
        case_runner = CaseRunner(suite, case or suite.cases[0], workers, environment, set(), lambda kernel: None)
        records = case_runner.run(warm_up_s=lambda: 0, eager=True)
    return {record.kernel: record for record in with_statistics(records)}
