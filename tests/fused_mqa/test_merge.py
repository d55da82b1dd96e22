import pytest
import torch

from fused_mqa import merge_attention, reference


@pytest.mark.parametrize("packed", [False, True])
def test_parts_merge_into_attention_over_all_keys(packed, draw):
    q, k, v = (x.requires_grad_() for x in draw(3, 1, 9, 2, 8, dtype=torch.float64))
    cuts = slice(0, 4), slice(4, 4), slice(4, 9)
    outs, lses = zip(*(reference.attention(q, k[:, s], v[:, s], return_softmax_lse=True) for s in cuts), strict=True)
    expected = reference.attention(q, k, v, return_softmax_lse=True)
    if packed:
        outs, lses, expected = ([x[0] for x in parts] for parts in (outs, lses, expected))
    merged = merge_attention(outs, lses)
    torch.testing.assert_close(merged, tuple(expected))
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sum() + lse.sum(), (q, k, v)) for out, lse in (merged, expected))
    )


def test_rows_without_a_key_are_ignored_whatever_they_hold(draw):
    outs, lses = draw(2, 2, 1, 8), draw(2, 1, 2).float()
    outs[1], lses[1], lses[0, :, 1] = torch.nan, torch.inf, -torch.inf
    out, lse = merge_attention(outs, lses)
    assert torch.equal(out[0], outs[0, 0]) and not out[1].any() and torch.equal(lse, lses[0])


def test_parts_that_do_not_match_are_refused(draw):
    with pytest.raises(ValueError, match=r"lses\[0\] must have shape \[4, 3\]"):
        merge_attention([draw(3, 4, 8)], [draw(3, 4)])
    with pytest.raises(ValueError, match="same number of parts"):
        merge_attention([draw(3, 4, 8)], [])
