"""A token as its values alone: in float16, in bfloat16, or in e4m3 without a scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.sparse.formats.codes import E4M3, E4M3_MAX, widen_e4m3


def encode(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """A value past e4m3's range becomes NaN, as in the other caches."""
    return (keys.where(keys.abs() <= E4M3_MAX, torch.nan) if dtype == E4M3 else keys).to(dtype)


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    x = tl.load(rows[:, None] + tl.arange(0, WIDTH)[None, :], exists[:, None], other=0)
    if x.dtype == tl.uint8:
        x = widen_e4m3(x, HAS_FP8)
    return x
