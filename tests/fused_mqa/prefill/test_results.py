"""One table of cases, run against float64 on every path that the machine has, in each precision."""

import pytest
import torch

from tests.fused_mqa.prefill.cases import PATHS, PRECISIONS, SINKS, Case, outliers, run_and_check, scores_of, spike


def huge_scores(q, k, v):
    q *= 60
    k *= 60


def shifted_keys(q, k, v):
    k += 4 * torch.randn(k.shape[-1], generator=torch.Generator().manual_seed(1))


def window(left, right, **more):
    return {"window_size": (left, right), **more}


BF16 = torch.bfloat16
LONG = {"q_len": 40, "k_len": 900}
CASES = {
    "causal": Case(300, batch=2),
    "full": Case(130, 257, options={}),
    "bf16": Case(dtype=BF16),
    "whole blocks": Case(256),
    "one query, one key": Case(1),
    "2 queries, 5 keys": Case(2, 5),
    "5 queries, 2 keys": Case(5, 2, lse=True),
    "whole tiles without a key": Case(300, 70, lse=True),
    "no keys": Case(3, 0, lse=True),
    "no queries": Case(0, 3),
    "lse, keys with a mean": Case(lse=True, edit=shifted_keys),
    "28 heads over 4": Case(70, heads=28, kv_heads=4),
    "71 heads over 1": Case(20, 150, heads=71),
    "8 heads over 8": Case(270, heads=8, kv_heads=8),
    "24 heads over 2": Case(50, 150, batch=2, heads=24, kv_heads=2),
    "5 heads over 1, packed": Case([70, 3, 120], [200, 3, 130], heads=5, dim=72, v_dim=40, lse=True),
    "sinks, keys with a mean": Case(150, options={"causal": True, "sinks": SINKS}, edit=shifted_keys),
    "sinks, rows without a key": Case([70, 5], [30, 0], options={"causal": True, "sinks": SINKS.half()}, lse=True),
    "chunks of 300": Case(200, 700, heads=2, options={"causal": True, "attention_chunk": 300}),
    "chunks of 50, both sides": Case(150, 120, options=window(30, -1, attention_chunk=50), lse=True),
    "32 heads over 1": Case(50, 300, heads=32),
    "128 heads over 1": Case(7, 140, heads=128),
    "head_dim 8": Case(dim=8),
    "head_dim 64": Case(400, dim=64),
    "head_dim 72": Case(dim=72),
    "head_dim 136": Case(dim=136),
    "head_dim 256": Case(300, dim=256),
    "V of 40": Case(70, 150, v_dim=40),
    "head_dim 192, V of 128": Case(70, 150, dim=192, v_dim=128),
    "scale 0": Case(options={"causal": True, "softmax_scale": 0.0}),
    "negative scale": Case(300, options={"causal": True, "softmax_scale": -0.1}),
    "softcap": Case(300, options={"causal": True, "softcap": 2.0}),
    "softcap 30, scores of 10,000": Case(300, options={"softcap": 30.0}, edit=huge_scores),
    "causal window": Case(700, options=window(300, -1, causal=True)),
    "two-sided window": Case(300, 600, options=window(200, 150)),
    "right window": Case(300, options=window(-1, 20)),
    "window of one key": Case(options=window(0, 0)),
    "window, one head to a tile": Case(600, heads=1, options=window(70, 0)),
    "masked first tile": Case(150, 200, heads=1, options=window(3, 0)),
    **{
        f"spike of {h} at key {key}": Case(**LONG, edit=spike(h, key)) for h in (20, 100, 1000) for key in (0, 400, 880)
    },
    "spike of 9, within fp16": Case(**LONG, edit=spike(9, 300)),
    "spike of 100, bf16": Case(**LONG, dtype=BF16, edit=spike(100, 130)),
    "spike of 25, bf16": Case(**LONG, dtype=BF16, edit=spike(25, 130)),
    "rising scores": Case(**LONG, edit=scores_of(lambda keys: keys * 0.1)),
    "falling scores": Case(**LONG, edit=scores_of(lambda keys: keys * -0.1)),
    "low scores": Case(**LONG, edit=scores_of(lambda keys: keys * 0.0 - 300)),
    "outliers": Case(100, 1000, edit=outliers),
    "several flushes": Case(20, 4500),
    "packed": Case([130, 1, 0, 257, 64]),
    "packed, lse": Case([40, 0, 70, 5, 130], [300, 9, 0, 2, 130], lse=True),
    "packed, window": Case([300, 17, 200], heads=2, kv_heads=2, options=window(100, 10)),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "precision", [pytest.param(name, marks=[] if name == "16bit" else pytest.mark.long_on_cpu) for name in PRECISIONS]
)
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, precision, path, device):
    run_and_check(CASES[name], device, path, PRECISIONS[precision])


# Only the portable path takes these, and only in 16 bits.
WIDEST = {
    "512": Case(70, 150, heads=2, dim=512, lse=True),
    "512, V of 264, packed": Case([40, 0, 9], [70, 5, 9], heads=2, dim=512, v_dim=264, options=window(30, 0)),
    "264, V of 64": Case(20, 70, heads=2, dim=264, v_dim=64, dtype=BF16),
}


@pytest.mark.parametrize("name", WIDEST)
def test_heads_wider_than_256_match_float64(name, device):
    run_and_check(WIDEST[name], device, None, {})


# More tiles than SMs, so that each thread block goes from tile to tile and its rings wrap around.
MANY_TILES = {
    "causal": Case(1500, batch=3, heads=16, kv_heads=4, edit=outliers),
    "short": Case(100, batch=40, heads=8, kv_heads=8),
    "window": Case(2000, batch=2, heads=8, kv_heads=8, options=window(200, 30)),
    "a group of 7": Case(120, 1500, batch=12, heads=28, kv_heads=4),
    "a group of 6, head_dim 64": Case(100, 700, batch=24, heads=24, kv_heads=4, dim=64),
    "head_dim 64": Case(2500, heads=16, kv_heads=4, dim=64),
    "head_dim 256": Case(2500, heads=16, kv_heads=4, dim=256),
    "head_dim 192, V of 128": Case(2500, heads=8, kv_heads=8, dim=192, v_dim=128, dtype=BF16, edit=outliers),
    "packed": Case([700, 0, 3, 2500, 129, 1000], heads=16, kv_heads=4),
}


@pytest.mark.hopper
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MANY_TILES)
def test_many_tiles_match_float64(name, precision, device):
    run_and_check(MANY_TILES[name], device, "hopper", PRECISIONS[precision])


NARROW = {"dim": 192, "v_dim": 128}
# With blocks of 128 keys, the columns of Q and K past 128 lie in buffers of their own. Each with its warpgroups.
TAILS = {
    "many tiles": (MANY_TILES["head_dim 192, V of 128"], 2),
    "a spike": (Case(300, 900, heads=1, **NARROW, dtype=BF16, edit=spike(100, 130)), 2),
    "one warpgroup": (Case(70, 700, **NARROW), 1),
    "packed, window": (Case([700, 0, 3, 129], heads=8, kv_heads=2, **NARROW, options=window(300, 20), lse=True), 2),
    "a group of 5, 136 and 40": (Case(100, 700, batch=24, heads=10, kv_heads=2, dim=136, v_dim=40), 2),
}


@pytest.mark.hopper
@pytest.mark.parametrize(("case", "warpgroups"), TAILS.values(), ids=TAILS)
def test_unpadded_tiles_match_float64(case, warpgroups, device):
    run_and_check(case, device, "hopper", {}, block_k=128, num_warpgroups=warpgroups)
