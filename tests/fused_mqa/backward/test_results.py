"""One table of cases, whose gradients are held to float64 autograd on every path that the machine has."""

import pytest
import torch

from fused_mqa import KernelConfig, attention, attention_varlen, reference
from tests.fused_mqa.other_gpus import with_tiles_of
from tests.fused_mqa.prefill.cases import SINKS, Case, offsets, outliers, pytorch_attention, rel_error, spike

HOPPER = pytest.mark.hopper
WAYS = {
    "portable": ("portable", False),
    "hopper": pytest.param("hopper", False, marks=HOPPER),
    "hopper, deterministic": pytest.param("hopper", True, marks=HOPPER),
}
every_way = pytest.mark.parametrize(("path", "deterministic"), WAYS.values(), ids=WAYS)

CASES = {
    "causal": Case(300, batch=2, heads=2),
    "full": Case(130, 257, heads=2, options={}),
    "bf16": Case(heads=2, dtype=torch.bfloat16),
    "whole blocks": Case(256, heads=2),
    "one query, one key": Case(1),
    "65 queries, 200 keys": Case(65, 200),
    "5 queries, 2 keys": Case(5, 2),
    "whole tiles without a key": Case(300, 70, heads=2),
    "no keys": Case(3, 0),
    "no queries": Case(0, 3),
    "28 heads over 4": Case(20, heads=28, kv_heads=4),
    "3 heads over 3": Case(150, heads=3, kv_heads=3),
    "head_dim 8": Case(70, dim=8),
    "head_dim 64": Case(heads=2, dim=64),
    "head_dim 64, every feature": Case(
        [70, 3], [150, 9], heads=2, dim=64, options={"window_size": (40, 9), "softcap": 2.0}
    ),
    "head_dim 72": Case(70, dim=72),
    "head_dim 136": Case(70, heads=1, dim=136),
    "head_dim 256": Case(150, heads=2, dim=256),
    "head_dim 192, every feature": Case(
        [70, 3], [150, 9], heads=2, dim=192, options={"window_size": (40, 9), "softcap": 2.0}
    ),
    "head_dim 192, V of 128": Case(70, 150, heads=2, dim=192, v_dim=128),
    "scale 0": Case(70, options={"causal": True, "softmax_scale": 0.0}),
    "negative scale": Case(70, options={"causal": True, "softmax_scale": -0.1}),
    "softcap": Case(heads=2, options={"causal": True, "softcap": 2.0}),
    "two-sided window": Case(400, 600, heads=2, options={"window_size": (300, 150)}),
    "chunks of 200": Case(300, 450, heads=2, options={"causal": True, "attention_chunk": 200}),
    "chunks of 50, both sides": Case(150, 120, heads=2, options={"window_size": (30, -1), "attention_chunk": 50}),
    "narrow window, unseen keys": Case(100, 500, heads=2, options={"window_size": (3, 0)}),
    "low scores, a short last block": Case(40, 150, edit=lambda q, k, v: (q[..., 0].fill_(16), k[..., 0].fill_(-20))),
    "spike": Case(40, 400, edit=spike(8, 300)),
    "outliers": Case(100, 400, heads=2, edit=outliers),
    "packed": Case([130, 1, 0, 70], heads=2),
    "packed, unequal": Case([40, 0, 70, 5], [200, 9, 0, 2], heads=2),
}


def gradients_of(function, qkv, d_out):
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = function(*leaves)
    return torch.autograd.grad(out, leaves, d_out.to(out.dtype), materialize_grads=True) if out.requires_grad else None


def check(ours, qkv, d_out, **mask):
    """Within twice PyTorch's error at the same precision."""
    if 0 in (qkv[0].numel(), qkv[1].numel()):
        assert not any(x.any() for x in ours)
        return
    exact = gradients_of(lambda *x: reference.attention(*x, **mask), [x.double() for x in qkv], d_out)
    theirs = gradients_of(lambda *x: pytorch_attention(*x, **mask), qkv, d_out)
    for name, mine, other, right in zip("qkv", ours, theirs, exact, strict=True):
        assert (mine.shape, mine.dtype) == (right.shape, d_out.dtype) and mine.isfinite().all()
        if right.abs().max() < 1e-9:  # as with a single key: ours is then the rounding of a difference of equals
            assert mine.abs().max() < 1e-4
        else:
            assert rel_error(mine, right) <= 2 * rel_error(other.nan_to_num(), right), name


def run_and_check(case, device, config, deterministic=False):
    qkv, d_out = (
        case.tensors(device),
        case.tensors(device, seed=1)[0][..., : case.v_dim].contiguous().normal_(generator=_seeded(device)),
    )
    options = {**case.options, "deterministic": deterministic, "config": config}
    if not isinstance(case.q_len, list):
        check(gradients_of(lambda *x: attention(*x, **options), qkv, d_out), qkv, d_out, **case.options)
        return
    q_lens, k_lens = case.q_len, case.k_len or case.q_len
    packing = offsets(q_lens, device), offsets(k_lens, device), max(q_lens), max(k_lens)
    ours = gradients_of(lambda *x: attention_varlen(*(y[0] for y in x), *packing, **options)[None], qkv, d_out)
    lengths = [q_lens, k_lens, k_lens] * 2 + [q_lens]
    for parts in zip(*(x.split(n, 1) for x, n in zip([*ours, *qkv, d_out], lengths, strict=True)), strict=True):
        check(parts[:3], parts[3:6], parts[6], **case.options)


def _seeded(device):
    return torch.Generator(device).manual_seed(2)


@every_way
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, path, deterministic, device):
    run_and_check(CASES[name], device, KernelConfig(path=path), deterministic)


@pytest.mark.parametrize("v_dim", [512, 72])
def test_heads_wider_than_256_match_float64(v_dim, device):
    run_and_check(Case(20, 50, heads=2, dim=512, v_dim=v_dim), device, None)


@pytest.mark.parametrize(
    ("gpu", "deterministic", "name"),
    [
        *(
            ("A100", False, name)
            for name in ("head_dim 64", "head_dim 72", "head_dim 192, V of 128", "packed, unequal")
        ),
        ("A100", False, "low scores, a short last block"),
        ("A100", True, "head_dim 192, V of 128"),
        ("L4", False, "chunks of 50, both sides"),
        ("L4", False, "head_dim 192, every feature"),
    ],
)
def test_other_gpus_tiles_match_float64(gpu, deterministic, name, device, fresh_plans):
    with with_tiles_of(gpu):
        run_and_check(CASES[name], device, None, deterministic)


@pytest.mark.parametrize("name", ["causal", "5 queries, 2 keys", "softcap", "two-sided window", "packed, unequal"])
def test_the_reference_path_matches_float64(name, monkeypatch, without_triton):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 2**15)
    run_and_check(CASES[name], "cpu", None)


MANY_BLOCKS = {
    "causal": Case(1500, batch=3, heads=16, kv_heads=4),
    "head_dim 64": Case(2500, heads=16, dim=64),
    "head_dim 256": Case(2500, heads=16, kv_heads=2, dim=256),
    "packed": Case([700, 0, 3, 2500, 129], heads=16, kv_heads=4),
}


@pytest.mark.gpu
@every_way
@pytest.mark.parametrize("name", MANY_BLOCKS)
def test_many_blocks_match_float64(name, path, deterministic, device):
    run_and_check(MANY_BLOCKS[name], device, KernelConfig(path=path), deterministic)


@every_way
def test_sinks_get_their_gradient(path, deterministic, device, draw, ints):
    *qkv, d_out = draw(4, 1, 90, 4, 64)
    d_lse, cu, sinks = draw(1, 4, 90).float(), ints([0, 80]), SINKS.to(device, copy=True).requires_grad_()
    options = {"causal": True, "return_softmax_lse": True}
    leaves, config = [x.requires_grad_() for x in map(torch.clone, qkv)], KernelConfig(path=path)
    packed = *(x[0] for x in leaves), cu, cu, 80, 80
    results = attention_varlen(*packed, sinks=sinks, deterministic=deterministic, config=config, **options)
    ours = torch.autograd.grad(results, [*leaves, sinks], [d_out[0], d_lse[0]])
    wide = [x.detach().double().requires_grad_() for x in (*(x[:, :80] for x in qkv), sinks)]
    exact = reference.attention(*wide[:3], sinks=wide[3], **options)
    expected = torch.autograd.grad(exact, wide, [d_out[:, :80].double(), d_lse[..., :80].double()])
    assert all(rel_error(a, b) < 2e-3 for a, b in zip([*(x[:, :80] for x in ours[:3]), ours[3]], expected, strict=True))
    assert attention(*qkv, sinks=sinks, config=config).requires_grad


@every_way
def test_the_gradient_of_a_sum_has_no_strides(path, deterministic, device):
    qkv = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in Case(70).tensors(device)]
    attention(*qkv, causal=True, deterministic=deterministic, config=KernelConfig(path=path)).sum().backward()
    check([x.grad for x in qkv], qkv, torch.ones_like(qkv[0]), causal=True)


@every_way
def test_rope_and_the_lse_are_differentiated(path, deterministic, device):
    qkv, d_out = Case(40, 150).tensors(device), Case(40).tensors(device, seed=1)[0]
    angles = torch.arange(150, device=device)[:, None] * 0.9 ** torch.arange(24, device=device)
    cos, sin, positions = angles.cos(), angles.sin(), torch.arange(110, 150, device=device)

    def ours(*qkv):
        options = {"deterministic": deterministic, "config": KernelConfig(path=path)}
        out, lse = attention(*qkv, causal=True, rotary_cos=cos, rotary_sin=sin, return_softmax_lse=True, **options)
        return out + lse.mT[..., None]

    def exact(q, k, v):
        q, k = reference.rotate(q, cos, sin, positions=positions), reference.rotate(k, cos, sin)
        out, lse = reference.attention(q, k, v, causal=True, return_softmax_lse=True)
        return out + lse.mT[..., None]

    expected = gradients_of(exact, [x.double() for x in qkv], d_out)
    assert max(map(rel_error, gradients_of(ours, qkv, d_out), expected)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["portable", pytest.param("hopper", marks=HOPPER)])
def test_deterministic_repeats_bit_for_bit(path, device):
    qkv = Case(3000, heads=16).tensors(device)
    options = {"causal": True, "deterministic": True, "config": KernelConfig(path=path)}
    first, *others = (gradients_of(lambda *x: attention(*x, **options), qkv, qkv[0]) for _ in range(10))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_nothing_quadratic_is_saved(device):
    q, k, v = (x.requires_grad_() for x in Case(300, heads=1, dim=8).tensors(device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        attention(q, k, v)
    assert sum(saved) == 4 * q.numel() + 300
