"""Chooses the centres of a sequence that is getting some of its first keys: see `formats.centre`."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import narrow
from fused_mqa.common.tensors import Cache, View, cache_row, find_blocks, is_writable, row_offsets, token_offsets
from fused_mqa.decode import new_rows
from fused_mqa.decode.arguments import Centres, Rotations
from fused_mqa.formats import centre
from fused_mqa.formats.centre import SAMPLE
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import pdl
from fused_mqa.split.arguments import Lengths, Sizes
from fused_mqa.split.extents import cache_extent


@triton.jit(do_not_specialize=Sizes._fields)
def centre_kernel(
    k: View, cache: Cache, lengths: Lengths, centres: Centres, rotations: Rotations, batch: tl.tensor, q_len: tl.tensor,
    q_rows: tl.tensor, capacity: tl.tensor, cached: tl.tensor, new: tl.tensor, left: tl.tensor, right: tl.tensor,
    workers: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Runs before a long append, whose many programs would all repeat this. A program takes one KV head."""
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(spec.hopper)
    pdl.release_next_kernel(spec.hopper)
    b, head = tl.program_id(0) // spec.kv_heads, tl.program_id(0) % spec.kv_heads
    start, count = cache_extent(lengths, sizes, b)
    choose_centres(k, cache, centres, rotations, b, start, count, head, head + 1, spec)


@triton.jit
def choose_centres(
    k: View, cache: Cache, centres: Centres, rotations: Rotations, b: tl.tensor, start: tl.tensor, count: tl.tensor,
    first_head: tl.tensor, end_head: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Any number of programs may do this at once: they write the same values, and none that decide what is written."""
    if (start < spec.sample) & (count > 0):
        row = cache_row(cache, b)
        block = find_blocks(cache, row, start * 0, start + count)
        chooses = is_writable(cache, b, block, count > 0)
        if centres.homes is not None:
            chooses &= (start == 0) | (tl.load(centres.homes + row) == block)
            tl.store(centres.homes + row, tl.where(chooses, block, -1))
        for head in tl.range(first_head, tl.where(chooses, end_head, 0), num_stages=1, disable_licm=True):
            _choose(k, cache, centres, rotations, b, row, block, head, start, count, spec)
        tl.debug_barrier()


@triton.jit
def _choose(
    k: View, cache: Cache, centres: Centres, rotations: Rotations, b: tl.tensor, row: tl.tensor, block: tl.tensor,
    head: tl.tensor, start: tl.tensor, count: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    DIM: tl.constexpr = spec.head_dim
    K: tl.constexpr = spec.k_code
    DTYPE: tl.constexpr = k.data.dtype.element_ty
    tokens, dims, head = tl.arange(0, SAMPLE), tl.arange(0, spec.block_d), tl.cast(head, tl.int32)
    end, is_old, is_last = tl.minimum(start + count, spec.sample), tokens < start, tokens == SAMPLE - 1
    is_new, origin = ~is_old & (tokens < end), start if rotations.origins is None else tl.load(rotations.origins + b)
    copies = View(centres.first_keys, SAMPLE * spec.kv_heads * DIM, spec.kv_heads * DIM, DIM, 1)
    at, given = row_offsets(copies, row, tokens, head), row_offsets(k, b, tokens - start, head)
    new = new_rows.load_with_rope(k, given, origin + tokens - start, is_new, 0, spec.block_d, rotations, spec)
    old = new_rows.load_with_rope(copies, at, None, is_old, 0, spec.block_d, rotations, spec)
    keys = old + narrow(new, DTYPE).to(tl.float32)
    # The last key of the sample is never an earlier one. In its place, the centre is rotated along with those.
    new_rows.store(copies, at, tl.where(is_last[:, None], centre.choose(keys, end, DIM), keys), is_new | is_last, DIM)
    tl.debug_barrier()

    keys = new_rows.load_rotated(copies, at, None, is_old | is_last, rotations, spec)
    chosen = narrow(words.saturated(tl.sum(tl.where(is_last[:, None], keys, 0), 0), DTYPE), DTYPE)
    tl.store(centre.of_block(centres.by_block, block, head, spec.kv_heads, DIM) + dims, chosen, dims < DIM)
    keys -= chosen.to(tl.float32)[None, :]
    places = token_offsets(cache, cache.k, block, tokens, head)
    scales = new_rows.store_scaled(cache.k, places, keys, is_old, DIM, K)
    words_at = cache.scales.data + token_offsets(cache, cache.scales, block, tokens, head)
    tl.store(words_at.to(tl.pointer_type(tl.int16)), (scales >> 16).to(tl.int16), is_old)  # K's half
