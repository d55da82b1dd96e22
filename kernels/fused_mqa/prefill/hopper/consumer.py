"""A warpgroup that computes 64 rows of each tile."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from fused_mqa.common.mask import Blocks
from fused_mqa.common.scores import Scores
from fused_mqa.common.tensors import View
from fused_mqa.formats.operands import load_factor
from fused_mqa.prefill.hopper import epilogue, fp8, gathered, mma, scheduler, softmax
from fused_mqa.prefill.hopper.arguments import Outputs, Rings
from fused_mqa.prefill.hopper.fp8 import Scales
from fused_mqa.prefill.hopper.mainloop import TileContext, mainloop
from fused_mqa.prefill.hopper.mma import Queries
from fused_mqa.prefill.hopper.scheduler import Shape, Tile
from fused_mqa.sm90 import pipeline, ptx


@gluon.jit
def consume(
    rings: Rings,
    shape: Shape,
    scores: Scores,
    outputs: Outputs,
    scales: Scales,
    q: View,
    warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    """`q_index` counts the tiles that have passed through the rings, and `kv_index` the blocks."""
    staging = outputs.staging.index(warpgroup)
    if warpgroup == spec.warpgroups - 1:
        mma.pass_turn(warpgroup, spec)
    q_index = gl.to_tensor(0).to(gl.uint32)
    kv_index = q_index
    weights, sums = softmax.initial_state(spec)
    tile = scheduler.read(pipeline.wait(rings.mailbox, q_index))
    blocks, diagonal = _blocks(tile, shape, warpgroup, spec)
    if spec.gathers:
        gathered.fetch(q, tile, rings, warpgroup, spec)
    while tl.condition(tile.kv_head >= 0, disable_licm=True):
        if spec.listed and spec.warpgroups > 1 and warpgroup == 0 and tile.row < 0:
            kv_index = _pass_on(rings, q_index, kv_index, blocks, spec)
            tile = scheduler.read(pipeline.wait(rings.mailbox, q_index + 1))
            blocks, diagonal = _blocks(tile, shape, warpgroup, spec)
            pipeline.release(rings.mailbox, q_index)
            if spec.gathers:
                gathered.fetch(q, tile, rings, warpgroup, spec)
        else:
            queries = _queries(
                tile, diagonal, rings, q_index, shape, scores.scale, outputs.q_rows, scales, warpgroup, spec
            )
            context = TileContext(queries, scores, blocks, rings, shape, scales, staging)
            sums, weights, kv_index = mainloop(context, sums, weights, kv_index, warpgroup, spec)

            # The next tile is looked up while the last P x V runs.
            p, v = softmax.operand(weights, spec), pipeline.peek(rings.v, kv_index - 1)
            pending = mma.start_values(sums, p, v, scales, spec)
            tile = scheduler.read(pipeline.wait(rings.mailbox, q_index + 1))
            blocks, diagonal = _blocks(tile, shape, warpgroup, spec)
            sums = mma.finish_values(sums, pending, spec)
            pipeline.release(rings.v, kv_index - 1)
            if spec.gathers:  # it arrives during the epilogue
                gathered.fetch(q, tile, rings, warpgroup, spec)

            # Read a second time, so that it has held no registers meanwhile.
            finished = scheduler.read(pipeline.peek(rings.mailbox, q_index))
            pipeline.release(rings.mailbox, q_index)
            epilogue.finish(sums, finished, shape, scores, outputs, staging, scales, warpgroup, spec)
        q_index += 1
    tma.store_wait(0)
    if spec.gathers:
        gathered.await_fetch()


@gluon.jit
def _pass_on(rings: Rings, q_index: gl.tensor, kv_index: gl.tensor, blocks: Blocks, spec: gl.constexpr) -> gl.tensor:
    """For a tile in which the first warpgroup has no row. It frees each buffer as it fills, and gives up its turns."""
    for block in range(blocks.first, blocks.stop):
        pipeline.wait(rings.k, kv_index)
        pipeline.release(rings.k, kv_index)
        if block > blocks.first:
            mma.wait_turn(0, spec)
            mma.pass_turn(0, spec)
        pipeline.wait(rings.v, kv_index)
        pipeline.release(rings.v, kv_index)
        kv_index += 1
    if spec.gathers:
        gathered.await_fetch()
    else:
        pipeline.wait(rings.q, q_index * spec.warpgroups)
        pipeline.release(rings.q, q_index * spec.warpgroups)
    return kv_index


@gluon.jit
def _blocks(tile: Tile, shape: Shape, warpgroup: gl.constexpr, spec: gl.constexpr) -> tuple[Blocks, gl.tensor]:
    """The tile's blocks, those of them that this warpgroup sees whole, and the key on its first row's diagonal."""
    row = tile.row + warpgroup * 64
    first, stop = scheduler.loaded_blocks(tile, shape, spec)
    seen = scheduler.visible_blocks(tile, shape, row, 64, spec)
    whole_first, whole_stop = ptx.uniform(max(seen.whole_first, first)), ptx.uniform(seen.whole_stop)
    blocks = Blocks(ptx.uniform(first), ptx.uniform(stop), whole_first, whole_stop)
    return blocks, ptx.uniform(scheduler.token_of(row, spec) + tile.k_len - tile.q_len)


@gluon.jit
def _queries(
    tile: Tile,
    diagonal: gl.tensor,
    rings: Rings,
    q_index: gl.tensor,
    shape: Shape,
    scale: gl.tensor,
    q_rows: gl.tensor,
    scales: Scales,
    warpgroup: gl.constexpr,
    spec: gl.constexpr,
) -> Queries:
    q, phase = rings.q.buffers.index(warpgroup), diagonal * 0
    if scales.qk is not None:
        scale *= load_factor(scales.qk, tile.kv_head, scales.period)
    if spec.gathers:
        phase = ptx.uniform(max(tile.row + warpgroup * 64, 0) % spec.packed_heads)
        gathered.await_fetch()
    else:
        pipeline.wait(rings.q, q_index * spec.warpgroups + warpgroup)
    if spec.qk8:
        rows: gl.constexpr = gl.SliceLayout(1, softmax.mma_layout(spec.block_k, True))
        if spec.rotates_q:
            q, q_scale = fp8.round_q(q, scales.rotation, rings.k.buffers.dtype, not spec.fp8)
        else:
            offsets, exists = epilogue.row_offsets(tile, shape, q_rows, rows, warpgroup, spec)
            q_scale = gl.load(scales.q + offsets, mask=exists, other=0.0)
        scale = gl.convert_layout(q_scale, rows, assert_trivial=True)[:, None] * scale
    tail = rings.q_tail.buffers.index(warpgroup) if spec.tail else q
    return Queries(q, tail, scale, diagonal, phase, ptx.uniform(tile.k_len), ptx.uniform(tile.k_scales))
