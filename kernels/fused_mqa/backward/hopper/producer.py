"""The warp that takes jobs and feeds their operands to shared memory through TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fused_mqa.backward.hopper import jobs
from fused_mqa.backward.hopper.buffers import Buffers
from fused_mqa.backward.hopper.jobs import Place, Schedule
from fused_mqa.backward.hopper.weights import Logits
from fused_mqa.backward.preprocess import TILE
from fused_mqa.common.sequences import Batch, Span
from fused_mqa.sm90 import boxes, mailbox, pipeline, ptx
from fused_mqa.sm90.boxes import Boxes
from fused_mqa.sm90.compat import tma_load


class Sources(NamedTuple):
    q: Boxes
    k: Boxes
    v: Boxes
    d_out: Boxes
    stats: tma.tensor_descriptor


@gluon.jit
def produce(
    sources: Sources, buffers: Buffers, batch: Batch, schedule: Schedule, logits: Logits, group: gl.tensor,
    tickets: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    done = gl.to_tensor(0).to(gl.uint32)
    step, ticket = done, ptx.uniform(ptx.take_ticket(tickets))
    while ticket < schedule.heads * schedule.k_slots:
        job, place = jobs.locate(ticket, batch, schedule, logits, spec)
        if job.first_key < job.k_len:
            mailbox.post(buffers.jobs, done, job)
            # The first queries go before K and V, whose buffers are free only once the previous job has ended.
            if job.steps > 0:
                _load_queries(sources, buffers, step, place, job.q_tiles, job.start)
            _load_keys(sources, buffers, done, place.keys, job.first_key, place.head // group)
            for n in range(1, job.steps):
                _load_queries(sources, buffers, step + n, place, job.q_tiles, jobs.tile_of(job, n, spec))
            done, step = done + 1, step + job.steps
        ticket = ptx.uniform(ptx.take_ticket(tickets))
    mailbox.post(buffers.jobs, done, (ticket * 0 - 1,))


@gluon.jit
def _load_keys(
    sources: Sources, buffers: Buffers, done: gl.tensor, keys: Span, first: gl.tensor, head: gl.tensor
) -> None:
    for half in gl.static_range(2):
        buffer, full = pipeline.claim(buffers.k, 2 * done + half)
        rows = keys.entry, keys.start + first + half * TILE, keys.start + keys.length, head
        boxes.load(sources.k, *rows, buffer, full)
        boxes.load(sources.v, *rows, buffers.v.index(half), full)


@gluon.jit
def _load_queries(
    sources: Sources, buffers: Buffers, step: gl.tensor, place: Place, q_tiles: gl.tensor, tile: gl.tensor
) -> None:
    buffer, full = pipeline.claim(buffers.q, step)
    stage = pipeline.slot_of(buffers.q, step)
    load_tile(sources, place, q_tiles, tile, buffer, buffers.d_out.index(stage), buffers.stats, stage, full)


@gluon.jit
def load_tile(
    sources: Sources, place: Place, q_tiles: gl.tensor, tile: gl.tensor, q: gl.shared_memory_descriptor,
    d_out: gl.shared_memory_descriptor, stats: gl.shared_memory_descriptor, stage: gl.tensor,
    full: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Three arrivals on `full`: Q, dO, and two rows of `stats`."""
    span = place.queries
    rows = span.entry, span.start + tile * TILE, span.start + span.length, place.head
    boxes.load(sources.q, *rows, q, full)
    boxes.load(sources.d_out, *rows, d_out, full)
    mbarrier.expect(full, 2 * sources.stats.block_type.nbytes)
    for i in gl.static_range(2):
        tma_load(sources.stats, [(2 * (q_tiles + tile) + i) * TILE], full, stats.index(2 * stage + i))
