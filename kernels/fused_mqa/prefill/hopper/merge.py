"""Merges the partial results of tiles whose keys were split, always in the same order.

A partial result is float32: a tile's rows, their LSEs in base 2, and the factors that normalise them. Those of one
tile have consecutive slots, and the programs of those slots share its rows.
"""

import triton
import triton.language as tl

from fused_mqa.common import rows, sequences
from fused_mqa.common.primitives import LN_2, add_sink
from fused_mqa.common.rows import Strided
from fused_mqa.common.sequences import Batch, Tables
from fused_mqa.prefill.hopper import worklist
from fused_mqa.sm90 import pdl

PROGRAMS = tl.constexpr(2)  # for each slot
_VALUES = tl.constexpr(2048)  # of one partial result, that a program takes at a time
_PARTS = tl.constexpr(4)


@triton.jit(do_not_specialize=rows.SIZES)
def merge_kernel(
    table: tl.tensor, partials: tl.tensor, out: Strided, lse: tl.tensor, sinks: tl.tensor, tables: Tables,
    count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, v_dim: tl.constexpr, size: tl.constexpr,
    spec: tl.constexpr,
) -> None:  # fmt: skip
    """There are at most `size` requests."""
    tile_rows: tl.constexpr = 64 * spec.warpgroups
    step: tl.constexpr = _VALUES // spec.dim
    slot, slot_size = tl.program_id(0) // PROGRAMS, tile_rows * (spec.dim + 2)
    # The prefill kernel has waited for the list, so that can be read while it runs.
    has_work = slot < tl.load(table + 1)
    if has_work:
        request = tl.arange(0, size)
        every = worklist.entry_of(table, count, tl.minimum(request, count - 1))
        holds = (request < count) & (every.splits > 1) & (every.tiles > 0) & (every.first_slot <= slot)
        sequence = tl.max(tl.where(holds, request, 0))
        entry = worklist.entry_of(table, count, sequence)
        span = sequences.queries(Batch(tables, count, q_rows, k_rows), sequence)
        tile, split = (slot - entry.first_slot) // entry.splits, (slot - entry.first_slot) % entry.splits
        first = worklist.first_row(span.length * spec.packed_heads, tile % entry.slots, tile_rows)
        partials += (slot - split).to(tl.int64) * slot_size
        pdl.await_previous_kernel(True)
        for start in range(
            (split * PROGRAMS + tl.program_id(0) % PROGRAMS) * step, tile_rows, entry.splits * PROGRAMS * step
        ):
            place, column = start + tl.arange(0, step), tl.arange(0, spec.dim)[None, :]
            exists = (first + place >= 0) & (first + place < span.length * spec.packed_heads)
            token = (first + place) // spec.packed_heads
            head = tile // entry.slots * spec.packed_heads + (first + place) % spec.packed_heads
            result, row_lse = _merged(partials, entry.splits, place, exists, tile_rows, spec.dim)
            if sinks is not None:
                kept, row_lse = add_sink(row_lse, tl.load(sinks + head, exists, other=0.0))
                result *= kept[:, None]
            tl.store(rows.starts(out, span, token, head) + column, result, exists[:, None] & (column < v_dim))
            if lse is not None:
                tl.store(
                    lse + (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token, row_lse * LN_2, exists
                )
    elif tl.program_id(0) == 0:  # the next kernel waits for this one alone
        pdl.await_previous_kernel(True)


@triton.jit
def _merged(
    partials: tl.tensor, splits: tl.tensor, place: tl.tensor, exists: tl.tensor, tile_rows: tl.constexpr,
    dim: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    place, exists = place[:, None], exists[:, None]
    top, total = tl.full(place.shape, -3.0e38, tl.float32), tl.zeros(place.shape, tl.float32)
    result, column = tl.zeros([place.shape[0], dim], tl.float32), tl.arange(0, dim)[None, :]
    for first in range(0, splits, _PARTS):
        for part in tl.static_range(_PARTS):
            at, is_there = partials + (first + part) * (tile_rows * (dim + 2)), exists & (first + part < splits)
            part_lse = tl.load(at + tile_rows * dim + place, is_there, other=float("-inf"))
            new_top = tl.maximum(top, part_lse)
            decay, weight = tl.exp2(top - new_top), tl.exp2(part_lse - new_top)
            factor = tl.load(at + tile_rows * (dim + 1) + place, is_there, other=0.0) * weight
            result = result * decay + tl.load(at + place * dim + column, is_there, other=0.0) * factor
            top, total = new_top, total * decay + weight
    return result * tl.where(total == 0, 0.0, 1 / total), (top + tl.log2(total)).reshape(place.shape[0])
