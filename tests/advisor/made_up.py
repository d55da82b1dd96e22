"""Made-up kernels, traces and stored runs of `fabench advise`."""

import random

import numpy as np

from fabench.advisor.planning import Question, plan
from fabench.results import Environment, Record, RunInfo, RunWriter, read_run

TOKENS = (1, 16, 64, 128, 256, 512, 2048, 8192)
# Weights are read at 3 TB/s, or multiplied at 600 TFLOP/s.
GPU = Environment(
    device="cuda",
    gpu="Made-up GPU",
    memory_mib=80 * 1024,
    matmul_tflops={tokens: min(3 * tokens, 600) for tokens in TOKENS},
    e4m3_error=0.04,
)
# Bytes of a value, TFLOP/s, microseconds of a call, how much slower single tokens are beside a chunk, and the error.
KERNELS = {
    "vllm-fa3": (2, 580, 15, 1.3, 0.002),
    "fused": (2, 670, 8, 1, 0.002),
    "fused-fp8": (2, 1150, 12, 1, 0.07),
    "vllm-fa3-fp8": (2, 860, 15, 1.15, 0.04),
    "fused-kv8": (1.03, 660, 12, 1, 0.01),
    "fused-kv4": (0.6, 660, 12, 1, 0.15),
}


def call_us(kernel, shape, step, e4m3=False):
    """Unlike the sampler's own estimate, few requests do not fill the GPU. `shape` is a case or a layer's."""
    value_bytes, tflops, fixed, beside_chunks, _ = KERNELS[kernel]
    q, keys = np.array(step, float).T
    seen = np.inf if shape.window is None else shape.window + 1
    values = shape.kv_heads * shape.head_dim * (1 if shape.latent else 2)
    read = np.minimum(keys, q + seen) * values * value_bytes / (1 + e4m3) / 3e6
    multiply = q * np.minimum(keys - q / 2, seen) * shape.heads * shape.head_dim * 4 / tflops / 1e6
    singles = read[q == 1].sum() * (1 + 0.3 / len(q) ** 0.5) * (beside_chunks if q.max() > 1 else 1)
    return float(fixed + singles + np.maximum(read, multiply)[q > 1].sum())


def lognormal_requests(count, prompt, output):
    """Around these medians, with a long tail."""
    draw = random.Random(0)
    return [tuple(1 + int(median * draw.lognormvariate(0, 1)) for median in (prompt, output)) for _ in range(count)]


def planned(model="llama3-8b", **flags):
    usual = {"trace": None, "trace_columns": None, "tp": 1, "max_error": 0.05, "prefix_caching": False}
    usual |= {"token_budget": 8192, "max_requests": None, "steps": 12, "kernels": ()}
    return plan(Question(model=str(model), **usual | flags))[1]


def store(folder, suite, environment=GPU, change=lambda case, kernel: {}):
    """Kernels that are not in `KERNELS` are not installed. `change` gives other fields for a record."""
    with RunWriter(folder, RunInfo(environment=environment, suite=suite), force=True) as writer:
        for case in suite.cases:
            workload = suite.workload(case.workload)
            shared = {"case": case, "baseline": workload.baseline}
            fields = {kernel: _fields(case, kernel) | change(case, kernel) for kernel in workload.kernels}
            writer.add_case([Record(kernel=kernel, **shared, **own) for kernel, own in fields.items()])
    return read_run(folder)


def step_of(case):
    return [(q_len, kv_len) for q_len, kv_len, number in case.requests for _ in range(number)]


def _fields(case, kernel):
    if kernel not in KERNELS:
        return {"status": "unavailable", "reason": "it is not installed"}
    time = call_us(kernel, case, step_of(case), bool(case.kv_dtype))
    samples = [time * (1 + step / 1000) for step in range(-3, 4)]
    return {"status": "ok", "samples_us": samples, "rel_error": KERNELS[kernel][-1], "precision": case.dtype}
