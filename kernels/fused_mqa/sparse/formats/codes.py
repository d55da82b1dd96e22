"""e4m3 codes and e8m0 scales, as several formats hold them: in PyTorch, and for a kernel in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.storage import E4M3
from fused_mqa.common import primitives

E4M3_MAX: float = primitives.E4M3_MAX.value
_LEAST_RANGE = 1e-4  # of a group, as in vLLM


def as_bytes(*parts: Tensor) -> Tensor:
    """`[..., n]` tensors of any types, side by side."""
    return torch.cat([x.contiguous().view(torch.uint8) for x in parts], -1)


def as_floats(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.contiguous().view(dtype).float()


def quantise(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and a float32 power of two for each `group` of them. That of a group that is not finite is NaN."""
    groups = x.float().unflatten(-1, (-1, group))
    least = groups.abs().amax(-1).clamp(min=_LEAST_RANGE) / E4M3_MAX
    scales = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32).where(least.isfinite(), torch.nan)
    return (groups / scales[..., None]).flatten(-2).to(E4M3), scales


def scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def to_e8m0(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def from_e8m0(data: Tensor) -> Tensor:
    return as_floats(data, torch.float8_e8m0fnu)


@triton.jit
def widen_e4m3(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Bytes as float32. Older GPUs have no such conversion, so there a code's bits go into a float16's places."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = codes.to(tl.uint16)
        values = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256
        values = tl.where((bits & 0x7F) == 0x7F, float("nan"), values)
    return values


@triton.jit
def widen_e8m0(scales: tl.tensor) -> tl.tensor:
    bits = scales.to(tl.int32)
    return (bits << 23 | ((bits == 0) | (bits == 255)).to(tl.int32) << 22).to(tl.float32, bitcast=True)


@triton.jit
def load_groups(rows: tl.tensor, exists: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """`[keys, GROUPS, SIZE]` from each row's first elements. `exists` is `[keys, 1]` or `[keys, GROUPS]`."""
    places = tl.arange(0, GROUPS)[None, :, None] * SIZE + tl.arange(0, SIZE)[None, None, :]
    return tl.load(rows[:, None, None] + places, exists[:, :, None], other=0)
