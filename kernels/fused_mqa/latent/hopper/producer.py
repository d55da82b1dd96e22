"""The warp that feeds the cache to shared memory through TMA. It runs on from one piece into the next."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fused_mqa.common.sequences import held_to
from fused_mqa.common.tensors import find_pages
from fused_mqa.latent.hopper.buffers import BLOCK_SLOTS, KEYS, SLOT_COLUMNS, Buffers, stage_of
from fused_mqa.latent.pieces import Work, locate, take
from fused_mqa.sm90 import boxes, pipeline, ptx
from fused_mqa.sm90.boxes import Boxes
from fused_mqa.split.scheduler import Cursor


class Sources(NamedTuple):
    latents: Boxes
    ropes: Boxes
    rows: gl.tensor
    """Each sequence's row of the cache or of the page table, or None for its own index."""
    page_table: gl.tensor
    stride_table: gl.tensor
    last_row: gl.tensor
    last_page: gl.tensor


@gluon.jit
def _first_keys(sources: Sources, block: gl.tensor) -> gl.tensor:
    """Lane i has box i of the block."""
    size: gl.constexpr = sources.latents.descriptor.block_type.shape[2]
    return block * KEYS + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0])) * size


@gluon.jit
def _find_entries(sources: Sources, row: gl.tensor, block: gl.tensor, end: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    keys = _first_keys(sources, block)
    if spec.page_size:
        exists = keys < min(end, (block + 1) * KEYS)
        entries = find_pages(sources.page_table, sources.stride_table, row, keys, exists, spec.page_size)
    else:
        entries = gl.zeros_like(keys) + row
    return entries


@gluon.jit
def _load_block(
    sources: Sources, buffers: Buffers, n: gl.tensor, entries: gl.tensor, block: gl.tensor, end: gl.tensor,
    head: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """Keys from `end` on, if that is given, arrive as zeros."""
    size: gl.constexpr = sources.latents.descriptor.block_type.shape[2]
    rows = _first_keys(sources, block)
    counts = None if end is None else gl.minimum(gl.maximum(end - rows, 0), size)
    if spec.page_size:
        entries, rows = held_to(entries, sources.last_page), (rows.to(gl.uint32) % spec.page_size).to(gl.int32)
    for i in gl.static_range(BLOCK_SLOTS):
        buffer, full = pipeline.claim(buffers.latents, BLOCK_SLOTS * n + i)
        boxes.load_pieces(sources.latents, entries, rows, counts, head, buffer, full, column=i * SLOT_COLUMNS)
    if spec.rope_dim:
        buffer, full = buffers.ropes.buffers.index(stage_of(n)), buffers.ropes.full.index(stage_of(n))
        boxes.load_pieces(sources.ropes, entries, rows, counts, head, buffer, full, column=spec.rope_start)


@gluon.jit
def produce(sources: Sources, buffers: Buffers, work: Work, cursor: Cursor, spec: gl.constexpr) -> None:
    _, head, _ = locate(spec)
    n = gl.to_tensor(0).to(gl.uint32)
    while condition(ptx.uniform(cursor.end - cursor.start) > 0, disable_licm=True):
        row = cursor.b if sources.rows is None else held_to(gl.load(sources.rows + cursor.b), sources.last_row)
        piece, cursor = take(work, cursor, spec)
        first, stop, end = ptx.uniform(piece.first), ptx.uniform(piece.stop), ptx.uniform(piece.extent.end)
        if first < stop:
            row = ptx.uniform(row)
            ahead = _find_entries(sources, row, first, end, spec)
            for block in range(first, stop - 1):
                entries, ahead = ahead, _find_entries(sources, row, block + 1, end, spec)
                _load_block(sources, buffers, n, entries, block, None, head, spec)
                n += 1
            _load_block(sources, buffers, n, ahead, stop - 1, end, head, spec)
            n += 1
