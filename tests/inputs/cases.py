"""Small cases and their inputs, for the tests of measuring, contenders and the runner."""

import torch

from fabench.inputs.generate import make_inputs
from fabench.suite import Case, Suite
from fused_mqa import reference

CPU = torch.device("cpu")
NO_SUITE = Suite(name="test", workloads=())


def small_case(**keys):
    decode = keys.get("op") == "decode"
    kv_len = keys.pop("seq_len", 48)
    defaults = {"q_len": 1 if decode else kv_len, "kv_len": kv_len, "heads": 4, "kv_heads": 2, "head_dim": 32}
    return Case(**{"workload": "w", "causal": True, **defaults, **keys})


def small_inputs(**keys):
    return make_inputs(NO_SUITE, small_case(**keys), CPU)


def right_answer(inputs):
    sequences = (inputs.sequence(index) for index in range(inputs.case.batch))
    return torch.cat([reference.attention(*qkv, **inputs.mask)[0] for qkv in sequences]).view(inputs.out_shape)


STEP = {"op": "step", "page_size": 16, "requests": ((1, 30, 2), (20, 48, 1), (3, 3, 1)), "batch": 4, "q_len": 20}
# Every layout and mask that a case can have.
LAYOUTS = {
    "causal": {},
    "full": {"causal": False, "dtype": "bf16", "kv_heads": 4},
    "few-queries": {"q_len": 5},
    "few-keys": {"q_len": 60},
    "window": {"window": 7, "batch": 2},
    "two-sided-window": {"window": 7, "causal": False},
    "packed": {"ragged": True, "batch": 3},
    "packed-unequal": {"ragged": True, "batch": 3, "q_len": 20},
    "decode": {"op": "decode", "batch": 2},
    "speculative": {"op": "decode", "q_len": 4, "batch": 2},
    "ragged": {"op": "decode", "ragged": True, "batch": 3},
    "paged": {"op": "decode", "page_size": 16, "batch": 2},
    "paged-ragged": {"op": "decode", "page_size": 16, "seq_len": 50, "ragged": True, "batch": 3, "q_len": 2},
    "decode-window": {"op": "decode", "window": 9, "ragged": True, "batch": 2},
    "chunked": {"attention_chunk": 20, "q_len": 30},
    "step": STEP,
    "uniform-step": {"op": "step", "page_size": 128, "q_len": 5, "batch": 2, "window": 9},
    "vllm-step": STEP | {"kv_layout": "interleaved", "inputs": "sink"},
    "narrow-v": {"head_dim_v": 16, "ragged": True, "batch": 2},
    "narrow-v-step": STEP | {"head_dim_v": 16, "kv_layout": "interleaved"},
    "latent": {"op": "decode", "head_dim_v": 24, "latent": True, "page_size": 16, "ragged": True, "batch": 3},
}
# Those that some peers decline.
EXTRAS = {
    "sinks": {"sinks": True, "batch": 2},
    "step-sinks": STEP | {"sinks": True, "window": 9},
    "e4m3-step": STEP | {"kv_dtype": "e4m3"},
    "e4m3-vllm-step": STEP | {"kv_dtype": "e4m3", "kv_layout": "interleaved"},
    "e4m3-decode": {"op": "decode", "kv_dtype": "e4m3", "batch": 2},
}
