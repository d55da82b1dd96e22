"""The warpgroup that holds Q, and makes each block's weights."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language import condition

from fused_mqa.common.mask import hide
from fused_mqa.common.scores import Scores
from fused_mqa.common.tensors import View, row_offsets
from fused_mqa.latent.hopper.buffers import (
    BLOCK_SLOTS,
    KEYS,
    ROPE_COLUMNS,
    ROWS,
    SLOT_COLUMNS,
    Buffers,
    announce_weights,
    stage_of,
)
from fused_mqa.latent.pieces import Work, rows_of, take
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import async_load, barrier
from fused_mqa.split.arguments import NO_SCORE, Destinations, Sizes
from fused_mqa.split.extents import Extent, visible_slots
from fused_mqa.split.results import finish, normaliser
from fused_mqa.split.scheduler import Cursor, Piece

_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_LOADED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# A row's reference rises only once a logit is this many octaves above it, so that the output is seldom rescaled.
_HEADROOM = gl.constexpr(8)


class Queries(NamedTuple):
    main: View
    rope: View
    scores: Scores


@gluon.jit
def _q_rows(q: View, extent: Extent, spec: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    tokens, heads, exists = rows_of(extent, gl.arange(0, ROWS, gl.SliceLayout(1, _LOADED)), spec)
    offsets = row_offsets(q, extent.queries.entry, extent.queries.start + tokens, heads)
    return q.data + (offsets * 8)[:, None], exists[:, None]


@gluon.jit
def _exchange(buffer: gl.shared_memory_descriptor, x: gl.tensor) -> gl.tensor:
    """Puts `x` in the buffer, and returns what was there as an operand of wgmma."""
    barrier()
    held = buffer.load(gl.DotOperandLayout(0, _SCORES, 2))
    barrier()
    buffer.store(x)
    return held


@gluon.jit
def _load_q(queries: Queries, buffers: Buffers, extent: Extent, spec: gl.constexpr) -> gl.tuple:
    """Q's share of each slot: three in registers, which pass through `q_last` on their way, and then that buffer."""
    last, columns = buffers.q_last.index(0), gl.arange(0, SLOT_COLUMNS, gl.SliceLayout(0, _LOADED))[None, :]
    if spec.rope_dim:
        rows, exists = _q_rows(queries.rope, extent, spec)
        own = gl.arange(0, ROPE_COLUMNS, gl.SliceLayout(0, _LOADED))[None, :]
        async_load(buffers.q_rope.index(0), rows + spec.rope_start + own, exists & (own < spec.rope_dim))
    rows, exists = _q_rows(queries.main, extent, spec)
    async_load(last, rows + columns, exists)
    async_copy.commit_group()
    second = gl.load(rows + SLOT_COLUMNS + columns, exists, other=0.0)
    third = gl.load(rows + 2 * SLOT_COLUMNS + columns, exists, other=0.0)
    fourth = gl.load(rows + 3 * SLOT_COLUMNS + columns, exists, other=0.0)
    async_copy.wait_group(0)
    q = _exchange(last, second), _exchange(last, third), _exchange(last, fourth), last
    fence_async_shared()
    barrier()
    return q


@gluon.jit
def _scores(q: gl.tuple, buffers: Buffers, n: gl.tensor, follows: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    scores = gl.zeros([ROWS, KEYS], gl.float32, _SCORES)
    for i in gl.static_range(BLOCK_SLOTS):
        if spec.pingpong and i == BLOCK_SLOTS - 1:  # the last block's P x V then runs beside this one's softmax
            announce_weights(n - 1, follows)
        keys = pipeline.wait(buffers.latents, BLOCK_SLOTS * n + i)
        scores = warpgroup_mma(q[i], keys.permute((1, 0)), scores, use_acc=i > 0, is_async=True)
    if spec.rope_dim:
        keys = pipeline.wait(buffers.ropes, n)
        scores = warpgroup_mma(buffers.q_rope.index(0), keys.permute((1, 0)), scores, is_async=True)
    return warpgroup_mma_wait(0, deps=[scores])


@gluon.jit
def _weigh_block(
    scores: gl.tensor, top: gl.tensor, total: gl.tensor, scale: gl.tensor, buffers: Buffers, n: gl.tensor,
    spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    peak = gl.max(scores, axis=1) * scale
    raised = gl.where(peak > top + _HEADROOM, peak, top)
    decay, weights = gl.exp2(top - raised), gl.exp2(scores * scale - raised[:, None])
    barrier()  # every warp is done with the RoPE columns, whose place the weights take
    pipeline.peek(buffers.ropes, n).store(weights.to(buffers.q_last.dtype))
    buffers.decays.index(stage_of(n)).store(decay)
    fence_async_shared()
    if not spec.pingpong:
        announce_weights(n)
    return raised, total * decay + gl.sum(weights, axis=1)


@gluon.jit
def _weigh(
    queries: Queries, buffers: Buffers, n: gl.tensor, piece: Piece, sizes: Sizes, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Hands over the weights of a piece's blocks. Returns each row's reference and total, and the count of blocks."""
    first, stop = ptx.uniform(piece.first), ptx.uniform(piece.stop)
    _, seen_by_all = visible_slots(piece.extent, 0, sizes, spec)
    first_masked = ptx.uniform(min(max((seen_by_all + 1) // KEYS, first), stop))
    q = _load_q(queries, buffers, piece.extent, spec)
    tokens, _, _ = rows_of(piece.extent, gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES)), spec)
    column = gl.arange(0, KEYS, gl.SliceLayout(0, _SCORES))[None, :]
    # Bits 1 and 2 of a column come from its lane. Moved to the limit's side, they leave a constant to compare with.
    limit = visible_slots(piece.extent, tokens, sizes, spec)[1][:, None] - (column & 6)
    top = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, _SCORES))
    total = gl.zeros_like(top)
    for block in range(first, first_masked):
        top, total = _weigh_block(
            _scores(q, buffers, n, block > first, spec), top, total, queries.scores.scale, buffers, n, spec
        )
        n += 1
    for block in range(first_masked, stop):
        scores = _scores(q, buffers, n, block > first, spec)
        scores = hide(scores, column & ~6, None, limit - block * KEYS)
        top, total = _weigh_block(scores, top, total, queries.scores.scale, buffers, n, spec)
        n += 1
    if spec.pingpong:
        announce_weights(n - 1)
    return top, total, n


@gluon.jit
def make_weights(
    queries: Queries, results: Destinations, buffers: Buffers, work: Work, cursor: Cursor, spec: gl.constexpr
) -> None:
    n = gl.to_tensor(0).to(gl.uint32)
    pieces = n
    while condition(ptx.uniform(cursor.end - cursor.start) > 0, disable_licm=True):
        piece, following = take(work, cursor, spec)
        if ptx.uniform(piece.stop - piece.first) > 0:
            top, total, n = _weigh(queries, buffers, n, piece, work.sizes, spec)
            piece, following = take(work, cursor, spec)  # again, so that it has held no registers meanwhile
            tokens, heads, _ = rows_of(piece.extent, gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES)), spec)
            factors, lse = normaliser(top, total)
            factors = finish(factors, lse, queries.scores, results, piece, tokens, heads, work.sizes, spec)
            buffer, full = pipeline.claim(buffers.factors, pieces)
            buffer.store(factors)
            barrier()
            mbarrier.arrive(full)
            pieces += 1
        cursor = following
