"""What advice needs to know besides the kernels' times: the rate of matrix products, and what an FP8 cache loses."""

from functools import partial
from typing import Any

import torch

from fabench.check.accuracy import Oracle
from fabench.inputs.generate import DTYPES, make_inputs
from fabench.measure.replay import Replay
from fabench.suite import Case, Suite

_TOKENS = (1, 16, 64, 128, 256, 512, 2048, 8192)
# On a GPU, each of two matrices is far larger than the L2, and a product with it takes longer than its launch.
_MATRIX = {"cuda": (28_672, 4096), "cpu": (32, 32)}
_WARM_UP_S, _SLICE_S = 1.0, 0.25  # a GPU runs faster until it reaches its power limit
_SHORT_STEP = {"requests": ((32, 1024, 1),), "batch": 1, "q_len": 32, "kv_len": 1024, "kv_dtype": None, "weight": None}


def calibrate(suite: Suite, device: torch.device) -> dict[str, Any]:
    """Fields of the `Environment`."""
    layers = {case.model_copy(update=_SHORT_STEP) for case in suite.cases if case.kv_dtype}
    return {
        "matmul_tflops": matmul_tflops(DTYPES[suite.cases[0].dtype], device),
        "e4m3_error": max((e4m3_error(suite, case, device) for case in layers), default=None),
    }


def matmul_tflops(dtype: torch.dtype, device: torch.device) -> dict[int, float]:
    """By the number of tokens. The values are random, since zeros would draw less power."""
    shape, on_gpu, rates = _MATRIX[device.type], device.type == "cuda", dict[int, float]()
    matrices = torch.randn(2, *shape, dtype=dtype, device=device)
    for tokens in reversed(_TOKENS):
        x = torch.randn(tokens, shape[1], dtype=dtype, device=device)
        calls = [partial(torch.nn.functional.linear, x, matrix) for matrix in matrices]
        replay = Replay(calls, "eager" if on_gpu else "wall")
        for seconds in (0, 0, 0 if rates else _WARM_UP_S, _SLICE_S):  # the first call also loads its kernel
            call_us = replay.time_slice(seconds * on_gpu)
        rates[tokens] = float(f"{2 * tokens * matrices[0].numel() / call_us / 1e6:.4g}")
    return dict(sorted(rates.items()))


def e4m3_error(suite: Suite, case: Case, device: torch.device) -> float:
    """The relative error of float64 attention over a 16-bit case's keys and values, once they are rounded."""
    inputs = make_inputs(suite, case, device)
    oracle = Oracle(inputs, every_row=False)
    return oracle.relative(oracle.sample(inputs.in_e4m3("kv").sequence)[0] - oracle.exact, oracle.exact)
