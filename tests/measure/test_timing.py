import itertools
import math
import random
from types import SimpleNamespace

import pynvml
import pytest
import torch

from fabench.inputs.work import Work
from fabench.measure.eager import EagerLoops
from fabench.measure.replay import CaptureError, Replay
from fabench.measure.rounds import Pace, run_rounds
from fabench.measure.telemetry import Nvml, summarise
from fabench.results import MIN_ROUNDS, paired_speedup
from tests.measure.fake_gpu import FakeGpu

WORK = Work(flops=10**6, input_bytes=10**6, output_bytes=10**3)


def test_host_delay_stays_out_of_a_graph_replay_and_shows_in_the_eager_loop(monkeypatch):
    gpu = FakeGpu(monkeypatch, launch_us=40)
    calls = [lambda: gpu.launch(5)]
    replay = Replay(calls, "graph", WORK)
    replay.time_slice(0)
    assert replay.time_slice(0.05) == pytest.approx(5)
    eager = EagerLoops(gpu.nvml()).measure(calls, latency_us=5)
    assert eager["eager_us"] == pytest.approx(40, rel=0.01)
    assert eager["peak_mib"] == 2


def test_a_graph_visits_every_copy_in_turn(monkeypatch):
    gpu, visited = FakeGpu(monkeypatch), []
    calls = [lambda index=index: gpu.launch(5, lambda: visited.append(index)) for index in range(10)]
    replay = Replay(calls, "graph", WORK)
    visited.clear()
    replay.time_slice(0)
    assert visited == list(range(10)) * 7


@pytest.mark.parametrize(
    ("free", "cached", "free_for_the_graph"), [(2**28, 2**36, 2**36 + 2**28), (2**36, 2**30, 2**36)]
)
def test_a_capture_gets_the_allocators_cache_only_if_memory_is_short(monkeypatch, free, cached, free_for_the_graph):
    gpu, found = FakeGpu(monkeypatch), []
    gpu.free_bytes, gpu.cached_bytes = free, cached
    Replay([lambda: found.append(gpu.free_bytes)], "graph")
    assert found == [free_for_the_graph]


@pytest.mark.parametrize(("call_us", "expected_s"), [(3, 0.05), (100, 0.05), (80_000, 0.08)])
def test_a_slice_lasts_the_same_for_fast_and_slow_kernels_or_one_call(monkeypatch, call_us, expected_s):
    gpu = FakeGpu(monkeypatch)
    replay = Replay([lambda: gpu.launch(call_us)], "graph", Work(int(call_us * 1e9), 1, 1))
    replay.time_slice(0)
    began, busy = gpu.host_us, []
    assert replay.time_slice(0.05, lambda: busy.append(gpu.busy_until_us > gpu.host_us)) == pytest.approx(call_us)
    assert (gpu.host_us - began) / 1e6 == pytest.approx(expected_s, rel=0.02)
    assert busy == [True]


def test_a_kernel_that_waits_for_the_gpu_cannot_be_captured(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    with pytest.raises(CaptureError, match="not permitted"):
        Replay([gpu.synchronize], "graph", WORK)


def test_utilisation_is_read_only_once_an_idle_gpu_has_filled_its_period(monkeypatch):
    gpu = FakeGpu(monkeypatch, launch_us=40)
    loops, lasted = EagerLoops(gpu.nvml()), []
    for call_us in (500, 5, 500, 500):
        began = gpu.host_us
        read_at = loops.measure([lambda us=call_us: gpu.launch(us)], call_us)["gpu_util_pct"]
        lasted.append(read_at - began >= 0.4e6)
    assert lasted == [False, True, True, False]


class Machine:
    """Kernels of known speed on a simulated GPU, whose clock a test may shape."""

    def __init__(self, latencies, slowdown=lambda seconds: 1, noise=0.0, overrun=1.0):
        self.now, self.order, self._overrun = 0.0, [], overrun
        self._latencies, self._slowdown, self._noise, self._draw = latencies, slowdown, noise, random.Random(1)

    def rounds(self, budget_s=3, warm_up_s=0, close=lambda samples: False, slice_s=0.05, interleaved=1):
        timers = {name: lambda seconds, name=name: self._run(name, seconds) for name in self._latencies}
        pace = Pace(budget_s, slice_s, interleaved)
        return run_rounds(timers, "base", pace, warm_up_s=warm_up_s, gate_is_close=close, clock=lambda: self.now)

    def _run(self, name, seconds):
        self.order.append(name)
        call_us = self._latencies[name] * self._slowdown(self.now) * self._draw.gauss(1, self._noise)
        self.now += seconds * self._overrun
        return call_us


def test_no_kernel_pays_for_warm_up():
    samples = Machine({"base": 100, "new": 50}, slowdown=lambda seconds: 3 if seconds < 0.9 else 1).rounds(warm_up_s=1)
    assert samples == {"base": [100] * MIN_ROUNDS, "new": [50] * MIN_ROUNDS}


def test_a_gpu_that_heats_up_favours_nobody():
    machine = Machine(dict.fromkeys(["base", "a", "b"], 100), slowdown=lambda seconds: 1 + 0.05 * seconds)
    samples = machine.rounds()
    assert paired_speedup(samples["base"], samples["b"]).value == pytest.approx(1, abs=0.005)
    rounds = [tuple(machine.order[start : start + 3]) for start in range(0, len(machine.order), 3)]
    assert all(len(set(order)) == 3 for order in rounds)
    assert len({order[0] for order in rounds}) == 3


def test_interleaved_rounds_cancel_a_swing_of_one_second_though_slices_overrun():
    def speedup(interleaved):
        machine = Machine({"base": 100, "a": 80, "b": 50}, lambda t: 1 + 0.04 * math.sin(2 * math.pi * t), overrun=1.03)
        samples = machine.rounds(budget_s=0, slice_s=0.25, interleaved=interleaved)
        return paired_speedup(samples["base"], samples["b"])

    assert not speedup(1).within(0.02)
    assert speedup(4).within(0.002) and speedup(4).value == pytest.approx(2, rel=0.001)


def test_rounds_go_on_until_the_interval_is_within_one_percent():
    samples = Machine({"base": 100, "new": 50}, noise=0.02).rounds(budget_s=100)
    assert paired_speedup(samples["base"], samples["new"]).within(0.01)
    assert not paired_speedup(samples["base"][:-1], samples["new"]).within(0.01)


def test_the_budget_ends_noisy_rounds_and_a_close_gate_triples_it():
    noisy, close = Machine({"base": 100, "new": 50}, noise=0.2), Machine({"base": 100, "new": 50})
    noisy.rounds(budget_s=2)
    close.rounds(budget_s=2, close=lambda samples: True)
    assert (noisy.now, close.now) == pytest.approx((2, 6), abs=0.11)


@pytest.mark.parametrize(("budget_s", "close", "rounds"), [(2.5, False, 8), (2.5, True, 12), (0, True, 8)])
def test_a_close_gate_gets_more_rounds_even_when_the_fewest_outlast_the_budget(budget_s, close, rounds):
    machine = Machine(dict.fromkeys(["base", "a", "b", "c"], 100))
    samples = machine.rounds(budget_s, close=lambda samples: close, slice_s=0.25, interleaved=4)
    assert len(samples["a"]) == rounds


def test_without_a_baseline_the_latencies_must_settle():
    assert len(Machine({"new": 50}, noise=0.03).rounds()["new"]) > MIN_ROUNDS


def test_decode_takes_shorter_slices_and_a_cpu_no_budget():
    pace = Pace.on("cuda", budget_s=5, slice_s=0.25)
    assert [pace.of(op) for op in ("prefill", "decode")] == [Pace(5, 0.25, 4), Pace(5, 0.05, 1)]
    assert Pace.on("cpu", budget_s=5, slice_s=0.25).budget_s == 0


def test_alternating_calls_share_a_swinging_clock_and_resolve_a_tenth_of_a_percent():
    machine = Machine({"base": 100, "new": 101}, lambda t: 1 + 0.04 * math.sin(2 * math.pi * t), noise=0.002)
    timers = {name: lambda seconds, name=name: machine._run(name, seconds) for name in ("base", "new")}
    pace = Pace.on("cuda", budget_s=5, slice_s=0.25, pacing="alternating").of("decode")
    samples = run_rounds(timers, "base", pace, warm_up_s=0, gate_is_close=lambda _: False, clock=lambda: machine.now)
    cost = paired_speedup(samples["new"], samples["base"])
    assert cost.within(0.001) and cost.value == pytest.approx(1.01, abs=0.001)
    assert machine.now == pytest.approx(0.5, abs=0.01)


def test_plain_calls_are_timed_until_every_stream_is_done(monkeypatch):
    gpu, side_stream = FakeGpu(monkeypatch, launch_us=5), []

    def synchronize():
        gpu.host_us += sum(side_stream)
        side_stream.clear()

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert Replay([lambda: side_stream.append(400)], "eager", WORK).time_slice(0) == 400


def test_clocks_and_throttle_reasons_are_recorded_and_withheld_figures_are_none(monkeypatch):
    def withheld(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    clocks, reasons = itertools.count(1400, 100), iter([0x1, 0x4, 0x20])
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-abc": "handle"}.__getitem__,
        "nvmlDeviceGetClockInfo": lambda handle, kind: next(clocks) if kind == pynvml.NVML_CLOCK_SM else 2619,
        "nvmlDeviceGetPowerUsage": lambda handle: 690_000,
        "nvmlDeviceGetTemperature": withheld,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: next(reasons),
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=97),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    nvml = Nvml("abc")
    assert summarise([nvml.read() for _ in range(3)]) == {
        "sm_clock_mhz": 1500,
        "memory_clock_mhz": 2619,
        "power_w": 690,
        "temperature_c": None,
        "throttle_reasons": ("power_cap", "thermal"),
    }
    assert nvml.utilisation_pct() == 97
    monkeypatch.setattr(pynvml, "nvmlInit", withheld)
    assert not any(summarise([Nvml("abc").read()]).values())
