import pytest
import torch

from fused_mqa.call.storage import Encoding
from fused_mqa.formats import centre, rotation


def chosen(choose, keys, step=1, counts=None, iterations=0):
    """The centre and the plain one."""
    hadamard = rotation.matrix(keys.shape[-1], 42, iterations, keys.dtype, keys.device) if iterations else None
    results = torch.full((2, *keys.shape[2:]), torch.nan, device=keys.device)
    choose(keys, step, counts, Encoding(None, hadamard, *results))
    return results


@pytest.mark.parametrize(
    ("shape", "dtype", "step", "counts", "iterations"),
    [
        ((1, 1, 1, 8), torch.float16, 1, None, 1),
        ((3, 50, 2, 64), torch.bfloat16, 1, None, 0),
        ((3, 90, 3, 72), torch.float16, 4, [90, 0, 41], 1),
        ((70, 1, 1, 128), torch.bfloat16, 1, None, 2),
        ((2, 37, 2, 256), torch.float16, 2, [5, 1000], 1),
    ],
)
def test_the_kernel_agrees_with_pytorch(shape, dtype, step, counts, iterations, draw, ints):
    batch, tokens, heads, head_dim = shape
    keys = draw(batch, heads, tokens, head_dim, dtype=dtype) + 5 * draw(heads, 1, head_dim, dtype=dtype)
    keys[..., 3] += 200
    keys = keys.transpose(1, 2)
    for b, count in enumerate(counts or ()):
        keys[b, count:] = torch.nan
    arguments = keys[:, ::step], step, counts and ints(counts).repeat_interleave(2)[::2], iterations
    expected = chosen(centre.choose_in_pytorch, *arguments)
    assert (expected[1, :, 3] > 150).all()
    torch.testing.assert_close(chosen(centre.choose, *arguments), expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("choose", [centre.choose, centre.choose_in_pytorch])
def test_a_channel_loses_as_much_of_its_mean_as_enlarges_no_key(choose, device):
    keys = torch.zeros(1, 100, 1, 8, dtype=torch.float16, device=device)
    keys[..., :5] = torch.tensor([10, 10, -10, 10, 0.5])
    keys[0, 0, 0, 1:4] = torch.tensor([2, -3, -1])
    assert chosen(choose, keys)[0, 0].tolist() == [10, 4, -6, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("choose", [centre.choose, centre.choose_in_pytorch])
@pytest.mark.parametrize(("odd", "count"), [(50.0, 0), (torch.nan, 40), (torch.inf, 40)])
def test_no_tokens_or_a_key_that_is_not_finite_give_no_centre(choose, odd, count, draw, ints):
    keys = draw(1, 40, 1, 64) + 50
    keys[0, 7, 0, 9] = odd
    assert not chosen(choose, keys, counts=ints([count]), iterations=1).any()
