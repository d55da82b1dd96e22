"""DeepSeek V4.1: 512 e4m3 codes, and an e8m0 scale for each 32 of them."""

import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.sparse.formats import codes

WIDTH, APART = 512, 0


def encode(keys: Tensor) -> Tensor:
    values, scales = codes.quantise(keys, 32)
    return codes.as_bytes(values, codes.to_e8m0(scales))


def decode(data: Tensor) -> Tensor:
    return codes.scaled(codes.as_floats(data[..., :512], codes.E4M3), codes.from_e8m0(data[..., 512:]))


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    scales = codes.widen_e8m0(codes.load_groups(rows + 512, exists[:, None], 16, 1))
    return codes.widen_e4m3(codes.load_groups(rows, exists[:, None], 16, 32), HAS_FP8) * scales
