"""A sequence's centre depends on its own first keys alone, however they arrive and whoever shares their page."""

import pytest
import torch

from fused_mqa import KVCache, reference
from fused_mqa.common import devices
from fused_mqa.dispatch import plan_cache
from fused_mqa.formats import centre

FORMATS = ["fp8", "int8", "int4"]


@pytest.fixture(params=["kernels", "pytorch"])
def make(request, device):
    if request.param == "pytorch":
        request.getfixturevalue("without_triton")

    def build(format="int8", batch=2, kv_heads=1, head_dim=64, dtype=torch.float16, **options):
        if format == "fp8" and not devices.has_fp8(torch.device(device)) and request.param == "kernels":
            pytest.skip("this GPU has no FP8")
        where = device if request.param == "kernels" else "cpu"
        return Filled(batch, 64, kv_heads, head_dim, dtype=dtype, device=where, format=format, **options)

    return build


class Filled(KVCache):
    def add(self, row, keys, **keywords):
        """Appends keys, [tokens, kv_heads, dim], to one sequence. They are its values too."""
        keys = keys[None].to(self.device)
        self.append(keys, keys, sequences=[row], **keywords)
        return self

    def keys(self, row):
        return self.read(row)[0].cpu()

    def error(self, row, keys):
        return float((self.keys(row) - keys).square().mean().sqrt())


def normal(tokens, seed=0, offset_at=None, kv_heads=1, head_dim=64):
    keys = torch.randn(tokens, kv_heads, head_dim, generator=torch.Generator().manual_seed(seed))
    if offset_at is not None:
        keys[..., offset_at : offset_at + 4] += 100
    return keys.half()


def chosen(keys):
    return centre.choose_in_pytorch(keys[None].float(), torch.tensor([len(keys)]))[0, 0]


def test_a_channel_loses_as_much_of_its_mean_as_enlarges_no_key():
    keys = torch.zeros(16, 1, 8)
    keys[..., :5] = torch.tensor([100, 100, -100, 100, 0.5])
    keys[0, 0, 1:4] = torch.tensor([30, -40, -1])
    assert chosen(keys).tolist() == [100, 60, -80, 0, 0, 0, 0, 0]


def test_keys_that_are_nearly_the_same_have_nearly_the_same_centre():
    keys, ramp = normal(16).float() * 0.1, torch.zeros(16, 1, 64)
    keys[..., 0], ramp[..., 0] = 0, 0.002
    centres = torch.stack([chosen(keys + step * ramp)[0] for step in range(150)])
    assert centres[0] == 0 and centres[-1] > 0.29 and centres.diff().abs().max() < 0.01


@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_a_key_that_is_not_finite_leaves_no_trace_once_it_is_forgotten(odd, make):
    keys = normal(20, offset_at=0)
    spoilt = keys.clone()
    spoilt[7, 0, 9] = odd
    cache = make().add(0, spoilt).add(1, keys)
    cache.truncate([7, 20])
    assert cache.error(0, keys[:7]) < 0.3
    assert torch.equal(cache.add(0, keys[7:]).keys(0), cache.keys(1))


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "dtype", "options"),
    [
        (3, 72, torch.float16, {"page_size": 4}),
        (2, 256, torch.bfloat16, {"iterations": 2}),
        (1, 8, torch.bfloat16, {"incoherent": False, "page_size": 1}),
    ],
)
def test_the_kernel_agrees_with_pytorch(kv_heads, head_dim, dtype, options, device, draw, monkeypatch, fresh_plans):
    keys = draw(3, 40, kv_heads, head_dim, dtype=dtype) + 5 * draw(3, 1, kv_heads, head_dim, dtype=dtype)
    keys[..., 3] += 200
    angles = draw(64, 2).float() * 0.01
    centres = []
    for where in (device, "cpu"):
        cache = KVCache(3, 64, kv_heads, head_dim, dtype=dtype, device=where, format="int8", **options)
        rope = {"rotary_cos": angles.cos().to(where), "rotary_sin": angles.sin().to(where)}
        for part, counts in ((keys[:, :3], [3, 0, 1]), (keys[:, 3:], [37, 2, 5])):
            cache.append(part.to(where), part.to(where), counts=counts, **rope)
        centres.append(cache._encoding.centres.float().cpu())
        monkeypatch.setattr(devices, "INTERPRETED", False)
        plan_cache.clear()
    assert centres[1].abs().max() > 10
    torch.testing.assert_close(*centres, atol=0.1, rtol=0.01)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("format", FORMATS)
def test_a_request_is_rounded_as_it_would_be_alone(format, page_size, make):
    other, own = normal(24, 1, offset_at=0), normal(24, 2, offset_at=8)
    alone = make(format, page_size=page_size).add(0, own)
    cache = make(format, page_size=page_size).add(0, other).add(1, own)
    assert torch.equal(cache.keys(1), alone.keys(0))
    cache.truncate(torch.tensor([0, 24], dtype=torch.int32, device=cache.device))
    assert torch.equal(cache.add(0, own[:2]).add(0, own[2:]).keys(0), alone.keys(0))
    assert alone.error(0, own) < 1.1 * make(format).add(0, normal(24, 2)).error(0, normal(24, 2))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_first_tokens_that_come_one_by_one_are_stored_as_if_they_came_at_once(in_a_graph, format, make, monkeypatch):
    keys = normal(40, offset_at=0, kv_heads=2)
    keys[0, :, 20:24] += 100  # an outlier
    cache = make(format, kv_heads=2, page_size=16).add(1, keys)
    monkeypatch.setattr(cache, "_capturing", lambda: in_a_graph)
    for part in keys.split([1, 1, 12, 3, 23]):
        cache.add(0, part)
    assert torch.equal(cache.keys(0), cache.keys(1))


def test_forgotten_tokens_have_no_say(make):
    keys = normal(20, offset_at=0)
    cache = make().add(1, keys).add(0, keys[:1]).add(0, normal(20, 1))
    cache.truncate([1, 20])
    assert torch.equal(cache.add(0, keys[1:]).keys(0), cache.keys(1))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}], ids=str)
def test_each_sequence_gets_its_own_centre_back_in_the_lse(options, tokens, format, device, draw):
    if format == "fp8" and not devices.has_fp8(torch.device(device)):
        pytest.skip("this GPU has no FP8")
    cache = KVCache(2, 160, 2, 128, dtype=torch.float16, device=device, format=format, page_size=16)
    cache.page_table.copy_(cache.page_table.flip(0, 1))
    q, k = draw(2, tokens, 2, 128), draw(2, 140, 2, 128) + 6 * draw(2, 1, 2, 128)
    cache.append(k, k)
    _, lse = cache.attend(q, sequences=[1, 0], return_softmax_lse=True, **options)
    held = (torch.stack(x) for x in zip(cache.read(1), cache.read(0), strict=True))
    torch.testing.assert_close(
        lse, reference.attention(q.float(), *held, return_softmax_lse=True, **options)[1], atol=0.02, rtol=0
    )


@pytest.mark.parametrize("pages", [None, 8])
def test_a_sequence_that_began_alike_keeps_its_own_pages_as_they_are(pages, make):
    keys = normal(40, offset_at=0)
    cache = make(page_size=16, pages=pages).add(0, keys[:16]).add(0, normal(9, 1)).add(1, keys[:5]).add(1, keys[5:])
    held = cache.keys(1)
    cache.page_table[1, 0] = cache.page_table[0, 0]
    assert torch.equal(cache.keys(1), held)


@pytest.mark.parametrize("pages", [None, 8])
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_a_sequence_that_began_otherwise_has_its_own_pages_rounded_again(format, pages, make):
    first, second = normal(16, 1, offset_at=0), normal(40, 2, offset_at=8)
    cache = make(format, page_size=16, pages=pages).add(0, first).add(1, second)
    cache.page_table[1, 0] = cache.page_table[0, 0]
    joined = torch.cat([first, second[16:]])
    assert cache.error(1, joined) < 1.1 * make(format).add(0, joined).error(0, joined)


def test_a_page_cannot_follow_two_centres(make):
    cache = make(page_size=16).add(0, normal(32, 1, offset_at=0)).add(1, normal(32, 2, offset_at=8))
    held = cache.keys(1)
    cache.page_table[1, 1] = 1
    with pytest.raises(ValueError, match="page 1 to sequences that begin with different keys"):
        cache.keys(0)
    cache.page_table[1, 1] = 5
    assert torch.equal(cache.keys(1), held)


@pytest.mark.parametrize("lender_stays", [False, True])
def test_a_short_shared_prefix_goes_on_as_if_it_were_the_sequences_own(lender_stays, make):
    keys = normal(20, offset_at=0)
    cache = make(batch=3, page_size=16, pages=8).add(2, keys).add(0, keys[:3]).add(0, normal(9, 1)).add(1, normal(3, 2))
    cache.page_table[1, 0] = cache.page_table[0, 0]
    if not lender_stays:
        cache.truncate([0, 3, 20])
    assert torch.equal(cache.add(1, keys[3:]).keys(1), cache.keys(2))


def test_a_replay_over_anothers_first_page_leaves_its_keys_alone(make, monkeypatch):
    first, second = normal(20, 1, offset_at=0), normal(20, 2, offset_at=8)
    cache = make(page_size=16).add(0, first[:5]).add(1, second[:5])
    monkeypatch.setattr(cache, "_capturing", lambda: True)
    cache.page_table.copy_(cache.page_table.flip(0))
    assert cache.add(0, second[5:7]).add(0, second[7:]).error(0, second) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_first_tokens_under_graph_replay(format, draw):
    cache, once = (KVCache(2, 64, 2, 128, dtype=torch.float16, device="cuda", format=format) for _ in range(2))
    q, keys = draw(2, 1, 8, 128), draw(2, 24, 2, 128) + 6 * draw(2, 1, 2, 128)
    token = keys[:, :1].clone()
    cache.attend(q, token, token)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cache.attend(q, token, token)
    cache.truncate(0)
    for end in range(1, 25):
        token.copy_(keys[:, end - 1 : end])
        graph.replay()
        once.truncate(0)
        once.append(keys[:, :end], keys[:, :end])
        torch.testing.assert_close(out, once.attend(q), atol=0.05, rtol=0.01)
