"""Energy on a simulated GPU, whose counter moves every 100 ms."""

import math
import sys
import threading
from types import SimpleNamespace

import pytest

from fabench.measure import energy
from fabench.report.folder import write_reports
from fabench.results import Run, RunInfo
from fabench.verdict import judge
from tests.measure import fake_gpu
from tests.runner.in_process import measure, write_suite
from tests.runner.test_graphs import NVML, OnFakeGpu
from tests.verdict.runs import H100

SOURCE = """
import the_gpu as gpu
def kernel(duration_us, watts, wrong_after_s=1e9):
    def attend(q, k, v, **keywords):
        out, answer = torch.empty_like(q), lambda: gpu.remembered(attention, q, k, v)
        def effect():
            gpu.draw(duration_us, watts)
            out.copy_(answer() * (gpu.busy_until_us < 1e6 * wrong_after_s))
        gpu.launch(duration_us, effect)
        return out
    return attend
hot, frugal, tires = kernel(900, 700), kernel(1000, 400), kernel(1000, 400, wrong_after_s=6)
"""


def polled(joules_at, period_s, phase_s, seconds=1.5):
    """What a poller sees of a counter that ticks at `phase_s` and every 100 ms from there."""
    times = [step * period_s for step in range(int(seconds / period_s))]
    return [(now, 1e3 * joules_at(math.floor((now - phase_s) * 10) / 10 + phase_s)) for now in times]


@pytest.mark.parametrize("phase_s", [0.003, 0.05, 0.099])
@pytest.mark.parametrize("period_s", [0.002, 0.007])
def test_power_runs_from_tick_to_tick_and_forgets_what_came_before(period_s, phase_s):
    readings = polled(lambda now: 5e6 + 100 * min(now, 0.3) + 700 * max(now - 0.3, 0), period_s, phase_s)
    assert energy.power_w(readings, 0.375, 1.5) == pytest.approx(700, rel=period_s)


@pytest.mark.parametrize("joules_at", [lambda now: 5, lambda now: 700 * (now % 0.9), lambda now: 700 * (now // 0.6)])
def test_a_counter_that_stands_starts_again_or_is_too_slow_gives_no_figure(joules_at):
    assert energy.power_w(polled(joules_at, 0.002, 0.01), 0.375, 1.5) is None


class MeteredGpu(fake_gpu.FakeGpu):
    """While the host waits for an event, time passes by the poller's readings, which take 3 ms each."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, launch_us=10)
        self._drawn = []  # the end and the millijoules of each launch that the counter has yet to count
        self._counted = 0.0
        self._until_us = 0.0
        self._reached = threading.Event()
        self.slices = 0
        plain = fake_gpu._Event.synchronize

        def synchronize(event):
            if self.slices and any(thread.name.endswith("(poll)") for thread in threading.enumerate()):
                self._reached.clear()
                self._until_us = event.at_us
                assert self.host_us >= event.at_us or self._reached.wait(60)
            plain(event)

        monkeypatch.setattr(fake_gpu._Event, "synchronize", synchronize)
        monkeypatch.setattr(energy, "_POLL_S", 1e-5)

    def draw(self, duration_us, watts):
        if self.capturing is None:
            self._drawn.append((self.busy_until_us, watts * duration_us / 1e3))

    def energy_mj(self):
        if threading.current_thread() is threading.main_thread():
            self.slices += 1
        elif self.host_us < self._until_us:
            self.host_us = min(self.host_us + 3000, self._until_us)
            if self.host_us == self._until_us:
                self._reached.set()
        tick_us = self.host_us // 1e5 * 1e5
        while self._drawn and self._drawn[0][0] <= tick_us:
            self._counted += self._drawn.pop(0)[1]
        return self._counted


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "the_gpu", gpu := MeteredGpu(monkeypatch))
    return gpu


def sweep(folder, counter, top="energy: true", kernels=("hot", "frugal"), keys=""):
    suite = write_suite(
        folder, SOURCE, dict.fromkeys(kernels, ""), f"op: decode, kv_len: 8{keys}", f"baseline: hot\n{top}"
    )
    records = measure(suite, run=OnFakeGpu, nvml=SimpleNamespace(**vars(NVML), energy_mj=counter))
    return Run(RunInfo(environment=H100, suite=suite), records.values())


def test_a_slower_kernel_that_draws_less_takes_less_energy_and_the_report_says_so(gpu, tmp_path):
    run = sweep(tmp_path, gpu.energy_mj)
    assert [record.energy_mj for record in run.records] == pytest.approx([630, 400], rel=0.005)
    assert gpu.slices == 2 * energy.ROUNDS
    write_reports(run, judge(run), tmp_path)
    page = (tmp_path / "report.md").read_text()
    assert "| 0.90x | 0.90x | 1.57x |" in page.replace("1.58x", "1.57x")
    assert " mJ |" in page and "plots/energy.png" in page


def test_a_gate_turns_energy_on_and_without_either_no_time_is_spent_on_it(gpu, tmp_path):
    assert [record.energy_mj for record in sweep(tmp_path, gpu.energy_mj, top="").records] == [None, None]
    assert gpu.slices == 0
    gate = ", gates: [{kernel: frugal, metric: energy_mj, vs: hot, min: 1.5}]"
    (result,) = judge(sweep(tmp_path, gpu.energy_mj, top="", keys=gate)).gates
    assert (result.outcome, result.estimate.value) == ("passed", pytest.approx(630 / 400, rel=0.01))


def test_a_kernel_that_goes_wrong_under_the_meter_has_no_energy(gpu, tmp_path):
    hot, tires = sweep(tmp_path, gpu.energy_mj, kernels=("hot", "tires")).records
    assert gpu.slices > energy.ROUNDS
    assert (hot.status, tires.status, tires.energy_mj) == ("ok", "wrong", None)


def test_without_a_counter_the_times_stay_and_the_verdict_says_why(gpu, tmp_path):
    run = sweep(tmp_path, lambda: None)
    assert all(record.latency_us and record.energy_mj is None for record in run.records)
    assert judge(run).notices == ["No energy for 2 records: it takes a GPU whose energy counter NVML reads."]
