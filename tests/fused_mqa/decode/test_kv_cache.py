from functools import partial

import pytest
import torch

from fused_mqa import UnsupportedError, explain, fused_mqa_kernel, reference
from fused_mqa.common import devices
from fused_mqa.kv_cache import KVCache


@pytest.fixture
def make(device):
    def build(batch=2, max_len=150, kv_heads=2, head_dim=64, dtype=torch.float16, **options):
        return KVCache(batch, max_len, kv_heads, head_dim, dtype=dtype, device=device, **options)

    return build


def relative_error(x, expected):
    return float((x - expected).norm() / expected.float().norm())


@pytest.mark.parametrize(("fp8", "page_size"), [(False, None), (False, 16), (True, None), (True, 16)])
def test_a_ragged_prompt_and_then_a_step(fp8, page_size, on_path, make, draw, ints, assert_rows_close):
    config, cache = on_path(fp8), make(fp8=fp8, page_size=page_size)
    if page_size:
        cache.page_table.copy_(cache.page_table.flip(0, 1))
    q, prompt, new = draw(2, 2, 4, 64), draw(2, 2, 40, 2, 64), draw(2, 2, 2, 2, 64)
    angles, lengths = draw(150, 16).float(), [40, 7]
    rope = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}

    cache.append(*prompt, counts=lengths, **rope)
    out = cache.attend(q, *new, causal=True, config=config, **rope)

    assert cache.lengths.tolist() == [42, 9]
    for b, length in enumerate(lengths):
        k, v = torch.cat([prompt[:, b, :length], new[:, b]], 1)
        k = reference.rotate(k[None], *rope.values())[0]
        held = cache.read(b)
        assert max(relative_error(held[0], k), relative_error(held[1], v)) < (0.03 if fp8 else 1e-4)
        turned = reference.rotate(q[b, None], *rope.values(), positions=ints([length, length + 1]))
        expected = reference.attention(turned.double(), *(x[None].double() for x in held), causal=True)
        assert_rows_close(out[b, None], expected)


@pytest.mark.parametrize("format", [None, "fp8", "int8"])
def test_packed_queries_of_any_number_equal_padded_ones(format, make, draw, ints):
    cache, q = make(batch=3, max_len=40, format=format, page_size=16), draw(2, 12, 2, 64)
    cache.append(*draw(2, 3, 40, 2, 64))
    for first, second in ((12, 1), (12, 12)):
        options = {"causal": True, "sequences": [2, 0]}
        padded, out = cache.attend(q, counts=[first, second], **options), torch.empty_like(q[0, :1]).repeat(30, 1, 1)
        rows = torch.cat([q[0, :first], q[1, :second]])
        packed = {"cu_seqlens_q": ints([0, first, len(rows)]), "max_seqlen_q": 12, "out": out[: len(rows)]}
        assert cache.attend(rows, **packed, **options) is packed["out"]
        torch.testing.assert_close(packed["out"], torch.cat([padded[0, :first], padded[1, :second]]))


@pytest.mark.parametrize("page_size", [None, 16])
def test_appending_past_the_end_is_an_error_that_changes_nothing(page_size, on_path, make, draw):
    config, cache, (k, v) = on_path(), make(max_len=10, page_size=page_size), draw(2, 2, 8, 2, 64)
    cache.append(k, v, counts=[2, 8])
    with pytest.raises(ValueError, match="sequence 1 would have 11 tokens, but max_len is 10"):
        cache.attend(draw(2, 3, 4, 64), k[:, :3], v[:, :3], config=config)
    assert cache.lengths.tolist() == [2, 8]
    cache.append(k, v, counts=[8, 2])
    assert torch.equal(cache.read(0)[0], torch.cat([k[0, :2], k[0]]).float())
    assert torch.equal(cache.read(1)[1], torch.cat([v[1], v[1, :2]]).float())
    assert not cache.overflowed.any()


def test_where_the_host_cannot_check_the_device_drops_the_write(make, draw, monkeypatch):
    cache, (k, v) = make(max_len=10), draw(2, 2, 8, 2, 64)
    cache.append(k, v, counts=[2, 8])
    monkeypatch.setattr(cache, "_capturing", lambda: True)
    cache.append(k, v, counts=[3, 3])
    assert cache.lengths.tolist() == [5, 8]
    assert cache.overflowed.tolist() == [False, True]
    assert torch.equal(cache.read(1)[0], k[1].float())


@pytest.mark.parametrize(("lengths", "spoilt"), [([1, 99], True), (9, True), ([1, 8], False), (4, False)], ids=str)
def test_a_sequence_that_lost_tokens_is_nan_until_it_is_truncated_itself(lengths, spoilt, make, draw, monkeypatch):
    cache, (k, v) = make(max_len=10), draw(2, 2, 8, 2, 64)
    cache.append(k, v, counts=[2, 8])
    monkeypatch.setattr(cache, "_capturing", lambda: True)
    cache.append(k, v, counts=[3, 3])
    cache.truncate(lengths)
    assert cache.attend(draw(2, 1, 2, 64)).isnan().flatten(1).any(1).tolist() == [False, spoilt]


def test_truncate_makes_room_again(make, draw, ints):
    cache, (k, v) = make(max_len=8), draw(2, 2, 8, 2, 64)
    cache.append(k, v)
    cache.truncate(ints([3, 99]))
    assert cache.lengths.tolist() == [3, 8]
    cache.truncate(0)
    cache.append(v, k)
    assert torch.equal(cache.read(0)[0], v[0].float())


def test_nbytes(make):
    elements = 2 * 150 * 2 * 128 * 2
    assert make(head_dim=128).nbytes == 2 * elements
    assert make(head_dim=128, fp8=True).nbytes == elements + 4 * 2 * 150 * 2
    for name, bits in (("fp8", 8), ("int8", 8), ("k8v4", 6), ("int4", 4)):
        assert make(head_dim=128, format=name).nbytes == elements * bits // 8 + 4 * 2 * 150 * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp8_keeps_its_precision_whatever_the_size_of_a_token(dtype, make, draw, assert_rows_close):
    cache, q = make(batch=4, kv_heads=1, dtype=dtype, fp8=True), draw(4, 1, 4, 64, dtype=dtype)
    sizes = torch.tensor([1e-3, 1, 100, 1e4], device=q.device).view(4, 1, 1, 1)
    k, v = (draw(2, 4, 8, 1, 64).float() * sizes).to(dtype)
    cache.append(k.flip(0), v)
    cache.append(k, v.flip(0))
    out = cache.attend(q, softmax_scale=1e-5)
    for b in range(4):
        held = cache.read(b)
        for x, given in zip(held, (torch.cat([k[3 - b], k[b]]), torch.cat([v[b], v[3 - b]])), strict=True):
            assert max(map(relative_error, x, given)) < 0.04
        expected = reference.attention(q[b, None].double(), *(x[None].double() for x in held), softmax_scale=1e-5)
        assert_rows_close(out[b, None], expected)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_fp8_averages_equal_values_exactly(value, make, draw, device):
    length = 131072 if device == "cuda" else 64
    cache, k = make(batch=1, max_len=length, kv_heads=1, fp8=True), draw(1, length, 1, 64)
    cache.append(k, torch.full_like(k, value))
    assert (cache.attend(k.new_zeros(1, 1, 4, 64), num_splits=1) == value).all()


def test_the_rotation_lessens_the_error_that_an_outlying_dimension_causes(make, draw):
    q, (k, v) = draw(1, 1, 4, 64), draw(2, 1, 48, 1, 64)
    q[..., 5] *= 8
    k[:, ::2, :, 5] += 20  # in both directions, or centring would remove it
    k[:, 1::2, :, 5] -= 20
    errors = []
    for incoherent in (True, False):
        cache = make(batch=1, kv_heads=1, fp8=True, incoherent=incoherent)
        cache.append(k, v)
        errors.append(relative_error(cache.attend(q).float(), reference.attention(q, k, v)))
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("prompt", [1, 40])
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}], ids=str)
def test_fp8_is_as_exact_with_an_offset_in_the_keys_as_without(options, prompt, on_path, make, draw):
    config, cache = on_path(fp8=True), make(batch=1, kv_heads=1, fp8=True)
    q, (k, v) = draw(1, 1, 16, 64), draw(2, 1, 48, 1, 64)
    k[..., :4] += 100
    cache.append(k[:, :prompt], v[:, :prompt])
    out, lse = cache.attend(q, k[:, prompt:], v[:, prompt:], return_softmax_lse=True, config=config, **options)
    exact, exact_lse = reference.attention(q.float(), k.float(), v.float(), return_softmax_lse=True, **options)
    assert relative_error(out.float(), exact) < 0.06
    torch.testing.assert_close(lse, exact_lse, atol=0.1, rtol=0)
    assert (cache.read(0)[0] - k[0]).abs().max() < 0.25


def test_the_centre_comes_from_real_tokens_after_rope_and_anew_once_the_cache_is_emptied(make, draw):
    cache, (k, v) = make(fp8=True, page_size=16), draw(2, 2, 8, 2, 64)
    quarter_turn = {"rotary_cos": k.new_zeros(150, 16), "rotary_sin": k.new_ones(150, 16)}
    for channel in (0, 40):
        shifted = k.clone()
        shifted[..., channel] += 100
        shifted[1, 3:] = torch.nan
        cache.truncate(0)
        cache.append(shifted, v, counts=[8, 3], **quarter_turn)
        expected = reference.rotate(shifted[:1], *quarter_turn.values())[0]
        assert (cache.read(0)[0] - expected).abs().max() < 0.25
    cache.page_table[1] = cache.page_table[0]  # sequences may share pages
    assert torch.equal(cache.read(1)[0], cache.read(0)[0][:3])


def refuse(cache, k, ints):
    with pytest.raises(ValueError, match="more pages"):
        cache.append(*[k.repeat(1, 3, 1, 1)] * 2)


BEFORE = {
    "truncate(0)": lambda cache, k, ints: (cache.append(k, k), cache.truncate(0)),
    "truncate by a list": lambda cache, k, ints: (cache.append(k, k, counts=[9, 0]), cache.truncate([0, 5])),
    "truncate by a tensor": lambda cache, k, ints: (cache.append(k, k), cache.truncate(ints([0, 0]))),
    "counts of 0": lambda cache, k, ints: cache.append(k, k, counts=[0, 0]),
    "counts of 0 in a tensor": lambda cache, k, ints: cache.append(k, k, counts=ints([0, 0])),
    "a refused append": refuse,
}


@pytest.mark.parametrize(
    ("before", "pages"), [(name, pages) for name in BEFORE for pages in (None, 4) if pages or "refused" not in name]
)
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_empty_cache_rounds_as_a_new_one_whatever_came_before(format, before, pages, make, draw, ints):
    used, new = (make(kv_heads=1, format=format, page_size=16, pages=pages) for _ in range(2))
    warm_up, k = draw(2, 2, 24, 1, 64)
    warm_up[..., :4] += 100
    k[..., 8:12] -= 50
    BEFORE[before](used, warm_up, ints)
    for cache in (used, new):
        cache.append(k, k)
    assert torch.equal(used.read(1)[0], new.read(1)[0]) and (used.read(1)[0] - k[1]).abs().max() < 1


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_centre_stays_while_any_sequence_has_tokens(as_tensor, make, draw, ints):
    cache, (k, other) = make(kv_heads=1, format="int8"), draw(2, 2, 24, 1, 64)
    cache.append(k + 50, k)
    held = cache.read(1)[0]
    cache.truncate(ints([0, 24]) if as_tensor else [0, 24])
    cache.append(other, other)
    assert torch.equal(cache.read(1)[0][:24], held)


@pytest.mark.gpu
def test_drafts_and_their_truncation_never_wait(make, draw, ints):
    cache, q, (k, v), kept = make(format="int8"), draw(2, 4, 4, 64), draw(2, 2, 4, 2, 64), ints([5, 6])
    for mode in ("default", "default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            cache.attend(q, k, v, causal=True)
            cache.truncate(kept)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert cache.lengths.tolist() == [5, 6]


@pytest.mark.parametrize("options", [{"fp8": True}, {"pack_gqa": False}, {"sm_margin": None}], ids=str)
def test_attend_takes_the_kernels_settings(options, on_path, make, draw):
    config, cache = on_path(fp8="fp8" in options), make(batch=1, max_len=640, kv_heads=1, page_size=16)
    if config is None:
        pytest.skip("the reference has no settings")
    if "sm_margin" in options:
        options = {"sm_margin": devices.limits(cache.device).sms - 3}
    q, (k, v) = draw(1, 128 if "fp8" in options else 1, 2, 64), draw(2, 1, 130, 1, 64)
    out = cache.attend(q, k, v, config=config, **options)
    own = {"cache_seqlens": cache.lengths, "page_table": cache.page_table, "config": config}
    assert torch.equal(out, fused_mqa_kernel(q, cache.k, cache.v, **own, **options))
    assert cache.explain(q, config=config, **options) != cache.explain(q, config=config)
    assert relative_error(out.float(), reference.attention(q, k, v)) < (0.1 if "fp8" in options else 2e-3)


def test_a_format_is_not_rounded_again(make, draw):
    with pytest.raises(UnsupportedError, match="without a format"):
        make(format="int8").attend(draw(2, 1, 2, 64), fp8=True)


def test_explain_takes_rope_tables_as_the_call_that_appends_does(make, draw):
    cache, q, k, table = make(), draw(2, 1, 4, 64), draw(2, 1, 2, 64), draw(150, 16)
    rope = {"rotary_cos": table, "rotary_sin": table}
    explained = partial(explain, q, cache.k, cache.v, op="decode", cache_seqlens=cache.lengths)
    assert explained(**rope) == cache.explain(q, k, k, **rope)
    with pytest.raises(ValueError, match="rotary_cos has 9 positions"):
        explained(rotary_cos=table[:9], rotary_sin=table[:9])


def test_a_sequence_without_the_offset_is_not_harmed_by_those_with_it(without_triton):
    cache = KVCache(16, 8, 1, 64, dtype=torch.float16, device="cpu", fp8=True)
    k = torch.randn(16, 8, 1, 64, generator=torch.Generator().manual_seed(0)).half()
    k[1:, ..., :4] += 100
    cache.append(k, k)
    assert relative_error(cache.read(0)[0], k[0]) < 0.04


def test_fp8_keeps_the_largest_float16_finite(on_path, make, draw):
    config, cache, k = on_path(fp8=True), make(batch=1, kv_heads=1, fp8=True), draw(1, 8, 1, 64)
    out = cache.attend(draw(1, 1, 4, 64), k, torch.full_like(k, 65504), config=config)
    assert ((out.float() / 65504 - 1).abs() < 0.005).all()


def test_errors_name_the_argument(make, draw):
    cache, k = make(), draw(2, 3, 2, 64)
    for wrong, message in [
        (lambda: make(max_len=0), "max_len"),
        (lambda: make(page_size=0), "page_size"),
        (lambda: make(head_dim=260), "head_dim"),
        (lambda: make(dtype=torch.float8_e4m3fn), "fp8=True"),
        (lambda: make(format="int3"), "format must be None or one of 'fp8', 'int8', 'k8v4', 'int4'"),
        (lambda: make(format="int8", fp8=True), "fp8=True means format='fp8'"),
        (lambda: make(format="int4").attend(draw(2, 1, 2, 16)), "head_dim is 64, but q's is 16"),
        (lambda: make(format="int4").append(k[..., :16], k[..., :16]), r"k must be \[2, tokens, 2, 64\]"),
        (lambda: cache.attend(k[0], cu_seqlens_q=cache.lengths, max_seqlen_q=3), r"cu_seqlens_q must be \[3\]"),
        (lambda: cache.attend(k[0], cu_seqlens_q=cache.lengths, counts=[1, 1]), "give one"),
        (lambda: cache.append(k.bfloat16(), k), "k is torch.bfloat16"),
        (lambda: cache.append(k, k[:, :2]), "v has shape"),
        (lambda: cache.append(k[:1], k[:1]), "2 sequences"),
        (lambda: cache.append(k, k, counts=[1]), "counts has 1"),
        (lambda: cache.append(k, k, counts=[1, 4]), "counts asks for 4"),
        (lambda: cache.attend(draw(2, 1, 3, 64)), "not divisible"),
        (lambda: cache.explain(k, page_table=k), "page_table"),
        (lambda: cache.truncate(-1), "lengths"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            wrong()
    assert not cache.lengths.any()


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8", "k8v4"])
def test_a_replayed_step_grows_the_cache_until_it_is_full(format, make, draw, assert_rows_close):
    cache, graph = make(format=format), torch.cuda.CUDAGraph()
    q, (k, v) = draw(2, 2, 4, 64), draw(2, 2, 2, 2, 64)
    cache.append(*draw(2, 2, 144, 2, 64), counts=[144, 120])
    cache.attend(q, k, v, causal=True)
    with torch.cuda.graph(graph):
        out = cache.attend(q, k, v, causal=True)
    for _ in range(5):
        graph.replay()
    assert cache.lengths.tolist() == [150, 132]
    assert cache.overflowed.tolist() == [True, False]
    held = (x[None].double() for x in cache.read(1))
    assert_rows_close(out[1:], reference.attention(q[1:].double(), *held, causal=True), 1 + (format == "k8v4"))
    with pytest.raises(ValueError, match="max_len"):
        cache.append(k, v)
