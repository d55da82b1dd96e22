"""A warp that adds the dQ of every second step to its sums in global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.backward.hopper import jobs
from fused_mqa.backward.hopper.buffers import OUTBOX_FREE, OUTBOX_FULL, Buffers, outbox_start, outboxes, phase_of
from fused_mqa.backward.hopper.jobs import KEYS
from fused_mqa.backward.preprocess import TILE
from fused_mqa.sm90 import pipeline, ptx


@gluon.jit
def add(buffers: Buffers, q_sums: gl.tensor, turns: gl.tensor, owner: gl.constexpr, spec: gl.constexpr) -> None:
    """In order, a tile's word of `turns` is the block that last added to it, counted from 1. The first one stores."""
    dim: gl.constexpr = buffers.v.shape[2]
    floats: gl.constexpr = TILE * dim
    done = gl.to_tensor(0).to(gl.uint32)
    step, job = done, jobs.read(pipeline.wait(buffers.jobs, done))
    while job.steps >= 0:
        pipeline.release(buffers.jobs, done)
        block = job.first_key // KEYS + 1
        for n in range(((step ^ owner) & 1).to(gl.int32), job.steps, 2):
            tile = jobs.tile_of(job, n, spec)
            at, adds = job.q_tiles + tile, True
            if spec.ordered:
                adds = (tile >= job.led_first) & (tile < job.led_stop)
                if adds:
                    ptx.await_word(turns + at, block + 1)
            ptx.raw_wait(OUTBOX_FULL + owner, phase_of(step + n))
            ptx.send_outbox(q_sums + at.to(gl.int64) * floats, outbox_start(owner, dim), floats, adds)
            ptx.raw_arrive(OUTBOX_FREE + (owner + outboxes(dim)) % 2, True)
            if spec.ordered:
                ptx.publish(turns + at, block)
        done, step = done + 1, step + job.steps
        job = jobs.read(pipeline.wait(buffers.jobs, done))
