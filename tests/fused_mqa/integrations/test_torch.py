"""The operators under PyTorch's own machinery, and the SDPA wrapper against PyTorch's."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fused_mqa
from fused_mqa import KernelConfig, attention, attention_varlen, fused_mqa_kernel
from fused_mqa.api import decode_problem, prefill_problem
from fused_mqa.call.storage import NewTokens
from fused_mqa.config import decode_config, encode_config
from fused_mqa.dispatch import ops
from fused_mqa.flash_attn_interface import flash_attn_func, flash_attn_with_kvcache
from fused_mqa.integrations import sdpa
from tests.fused_mqa.integrations.fallbacks import fallbacks
from tests.fused_mqa.prefill.cases import Case, offsets, rel_error

# Inductor needs a C++ compiler for a CPU, and adds nothing to what is tested there.
BACKEND = "inductor" if torch.cuda.is_available() else "aot_eager"


@pytest.fixture
def qkv(device):
    torch.compiler.reset()
    return Case(40, heads=2, dim=16).tensors(device)


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def test_opcheck(qkv, device):
    cu = offsets([15, 25], device)
    packing = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": 25, "max_seqlen_k": 25, "seqused_k": cu[1:] - 20}

    def flat(*qkv, **options):
        return ops.arguments("attention", prefill_problem(*qkv, deterministic=True, **options), keeps_lse=True)

    for arguments in (flat(*leaves(qkv), causal=True), flat(*leaves(x[0] for x in qkv), **packing)):
        assert set(torch.library.opcheck(torch.ops.fused_mqa.attention, arguments).values()) == {"SUCCESS"}
    out, lse = torch.ops.fused_mqa.attention(*flat(*qkv))
    shared = flat(*qkv)[: ops.NAMES["attention_backward"].index("out")]
    torch.library.opcheck(torch.ops.fused_mqa.attention_backward, (*shared, out, lse, out, None))
    torch.library.opcheck(torch.ops.fused_mqa.attention, flat(*qkv, fp8=True))


@pytest.mark.parametrize("new", [0, 1])
def test_opcheck_of_decode(new, qkv):
    q, k, v = qkv
    problem = decode_problem(q[:, :1].clone(), k, v, cache_seqlens=7, causal=True, return_softmax_lse=True)
    name, problem.new = ("append_decode", NewTokens(*[k[:, :1].clone()] * 2)) if new else ("decode", None)
    results = torch.library.opcheck(getattr(torch.ops.fused_mqa, name), ops.arguments(name, problem))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("config", [None, KernelConfig(), KernelConfig(64, 32, pingpong=False, path="hopper")], ids=str)
def test_a_config_survives_the_operator(config):
    assert decode_config(encode_config(config)) == config


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_gives_the_same_results_and_gradients(dynamic, qkv, device):
    def model(q, k, v, cu):
        options = {"deterministic": True, "config": KernelConfig(prefetch=1)}
        out, lse = attention(q, k, v, causal=True, softmax_scale=0.3, softcap=5.0, return_softmax_lse=True, **options)
        return attention_varlen(out[0], k[0], v[0], cu, cu, 25, 25, window_size=(9, 0), **options), lse

    results = []
    for function in (model, torch.compile(model, fullgraph=True, dynamic=dynamic, backend=BACKEND)):
        inputs = leaves(qkv)
        outputs = function(*inputs, offsets([15, 25], device))
        results.append([*outputs, *torch.autograd.grad(outputs, inputs, [torch.ones_like(x) for x in outputs])])
    torch.testing.assert_close(*results)


def test_a_compiled_decode_step_writes_its_cache(qkv, device):
    def step(q, k_cache, v_cache, lengths):
        prompt = attention(q, k_cache, v_cache, fp8=True)
        out = fused_mqa_kernel(
            q[:, :1], k_cache, v_cache, q[:, :1, :1], q[:, :1, 1:], cache_seqlens=lengths, causal=True
        )
        return prompt, out, fused_mqa_kernel(q[:, :1], k_cache, v_cache, cache_seqlens=9)

    lengths, copies = torch.tensor([7], dtype=torch.int32, device=device), [x.clone() for x in qkv]
    compiled = torch.compile(step, fullgraph=True, backend=BACKEND)(*copies, lengths)
    torch.testing.assert_close([*compiled, *copies], [*step(*qkv, lengths), *qkv], rtol=0, atol=0)


def test_out_e4m3_operands_and_fa3s_functions_compile(qkv, device):
    def model(q, k, v, descale, out):
        attention(q, k, v[..., :8], out=out[0, ..., :8])
        fused_mqa_kernel(q[:, :1], k, v, out=out[1, :, :1])
        rounded = flash_attn_func(*(x.to(torch.float8_e4m3fn) for x in (q, k, v)), v_descale=descale)
        return rounded, flash_attn_with_kvcache(q[:, :1], k, v, return_softmax_lse=True), out

    arguments = *qkv, torch.full((1, 1), 2.0, device=device)
    functions = model, torch.compile(model, fullgraph=True, backend=BACKEND)
    results = [function(*arguments, qkv[0].new_zeros(2, *qkv[0].shape)) for function in functions]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_autocast_takes_float32_and_returns_its_gradients(qkv, device):
    wide = leaves(x.float() for x in qkv)
    with torch.autocast(device, torch.bfloat16):
        out = attention(*wide, causal=True)
    assert torch.equal(out, attention(*(x.bfloat16() for x in qkv), causal=True))
    out.sum().backward()
    assert all(x.grad.dtype == torch.float32 and x.grad.any() for x in wide)


@pytest.mark.gpu
def test_a_cuda_graph_holds_both_passes(device):
    qkv, others = (Case(700).tensors(device, seed) for seed in (0, 1))

    def both(*tensors):
        inputs = leaves(tensors)
        out = attention(*inputs, causal=True)
        return out, *torch.autograd.grad(out, inputs, out)

    expected, graph = both(*others), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both(*qkv)
    for x, other in zip(qkv, others, strict=True):
        x.copy_(other)
    graph.replay()
    assert max(map(rel_error, results, expected)) < 1e-3


def heads_first(case, device):
    return [x.transpose(1, 2) for x in case.tensors(device)]


@pytest.mark.parametrize(("q_len", "k_len"), [(2, 5), (5, 2), (40, 40), (40, 150), (150, 40)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_aligns_top_left_as_pytorch_does(q_len, k_len, is_causal, device):
    qkv = heads_first(Case(q_len, k_len, kv_heads=2, dim=16), device)
    options = {"is_causal": is_causal, "scale": 0.2, "enable_gqa": True}
    wide, narrow = leaves(x.double() for x in qkv), leaves(qkv)
    exact = F.scaled_dot_product_attention(*wide, **options)
    with mock.patch.object(sdpa, "torch_sdpa", None):
        assert rel_error(fused_mqa.scaled_dot_product_attention(*qkv, **options), exact.detach()) < 1e-3
        out = fused_mqa.scaled_dot_product_attention(*narrow, **options)
    ours, theirs = (torch.autograd.grad(x.sum(), inputs) for x, inputs in ((out, narrow), (exact, wide)))
    assert max(map(rel_error, ours, theirs)) < 2e-3


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["bhsd", "bshd", "sbhd"])
@pytest.mark.parametrize(("q_len", "tracked"), [(3, False), (20, False), (20, True)])
def test_sdpa_lays_its_output_out_as_the_query(q_len, tracked, order, device):
    inverse = [order.index(axis) for axis in range(4)]
    qkv = heads_first(Case(q_len, 20, batch=2, heads=2, kv_heads=2, dim=16), device)
    qkv = [x.permute(order).contiguous().permute(inverse).requires_grad_(tracked) for x in qkv]
    with mock.patch.object(sdpa, "torch_sdpa", None):
        out = fused_mqa.scaled_dot_product_attention(*qkv)
    theirs = F.scaled_dot_product_attention(*qkv)
    assert out.stride() == qkv[0].stride() == theirs.stride()
    assert rel_error(out.detach(), theirs.detach().double()) < 2e-3
    if tracked:
        gradients = (torch.autograd.grad(x, qkv, theirs.detach()) for x in (out, theirs))
        assert max(map(rel_error, *gradients)) < 4e-3


LACKED = {
    "mask": lambda q, k, v: (q, k, v, q[0, 0, :, :8] > 0),
    "dropout": lambda q, k, v: (q, k, v, None, 0.5),
    "float32": lambda *qkv: [x.float() for x in qkv],
    "rank 3": lambda *qkv: [x[0] for x in qkv],
    "head_dim 12": lambda *qkv: [x[..., :12] for x in qkv],
    "narrower values": lambda q, k, v: (q, k, v[..., :8]),
    "broadcast batch": lambda q, k, v: (q.repeat(2, 1, 1, 1), k, v),
}


@pytest.mark.parametrize("change", LACKED.values(), ids=LACKED)
def test_what_the_kernels_lack_goes_to_pytorch_unchanged_and_says_so(change, device):
    arguments, results = change(*heads_first(Case(8, heads=2, kv_heads=2, dim=16), device)), []
    for function in (F.scaled_dot_product_attention, fused_mqa.scaled_dot_product_attention):
        torch.manual_seed(0)
        with fallbacks() as reasons:
            results.append(function(*arguments))
    assert torch.equal(*results) and len(reasons) == 1
    with pytest.raises(fused_mqa.UnsupportedError, match="FUSED_MQA_FALLBACK=0"):
        fused_mqa.scaled_dot_product_attention(*arguments)


def test_use_for_sdpa_reaches_pytorchs_modules_and_ends_even_on_an_error(device):
    original, x = F.scaled_dot_product_attention, torch.randn(20, 1, 32, device=device).half()
    layer = torch.nn.MultiheadAttention(32, 2, device=device, dtype=torch.float16)
    expected, _ = layer(x, x, x, need_weights=False)
    with pytest.raises(KeyError), fused_mqa.use_for_sdpa(), mock.patch.object(sdpa, "torch_sdpa", None):
        with fused_mqa.use_for_sdpa():
            pass
        torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected, atol=1e-3, rtol=1e-2)
        raise KeyError
    assert F.scaled_dot_product_attention is original


def test_a_compiled_single_token_takes_the_decode_operator(qkv):
    targets, (q, k, v) = [], (x.transpose(1, 2) for x in qkv)

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compile(fused_mqa.scaled_dot_product_attention, fullgraph=True, backend=backend)(q[:, :, :1], k, v)
    assert "fused_mqa.decode" in targets


def test_sdpa_compiles_whole(device):
    qkv, function = heads_first(Case(40, dim=16), device), fused_mqa.scaled_dot_product_attention
    compiled = torch.compile(function, fullgraph=True, backend=BACKEND)
    assert torch.equal(compiled(*qkv, is_causal=True), function(*qkv, is_causal=True))
