"""One warpgroup takes 8 or 16 heads of a token. The keys are wgmma's rows, so no head is padding.

A code is never multiplied by its scale. That goes onto the group's part of the scores, and onto a copy of the weights
for each group. Even and odd columns are separate operands, and Q is split to match. Two programs share an SM.
"""

# mypy: disable-error-code="assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fused_mqa.common.scores import Scores
from fused_mqa.sm90 import pdl
from fused_mqa.sm90.compat import barrier
from fused_mqa.sparse.arguments import SIZES, Keys, Results, locate
from fused_mqa.sparse.hopper.codes import Ring, allocate, gather, load_scales, widen
from fused_mqa.sparse.hopper.operands import (
    COPY,
    GROUPS,
    HALF_GAIN,
    KEYS,
    SHARED,
    Queries,
    count_blocks,
    find_share,
    is_key,
    load_indices,
    load_q,
)
from fused_mqa.sparse.results import destination, finish
from fused_mqa.split.arguments import NO_SCORE

_COPIED = gl.constexpr(gl.SliceLayout(1, COPY.value))
_WIDE = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


@gluon.jit(do_not_specialize=SIZES)
def few_heads_kernel(
    q: gl.tensor, stride_token: gl.tensor, stride_head: gl.tensor, keys: Keys, extra: None, scores: Scores,
    results: Results, tokens: gl.tensor, splits: gl.tensor, slots: gl.tensor, listed: gl.tensor,
    extra_slots: gl.tensor, extra_listed: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """It has the portable kernel's arguments, and takes no second cache."""
    HEADS: gl.constexpr = spec.block_q
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEADS, 16])
    place, ring = locate(splits, spec), allocate()
    pdl.await_previous_kernel(True)
    pdl.release_next_kernel(True)
    share = find_share(keys, slots, listed, place, splits, spec)
    chosen, ahead = load_indices(share, 0, _COPIED), load_indices(share, 1, _COPIED)
    gather(ring, 0, keys, share, chosen, spec)
    queries = _stage_queries(Queries(q + place.token * stride_token, stride_head, place.first_head), spec)
    zeros, weights, sums = gl.zeros([KEYS, HEADS], gl.float32, LAYOUT), (), ()
    for _ in gl.static_range(GROUPS):
        weights += (gl.allocate_shared_memory(gl.bfloat16, [1, HEADS, KEYS], SHARED),)
        sums += (zeros, zeros)
    top, totals = gl.full([HEADS], NO_SCORE, gl.float32, gl.SliceLayout(0, LAYOUT)), zeros

    for block in range(count_blocks(share)):
        stage, zero = block & 1, block >> 30  # with a plain 0, every wgmma's descriptors are hoisted, and spill
        own = load_indices(share, block, gl.SliceLayout(1, LAYOUT))
        barrier()
        gather(ring, stage ^ 1, keys, share, ahead, spec)
        ahead = load_indices(share, block + 2, _COPIED)
        async_copy.wait_group(1)
        barrier()
        products, scales = _products(ring, stage, queries, zero, zeros, LAYOUT)
        x = gl.where(is_key(share, own)[:, None], products * scores.scale, float("-inf"))
        new_top = gl.maximum(top, gl.max(x, axis=0))
        decay, top = gl.exp2(top - new_top)[None, :], new_top
        p = gl.exp2(x - top[None, :])
        totals, decayed = totals * decay + p, ()
        for group in gl.static_range(GROUPS):
            weights[group].index(0).permute((1, 0)).store((p * scales[group]).to(gl.bfloat16))
            decayed += (sums[2 * group] * decay, sums[2 * group + 1] * decay)
        fence_async_shared()
        barrier()
        sums = _add_values(decayed, ring, stage, weights, zero, LAYOUT)

    async_copy.wait_group(0)
    heads = place.first_head + gl.arange(0, HEADS, gl.SliceLayout(0, LAYOUT))
    factor = finish(top, gl.sum(totals, axis=0), scores, results, place, heads, tokens, splits, spec.heads)
    rows = destination(results, place, heads, splits, spec)
    pointers = rows[None, :] + 2 * gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    for i in gl.static_range(2 * GROUPS):
        out = (sums[i] * HALF_GAIN * factor[None, :]).to(rows.dtype.element_ty)
        gl.store(pointers + (128 * (i // 2) + i % 2), out, (heads < spec.heads)[None, :])


@gluon.jit
def _stage_queries(q: Queries, spec: gl.constexpr) -> tuple:
    """In shared memory: each group's even columns and its odd ones, and then RoPE's."""
    loaded, buffers = (), ()
    for group in gl.static_range(GROUPS):
        columns = (load_q(q, 128 * group, 128, _WIDE, spec) * HALF_GAIN).to(gl.bfloat16)
        even, odd = gl.split(columns.reshape([spec.block_q, 64, 2]))
        loaded += (even, odd)
    loaded += (load_q(q, 512, 64, COPY, spec),)
    for i in gl.static_range(2 * GROUPS + 1):
        buffers += (gl.allocate_shared_memory(gl.bfloat16, [1, spec.block_q, 64], SHARED),)
        buffers[i].index(0).store(loaded[i])
    fence_async_shared()
    return buffers


@gluon.jit
def _products(
    ring: Ring, stage: gl.tensor, queries: gl.tuple, zero: gl.tensor, zeros: gl.tensor, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, tuple]:
    """K x Q as `[keys, heads]`, and each group's scales.

    Each group of wgmma is awaited one group late. That frees its registers, or ptxas would serialise them all.
    """
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    rope, parts = ring.rope.index(stage).load(OPERAND).to(gl.bfloat16, bitcast=True), ()
    running = warpgroup_mma(rope, queries[8].index(zero).permute((1, 0)), zeros, use_acc=False, is_async=True)
    for group in gl.static_range(GROUPS):
        even, odd = widen(ring.codes[group].index(stage).load(OPERAND))
        part = warpgroup_mma(even, queries[2 * group].index(zero).permute((1, 0)), zeros, use_acc=False, is_async=True)
        part = warpgroup_mma(odd, queries[2 * group + 1].index(zero).permute((1, 0)), part, is_async=True)
        parts += (warpgroup_mma_wait(2, deps=[running]),)
        running = part
    scales = load_scales(ring, stage, LAYOUT)
    parts += (warpgroup_mma_wait(0, deps=[running]),)
    products = parts[0]
    for group in gl.static_range(GROUPS):
        products += parts[group + 1] * scales[group]
    return products, scales


@gluon.jit
def _add_values(
    sums: gl.tuple, ring: Ring, stage: gl.tensor, weights: gl.tuple, zero: gl.tensor, LAYOUT: gl.constexpr
) -> tuple:
    """`sums` are `[columns, heads]`: of each group's even columns, and of its odd ones."""
    pending, done = (), ()
    for group in gl.static_range(GROUPS):
        columns = widen(ring.codes[group].index(stage).permute((1, 0)).load(gl.DotOperandLayout(0, LAYOUT, 2)))
        p = weights[group].index(zero).permute((1, 0))
        for i in gl.static_range(2):
            pending += (warpgroup_mma(columns[i], p, sums[2 * group + i], is_async=True),)
        if group:
            done += warpgroup_mma_wait(2, deps=[pending[2 * group - 2], pending[2 * group - 1]])
    return done + warpgroup_mma_wait(0, deps=[pending[6], pending[7]])
