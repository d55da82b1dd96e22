"""Small operations. Those that Triton's interpreter gets wrong or lacks are written to agree with the GPU."""

import triton
import triton.language as tl

from fused_mqa.common import devices

INTERPRETED = tl.constexpr(devices.INTERPRETED)
E4M3_MAX = tl.constexpr(448.0)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`, ties to even. e4m3 saturates."""
    if dtype == tl.int8:
        x = _nearest_integer(x)
    elif INTERPRETED and dtype == tl.bfloat16:  # the interpreter truncates
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:  # the interpreter drops the carry and the subnormals
        size = tl.minimum(tl.abs(x), E4M3_MAX)
        octave = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)  # 2**-6 is the least normal value
        steps = _nearest_integer(size / ((octave - 3) << 23).to(tl.float32, bitcast=True)).to(tl.int32)
        code = tl.where(x != x, 0x7F, (octave - 121) * 8 + steps) + tl.where(x < 0, 0x80, 0)
        x = code.to(tl.uint8).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """e4m3 as a 16-bit `dtype`, which holds all its values."""
    if INTERPRETED and x.dtype.is_fp8():  # the interpreter reads NaN as 480, and makes bfloat16 from float32 only
        x = tl.where(tl.abs(x.to(tl.float32)) > E4M3_MAX, float("nan"), x.to(tl.float32))
    return x.to(dtype)


@triton.jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    # Beside 1.5 x 2**23, a float32 has no bits left for a fraction.
    return (x + 12582912.0) - 12582912.0


@triton.jit
def power_of_two_above(x: tl.tensor) -> tl.tensor:
    """The least that is no less than the positive float32 `x`."""
    return ((x.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # NumPy warns of a 0
        result = tl.where(x == 0, float("-inf"), tl.log2(tl.where(x == 0, 1, x)))
    else:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def tanh(x: tl.tensor, hardware: tl.constexpr = False) -> tl.tensor:
    """With `hardware`, the GPU's own instruction, which is good to 11 bits."""
    if hardware:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        large = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
        result = tl.where(tl.abs(x) < 0.03, x - x * x * x * (1 / 3), large)  # 1 - decay cancels near 0
    return result
