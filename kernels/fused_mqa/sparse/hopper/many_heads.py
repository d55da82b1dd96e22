"""Four warpgroups take 64 heads of a token, which are wgmma's rows.

An output of 64 rows by 512 columns fills the registers of two warpgroups, so a third makes their weights:

    loader --keys--> weights --> values, values --free slots--> loader
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fused_mqa.common.scores import Scores
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import barrier
from fused_mqa.sparse.arguments import SIZES, Keys, Place, Results, locate
from fused_mqa.sparse.hopper.loader import Buffers, allocate, load_keys, slot_of
from fused_mqa.sparse.hopper.operands import (
    COPY,
    GROUPS,
    HALF_GAIN,
    KEYS,
    Queries,
    Share,
    count_blocks,
    find_share,
    is_key,
    load_indices,
    load_q,
)
from fused_mqa.sparse.results import destination, finish
from fused_mqa.split.arguments import NO_SCORE

# For each thread at launch. The roles then share out 4 x 128, and the loader gets what the others leave.
REGISTERS = 128
ROWS = gl.constexpr(64)

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# A row's reference rises only once a logit is this many octaves above it, so that the output is seldom rescaled.
_HEADROOM = gl.constexpr(8)


@gluon.jit(do_not_specialize=SIZES)
def many_heads_kernel(
    q: gl.tensor, stride_token: gl.tensor, stride_head: gl.tensor, keys: Keys, extra: Keys, scores: Scores,
    results: Results, tokens: gl.tensor, splits: gl.tensor, slots: gl.tensor, listed: gl.tensor,
    extra_slots: gl.tensor, extra_listed: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """It has the portable kernel's arguments."""
    ptx.declare()
    place, buffers = locate(splits, spec), allocate(q.dtype.element_ty, spec)
    fence_async_shared()
    ptx.follow_previous_kernel()
    share = find_share(keys, slots, listed, place, splits, spec)
    if spec.extra_page_size:
        extra_share = find_share(extra, extra_slots, extra_listed, place, splits, spec)
        blocks = count_blocks(share) + count_blocks(extra_share)
    else:
        extra_share, blocks = share, count_blocks(share)
    queries = Queries(q + place.token * stride_token, stride_head, place.first_head)
    gl.warp_specialize(
        [
            (load_keys, (buffers, keys, share, extra, extra_share, spec)),
            (
                _make_weights,
                (buffers, queries, (share, extra_share), blocks, scores, results, place, tokens, splits, spec),
            ),
            (_add_values, (buffers, blocks, results, place, splits, 0, spec)),
            (_add_values, (buffers, blocks, results, place, splits, 1, spec)),
        ],
        [4, 4, 4],
        [72 if spec.format else 112, 160, 160],
    )


@gluon.jit
def _stage_queries(buffers: Buffers, queries: Queries, spec: gl.constexpr) -> None:
    for group in gl.static_range(GROUPS):
        columns = load_q(queries, 128 * group, 128, COPY, spec)
        buffers.q.index(group).store((columns * HALF_GAIN).to(gl.bfloat16) if spec.format else columns)
    if spec.rope_dim:
        buffers.q_rope.index(0).store(load_q(queries, 512, 64, COPY, spec))
    fence_async_shared()
    barrier()


@gluon.jit
def _indices_of(shares: gl.tuple, block: gl.tensor, spec: gl.constexpr) -> tuple[Share, gl.tensor]:
    """The share that a block belongs to, and the block's indices, beside its scores."""
    share = shares[0]
    if spec.extra_page_size:
        if block >= count_blocks(share):
            share, block = shares[1], block - count_blocks(share)
        # From a share that begins at the block, the loads have constant offsets, which need no registers.
        share, block = Share(share.indices + block * KEYS, share.count - block * KEYS, share.slots), block * 0
    return share, load_indices(share, block, gl.SliceLayout(0, _SCORES))


@gluon.jit
def _make_weights(
    buffers: Buffers, queries: Queries, shares: gl.tuple, blocks: gl.tensor, scores: Scores, results: Results,
    place: Place, tokens: gl.tensor, splits: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    _stage_queries(buffers, queries, spec)
    reference = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, _SCORES))
    top, total = reference, gl.zeros_like(reference)
    # The indices are loaded late where a fence would wait for them, or a second share leaves them no registers.
    LOADS_EARLY: gl.constexpr = spec.format > 0 and spec.extra_page_size == 0
    for block in range(blocks):
        stage, zero = block & 1, block >> 30  # with a plain 0, every wgmma's descriptors are hoisted, and spill
        x = gl.zeros([ROWS, KEYS], gl.float32, _SCORES)
        if LOADS_EARLY:
            share, chosen = _indices_of(shares, block, spec)
        for group in gl.static_range(GROUPS):
            columns = pipeline.wait(buffers.latents, slot_of(block, group))
            if not spec.format:  # the loader has not waited for its copies, and so could not fence them
                fence_async_shared()
            x = warpgroup_mma(
                buffers.q.index(group + zero), columns.permute((1, 0)), x, use_acc=group > 0, is_async=True
            )
        if spec.rope_dim:
            x = warpgroup_mma(buffers.q_rope.index(zero), buffers.ropes.index(stage).permute((1, 0)), x, is_async=True)
        if not LOADS_EARLY:
            share, chosen = _indices_of(shares, block, spec)
        exists = is_key(share, chosen)[None, :]
        x = gl.where(exists, warpgroup_mma_wait(0, deps=[x]) * scores.scale, float("-inf"))
        top = gl.maximum(top, gl.max(x, axis=1))
        raised = gl.where(top > reference + _HEADROOM, top, reference)
        decay, weights = gl.exp2(reference - raised), gl.exp2(x - raised[:, None])
        reference, total = raised, total * decay + gl.sum(weights, axis=1)
        barrier()  # every warp is done with the RoPE columns, whose place the weights take
        buffers.ropes.index(stage).store(weights.to(buffers.ropes.dtype))
        buffers.factors.index(stage).store(decay)
        fence_async_shared()
        mbarrier.arrive(buffers.weighed.index(stage))
    heads, decay = place.first_head + gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES)), gl.exp2(reference - top)
    factor = decay * finish(top, total * decay, scores, results, place, heads, tokens, splits, spec.heads)
    buffers.factors.index(2).store(factor * HALF_GAIN if spec.format else factor)
    barrier()
    mbarrier.arrive(buffers.weighed.index(2))


@gluon.jit
def _add_values(
    buffers: Buffers, blocks: gl.tensor, results: Results, place: Place, splits: gl.tensor, half: gl.constexpr,
    spec: gl.constexpr,
) -> None:  # fmt: skip
    HEADS: gl.constexpr = gl.SliceLayout(1, _SUMS)
    left, right = gl.zeros([ROWS, 128], gl.float32, _SUMS), gl.zeros([ROWS, 128], gl.float32, _SUMS)
    for block in range(blocks):
        stage, slot = block & 1, slot_of(block, 2 * half)
        mbarrier.wait(buffers.weighed.index(stage), block >> 1 & 1)
        decay, weights = buffers.factors.index(stage).load(HEADS), buffers.ropes.index(stage)
        if ptx.any_set(decay < 1, half):
            left, right = left * decay[:, None], right * decay[:, None]
        left = warpgroup_mma(weights, pipeline.peek(buffers.latents, slot), left, is_async=True)
        right = warpgroup_mma(weights, pipeline.peek(buffers.latents, slot + 1), right, is_async=True)
        left = warpgroup_mma_wait(1, deps=[left])
        pipeline.release(buffers.latents, slot)
        right = warpgroup_mma_wait(0, deps=[right])
        pipeline.release(buffers.latents, slot + 1)
    mbarrier.wait(buffers.weighed.index(2), 0)
    factor, heads = buffers.factors.index(2).load(HEADS)[:, None], place.first_head + gl.arange(0, ROWS, HEADS)
    rows, exists = destination(results, place, heads, splits, spec)[:, None], (heads < spec.heads)[:, None]
    pointers = rows + 256 * half + gl.arange(0, 128, gl.SliceLayout(0, _SUMS))[None, :]
    gl.store(pointers, (left * factor).to(rows.dtype.element_ty), exists)
    gl.store(pointers + 128, (right * factor).to(rows.dtype.element_ty), exists)
