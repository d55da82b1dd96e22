"""A call that is replayed gives the bits of one that runs its stages, also where those make copies."""

from functools import partial
from unittest import mock

import pytest
import torch

from fused_mqa import attention, fused_mqa_kernel
from fused_mqa.common.recording import Made, Operand
from fused_mqa.dispatch import plan_cache
from fused_mqa.dispatch.plan import Stages
from tests.fused_mqa.step.cases import E4M3, Step


def test_views_of_scratch_memory_lie_where_a_tensors_would():
    real, made = torch.empty(3, 5, 8, dtype=torch.int32), Made([], {}, {})
    given = Operand(real.shape, real.dtype, real.device, made=made)
    scratch = given.new_empty(real.shape)
    for view, expected in zip(*([x.transpose(1, 2), *x.unbind()] for x in (scratch, real)), strict=True):
        assert (view.shape, view.stride()) == (expected.shape, expected.stride())
        assert made.views[view] == (scratch, expected.data_ptr() - real.data_ptr())
    with pytest.raises(TypeError, match="only scratch"):
        given.transpose(1, 2)


def dense(rotation_seed=0, **options):
    def call(seed):
        generator = torch.Generator("cuda").manual_seed(seed)
        q, k, v = torch.randn(2, 700, 12, 128, generator=generator, device="cuda").half().split([8, 2, 2], 2)
        return partial(attention, q, k, v, causal=True, seed=rotation_seed, **options)

    return call


def step(**fields):
    def call(seed):
        requests = [(1, 700), (1600 + seed, 2000 + 50 * seed), (3, 141)]
        *qkv, keywords = Step(requests, heads=(8, 2), dim=128, capacity=4096, **fields).build("cuda", seed)
        return partial(fused_mqa_kernel, *qkv, **keywords)

    return call


CALLS = {
    "fp8": dense(fp8=True),
    "int8 scores": dense(qk_int8=True),
    "a step in fp8": step(options={"fp8": True}),
    "a step in fp8 over e4m3": step(options={"fp8": True}, cache_dtype=E4M3),
    "a long chunk over e4m3": step(cache_dtype=E4M3),
}


@pytest.mark.hopper
@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_a_replay_gives_the_bits_of_the_stages(make, fresh_plans):
    calls = [make(seed) for seed in range(2, 8)]
    with mock.patch.object(Stages, "run", autospec=True, side_effect=Stages.run) as staged:
        outs = [call() for call in calls]
    assert staged.call_count == 3
    for call, out in zip(calls, outs, strict=True):
        plan_cache.clear()
        assert torch.equal(out, call())


@pytest.mark.hopper
def test_a_replay_does_not_keep_a_rotation_that_only_a_graph_fills(fresh_plans):
    dense(fp8=True)(0)()
    call = dense(rotation_seed=77123, fp8=True)(0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for _ in range(5):
            call()
    out = call()
    plan_cache.clear()
    assert torch.equal(out, call())
