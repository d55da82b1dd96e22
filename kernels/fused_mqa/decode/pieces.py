"""What the attention kernels have in common: which rows and which pieces of sequences a program takes.

A program is one worker on one row tile: a block of query rows that share a KV head, `spec.pack` heads for each query
token. The row tiles of a worker read the same positions at the same time, which keeps DRAM pages open.

Gluon runs this code too, so its callers make the ranges, in layouts of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common.mask import highest_key, lowest_key
from fused_mqa.common.primitives import INTERPRETED
from fused_mqa.common.tensors import Cache, View, cache_row
from fused_mqa.decode.arguments import Factors, Walk
from fused_mqa.sm90 import pdl
from fused_mqa.split import scheduler
from fused_mqa.split.arguments import Destinations, Lengths, Sizes
from fused_mqa.split.extents import count_blocks, part_of
from fused_mqa.split.results import clear_padding
from fused_mqa.split.scheduler import Piece


class RowTile(NamedTuple):
    first_head: tl.tensor
    first_row: tl.tensor


@triton.jit
def attend_to_all(
    attend: tl.constexpr, q: View, cache: Cache, factors: Factors, results: Destinations, lengths: Lengths,
    sizes: Sizes, sequences: tl.tensor, dims: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Calls `attend` on each piece. `sequences` counts up to `spec.batch_block`, and `dims` to `spec.block_d`."""
    HEAD_BLOCKS: tl.constexpr = spec.heads // spec.pack
    first_head, worker = tl.program_id(0) % HEAD_BLOCKS * spec.pack, tl.program_id(0) // HEAD_BLOCKS
    first_row = 0
    if spec.multi_m_block:
        row_blocks = tl.cdiv(sizes.q_len * spec.pack, spec.block_q)
        first_row, worker = worker % row_blocks * spec.block_q, worker // row_blocks
    row_tile = RowTile(first_head, first_row)
    # The append kernel has itself waited for its predecessors, and leaves the lengths alone. So `attend` awaits it.
    pdl.await_previous_kernel(spec.hopper and not spec.follows_append)
    pdl.release_next_kernel(spec.hopper)

    if spec.batch_block:
        stream, cursor = scheduler.begin(lengths, sizes, worker, sequences, spec)
        # What the integer loop hoisted out of here would cost it registers.
        KEEPS: tl.constexpr = spec.format is not None
        while cursor.start < cursor.end if INTERPRETED else tl.condition(cursor.start < cursor.end, KEEPS):
            piece, following = scheduler.take(lengths, sizes, stream, worker, cursor, spec)
            _attend_to(attend, q, cache, factors, results, lengths, sizes, row_tile, cursor.b, piece, 1, spec)
            cursor = following
    else:
        b, piece = scheduler.deal(lengths, sizes, worker, spec)
        if piece.first < piece.stop:
            _attend_to(attend, q, cache, factors, results, lengths, sizes, row_tile, b, piece, sizes.workers, spec)

    clear_padding(results, lengths, dims, sizes, spec)


@triton.jit
def _attend_to(
    attend: tl.constexpr, q: View, cache: Cache, factors: Factors, results: Destinations, lengths: Lengths,
    sizes: Sizes, row_tile: RowTile, b: tl.tensor, piece: Piece, stride: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    if lengths.cu_q is None and lengths.used_q is None:
        attend(q, cache, factors, results, sizes, row_tile, b, piece, stride, spec)
    elif spec.long_queries == "skip":
        if piece.first < piece.stop:
            attend(q, cache, factors, results, sizes, row_tile, b, piece, stride, spec)
    else:  # one round, unless the sequence has more queries than the host expected
        queries = piece.extent.queries.length
        for index in tl.range(tl.cdiv(queries, sizes.q_len), disable_licm=True):
            part, is_long = part_of(piece.extent, index * sizes.q_len, sizes, spec), queries > sizes.q_len
            first = tl.where(is_long, part.first // spec.block_k, piece.first)
            stop = tl.where(is_long, first + count_blocks(part, spec), piece.stop)
            own = Piece(part, first, stop, piece.leads, piece.is_whole, piece.slot)
            own_stride = 1 if spec.batch_block else tl.where(is_long, 1, stride)
            attend(q, cache, factors, results, sizes, row_tile, b, own, own_stride, spec)


@triton.jit
def walk_of(
    cache: Cache, sizes: Sizes, row_tile: RowTile, b: tl.tensor, piece: Piece, stride: tl.tensor, spec: tl.constexpr
) -> Walk:
    extent, first_tile, end_tile = piece.extent, piece.first, piece.stop
    span, _, _, origin, diagonal, _ = extent
    first_head, first_row = row_tile
    kv_head, row = first_head // spec.group, cache_row(cache, b)
    if spec.multi_m_block and spec.row_mask:  # skip the tiles that none of this row tile's rows sees
        earliest = origin + lowest_key(diagonal + first_row // spec.pack, sizes.left, spec.mask)
        latest = diagonal + tl.minimum((first_row + spec.block_q - 1) // spec.pack, span.length)
        first_tile += tl.cdiv(tl.maximum(earliest // spec.block_k - first_tile, 0), stride) * stride
        end_tile = tl.minimum(end_tile, (origin + highest_key(latest, sizes.right, spec.mask)) // spec.block_k + 1)
    return Walk(row, kv_head, first_tile, end_tile, stride, extent)


@triton.jit
def rows_of(row_tile: RowTile, offsets: tl.tensor, spec: tl.constexpr) -> tuple:
    """The token and the head of each."""
    rows = row_tile.first_row + offsets
    return rows // spec.pack, row_tile.first_head + rows % spec.pack
