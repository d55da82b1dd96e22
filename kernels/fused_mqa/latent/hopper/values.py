"""The two warpgroups that each hold half of the output's columns, and add each block's weighted values to them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.language import condition

from fused_mqa.latent.hopper.buffers import BLOCK_SLOTS, ROWS, SLOT_COLUMNS, Buffers, await_weights, stage_of
from fused_mqa.latent.pieces import Work, rows_of, take
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import barrier
from fused_mqa.split.arguments import Destinations, Sizes
from fused_mqa.split.results import out_rows, partial_rows
from fused_mqa.split.scheduler import Cursor, Piece

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _accumulate(
    buffers: Buffers, n: gl.tensor, blocks: gl.tensor, half: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The sums for this half's two slots, and the next block's count. The last block's slots are not yet freed."""
    left, right = gl.zeros([ROWS, SLOT_COLUMNS], gl.float32, _SUMS), gl.zeros([ROWS, SLOT_COLUMNS], gl.float32, _SUMS)
    for to_come in range(blocks - 1, -1, -1):
        slot = BLOCK_SLOTS * n + 2 * half
        weights = await_weights(buffers, n)
        decay = buffers.decays.index(stage_of(n)).load(gl.SliceLayout(1, _SUMS))
        if ptx.any_set(decay < 1, half):
            left, right = left * decay[:, None], right * decay[:, None]
        left = warpgroup_mma(weights, pipeline.peek(buffers.latents, slot), left, is_async=True)
        right = warpgroup_mma(weights, pipeline.peek(buffers.latents, slot + 1), right, is_async=True)
        left = warpgroup_mma_wait(1, deps=[left])
        pipeline.release(buffers.latents, slot, to_come > 0)
        right = warpgroup_mma_wait(0, deps=[right])
        pipeline.release(buffers.latents, slot + 1, to_come > 0)
        n += 1
    return left, right, n


@gluon.jit
def _factors(buffers: Buffers, pieces: gl.tensor) -> gl.tensor:
    factors = pipeline.wait(buffers.factors, pieces).load(gl.SliceLayout(1, _SUMS))
    pipeline.release(buffers.factors, pieces)
    return factors[:, None]


@gluon.jit
def _store_partial(
    sums: gl.tuple, pieces: gl.tensor, results: Destinations, buffers: Buffers, slot: gl.tensor, piece: Piece,
    sizes: Sizes, half: gl.constexpr, spec: gl.constexpr,
) -> None:  # fmt: skip
    for i in gl.static_range(2):
        pipeline.release(buffers.latents, slot + i)
    factors = _factors(buffers, pieces)
    tokens, heads, exists = rows_of(piece.extent, gl.arange(0, ROWS, gl.SliceLayout(1, _SUMS)), spec)
    rows = partial_rows(results, piece.slot, tokens * spec.heads + heads, sizes, spec)[0][:, None]
    columns = gl.arange(0, SLOT_COLUMNS, gl.SliceLayout(0, _SUMS))[None, :]
    for i in gl.static_range(2):
        gl.store(rows + (2 * half + i) * SLOT_COLUMNS + columns, sums[i] * factors, exists[:, None])


@gluon.jit
def _store_whole(
    sums: gl.tuple, pieces: gl.tensor, results: Destinations, buffers: Buffers, slot: gl.tensor, piece: Piece,
    sizes: Sizes, half: gl.constexpr, spec: gl.constexpr,
) -> None:  # fmt: skip
    """The output passes through the last block's slots, so that each thread can store 16 bytes at a time."""
    factors = _factors(buffers, pieces)
    barrier()
    for i in gl.static_range(2):
        pipeline.peek(buffers.latents, slot + i).store((sums[i] * factors).to(buffers.q_last.dtype))
    barrier()
    tokens, heads, exists = rows_of(piece.extent, gl.arange(0, ROWS, gl.SliceLayout(1, _STORED)), spec)
    rows = out_rows(results, piece.extent.queries, tokens * spec.heads + heads, sizes, spec)[:, None]
    columns = gl.arange(0, SLOT_COLUMNS, gl.SliceLayout(0, _STORED))[None, :]
    left, right = pipeline.peek(buffers.latents, slot), pipeline.peek(buffers.latents, slot + 1)
    staged = left.load(_STORED), right.load(_STORED)
    fence_async_shared()
    barrier()
    for i in gl.static_range(2):
        pipeline.release(buffers.latents, slot + i)
    for i in gl.static_range(2):
        gl.store(rows + (2 * half + i) * SLOT_COLUMNS + columns, staged[i], exists[:, None])


@gluon.jit
def add_values(
    results: Destinations, buffers: Buffers, work: Work, cursor: Cursor, half: gl.constexpr, spec: gl.constexpr
) -> None:
    n = gl.to_tensor(0).to(gl.uint32)
    pieces = n
    while condition(ptx.uniform(cursor.end - cursor.start) > 0, disable_licm=True):
        piece, following = take(work, cursor, spec)
        blocks = ptx.uniform(piece.stop - piece.first)
        if blocks > 0:
            left, right, n = _accumulate(buffers, n, blocks, half)
            piece, following = take(work, cursor, spec)  # again, so that it has held no registers meanwhile
            sums, slot = (left, right), BLOCK_SLOTS * (n - 1) + 2 * half
            if spec.split and ptx.uniform(piece.is_whole.to(gl.int32)) == 0:
                _store_partial(sums, pieces, results, buffers, slot, piece, work.sizes, half, spec)
            else:
                _store_whole(sums, pieces, results, buffers, slot, piece, work.sizes, half, spec)
            pieces += 1
        cursor = following
