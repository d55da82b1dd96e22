"""The backward kernel over head_dim 128, where a thread block has 64 keys and one query head, and no roles.

dK and dV would take all of one warpgroup's registers. So two take half the columns of every product, and trade the
weights through shared memory. That leaves none for an outbox: the warps add to dQ's sums themselves.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fused_mqa.backward.hopper import sums
from fused_mqa.backward.hopper.jobs import Place, Schedule, head_and_slot
from fused_mqa.backward.hopper.producer import Sources, load_tile
from fused_mqa.backward.hopper.weights import Logits, weigh
from fused_mqa.backward.preprocess import TILE, first_tile
from fused_mqa.common import rows, sequences
from fused_mqa.common.mask import Blocks, q_block_range
from fused_mqa.common.sequences import Batch, Span
from fused_mqa.sm90 import boxes, ptx
from fused_mqa.sm90.compat import barrier


class _Stages(NamedTuple):
    """Two of each, and a third barrier for K and V."""

    q: gl.shared_memory_descriptor
    d_out: gl.shared_memory_descriptor
    stats: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _uniform_span(x: Span) -> Span:
    return Span(ptx.uniform(x.entry), ptx.uniform(x.start), ptx.uniform(x.length))


@gluon.jit
def _uniform_blocks(x: Blocks) -> Blocks:
    return Blocks(ptx.uniform(x.first), ptx.uniform(x.stop), ptx.uniform(x.whole_first), ptx.uniform(x.whole_stop))


@gluon.jit
def _fetch(sources: Sources, stages: _Stages, place: Place, q_tiles: gl.tensor, tile: gl.tensor, at: gl.tensor) -> None:
    buffers = stages.q.index(at), stages.d_out.index(at), stages.stats, at, stages.full.index(at)
    load_tile(sources, place, q_tiles, tile, *buffers)


@gluon.jit
def wide_blocks(
    sources: Sources, batch: Batch, schedule: Schedule, logits: Logits, group: gl.tensor, gain: gl.tensor,
    q_sums: gl.tensor, k_sums: gl.tensor, v_sums: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """Without `q_sums`, dQ is left out."""
    head, slot = head_and_slot(gl.program_id(0), schedule.section, schedule.k_slots)
    sequence, keys, first, _ = rows.piece(batch, slot, TILE, False)
    if first < keys.length:
        span = sequences.queries(batch, sequence)
        seen = q_block_range(first, TILE, span.length, keys.length, logits.left, logits.right, spec.mask, TILE)
        place = Place(_uniform_span(span), _uniform_span(keys), ptx.uniform(head))
        q_tiles = ptx.uniform(first_tile(batch, sequence, head, schedule.q_slots))
        k_tile = ptx.uniform(head // schedule.per_sum * schedule.k_slots + slot)
        walk = place, ptx.uniform(first), _uniform_blocks(seen), q_tiles
        d_k, d_v = _walk(sources, *walk, logits, group, q_sums, spec)
        sums.deliver(k_sums, k_tile, d_k * gain)
        sums.deliver(v_sums, k_tile, d_v)


@gluon.jit
def _walk(
    sources: Sources, place: Place, first: gl.tensor, seen: Blocks, q_tiles: gl.tensor, logits: Logits,
    group: gl.tensor, q_sums: gl.tensor, spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    box, keys = sources.k.descriptor, place.keys
    dim: gl.constexpr = box.block_type.shape[4]
    by_query: gl.constexpr = gl.SliceLayout(0, _layout(TILE))
    k, v = boxes.allocate(1, box).index(0), boxes.allocate(1, box).index(0)
    traded_weights = boxes.matrices(1, TILE, TILE, box.dtype).index(0)
    traded_scores = boxes.matrices(1, TILE, TILE, box.dtype).index(0)
    stages = _Stages(
        boxes.allocate(2, box),
        boxes.allocate(2, box),
        gl.allocate_shared_memory(gl.float32, [4, TILE], sources.stats.layout),
        gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout()),
    )
    for i in gl.static_range(3):
        mbarrier.init(stages.full.index(i), count=3 if i < 2 else 2)
    fence_async_shared()
    barrier()
    block = keys.entry, keys.start + first, keys.start + keys.length, place.head // group
    boxes.load(sources.k, *block, k, stages.full.index(2))
    boxes.load(sources.v, *block, v, stages.full.index(2))
    if seen.stop > seen.first:
        _fetch(sources, stages, place, q_tiles, seen.stop - 1, 0)
    mbarrier.wait(stages.full.index(2), 0)
    mbarrier.wait(stages.full.index(0), 0, pred=seen.stop > seen.first)

    zeros = gl.zeros([TILE, dim], gl.float32, _layout(dim))
    d_k, d_v, unused = zeros, zeros, gl.zeros([TILE, TILE], gl.float32, _layout(TILE))
    for n in tl.range(seen.stop - seen.first, disable_licm=True):
        tile, stage = seen.stop - 1 - n, n & 1
        q, d_out = stages.q.index(stage), stages.d_out.index(stage)
        scores = warpgroup_mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)
        d_weights = warpgroup_mma(v, d_out.permute((1, 0)), unused, use_acc=False, is_async=True)

        lse = stages.stats.index(2 * stage).load(by_query)[None, :]
        is_masked = (tile < seen.whole_first) | (tile >= seen.whole_stop)
        corner = first, tile * TILE + keys.length - place.queries.length, keys.length
        scores = warpgroup_mma_wait(1, deps=[scores])
        weights, slope = weigh(scores, lse, is_masked, *corner, logits, spec.mask)
        traded_weights.store(ptx.narrow(weights, box.dtype))

        mean = stages.stats.index(2 * stage + 1).load(by_query)[None, :]
        traded_scores.store(ptx.narrow(weights * slope * (warpgroup_mma_wait(0, deps=[d_weights]) - mean), box.dtype))
        fence_async_shared()
        barrier()  # past it, every warp has finished the step before this one
        if q_sums is not None:
            d_q = warpgroup_mma(traded_scores.permute((1, 0)), k, zeros, use_acc=False, is_async=True)
        v_pending = warpgroup_mma(traded_weights, d_out, d_v, is_async=True)
        k_pending = warpgroup_mma(traded_scores, q, d_k, is_async=True)
        if tile > seen.first:
            _fetch(sources, stages, place, q_tiles, tile - 1, 1 - stage)
        if q_sums is not None:
            sums.deliver(q_sums, q_tiles + tile, warpgroup_mma_wait(2, deps=[d_q]))
        # Its branch also keeps ptxas from hoisting the wait below over the additions.
        mbarrier.wait(stages.full.index(1 - stage), ((n + 1) & 2 != 0).to(gl.int32), pred=tile > seen.first)
        d_v, d_k = warpgroup_mma_wait(0, deps=[v_pending, k_pending])
        barrier()  # what was traded has been read
    return d_k, d_v
