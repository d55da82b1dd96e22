"""Which query rows a program has, and which pieces of sequences. Both latent kernels share it."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.split import scheduler
from fused_mqa.split.arguments import Lengths, Sizes
from fused_mqa.split.extents import Extent
from fused_mqa.split.scheduler import Cursor, Piece, StreamK


class Work(NamedTuple):
    """A program's schedule, which each warp role follows by itself."""

    lengths: Lengths
    sizes: Sizes
    stream: StreamK


@triton.jit
def locate(spec: tl.constexpr) -> tuple:
    """This program's worker, KV head and first row. A row is one head of the group, of one token."""
    KV_HEADS: tl.constexpr = spec.heads // spec.group
    index, tile = tl.program_id(0) // spec.row_tiles, tl.program_id(0) % spec.row_tiles
    return index // KV_HEADS, index % KV_HEADS, tile * spec.block_q


@triton.jit
def rows_of(extent: Extent, offsets: tl.tensor, spec: tl.constexpr) -> tuple:
    """The token and the head of each of this program's rows, and whether the unit has that token."""
    _, kv_head, first_row = locate(spec)
    rows = (first_row + offsets).to(tl.uint32)
    tokens = (rows // spec.group).to(tl.int32)
    return tokens, kv_head * spec.group + (rows % spec.group).to(tl.int32), tokens < extent.queries.length


@triton.jit
def take(work: Work, cursor: Cursor, spec: tl.constexpr) -> tuple[Piece, Cursor]:
    """The piece is empty if its unit ends before this program's rows."""
    worker, _, first_row = locate(spec)
    piece, following = scheduler.take(work.lengths, work.sizes, work.stream, worker, cursor, spec)
    if spec.long_queries == "units":
        stop = tl.where(first_row < piece.extent.queries.length * spec.group, piece.stop, 0)
        piece = Piece(piece.extent, piece.first, stop, piece.leads, piece.is_whole, piece.slot)
    return piece, following
