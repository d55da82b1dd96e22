"""The schedule alone, which the Gluon kernels share: every block is read once, and every partial result is found."""

import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from fused_mqa.call.features import Options, summary
from fused_mqa.call.values import UNBOUNDED
from fused_mqa.common.launcher import kernel
from fused_mqa.split import scheduler
from fused_mqa.split.arguments import Lengths, Sizes, SplitSpec

MOST_PIECES = tl.constexpr(64)


@triton.jit(do_not_specialize=["batch", "q_len", "q_rows", "workers", "far"])
def record(lengths, pieces, merges, batch, q_len, q_rows, workers, far, spec: tl.constexpr):
    sizes = Sizes(batch, q_len, q_rows, far, far * 0, far * 0, far, far, workers)
    b = tl.arange(0, spec.batch_block)
    stream, cursor = scheduler.begin(lengths, sizes, tl.program_id(0), b, spec)
    at = pieces + tl.program_id(0) * MOST_PIECES * 6
    while cursor.start < cursor.end:
        piece, following = scheduler.take(lengths, sizes, stream, tl.program_id(0), cursor, spec)
        fields = cursor.b, cursor.part, piece.first, piece.stop, piece.is_whole.to(tl.int32), piece.slot
        for i in tl.static_range(6):
            tl.store(at + i, fields[i])
        cursor, at = following, at + 6
    if tl.program_id(0) == 0:
        splits = scheduler.find_splits(lengths, sizes, spec)
        tl.store(merges + 2 * b, splits.workers)
        tl.store(merges + 2 * b + 1, splits.slot)


def schedule(device, blocks, workers, tokens=None, q_len=1, heads=16, spacing="cheapest", long_queries="units"):
    """Each worker's pieces, and for each sequence the number of partial results to merge and their first slot."""
    spec = SplitSpec(False, heads, heads, 0, 64, summary(Options()).mask, 128, spacing, long_queries if tokens else "")
    cached, offsets = (
        None if x is None else torch.tensor(x, dtype=torch.int32, device=device)
        for x in ([max(64 * n - 5, 0) for n in blocks], tokens and [0, *tokens])
    )
    lengths = Lengths(cached, None, None, None, tokens and offsets.cumsum(0).int(), None, None)
    pieces, merges = cached.new_zeros(workers, MOST_PIECES.value, 6), cached.new_zeros(128, 2)
    sizes = len(blocks), q_len, sum(tokens or [q_len]), workers, UNBOUNDED
    kernel(record, spec)[(workers,)](lengths, pieces, merges, *sizes)
    names = "b", "part", "first", "stop", "is_whole", "slot"
    listed = [[SimpleNamespace(**dict(zip(names, x, strict=True))) for x in own] for own in pieces.tolist()]
    return [[piece for piece in own if piece.first < piece.stop] for own in listed], merges.tolist()


def load(pieces):
    return sum(piece.stop - piece.first for piece in pieces)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("spacing", "long_queries"), [("cheapest", "units"), ("padded", "units"), ("none", "whole"), ("none", "skip")]
)
def test_every_block_is_read_once_and_merged_from_a_slot_of_its_own(spacing, long_queries, seed, device):
    pick = random.Random(seed)
    batch, q_len = pick.randint(1, 7), pick.randint(1, 3)
    blocks = [pick.choice([0, 1, 2, 9, 10, 40][seed % 3 * 2 :]) for _ in range(batch)]
    tokens = [pick.choice([0, 1, q_len, 2 * q_len + 1]) for _ in blocks] if seed % 2 or seed % 8 == 0 else None
    workers = batch * pick.randint(1, 2) if spacing == "padded" else pick.randint(1, 9)
    by_worker, merges = schedule(device, blocks, workers, tokens, q_len, spacing=spacing, long_queries=long_queries)

    pieces = [piece for own in by_worker for piece in own]
    units = [-(-count // q_len) for count in tokens or [q_len] * batch]
    if long_queries != "units":
        blocks = [1 if count > 1 else n for n, count in zip(blocks, units, strict=True)]
        units = [int(long_queries == "whole") if count > 1 else count for count in units]
    wanted = Counter((b, part, n) for b in range(batch) for part in range(units[b]) for n in range(max(blocks[b], 1)))
    assert Counter((x.b, x.part, n) for x in pieces for n in range(x.first, x.stop)) == wanted
    slots = defaultdict(list)
    for piece in pieces:
        assert piece.is_whole == (piece.stop - piece.first == max(blocks[piece.b], 1))
        if not piece.is_whole:
            slots[piece.b].append(piece.slot)
    assert slots == {b: list(range(first, first + count)) for b, (count, first) in enumerate(merges) if count > 1}
    used = [slot for own in slots.values() for slot in own]
    assert len(set(used)) == len(used) and max(used, default=0) < 2 * workers


def test_lengths_that_are_alike_are_not_split_for_a_few_more_workers(device):
    by_worker, _ = schedule(device, [64, 63] * 32, workers=33, heads=128)
    assert [len(own) for own in by_worker] == [2] * 32 + [0]
    assert all(piece.is_whole for own in by_worker for piece in own)


def test_ragged_lengths_are_shared_by_their_cost(device):
    by_worker, _ = schedule(device, [500, *[1] * 30, 77], workers=6)
    costs = [load(own) + scheduler.FIXED_OVERHEAD_BLOCKS.value * len(own) for own in by_worker]
    assert max(costs) - min(costs) <= 6 + scheduler.FIXED_OVERHEAD_BLOCKS.value


def test_a_long_chunk_is_spread_over_the_workers(device):
    by_worker, _ = schedule(device, [20, 20], workers=5, tokens=[19, 1])
    assert [load(own) for own in by_worker] == [80] * 5
