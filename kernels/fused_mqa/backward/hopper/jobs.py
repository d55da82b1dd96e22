"""A job is one block of keys and one query head. Its steps are the tiles of queries that see those keys.

Jobs come in sections of heads whose queries fit the L2. Within a section:

| Additions to dQ | Blocks of keys                        | A job's tiles                                           |
|-----------------|---------------------------------------|---------------------------------------------------------|
| In any order    | First to last: if causal, the longest | Last to first, so that jobs read the same ones at once  |
| `ordered`       | Last to first, which is the order     | First to last, so that the job before is ahead          |

An ordered job waits only for one with an earlier ticket, which a running thread block holds. So none waits for ever.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.backward.hopper.weights import Logits
from fused_mqa.backward.preprocess import TILE, first_tile
from fused_mqa.common import rows, sequences
from fused_mqa.common.mask import q_block_range
from fused_mqa.common.sequences import Batch, Span
from fused_mqa.sm90 import mailbox, ptx

KEYS = gl.constexpr(128)


class Schedule(NamedTuple):
    heads: gl.tensor
    section: gl.tensor
    q_slots: gl.tensor
    k_slots: gl.tensor
    per_sum: gl.tensor
    """The query heads that add to one head of dK's and dV's sums."""


class Job(NamedTuple):
    steps: gl.tensor
    """Negative after the last job."""
    start: gl.tensor
    """The first step's tile, within its sequence."""
    whole_first: gl.tensor
    """From this tile and before the next, every query sees every key."""
    whole_stop: gl.tensor
    first_key: gl.tensor
    k_len: gl.tensor
    diagonal: gl.tensor
    """Of the sequence's first query."""
    k_tiles: gl.tensor
    """These two are where the block, and the sequence's queries, begin among the `sums`."""
    q_tiles: gl.tensor
    led_first: gl.tensor
    """From this tile and before the next, the following block of keys adds to dQ too."""
    led_stop: gl.tensor


class Place(NamedTuple):
    queries: Span
    keys: Span
    head: gl.tensor


@gluon.jit
def head_and_slot(ticket: gl.tensor, section: gl.tensor, k_slots: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return ticket // (section * k_slots) * section + ticket % section, ticket // section % k_slots


@gluon.jit
def locate(
    ticket: gl.tensor, batch: Batch, schedule: Schedule, logits: Logits, spec: gl.constexpr
) -> tuple[Job, Place]:
    head, slot = head_and_slot(ticket, schedule.section, schedule.k_slots)
    if spec.ordered:
        slot = schedule.k_slots - 1 - slot
    sequence, keys, first, _ = rows.piece(batch, slot, KEYS, False)
    queries = sequences.queries(batch, sequence)
    reach = queries.length, keys.length, logits.left, logits.right
    seen = q_block_range(first, KEYS, *reach, spec.mask, TILE)
    led = q_block_range(first + KEYS, KEYS, *reach, spec.mask, TILE)
    job = Job(
        seen.stop - seen.first, seen.first if spec.ordered else seen.stop - 1, seen.whole_first, seen.whole_stop,
        first, keys.length, keys.length - queries.length,
        (head // schedule.per_sum * schedule.k_slots + slot) * (KEYS // TILE),
        first_tile(batch, sequence, head, schedule.q_slots),
        led.first, gl.where(first + KEYS < keys.length, led.stop, 0),
    )  # fmt: skip
    return job, Place(queries, keys, head)


@gluon.jit
def tile_of(job: Job, step: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    return job.start + step if spec.ordered else job.start - step


@gluon.jit
def read(buffer: gl.shared_memory_descriptor) -> Job:
    x = mailbox.load(buffer)
    return Job(
        _field(x, 0), _field(x, 1), _field(x, 2), _field(x, 3), _field(x, 4), _field(x, 5), _field(x, 6), _field(x, 7),
        _field(x, 8), _field(x, 9), _field(x, 10),
    )  # fmt: skip


@gluon.jit
def _field(message: gl.tensor, i: gl.constexpr) -> gl.tensor:
    return ptx.uniform(mailbox.field(message, i))
