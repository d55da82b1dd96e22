"""Offsets, page ids and cache rows that no check on the host can see."""

from dataclasses import replace

import pytest
import torch

from fused_mqa import attention_varlen, fused_mqa_kernel
from tests.fused_mqa.step.cases import E4M3, Step

PADDING = [(0, 0), (0, 0)]
STEPS = {
    "single tokens": Step([(1, 70), (1, 9), *PADDING], spare_rows=2),
    "a chunk": Step([(1, 600), (130, 300), *PADDING], spare_rows=1),
    "a chunk, no spare rows": Step([(130, 300), (2, 40), *PADDING]),
    "a copied chunk": Step([(1, 70), (130, 300), *PADDING], cache_dtype=E4M3, spare_rows=1),
    "fp8": Step([(1, 70), (130, 300), *PADDING], options={"fp8": True}, sinks=True),
}


def config_for(step, on_path):
    if (config := on_path(fp8=step.cache_dtype == E4M3 or "fp8" in step.options)) is None and "fp8" in step.options:
        pytest.skip("the reference computes in 16 bits")
    return config


@pytest.mark.parametrize("padding", [-1, 0, 1])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_offsets_that_fall_are_empty_requests(step, padding, on_path, device):
    q, k, v, keywords = step.build(device)
    keywords["cu_seqlens_q"][-2:] = padding
    step.check(
        *fused_mqa_kernel(q, k, v, **keywords, return_softmax_lse=True, config=config_for(step, on_path)),
        q,
        k,
        v,
        keywords,
    )


@pytest.mark.parametrize("padding", [-1, 0])
def test_so_they_are_over_a_latent_cache(padding, on_path, draw, ints):
    q, cache = draw(4, 16, 576), draw(4, 64, 1, 576)
    keywords = {"cache_seqlens": ints([9, 60, 0, 0]), "max_seqlen_q": 2, "causal": True, "config": on_path()}
    fallen, level = (
        fused_mqa_kernel(q, cache, cache[..., :512], cu_seqlens_q=ints([0, 1, 3, last, last]), **keywords)
        for last in (padding, 3)
    )
    assert torch.equal(fallen, level) and fallen[:3].any(-1).all()


@pytest.mark.parametrize("options", [{}, {"fp8": True}], ids=["16bit", "fp8"])
@pytest.mark.parametrize("padding", [-1, 0])
def test_so_they_are_in_packed_prefill_and_its_gradients(padding, options, on_path, draw, ints):
    if (config := on_path(fp8=bool(options))) is None and options:
        pytest.skip("the reference computes in 16 bits")
    qkv, results = [draw(204, heads, 64).requires_grad_(not options) for heads in (2, 1, 1)], []
    for last in (padding, 200):
        offsets = ints([0, 70, 200, last, last, last])
        out = attention_varlen(*qkv, offsets, offsets, 130, 130, causal=True, config=config, **options)
        results.append([out, *([] if options else torch.autograd.grad(out, qkv, out.detach()))])
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-3)
    assert results[0][0][:200].any(-1).all()


def inside_nan(x):
    """The same values in the middle of a larger tensor."""
    whole = torch.full((3 * len(x), *x.shape[1:]), torch.nan, device=x.device).to(x.dtype)
    whole[len(x) : 2 * len(x)] = x.float().nan_to_num().to(x.dtype)
    return whole, whole[len(x) : 2 * len(x)]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_no_page_outside_the_pool_is_read(step, on_path, device):
    q, k, v, keywords = replace(step, requests=step.requests[:2]).build(device)
    (_, k), (_, v), keywords["config"] = inside_nan(k), inside_nan(v), config_for(step, on_path)
    right = fused_mqa_kernel(q, k, v, **keywords)
    for wrong in (len(k), -1, 2**31 - 1):
        keywords["page_table"][1, 0] = wrong
        out, first = fused_mqa_kernel(q, k, v, **keywords), step.requests[0][0]
        assert out.isfinite().all() and torch.equal(out[:first], right[:first])


@pytest.mark.parametrize("width", [64, 576])
@pytest.mark.parametrize("name", ["page_table", "cache_batch_idx"])
@pytest.mark.parametrize("wrong", [-1, 4])
def test_nothing_is_read_or_written_through_a_wrong_index(name, wrong, width, on_path, draw, ints):
    whole, cache = inside_nan(draw(4, 16, 1, width + 64 * (width == 64)))
    k, v = (cache[..., :64], cache[..., 64:]) if width == 64 else (cache, cache[..., :512])
    before, new = whole.clone(), draw(2, 1, 1, width)
    index = ints([[2], [wrong]] if name == "page_table" else [2, wrong])
    new_v = new[..., : v.shape[3]]
    out = fused_mqa_kernel(
        draw(2, 1, 16, width), k, v, new, new_v, cache_seqlens=ints([5, 5]), config=on_path(), **{name: index}
    )
    changed = (whole.nan_to_num(7) != before.nan_to_num(7)).any(-1).nonzero().tolist()
    assert changed == [[4 + 2, 5, 0]] and out.isfinite().all()
