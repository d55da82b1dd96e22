"""How a step's work is spread over the SMs: which keys are split, and how many SMs work at the front of the `worklist`.

Each choice is weighed by when the last SM would finish. Times count in that of one tile over one block of keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# To change tiles, to store a partial result, to launch the merge, and for each part that it adds up,
# beside blocks of 128 keys.
_TILE_COST, _PARTIAL_COST, _MERGE_COST, _PART_COST = map(tl.constexpr, (1.0, 1.0, 1.5, 0.08))
# The memory delivers blocks for this share of the SMs to work at full speed. Over e4m3, the widener is slower.
_MEMORY_SHARE, _WIDENED_SHARE = tl.constexpr(0.5), tl.constexpr(0.9)
# How fast a request of one tile reads while the memory keeps up.
_STREAM_SPEED = tl.constexpr(0.9)
# Beside chunks, no such tile should last for more than this share of the step.
_TAIL_SHARE, _LEAST_SPAN = tl.constexpr(1 / 12), tl.constexpr(8.0)


class Load(NamedTuple):
    """Of each request, before it is split."""

    slots: tl.tensor
    """The tiles of one head set."""
    tiles: tl.tensor
    rows: tl.tensor
    most: tl.tensor
    """The blocks of its longest tile."""
    mean: tl.tensor


class Choice(NamedTuple):
    has_both: tl.tensor
    """Whether there are chunks and also requests of one tile. If not, everything counts as a chunk."""
    span: tl.tensor
    """The most blocks in a tile of a chunk, and of another request."""
    stream_span: tl.tensor
    front_blocks: tl.tensor


@triton.jit
def choose(load: Load, sms: tl.tensor, room: tl.tensor, most_splits: tl.tensor, spec: tl.constexpr) -> Choice:
    """There is `room` for so many rows of partial results."""
    SCALE: tl.constexpr = 128 / spec.block_k
    has_both = (tl.max(load.slots) > 1) & (tl.max((load.slots == 1).to(tl.int32)) > 0)
    streams, bandwidth = has_both & (load.slots == 1), sms * (_WIDENED_SHARE if spec.e4m3_stages > 0 else _MEMORY_SHARE)
    tiles, most = tl.where(streams, 0, load.tiles).to(tl.float32), tl.where(streams, 1.0, load.most)
    streamed, chunked = tl.sum(tl.where(streams, load.tiles * load.most, 0)), tl.sum(tiles * most)
    least_time = tl.maximum(streamed / bandwidth, (streamed + chunked) / sms)

    # Eight ways cut the longest tile into 1 to 8 parts. The others aim at one round of tiles, or two, with some slack.
    longest, way = tl.max(most), tl.arange(0, 16)
    share = tl.maximum(chunked / sms, tl.sqrt(SCALE * _PART_COST * longest))  # less costs the merge more than it saves
    even = share * (1 + 0.07 * (way % 4) * (way % 4)) / (1 + way // 12)
    span = tl.ceil(tl.maximum(tl.where(way < 8, longest / (way + 1), even), longest / most_splits) - 0.01)
    splits = _splits(most[None, :], span[:, None])
    each = load.mean[None, :] / splits + SCALE * tl.where(splits > 1, _TILE_COST + _PARTIAL_COST, _TILE_COST)
    work = tl.sum(tiles[None, :] * splits * each, 1)
    typical = tl.maximum(tl.sum(tiles[None, :] * splits * each * each, 1), 1.0) / tl.maximum(work, 1.0)
    partials = tl.sum(tl.where(splits > 1, load.rows[None, :] * splits, 0), 1)
    parts = _splits(longest, span)
    slowest = tl.ceil(longest / parts) + SCALE * _TILE_COST
    time = tl.maximum(_in_rounds(work, typical, slowest, sms), least_time * has_both)
    time += tl.where(partials > 0, SCALE * (_MERGE_COST + _PART_COST * parts) + partials / (128 * sms), 0)
    # Room is kept to split any request of one tile that would outlast the whole step.
    longest_span = tl.ceil(tl.maximum(least_time + _LEAST_SPAN, tl.max(load.most) / most_splits))
    kept = _partial_rows(streams, load, longest_span)
    is_best = way == tl.argmin(tl.where(partials + kept <= room, time, float("inf")), 0)

    stream_span, front = tl.maximum(least_time * _TAIL_SHARE, _LEAST_SPAN), sms
    if has_both:
        stream_span = tl.maximum(stream_span, tl.max(load.most) / most_splits)
        # Longer tiles are better than a second round of a few.
        spans = stream_span + least_time * way / 16
        counts = tl.sum(
            tl.where(streams[None, :], load.tiles[None, :] * _splits(load.most[None, :], spans[:, None]), 0), 1
        )
        fits = counts + _picked(tl.sum(tiles[None, :] * splits, 1), is_best) <= sms
        stream_span += least_time * (tl.min(tl.where(fits, way, 16)) % 16) / 16
        has_room = _partial_rows(streams, load, stream_span) + _picked(partials, is_best) <= room
        stream_span = tl.where(has_room, tl.ceil(stream_span), tl.where(kept <= room, longest_span, 1e30))
        blocks = tl.ceil((tl.arange(0, 128) + 1) * (sms / 128))
        chunks = _in_rounds(_picked(work, is_best), _picked(typical, is_best), _picked(slowest, is_best), blocks)
        left_over = tl.maximum(streamed - chunks * tl.minimum((sms - blocks) * _STREAM_SPEED, bandwidth), 0)
        # Of choices that are about as good, the one with the most blocks shares the chunks' keys best in the L2.
        front = tl.cdiv((tl.argmin((chunks + left_over / bandwidth) * (1 - blocks * 1e-4), 0) + 1) * sms, 128)
    return Choice(has_both, _picked(span, is_best), stream_span, front)


@triton.jit
def _partial_rows(streams: tl.tensor, load: Load, span: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(streams & (load.most > span), load.rows * _splits(load.most, span), 0))


@triton.jit
def apply(choice: Choice, load: Load) -> tuple[tl.tensor, tl.tensor]:
    """Each request's splits, and its rank in the list: its tiles' blocks, negative if it is taken from the back."""
    streams = choice.has_both & (load.slots == 1)
    splits = _splits(load.most, tl.where(streams, choice.stream_span, choice.span))
    return splits.to(tl.int32), tl.where(streams, -1, 1) * _splits(load.most, splits)


@triton.jit
def _splits(most: tl.tensor, span: tl.tensor) -> tl.tensor:
    """`most / span`, rounded up, for whole numbers. The half keeps the division's error from mattering."""
    return tl.maximum(tl.ceil((most - 0.5) / span), 1.0)


@triton.jit
def _in_rounds(work: tl.tensor, typical: tl.tensor, slowest: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Tiles of one length run in rounds. Unequal ones fill each other's gaps, as their weighted mean allows for."""
    return tl.maximum(tl.ceil(work / (blocks * typical) - 0.001) * typical, slowest)


@triton.jit
def _picked(x: tl.tensor, is_best: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_best, x, 0))
