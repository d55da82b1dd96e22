"""The vector that a `KVCache` of under 16 bits takes off every key.

Softmax ignores a vector that all keys share, but rounding does not: its error grows with the whole key. So each channel
loses its mean, or as much of that as enlarges no key: a small one, such as a first token's, may hold most of the
attention. A mean that so few tokens could have by chance is left alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.storage import Encoding, contiguous
from fused_mqa.common import devices
from fused_mqa.common.launcher import kernel
from fused_mqa.common.tensors import View, element_pointers, row_offsets, view
from fused_mqa.config import padded_dim
from fused_mqa.formats import cache, rotation

_DEVIATIONS = tl.constexpr(4.0)  # of a mean, that count as chance
_TILE = tl.constexpr(4096)  # elements


def choose(keys: Tensor, step: int, counts: Tensor | None, encoding: Encoding) -> None:
    """Sets the centre for `keys`, `[batch, tokens, kv_heads, head_dim]`, which are every `step`th token.

    With `counts`, only so many of a sequence's tokens are real.
    """
    if devices.choose_path(keys.device, None) == "reference":
        return choose_in_pytorch(keys, step, counts, encoding)
    batch, tokens, kv_heads, head_dim = keys.shape
    launch = kernel(centre_kernel, head_dim, padded_dim(head_dim), rotation.gain(head_dim, iterations=1), num_warps=8)
    tables = contiguous(counts), encoding.hadamard, encoding.centre, encoding.plain_centre
    with devices.current(keys.device):
        return launch[(kv_heads,)](view(keys), *tables, batch * tokens, tokens, step)


def choose_in_pytorch(keys: Tensor, step: int, counts: Tensor | None, encoding: Encoding) -> None:
    if counts is not None:
        keys = keys[step * torch.arange(keys.shape[1], device=keys.device) < counts[:, None]]
    if not len(keys := keys.float().flatten(0, -3)):
        return clear(encoding)
    mean = keys.mean(0).clamp(2 * keys.amax(0).clamp(max=0), 2 * keys.amin(0).clamp(min=0))
    chance = _DEVIATIONS.value * keys.abs().mean((0, 2))[:, None] / len(keys) ** 0.5
    encoding.centre.copy_(cache.rotated(torch.where(mean.abs() > chance, mean, 0), encoding))
    if encoding.plain_centre is not None:
        encoding.plain_centre.copy_(cache.rotated(encoding.centre, encoding, inverse=True))


def clear(encoding: Encoding) -> None:
    encoding.centre.zero_()
    if encoding.plain_centre is not None:
        encoding.plain_centre.zero_()


def copy(source: Encoding, target: Encoding) -> None:
    target.centre.copy_(source.centre)
    if target.plain_centre is not None:
        target.plain_centre.copy_(source.plain_centre)


@triton.jit(do_not_specialize=["rows", "tokens", "step"])
def centre_kernel(
    keys: View, counts: tl.tensor, hadamard: tl.tensor, centres: tl.tensor, plain_centres: tl.tensor, rows: tl.tensor,
    tokens: tl.tensor, step: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, GAIN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one KV head."""
    BLOCK: tl.constexpr = _TILE // BLOCK_D
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_D)
    sums, sizes = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    least, greatest, seen = sums + float("inf"), sums - float("inf"), tl.zeros([BLOCK], tl.int32)
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        b, token, live = row // tokens, row % tokens, row < rows
        if counts is not None:
            live &= token * step < tl.load(counts + b, live, other=0)
        inside = live[:, None] & (dims < HEAD_DIM)[None, :]
        x = tl.load(element_pointers(keys, row_offsets(keys, b, token, head), dims), inside, other=0.0).to(tl.float32)
        sums, sizes, seen = sums + x, sizes + tl.abs(x), seen + live.to(tl.int32)
        least = tl.where(inside, tl.minimum(least, x), least)
        greatest = tl.where(inside, tl.maximum(greatest, x), greatest)

    count = tl.maximum(tl.sum(seen), 1).to(tl.float32)
    low, high = 2 * tl.minimum(tl.max(greatest, 0), 0), 2 * tl.maximum(tl.min(least, 0), 0)
    mean = tl.minimum(tl.maximum(tl.sum(sums, 0) / count, low), high)
    chance = _DEVIATIONS * tl.sum(sizes) / (HEAD_DIM * count * tl.sqrt(count))
    centre = tl.where(tl.abs(mean) > chance, mean, 0)

    if hadamard is None:
        plain = centre
        tl.store(centres + head * HEAD_DIM + dims, centre, dims < HEAD_DIM)
    else:
        # Several iterations' matrix is rounded, so turning the centre back does not quite give the mean.
        plain = tl.zeros([BLOCK_D], tl.float32)
        for first in range(0, BLOCK_D, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            matrix = tl.load(hadamard + dims[:, None] * BLOCK_D + columns[None, :]).to(tl.float32) * GAIN
            turned = tl.sum(centre[:, None] * matrix, 0)
            tl.store(centres + head * HEAD_DIM + columns, turned, columns < HEAD_DIM)
            plain += tl.sum(matrix * turned[None, :], 1)
    if plain_centres is not None:
        tl.store(plain_centres + head * HEAD_DIM + dims, plain, dims < HEAD_DIM)
