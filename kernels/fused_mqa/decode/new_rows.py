"""Reads rows of the new tokens through RoPE and the Hadamard rotation, and stores them as the cache holds them."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import dot, narrow
from fused_mqa.common.rows import Rope, apply_rope
from fused_mqa.common.tensors import View, element_pointers
from fused_mqa.decode.arguments import Rotations
from fused_mqa.formats.cache import SCALE_UNIT, token_scale, within_range
from fused_mqa.formats.integer import words


@triton.jit
def load_rotated(
    x: View, offsets: tl.tensor, positions: tl.tensor, live: tl.tensor, rotations: Rotations, spec: tl.constexpr
) -> tl.tensor:
    """Rows of x after RoPE and the Hadamard rotation, whichever the call has, as float32. No `positions`, no RoPE."""
    if rotations.hadamard is None:
        rotated = load_with_rope(x, offsets, positions, live, 0, spec.block_d, rotations, spec)
    else:
        # The whole matrix of the widest heads would not fit every GPU's shared memory.
        WIDTH: tl.constexpr = spec.block_d
        PART: tl.constexpr = min(WIDTH, 128)
        rotated = tl.zeros([live.shape[0], WIDTH], tl.float32)
        for first in tl.static_range(0, WIDTH, PART):
            dims = first + tl.arange(0, PART)
            pointers = rotations.hadamard + dims[:, None] * WIDTH + tl.arange(0, WIDTH)
            # Nor may it be kept from the keys for the values.
            matrix = tl.load(pointers, volatile=positions is None and PART < WIDTH)
            rows = load_with_rope(x, offsets, positions, live, first, PART, rotations, spec)
            rotated = dot(narrow(rows, matrix.dtype), matrix, rotated)
        rotated *= rotations.gain
    return rotated


@triton.jit
def load_with_rope(
    x: View, offsets: tl.tensor, positions: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr,
    rotations: Rotations, spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    dims = FIRST + tl.arange(0, WIDTH)
    inside = live[:, None] & (dims < spec.head_dim)[None, :]
    rows = tl.load(element_pointers(x, offsets, dims), inside, other=0.0).to(tl.float32)
    if rotations.cos is not None and positions is not None:
        positions = tl.minimum(tl.maximum(positions, 0), rotations.last_position)
        PAIRS: tl.constexpr = spec.rotary_dim // 2
        starts, cos, sin = x.data + offsets[:, None], rotations.cos, rotations.sin
        rows = apply_rope(rows, starts, x.stride_dim, live, positions, FIRST, Rope(cos, sin, PAIRS, spec.interleaved))
    return rows


@triton.jit
def store(target: View, offsets: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    """The first `WIDTH` columns of the `live` rows."""
    DTYPE: tl.constexpr = target.data.dtype.element_ty
    if DTYPE.is_fp8():
        rows = within_range(rows)
    columns = tl.arange(0, rows.shape[1])
    inside = live[:, None] & (columns < WIDTH)[None, :]
    tl.store(element_pointers(target, offsets, columns), narrow(rows, DTYPE), inside)


@triton.jit
def store_scaled(
    target: View, offsets: tl.tensor, rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr, code: tl.constexpr
) -> tl.tensor:
    """As words of that code, or without one in e4m3. Returns the bits of each row's scale, a bfloat16 in a float32."""
    if code is None:
        scales = token_scale(rows)
        store(target, offsets, rows / (scales * SCALE_UNIT)[:, None], live, DIM)
    else:
        rounded, scales = words.quantise(rows, DIM, code)
        store(target, offsets, rounded, live, DIM // code.parts)
    return scales.to(tl.int32, bitcast=True)
