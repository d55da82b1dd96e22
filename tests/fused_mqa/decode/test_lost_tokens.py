"""A sequence whose tokens the cache could not hold gets NaN, on every route, and no other changes."""

import pytest
import torch

from fused_mqa import KVCache, fused_mqa_kernel

E4M3 = torch.float8_e4m3fn


def assert_only_spoilt(results, expected, b):
    for x, unharmed in zip(results, expected, strict=True):
        others = [index for index in range(len(x)) if index != b]
        assert x[b].isnan().all() and x[others].isfinite().all()
        torch.testing.assert_close(x[others], unharmed[others], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("tokens", "head_dim", "options"),
    [
        (2, 64, {}),
        (2, 64, {"num_splits": 3, "causal": True}),
        (130, 64, {"causal": True}),
        (2, 576, {}),
        (2, 576, {"num_splits": 3}),
    ],
    ids=["decode", "split", "prefill", "latent", "latent split"],
)
def test_new_tokens_that_do_not_fit(tokens, head_dim, options, on_path, draw, ints):
    q, new, cache = draw(3, tokens, 2, head_dim), draw(3, tokens, 1, head_dim), draw(3, 192, 1, head_dim)
    options = {**options, "sinks": draw(2), "return_softmax_lse": True, "config": on_path()}

    def step(lengths):
        k = cache.clone()
        return *fused_mqa_kernel(q, k, k[..., :512], new, new[..., :512], cache_seqlens=ints(lengths), **options), k

    *results, written = step([5, 193 - tokens, 192 - tokens])
    assert_only_spoilt(results, step([5, 0, 192 - tokens])[:2], 1)
    assert torch.equal(written[1], cache[1])


def test_a_strided_output_of_a_chunk_is_spoilt_in_place(on_path, draw, ints):
    q, new, (k, v) = draw(2, 130, 2, 64), draw(2, 130, 1, 64), draw(2, 2, 160, 1, 64)
    wide = q.new_zeros(2, 130, 2, 128)
    fused_mqa_kernel(q, k, v, new, new, cache_seqlens=ints([31, 30]), out=wide[..., :64], config=on_path())
    assert wide[0, ..., :64].isnan().all() and wide[1].isfinite().all() and not wide[..., 64:].any()


@pytest.mark.parametrize(("format", "tokens"), [(None, 3), ("int8", 3), ("int8", 130)])
def test_a_replay_that_lost_tokens_gives_nan_until_truncate(format, tokens, on_path, draw, ints, device, monkeypatch):
    options = {"causal": True, "return_softmax_lse": True, "config": on_path()}
    cache, roomy = (
        KVCache(2, tokens + room, 1, 128, dtype=torch.float16, device=device, format=format) for room in (4, 40)
    )
    q, new = draw(2, tokens, 2, 128), draw(2, tokens, 1, 128)
    for each in (cache, roomy):
        each.append(new[:, :3], new[:, :3], counts=[3, 1])
        each.append(new[:, :3], new[:, :3], counts=[3, 1])
    monkeypatch.setattr(cache, "_capturing", lambda: True)
    one, packed = (q[:, :1], new[:, :1], new[:, :1]), {"cu_seqlens_q": ints([0, 1, 2]), "max_seqlen_q": 1}
    for arguments in ((q, new, new), one, one[:1]):
        assert_only_spoilt(cache.attend(*arguments, **options), roomy.attend(*arguments, **options), 0)
    assert cache.attend(q[:, 0], **packed).isnan().flatten(1).float().mean(1).tolist() == [1, 0]
    cache.truncate(2)
    assert cache.attend(*one, **options)[0].isfinite().all()


@pytest.mark.parametrize(("format", "tokens"), [(None, 1), (None, 130), ("int8", 1), ("int8", 130)])
def test_a_call_that_only_attends_reads_the_flags_on_the_device(format, tokens, on_path, draw, ints, device):
    """So does a graph of it, even if that was captured before any graph that appends."""
    cache, options = KVCache(2, 140, 1, 128, dtype=torch.float16, device=device, format=format), {"config": on_path()}
    cache.append(*draw(2, 2, 135, 1, 128))
    q, offsets = draw(2, tokens, 2, 128), ints([0, tokens, 2 * tokens])
    whole = cache.attend(q, causal=True, return_softmax_lse=True, **options)
    cache.overflowed[1] = True
    assert_only_spoilt(cache.attend(q, causal=True, return_softmax_lse=True, **options), whole, 1)
    packed = cache.attend(q.flatten(0, 1), causal=True, cu_seqlens_q=offsets, max_seqlen_q=tokens, **options)
    assert packed[:tokens].isfinite().all() and packed[tokens:].isnan().all()


def test_queries_past_a_count_stay_zero(on_path, draw, device, monkeypatch):
    cache, q = KVCache(1, 4, 1, 64, dtype=torch.float16, device=device, page_size=4, pages=1), draw(1, 3, 1, 64)
    monkeypatch.setattr(cache, "_capturing", lambda: True)  # so it has no page, and no key at all
    out = cache.attend(q, q, q, counts=[2], config=on_path())
    assert out[0, :2].isnan().all() and not out[0, 2].any()


@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("which", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("owner", ["caller", "KVCache"])
def test_a_value_past_the_range_of_e4m3(owner, which, tokens, on_path, draw, ints, device):
    q, new = draw(3, tokens, 2, 64, dtype=torch.bfloat16), draw(2, 3, 20, 1, 64, dtype=torch.bfloat16)
    config, descale = on_path(fp8=True), torch.full((3, 1), 2.0, device=device)

    def attend(size):
        new[which, 1, 18, 0, 7] = size
        if owner == "KVCache":
            cache = KVCache(3, 32, 1, 64, dtype=q.dtype, device=device, format="fp8", incoherent=False)
            return cache.attend(q, *new, config=config)
        k, v = torch.zeros(2, 3, 32, 1, 64, dtype=E4M3, device=device)
        keywords = {"cache_seqlens": ints([0, 0, 0]), "k_descale": descale, "v_descale": descale, "config": config}
        return fused_mqa_kernel(q, k, v, *new, **keywords)

    largest = 114_688 if owner == "KVCache" else 2 * 448
    unharmed = attend(largest)
    assert unharmed.isfinite().all()
    assert_only_spoilt([attend(1.1 * largest)], [unharmed], 1)
