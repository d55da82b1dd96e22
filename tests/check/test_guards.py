"""The seal, the peaks and the LSE's figure."""

import math
import time

import pytest
import torch

from fabench.catalogue.precisions import PRECISIONS
from fabench.check import accuracy
from fabench.check.peaks import peak_tflops
from fabench.check.seal import Seal
from fabench.suite import parse_suite
from tests.runner.in_process import measure, write_suite

PATCHES = {
    "time.perf_counter": lambda patch: patch.setattr(time, "perf_counter", time.monotonic),
    "Event.elapsed_time": lambda patch: patch.setattr(torch.cuda.Event, "elapsed_time", lambda *_: 1),
    "Tensor.isfinite": lambda patch: patch.setattr(torch.Tensor, "isfinite", lambda x: x == x),
    "Tensor.__le__": lambda patch: patch.setattr(torch.Tensor, "__le__", lambda x, _: x == x),
    "Unfused.forward": lambda patch: patch.setattr(accuracy.Unfused, "forward", None),
    "fabench.check.accuracy.float": lambda patch: patch.setattr(accuracy, "float", int, raising=False),
    "PRECISIONS": lambda patch: patch.setitem(PRECISIONS, "fp16", PRECISIONS["fp8"]),
    "malformed": lambda patch: patch.setattr(accuracy.malformed, "__code__", (lambda *_: None).__code__),
}


@pytest.mark.parametrize("name", PATCHES)
def test_the_seal_names_what_was_replaced(name):
    seal = Seal()
    assert seal.broken() is None
    with pytest.MonkeyPatch.context() as patch:
        PATCHES[name](patch)
        assert seal.broken().endswith(name)


def test_only_a_known_model_has_a_peak():
    assert peak_tflops("NVIDIA H100 80GB HBM3", 132, 1980)["bf16"] == pytest.approx(1070.5, abs=0.1)
    assert peak_tflops("NVIDIA A100-SXM4-80GB", 108, 1410)["fp16"] == pytest.approx(311.9, abs=0.1)
    assert peak_tflops("NVIDIA H20", 78, 1980) == peak_tflops("NVIDIA H200", 132, 0) == {}


LSES = """
def natural(q, k, v, causal): return attention(q, k, v, causal=causal, return_softmax_lse=True)
def changed(factor): return lambda q, k, v, causal: (lambda out, lse: (out, lse * factor))(*natural(q, k, v, causal))
base_2, nan = changed(1.4427), changed(torch.nan)
"""


def test_an_lse_that_comes_with_the_output_is_measured(tmp_path):
    records = measure(write_suite(tmp_path, LSES, dict.fromkeys(["natural", "base_2", "nan"], "")))
    assert records["sdpa"].lse_error is None
    assert records["natural"].lse_error < 1e-5
    assert records["base_2"].lse_error > 0.44 * math.log(32)
    assert (records["nan"].status, records["nan"].reason) == ("wrong", "the LSE holds NaN")


def test_a_gate_asks_a_built_in_kernel_for_its_lse():
    gate = "{kernel: reference, metric: lse_error, max: 1e-4}"
    keys = "seq_len: 16, batch: 2, ragged: true, heads: 2, head_dim: 16"
    records = measure(parse_suite(f"workloads: [{{{keys}, kernels: reference, gates: [{gate}]}}]"))
    assert 0 < records["reference"].lse_error < 1e-5
