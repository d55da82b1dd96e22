"""Under autograd, `torch.func` and `torch.export`, a derivative is right or raises."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused_mqa
from fused_mqa import KVCache, UnsupportedError, attention, attention_varlen, fused_mqa_kernel, reference
from tests.fused_mqa.integrations.fallbacks import fallbacks
from tests.fused_mqa.integrations.test_torch import BACKEND, leaves
from tests.fused_mqa.prefill.cases import rel_error

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def qkv(draw):
    torch.compiler.reset()
    return draw(1, 5, 2, 16), draw(1, 9, 1, 16), draw(1, 9, 1, 16)


def appending(q, k, v):
    return fused_mqa_kernel(q.detach(), *k.new_zeros(2, *k.shape), k, v, cache_seqlens=0)


def through_a_cache(q, k, v):
    cache = KVCache(1, 9, 1, 16, dtype=q.dtype, device=q.device)
    cache.append(k, v)
    return cache.attend(q)


def with_tables(q, k, v):
    return attention(q.detach(), k.detach(), v.detach(), rotary_cos=k[0, :, 0, :8], rotary_sin=v[0, :, 0, :8])


NO_BACKWARD = {
    "decode": (fused_mqa_kernel, "over a cache"),
    "decode into out": (lambda q, k, v: fused_mqa_kernel(q, k, v, out=torch.empty_like(q)), "over a cache"),
    "decode's LSE": (lambda *qkv: fused_mqa_kernel(*qkv, return_softmax_lse=True)[1], "over a cache"),
    "new tokens": (appending, "over a cache"),
    "KVCache": (through_a_cache, "over a cache"),
    "fp8": (partial(attention, fp8=True), "fp8=True"),
    "qk_int8": (partial(attention, qk_int8=True), "qk_int8=True"),
    "e4m3": (lambda *qkv: attention(*(x.to(E4M3) for x in qkv)), "e4m3 operands"),
    "RoPE tables": (with_tables, "rotary_cos"),
}


@pytest.mark.parametrize(
    ("name", "compiled"),
    [*((name, False) for name in NO_BACKWARD), *((name, True) for name in ("decode into out", "new tokens", "e4m3"))],
)
def test_a_call_without_a_backward_pass_runs_and_raises_in_backward(name, compiled, qkv):
    function, cause = NO_BACKWARD[name]
    q, k, v = qkv[0], *leaves(qkv[1:])
    out = (torch.compile(function, fullgraph=True, backend=BACKEND) if compiled else function)(q, k, v)
    assert torch.equal(out, function(*qkv))
    out += 1
    with pytest.raises(UnsupportedError, match=cause):
        (out.sum() + k.sum()).backward()


def test_an_emptied_cache_forgets_that_its_keys_were_tracked(qkv):
    q, k, v = qkv
    cache = KVCache(1, 9, 1, 16, dtype=q.dtype, device=q.device)
    assert cache.attend(q, *leaves([k, v])).requires_grad
    cache.truncate(0)
    assert not cache.attend(q, k, v).requires_grad and cache.attend(*leaves([q])).requires_grad


def in_dual_level(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


FORWARD_MODES = {"forward_ad": in_dual_level, "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,))[1]}


@pytest.mark.parametrize("mode", FORWARD_MODES)
@pytest.mark.parametrize("function", [attention, fused_mqa_kernel, appending, through_a_cache, with_tables])
def test_forward_mode_raises(function, mode, qkv):
    q, k, v = qkv
    with torch.no_grad(), pytest.raises(UnsupportedError, match="forward-mode"):
        FORWARD_MODES[mode](lambda k: function(q, k, v), k)


@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_in_forward_mode_the_sdpa_wrapper_goes_to_pytorch(mode, qkv):
    q, k, v = (x[:, :, :1].transpose(1, 2) for x in qkv)
    functions = fused_mqa.scaled_dot_product_attention, F.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.MATH), fallbacks() as reasons:
        ours, theirs = (FORWARD_MODES[mode](partial(function, key=k, value=v), q) for function in functions)
    assert torch.equal(ours, theirs) and len(reasons) == 1


def test_second_derivatives_raise(qkv):
    q, k, v = qkv
    gradient = torch.func.grad(lambda q: attention(q, k, v).square().sum())
    with pytest.raises(UnsupportedError, match="second derivatives"):
        torch.func.grad(lambda q: gradient(q).sum())(q)
    (d_q,) = torch.autograd.grad(attention(q.requires_grad_(), k, v).square().sum(), q, create_graph=True)
    with pytest.raises(UnsupportedError, match="second derivatives"):
        d_q.sum().backward()


def loss_of(function):
    def loss(q, k, v, sinks):
        out, lse = function(q, k, v, causal=True, sinks=sinks, return_softmax_lse=True)
        return out.float().square().sum() + lse.sum()

    return loss


def packed(q, k, v, **options):
    cu_q, cu_k = (torch.tensor([0, x.shape[1]], dtype=torch.int32, device=q.device) for x in (q, k))
    return attention_varlen(q[0], k[0], v[0], cu_q, cu_k, 5, 9, **options)


@pytest.mark.parametrize(
    ("function", "in_dims"),
    [
        (attention, (0, 0, 0, None)),
        (attention, (None, 2, None, None)),
        (attention, (0, 0, 0, 0)),
        (packed, (0, 1, 0, None)),
    ],
    ids=["q, k and v", "k alone", "sinks too", "packed"],
)
def test_gradients_for_each_sample(function, in_dims, qkv, draw):
    shapes = *(x.shape for x in qkv), (2,)
    tensors = [draw(*s) if dim is None else draw(*s[:dim], 3, *s[dim:]) for s, dim in zip(shapes, in_dims, strict=True)]
    ours = torch.vmap(torch.func.grad(loss_of(function), (0, 1, 2, 3)), in_dims)(*tensors)
    for index in range(3):
        sample = leaves(
            (x if d is None else x.select(d, index)).double() for x, d in zip(tensors, in_dims, strict=True)
        )
        exact = torch.autograd.grad(loss_of(reference.attention)(*sample), sample)
        assert max(rel_error(x[index], y) for x, y in zip(ours, exact, strict=True)) < 4e-3


def test_vmap_over_a_cache_appends_to_each_entry(draw):
    q, (k, v), (k_new, v_new) = draw(2, 1, 1, 2, 16), draw(2, 2, 1, 4, 1, 16), draw(2, 2, 1, 1, 1, 16)
    step = partial(fused_mqa_kernel, cache_seqlens=3)
    out = torch.vmap(step)(q, k, v, k_new, v_new)
    assert torch.equal(k[:, :, 3:], k_new)
    assert rel_error(out[:, 0], reference.attention(*(x[:, 0].double() for x in (q, k, v)))) < 2e-3
    with pytest.raises(ValueError, match="for each entry"):
        torch.vmap(step, (0, None, None, 0, 0))(q, k[0], v[0], k_new, v_new)


def causal_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


TRANSFORMS = {
    "grad": lambda q, k, v: torch.func.grad(lambda k: causal_sdpa(q, k, v).square().sum())(k),
    "vmap": lambda q, k, v: torch.vmap(causal_sdpa, (None, 0, None))(q, torch.stack([k, -k]), v),
    "backward through vmap": lambda q, k, v: torch.autograd.grad(
        torch.vmap(causal_sdpa)(q[None], k.requires_grad_()[None], v[None]).square().sum(), k
    )[0],
    "jacrev": lambda q, k, v: torch.func.jacrev(lambda q: causal_sdpa(q, k, v)[0, 0, -1, :2])(q),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func_under_use_for_sdpa(transform, draw):
    qkv = draw(3, 2, 2, 5, 16)
    with fused_mqa.use_for_sdpa():
        ours = transform(*qkv.clone())
    with sdpa_kernel(SDPBackend.MATH):
        assert rel_error(ours, transform(*qkv.double())) < 3e-3


def test_gradients_for_each_sample_compile_whole(draw):
    torch.compiler.reset()
    function, tensors = (
        torch.vmap(torch.func.grad(loss_of(attention)), (0, 0, 0, None)),
        (*draw(3, 2, 1, 5, 2, 16), draw(2)),
    )
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend=BACKEND)(*tensors), function(*tensors))


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_sdpa_wrapper_exports_with_any_lengths(is_causal, strict, draw):
    def tensors(batch, q_len, k_len):
        return draw(batch, 2, q_len, 16), draw(batch, 2, k_len, 16), draw(batch, 2, k_len, 16)

    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    shapes = {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}
    model = Wrapped(partial(fused_mqa.scaled_dot_product_attention, is_causal=is_causal))
    program = torch.export.export(model, tensors(2, 8, 12), dynamic_shapes=shapes, strict=strict).module()
    for sizes in ((3, 40, 7), (2, 3, 20)):
        narrow = leaves(tensors(*sizes))
        wide = leaves(x.double() for x in narrow)
        out, exact = program(*narrow), F.scaled_dot_product_attention(*wide, is_causal=is_causal)
        ours, theirs = ([x.detach(), *torch.autograd.grad(x.sum(), y)] for x, y in ((out, narrow), (exact, wide)))
        assert max(map(rel_error, ours, theirs)) < 3e-3


def test_packed_and_cached_calls_export_with_any_lengths(draw):
    def model(q, k, v):
        cu_q, cu_k = (torch.arange(2, dtype=torch.int32, device=q.device) * x.shape[1] for x in (q, k))
        prompt = attention_varlen(q[0], k[0], v[0], cu_q, cu_k, q.shape[1], k.shape[1], causal=True)
        return prompt, fused_mqa_kernel(q, k, v, cache_seqlens=k.shape[1] - 1)

    queries, keys = torch.export.dims("queries", "keys")
    examples = draw(1, 4, 2, 16), draw(1, 9, 1, 16), draw(1, 9, 1, 16)
    program = torch.export.export(Wrapped(model), examples, dynamic_shapes=({1: queries}, {1: keys}, {1: keys}))
    qkv = draw(1, 7, 2, 16), *draw(2, 1, 30, 1, 16)
    torch.testing.assert_close(program.module()(*qkv), model(*qkv), rtol=0, atol=0)
