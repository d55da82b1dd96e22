"""vLLM's `int8_per_token_head` cache on our back end, under the stand-in."""

import sys
from functools import partial

import pytest
import torch

from fabench import vllm_plugin
from fused_mqa import UnsupportedError, reference
from fused_mqa.call.storage import Encoding
from fused_mqa.formats import cache as formats
from fused_mqa.integrations.vllm import int8
from tests.fused_mqa.integrations import fake_vllm
from tests.fused_mqa.integrations.fake_vllm import PAGE, AttentionBackendEnum, config, metadata
from tests.fused_mqa.prefill.cases import rel_error

HEADS, KV_HEADS, DIM, PAGES = 4, 2, 32, 16
# The order in memory of a layer, a page, a head, a token and a byte.
LAYOUTS = {"tokens first": (0, 1, 3, 2, 4), "heads first": (0, 1, 2, 3, 4), "layers within a head": (1, 2, 0, 3, 4)}


@pytest.fixture
def backend(monkeypatch):
    fake_vllm.install(partial(monkeypatch.setitem, sys.modules), config())
    vllm_plugin.register()
    return AttentionBackendEnum.CUSTOM.get_class()


@pytest.fixture
def build(backend):
    def implementation(window=None, sinks=None):
        return backend.get_impl_cls()(HEADS, DIM, 0.2, KV_HEADS, None, window, int8.NAME, sinks=sinks)

    return implementation


@pytest.fixture
def caches(backend, device):
    """Of two layers. Their bytes are those of NaN scales."""

    def new(order=LAYOUTS["tokens first"], dim=DIM):
        shape = 2, *backend.get_kv_cache_shape(PAGES, PAGE, KV_HEADS, dim, int8.NAME)
        return torch.empty_permuted(shape, order, dtype=torch.int8, device=device).fill_(-1)

    return new


def slots_of(pages, first, end):
    positions = torch.arange(first, end, device=pages.device)
    return pages[positions // PAGE].long() * PAGE + positions % PAGE


def read(cache, slots):
    """K and V in float32."""
    own = int8.keywords(cache.shape[3] // 2 - 4, torch.half, cache.device)
    stored = [x[slots // PAGE, slots % PAGE] for x in int8.views(cache)]
    return formats.decode(*stored, 0, Encoding(None, own["hadamard"]), own["format"])


def test_both_releases_get_the_bytes_that_vllm_counts(backend):
    assert backend.supports_kv_cache_dtype(int8.NAME) and not backend.supports_kv_cache_dtype("int4_per_token_head")
    assert backend.get_kv_cache_shape(5, PAGE, 8, 128, int8.NAME) == (5, 8, PAGE, 264)
    rounded, wide = (fake_vllm.spec(8, 128, 128, dtype, "0.36") for dtype in (torch.int8, torch.half))
    assert backend.customize_spec(rounded).state_content_bytes == 264 and backend.customize_spec(wide) == wide


@pytest.mark.parametrize(("layout", "dim"), [*((name, DIM) for name in LAYOUTS), ("tokens first", 72)])
def test_tokens_are_written_to_their_slots_and_nowhere_else(layout, dim, build, caches, draw, ints):
    (other, cache), slots = caches(LAYOUTS[layout], dim), ints([35, -1, 0, PAGES * PAGE, PAGES * PAGE - 1]).long()
    _, k, v = draw(7, 3, KV_HEADS, dim).unbind(1)  # slices of the QKV product, with rows of padding
    build().do_kv_cache_update(None, k, v, cache, slots)
    for held, given in zip(read(cache, slots[::2]), (k, v), strict=True):
        assert rel_error(held, given[:5:2].double()) < 0.008
    for part in int8.views(cache):
        part[slots[::2] // PAGE, slots[::2] % PAGE] = -1
    assert (cache == -1).all() and (other == -1).all()


def test_a_layout_that_scatters_a_heads_tokens_is_refused(caches):
    with pytest.raises(UnsupportedError, match="in one piece"):
        int8.views(caches((1, 3, 0, 2, 4))[0])


def test_a_pages_bytes_do_not_depend_on_how_or_beside_what_it_was_written(build, caches, draw, ints):
    (at_once, in_pieces), implementation = caches(), build()
    k, v, slots = draw(32, KV_HEADS, DIM) + 5, draw(32, KV_HEADS, DIM), slots_of(ints([3, 7]), 0, 32)
    implementation.do_kv_cache_update(None, k, v, at_once, slots)
    for first, end in ((0, 1), (1, 19), (19, 32)):
        beside = 100 * draw(2, KV_HEADS, DIM)
        keys, values = (torch.cat([beside, x[first:end]]) for x in (k, v))
        implementation.do_kv_cache_update(None, keys, values, in_pieces, torch.cat([ints([0, 1]), slots[first:end]]))
    assert torch.equal(at_once[1:], in_pieces[1:]) and (at_once[3] != -1).any()


@pytest.mark.parametrize(
    ("chunk", "window", "path"), [(3, None, "triton"), (130, None, "triton"), (5, 9, "triton"), (5, 9, "reference")]
)
def test_requests_that_share_a_prefix_are_right_in_every_layer(chunk, window, path, build, caches, draw, ints, request):
    """The second request finds the first one's two pages in the prefix cache."""
    table, sinks = ints([[4, 9, 2] + [0] * 8, [4, 9, 1, 3, 5, 6, 7, 8, 10, 11, 12]]), window and draw(HEADS)
    implementation, step = build(window, sinks), metadata([1, chunk], [40, 32 + chunk], table)
    options = {
        "softmax_scale": 0.2,
        "window_size": (window - 1 if window else -1, 0),
        "sinks": window and sinks.double(),
    }
    for cache in caches():
        q, (k, v) = draw(1 + chunk, HEADS, DIM), draw(2, 40 + chunk, KV_HEADS, DIM)
        slots = torch.cat([slots_of(table[0], 0, 40), slots_of(table[1], 32, 32 + chunk)])
        implementation.do_kv_cache_update(None, k, v, cache, slots)
        if path == "reference":
            request.getfixturevalue("without_triton")
        out = implementation.forward(None, q, k, v, cache, step, torch.empty_like(q))
        for rows, tokens in ((slice(1), range(40)), (slice(1, None), [*range(32), *range(40, 40 + chunk)])):
            for keys_and_values, bound in ((read(cache, slots), 3e-3), ((k, v), 0.02)):
                seen = [x[None, list(tokens)].double() for x in keys_and_values]
                assert rel_error(out[rows], reference.attention(q[None, rows].double(), *seen, **options)[0]) < bound
    assert len(step.fused_mqa_plans) == 1
