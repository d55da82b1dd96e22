import math

import pytest
import torch

from fused_mqa import reference


def draw(q_len, kv_len, heads=4, kv_heads=2, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, q_len, heads, 8), (2, kv_len, kv_heads, 8), (2, kv_len, kv_heads, 8)]
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]


def row_by_row(
    q, k, v, causal=False, softmax_scale=8**-0.5, window_size=(-1, -1), softcap=0.0, sinks=None, attention_chunk=0
):
    out, lse = torch.zeros_like(q), torch.zeros_like(q[..., 0].mT)
    left, right = window_size[0], 0 if causal else window_size[1]
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    for i in range(q.shape[1]):
        at = i + k.shape[1] - q.shape[1]
        seen = [j for j in range(k.shape[1]) if (left < 0 or j >= at - left) and (right < 0 or j <= at + right)]
        seen = [j for j in seen if not attention_chunk or j // attention_chunk == at // attention_chunk]
        scores = torch.einsum("bhd,bjhd->bhj", q[:, i], k[:, seen]) * softmax_scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        lse[:, :, i] = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks)
        out[:, i] = torch.einsum("bhj,bjhd->bhd", (scores - lse[:, :, i, None]).exp(), v[:, seen])
    return out, lse


@pytest.mark.parametrize("chunk", [1, 150, 2**26])
@pytest.mark.parametrize("lengths", [(9, 9), (2, 5), (5, 2), (3, 0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window_size": (2, 1)},
        {"window_size": (0, -1)},
        {"window_size": (1, 3), "causal": True},
        {"softcap": 0.5},
        {"attention_chunk": 4, "window_size": (2, -1)},
        {"sinks": torch.tensor([1.0, -2.0, -math.inf, 900.0], dtype=torch.float64), "causal": True},
        {"softmax_scale": 0.0, "causal": True},
        {"softmax_scale": -2.0, "causal": True},
    ],
    ids=str,
)
def test_attention_follows_the_definition_however_it_is_chunked(monkeypatch, chunk, lengths, options):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", chunk)
    inputs = draw(*lengths)
    torch.testing.assert_close(
        reference.attention(*inputs, return_softmax_lse=True, **options), row_by_row(*inputs, **options)
    )


def test_attention_agrees_with_pytorch():
    inputs = draw(7, 7, heads=6)
    heads_first = [x.transpose(1, 2) for x in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(reference.attention(*inputs, causal=True), expected.transpose(1, 2))


def test_rows_that_see_no_key_give_zero_and_finite_gradients():
    inputs = [x.requires_grad_() for x in draw(5, 2)]
    out, lse = reference.attention(*inputs, causal=True, return_softmax_lse=True)
    out.sum().backward()
    assert not out[:, :3].any()
    assert (lse[:, :, :3] == -math.inf).all()
    assert all(x.grad.isfinite().all() for x in inputs)


def test_rows_selects_queries_in_the_order_given():
    inputs, rows = draw(9, 12), torch.tensor([8, 0, 3])
    options = {"causal": True, "window_size": (4, 0)}
    torch.testing.assert_close(
        reference.attention(*inputs, rows=rows, **options), reference.attention(*inputs, **options)[:, rows]
    )
    with pytest.raises(ValueError, match="rows"):
        reference.attention(*inputs, rows=torch.tensor([9]))


def test_16_bit_inputs_are_computed_in_float32():
    inputs = draw(4, 300, dtype=torch.bfloat16)
    out, lse = reference.attention(*inputs, return_softmax_lse=True)
    wide_out, wide_lse = reference.attention(*(x.float() for x in inputs), return_softmax_lse=True)
    assert torch.equal(out, wide_out.bfloat16())
    assert torch.equal(lse, wide_lse)


@pytest.mark.parametrize(("interleaved", "pairs"), [(True, [(0, 1), (2, 3)]), (False, [(0, 2), (1, 3)])])
@pytest.mark.parametrize("positions", [None, torch.tensor([5, 1, 2]), torch.tensor([[0, 1, 2], [4, 5, 6]])])
def test_rotate_multiplies_each_pair_by_a_unit_complex_number(interleaved, pairs, positions):
    x = draw(3, 1)[0]
    angles = torch.arange(7.0, dtype=torch.float64)[:, None] * torch.tensor([1.0, 0.3])
    at = (torch.arange(3) if positions is None else positions).expand(2, 3)
    expected = x.clone()
    for pair, (a, b) in enumerate(pairs):
        turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[at, pair, None])
        expected[..., a], expected[..., b] = turned.real, turned.imag
    torch.testing.assert_close(reference.rotate(x, angles.cos(), angles.sin(), interleaved, positions), expected)


def test_codes_lie_a_step_apart_and_are_packed_by_parts():
    x = torch.tensor([-7.4, -0.2, 0.2, 1.0, -1.0, 2.9, 3.1, 7.45])
    words, step = reference.quantise(x, 4)
    assert step == 1 and words.view(torch.uint16).tolist() == [0xB680, 0xFA97]
    assert reference.dequantise(words, step, 4).tolist() == [-7.5, -0.5, 0.5, 1.5, -1.5, 2.5, 3.5, 7.5]
    words, step = reference.quantise(x, 4, widest_step=0.125)
    assert 0.5 < step < 0.51 and reference.dequantise(words, step, 4).max() == 7.5 * step.float()
