"""The kernel that writes new keys and values into the cache, and rotates the queries as it does the keys."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import dot, narrow
from fused_mqa.common.rows import Rope, apply_rope
from fused_mqa.common.tensors import (
    Cache,
    Descale,
    View,
    cache_row,
    element_pointers,
    find_blocks,
    is_writable,
    load_descale,
    row_offsets,
    token_offsets,
)
from fused_mqa.decode import scheduler
from fused_mqa.decode.arguments import Lengths, Rotations, Sizes
from fused_mqa.formats.cache import SCALE_UNIT, token_scale
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import pdl

BLOCK_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=Sizes._fields)
def append_kernel(
    q: View, q_out: tl.tensor, k: View, v: View, cache: Cache, lengths: Lengths, k_descale: Descale, v_descale: Descale,
    centre: tl.tensor, rotations: Rotations, batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `BLOCK_ROWS` (token, head) rows of one sequence: of k and v, or after those of q."""
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)
    kv_blocks = tl.cdiv(new * spec.kv_heads, BLOCK_ROWS)
    blocks = kv_blocks + (0 if q is None else tl.cdiv(q_len * spec.heads, BLOCK_ROWS))
    b, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    start, count = scheduler.cache_extent(lengths, sizes, b)
    origin = start
    if rotations.origins is not None:
        origin = tl.load(rotations.origins + b)
    dims = tl.arange(0, spec.block_d)

    if k is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if block < kv_blocks:
            rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            tokens, heads = rows // spec.kv_heads, rows % spec.kv_heads
            live = tokens < count
            inside = live[:, None] & (dims < spec.head_dim)[None, :]
            in_value = live[:, None] & (dims < spec.v_dim)[None, :]
            if cache.scales is not None:  # asked for now, they arrive along with the keys
                centres = tl.load(centre + heads[:, None] * spec.head_dim + dims, inside, other=0.0)
            keys = _load_rotated(k, row_offsets(k, b, tokens, heads), origin + tokens, live, rotations, spec)
            if spec.format is None:
                values = tl.load(element_pointers(v, row_offsets(v, b, tokens, heads), dims), in_value, other=0.0)
                values = values.to(tl.float32)
            else:
                values = _load_rotated(v, row_offsets(v, b, tokens, heads), None, live, rotations, spec)
            positions = start + tokens
            places = find_blocks(cache, cache_row(cache, b), positions, start + count)
            live = is_writable(cache, b, places, live)
            inside, in_value = inside & live[:, None], in_value & live[:, None]
            DTYPE: tl.constexpr = cache.k.data.dtype.element_ty
            if cache.scales is not None:
                keys -= centres
                if spec.format is None:
                    k_scale, v_scale = token_scale(keys), token_scale(values)
                    keys, values = keys / (k_scale * SCALE_UNIT)[:, None], values / (v_scale * SCALE_UNIT)[:, None]
                    scales = k_scale.to(tl.int32, bitcast=True) >> 16 | v_scale.to(tl.int32, bitcast=True)
                else:
                    K: tl.constexpr = spec.format.keys
                    V: tl.constexpr = spec.format.values
                    keys, k_step = words.quantise(keys, spec.head_dim, K)
                    values, v_step = words.quantise(values, spec.head_dim, V)
                    scales = words.joined_steps(k_step, v_step)
                tl.store(cache.scales.data + token_offsets(cache, cache.scales, places, positions, heads), scales, live)
            elif k.data.dtype.element_ty != DTYPE:
                keys /= load_descale(k_descale, b, heads[:, None])
                values /= load_descale(v_descale, b, heads[:, None])
            k_at = token_offsets(cache, cache.k, places, positions, heads)
            v_at = token_offsets(cache, cache.v, places, positions, heads)
            if spec.format is None:
                tl.store(element_pointers(cache.k, k_at, dims), narrow(keys, DTYPE), inside)
                tl.store(element_pointers(cache.v, v_at, dims), narrow(values, DTYPE), in_value)
            else:
                _store_words(cache.k, k_at, keys, live, spec.head_dim // K.parts)
                _store_words(cache.v, v_at, values, live, spec.head_dim // V.parts)

    if q is not None:  # noqa: SIM102
        if block >= kv_blocks:
            rows = (block - kv_blocks) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            tokens, heads = rows // spec.heads, rows % spec.heads
            live = tokens < q_len
            positions = origin + tokens * spec.queries_advance
            offsets = row_offsets(q, b, tokens, heads)
            if spec.hadamard_q:
                queries = _load_rotated(q, offsets, positions, live, rotations, spec)
            else:
                queries = _load_with_rope(q, offsets, positions, live, 0, spec.block_d, rotations, spec)
            pointers = q_out + (b.to(tl.int64) * q_len * spec.heads + rows)[:, None] * spec.head_dim + dims
            tl.store(pointers, narrow(queries, q_out.dtype.element_ty), live[:, None] & (dims < spec.head_dim)[None, :])


@triton.jit
def _store_words(target: View, offsets: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, rows.shape[1])
    tl.store(element_pointers(target, offsets, columns), rows, live[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def _load_rotated(
    x: View, offsets: tl.tensor, positions: tl.tensor, live: tl.tensor, rotations: Rotations, spec: tl.constexpr
) -> tl.tensor:
    """Rows of x after RoPE and the Hadamard rotation, whichever the call has, as float32. No `positions`, no RoPE."""
    if rotations.hadamard is None:
        rotated = _load_with_rope(x, offsets, positions, live, 0, spec.block_d, rotations, spec)
    else:
        # The whole matrix of the widest heads would not fit every GPU's shared memory.
        WIDTH: tl.constexpr = spec.block_d
        STEP: tl.constexpr = min(WIDTH, 128)
        rotated = tl.zeros([BLOCK_ROWS, WIDTH], tl.float32)
        for first in tl.static_range(0, WIDTH, STEP):
            dims = first + tl.arange(0, STEP)
            pointers = rotations.hadamard + dims[:, None] * WIDTH + tl.arange(0, WIDTH)
            # Nor may it be kept from the keys for the values.
            matrix = tl.load(pointers, volatile=positions is None and STEP < WIDTH)
            rows = _load_with_rope(x, offsets, positions, live, first, STEP, rotations, spec)
            rotated = dot(narrow(rows, matrix.dtype), matrix, rotated)
        rotated *= rotations.gain
    return rotated


@triton.jit
def _load_with_rope(
    x: View,
    offsets: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    rotations: Rotations,
    spec: tl.constexpr,
) -> tl.tensor:
    dims = FIRST + tl.arange(0, WIDTH)
    inside = live[:, None] & (dims < spec.head_dim)[None, :]
    rows = tl.load(element_pointers(x, offsets, dims), inside, other=0.0).to(tl.float32)
    if rotations.cos is not None and positions is not None:
        positions = tl.minimum(tl.maximum(positions, 0), rotations.last_position)
        starts = x.data + offsets[:, None]
        PAIRS: tl.constexpr = spec.rotary_dim // 2
        rows = apply_rope(
            rows,
            starts,
            x.stride_dim,
            live,
            positions,
            FIRST,
            Rope(rotations.cos, rotations.sin, PAIRS, spec.interleaved),
        )
    return rows


@triton.jit(do_not_specialize=["batch", "capacity", "new"])
def advance_kernel(
    lengths: Lengths,
    overflowed: tl.tensor,
    batch: tl.tensor,
    capacity: tl.tensor,
    new: tl.tensor,
    HOPPER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds to `lengths.cached` what the append kernel wrote, and flags the sequences whose tokens did not fit."""
    pdl.await_previous_kernel(HOPPER)
    pdl.release_next_kernel(HOPPER)
    b = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = b < batch
    sizes = Sizes(batch, 0, 0, capacity, 0, new, 0, 0, 0)
    cached, wanted, fits = scheduler.wanted_extent(lengths, sizes, tl.minimum(b, batch - 1))
    # Other threads may hold copies of the same length, and must all have read it.
    tl.debug_barrier()
    tl.store(lengths.cached + b, cached + wanted, live & fits)
    tl.store(overflowed + b, True, live & ~fits)
