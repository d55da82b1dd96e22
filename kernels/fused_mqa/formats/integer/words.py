"""Rows of integer codes in 16-bit words, for the kernels. `reference.quantise` defines them.

A row of `dim` values is cut into as many parts as a word has codes, and word w holds value w of each part:

    4 bits, dim 128     word w = x[w] | x[32 + w] << 4 | x[64 + w] << 8 | x[96 + w] << 12

So a tile of words gives each part as a matrix of its own, and no value changes its place.
"""

import triton
import triton.language as tl

from fused_mqa import reference
from fused_mqa.common.primitives import INTERPRETED, dot

# A float16 subnormal's bits are an integer times this, and the tensor cores multiply it exactly.
UNIT = tl.constexpr(2.0**-24)
_LEAST_SCALE, _GREATEST_SCALE = map(tl.constexpr, reference.STEP_RANGE)
_SCALE_MARGIN = tl.constexpr(reference.STEP_MARGIN)
# Rows are scaled to this before they are rounded to 16 bits, far from both ends of float16's range.
_ROW_SIZE = tl.constexpr(2.0**12)


@triton.jit
def quantise(x: tl.tensor, DIM: tl.constexpr, code: tl.constexpr) -> tuple:
    """The words of float32 rows, which hold 0 from column `DIM` on, and each row's scale, a bfloat16 in a float32."""
    PARTS: tl.constexpr = code.parts
    WIDTH: tl.constexpr = x.shape[1] // PARTS
    scale = tl.max(tl.abs(x), 1) * (_SCALE_MARGIN / code.middle)
    if code.greatest_scale is not None:
        scale = tl.minimum(scale, tl.sqrt(tl.sum(x * x, 1) * (1 / DIM)) * code.greatest_scale)
    scale = tl.minimum(tl.maximum(scale, _LEAST_SCALE), _GREATEST_SCALE)
    scale = (scale.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    is_number = tl.abs(x) < float("inf")
    size = tl.minimum(tl.where(is_number, tl.abs(x), 0.0) * (1 / scale)[:, None], code.middle).to(tl.int32)
    codes = tl.where(x < 0, (1 << code.bits - 1) - 1 - size, (1 << code.bits - 1) + size)
    if x.shape[1] != DIM:  # each part gets its own padding
        column = tl.arange(0, x.shape[1])
        source = column // WIDTH * (DIM // PARTS) + column % WIDTH
        codes = tl.gather(codes, tl.broadcast_to(source[None, :], codes.shape), 1)
    shifts = tl.arange(0, PARTS)[None, :, None] * code.bits
    words = tl.sum(tl.reshape(codes, x.shape[0], PARTS, WIDTH) << shifts, 1)
    return words.to(tl.int16), tl.where(tl.min(is_number.to(tl.int32), 1) == 1, scale, float("nan"))


@triton.jit
def split_scales(scales: tl.tensor) -> tuple:
    """K's and V's, of a token's word in `Encoding.scales`."""
    return (scales << 16).to(tl.float32, bitcast=True), (scales & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def operand(words: tl.tensor, PART: tl.constexpr, code: tl.constexpr) -> tl.tensor:
    """One part's codes as float16, times `UNIT` and the part's gain. One instruction makes two, with no conversion."""
    if INTERPRETED:
        bits = (words.to(tl.int32) >> PART * code.bits & (1 << code.bits) - 1) * int(code.gains[PART])
        result = bits.to(tl.int16).to(tl.float16, bitcast=True)
    else:
        result = tl.inline_asm_elementwise(code.unpack[PART], "=r,r", [words], tl.float16, is_pure=True, pack=2)
    return result


@triton.jit
def unit_of(sizes: tl.tensor, AXIS: tl.constexpr = 1) -> tl.tensor:
    """Powers of two, in which the largest size along the axis is about `_ROW_SIZE`."""
    largest = tl.maximum(tl.max(sizes, AXIS, keep_dims=True), 1e-30)
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / _ROW_SIZE)


@triton.jit
def inverse_hadamard(
    hadamard: tl.tensor, PART: tl.constexpr, code: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """[word, TILE]: the rows of the rotation's inverse that belong to one part, without its gain."""
    words, dims = tl.arange(0, TILE // code.parts)[:, None], tl.arange(0, TILE)[None, :]
    columns, exists = PART * (DIM // code.parts) + words, words < DIM // code.parts
    if hadamard is None:
        matrix = tl.where(exists & (dims == columns), 1.0, 0.0).to(tl.float16)
    elif DIM == TILE:
        matrix = tl.load(hadamard + dims * TILE + columns)
    else:
        matrix = tl.load(hadamard + dims * TILE + columns, exists, other=0.0)
    return matrix


@triton.jit
def levels(
    rows: tl.tensor, exists: tl.tensor, hadamard: tl.tensor, code: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The `rows` that a column of pointers gives, turned back: float32 that lacks the scale and the rotation's gain."""
    PARTS: tl.constexpr = code.parts
    columns = tl.arange(0, TILE // PARTS)[None, :]
    words = tl.load(rows + columns, exists[:, None] & (columns < DIM // PARTS), other=0).to(tl.int32)
    result = tl.zeros([rows.shape[0], TILE], tl.float32)
    for part in tl.static_range(PARTS):
        matrix = inverse_hadamard(hadamard, part, code, DIM, TILE)
        level = (words >> part * code.bits & (1 << code.bits) - 1).to(tl.float32) - code.middle  # exact in 16 bits
        result = dot(level.to(matrix.dtype), matrix, result)
    return result


@triton.jit
def plus_centre(
    rows: tl.tensor, centre: tl.tensor, hadamard: tl.tensor, code: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Adds to each row the vector that `centre` points to, turned back as by `levels`."""
    if hadamard is None:
        dims = tl.arange(0, TILE)[None, :]
        rows += tl.load(centre + dims, dims < DIM, other=0.0).to(tl.float32)
    else:
        PARTS: tl.constexpr = code.parts
        columns = tl.arange(0, TILE // PARTS)[None, :]
        for part in tl.static_range(PARTS):
            x = tl.load(centre + part * (DIM // PARTS) + columns, columns < DIM // PARTS, other=0.0)
            matrix = inverse_hadamard(hadamard, part, code, DIM, TILE)
            rows = dot(tl.broadcast_to(x, rows.shape[0], TILE // PARTS), matrix, rows)
    return rows


@triton.jit
def saturated(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounding may have carried a value past the largest float16."""
    return tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x)) if dtype == tl.float16 else x
