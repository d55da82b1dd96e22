"""How `fused_mqa_kernel` behaves as a call: its arguments, its plan, streams and graphs."""

import pytest
import torch

from fused_mqa import KernelConfig, KVCache, UnsupportedError, explain, fused_mqa_kernel, reference
from tests.fused_mqa.prefill.cases import LAYOUTS
from tests.offline import as_gpu

FP8 = torch.float8_e4m3fn


@pytest.fixture
def qkv(draw):
    return draw(2, 1, 8, 64), *draw(2, 2, 256, 1, 64)


def expected(q, k, v, lengths):
    sequences = [(q[b, None], k[b, None, :n], v[b, None, :n]) for b, n in enumerate(lengths)]
    return torch.cat([reference.attention(*(x.double() for x in qkv)) for qkv in sequences])


def test_lengths_may_be_left_out_or_given_as_one_integer(qkv, on_path, assert_rows_close):
    for given, length in ((None, 256), (130, 130), (1, 1)):
        out = fused_mqa_kernel(*qkv, cache_seqlens=given, config=on_path())
        assert_rows_close(out, expected(*qkv, [length] * 2))


def test_the_same_call_gives_the_same_bits(qkv, ints):
    first, second = (fused_mqa_kernel(*qkv, cache_seqlens=ints([250, 131])) for _ in range(2))
    assert torch.equal(first, second)


def test_lengths_on_the_device_are_held_to_the_cache(qkv, ints, assert_rows_close):
    out = fused_mqa_kernel(*qkv, cache_seqlens=ints([2**31 - 1, -5]))
    assert_rows_close(out[:1], expected(*qkv, [256]))
    assert not out[1].any()


def test_strided_queries_and_lengths(qkv, draw, ints, assert_rows_close):
    q, lengths = draw(64, 8, 1, 2).permute(3, 2, 1, 0), ints([250, 0, 131, 0])[::2]
    assert_rows_close(fused_mqa_kernel(q, *qkv[1:], cache_seqlens=lengths), expected(q, *qkv[1:], [250, 131]))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_reads_strided_queries_and_keys(interleaved, qkv, draw, ints):
    q, new, angles = draw(64, 8, 1, 2).permute(3, 2, 1, 0), draw(64, 1, 1, 2).permute(3, 2, 1, 0), draw(256, 24)
    rope = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    strided, dense = (
        fused_mqa_kernel(q, *qkv[1:], new, new, cache_seqlens=ints([5, 2]), **rope)
        for q, new in ((q, new), (q.contiguous(), new.contiguous()))
    )
    torch.testing.assert_close(strided, dense)


@pytest.mark.parametrize("layout", [torch.clone, LAYOUTS["dims first"], LAYOUTS["misaligned"]])
def test_out_is_written_in_any_layout(layout, qkv, on_path):
    out = layout(torch.zeros_like(qkv[0]))
    assert fused_mqa_kernel(*qkv, out=out, config=on_path()) is out
    assert torch.equal(out, fused_mqa_kernel(*qkv, config=on_path()))


def test_offsets_past_32_bits(qkv, draw, ints, device, assert_rows_close):
    q, new = qkv[0], draw(2, 1, 1, 64)
    cache = torch.empty(2**31 + 256 * 64, dtype=q.dtype, device=device).as_strided((3, 256, 1, 64), (2**30, 64, 64, 1))
    cache[1:] = qkv[1]
    out = fused_mqa_kernel(q, cache, cache, new, new, cache_seqlens=ints([200, 3]), cache_batch_idx=ints([1, 2]))
    assert torch.equal(cache[2, 3], new[1, 0])
    assert_rows_close(out, expected(q, cache[1:], cache[1:], [201, 4]))


@pytest.mark.parametrize(("batch", "q_len", "capacity"), [(0, 1, 8), (2, 0, 8), (2, 1, 0)])
def test_empty_tensors(batch, q_len, capacity, draw, on_path):
    q, cache = draw(batch, q_len, 8, 64), draw(batch, capacity, 1, 64)
    out, lse = fused_mqa_kernel(q, cache, cache, return_softmax_lse=True, config=on_path())
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, q.new_full((batch, 8, q_len), -torch.inf, dtype=torch.float32))


def wrong_calls(q, k, lengths):
    table = torch.ones(256, 8, device=q.device)
    appending = {"k": k[:, :1], "v": k[:, :1], "cache_seqlens": lengths}
    return [
        ({"q": q[0]}, "q must be"),
        ({"q": None}, "q must be a tensor"),
        ({"q": q.bfloat16()}, "k_cache is torch.float16"),
        ({"q": q.to(FP8)}, "k_cache is torch.float16"),
        ({"v_cache": k.to("meta")}, "v_cache is on meta"),
        ({"k_cache": k.expand(2, 256, 3, 64), "v_cache": k.expand(2, 256, 3, 64)}, "not divisible"),
        ({"q": q.repeat(1, 1, 1, 5)}, "head_dim"),
        ({"k_cache": k[:1], "v_cache": k[:1]}, "k_cache has 1 rows"),
        ({"cache_seqlens": lengths.long()}, "cache_seqlens must be int32"),
        ({"cache_seqlens": lengths[:1]}, "cache_seqlens has 1 entries"),
        ({"cache_seqlens": [1, 2]}, "cache_seqlens must be an integer"),
        ({"cache_seqlens": -1}, "cache_seqlens must be an integer"),
        ({**appending, "cache_seqlens": 256}, "the cache holds 256"),
        ({**appending, "cache_seqlens": None}, "need cache_seqlens"),
        ({**appending, "v": None}, "together"),
        ({**appending, "k": k[:1, :1]}, r"k must be \[2, tokens, 1, 64\]"),
        ({**appending, "v": k[:, :1].float()}, "v must be torch.float16"),
        ({**appending, "rotary_cos": table[:9], "rotary_sin": table[:9]}, "rotary_cos has 9 positions"),
        ({**appending, "rotary_cos": table[:9], "rotary_sin": table[:9], "cache_seqlens": 9}, "10 are needed"),
        ({"rotary_cos": table, "rotary_sin": table}, "need k and v"),
        ({"out": q[:1].clone()}, "out must have shape"),
        ({"page_table": lengths}, "page_table must have 2"),
        ({"k_descale": table[:2, :1]}, "k_descale describes an FP8 tensor"),
        ({"k_cache": k.to(FP8), "v_cache": k.to(FP8), "v_descale": table}, r"v_descale must be float32 \[2, 1\]"),
        ({"window_size": [1]}, "window_size"),
        ({"num_splits": -1}, "num_splits"),
        ({"sm_margin": 1000}, "sm_margin"),
        ({"config": {"block_k": 64}}, "config must be a KernelConfig"),
        ({"config": KernelConfig(pack_gqa=True), "pack_gqa": False}, "disagree"),
    ]


def test_errors_name_the_argument_and_leave_the_cache_alone(qkv, ints):
    q, k, v = qkv
    before = k.clone()
    for changes, message in wrong_calls(q, k, ints([1, 2])):
        with pytest.raises((ValueError, TypeError), match=message):
            fused_mqa_kernel(**{"q": q, "k_cache": k, "v_cache": v, **changes})
    assert torch.equal(k, before)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"pingpong": True}, {}, "pingpong"),
        ({"block_q": 48}, {}, "block_q"),
        ({"block_k": 8}, {}, "block_k"),
        ({"num_warpgroups": 3}, {}, "num_warpgroups"),
        ({"block_k": 256, "prefetch": 8}, {}, "shared memory"),
        ({"persistent": True}, {"num_splits": 2}, "num_splits"),
    ],
)
def test_a_config_that_decode_cannot_honour_says_why(qkv, fields, options, message):
    with pytest.raises(UnsupportedError, match=message):
        fused_mqa_kernel(*qkv, config=KernelConfig(**fields), **options)


def shaped(device, *shape):
    return torch.empty(shape[-1], dtype=torch.float16, device=device).expand(shape)


def test_the_plan_can_be_given_back_as_a_config(device):
    q, cache = shaped(device, 32, 1, 32, 128), shaped(device, 32, 8192, 1, 128)
    plan = explain(q, cache, cache, op="decode")
    assert plan.config.persistent
    assert explain(q, cache, cache, op="decode", config=plan.config) == plan
    assert "num_splits=3" in explain(q, cache, cache, op="decode", num_splits=3).describe()
    with pytest.raises(TypeError, match="scales"):
        explain(q, cache, cache, op="decode", scales=q)


def plan_over_codes(path, head_dim=128, page_size=16, **fields):
    cache = KVCache(4, 960, 1, head_dim, dtype=torch.float16, device="cpu", format="int4", page_size=page_size)
    with as_gpu(path):
        return cache.explain(shaped("cpu", 4, 2, 32, head_dim), config=KernelConfig(**fields))


@pytest.mark.parametrize(
    ("path", "cache", "keys_as_rows"),
    [
        ("hopper", {}, True),
        ("hopper", {"page_size": 12}, False),
        ("hopper", {"head_dim": 64}, False),
        ("portable", {}, False),
    ],
)
def test_only_the_hopper_kernel_takes_64_rows_over_codes(path, cache, keys_as_rows):
    plan = plan_over_codes(path, **cache)
    assert ("keys_as_rows" in plan.describe()) == keys_as_rows
    assert plan.config.block_q == (64 if keys_as_rows else 32)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("portable", {"block_q": 64}, "block_q of 16 or 32, not 64"),
        ("hopper", {"block_q": 128}, "block_q in .*, not 128"),
        ("hopper", {"block_k": 32}, "block_k in .*, not 32"),
        ("hopper", {"num_warpgroups": 2}, "num_warpgroups in .*, not 2"),
    ],
)
def test_a_tile_that_codes_cannot_take_is_refused(path, fields, message):
    with pytest.raises(UnsupportedError, match=message):
        plan_over_codes(path, **fields)


@pytest.mark.parametrize(
    ("q_len", "capacity", "to_prefill"), [(16, 512, False), (17, 512, True), (17, 8192, None), (1024, 8192, True)]
)
def test_long_chunks_go_to_the_prefill_kernel_unless_it_would_idle(q_len, capacity, to_prefill, device):
    q, cache = shaped(device, 1, q_len, 32, 64), torch.empty(1, capacity, 1, 64, dtype=torch.float16, device=device)
    plan = explain(q, cache, cache, op="decode")
    if to_prefill is None:  # only the Hopper prefill kernel can split keys
        to_prefill = plan.path == "hopper"
    assert ("kernel=prefill" in plan.describe()) == to_prefill


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3000, 65536])
def test_huge_batches(batch, draw, ints, assert_rows_close):
    q, (k, v) = draw(batch, 1, 8, 64), draw(2, batch, 4, 1, 64)
    out = fused_mqa_kernel(q, k, v, cache_seqlens=ints([3] * batch))
    assert_rows_close(out, reference.attention(q.double(), k[:, :3].double(), v[:, :3].double()))


@pytest.mark.gpu
def test_long_ragged_sequences_on_every_sm(draw, ints, assert_rows_close):
    lengths = [40000, 0, 5, 1000, 23456] + [300] * 15
    q, (k, v) = draw(20, 1, 8, 64), draw(2, 1, 40000, 1, 64).expand(2, 20, -1, -1, -1)
    first, *others = (fused_mqa_kernel(q, k, v, cache_seqlens=ints(lengths)) for _ in range(20))
    assert_rows_close(first, expected(q, k, v, lengths))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
def test_a_graph_follows_the_lengths(qkv, ints, assert_rows_close):
    lengths, graph = ints([1, 2]), torch.cuda.CUDAGraph()
    fused_mqa_kernel(*qkv, cache_seqlens=lengths)
    with torch.cuda.graph(graph):
        out = fused_mqa_kernel(*qkv, cache_seqlens=lengths)
    for now in ([5, 0], [256, 129]):
        lengths.copy_(ints(now))
        graph.replay()
        assert_rows_close(out, expected(*qkv, now))


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_and_never_waits(qkv, ints, assert_rows_close):
    lengths, later, side = ints([1, 2]), ints([250, 131]), torch.cuda.Stream()
    fused_mqa_kernel(*qkv, cache_seqlens=lengths)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            lengths.copy_(later)
            out = fused_mqa_kernel(*qkv, cache_seqlens=lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side.synchronize()
    assert_rows_close(out, expected(*qkv, [250, 131]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(qkv, assert_rows_close):
    elsewhere = [x.to("cuda:1") for x in qkv]
    for _ in range(2):
        assert_rows_close(fused_mqa_kernel(*elsewhere), expected(*elsewhere, [256, 256]))
