"""DeepSeek V4.1's second cache: 512 e2m1 codes, the even one in a byte's low half, and an e4m3 scale for each 16.

A code has a sign, and then the place of its size in 0, 0.5, 1, 1.5, 2, 3, 4, 6. Those 3 bits are a float16's lowest
two of the exponent and highest of the fraction, for a value 2**14 times smaller.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.sparse.formats import codes

WIDTH, APART = 512, 0
_LARGEST, _LEAST_SCALE = 6.0, 2.0**-9


def encode(keys: Tensor) -> Tensor:
    """To the nearest, ties to even. A group that is not finite, or past the range, gets a scale of NaN."""
    groups = keys.float().unflatten(-1, (-1, 16))
    largest = groups.abs().amax(-1)
    fits = largest <= _LARGEST * codes.E4M3_MAX
    scales = (largest / _LARGEST).clamp(_LEAST_SCALE, codes.E4M3_MAX).where(fits, torch.nan).to(codes.E4M3)
    size = (groups / scales.float()[..., None]).abs().nan_to_num(0).clamp(max=_LARGEST)
    place = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    nibbles = (place + 8 * groups.signbit()).flatten(-2).to(torch.uint8)
    return codes.as_bytes(nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales)


def decode(data: Tensor) -> Tensor:
    nibbles = torch.stack([data[..., :256] & 15, data[..., :256] >> 4], -1).flatten(-2).short()
    values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).view(torch.float16).float() * 2**14
    return codes.scaled(values, codes.as_floats(data[..., 256:], codes.E4M3))


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    pairs = codes.load_groups(rows, exists[:, None], 32, 8).to(tl.uint16)
    nibbles = tl.join(pairs, pairs >> 4).reshape(rows.shape[0], 32, 16)
    values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32)
    return values * (codes.widen_e4m3(codes.load_groups(rows + 256, exists[:, None], 32, 1), HAS_FP8) * 16384)
