import re

import pytest
import torch

from fused_mqa import KernelConfig, explain_sparse, new_sparse_cache, reference, sparse_attention, write_sparse_cache
from fused_mqa.common import devices
from fused_mqa.flash_mla_interface import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from tests.fused_mqa.sparse.cases import Call, Case

SMALL = Case(torch.bfloat16, dim=80, v_dim=64, heads=2, listed=9, sinks=True, lengths=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"][None]}, "q must be [tokens, heads, dim]"),
        (lambda x: {"q": x["q"].half()}, "cache is torch.bfloat16, but q is torch.float16"),
        (lambda x: {"head_dim_v": 72}, "head_dim_v must be one of"),
        (lambda x: {"cache": x["cache"][..., :64]}, "keys of 64 columns, but q has 80"),
        (lambda x: {"cache": x["cache"].view(torch.uint8)}, "not 160 of torch.uint8"),
        (lambda x: {"cache": x["cache"].expand(-1, -1, 2, -1)}, "[pages, page_size, 1, size]"),
        (lambda x: {"cache": new_sparse_cache(2, 4, 584, x["q"].device)[:, ::2]}, "one run of bytes"),
        (lambda x: {"indices": x["indices"].long()}, "indices must be [3, 9] of torch.int32"),
        (lambda x: {"indices": x["indices"][0]}, "indices must be [3, k]"),
        (lambda x: {"lengths": x["lengths"][:2]}, "lengths must be [3]"),
        (lambda x: {"sinks": x["sinks"][:1]}, "sinks must be [2]"),
        (lambda x: {"extra_indices": x["indices"]}, "extra_cache must be a tensor"),
        (lambda x: {"out": x["q"]}, "out must be [3, 2, 64]"),
        (lambda x: {"num_splits": 33}, "at most 32"),
        (lambda x: {"softmax_scale": torch.nan}, "must be a finite number"),
        (lambda x: {"config": KernelConfig(block_k=64)}, "only a config's path, not block_k"),
    ],
)
def test_a_bad_argument_is_named(change, message, device):
    keywords = Call(SMALL, device).keywords
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        sparse_attention(**keywords | change(keywords))


def test_keys_of_another_width_are_not_written(device, draw, ints):
    with pytest.raises(ValueError, match=re.escape("keys must be [tokens, 576]")):
        write_sparse_cache(new_sparse_cache(1, 2, 656, device), draw(1, 512), ints([0]))


def test_out_may_have_any_strides_and_there_may_be_no_token(device, assert_rows_close):
    call = Call(SMALL, device)
    for out in (call.keywords["q"].new_zeros(3, 2, 64), call.keywords["q"].new_zeros(2, 3, 64).transpose(0, 1)):
        assert sparse_attention(**call.keywords, out=out) is out
        assert_rows_close(out, call.expected()[0])
    empty = {name: call.keywords[name][:0] for name in ("q", "indices", "lengths")}
    assert sparse_attention(**call.keywords | empty).shape == (0, 2, 64)


def test_the_reference_reads_a_plain_cache(device, assert_rows_close):
    call = Call(SMALL, device)
    assert_rows_close(reference.sparse_attention(**call.keywords), call.expected()[0])


def test_few_tokens_are_split_and_many_are_not(monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(devices, "runs_triton", lambda device: True)

    def splits(tokens):
        q, indices = torch.empty(tokens, 8, 576, dtype=torch.bfloat16), torch.empty(tokens, 2048, dtype=torch.int32)
        return dict(explain_sparse(q, new_sparse_cache(1, 64, 656), indices).details)["num_splits"]

    assert [splits(tokens) for tokens in (1, 32, 128, 4096)] == [32, 4, 1, 1]


def test_it_compiles_whole_and_refuses_a_gradient(device, assert_rows_close):
    call = Call(SMALL, device)
    attend = torch.compile(sparse_attention, fullgraph=True, backend="eager")
    assert_rows_close(attend(**call.keywords), call.expected()[0])
    call.keywords["q"].requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        sparse_attention(**call.keywords).sum().backward()


def flash_mla_lse(call):
    lse = call.expected(sinks=False)[1]
    return lse.masked_fill(lse == -torch.inf, torch.inf)


@pytest.mark.parametrize("in_triton", [True, False])
def test_flash_mlas_prefill(in_triton, device, assert_rows_close, monkeypatch):
    if not in_triton:
        monkeypatch.setattr(devices, "runs_triton", lambda device: False)
    x = (call := Call(SMALL, device)).keywords
    arguments = x["q"], x["cache"].flatten(0, 1), x["indices"][:, None], 80**-0.5, 64
    out, largest, lse = flash_mla_sparse_fwd(*arguments, x["sinks"], x["lengths"])
    assert_rows_close(out, call.expected()[0])
    torch.testing.assert_close(lse.double(), flash_mla_lse(call).T, atol=1e-3, rtol=0)
    torch.testing.assert_close(largest.double(), call.largest_logits() * 80**-0.5, atol=1e-3, rtol=0)


def test_flash_mlas_sparse_decode(device, assert_rows_close, ints):
    x = (call := Call(Case(584, dim=512, heads=2, tokens=4, listed=70, extra=584, sinks=True), device)).keywords
    q, indices, extra = (x[name].unflatten(0, (2, 2)) for name in ("q", "indices", "extra_indices"))
    indices = torch.cat([indices, torch.zeros_like(indices[..., :5])], -1)
    indices[1, :, 70] = -1
    out, lse = flash_mla_with_kvcache(
        *(q, x["cache"], None, None, 512, *get_mla_metadata()),
        **{"is_fp8_kvcache": True, "indices": indices, "topk_length": ints([70, 71]), "attn_sink": x["sinks"]},
        **{"extra_k_cache": x["extra_cache"], "extra_indices_in_kvcache": extra},
    )
    assert_rows_close(out.flatten(0, 1), call.expected()[0])
    torch.testing.assert_close(lse.double(), flash_mla_lse(call).T.view(2, 2, 2).mT, atol=1e-3, rtol=0)


def test_flash_mlas_dense_decode(draw, ints, assert_rows_close):
    q, cache, lengths = draw(2, 2, 2, 576), draw(2, 64, 1, 576), ints([9, 0])
    metadata = get_mla_metadata(lengths, 4, 1)
    out, lse = flash_mla_with_kvcache(q, cache, ints([[1], [0]]), lengths, 512, *metadata, causal=True)
    k = cache[1:, :9].double()
    expected, expected_lse = reference.attention(q[:1].double(), k, k[..., :512], causal=True, return_softmax_lse=True)
    assert_rows_close(out, torch.cat([expected, 0 * expected]))
    torch.testing.assert_close(lse.double(), torch.cat([expected_lse, expected_lse + torch.inf]), atol=1e-3, rtol=0)
