"""The kernel that writes new keys and values into the cache, and rotates the queries as it does the keys."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import narrow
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
from fused_mqa.decode import first_tokens, new_rows
from fused_mqa.decode.arguments import Centres, Rotations
from fused_mqa.formats import centre
from fused_mqa.sm90 import pdl
from fused_mqa.split.arguments import Lengths, Sizes
from fused_mqa.split.extents import cache_extent

BLOCK_ROWS = tl.constexpr(16)


@triton.jit(do_not_specialize=Sizes._fields)
def append_kernel(
    q: View, q_out: tl.tensor, k: View, v: View, cache: Cache, lengths: Lengths, k_descale: Descale, v_descale: Descale,
    centres: Centres, rotations: Rotations, batch: tl.tensor, q_len: tl.tensor, q_rows: tl.tensor, capacity: tl.tensor,
    cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor, workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `BLOCK_ROWS` (token, head) rows of one sequence: of k and v, or after those of q."""
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)
    kv_blocks = tl.cdiv(new * spec.kv_heads, BLOCK_ROWS)
    blocks = kv_blocks + (0 if q is None else tl.cdiv(q_len * spec.heads, BLOCK_ROWS))
    b, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    start, count = cache_extent(lengths, sizes, b)
    origin = start
    if rotations.origins is not None:
        origin = tl.load(rotations.origins + b)
    dims = tl.arange(0, spec.block_d)

    if k is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if block < kv_blocks:
            if spec.chooses_centres:
                first_tokens.choose_centres(k, cache, centres, rotations, b, start, count, 0, spec.kv_heads, spec)
            rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            tokens, heads, row = rows // spec.kv_heads, rows % spec.kv_heads, cache_row(cache, b)
            live, positions = tokens < count, start + tokens
            if cache.scales is not None:  # asked for now, they arrive along with the keys
                inside = live[:, None] & (dims < spec.head_dim)[None, :]
                own = centre.of_row(centres.by_block, cache.k, row, heads[:, None], spec.kv_heads, spec.head_dim)
                shifts = tl.load(own + dims, inside, other=0.0)
            keys = new_rows.load_rotated(k, row_offsets(k, b, tokens, heads), origin + tokens, live, rotations, spec)
            if spec.v_code is None:
                in_value = live[:, None] & (dims < spec.v_dim)[None, :]
                values = tl.load(element_pointers(v, row_offsets(v, b, tokens, heads), dims), in_value, other=0.0)
                values = values.to(tl.float32)
            else:
                values = new_rows.load_rotated(v, row_offsets(v, b, tokens, heads), None, live, rotations, spec)
            places = find_blocks(cache, row, positions, start + count)
            live = is_writable(cache, b, places, live)
            k_at = token_offsets(cache, cache.k, places, positions, heads)
            v_at = token_offsets(cache, cache.v, places, positions, heads)
            if cache.scales is None:
                if k.data.dtype.element_ty != cache.k.data.dtype.element_ty:
                    keys /= load_descale(k_descale, b, heads[:, None])
                    values /= load_descale(v_descale, b, heads[:, None])
                new_rows.store(cache.k, k_at, keys, live, spec.head_dim)
                new_rows.store(cache.v, v_at, values, live, spec.v_dim)
            else:
                K: tl.constexpr = spec.k_code
                V: tl.constexpr = spec.v_code
                keys -= shifts.to(tl.float32)
                k_scale = new_rows.store_scaled(cache.k, k_at, keys, live, spec.head_dim, K)
                v_scale = new_rows.store_scaled(cache.v, v_at, values, live, spec.v_dim, V)
                scales = k_scale >> 16 & 0xFFFF | v_scale & -0x10000
                tl.store(cache.scales.data + token_offsets(cache, cache.scales, places, positions, heads), scales, live)
                if cache.k.page_size:
                    opens_page = live & (positions > 0) & (positions % cache.k.page_size == 0)
                    own = centre.of_block(centres.by_block, places, heads, spec.kv_heads, spec.head_dim)[:, None]
                    tl.store(own + dims, shifts, inside & opens_page[:, None])

    if q is not None:  # noqa: SIM102
        if block >= kv_blocks:
            rows = (block - kv_blocks) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            tokens, heads = rows // spec.heads, rows % spec.heads
            live = tokens < q_len
            positions = origin + tokens * spec.queries_advance
            offsets = row_offsets(q, b, tokens, heads)
            if spec.hadamard_q:
                queries = new_rows.load_rotated(q, offsets, positions, live, rotations, spec)
            else:
                queries = new_rows.load_with_rope(q, offsets, positions, live, 0, spec.block_d, rotations, spec)
            pointers = q_out + (b.to(tl.int64) * q_len * spec.heads + rows)[:, None] * spec.head_dim + dims
            tl.store(pointers, narrow(queries, q_out.dtype.element_ty), live[:, None] & (dims < spec.head_dim)[None, :])
