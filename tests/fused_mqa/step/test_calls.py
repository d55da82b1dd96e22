"""How a step is asked for, described and refused."""

import pytest
import torch

from fused_mqa import KernelConfig, UnsupportedError, explain, fused_mqa_kernel
from fused_mqa.call.checks import MAX_REQUESTS
from tests.fused_mqa.step.cases import E4M3, Step
from tests.offline import as_gpu

STEP = Step([(1, 40), (9, 30)], sinks=True, spare_rows=1, options={"attention_chunk": 32})
MIXED = [(1, 900), (200, 900)]


@pytest.mark.parametrize(
    ("step", "details"),
    [
        (Step([(1, 900), (2, 9)]), {}),
        (Step([(1, 900)] * 2, heads=(71, 1)), {}),
        (Step([(1, 2500)] * 30, heads=(71, 1)), {"kernel": "prefill"}),
        (Step([(64, 900)] * 2), {"kernel": "prefill"}),
        (Step([(64, 900)] * 2, packed=False), {"kernel": "prefill"}),
        (Step([(64, 900)] * 2, packed=False, options={"config": KernelConfig(block_q=32)}), {}),
        (Step(MIXED), {"kernel": "prefill"}),
        (Step(MIXED, options={"window_size": (127, 0)}), {"kernel": "prefill"}),
        (Step([(4, 900)] * 2, heads=(8, 1)), {}),
        (Step([(4, 900)] * 16, heads=(8, 1)), {"kernel": "prefill"}),
        (Step([(4, 900)] * 16, heads=(8, 1), options={"config": KernelConfig(block_q=32)}), {}),
        (Step(MIXED, options={"fp8": True}), {"kernel": "prefill", "copies_keys": True, "qk": "e4m3"}),
        (Step(MIXED, cache_dtype=E4M3), {"kernel": "prefill"}),
        (Step([(4, 2500)] * 30, heads=(16, 1), cache_dtype=E4M3), {"kernel": "prefill"}),
        (Step([(1, 900), (1536, 1536)], cache_dtype=E4M3), {"kernel": "prefill", "copies_keys": True}),
        (
            Step(MIXED, cache_dtype=E4M3, options={"config": KernelConfig(num_warpgroups=3)}),
            {"kernel": "prefill+decode", "copies_keys": True, "uncopied": "portable"},
        ),
        (Step(MIXED, page_size=7), {"kernel": "prefill+decode", "copies_keys": True, "uncopied": "portable"}),
    ],
)
def test_explain_names_the_kernels(step, details, fresh_plans):
    *tensors, keywords = step.build("cpu")
    with as_gpu():
        given = dict(explain(*tensors, op="decode", **keywords).details)
    assert {name: x for name, x in given.items() if name not in ("workers", "num_splits", "iterations")} == details


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"max_seqlen_q": None}, ValueError, "max_seqlen_q"),
        ({"cu_seqlens_q": torch.tensor([0, 1, 10])}, TypeError, "cu_seqlens_q must be int32"),
        ({"cu_seqlens_q": torch.zeros(2, dtype=torch.int32)}, ValueError, "cache_seqlens has 2 entries"),
        ({"cu_seqlens_q": torch.zeros(MAX_REQUESTS + 2, dtype=torch.int32)}, UnsupportedError, "limit is 4096"),
        ({"sinks": torch.zeros(3)}, ValueError, r"sinks must be \[4\]"),
        ({"sinks": torch.zeros(4).to(E4M3)}, TypeError, "sinks must be float16"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk"),
        (dict.fromkeys("kv", torch.zeros(2, 1, 1, 64).half()), UnsupportedError, "cannot be appended"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    *tensors, keywords = STEP.build("cpu")
    with pytest.raises(error, match=message):
        fused_mqa_kernel(*tensors, **keywords | change)


def test_one_plan_serves_steps_of_any_number_of_tokens(device):
    for requests in ([(1, 40), (1, 30)], [(1, 40), (0, 0)], [(128, 130), (1, 9)], [(1, 20), (140, 150)]):
        Step(requests, heads=(2, 1), capacity=160).run(device)


def test_a_compiled_step_gives_the_same(device):
    *tensors, keywords = STEP.build(device)
    compiled = torch.compile(fused_mqa_kernel, fullgraph=True, backend="aot_eager")
    STEP.check(*compiled(*tensors, return_softmax_lse=True, **keywords), *tensors, keywords)


def test_a_reroute_gives_the_same(monkeypatch, recwarn, device):
    monkeypatch.setenv("FLASH_ATTN_VERSION", "3")
    STEP.run(device)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device(device):
    *tensors, keywords = (step := Step(MIXED, options={"fp8": True})).build(device)
    fused_mqa_kernel(*tensors, **keywords)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = fused_mqa_kernel(*tensors, **keywords)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step.check(out, None, *tensors, keywords)
