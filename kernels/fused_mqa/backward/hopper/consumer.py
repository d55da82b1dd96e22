"""A warpgroup that holds dK and dV for 64 keys, and makes the dQ of every second step.

Scores are computed transposed, keys by queries, so that the weights feed dV and dK from registers. dQ needs both
warpgroups' dS. Its owner makes it one step late, so neither waits for the other, and while one weighs its scores the
tensor cores work for the other.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fused_mqa.backward.hopper import jobs, sums
from fused_mqa.backward.hopper.buffers import (
    OUTBOX_FREE,
    OUTBOX_FULL,
    SCORES_FREE,
    SCORES_FULL,
    Buffers,
    outbox_start,
    outboxes,
    phase_of,
)
from fused_mqa.backward.hopper.jobs import Job
from fused_mqa.backward.hopper.weights import Logits, weigh
from fused_mqa.backward.preprocess import TILE
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import SPARES_REGISTERS

_STRIP = gl.constexpr(64)


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def consume(
    buffers: Buffers, logits: Logits, gain: gl.tensor, k_sums: gl.tensor, v_sums: gl.tensor, half: gl.constexpr,
    spec: gl.constexpr,
) -> None:  # fmt: skip
    dim: gl.constexpr = buffers.v.shape[2]
    done = gl.to_tensor(0).to(gl.uint32)
    step, job = done, jobs.read(pipeline.wait(buffers.jobs, done))
    while tl.condition(job.steps >= 0, disable_licm=True):
        pipeline.release(buffers.jobs, done)
        d_k, d_v = gl.zeros([TILE, dim], gl.float32, _layout(dim)), gl.zeros([TILE, dim], gl.float32, _layout(dim))
        for each in gl.static_range(2):
            pipeline.wait(buffers.k, 2 * done + each)
        k = _strips(buffers.k.buffers.index(half), dim == _STRIP or (SPARES_REGISTERS and logits.scores.cap is None))
        v = _strips(buffers.v.index(half), dim == _STRIP)
        for n in tl.range(job.steps, disable_licm=True):
            d_k, d_v = _step(buffers, job, jobs.tile_of(job, n, spec), step, k, v, d_k, d_v, logits, half, spec)
            if (n > 0) & (step & 1 != half):
                _query_gradient(buffers, step - 1, half)
            step += 1
        if (job.steps > 0) & (step & 1 != half):
            _query_gradient(buffers, step - 1, half)
        for each in gl.static_range(2):
            pipeline.release(buffers.k, 2 * done + each)
        sums.deliver(k_sums, job.k_tiles + half, d_k * gain)
        sums.deliver(v_sums, job.k_tiles + half, d_v)
        done += 1
        job = jobs.read(pipeline.wait(buffers.jobs, done))


@gluon.jit
def _strips(rows: gl.shared_memory_descriptor, has_room: gl.constexpr) -> gl.tuple:
    """Shared memory's bandwidth limits the kernel, so the first columns move to registers where those have room."""
    strips: gl.tuple = (rows,)
    if has_room:
        strips = (rows.slice(0, _STRIP, 1).load(gl.DotOperandLayout(0, _layout(TILE), 2)),)
        if rows.shape[1] > _STRIP:
            strips += (rows.slice(_STRIP, _STRIP, 1),)
    return strips


@gluon.jit
def _by_transposed(strips: gl.tuple, x: gl.shared_memory_descriptor) -> gl.tensor:
    width: gl.constexpr = x.shape[1] // len(strips)
    product = gl.zeros([TILE, TILE], gl.float32, _layout(TILE))
    for i in gl.static_range(len(strips)):
        columns = x.slice(i * width, width, 1).permute((1, 0))
        product = warpgroup_mma(strips[i], columns, product, use_acc=i > 0, is_async=True)
    return product


@gluon.jit
def _add_product(x: gl.tensor, rows: gl.shared_memory_descriptor, total: gl.tensor) -> gl.tensor:
    operand = gl.convert_layout(x, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(operand, rows, total, is_async=True)


@gluon.jit
def _step(
    buffers: Buffers, job: Job, tile: gl.tensor, step: gl.tensor, k: gl.tuple, v: gl.tuple, d_k: gl.tensor,
    d_v: gl.tensor, logits: Logits, half: gl.constexpr, spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    by_query: gl.constexpr = gl.SliceLayout(0, _layout(TILE))
    q, stage, owner = pipeline.wait(buffers.q, step), pipeline.slot_of(buffers.q, step), (step & 1).to(gl.int32)
    d_out = buffers.d_out.index(stage)
    scores, d_weights = _by_transposed(k, q), _by_transposed(v, d_out)

    lse = buffers.stats.index(2 * stage).load(by_query)[None, :]
    is_masked = (tile < job.whole_first) | (tile >= job.whole_stop)
    corner = job.first_key + half * TILE, job.diagonal + tile * TILE, job.k_len
    scores = warpgroup_mma_wait(1, deps=[scores])
    weights, slope = weigh(scores, lse, is_masked, *corner, logits, spec.mask)
    is_crowded: gl.constexpr = len(k) > 1  # the weights then have no room in both precisions
    if not is_crowded:
        v_pending = _add_product(ptx.narrow(weights, q.dtype), d_out, d_v)

    mean = buffers.stats.index(2 * stage + 1).load(by_query)[None, :]
    d_weights = warpgroup_mma_wait(0 if is_crowded else 1, deps=[d_weights])
    d_scores = ptx.narrow(weights * slope * (d_weights - mean), q.dtype)
    if is_crowded:
        v_pending = _add_product(ptx.narrow(weights, q.dtype), d_out, d_v)
    k_pending = _add_product(d_scores, q, d_k)

    ptx.raw_wait(SCORES_FREE + owner, phase_of(step) ^ 1)
    buffers.d_scores.index(2 * owner + half).store(d_scores)
    fence_async_shared()
    ptx.raw_arrive(SCORES_FULL + owner, True)
    d_v, d_k = warpgroup_mma_wait(0, deps=[v_pending, k_pending])
    pipeline.release(buffers.q, step)
    return d_k, d_v


@gluon.jit
def _query_gradient(buffers: Buffers, step: gl.tensor, owner: gl.constexpr) -> None:
    dim: gl.constexpr = buffers.v.shape[2]
    ptx.raw_wait(SCORES_FULL + owner, phase_of(step))
    d_q = gl.zeros([TILE, dim], gl.float32, _layout(dim))
    for half in gl.static_range(2):
        d_scores = buffers.d_scores.index(2 * owner + half).permute((1, 0))
        d_q = warpgroup_mma(d_scores, buffers.k.buffers.index(half), d_q, use_acc=half > 0, is_async=True)
    # An outbox's first user finds it free without a word from an adder.
    ptx.raw_wait(OUTBOX_FREE + owner, phase_of(step) ^ (1 if owner < outboxes(dim) else 0))
    d_q = warpgroup_mma_wait(0, deps=[d_q])
    ptx.raw_arrive(SCORES_FREE + owner, True)
    ptx.fill_outbox(sums.places(d_q) + outbox_start(owner, dim), d_q)
    fence_async_shared()
    ptx.raw_arrive(OUTBOX_FULL + owner, True)
