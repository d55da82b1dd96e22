"""A planned step gives what `fused_mqa_kernel` gives, in every layer."""

from dataclasses import replace

import pytest
import torch

from fused_mqa import UnsupportedError, flash_attn_interface, fused_mqa_kernel, plan_step, warm_up
from tests.fused_mqa.step.cases import E4M3, Step

CHUNKS = Step([(1, 50), (40, 60), (0, 0), (3, 14)], heads=(2, 1), spare_rows=2)
if torch.cuda.is_available():  # long enough for keys to be split
    CHUNKS = Step([(1, 7000), (40, 6000), (0, 0), (3, 141)], heads=(8, 2), dim=128, spare_rows=2)
STEPS = {
    "a chunk": CHUNKS,
    "single tokens": Step([(1, 300), (1, 9), (0, 0)]),
    "a short window": replace(CHUNKS, options={"window_size": (40, 0), "return_softmax_lse": True}),
    "an e4m3 cache": Step([(1, 300), (2, 40)], cache_dtype=E4M3, dtype=torch.bfloat16),
    "a chunk over e4m3": replace(CHUNKS, cache_dtype=E4M3, dtype=torch.bfloat16),
    "a copied chunk": Step([(130, 300), (1, 40)], cache_dtype=E4M3, dtype=torch.bfloat16),
    "not packed": Step([(2, 300), (2, 40)], packed=False, page_size=None),
}
OF_A_LAYER = ("sinks", "k_descale", "v_descale")


def layer(step, device, seed):
    q, k, v, keywords = replace(step, sinks=seed % 2).build(device, seed)
    return (q, k, v), {name: keywords.pop(name) for name in OF_A_LAYER if name in keywords}, keywords


def filled(step, device, seed):
    """Without NaN, since a layer reads it through another's page table."""
    qkv, own, _ = layer(step, device, seed)
    for x in qkv[1:]:
        x.copy_(x.float().nan_to_num())
    return qkv, own


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_each_layer_gets_the_bits_of_a_whole_call(step, on_path, device):
    qkv, _, shared = layer(step, device, 0)
    shared["config"] = on_path(fp8=step.cache_dtype == E4M3)
    plan = plan_step(*qkv, **shared)
    for seed in range(1, 7 if device == "cuda" else 4):
        qkv, own = filled(step, device, seed)
        out = {"out": torch.full(qkv[0].shape, torch.nan, dtype=step.dtype, device=device)} if seed % 3 == 0 else {}
        results = plan.run(*qkv, **own, **out)
        torch.testing.assert_close(results, fused_mqa_kernel(*qkv, **shared, **own), rtol=0, atol=0)
        assert not out or (results if isinstance(results, torch.Tensor) else results[0]) is out["out"]


def test_what_a_layer_does_not_bring_is_the_plans(device):
    qkv, own, shared = layer(CHUNKS, device, 1)
    assert torch.equal(plan_step(*qkv, **shared, **own).run(*qkv), fused_mqa_kernel(*qkv, **shared, **own))


def test_each_layer_appends_its_own_tokens(draw, ints):
    q, lengths = draw(2, 1, 4, 64), ints([5, 30])
    caches, new = draw(3, 2, 2, 32, 1, 64), draw(3, 2, 2, 1, 1, 64)
    plan, copies = plan_step(q, *caches[0], k=new[0, 0], v=new[0, 1], cache_seqlens=lengths), caches.clone()
    for cache, copy, (k, v) in zip(caches, copies, new, strict=True):
        assert torch.equal(plan.run(q, *cache, k=k, v=v), fused_mqa_kernel(q, *copy, k, v, cache_seqlens=lengths))
    assert torch.equal(caches, copies) and torch.equal(caches[:, :, 0, 5], new[:, :, 0, 0])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda q, k, v: (q[:-1], k, v), "q is"),
        (lambda q, k, v: (q.contiguous(), k, v), "q is"),
        (lambda q, k, v: (q, k.contiguous(), v), "k_cache is"),
        (lambda q, k, v: (q, k, v.view(torch.bfloat16)), "v_cache is"),
        (lambda q, k, v: (q, k, v, q), "out must"),
    ],
)
def test_other_tensors_are_refused(change, named, device):
    qkv, _, shared = layer(CHUNKS, device, 0)
    plan = plan_step(*qkv, **shared)
    plan.run(*qkv)
    with pytest.raises(ValueError, match=named):
        plan.run(*change(*qkv))


def test_what_describes_a_cache_of_codes_is_refused_for_any_other(device):
    (q, k, v), _, shared = layer(CHUNKS, device, 0)
    with pytest.raises(ValueError, match="scales describe"):
        plan_step(q, k, v, **shared).run(q, k, v, scales=k)
    with pytest.raises(TypeError, match="'format'"):
        warm_up(k, v, heads=8, format="int8")


def test_a_wrong_call_is_refused_when_it_is_planned(device):
    qkv, _, shared = layer(CHUNKS, device, 0)
    with pytest.raises(TypeError, match="casual"):
        plan_step(*qkv, **shared, casual=True)
    with pytest.raises(ValueError, match="softcap"):
        plan_step(*qkv, **shared, softcap=-1.0)


def test_offsets_that_change_in_place_are_followed(device):
    qkv, _, shared = layer(CHUNKS, device, 0)
    plan = plan_step(*qkv, **shared)
    plan.run(*qkv)
    shared["cu_seqlens_q"][1:3] = 40
    assert torch.equal(plan.run(*qkv), fused_mqa_kernel(*qkv, **shared))


def test_a_gradient_is_not_dropped_in_silence(device):
    (q, k, v), _, shared = layer(STEPS["single tokens"], device, 0)
    plan = plan_step(q, k, v, **shared)
    with pytest.raises(UnsupportedError, match="no backward pass"):
        plan.run(q.requires_grad_(), k, v).sum().backward()


def test_fa3s_metadata_plans_the_calls_that_share_it(device):
    qkv, _, shared = layer(CHUNKS, device, 0)
    metadata = flash_attn_interface.get_scheduler_metadata(4, 40, 1024, 8, 2, 128, shared["cache_seqlens"])
    for seed, options in enumerate([{}] * 4 + [{"softcap": 2.0}, {}]):
        qkv, own = filled(CHUNKS, device, seed)
        if seed == 3:  # as a kernel would change them, unseen by PyTorch
            shared["cu_seqlens_q"].data[1:3] = 40
        out = flash_attn_interface.flash_attn_with_kvcache(
            *qkv, scheduler_metadata=metadata, **shared, **own, **options
        )
        assert torch.equal(out, fused_mqa_kernel(*qkv, **shared, **own, **options))
    assert [plan is not None for plan in metadata.plans.values()] == [True, False]


def test_warm_up_refuses_what_belongs_to_one_step(draw):
    cache = draw(8, 16, 1, 64)
    with pytest.raises(TypeError, match="max_seqlen_q"):
        warm_up(cache, cache, heads=4, max_seqlen_q=1)
    with pytest.raises(ValueError, match="not divisible"):
        warm_up(*draw(2, 8, 16, 2, 64), heads=3)


@pytest.mark.gpu
@pytest.mark.parametrize("plans_inside", [True, False])
def test_a_graph_of_planned_layers_follows_the_mix(plans_inside, device):
    qkv, _, shared = layer(CHUNKS, device, 0)
    layers = [filled(CHUNKS, device, seed)[0] for seed in (2, 4, 6)]
    plan = plan_step(*qkv, **shared)
    plan.run(*qkv)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan = plan_step(*qkv, **shared) if plans_inside else plan
        outs = [plan.run(*each) for each in layers]
    for offsets in ([0, 1, 41, 41, 44], [0, 40, 41, 43, 46], [0, 1, 2, 3, 4]):
        shared["cu_seqlens_q"].copy_(torch.tensor(offsets))
        if not plans_inside:
            plan.update()
        graph.replay()
        assert all(torch.equal(out, fused_mqa_kernel(*each, **shared)) for out, each in zip(outs, layers, strict=True))


@pytest.mark.gpu
def test_runs_on_two_streams_do_not_share_their_scratch_memory(device):
    step = Step([(1, 9000), (300, 9000)], heads=(8, 2), dim=128)
    qkv, _, shared = layer(step, device, 0)
    plan, layers = plan_step(*qkv, **shared), [filled(step, device, seed)[0] for seed in (2, 4)]
    expected, streams = [fused_mqa_kernel(*each, **shared) for each in layers], [torch.cuda.current_stream()]
    streams.append(torch.cuda.Stream())
    torch.cuda.synchronize()
    outs = []
    for index in range(40):
        with torch.cuda.stream(streams[index % 2]):
            outs.append(plan.run(*layers[index % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[index % 2]) for index, out in enumerate(outs))
