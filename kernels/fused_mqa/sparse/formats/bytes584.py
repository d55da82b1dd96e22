"""DeepSeek V4: 448 e4m3 codes and 64 bfloat16 columns of RoPE; then an e8m0 scale for each 64 codes, and a pad.

A page holds the first 576 bytes of all its tokens, and after those the last 8 of each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.sparse.formats import codes

WIDTH, APART = 512, 8


def encode(keys: Tensor) -> Tensor:
    values, scales = codes.quantise(keys[..., :448], 64)
    return codes.as_bytes(values, keys[..., 448:].bfloat16(), torch.nn.functional.pad(codes.to_e8m0(scales), (0, 1)))


def decode(data: Tensor) -> Tensor:
    values, rope, scales, _ = data.split([448, 128, 7, 1], -1)
    values = codes.scaled(codes.as_floats(values, codes.E4M3), codes.from_e8m0(scales))
    return torch.cat([values, codes.as_floats(rope, torch.bfloat16)], -1)


@triton.jit
def load(rows: tl.tensor, scale_rows: tl.tensor, exists: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    has_codes = tl.arange(0, 8)[None, :] < 7
    values = codes.widen_e4m3(codes.load_groups(rows, exists[:, None] & has_codes, 8, 64), HAS_FP8)
    values *= codes.widen_e8m0(codes.load_groups(scale_rows, exists[:, None], 8, 1))
    rope = codes.load_groups((rows + 448).to(tl.pointer_type(tl.bfloat16)), exists[:, None], 1, 64)
    return tl.where(has_codes[:, :, None], values, rope.to(tl.float32))
