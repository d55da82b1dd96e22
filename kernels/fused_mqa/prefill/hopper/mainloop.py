"""A warpgroup's walk over the keys of one tile, from the last block to the first.

P x V runs one block behind the softmax: between blocks, `weights` belong to item `kv_index - 1` of the K and V rings
and have not been multiplied yet. See `softmax` for the updates.

    first update --> next block --> seen whole? -- yes --> fixed update -- its weights fit --> next block
                                        | no                   | one is too large
                                        v                      v
                                  online update <-- no -- finite in float32? -- yes --> repair --> next block
                                        '--> next block
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.common.mask import Blocks
from fused_mqa.common.scores import Scores
from fused_mqa.prefill.hopper import fp8, mma, softmax
from fused_mqa.prefill.hopper.arguments import Rings
from fused_mqa.prefill.hopper.fp8 import FLUSH_BLOCKS, Scales
from fused_mqa.prefill.hopper.mma import Queries
from fused_mqa.prefill.hopper.scheduler import Shape
from fused_mqa.prefill.hopper.softmax import Sums
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import COPIES_OPERANDS


class TileContext(NamedTuple):
    """What stays the same from block to block."""

    queries: Queries
    scores: Scores
    blocks: Blocks
    rings: Rings
    shape: Shape
    scales: Scales
    staging: gl.shared_memory_descriptor


@gluon.jit
def mainloop(
    tile: TileContext,
    old_sums: Sums,
    old_weights: gl.tensor,
    kv_index: gl.tensor,
    warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> tuple[Sums, gl.tensor, gl.tensor]:
    """Returns the sums, the weights that they still lack, and the next item of the rings.

    They take over the registers of the previous tile's `old_sums` and `old_weights`.
    """
    blocks = tile.blocks
    block = blocks.stop - 1
    logits = _masked_logits(tile, old_weights, block, kv_index, spec)
    _release_k(tile, kv_index, block, warpgroup)
    weights, sums = softmax.first_update(old_sums, logits, spec)
    pipeline.wait(tile.rings.v, kv_index)
    block, kv_index = block - 1, kv_index + 1
    while tl.condition(block >= blocks.first, disable_licm=True):
        # In FP8, the block that set the reference moves to the second level at once, or it would swamp the next.
        overflowed, flush_block, added = False, block, 0.0 if spec.fp8 else gl.zeros_like(sums.total)
        while (block >= blocks.whole_first) & (block < blocks.whole_stop) & ~overflowed:
            weights, added, overflowed, sums = _fixed_update(
                tile, sums, weights, block, kv_index, block == flush_block, warpgroup, spec
            )
            if block == flush_block:
                flush_block -= FLUSH_BLOCKS
            if not overflowed:
                _release_k(tile, kv_index, block, warpgroup)
                sums, block, kv_index = softmax.add_row_sums(sums, added, spec), block - 1, kv_index + 1
        if block >= blocks.first:
            redo = True
            if overflowed:
                redo = ptx.any_set(softmax.beyond_repair(weights, added, spec), warpgroup)
            else:
                sums = _add_values(tile, sums, softmax.operand(weights, spec), kv_index - 1, warpgroup, spec)
            if redo:
                weights, sums = softmax.online_update(sums, _masked_logits(tile, weights, block, kv_index, spec), spec)
                pipeline.wait(tile.rings.v, kv_index)
            else:
                weights, sums = softmax.repair(sums, weights, added, spec)
            _release_k(tile, kv_index, block, warpgroup)
            block, kv_index = block - 1, kv_index + 1
    return sums, weights, kv_index


@gluon.jit
def _fixed_update(
    tile: TileContext,
    sums: Sums,
    weights: gl.tensor,
    block: gl.tensor,
    kv_index: gl.tensor,
    flush: gl.tensor,
    warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, Sums]:
    """Returns the block's weights, what they count for, whether one is too large, and the sums with `weights` added."""
    rings, p = tile.rings, softmax.operand(weights, spec)
    if spec.overlap:
        if spec.fp8 and not COPIES_OPERANDS:
            k_scale = mma.key_scale(tile.queries, block, tile.scales, spec)
        k = pipeline.wait(rings.k, kv_index)
        mma.wait_turn(warpgroup, spec)
        pending_scores = mma.start_scores(tile.queries, k, rings, kv_index, weights, spec)
        if not spec.fp8:  # any earlier, and ptxas would hold Q x K back until it has arrived
            k_scale = mma.key_scale(tile.queries, block, tile.scales, spec)
        pending_values = mma.start_values(sums, p, pipeline.peek(rings.v, kv_index - 1), tile.scales, spec)
        mma.pass_turn(warpgroup, spec)
        if spec.fp8 and COPIES_OPERANDS:  # which leave no register for an earlier load
            k_scale = mma.key_scale(tile.queries, block, tile.scales, spec)
        scores, scale = mma.finish_scores(
            pending_scores, tile.queries.scale * k_scale, tile.scores, spec, before_values=True
        )
    else:
        sums = _flushed(tile, _add_values(tile, sums, p, kv_index - 1, warpgroup, spec), flush, spec)
        scores, scale = _scores(tile, weights, block, kv_index, spec)
    weights, added, too_large = softmax.fixed_update(scores, scale, sums.reference, spec)
    # This wait is a branch, which keeps ptxas from hoisting the wait for P x V above the softmax.
    pipeline.wait(rings.v, kv_index)
    overflowed = ptx.any_set(too_large, warpgroup)
    if spec.overlap:
        sums = mma.finish_values(sums, pending_values, spec)
        pipeline.release(rings.v, kv_index - 1)
        sums = _flushed(tile, sums, flush, spec)
    return weights, added, overflowed, sums


@gluon.jit
def _scores(
    tile: TileContext, old_weights: gl.tensor, block: gl.tensor, kv_index: gl.tensor, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    k_scale = mma.key_scale(tile.queries, block, tile.scales, spec)
    k = pipeline.wait(tile.rings.k, kv_index)
    pending = mma.start_scores(tile.queries, k, tile.rings, kv_index, old_weights, spec)
    return mma.finish_scores(pending, tile.queries.scale * k_scale, tile.scores, spec)


@gluon.jit
def _masked_logits(
    tile: TileContext, old_weights: gl.tensor, block: gl.tensor, kv_index: gl.tensor, spec: gl.constexpr
) -> gl.tensor:
    scores, scale = _scores(tile, old_weights, block, kv_index, spec)
    return mma.mask(scores * scale, tile.queries, block, tile.shape, spec)


@gluon.jit
def _add_values(
    tile: TileContext, sums: Sums, p: gl.tensor, kv_index: gl.tensor, warpgroup: gl.constexpr, spec: gl.constexpr
) -> Sums:
    mma.wait_turn(warpgroup, spec)
    pending = mma.start_values(sums, p, pipeline.peek(tile.rings.v, kv_index), tile.scales, spec)
    mma.pass_turn(warpgroup, spec)
    sums = mma.finish_values(sums, pending, spec)
    pipeline.release(tile.rings.v, kv_index)
    return sums


@gluon.jit
def _flushed(tile: TileContext, sums: Sums, flush: gl.tensor, spec: gl.constexpr) -> Sums:
    if spec.fp8:  # noqa: SIM102 (the outer test is made at compile time)
        if flush:
            sums = fp8.flush(sums, tile.staging, spec)
    return sums


@gluon.jit
def _release_k(tile: TileContext, kv_index: gl.tensor, block: gl.tensor, warpgroup: gl.constexpr) -> None:
    pipeline.release(tile.rings.k, kv_index)
    pipeline.release(tile.rings.q, gl.to_tensor(warpgroup), block == tile.blocks.first)
