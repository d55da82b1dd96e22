"""One warpgroup takes 8 or 16 heads of a token. The keys are wgmma's rows, so no head is padding.

A code is never multiplied by its scale. That goes onto the group's part of the scores, and onto a copy of the weights
for each group. Each register of codes widens into two operands, and Q is split to match. Two programs fit an SM.
"""

# mypy: disable-error-code="assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fused_mqa.common.scores import Scores
from fused_mqa.formats.integer.words import unit_of
from fused_mqa.sm90 import pdl
from fused_mqa.sm90.compat import barrier
from fused_mqa.sparse.arguments import SIZES, Keys, Place, Results, locate
from fused_mqa.sparse.hopper.codes import Ring, allocate, gather, indices_of, load_scales, to_halves, widen
from fused_mqa.sparse.hopper.operands import (
    COPY,
    GROUPS,
    HALF_GAIN,
    KEYS,
    SHARED,
    count_blocks,
    find_share,
    is_key,
    load_indices,
)
from fused_mqa.sparse.results import destination, finish
from fused_mqa.split.arguments import NO_SCORE

_COPIED = gl.constexpr(gl.SliceLayout(1, COPY.value))


@gluon.jit(do_not_specialize=SIZES)
def few_heads_kernel(
    q: gl.tensor, stride_token: gl.tensor, stride_head: gl.tensor, keys: Keys, extra: None, scores: Scores,
    results: Results, tokens: gl.tensor, splits: gl.tensor, slots: gl.tensor, listed: gl.tensor,
    extra_slots: gl.tensor, extra_listed: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """It has the portable kernel's arguments, and takes no second cache."""
    HEADS: gl.constexpr = spec.block_q
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEADS, 16])
    place, ring = locate(gl.program_id(0), splits, spec), allocate()
    pdl.await_previous_kernel(True)
    pdl.release_next_kernel(True)
    share = find_share(keys, slots, listed, place, splits, spec)
    chosen = load_indices(share, 0, _COPIED), load_indices(share, 1, _COPIED)
    columns = _load_queries(q + place.token * stride_token, stride_head, place, spec)
    for i in gl.static_range(2):
        gather(ring, i, keys, share, chosen[i], spec)
    for i in gl.static_range(2):
        ring.indices.index(i).store(chosen[i])
    queries, units = _stage_queries(columns, LAYOUT)
    zeros, weights, sums = gl.zeros([KEYS, HEADS], gl.float32, LAYOUT), (), ()
    for _ in gl.static_range(GROUPS):
        weights += (gl.allocate_shared_memory(gl.bfloat16, [1, HEADS, KEYS], SHARED),)
        sums += (zeros, zeros)
    top, totals = gl.full([HEADS], NO_SCORE, gl.float32, gl.SliceLayout(0, LAYOUT)), zeros

    for block in range(count_blocks(share)):
        stage, zero = block & 1, block >> 30  # with a plain 0, every wgmma's descriptors are hoisted, and spill
        async_copy.wait_group(1)
        barrier()
        own = indices_of(ring, share, block, gl.SliceLayout(1, LAYOUT))
        products, scales = _products(ring, stage, queries, units, zero, zeros, LAYOUT)
        x = gl.where(is_key(share, own)[:, None], products * scores.scale, float("-inf"))
        new_top = gl.maximum(top, gl.max(x, axis=0))
        decay, top = gl.exp2(top - new_top)[None, :], new_top
        p = gl.exp2(x - top[None, :])
        totals, decayed = totals * decay + p, ()
        for group in gl.static_range(GROUPS):
            weights[group].index(0).permute((1, 0)).store((p * (scales[group] * HALF_GAIN)).to(gl.bfloat16))
            decayed += (sums[2 * group] * decay, sums[2 * group + 1] * decay)
        fence_async_shared()
        barrier()
        sums = _add_values(decayed, ring, stage, weights, zero, LAYOUT)
        ahead = indices_of(ring, share, block + 2, _COPIED)
        barrier()
        gather(ring, block + 2, keys, share, ahead, spec)

    async_copy.wait_group(0)
    heads = place.first_head + gl.arange(0, HEADS, gl.SliceLayout(0, LAYOUT))
    factor = finish(top, gl.sum(totals, axis=0), scores, results, place, heads, tokens, splits, spec.heads)
    for group in gl.static_range(GROUPS):
        pairs = gl.join(
            sums[2 * group] * HALF_GAIN * factor[None, :], sums[2 * group + 1] * HALF_GAIN * factor[None, :]
        )
        _store(pairs.permute(1, 0, 2).reshape([HEADS, 128]), 128 * group, results, place, splits, spec)


@gluon.jit
def _store(
    x: gl.tensor, first: gl.constexpr, results: Results, place: Place, splits: gl.tensor, spec: gl.constexpr
) -> None:
    heads = place.first_head + gl.arange(0, spec.block_q, gl.SliceLayout(1, x.type.layout))
    rows, columns = (
        destination(results, place, heads, splits, spec),
        gl.arange(0, 128, gl.SliceLayout(0, x.type.layout)),
    )
    gl.store(rows[:, None] + first + columns[None, :], x.to(rows.dtype.element_ty), (heads < spec.heads)[:, None])


@gluon.jit
def _load_queries(q: gl.tensor, stride_head: gl.tensor, place: Place, spec: gl.constexpr) -> tuple:
    """Each group's columns, and then RoPE's. The last head stands in for those past it."""
    heads = gl.minimum(place.first_head + gl.arange(0, spec.block_q, _COPIED), spec.heads - 1)
    rows, columns = gl.multiple_of(q + heads.to(gl.int64) * stride_head, 16)[:, None], ()
    for group in gl.static_range(GROUPS + 1):
        columns += (
            gl.load(rows + 128 * group + gl.arange(0, 128 >> group // GROUPS, gl.SliceLayout(0, COPY))[None, :]),
        )
    return columns


@gluon.jit
def _stage_queries(columns: gl.tuple, LAYOUT: gl.constexpr) -> tuple[tuple, gl.tensor]:
    """In shared memory, ordered as by `to_halves` and in a unit for each head. RoPE's columns stay as they are."""
    HEADS: gl.constexpr = columns[0].shape[0]
    sizes, operands, buffers = gl.abs(columns[0]).to(gl.float32), (), ()
    for group in gl.static_range(1, GROUPS):
        sizes = gl.maximum(sizes, gl.abs(columns[group]).to(gl.float32))
    units = unit_of(sizes)
    for group in gl.static_range(GROUPS):
        halves = (columns[group].to(gl.float32) * (1 / units)).to(gl.float16)
        even, odd = gl.split(halves.reshape([HEADS, 32, 2, 2]).permute(0, 1, 3, 2))
        operands += (even.reshape([HEADS, 64]), odd.reshape([HEADS, 64]))
    operands += (columns[GROUPS],)
    for i in gl.static_range(len(operands)):
        buffers += (gl.allocate_shared_memory(operands[i].dtype, [1, HEADS, 64], SHARED),)
        buffers[i].index(0).store(operands[i])
    fence_async_shared()
    return buffers, gl.convert_layout(units.reshape([HEADS]), gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _products(
    ring: Ring, stage: gl.tensor, queries: gl.tuple, units: gl.tensor, zero: gl.tensor, zeros: gl.tensor,
    LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, tuple]:  # fmt: skip
    """K x Q as `[keys, heads]`, and each group's scales.

    Each group of wgmma is awaited one group late. That frees its registers, or ptxas would serialise them all.
    """
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    rope, parts = ring.rope.index(stage).load(OPERAND).to(gl.bfloat16, bitcast=True), ()
    running = warpgroup_mma(rope, queries[8].index(zero).permute((1, 0)), zeros, use_acc=False, is_async=True)
    for group in gl.static_range(GROUPS):
        even, odd = to_halves(ring.codes[group].index(stage).load(OPERAND))
        part = warpgroup_mma(even, queries[2 * group].index(zero).permute((1, 0)), zeros, use_acc=False, is_async=True)
        part = warpgroup_mma(odd, queries[2 * group + 1].index(zero).permute((1, 0)), part, is_async=True)
        parts += (warpgroup_mma_wait(2, deps=[running]),)
        running = part
    scales = load_scales(ring, stage, LAYOUT)
    parts += (warpgroup_mma_wait(0, deps=[running]),)
    products = parts[1] * scales[0]
    for group in gl.static_range(1, GROUPS):
        products += parts[group + 1] * scales[group]
    return products * units + parts[0], scales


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
