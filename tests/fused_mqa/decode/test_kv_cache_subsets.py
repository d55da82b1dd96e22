"""A `KVCache` that serves some of its sequences at a time, from a pool of pages."""

import copy

import pytest
import torch

from fused_mqa import KVCache, reference


@pytest.fixture
def pooled(device):
    def build(pages=6, **options):
        return KVCache(3, 4096, 1, 64, dtype=torch.float16, device=device, page_size=16, pages=pages, **options)

    return build


@pytest.mark.parametrize(("tokens", "fp8"), [(3, False), (40, False), (3, True)])
def test_some_sequences_attend_with_their_own_counts(tokens, fp8, on_path, pooled, draw, ints, assert_rows_close):
    config, cache, sinks = on_path(fp8), pooled(pages=9, fp8=fp8), draw(4) + 2
    cache.append(*draw(2, 3, 20, 1, 64), counts=[20, 5, 9])
    q, new, counts = draw(2, tokens, 4, 64), draw(2, 2, tokens, 1, 64), [tokens - 2, tokens]
    options = {"causal": True, "sinks": sinks, "return_softmax_lse": True}

    out, lse = cache.attend(q, *new, counts=counts, sequences=ints([2, 0]), config=config, **options)

    assert cache.lengths.tolist() == [20 + tokens, 5, 7 + tokens]
    for b, (row, count) in enumerate(zip([2, 0], counts, strict=True)):
        k, v = (x[None].double() for x in cache.read(row))
        torch.testing.assert_close(v[0, -count:], new[1, b, :count].double(), rtol=0.07 * fp8, atol=0.01 * fp8)
        expected, expected_lse = reference.attention(q[b, None, :count].double(), k, v, **options)
        assert_rows_close(out[b, None, :count], expected, epsilons=1 + fp8)
        torch.testing.assert_close(lse[b, None, :, :count].double(), expected_lse, atol=2e-3, rtol=0)
    assert not out[0, -2:].any() and (lse[0, :, -2:] == -torch.inf).all()


def test_queries_after_a_padded_append_need_its_counts(pooled, draw, assert_rows_close):
    cache, (q, k, v) = pooled(), draw(3, 3, 5, 1, 64)
    cache.append(k, v, counts=[5, 2, 0])
    with pytest.warns(UserWarning, match="give attend the same counts"):
        cache.attend(q, causal=True)
    expected = reference.attention(*(x[1:2, :2].double() for x in (q, k, v)), causal=True)
    assert_rows_close(cache.attend(q, causal=True, counts=[5, 2, 0])[1:2, :2], expected)


def test_a_pool_takes_only_its_pages_and_hands_them_on(pooled, draw):
    cache, (k, v) = pooled(), draw(2, 1, 80, 1, 64)
    assert cache.nbytes == 6 * 16 * 64 * 4
    cache.append(k, v, sequences=[1])
    cache.append(k, v, sequences=[2], counts=[3])
    with pytest.raises(ValueError, match="need 5 more pages, but the pool has 0 free"):
        cache.append(k, v, sequences=[0])
    assert cache.lengths.tolist() == [0, 80, 3]
    cache.truncate([0, 17, 3])
    assert cache.free_pages == 3
    cache.append(v, k, sequences=[0], counts=[48])
    for row, (keys, length) in enumerate([(v, 48), (k, 17), (k, 3)]):
        assert torch.equal(cache.read(row)[0], keys[0, :length].float())


@pytest.fixture
def sharing(pooled, draw):
    """Sequences 0 and 1 have the same 24 tokens, in the same two pages."""

    def build(**options):
        cache, k = pooled(**options), draw(1, 24, 1, 64).expand(2, -1, -1, -1)
        cache.append(k, k, sequences=[0, 1])
        cache.page_table[1] = cache.page_table[0]
        return cache

    return build


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
@pytest.mark.parametrize(("kept", "free"), [(0, 3), (5, 2), (16, 3), (20, 2)])
def test_a_shared_page_outlives_the_truncation_of_its_first_owner(kept, free, format, sharing, draw):
    with torch.inference_mode():
        cache, new = sharing(format=format), draw(1, 16, 1, 64)
        held = torch.stack(cache.read(1))
        cache.truncate([kept, 24, 0])
        cache.append(new, new, sequences=[0])
        assert torch.equal(torch.stack(cache.read(1)), held) and cache.free_pages == free
        assert torch.equal(torch.stack(cache.read(0))[:, :kept], held[:, :kept])


def test_the_last_holder_of_a_page_needs_no_copy_and_a_refusal_changes_nothing(sharing, draw):
    cache, new = sharing(pages=4), draw(2, 9, 1, 64)
    with pytest.raises(ValueError, match="need 3 more pages, but the pool has 2 free"):
        cache.append(new, new, sequences=[0, 1])
    cache.append(new, new, sequences=[0, 1], counts=[8, 9])
    assert cache.free_pages == 0
    assert all(torch.equal(cache.read(b)[0][24:], new[b, : 8 + b].float()) for b in range(2))


def test_a_replay_writes_to_no_shared_page_until_reserve_has_copied_it(sharing, draw, monkeypatch):
    cache, new = sharing(), draw(3, 2, 1, 64)
    cache.truncate([20, 24, 0])
    held = cache.read(1)[0]
    for wanted, length in ((0, 20), (22, 22)):
        cache.reserve([wanted, 0, 0])
        with monkeypatch.context() as patch:
            patch.setattr(cache, "_capturing", lambda: True)
            cache.append(new, new, counts=[2, 0, 0])
        assert cache.lengths.tolist() == [length, 24, 0] and torch.equal(cache.read(1)[0], held)
    assert cache.overflowed.tolist() == [True, False, False]


def test_a_copy_made_in_inference_mode_follows_its_table(sharing, draw):
    with torch.inference_mode():
        cache = copy.deepcopy(sharing())
        cache.append(*draw(2, 3, 1, 1, 64))
    assert cache.free_pages == 2 and not torch.equal(cache.read(0)[0], cache.read(1)[0])


def test_truncate_leaves_the_pages_that_others_reserved(pooled, draw):
    cache = pooled()
    cache.append(*draw(2, 3, 9, 1, 64), counts=[9, 9, 0])
    cache.reserve(32)
    cache.truncate([3, 4096, 0])
    assert cache.free_pages == 1
    cache.truncate(0)
    assert cache.free_pages == 6


def test_a_page_outside_the_pool_is_refused_before_anything_is_written(sharing, draw):
    cache = sharing()
    cache.page_table[1, 1] = 6
    with pytest.raises(ValueError, match="page_table names page 6"):
        cache.append(*draw(2, 3, 1, 1, 64))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sequences": [1, 1]}, "distinct"),
        ({"sequences": [0, 3]}, "from 0 to 2"),
        ({"sequences": [0]}, "for 1 sequences"),
        ({"sequences": [0, 1], "counts": [1, 1, 1]}, "counts has 3 entries"),
    ],
)
def test_wrong_sequences_are_refused(keywords, message, pooled, draw):
    cache = pooled()
    with pytest.raises(ValueError, match=message):
        cache.append(*draw(2, 2, 4, 1, 64), **keywords)
    assert cache.free_pages == 6


@pytest.mark.gpu
def test_a_replay_stops_at_the_pages_that_were_reserved(pooled, draw):
    cache, (q, k, v) = pooled(), draw(3, 3, 8, 1, 64)
    cache.attend(q, k, v)
    cache.reserve([32, 16, 16])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cache.attend(q, k, v)
    for _ in range(3):
        graph.replay()
    assert cache.lengths.tolist() == [32, 16, 16] and cache.overflowed.tolist() == [False, True, True]
    cache.attend(q[:1], k[:1], v[:1], sequences=[2])
    assert torch.equal(cache.read(2)[1], v[[2, 2, 0]].flatten(0, 1).float())
