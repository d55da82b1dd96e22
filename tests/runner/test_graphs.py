"""The GPU's side of a case, on a simulated GPU with kernels of known duration."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch

from fabench.contenders import fa3
from fabench.inputs.work import Work
from fabench.measure.replay import Replay
from fabench.measure.rotation import Rotation
from fabench.measure.telemetry import Reading
from fabench.results import Environment
from fabench.runner.protocol import Enter
from fabench.runner.thresholds import gate_is_close
from fabench.runner.worker import case as case_module
from fabench.runner.worker.attention import AttentionRun
from fabench.runner.worker.search import best_settings
from fabench.suite import Gate, Workload
from fused_mqa import reference
from tests import fake_fa3
from tests.inputs.cases import small_case
from tests.measure.fake_gpu import FakeGpu
from tests.runner.in_process import InProcess, measure, write_suite

NVML = SimpleNamespace(present=True, read=lambda: Reading(1755, 2619, 690, 60, 0x4), utilisation_pct=lambda: 99)
DECODE = "op: decode, kv_len: 512"
SOURCE = """
import the_gpu as gpu
def answer(q, k, v):
    return gpu.remembered(attention, q, k, v)
def quick(q, k, v, **keywords):
    out = torch.empty_like(q)
    gpu.launch(100, lambda: out.copy_(answer(q, k, v)))
    return out
def skips_a_call_of_the_graph(q, k, v, **keywords):
    gpu.captured = getattr(gpu, "captured", 0) + (gpu.capturing is not None)
    return torch.empty_like(q) if gpu.captured == 7 else quick(q, k, v)
def other_stream(q, k, v, **keywords):
    gpu.launch(1)
    return answer(q, k, v).clone()
def waits(q, k, v, **keywords):
    gpu.synchronize()
    return quick(q, k, v)
def illegal(q, k, v, **keywords):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
"""


class OnFakeGpu(AttentionRun):
    def _timing(self, kernel):
        return "eager" if kernel in self._request.uncapturable else "graph"

    def _rotation(self, inputs):
        return Rotation(inputs, 2**16, 2**30)


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu(monkeypatch, launch_us=10)
    monkeypatch.setitem(sys.modules, "the_gpu", gpu)
    return gpu


def test_the_baseline_gets_its_best_settings_and_the_record_names_them(gpu, monkeypatch, tmp_path):
    def with_kvcache(q, *cache, **keywords):
        if keywords["num_splits"] == 2:
            raise RuntimeError("no such kernel")
        out = torch.empty_like(q)
        duration = {0: 400, 1: 7000, 4: 200}[keywords["num_splits"]] + 30 * ("cache_seqlens" in keywords)
        gpu.launch(duration, lambda: out.copy_(gpu.remembered(reference.attention, q, *cache)))
        return out

    module = SimpleNamespace(
        flash_attn_with_kvcache=with_kvcache, get_scheduler_metadata=fake_fa3.get_scheduler_metadata
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    monkeypatch.setattr(fa3, "hopper_sm_count", lambda device: 132)
    suite = write_suite(tmp_path, SOURCE, {"quick": ""}, DECODE, top="baseline: fa3")
    records = measure(suite, run=OnFakeGpu, nvml=NVML)
    assert records["fa3"].config == "num_splits=4 pack_gqa=None cache_seqlens=False scheduler_metadata=False"
    assert records["fa3"].settings["num_splits"] == 4
    quick = records["quick"]
    assert (quick.latency_us, quick.speedup, quick.eager_us) == pytest.approx((100, 2, 100), rel=0.01)
    assert (quick.timing, quick.gpu_util_pct, quick.peak_mib) == ("graph", 99, 2)
    assert (quick.sm_clock_mhz, quick.throttle_reasons) == (1755, ("power_cap",))


@pytest.mark.parametrize("name", ["other_stream", "skips_a_call_of_the_graph"])
def test_work_that_escapes_the_graph_is_wrong_and_not_fast(gpu, tmp_path, name):
    suite = write_suite(tmp_path, SOURCE, {"quick": "", name: ""}, DECODE, top="baseline: quick")
    record = measure(suite, run=OnFakeGpu, nvml=NVML)[name]
    assert (record.status, record.latency_us) == ("wrong", None)
    assert "replayed from a CUDA graph" in record.reason


def test_a_kernel_that_defies_capture_is_timed_with_events_by_a_new_worker(gpu, tmp_path):
    suite = write_suite(tmp_path, SOURCE, {"quick": "", "waits": ""}, DECODE, top="baseline: quick")
    records = measure(suite, run=OnFakeGpu, nvml=NVML)
    assert [(record.status, record.timing) for record in records.values()] == [("ok", "graph"), ("ok", "eager")]


def test_a_poisoned_context_drops_the_kernel_and_retires_its_worker(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(case_module, "is_healthy", lambda device: False)
    suite = write_suite(tmp_path, SOURCE, {"illegal": ""}, DECODE, top="baseline: illegal")
    worker = InProcess(suite, "cpu")
    assert worker.ask(Enter(suite.cases[0], ("illegal",), frozenset())) is None
    assert not worker.usable
    assert measure(suite, run=OnFakeGpu, nvml=NVML)["illegal"].status == "crashed"


@pytest.mark.parametrize(
    ("peaks", "l2", "words"),
    [
        ({"peak_tflops": {"fp16": 6e-4}}, "cold", "TFLOP/s in fp16 is above"),
        ({"peak_hbm_gbps": 0.3}, "cold", "GB/s is above"),
        ({"peak_hbm_gbps": 0.3}, "warm", None),
        ({"peak_tflops": {"fp16": 7e-4}, "peak_hbm_gbps": 0.4}, "cold", None),
    ],
)
def test_no_figure_above_the_gpus_peak_is_ok(gpu, tmp_path, peaks, l2, words):
    suite = write_suite(tmp_path, SOURCE, {"quick": ""}, f"{DECODE}, l2: {l2}", top="baseline: quick")
    record = measure(suite, run=OnFakeGpu, nvml=NVML, environment=Environment(device="cpu", **peaks))["quick"]
    assert (record.status, record.tflops is None) == (("wrong", True) if words else ("ok", False))
    assert (words or "") in (record.reason or "")


def search(gpu, *candidates):
    def replay_of(settings):
        if "error" in settings:
            raise settings["error"]
        return Replay([lambda: gpu.launch(settings["us"]) or settings], "graph", Work(10**12, 1, 1))

    return candidates.index(best_settings(candidates, replay_of, lambda out: out.get("right", True)))


def test_the_search_skips_settings_that_raise_or_are_wrong(gpu):
    assert search(gpu, {"us": 900}, {"error": RuntimeError()}, {"us": 10, "right": False}, {"us": 850}) == 3
    assert search(gpu, {"error": RuntimeError()}, {"us": 10, "right": False}) == 1
    with pytest.raises(KeyError):
        search(gpu, {"error": KeyError()}, {"error": RuntimeError()})


@pytest.mark.parametrize("phase", range(8))
def test_the_search_sees_2_percent_through_a_clock_that_swings_by_10(gpu, monkeypatch, phase):
    def swinging(us, effect, execute=gpu.execute):
        execute(us * (1 + 0.1 * math.sin(phase + gpu.busy_until_us / 5e3)), effect)

    monkeypatch.setattr(gpu, "execute", swinging)
    assert search(gpu, {"us": 1020}, {"us": 1000}, {"us": 1040}) == 1
    assert gpu.host_us < 300_000


def test_the_default_wins_a_tie_and_slow_candidates_run_once(gpu):
    assert search(gpu, {"us": 200_400}, {"us": 200_000}) == 0
    assert gpu.host_us < 410_000


@pytest.mark.parametrize(
    ("gate", "close"),
    [
        ({"metric": "speedup", "min": 2.0}, True),
        ({"metric": "speedup", "min": 1.5}, False),
        ({"metric": "speedup", "min": 1.0, "vs": "peer"}, True),
        ({"metric": "speedup", "min": 2.0, "vs": "absent"}, False),
        ({"metric": "speedup", "min": 2.0, "where": {"batch": (8,)}}, False),
        ({"metric": "latency_us", "max": 51}, True),
        ({"metric": "tflops", "min": 2.0}, True),
        ({"metric": "effective_gbps", "min": 4.0, "vs": "base"}, True),
        ({"metric": "rel_error", "max": 50}, False),
    ],
)
def test_a_gate_is_close_when_the_interval_holds_its_threshold(gate, close):
    case = small_case()
    samples = {"base": [100.0] * 6, "new": [48.0, 49, 50, 50, 51, 52], "peer": [50.0] * 6}
    work = {"base": Work(10**8, 500, 0), "new": Work(10**8, 1000, 0)}
    workload = Workload(name="w", baseline="base", kernels=(), cases=(case,), gates=(Gate(kernel="new", **gate),))
    assert gate_is_close(workload, case, work, samples) is close
