"""What surrounds a prefill call: layouts, streams, graphs, RoPE and argument errors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_mqa
from fused_mqa import UnsupportedError, attention, attention_varlen, reference
from fused_mqa.common import devices
from fused_mqa.dispatch import plan_cache
from tests.fused_mqa.prefill.cases import (
    LAYOUTS,
    PATHS,
    PRECISIONS,
    Case,
    check,
    config_for,
    exact_attention,
    offsets,
    rel_error,
)

on_every_path = pytest.mark.parametrize("path", PATHS)
in_both_precisions = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)


def attend(path, *qkv, **options):
    return attention(*qkv, causal=True, config=config_for(path), **options)


@on_every_path
@in_both_precisions
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_same_bits(layout, precision, path, device):
    qkv = Case(40, 70, batch=2, heads=8, kv_heads=2).tensors(device)
    assert torch.equal(attend(path, *map(layout, qkv), **precision), attend(path, *qkv, **precision))


@on_every_path
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_out_is_written_in_any_layout_and_nothing_around_it(layout, path, device):
    qkv = Case(40, 70, batch=2, heads=8, kv_heads=2).tensors(device)
    out = layout(torch.zeros_like(qkv[0]))
    memory = out.new_empty(0).set_(out.untyped_storage())[out.storage_offset() :]
    nans, version = memory.isnan().sum(), out._version
    assert attend(path, *qkv, out=out) is out
    assert torch.equal(out, attend(path, *qkv))
    assert memory.isnan().sum() == nans and out._version > version


@on_every_path
def test_keys_broadcast_over_the_batch(path, device):
    q, k, v = Case(40, batch=2).tensors(device)
    k, v = k[:1].expand_as(k), v[:1].expand_as(v)
    check(attend(path, q, k, v), None, q, k, v, causal=True)


@on_every_path
@in_both_precisions
def test_a_batch_stride_of_2_to_the_30(precision, path, device):
    qkv = Case(20, batch=3).tensors(device)
    memory = torch.empty(2**31 + 3 * qkv[0][0].numel(), dtype=torch.float16, device=device)
    far = [
        memory.as_strided(x.shape, (2**30, *x.stride()[1:]), i * qkv[0][0].numel()).copy_(x) for i, x in enumerate(qkv)
    ]
    assert torch.equal(attend(path, *far, **precision), attend(path, *qkv, **precision))


@pytest.mark.gpu
@on_every_path
@in_both_precisions
def test_a_batch_of_65536(precision, path, device):
    qkv = Case(2, batch=256).tensors(device)
    out = attend(path, *(x.repeat(256, 1, 1, 1) for x in qkv), **precision)
    check(out[-256:], None, *qkv, causal=True, **precision)
    assert torch.equal(out, out[:256].repeat(256, 1, 1, 1))


@on_every_path
@in_both_precisions
def test_an_empty_sequence_leaves_its_neighbours_unchanged(precision, path, device):
    q, k, v = (x[0] for x in Case([30, 50]).tensors(device))
    options = {"causal": True, "config": config_for(path), **precision}
    plain, with_empty = (
        attention_varlen(q, k, v, *[offsets(lengths, device)] * 2, 50, 50, **options)
        for lengths in ([30, 50], [30, 0, 50])
    )
    assert torch.equal(plain, with_empty)


@on_every_path
@in_both_precisions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_reaches_its_own_sequence_only(precision, path, device):
    q, k, v = (x[0] for x in Case([30, 50]).tensors(device))
    arguments = *[offsets([30, 50], device)] * 2, 50, 50
    clean = attention_varlen(q, k, v, *arguments, config=config_for(path), **precision)
    k[30, 0, 0] = v[31, 0, 0] = torch.nan
    out = attention_varlen(q, k, v, *arguments, config=config_for(path), **precision)
    assert torch.equal(out[:30], clean[:30])
    assert out[30:].isnan().any(-1).all()


@on_every_path
@in_both_precisions
@pytest.mark.parametrize(("interleaved", "pairs"), [(True, 64), (True, 44), (False, 24)])
def test_rope_is_applied_to_queries_and_keys(interleaved, pairs, precision, path, device):
    q, k, v = Case(40, 150).tensors(device)
    angles = torch.arange(150, device=device)[:, None] * 0.9 ** torch.arange(pairs, device=device)
    tables = angles.cos(), angles.sin()
    out = attend(path, q, k, v, rotary_cos=tables[0], rotary_sin=tables[1], rotary_interleaved=interleaved, **precision)
    q = reference.rotate(q, *tables, interleaved, torch.arange(110, 150, device=device))
    check(out, None, q, reference.rotate(k, *tables, interleaved), v, causal=True, **precision)


@on_every_path
@pytest.mark.parametrize(("dim", "interleaved"), [(128, None), (128, True), (128, False), (256, True)])
def test_fp8_gives_the_same_bits_when_a_program_rounds_several_heads(
    dim, interleaved, path, device, monkeypatch, fresh_plans
):
    qkv = Case(70, heads=7, dim=dim).tensors(device)
    options = {"fp8": True, "return_softmax_lse": True}
    if interleaved is not None:
        angles = qkv[1][0, :, 0, :48].float()
        options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    expected, small_gpu = attend(path, *qkv, **options), devices.limits(qkv[0].device)._replace(sms=2)
    monkeypatch.setattr(devices, "limits", lambda _: small_gpu)
    plan_cache.clear()
    torch.testing.assert_close(attend(path, *qkv, **options), expected, rtol=0, atol=0)


@pytest.mark.gpu
@on_every_path
@in_both_precisions
def test_the_same_bits_again_on_a_side_stream_and_from_a_graph(precision, path, device):
    qkv, others = (Case(3000, heads=16, kv_heads=4).tensors(device, seed) for seed in (0, 1))
    expected, expected_next = attend(path, *qkv, **precision), attend(path, *others, **precision)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            repeats = [attend(path, *qkv, **precision) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side.synchronize()
    assert all(torch.equal(out, expected) for out in repeats)
    with torch.cuda.graph(graph):
        out = attend(path, *qkv, **precision)
    graph.replay()
    assert torch.equal(out, expected)
    for x, other in zip(qkv, others, strict=True):
        x.copy_(other)
    graph.replay()
    assert torch.equal(out, expected_next)


@pytest.mark.gpu
def test_a_warm_call_is_the_first_of_a_new_thread(device):
    qkv = Case().tensors(device)
    expected, _ = (attention(*qkv, causal=True) for _ in range(2))
    del _  # its memory lets the thread allocate without calling CUDA
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(attention, *qkv, causal=True).result(), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    qkv = Case().tensors("cuda:1")
    check(attention(*qkv, causal=True), None, *qkv, causal=True)


def test_without_triton_a_cpu_takes_the_reference(without_triton):
    q, k, v = Case([5, 0, 9]).tensors("cpu")
    cu = offsets([5, 0, 9], "cpu")
    assert fused_mqa.explain(q, k, v).path == "reference"
    out = attention_varlen(q[0], k[0], v[0], cu, cu, 9, 9, causal=True)
    assert rel_error(out[5:], exact_attention(q[:, 5:], k[:, 5:], v[:, 5:], causal=True)[0]) < 1e-3
    with pytest.raises(UnsupportedError, match="TRITON_INTERPRET"):
        attention(q, k, v, fp8=True)
    with pytest.raises(UnsupportedError, match="TRITON_INTERPRET"):
        attention(q, k, v, qk_int8=True)


BAD_ARGUMENTS = {
    r"q must be \[batch": lambda q, k, v: {"q": q[0]},
    "v must be a tensor": lambda q, k, v: {"v": None},
    "q must be float16 or bfloat16": lambda q, k, v: {"q": q.float()},
    "k is torch.bfloat16": lambda q, k, v: {"k": k.bfloat16()},
    "v is on meta": lambda q, k, v: {"v": v.to("meta")},
    "3 heads are not divisible by k's 2": lambda q, k, v: {"q": q[:, :, :3]},
    "q's head_dim must be a multiple of 8 up to 512, not 640": lambda q, k, v: {"q": q.repeat(1, 1, 1, 5)},
    "q's head_dim must be a multiple of 8 up to 512, not 12": lambda q, k, v: {"q": q[..., :12]},
    "v has shape": lambda q, k, v: {"v": v[:, :1]},
    "v's head_dim must be a positive multiple of 8, not 12": lambda q, k, v: {"v": v[..., :12]},
    "out must be torch.float16": lambda q, k, v: {"out": q.float()},
    "out must have shape": lambda q, k, v: {"out": k.clone()},
    "out must not share its memory": lambda q, k, v: {"out": q},
    "out must not require a gradient": lambda q, k, v: {"out": q.clone().requires_grad_()},
    "q_descale describes an FP8 tensor": lambda q, k, v: {"q_descale": q[0, :1, :2, 0].float()},
    "k has batch 1": lambda q, k, v: {"q": q.repeat(2, 1, 1, 1)},
    "window_size must be two integers": lambda q, k, v: {"window_size": 5},
    "softcap must be positive": lambda q, k, v: {"softcap": -1.0},
    "softmax_scale must be a finite": lambda q, k, v: {"softmax_scale": torch.nan},
    "iterations must be an integer": lambda q, k, v: {"fp8": True, "iterations": -1},
    "rotary_cos and rotary_sin": lambda q, k, v: {"rotary_cos": q[0, :, 0]},
    "rotary_cos has 2 positions": lambda q, k, v: dict.fromkeys(["rotary_cos", "rotary_sin"], q[0, :2, 0, :8]),
    "config must be a KernelConfig": lambda q, k, v: {"config": {"block_q": 64}},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_errors_name_the_argument(message, device):
    q, k, v = Case(4, kv_heads=2).tensors(device)
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**{"q": q, "k": k, "v": v, **BAD_ARGUMENTS[message](q, k, v)})
