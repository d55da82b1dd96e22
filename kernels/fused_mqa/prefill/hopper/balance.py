"""How a step's work is spread over the SMs: which keys are split, and how many SMs work at the front of the `worklist`.

A *stream* is a request of one tile for each head set, in a step that also has longer ones. All others count as chunks.
Each kind can be split in 16 ways, and the pair of ways that `costs` finds quickest is taken.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.prefill.hopper.costs import Totals, in_rounds, step_time, typical
from fused_mqa.prefill.hopper.load import Load, Step, load_of

_WAYS = tl.constexpr(16)
_WEIGHED = tl.constexpr(512)  # requests, whose ways fit the registers
# The memory delivers blocks for this share of the SMs to work at full speed. Over e4m3, the widener is slower.
_MEMORY_SHARE, _WIDENED_SHARE = tl.constexpr(0.5), tl.constexpr(0.9)
# How fast a stream reads while the memory keeps up.
_STREAM_SPEED = tl.constexpr(0.9)


class Limits(NamedTuple):
    sms: tl.tensor
    room: tl.tensor
    """For so many rows of partial results."""
    most_splits: tl.tensor


class Choice(NamedTuple):
    has_streams: tl.tensor
    span: tl.tensor
    """The most blocks in a tile of a chunk, and of a stream."""
    stream_span: tl.tensor


@triton.jit
def choose(step: Step, load: Load, limits: Limits, spec: tl.constexpr, costs: tl.constexpr) -> Choice:
    """`load` is that of all the requests."""
    has_streams = (tl.max(load.slots) > 1) & (tl.max((load.slots == 1).to(tl.int32)) > 0)
    spans, chunks = _ways(step, load, has_streams, limits, spec, costs, False)
    stream_spans, streams = _ways(step, load, has_streams, limits, spec, costs, True)
    chunks, streams = _along(chunks, 0), _along(streams, 1)
    blocks_read = step.kv_heads * tl.sum(tl.where(load.slots > 0, load.most, 0))
    time = step_time(chunks, streams, blocks_read, limits.sms, costs)
    time = tl.where(chunks.partial_rows + streams.partial_rows <= limits.room, time, float("inf"))
    best, way = tl.argmin(time.reshape(_WAYS * _WAYS), 0), tl.arange(0, _WAYS)
    span = tl.sum(tl.where(way == best // _WAYS, spans, 0))
    return Choice(has_streams, span, tl.sum(tl.where(way == best % _WAYS, stream_spans, 0)))


@triton.jit
def _ways(
    step: Step, load: Load, has_streams: tl.tensor, limits: Limits, spec: tl.constexpr, costs: tl.constexpr,
    STREAMS: tl.constexpr,
) -> tuple[tl.tensor, Totals]:  # fmt: skip
    """For each way to split the chunks, or the streams: the most blocks in a tile, and what the tiles add up to."""
    most = tl.where(_is_stream(has_streams, load) == STREAMS, load.most * (load.slots > 0), 0)
    longest, tall = tl.max(most), tl.max(tl.where(load.is_tall, most, 0))
    spans = _spans(longest, tl.sum(load.tiles * most), limits)
    slowest = tl.maximum(
        tl.where(longest > 0, spans * costs.block + costs.tile, 0),
        tl.where(tall > 0, tl.minimum(spans, tall) * costs.tall_block + costs.tall_tile, 0),
    )
    count, work, squares, partial_rows = spans * 0, spans * 0, spans * 0, spans * 0
    for first in range(0, tl.where(longest > 0, step.batch.count, 0), _WEIGHED):
        some = load if load.most.shape[0] <= _WEIGHED else load_of(step, first + tl.arange(0, _WEIGHED), spec)
        is_member = (_is_stream(has_streams, some) == STREAMS).to(tl.float32)
        splits = _splits(some.most[:, None], spans[None, :])
        each = (some.mean * tl.where(some.is_tall, costs.tall_block, costs.block))[:, None] / splits
        each += tl.where(some.is_tall, costs.tall_tile, costs.tile)[:, None]
        tiles = (some.tiles * is_member)[:, None] * splits
        count += tl.sum(tiles, 0)
        work += tl.sum(tiles * each, 0)
        squares += tl.sum(tiles * each * each, 0)
        partial_rows += tl.sum(tl.where(splits > 1, (some.rows * is_member)[:, None] * splits, 0), 0)
    return spans, Totals(count, work, squares, slowest, _splits(longest, spans), partial_rows)


@triton.jit
def _spans(longest: tl.tensor, blocks: tl.tensor, limits: Limits) -> tl.tensor:
    """Eight ways cut the longest tile into 1 to 8 parts.

    The others rise in equal ratios until the tiles fill one round, or more parts would cost the merge too much.
    """
    way, filling = tl.arange(0, _WAYS), longest * limits.sms / tl.maximum(blocks, 1.0)
    top = tl.maximum(tl.minimum(filling, 2 * tl.sqrt(longest)), 16.0)
    parts = tl.where(way < 8, way + 1.0, tl.floor(8 * tl.exp2(tl.log2(top / 8) * (way - 7) / 8) + 0.5))
    return _splits(longest, tl.minimum(parts, limits.most_splits))


@triton.jit
def _is_stream(has_streams: tl.tensor, load: Load) -> tl.tensor:
    return has_streams & (load.slots == 1)


@triton.jit
def _along(x: Totals, axis: tl.constexpr) -> Totals:
    other: tl.constexpr = 1 - axis
    return Totals(
        tl.expand_dims(x.count, other), tl.expand_dims(x.work, other), tl.expand_dims(x.squares, other),
        tl.expand_dims(x.slowest, other), tl.expand_dims(x.parts, other), tl.expand_dims(x.partial_rows, other),
    )  # fmt: skip


@triton.jit
def apply(choice: Choice, load: Load) -> tuple[tl.tensor, tl.tensor]:
    """Each request's splits, and its rank in the list: its tiles' blocks, negative if it is taken from the back."""
    is_stream = _is_stream(choice.has_streams, load)
    splits = _splits(load.most, tl.where(is_stream, choice.stream_span, choice.span))
    return splits.to(tl.int32), tl.where(is_stream, -1, 1) * _splits(load.most, splits)


@triton.jit
def front_blocks(load: Load, splits: tl.tensor, ranks: tl.tensor, sms: tl.tensor, WIDENS: tl.constexpr) -> tl.tensor:
    """Enough for the chunks to end with the streams.

    Times count in that of a tile over one block. A change of tiles takes as long, and so does a partial result.
    """
    bandwidth = sms * (_WIDENED_SHARE if WIDENS else _MEMORY_SHARE)
    streamed = tl.sum(tl.where(ranks < 0, load.tiles * load.most, 0))
    count, each = tl.where(ranks < 0, 0, load.tiles * splits), load.mean / splits + tl.where(splits > 1, 2, 1)
    work, blocks = tl.sum(count * each), tl.ceil((tl.arange(0, 128) + 1) * (sms / 128))
    chunks = in_rounds(work, typical(work, tl.sum(count * each * each)), tl.max(ranks) + 1, blocks)
    left_over = tl.maximum(streamed - chunks * tl.minimum((sms - blocks) * _STREAM_SPEED, bandwidth), 0)
    # Of choices that are about as good, the one with the most blocks shares the chunks' keys best in the L2.
    return tl.cdiv((tl.argmin((chunks + left_over / bandwidth) * (1 - blocks * 1e-4), 0) + 1) * sms, 128)


@triton.jit
def _splits(most: tl.tensor, span: tl.tensor) -> tl.tensor:
    """`most / span`, rounded up, for whole numbers. The half keeps the division's error from mattering."""
    return tl.maximum(tl.ceil((most - 0.5) / span), 1.0)
