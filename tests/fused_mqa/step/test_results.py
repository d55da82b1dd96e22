"""One table of steps, each checked against float64 on every path."""

import math
from dataclasses import replace

import pytest
import torch

from fused_mqa import KernelConfig, fused_mqa_kernel
from fused_mqa.prefill import staging
from tests.fused_mqa.step.cases import E4M3, Step

BF16, FP8 = torch.bfloat16, {"fp8": True}
MIX = [(1, 70), (130, 300), (0, 0), (3, 141), (9, 9), (1, 0), (20, 5)]
SHORT = [(1, 150), (0, 0), (2, 2), (1, 0), (3, 300), (0, 40)]
# fmt: off
STEPS = {
    "mixed": Step(MIX, spare_rows=5),
    "mixed, two KV heads of 128": Step(MIX, heads=(8, 2), dim=128, dtype=BF16, page_size=64),
    "odd pages": Step(MIX, page_size=7),
    "no pages, padded": Step(MIX, page_size=None, leftpad=5),
    "window, softcap and sinks": Step(MIX, sinks=True, options={"window_size": (40, 0), "softcap": 3.0}),
    "chunks of 48, not causal": Step(MIX, options={"attention_chunk": 48, "causal": False}),
    "a group of 5": Step(MIX, heads=(10, 2), dim=72, v_dim=40, sinks=True, spare_rows=1),
    "head_dim 512": Step([(1, 40), (130, 140), (3, 9)], heads=(2, 1), dim=512, spare_rows=2),
    "e4m3 cache": Step(MIX, heads=(4, 2), dtype=BF16, cache_dtype=E4M3, spare_rows=2),
    "fp8": Step(MIX, heads=(4, 2), sinks=True, spare_rows=2, options=FP8),
    "fp8 from e4m3, window": Step([(130, 400), (2, 90)], cache_dtype=E4M3, options={"window_size": (100, 0), **FP8}),
    "fp8, but no long chunk": Step([(64, 200), (1, 9), (20, 20)], heads=(4, 2), options=FP8),
    "short requests": Step(SHORT, heads=(4, 2), spare_rows=3, sinks=True),
    "short requests, fixed splits": Step(SHORT, options={"num_splits": 2, "attention_chunk": 128}),
    "only padding": Step([(0, 0), (0, 0)], spare_rows=2),
    "longer than said": Step([(1, 150), (3, 260), (1, 9)], max_q=1, options={"window_size": (140, 0)}),
    "longer than said, fixed splits": Step([(5, 260), (2, 200)], max_q=2, options={"num_splits": 2}),
    "shorter than said": Step([(1, 150), (2, 9)], max_q=4096),
    "even chunks, not packed": Step([(128, 200), (128, 128)], packed=False, heads=(2, 1), cache_dtype=E4M3),
}
LONG = [(1, 3000), (300, 5000), (0, 0), (7, 9000), (1, 17), (40, 2500), (2, 700), (129, 129), (64, 30)]
WIDE = {"heads": (16, 4), "dim": 128, "dtype": BF16}
GPU_STEPS = {
    **{f"pages of {size}": Step(LONG, **WIDE, page_size=size, spare_rows=3) for size in (1, 8, 16, 48, 256, None)},
    **{f"a group of {n}": Step(LONG, heads=(2 * n, 2), dim=128, sinks=n == 7) for n in (1, 5, 6, 7, 12, 32, 71)},
    "head_dim 64, sinks, window": Step(LONG, heads=(16, 2), sinks=True, options={"window_size": (1000, 0)}),
    "head_dim 256": Step(LONG, heads=(8, 2), dim=256),
    "head_dim 256, a group of 6": Step(LONG, heads=(12, 2), dim=256, v_dim=192),
    "chunks of 2,048": Step(LONG, heads=(10, 2), dim=128, options={"attention_chunk": 2048}),
    "not causal": Step(LONG, **WIDE, options={"causal": False}),
    "one tile, split many ways": Step([(16, 60000)], heads=(8, 1), dim=128, sinks=True),
    "the same, head_dim 256": Step([(5, 30000), (3, 1500)], heads=(8, 2), dim=256),
    "the same, head_dim 64": Step([(40, 40), (4, 30000), (1, 1500), (4, 4000)], heads=(16, 2), sinks=True),
    "full tiles of drafts beside a chunk": Step([(8, 3000 + 400 * n) for n in range(40)] + [(60, 60)], heads=(16, 1)),
    "one warpgroup": Step([(12, 9000), (1, 300), (16, 20)], **WIDE),
    "long drafts of two tiles": Step([(64, 9000)] * 7 + [(33, 70)], **WIDE),
    "long drafts of half a tile": Step([(12, 9000)] * 15 + [(1, 0)], **WIDE),
    "single tokens of 71 heads": Step([(1, 3000)] * 30 + [(1, 0), (0, 0)], heads=(71, 1), spare_rows=1),
    "the same, not packed": Step([(1, 3000)] * 30 + [(1, 9)], heads=(128, 1), packed=False),
    "very long drafts of a few rows": Step([(2, 9000)] * 31 + [(1, 0)], **WIDE),
    "more tiles than SMs": Step([(2000, 3000), (1, 500), (1000, 1000)], **WIDE),
    "long single tokens beside a chunk": Step([(1, 16000)] * 12 + [(500, 3000), (3, 30000)], **WIDE),
    "many requests": Step([(1 + n * n % 41, 1 + n * 37 % 600) for n in range(300)], **WIDE),
    "unpacked heads, a margin": Step(LONG, **WIDE, options={"pack_gqa": False, "sm_margin": 20, "num_splits": 3}),
    "even drafts, not packed": Step([(8, 4000), (8, 8), (8, 2222)], heads=(32, 1), dim=128, packed=False),
    "e4m3 cache": Step(LONG, **WIDE, cache_dtype=E4M3),
    **{f"e4m3, pages of {size}": Step(LONG, **WIDE, page_size=size, cache_dtype=E4M3) for size in (8, 48, 256, None)},
    "e4m3, a copied chunk": Step([(1, 500), (1600, 3000), (70, 6000)], **WIDE, cache_dtype=E4M3),
    "e4m3, drafts": Step([(4, 3000)] * 31 + [(1, 0)], heads=(16, 1), dim=128, dtype=BF16, cache_dtype=E4M3),
    "e4m3, many requests": Step([(1 + n * n % 41, 1 + n * 37 % 900) for n in range(300)], **WIDE, cache_dtype=E4M3),
    "e4m3, head_dim 64, a group of 7": Step(LONG, heads=(14, 2), cache_dtype=E4M3, sinks=True),
    "e4m3, head_dim 96, window": Step(LONG, heads=(8, 2), dim=96, cache_dtype=E4M3, options={"window_size": (700, 0)}),
    "e4m3, head_dim 256": Step(LONG, heads=(8, 2), dim=256, dtype=BF16, cache_dtype=E4M3, options={"softcap": 30.0}),
    "e4m3, head_dim 192": Step(LONG, heads=(8, 2), dim=192, v_dim=128, dtype=BF16, cache_dtype=E4M3),
    "e4m3 queries": Step(LONG, heads=(16, 4), dim=128, dtype=E4M3),
    "fp8": Step(LONG, **WIDE, options=FP8),
    "fp8, a group of 5": Step(LONG, heads=(10, 2), dim=128, options=FP8),
    "fp8 from e4m3": Step(LONG, **WIDE, cache_dtype=E4M3, options=FP8),
    "fp8, even chunks": Step([(256, 9000), (256, 300)], **WIDE, options=FP8),
}
# fmt: on


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_step_matches_float64(step, on_path, device):
    config = on_path(fp8=step.cache_dtype == E4M3 or "fp8" in step.options)
    if config is None and step.cache_dtype != E4M3:  # the reference computes in 16 bits, and says so if asked for 8
        step = replace(step, options={**step.options, "fp8": False})
    step.run(device, None if step.dim > 256 else config)  # no Hopper kernel is so wide


@pytest.mark.hopper
@pytest.mark.parametrize("name", GPU_STEPS)
def test_a_long_step_matches_float64_and_repeats(name, device):
    step, lse = GPU_STEPS[name], "fp8" not in name or "from" in name
    assert torch.equal(step.run(device, lse=lse), step.run(device, lse=lse))


@pytest.mark.hopper
def test_unpadded_tiles_read_pages_and_split_keys(device):
    Step(LONG, heads=(8, 2), dim=192, v_dim=128, spare_rows=3).run(device, KernelConfig(block_k=128))


@pytest.mark.parametrize("shape", [(), (2,)], ids=["one number", "one for each head"])
def test_expanded_descales_are_read_where_they_lie(shape, on_path, device):
    step = Step([(130, 600), (1, 40), (3, 9)], heads=(4, 2), cache_dtype=E4M3)
    q, k, v, keywords = step.build(device)
    for name in ("k_descale", "v_descale"):
        keywords[name] = keywords[name].flatten()[: math.prod(shape)].view(shape).expand(3, 2)
    step.check(fused_mqa_kernel(q, k, v, config=on_path(fp8=True), **keywords), None, q, k, v, keywords)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_a_nan_in_an_e4m3_cache_reaches_its_own_request_alone(dtype, device):
    q, k, v, keywords = Step([(70, 900), (40, 700)], heads=(4, 1), dim=128, dtype=dtype, cache_dtype=E4M3).build(device)
    v.view(torch.uint8)[keywords["page_table"][1, 0], 3, 0, 5] = 0x7F
    out = fused_mqa_kernel(q, k, v, **keywords)
    assert out[:70].isfinite().all() and out[70:, :, 5].isnan().all()


def test_a_request_without_keys_gets_zeros_whatever_its_q_holds(on_path, device):
    q, k, v, keywords = Step([(1, 70), (1, 0)]).build(device)
    q[1] = torch.nan
    assert not fused_mqa_kernel(q, k, v, config=on_path(), **keywords)[1].any()


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_fp8_rounds_the_long_chunks_that_its_copy_has_room_for(room, monkeypatch, fresh_plans, device):
    monkeypatch.setattr(staging, "ROOM_BYTES", room)
    step = Step([(128, 150), (2, 100), (128, 150)], heads=(2, 1))
    exact, rounded = step.run(device), replace(step, options=FP8).run(device)
    assert [bool(part.abs().max() > 2e-3) for part in (exact - rounded).split([128, 2, 128])] == [True, False, room > 0]


@pytest.mark.hopper
@pytest.mark.parametrize("captured", [[(1, 500)] * 4, [(200, 900), (1, 5), (1, 700), (54, 54)]], ids=["short", "mixed"])
@pytest.mark.parametrize("options", [{}, FP8], ids=["16bit", "fp8"])
def test_a_graph_follows_the_mix(captured, options, device):
    def step_of(requests):
        spare = 300 - sum(q_len for q_len, _ in requests)
        return Step(requests, **WIDE, capacity=2048, spare_rows=spare, options=options, max_q=max(captured)[0])

    q, k, v, keywords = step_of(captured).build(device)
    keywords |= {"return_softmax_lse": True, "config": KernelConfig(path="hopper")}
    fused_mqa_kernel(q, k, v, **keywords)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = fused_mqa_kernel(q, k, v, **keywords)
    for seed, requests in enumerate(
        [[(1, 9), (0, 0), (1, 2000), (0, 0)], [(3, 2000), (160, 1500), (1, 1), (130, 130)]]
    ):
        *tensors, given = step_of(requests).build(device, seed + 1)
        names = "cu_seqlens_q", "cache_seqlens", "page_table"
        for old, new in zip([q, k, v, *map(keywords.get, names)], [*tensors, *map(given.get, names)], strict=True):
            old.copy_(new)
        graph.replay()
        step_of(requests).check(out, lse, q, k, v, keywords)
