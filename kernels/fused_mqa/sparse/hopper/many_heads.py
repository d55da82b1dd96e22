"""Four warpgroups take 64 rows: heads of one token, or all the heads of a few tokens that share their list of keys.

An output of 64 rows by 512 columns fills the registers of two warpgroups, so a third makes their weights:

    loader --keys--> weights --> values, values --free slots--> loader

A program stays on its SM for all its units of work, so that one unit's keys arrive while the last one's output leaves.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.language import condition

from fused_mqa.common.scores import Scores
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import async_load, barrier
from fused_mqa.sparse.arguments import SIZES, Keys, Place, Results, locate
from fused_mqa.sparse.hopper.loader import Buffers, Source, allocate, blocks_of, load_keys, post, slot_of, take, unit_of
from fused_mqa.sparse.hopper.operands import COPY, EIGHTHS, GROUPS, HALF_GAIN, KEYS, prefetch
from fused_mqa.sparse.results import destination, finish
from fused_mqa.split.arguments import NO_SCORE

# For each thread at launch. The roles then share out 4 x 128, and the weights get what the others leave.
REGISTERS = 128
ROWS = gl.constexpr(64)

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# `_SUMS` after neighbouring threads have swapped a pair of columns. A store of 16-bit values then fills whole sectors.
_FOURS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]], [], [64, 128],
    )
)  # fmt: skip
# A row's reference rises only once a logit is this many octaves above it, so that the output is seldom rescaled.
_HEADROOM = gl.constexpr(8)


class _Call(NamedTuple):
    results: Results
    tokens: gl.tensor
    splits: gl.tensor
    turns: gl.tensor
    """The units of this program."""


@gluon.jit(do_not_specialize=SIZES)
def many_heads_kernel(
    q: gl.tensor, stride_token: gl.tensor, stride_head: gl.tensor, keys: Keys, extra: Keys, scores: Scores,
    results: Results, tokens: gl.tensor, splits: gl.tensor, slots: gl.tensor, listed: gl.tensor,
    extra_slots: gl.tensor, extra_listed: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """It has the portable kernel's arguments."""
    ptx.declare()
    buffers = allocate(q.dtype.element_ty, spec)
    fence_async_shared()
    units = (tokens + spec.block_tokens - 1) // spec.block_tokens * splits * ((spec.heads + ROWS - 1) // ROWS)
    turns = (units - gl.program_id(0) + gl.num_programs(0) - 1) // gl.num_programs(0)
    call, main = _Call(results, tokens, splits, turns), Source(keys, slots, listed)
    second = Source(extra, extra_slots, extra_listed) if spec.extra_page_size else main
    ptx.follow_previous_kernel()
    gl.warp_specialize(
        [
            (_make_weights, (buffers, q, stride_token, stride_head, scores, call, spec)),
            (load_keys, (buffers, main, second, splits, turns, spec)),
            (_add_values, (buffers, call, 0, spec)),
            (_add_values, (buffers, call, 1, spec)),
        ],
        [4, 4, 4],
        [120 if spec.format else 80, 160, 160],
    )


@gluon.constexpr_function
def _saves_l2(spec: gl.constexpr) -> bool:
    """Keys of 16 bits that tokens do not share are the most traffic, so queries and outputs leave the L2 to them."""
    return not spec.format and spec.block_tokens == 1


@gluon.jit
def _rows_of(call: _Call, turn: gl.tensor, rows: gl.tensor, spec: gl.constexpr) -> tuple[Place, gl.tensor]:
    """Each row's token and head. The head of a row past the last token does not exist."""
    place = locate(unit_of(turn), call.splits, spec)
    if spec.block_tokens > 1:
        tokens = place.token * spec.block_tokens + rows // (ROWS // spec.block_tokens)
        heads = gl.where(tokens < call.tokens, rows % (ROWS // spec.block_tokens), spec.heads)
    else:
        tokens, heads = place.token, place.first_head + rows
    return Place(tokens, place.split, place.first_head), heads


@gluon.jit
def _query_rows(
    q: gl.tensor, stride_token: gl.tensor, stride_head: gl.tensor, call: _Call, turn: gl.tensor, spec: gl.constexpr
) -> gl.tensor:
    """The last token and the last head stand in for those past them."""
    place, heads = _rows_of(call, turn, gl.arange(0, ROWS, gl.SliceLayout(1, COPY)), spec)
    rows = q + gl.minimum(place.token, call.tokens - 1) * stride_token
    return gl.multiple_of(rows + gl.minimum(heads, spec.heads - 1).to(gl.int64) * stride_head, 16)


@gluon.jit
def _make_weights(
    buffers: Buffers, q: gl.tensor, stride_token: gl.tensor, stride_head: gl.tensor, scores: Scores, call: _Call,
    spec: gl.constexpr,
) -> None:  # fmt: skip
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, _SCORES)
    GAIN: gl.constexpr = HALF_GAIN if spec.format else 1.0
    turn, done, scale = call.turns * 0, call.turns * 0, scores.scale * GAIN
    while condition(turn < call.turns, disable_licm=True):  # what was hoisted would spill
        rows = _query_rows(q, stride_token, stride_head, call, turn, spec)[:, None]
        for group in gl.static_range(GROUPS):
            async_load(buffers.q.index(group), rows + 128 * group + gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :])
        if spec.rope_dim:
            async_load(buffers.q_rope.index(0), rows + 512 + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :])
        async_copy.commit_group()
        end = done + blocks_of(buffers, turn)
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
        if not _saves_l2(spec):
            following = _query_rows(q, stride_token, stride_head, call, turn + 1, spec)
            is_wanted = gl.full([ROWS], turn + 1 < call.turns, gl.int1, gl.SliceLayout(1, COPY))
            prefetch(following, is_wanted, 1024 + 2 * spec.rope_dim, 16, EIGHTHS)
        reference = gl.full([ROWS], NO_SCORE, gl.float32, EACH_ROW)
        top, total = reference, gl.zeros_like(reference)
        for block in range(done, end):
            x = _logits(buffers, block, scale, spec)
            largest = gl.max(x, axis=1)
            raised = gl.where(largest > reference + _HEADROOM, largest, reference)
            top = raised if call.results.flash_mla is None else gl.maximum(top, largest)  # only that needs the true one
            decay, weights = gl.exp2(reference - raised), gl.exp2(x - raised[:, None])
            reference, total = raised, total * decay + gl.sum(weights, axis=1)
            barrier()  # every warp is done with the RoPE columns, whose place the weights take
            buffers.ropes.index(block & 1).store(weights.to(buffers.ropes.dtype))
            fence_async_shared()
            post(buffers.factors, block + turn, decay)
        place, heads = _rows_of(call, turn, gl.arange(0, ROWS, EACH_ROW), spec)
        decay = gl.exp2(reference - top)
        factor = finish(top, total * decay, scores, call.results, place, heads, call.tokens, call.splits, spec.heads)
        post(buffers.factors, end + turn, decay * factor * GAIN)
        turn, done = turn + 1, end


@gluon.jit
def _logits(buffers: Buffers, block: gl.tensor, scale: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """-inf where a row has not chosen the key."""
    zero = block >> 30  # with a plain 0, every wgmma's descriptors are hoisted, and spill
    x = gl.zeros([ROWS, KEYS], gl.float32, _SCORES)
    for group in gl.static_range(GROUPS):
        columns = pipeline.wait(buffers.latents, slot_of(block, group))
        fence_async_shared()
        x = warpgroup_mma(buffers.q.index(group + zero), columns.permute((1, 0)), x, use_acc=group > 0, is_async=True)
    if spec.rope_dim:
        x = warpgroup_mma(buffers.q_rope.index(zero), buffers.ropes.index(block & 1).permute((1, 0)), x, is_async=True)
    owners = take(buffers.owners, block, gl.SliceLayout(0, _SCORES))
    bits = 1 << gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES)) // (ROWS // spec.block_tokens)
    x = warpgroup_mma_wait(0, deps=[x])
    if spec.block_tokens > 1:  # noqa: SIM102 (the outer test is made at compile time)
        if ptx.any_set(~_is_finite(gl.sum(x, axis=1)), 2):
            _confine(buffers, block)
            x = gl.where(_is_finite(x), x, float("nan"))
    return gl.where((owners[None, :] & bits[:, None]) != 0, x * scale, float("-inf"))


@gluon.jit
def _is_finite(x: gl.tensor) -> gl.tensor:
    return gl.abs(x) < float("inf")


@gluon.jit
def _confine(buffers: Buffers, block: gl.tensor) -> None:
    """Zeroes the values that are not finite. A weight of 0 would not keep them from the other tokens."""
    for group in range(GROUPS):
        for strip in gl.static_range(4):
            part = pipeline.peek(buffers.latents, slot_of(block, group)).slice(16 * strip, 16)
            values = part.load(COPY)
            part.store(gl.where(_is_finite(values.to(gl.float32)), values, gl.zeros_like(values)))


@gluon.jit
def _add_values(buffers: Buffers, call: _Call, half: gl.constexpr, spec: gl.constexpr) -> None:
    """It takes every other group of columns, so that the two warpgroups free the slots in their order."""
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, _SUMS)
    done = call.turns * 0
    for turn in range(call.turns):
        left, right = gl.zeros([ROWS, 128], gl.float32, _SUMS), gl.zeros([ROWS, 128], gl.float32, _SUMS)
        end = done + ptx.uniform(blocks_of(buffers, turn))
        for block in range(done, end):
            decay = take(buffers.factors, block + turn, EACH_ROW)
            weights, slot = buffers.ropes.index(block & 1), slot_of(block, half)
            if ptx.any_set(decay < 1, half):
                left, right = left * decay[:, None], right * decay[:, None]
            left = warpgroup_mma(weights, pipeline.peek(buffers.latents, slot), left, is_async=True)
            right = warpgroup_mma(weights, pipeline.peek(buffers.latents, slot + 2), right, is_async=True)
            left = warpgroup_mma_wait(1, deps=[left])
            pipeline.release(buffers.latents, slot)
            right = warpgroup_mma_wait(0, deps=[right])
            pipeline.release(buffers.latents, slot + 2)
        factor = take(buffers.factors, end + turn, EACH_ROW)[:, None]
        _store(left * factor, 128 * half, call, turn, spec)
        _store(right * factor, 128 * half + 256, call, turn, spec)
        done = end


@gluon.jit
def _store(x: gl.tensor, first: gl.constexpr, call: _Call, turn: gl.tensor, spec: gl.constexpr) -> None:
    if call.results.partials is None:
        x = gl.convert_layout(x.to(call.results.out.dtype.element_ty), _FOURS)
    place, heads = _rows_of(call, turn, gl.arange(0, ROWS, gl.SliceLayout(1, x.type.layout)), spec)
    rows, columns = (
        destination(call.results, place, heads, call.splits, spec),
        gl.arange(0, 128, gl.SliceLayout(0, x.type.layout)),
    )
    POLICY: gl.constexpr = "evict_first" if _saves_l2(spec) and call.results.partials is None else ""
    gl.store(rows[:, None] + first + columns[None, :], x, (heads < spec.heads)[:, None], eviction_policy=POLICY)
