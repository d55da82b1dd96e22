"""DeepSeek V3.2 and GLM-5: 512 e4m3 codes, a float32 scale for each 128 of them, and 64 bfloat16 columns of RoPE."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.sparse.formats import codes

WIDTH, APART = 576, 0
_TYPES = codes.E4M3, torch.float32, torch.bfloat16


def encode(keys: Tensor) -> Tensor:
    return codes.as_bytes(*codes.quantise(keys[..., :512], 128), keys[..., 512:].bfloat16())


def decode(data: Tensor) -> Tensor:
    values, scales, rope = map(codes.as_floats, data.split([512, 16, 128], -1), _TYPES)
    return torch.cat([codes.scaled(values, scales), rope], -1)


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    scales = codes.load_groups((rows + 512).to(tl.pointer_type(tl.float32)), exists[:, None], 4, 1)
    return codes.widen_e4m3(codes.load_groups(rows, exists[:, None], 4, 128), HAS_FP8) * scales


@triton.jit
def load_rope(rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    pointers = (rows + 528).to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, 64)[None, :]
    return tl.load(pointers, exists[:, None], other=0)
