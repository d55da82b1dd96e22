"""How a cache holds e4m3, on the kernels' side; and in PyTorch, how it holds that or the codes of `formats.integer`.

A caller's own cache has a descale for each sequence and head. A `KVCache` has an `Encoding` instead: a key is stored as
`(k @ rotation - centre) / scale` and a value as `v / scale`, with a scale for each token and head. Integer codes
have no exponent to take up an outlier, so there the value is rotated too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa import reference
from fused_mqa.call.storage import CacheFormat, Encoding
from fused_mqa.common.primitives import E4M3_MAX, power_of_two_above
from fused_mqa.formats import rotation

# A token's scale is a power of two, kept as a multiple of SCALE_UNIT. V's multiple goes into the float16
# probabilities: these bounds keep them from overflowing or fading, and still span float16's values.
SCALE_UNIT = tl.constexpr(2.0**-7)
LEAST_SCALE = tl.constexpr(2.0**-4)
# The bfloat16 below 2**15. With 2**15 itself, float16's largest value would round up to infinity.
GREATEST_SCALE = tl.constexpr(32640.0)


@triton.jit
def token_scale(x: tl.tensor) -> tl.tensor:
    """Per row, in units of `SCALE_UNIT`, the least allowed scale that brings it within e4m3's range."""
    needed = tl.maximum(tl.max(tl.abs(x), 1) * (1 / (E4M3_MAX * SCALE_UNIT)), LEAST_SCALE)
    return tl.minimum(power_of_two_above(needed), GREATEST_SCALE)


@triton.jit
def widen_byte(pairs: tl.tensor, HIGH: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """The low or the high e4m3 value of each 16-bit pair, as float16."""
    if HOPPER:
        # ptxas shares one permutation between the two halves: three instructions for four values.
        half: tl.constexpr = "high" if HIGH else "low"
        wide = tl.inline_asm_elementwise(
            "{ .reg .b32 t; .reg .b16 low, high; prmt.b32 t, $1, 0, 0x3120; mov.b32 {low, high}, t; "
            "cvt.rn.f16x2.e4m3x2 $0, " + half + "; }",
            "=r,r",
            [pairs],
            dtype=tl.float16,
            is_pure=True,
            pack=2,
        )
    else:
        byte = (pairs >> 8 if HIGH else pairs).to(tl.int8)
        wide = byte.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return wide


def encode(k: Tensor, v: Tensor, encoding: Encoding, codes: CacheFormat | None) -> tuple[Tensor, Tensor, Tensor]:
    """For float32 k and v, [..., kv_head, dim]: what is left to round of each, and the words that hold their scales."""
    k = rotated(k, encoding) - encoding.centre
    if codes:
        k, k_step = reference.quantise(k, codes.keys.bits, codes.keys.widest_step)
        v, v_step = reference.quantise(rotated(v, encoding), codes.values.bits, codes.values.widest_step)
        return k, v, torch.stack([k_step, v_step], -1).view(torch.int32)[..., 0]
    both = torch.stack([k, v], -1)
    needed = both.abs().amax(-2, keepdim=True) / (E4M3_MAX.value * SCALE_UNIT.value)
    scales = needed.clamp(min=LEAST_SCALE.value).log2().ceil().exp2().clamp(max=GREATEST_SCALE.value)
    k, v = (both / (scales * SCALE_UNIT.value)).unbind(-1)
    return k, v, scales.bfloat16().view(torch.int32)[..., 0, 0]


def decode(k: Tensor, v: Tensor, words: Tensor, encoding: Encoding, codes: CacheFormat | None) -> tuple[Tensor, Tensor]:
    """The inverse of `encode`, in float32."""
    k_scale, v_scale = words[..., None].view(torch.bfloat16).float().unbind(-1)
    if codes:
        k = reference.dequantise(k, k_scale, codes.keys.bits)
        v = rotated(reference.dequantise(v, v_scale, codes.values.bits), encoding, inverse=True)
    else:
        k, v = (x.float() * (scale * SCALE_UNIT.value)[..., None] for x, scale in ((k, k_scale), (v, v_scale)))
    return rotated(k + encoding.centre, encoding, inverse=True), v


def rotated(x: Tensor, encoding: Encoding, inverse: bool = False) -> Tensor:
    if encoding.hadamard is None:
        return x
    head_dim = x.shape[-1]
    matrix = encoding.hadamard[:head_dim, :head_dim].double() * rotation.gain(head_dim, iterations=1)
    return (x.double() @ (matrix.T if inverse else matrix)).float()
