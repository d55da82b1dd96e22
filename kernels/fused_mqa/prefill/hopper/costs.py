"""How long a step's tiles take, in microseconds, for `balance` to compare ways of splitting their keys.

The constants are fitted to an H100's times for random steps in 16 bits and over e4m3, each split in many ways.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.prefill.hopper.tiling import PrefillSpec

# These pairs are for a tile that keeps one warpgroup busy, and for a tall one, which keeps two. All have 128 columns.
_BLOCK, _WIDENED_BLOCK = (0.53, 0.68), (0.87, 0.90)  # of 128 keys
_TILE = 1.3, 2.3  # besides its blocks
_FP8_SPEED, _INT8_SPEED = 1.8, 1.2  # as in prefill
_BYTES_PER_US = 3.26e6
# The merge: its launch, each part of the row that has most, and each partial value.
_MERGE, _PART, _VALUE = tl.constexpr(1.07), tl.constexpr(0.31), 2.0e-6
# In a step of several rounds, the SMs end unevenly by these shares of a typical tile and of the longest stream.
_UNEVEN, _STREAM_TAIL = tl.constexpr(0.26), tl.constexpr(0.1)


@dataclass(frozen=True)
class Costs:
    block: float
    tall_block: float
    tile: float
    tall_tile: float
    read: float
    """Of one block of K and V from memory, with all SMs reading."""
    partial_row: float


def costs_of(spec: PrefillSpec) -> Costs:
    width, widens = (spec.dim + spec.tail + spec.out_dim) / 2, spec.e4m3_stages > 0
    speed = _FP8_SPEED if spec.fp8 else _INT8_SPEED if spec.qk8 else 1.0
    size = spec.block_k / 128 * (width + 64) / (128 + 64) / speed  # the softmax is worth 64 columns
    block, tall_block = (size * x for x in (_WIDENED_BLOCK if widens else _BLOCK))
    tile, tall_tile = (spec.out_dim / 128 * x for x in _TILE)
    read = spec.stage_bytes() / (1 + widens) / _BYTES_PER_US
    return Costs(block, tall_block, tile, tall_tile, read, spec.out_dim * _VALUE)


class Totals(NamedTuple):
    """All the tiles of a step's chunks, or of its streams."""

    count: tl.tensor
    work: tl.tensor
    """The sum of their times."""
    squares: tl.tensor
    """The sum of their times' squares. Over `work`, that is the time of the tile that a typical moment is spent in."""
    slowest: tl.tensor
    parts: tl.tensor
    """The most that a request's keys are split into."""
    partial_rows: tl.tensor


@triton.jit
def step_time(
    chunks: Totals, streams: Totals, blocks_read: tl.tensor, sms: tl.tensor, costs: tl.constexpr
) -> tl.tensor:
    work, slowest = chunks.work + streams.work, tl.maximum(chunks.slowest, streams.slowest)
    mixed = work / sms + _UNEVEN * typical(work, chunks.squares + streams.squares) + _STREAM_TAIL * streams.slowest
    rounds = tl.maximum(mixed, in_rounds(chunks.work, typical(chunks.work, chunks.squares), slowest, sms))
    computing, reading = tl.where(chunks.count + streams.count <= sms, slowest, rounds), blocks_read * costs.read
    partial_rows = chunks.partial_rows + streams.partial_rows
    merging = _MERGE + _PART * tl.maximum(chunks.parts, streams.parts) + partial_rows * costs.partial_row
    # Computing and reading overlap, but not wholly.
    return tl.sqrt(computing * computing + reading * reading) + tl.where(partial_rows > 0, merging, 0.0)


@triton.jit
def typical(work: tl.tensor, squares: tl.tensor) -> tl.tensor:
    return tl.maximum(squares, 1e-3) / tl.maximum(work, 1e-3)


@triton.jit
def in_rounds(work: tl.tensor, each: tl.tensor, slowest: tl.tensor, sms: tl.tensor) -> tl.tensor:
    """Totals of one length run in rounds. Unequal ones fill each other's gaps, as their `typical` time allows for."""
    return tl.maximum(tl.ceil(work / (sms * each) - 0.001) * each, slowest)
