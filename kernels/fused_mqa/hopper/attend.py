"""A warpgroup's walk over the keys of one tile, from the last block to the first.

P x V runs one block behind the softmax: between steps, `weights` belong to item n - 1 of the K and V rings and have
not been multiplied yet.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.hopper import eight_bit, pipeline, products, ptx, softmax
from fused_mqa.hopper.arguments import Rings
from fused_mqa.hopper.compat import COPIES_OPERANDS
from fused_mqa.hopper.eight_bit import FLUSH_BLOCKS, Scales
from fused_mqa.hopper.products import Queries
from fused_mqa.hopper.softmax import Sums
from fused_mqa.hopper.tiles import Shape
from fused_mqa.sequences import Blocks


class Walk(NamedTuple):
    """What stays the same from block to block."""

    queries: Queries
    blocks: Blocks
    rings: Rings
    shape: Shape
    scales: Scales
    staging: gl.shared_memory_descriptor


@gluon.jit
def attend(
    walk: Walk, old: Sums, spent: gl.tensor, n: gl.tensor, me: gl.constexpr, spec: gl.constexpr
) -> tuple[Sums, gl.tensor, gl.tensor]:
    """Returns the sums, the weights that they still lack, and the next item of the rings.

    They take over the registers of the previous tile's sums and weights, `old` and `spent`.
    """
    blocks = walk.blocks
    block = blocks.stop - 1
    logits = _masked_logits(walk, spent, block, n, spec)
    _release_k(walk, n, block, me)
    weights, sums = softmax.first_step(old, logits, spec)
    pipeline.wait(walk.rings.v, n)
    block, n = block - 1, n + 1
    while tl.condition(block >= blocks.first, disable_licm=True):
        # In FP8, the block that set the reference moves to the second level at once, or it would swamp the next.
        overflowed, due = False, block
        while (block >= blocks.whole_first) & (block < blocks.whole_stop) & ~overflowed:
            weights, added, overflowed, sums = _quick_step(walk, sums, weights, block, n, block == due, me, spec)
            if block == due:
                due -= FLUSH_BLOCKS
            if not overflowed:
                _release_k(walk, n, block, me)
                sums, block, n = softmax.count(sums, added, spec), block - 1, n + 1
        if block >= blocks.first:
            redo = True
            if overflowed:
                redo = ptx.any_set(softmax.beyond_repair(weights, spec), me)
            else:
                sums = _add_values(walk, sums, softmax.operand(weights, spec), n - 1, me, spec)
            if redo:
                weights, sums = softmax.careful_step(sums, _masked_logits(walk, weights, block, n, spec), spec)
                pipeline.wait(walk.rings.v, n)
            else:
                weights, sums = softmax.repair(sums, weights, spec)
            _release_k(walk, n, block, me)
            block, n = block - 1, n + 1
    return sums, weights, n


@gluon.jit
def _quick_step(
    walk: Walk,
    sums: Sums,
    weights: gl.tensor,
    block: gl.tensor,
    n: gl.tensor,
    flush: gl.tensor,
    me: gl.constexpr,
    spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, Sums]:
    """Returns the block's weights, what they count for, whether one is too large, and the sums with `weights` added."""
    rings, p = walk.rings, softmax.operand(weights, spec)
    if spec.overlap:
        if not COPIES_OPERANDS:
            k_scale = products.key_scale(walk.queries, block, walk.scales, spec)
        k = pipeline.wait(rings.k, n)
        products.wait_turn(me, spec)
        pending_scores = products.start_scores(walk.queries.q, k, weights, spec)
        pending_values = products.start_values(sums, p, pipeline.peek(rings.v, n - 1), walk.scales, spec)
        products.pass_turn(me, spec)
        if COPIES_OPERANDS:  # which leave no register for an earlier load
            k_scale = products.key_scale(walk.queries, block, walk.scales, spec)
        scores, scale = products.finish_scores(pending_scores, k_scale, walk.queries.logits, spec, before_values=True)
    else:
        sums = _flushed(walk, _add_values(walk, sums, p, n - 1, me, spec), flush, spec)
        scores, scale = _scores(walk, weights, block, n, spec)
    weights, added, too_large = softmax.quick_step(scores, scale, sums.reference, spec)
    # This wait is a branch, which keeps ptxas from hoisting the wait for P x V above the softmax.
    pipeline.wait(rings.v, n)
    overflowed = ptx.any_set(too_large, me)
    if spec.overlap:
        sums = products.finish_values(sums, pending_values, spec)
        pipeline.release(rings.v, n - 1)
        sums = _flushed(walk, sums, flush, spec)
    return weights, added, overflowed, sums


@gluon.jit
def _scores(
    walk: Walk, spent: gl.tensor, block: gl.tensor, n: gl.tensor, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    k_scale = products.key_scale(walk.queries, block, walk.scales, spec)
    pending = products.start_scores(walk.queries.q, pipeline.wait(walk.rings.k, n), spent, spec)
    return products.finish_scores(pending, k_scale, walk.queries.logits, spec)


@gluon.jit
def _masked_logits(walk: Walk, spent: gl.tensor, block: gl.tensor, n: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    scores, scale = _scores(walk, spent, block, n, spec)
    return products.mask(scores * scale, walk.queries, block, walk.shape, spec)


@gluon.jit
def _add_values(walk: Walk, sums: Sums, p: gl.tensor, n: gl.tensor, me: gl.constexpr, spec: gl.constexpr) -> Sums:
    products.wait_turn(me, spec)
    pending = products.start_values(sums, p, pipeline.peek(walk.rings.v, n), walk.scales, spec)
    products.pass_turn(me, spec)
    sums = products.finish_values(sums, pending, spec)
    pipeline.release(walk.rings.v, n)
    return sums


@gluon.jit
def _flushed(walk: Walk, sums: Sums, due: gl.tensor, spec: gl.constexpr) -> Sums:
    if spec.fp8:  # noqa: SIM102 (the outer test is made at compile time)
        if due:
            sums = eight_bit.flush(sums, walk.staging, spec)
    return sums


@gluon.jit
def _release_k(walk: Walk, n: gl.tensor, block: gl.tensor, me: gl.constexpr) -> None:
    pipeline.release(walk.rings.k, n)
    pipeline.release(walk.rings.q, gl.to_tensor(me), block == walk.blocks.first)
