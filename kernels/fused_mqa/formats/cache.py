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
from fused_mqa.call.storage import E4M3, CacheFormat, Code, Encoding
from fused_mqa.common.primitives import E4M3_MAX, power_of_two_above, widen
from fused_mqa.formats import rotation
from fused_mqa.formats.integer.words import operand

# A token's scale is a power of two, kept as a multiple of SCALE_UNIT. V's multiple goes into the float16
# probabilities: these bounds keep them from overflowing or fading, and still span float16's values.
SCALE_UNIT = tl.constexpr(2.0**-7)
LEAST_SCALE = tl.constexpr(2.0**-4)
# The bfloat16 below 2**15. With 2**15 itself, float16's largest value would round up to infinity.
GREATEST_SCALE = tl.constexpr(32640.0)
_ROUNDS_TO_E4M3 = tl.constexpr(464.0)  # half a step above `E4M3_MAX`

# ptxas shares one permutation between the two halves: three instructions for four values.
_HALVES = "{ .reg .b32 t; .reg .b16 low, high; prmt.b32 t, $1, 0, 0x3120; mov.b32 {low, high}, t; "
_UNPACK = tuple(_HALVES + f"cvt.rn.f16x2.e4m3x2 $0, {half}; }}" for half in ("low", "high"))
E4M3_PAIRS = tl.constexpr(Code(8, _UNPACK, (1.0, 1.0), is_e4m3=True))
# For the kernel that reads words of codes.
E4M3_WORDS = CacheFormat("e4m3", E4M3_PAIRS.value, E4M3_PAIRS.value)


@triton.jit
def token_scale(x: tl.tensor) -> tl.tensor:
    """Per row, in units of `SCALE_UNIT`, the least allowed scale that brings it within e4m3's range."""
    needed = tl.maximum(tl.max(tl.abs(x), 1) * (1 / (E4M3_MAX * SCALE_UNIT)), LEAST_SCALE)
    return tl.minimum(power_of_two_above(needed), GREATEST_SCALE)


@triton.jit
def within_range(x: tl.tensor) -> tl.tensor:
    """NaN for a row that has a value past e4m3's range, which would saturate and leave a plausible output."""
    fits = tl.min((tl.abs(x) <= _ROUNDS_TO_E4M3).to(tl.int32), 1, keep_dims=True) == 1
    return tl.where(fits, x, float("nan"))


@triton.jit
def widen_byte(pairs: tl.tensor, BYTE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Byte 0 (the low one) or byte 1 of each 16-bit pair, from e4m3 to float16."""
    if HOPPER:
        wide = operand(pairs, BYTE, E4M3_PAIRS)
    else:
        byte = (pairs >> 8 if BYTE else pairs).to(tl.int8)
        wide = widen(byte.to(tl.float8e4nv, bitcast=True), tl.float16)
    return wide


def as_e4m3(x: Tensor) -> Tensor:
    """With the rule of `within_range`."""
    fits = (x.abs() <= _ROUNDS_TO_E4M3.value).all(-1, keepdim=True)
    return torch.where(fits, x.clamp(-E4M3_MAX.value, E4M3_MAX.value), torch.nan).to(E4M3)


def rounded(x: Tensor, code: Code | None) -> tuple[Tensor, Tensor]:
    """Float32 rows as words of that code, or without one in e4m3; and each row's scale, in bfloat16."""
    if code:
        return reference.quantise(x, code.bits, code.greatest_scale)
    needed = x.abs().amax(-1, keepdim=True) / (E4M3_MAX.value * SCALE_UNIT.value)
    scales = needed.clamp(min=LEAST_SCALE.value).log2().ceil().exp2().clamp(max=GREATEST_SCALE.value)
    return as_e4m3(x / (scales * SCALE_UNIT.value)), scales[..., 0].bfloat16()


def widened(x: Tensor, scales: Tensor, code: Code | None) -> Tensor:
    """The inverse of `rounded`."""
    if code:
        return reference.dequantise(x, scales, code.bits)
    return x.float() * (scales.float() * SCALE_UNIT.value)[..., None]


def codes_of(codes: CacheFormat | None) -> tuple[Code | None, Code | None]:
    """K's and V's, or None for e4m3."""
    return (codes.keys, codes.values) if codes else (None, None)


def halves(words: Tensor) -> tuple[Tensor, ...]:
    """Views of K's scales and of V's."""
    return words[..., None].view(torch.bfloat16).unbind(-1)


def encode(k: Tensor, v: Tensor, centre: Tensor, encoding: Encoding, codes: CacheFormat | None) -> tuple[Tensor, ...]:
    """What the cache stores of float32 k and v, [..., kv_head, dim], and the words that hold their scales."""
    k, k_scales = rounded(rotated(k, encoding) - centre, codes_of(codes)[0])
    v, v_scales = rounded(rotated(v, encoding), codes.values) if codes else rounded(v, None)
    return k, v, torch.stack([k_scales, v_scales], -1).view(torch.int32)[..., 0]


def decode(
    k: Tensor, v: Tensor, words: Tensor, centre: Tensor, encoding: Encoding, codes: CacheFormat | None
) -> tuple[Tensor, Tensor]:
    """The inverse of `encode`, in float32."""
    k, v = map(widened, (k, v), halves(words), codes_of(codes))
    return rotated(k + centre, encoding, inverse=True), rotated(v, encoding, inverse=True) if codes else v


def rotated(x: Tensor, encoding: Encoding, inverse: bool = False) -> Tensor:
    if encoding.hadamard is None:
        return x
    head_dim = x.shape[-1]
    matrix = encoding.hadamard[:head_dim, :head_dim].double() * rotation.gain(head_dim, iterations=1)
    return (x.double() @ (matrix.T if inverse else matrix)).float()
