"""The warp that claims tiles and feeds their Q, K and V to shared memory through TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.common import padding_rows
from fused_mqa.common.mask import lowest_key
from fused_mqa.common.sequences import Batch, Span, held_to
from fused_mqa.common.tensors import find_pages
from fused_mqa.formats import codes
from fused_mqa.prefill.hopper import scheduler, tickets, worklist
from fused_mqa.prefill.hopper.arguments import Rings, Sources
from fused_mqa.prefill.hopper.scheduler import Schedule, Shape, Tile
from fused_mqa.sm90 import boxes, pipeline, ptx


class _Keys(NamedTuple):
    span: Span
    prepared: gl.tensor
    """In 8 bits, the sequence's first prepared block. Each is an entry of its own."""
    head: gl.tensor
    lowest: gl.tensor
    """The first one that the tile sees."""


@gluon.jit
def _load_q(sources: Sources, rings: Rings, q_index: gl.tensor, tile: Tile, spec: gl.constexpr) -> None:
    for warpgroup in gl.static_range(0 if spec.gathers else spec.warpgroups):
        # A warpgroup before the sequence's start stores nothing, so any rows will do.
        row = tile.q_start + scheduler.token_of(tile.row + warpgroup * 64, spec)
        buffer, full = pipeline.claim(rings.q, q_index * spec.warpgroups + warpgroup)
        tail = rings.q_tail.buffers.index(warpgroup) if spec.tail else None
        boxes.load(sources.q, tile.q_entry, row, tile.q_start + tile.q_len, tile.head, buffer, full, tail)


@gluon.jit
def _pieces(sources: Sources, keys: _Keys, block: gl.tensor, spec: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A lane has one piece of the block: its first key, and how many to read.

    None are read past the end, or in a piece that lies wholly before a window, where an engine frees its pages.
    """
    size: gl.constexpr = sources.k.descriptor.block_type.shape[2]
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    key = block * spec.block_k + lane * size
    counts = gl.where(lane < spec.block_k // size, gl.minimum(gl.maximum(keys.span.length - key, 0), size), 0)
    if spec.window:
        counts = gl.where(key + size > keys.lowest, counts, 0)
    return key.to(gl.uint32), counts


@gluon.jit
def _find_pages(sources: Sources, keys: _Keys, block: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    pages = block
    if spec.page_size:
        key, counts = _pieces(sources, keys, max(block, 0), spec)
        pages = find_pages(sources.page_table, sources.stride_table, keys.span.entry, key, counts > 0, spec.page_size)
    return pages


@gluon.jit
def _load_kv(
    sources: Sources, rings: Rings, kv_index: gl.tensor, keys: _Keys, block: gl.tensor, pages: gl.tensor,
    at_edge: gl.constexpr, spec: gl.constexpr,
) -> None:  # fmt: skip
    """Only a tile's first block and its last are `at_edge`, where a piece may be cut short."""
    tail = pipeline.peek(rings.k_tail, kv_index) if spec.tail else None
    if spec.page_size:
        key, counts = _pieces(sources, keys, block, spec)
        pages, rows = held_to(pages, sources.last_page), (key % spec.page_size).to(gl.int32)
        buffer, full = pipeline.claim(rings.k, kv_index)
        boxes.load_pieces(sources.k, pages, rows, counts if at_edge else None, keys.head, buffer, full, tail)
        buffer, full = pipeline.claim(rings.v, kv_index)
        boxes.load_pieces(sources.v, pages, rows, counts if at_edge else None, keys.head, buffer, full)
    else:
        stored = keys.span.entry, keys.span.start + block * spec.block_k, keys.span.start + keys.span.length
        parts: gl.constexpr = codes.BLOCK // spec.block_k
        prepared = keys.prepared + block // parts, block % parts * spec.block_k, block * 0 + 256
        entry, row, end = prepared if spec.qk8 else stored
        buffer, full = pipeline.claim(rings.k, kv_index)
        boxes.load(sources.k, entry, row, end, keys.head, buffer, full, tail)
        entry, row, end = prepared if spec.fp8 else stored
        buffer, full = pipeline.claim(rings.v, kv_index)
        boxes.load(sources.v, entry, row, end, keys.head, buffer, full)


@gluon.jit
def produce(
    sources: Sources,
    rings: Rings,
    batch: Batch,
    shape: Shape,
    schedule: Schedule,
    counter: gl.tensor,
    out_rows: padding_rows.OutRows,
    lse: gl.tensor,
    spec: gl.constexpr,
) -> None:
    if spec.listed:
        ptx.follow_previous_kernel()
        header = worklist.header_of(schedule.worklist)
        tiles, front_blocks = ptx.uniform(header.tiles), ptx.uniform(header.front_blocks)
        index = tickets.first_listed(tiles, front_blocks)
    else:
        tiles, index = schedule.tiles, gl.program_id(0)
        tickets.open_counter(counter, tiles)
    q_index = gl.to_tensor(0).to(gl.uint32)
    kv_index = q_index
    while index < tiles:
        tile, span, prepared = scheduler.locate(index, batch, shape, schedule, spec)
        first, stop = scheduler.loaded_blocks(tile, shape, spec)
        diagonal = scheduler.token_of(tile.row, spec) + tile.k_len - tile.q_len
        keys = _Keys(span, prepared, tile.head // shape.group, lowest_key(diagonal, shape.left, spec.mask))
        exists = tile.row + 64 * spec.warpgroups > 0
        # Pages are looked up a block ahead.
        pages, ahead = _find_pages(sources, keys, stop - 1, spec), _find_pages(sources, keys, stop - 2, spec)
        if exists:
            scheduler.post(rings.mailbox, q_index, tile)
            # The first K and V go before Q, whose buffers are free only once the previous tile is nearly done.
            _load_kv(sources, rings, kv_index, keys, stop - 1, pages, True, spec)
            _load_q(sources, rings, q_index, tile, spec)
            q_index, kv_index = q_index + 1, kv_index + 1
            for block in range(stop - 2, first, -1):
                pages, ahead = ahead, _find_pages(sources, keys, block - 1, spec)
                _load_kv(sources, rings, kv_index, keys, block, pages, False, spec)
                kv_index += 1
        # The ticket arrives while the last block waits for its slot.
        if spec.listed:
            ticket = tickets.take_listed(schedule.worklist, front_blocks)
        else:
            ticket = tickets.take(counter, tiles, index < gl.num_programs(0))
        if exists & (first < stop - 1):
            _load_kv(sources, rings, kv_index, keys, first, ahead, True, spec)
            kv_index += 1
        index = (
            tickets.redeem_listed(schedule.worklist, tiles, front_blocks, ticket)
            if spec.listed
            else tickets.redeem(counter, tiles, ticket)
        )
    zero = index * 0
    scheduler.post(rings.mailbox, q_index, Tile(zero - 1, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero))
    if out_rows is not None:  # beside the consumers' last tile
        column = gl.arange(0, spec.out_dim, gl.BlockedLayout([spec.out_dim // 32], [32], [1], [0]))
        padding_rows.clear(out_rows, lse, batch.tables.cu_q, batch.count, batch.q_rows, shape.heads, column)
