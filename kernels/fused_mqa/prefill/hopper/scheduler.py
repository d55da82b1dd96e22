"""The order of the query tiles, and the mailbox through which the producer hands each to the consumers.

A head set is the heads of one sequence that share tiles. They are taken in sections whose K and V fit the L2 together,
and within a section the last tokens come first, since under a causal mask they have the most keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fused_mqa.common import sequences
from fused_mqa.common.mask import Blocks, k_block_range
from fused_mqa.common.sequences import Batch, Span
from fused_mqa.formats import codes
from fused_mqa.prefill.hopper import worklist
from fused_mqa.sm90 import pipeline
from fused_mqa.sm90.pipeline import Ring, make_ring

MAILBOX_SLOTS = gl.constexpr(4)


class Shape(NamedTuple):
    heads: gl.tensor
    group: gl.tensor
    left: gl.tensor
    right: gl.tensor


class Schedule(NamedTuple):
    tiles: gl.tensor
    section: gl.tensor
    """Head sets in a section."""
    worklist: gl.tensor
    """With it, `tiles` and `section` come from there."""
    k_slots: gl.tensor
    """In 8 bits, the prepared blocks of all sequences."""


class Tile(NamedTuple):
    kv_head: gl.tensor
    """Counted through all sequences; -1 after the last tile."""
    head: gl.tensor
    row: gl.tensor
    """The first one, counted through the tokens and heads. Tiles are cut from the end, so it may be negative."""
    q_entry: gl.tensor
    q_start: gl.tensor
    q_len: gl.tensor
    k_len: gl.tensor
    k_scales: gl.tensor
    """In 8 bits, the index of the first block's scale."""
    first: gl.tensor
    """These are sent only with a worklist: the blocks to load, and where its head set's partial rows start, or -1."""
    stop: gl.tensor
    partial: gl.tensor


@gluon.jit
def locate(
    index: gl.tensor, batch: Batch, shape: Shape, schedule: Schedule, spec: gl.constexpr
) -> tuple[Tile, Span, gl.tensor]:
    """Returns tile `index`, its sequence's keys and, in 8 bits, the first of the blocks that were prepared of them."""
    size: gl.constexpr = 64 * spec.warpgroups
    per_token: gl.constexpr = spec.packed_heads
    cu_q, head_sets, zero = batch.tables.cu_q, shape.heads // spec.packed_heads, index * 0
    if spec.listed:
        sequence = _listed_sequence(schedule.worklist, batch.count, index)
        entry = worklist.entry_of(schedule.worklist, batch.count, sequence)
        # Each split of the keys counts as head sets of its own.
        head_set, from_end = _in_sections(
            index - entry.first_tile, entry.slots, head_sets * entry.splits, entry.section
        )
        split, head_set = head_set // head_sets, head_set % head_sets
    elif cu_q is None:
        slots = (batch.q_rows * per_token + size - 1) // size
        head_set, from_end = _in_sections(index, slots, head_sets * batch.count, schedule.section)
        sequence, head_set = head_set // head_sets, head_set % head_sets
    else:
        sequence = sequences.owner(cu_q, batch.q_rows, batch.count, index // head_sets, size, per_token)
        first = sequences.first_slot(cu_q, batch.q_rows, sequence, size, per_token)
        slots = sequences.first_slot(cu_q, batch.q_rows, sequence + 1, size, per_token) - first
        head_set, from_end = _in_sections(index - first * head_sets, slots, head_sets, schedule.section)
    q, k = sequences.queries(batch, sequence), sequences.keys(batch, sequence)
    row, head, k_scales = (q.length * per_token + 63) // 64 * 64 - (from_end + 1) * size, head_set * per_token, zero
    prepared = zero
    if spec.qk8:
        prepared = sequences.first_slot(batch.tables.cu_k, batch.k_rows, sequence, codes.BLOCK)
        k_scales = head // shape.group * schedule.k_slots + prepared
    kv_head = sequence * (shape.heads // shape.group) + head // shape.group
    tile = Tile(kv_head, head, row, q.entry, q.start, q.length, k.length, k_scales, zero, zero, zero)
    if spec.listed:
        first, stop = _seen_blocks(tile, shape, spec)
        share = (stop - first + entry.splits - 1) // entry.splits
        first, stop = first + split * share, min(first + (split + 1) * share, stop)
        if first >= stop:  # a split with no block of its own gets the first, with every key hidden
            first, stop, k = zero, zero + 1, Span(k.entry, k.start, zero)
        partial = entry.first_partial + (split * head_sets + head_set) * q.length * per_token
        partial = gl.where(entry.splits > 1, partial, -1)
        tile = Tile(kv_head, head, row, q.entry, q.start, q.length, k.length, k_scales, first, stop, partial)
    return tile, k, prepared


@gluon.jit
def _listed_sequence(table: gl.tensor, count: gl.tensor, index: gl.tensor) -> gl.tensor:
    found = index * 0
    for start in range(0, count, 128):
        sequence = start + gl.arange(0, 128, gl.BlockedLayout([1], [32], [1], [0]))
        found += gl.sum(gl.where(worklist.holds_tile(table, count, sequence, index), sequence, 0), 0)
    return found


@gluon.jit
def _in_sections(
    index: gl.tensor, slots: gl.tensor, head_sets: gl.tensor, section: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the head set, and the slot counted from the end. An index that no sequence owns gives an empty slot."""
    # The short section goes first: a full one at the end evens out the SMs better.
    short = head_sets % section
    first, width = index * 0, short
    if index >= short * slots:
        first, width = short + (index - short * slots) // max(section * slots, 1) * section, section
    offset = (index - first * slots).to(gl.uint32)
    width = gl.maximum(width, 1).to(gl.uint32)
    owned = (index >= 0) & (index < head_sets * slots)
    return first + (offset % width).to(gl.int32), gl.where(owned, (offset // width).to(gl.int32), max(slots, 0))


@gluon.jit
def rows_of(tile: Tile, rows: gl.tensor, spec: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The token and the head of some of a tile's rows, and whether those exist."""
    row = (tile.row + rows).to(gl.uint32)
    exists = row < (tile.q_len * spec.packed_heads).to(gl.uint32)
    return (row // spec.packed_heads).to(gl.int32), tile.head + (row % spec.packed_heads).to(gl.int32), exists


@gluon.jit
def token_of(row: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """Rows before a sequence's start count as its first token."""
    return (gl.maximum(row, 0).to(gl.uint32) // spec.packed_heads).to(gl.int32)


@gluon.jit
def visible_blocks(tile: Tile, shape: Shape, row: gl.tensor, count: gl.constexpr, spec: gl.constexpr) -> Blocks:
    """The blocks that `count` rows from `row` see."""
    first, last = token_of(row, spec), min(token_of(row + count - 1, spec), tile.q_len - 1)
    return k_block_range(first, last, tile.q_len, tile.k_len, shape.left, shape.right, spec.mask, spec.block_k)


@gluon.jit
def _seen_blocks(tile: Tile, shape: Shape, spec: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A tile that sees no key gets one block all the same, wholly masked."""
    seen = visible_blocks(tile, shape, tile.row, 64 * spec.warpgroups, spec)
    stop = max(seen.stop, 1)
    return min(seen.first, stop - 1), stop


@gluon.jit
def loaded_blocks(tile: Tile, shape: Shape, spec: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first block and the one after the last."""
    return (tile.first, tile.stop) if spec.listed else _seen_blocks(tile, shape, spec)


@gluon.jit
def make_mailbox(spec: gl.constexpr) -> Ring:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots = gl.allocate_shared_memory(gl.int32, [MAILBOX_SLOTS, 16 if spec.listed else 8], layout)
    return make_ring(slots, 0, spec.warpgroups + spec.wideners)


@gluon.jit
def post(mailbox: Ring, n: gl.tensor, tile: Tile) -> None:
    words: gl.constexpr = mailbox.buffers.shape[1]
    field = gl.arange(0, words, gl.BlockedLayout([8 if words == 8 else 1], [32], [1], [0]))
    message = gl.zeros_like(field)
    for i in gl.static_range(min(words, len(tile))):
        message = gl.where(field == i, tile[i], message)
    buffer, full = pipeline.claim(mailbox, n)
    buffer.store(message)
    mbarrier.arrive(full)


@gluon.jit
def _field(message: gl.tensor, i: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, message.shape[0], message.type.layout) == i, message, 0), 0)


@gluon.jit
def read(buffer: gl.shared_memory_descriptor) -> Tile:
    x = buffer.load(gl.BlockedLayout([buffer.shape[0]], [32], [4], [0]))
    return Tile(
        _field(x, 0), _field(x, 1), _field(x, 2), _field(x, 3), _field(x, 4), _field(x, 5), _field(x, 6), _field(x, 7),
        _field(x, 8), _field(x, 9), _field(x, 10),
    )  # fmt: skip
