"""What only 8 bits can get wrong: long sums, scales, the rotation, and the choice of precision."""

import pytest
import torch

from fused_mqa import KVCache, attention, choose_precision, round_trip
from fused_mqa.formats import rotation
from tests.fused_mqa.prefill.cases import PATHS, Case, config_for, exact_attention, rel_error, run_and_check, spike

on_every_path = pytest.mark.parametrize("path", PATHS)
# The interpreter adds in float32, so length shows nothing there that a few blocks do not.
KEYS = 131_072 if torch.cuda.is_available() else 1024


def long_rows(path, device, edit, dim=128):
    """Returns the FP8 result and the exact one."""
    qkv = Case(16, KEYS, dim=dim, edit=edit).tensors(device)
    return attention(*qkv, fp8=True, config=config_for(path)), exact_attention(*qkv)


@on_every_path
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("value", [1, 0])
def test_equal_scores_average_a_constant_exactly(value, dim, path, device):
    out, _ = long_rows(path, device, lambda q, k, v: (q.zero_(), v.fill_(value)), dim)
    assert (out == value).all()


@on_every_path
@pytest.mark.parametrize("dim", [128, 256])
def test_values_with_a_mean(dim, path, device):
    assert rel_error(*long_rows(path, device, lambda q, k, v: v.add_(1), dim)) < 0.01


@on_every_path
def test_a_needle(path, device):
    assert rel_error(*long_rows(path, device, spike(25, KEYS // 3))) < 0.04  # e4m3's rounding of one value


@on_every_path
@pytest.mark.parametrize("key", [0, KEYS // 2, KEYS - 1])
def test_one_strong_key_does_not_swallow_a_long_tail(key, path, device):
    def edit(q, k, v):
        q *= 0.25
        spike(torch.tensor(KEYS).log(), key)(q, k, v)  # as much weight as all the others together
        v.fill_(1)[:, key] = -1

    out, exact = long_rows(path, device, edit)
    # Without the tail this would be off by 1. Rounding the strong key's own score moves it by a tenth.
    assert (out - exact).abs().mean() < 0.15


@on_every_path
@pytest.mark.parametrize("options", [{"qk_int8": True}, {"iterations": 2}, {"incoherent": False}], ids=str)
def test_each_way_of_rounding(options, path, device):
    run_and_check(Case(70, 300), device, path, {"fp8": True, **options})


@on_every_path
def test_the_seed_decides_the_bits(path, device):
    qkv = Case(30, 100).tensors(device)
    first, again, other = (attention(*qkv, fp8=True, seed=seed, config=config_for(path)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("iterations", [0, 1, 2])
@pytest.mark.parametrize("dim", [8, 96, 128])
def test_the_rotation_is_orthonormal(dim, iterations):
    matrix = rotation.matrix(dim, 42, iterations, torch.float16, torch.device("cpu")).double()[:dim]
    product = matrix @ matrix.T * rotation.gain(dim, iterations) ** 2
    torch.testing.assert_close(product, torch.eye(dim, dtype=torch.float64), atol=1e-3, rtol=0)


def test_the_rotation_and_then_int8_lessen_the_error_of_outlying_channels(device):
    def edit(q, k, v):
        q[..., 3] *= 8
        k[..., 3] *= 8

    q, k, v = Case(32, 256, edit=edit).tensors(device)
    exact = exact_attention(q, k, v)
    plain, rotated, int8 = (
        rel_error(exact_attention(*round_trip(q, k, v, **options)[:2], v), exact)
        for options in ({"incoherent": False}, {}, {"qk_int8": True})
    )
    assert plain > 1.5 * rotated > 3 * int8


def test_a_mean_in_the_keys_costs_nothing(device):
    q, k, v = Case(32, 256).tensors(device)
    centred, shifted = (
        rel_error(exact_attention(*round_trip(q, keys, v)), exact_attention(q, keys, v)) for keys in (k, k + 10)
    )
    assert shifted < 1.1 * centred


@on_every_path
@pytest.mark.parametrize("length", [256, KEYS // 2 + 256])
def test_later_keys_that_are_large_and_equal_do_not_spoil_earlier_rows(length, path, device):
    q, k, v = Case(length, heads=1 if device == "cpu" else 4).tensors(device)
    k[:, 128:] = 30 * k[:, 128]
    out = attention(q, k, v, causal=True, fp8=True, config=config_for(path))
    assert rel_error(out[:, :128], exact_attention(q[:, :128], k[:, :128], v[:, :128], causal=True)) < 0.1


@on_every_path
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_largest_value_of_its_type_stays_itself(dtype, path, device):
    q, k, v = Case(8, 200, dtype=dtype).tensors(device)
    largest = torch.finfo(dtype).max
    v[..., :64], v[..., 64:] = largest, -largest
    assert (attention(q, k, v, fp8=True, config=config_for(path)) == v[:, :1]).all()


@on_every_path
def test_int8_scores_alone_have_a_third_of_the_error_of_fp8(path, device):
    qkv = Case(64, 512).tensors(device)
    exact = exact_attention(*qkv)
    fp8, qk8 = (
        rel_error(attention(*qkv, config=config_for(path), **{name: True}), exact) for name in ("fp8", "qk_int8")
    )
    assert 0.005 < qk8 < min(0.015, fp8 / 3)


@on_every_path
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("lse", [False, True])
def test_int8_scores_pass_on_a_nan_in_q_or_k(lse, path, device):
    q, k, v = Case(8, 600, batch=2).tensors(device)
    q[0, 3, 1, 5] = k[1, 599, 0, 7] = torch.nan  # a key that smoothing does not sample
    result = attention(q, k, v, qk_int8=True, return_softmax_lse=lse, config=config_for(path))
    spoilt = (result[0] if lse else result).isnan().all(-1)
    assert spoilt[0].nonzero().tolist() == [[3, 1]] and spoilt[1].all()


@on_every_path
@pytest.mark.parametrize("block_k", [32, 64])
def test_int8_scores_in_blocks_smaller_than_those_of_a_scale(block_k, path, device):
    def edit(q, k, v):
        k[:, 128:256] *= 2

    run_and_check(Case([70, 150], [300, 150], edit=edit), device, path, {"qk_int8": True}, block_k=block_k)


def test_the_operator_keeps_the_values_in_16_bits(device):
    qkv = Case(9).tensors(device)
    compiled = torch.compile(lambda *qkv: attention(*qkv, qk_int8=True), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*qkv), attention(*qkv, qk_int8=True))


def test_choose_precision_takes_the_fastest_setting_within_the_tolerance(device):
    q, k, v = Case(32, 200, edit=lambda q, k, v: q.mul_(3)).tensors(device)
    strict = choose_precision(q, k, v, tolerance=1e-4, causal=True)
    fp8, _, int8, scores, _ = strict.errors.values()
    assert (strict.options, strict.meets_tolerance) == ({"fp8": False}, False)
    assert "Even fp16's rounding" in strict.reason

    assert choose_precision(q, k, v, tolerance=fp8, causal=True).options == {"fp8": True, "iterations": 1, "seed": 42}
    between = choose_precision(q, k, v, tolerance=int8, causal=True)
    assert between.options["qk_int8"] and between.meets_tolerance
    assert "Over the tolerance: FP8" in between.reason
    out = attention(q, k, v, causal=True, **between.options)
    assert rel_error(out, exact_attention(q, k, v, causal=True)) == pytest.approx(between.error)
    finer = choose_precision(q, k, v, tolerance=scores, causal=True)
    assert scores < int8 / 2 and finer.options == {"fp8": False, "qk_int8": True, "iterations": 1, "seed": 42}


def test_choose_precision_takes_the_smallest_cache_within_the_tolerance(device):
    q, k, v = Case(4, 40).tensors(device)
    choice = choose_precision(q, k, v, tolerance=0.02, causal=True, cache=True)
    int4, k8v4, int8 = choice.errors.values()
    assert int4 > k8v4 > 0.02 > int8 and choice.options == {"format": "int8", "seed": 42}
    cache = KVCache(*k.shape, dtype=k.dtype, device=device, **choice.options)
    error = rel_error(cache.attend(q, k, v, causal=True), exact_attention(q, k, v, causal=True))
    assert error == pytest.approx(choice.error)


@pytest.mark.parametrize("cache", [False, True])
def test_choose_precision_measures_under_chunks_and_sinks(cache, device):
    q, k, v = Case(4, 40).tensors(device)
    options = {"causal": True, "attention_chunk": 16, "sinks": torch.full([q.shape[2]], 2.0, device=device)}
    choice = choose_precision(q, k, v, tolerance=0.5, cache=cache, **options)
    if cache:
        out = KVCache(*k.shape, dtype=k.dtype, device=device, **choice.options).attend(q, k, v, **options)
    else:
        out = attention(q, k, v, **options, **choice.options)
    assert choice.error == pytest.approx(rel_error(out, exact_attention(q, k, v, **options)))


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"tolerance": 0.1, "rows": 0}, {"tolerance": 0.1, "fp8": True}])
def test_choose_precision_names_a_bad_argument(options, device):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        choose_precision(*Case(4).tensors(device), **options)
