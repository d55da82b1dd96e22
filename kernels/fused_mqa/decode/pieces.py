"""What the attention kernels have in common: which pieces of sequences a program takes, and where their results go.

A program is one worker on one row tile: a block of query rows that share a KV head, `spec.pack` heads for each query
token. The row tiles of a worker read the same positions at the same time, which keeps DRAM pages open.

Gluon runs this code too, so its callers make the ranges, in layouts of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import padding_rows
from fused_mqa.common.mask import highest_key, lowest_key
from fused_mqa.common.primitives import LN_2, narrow
from fused_mqa.common.scores import with_sink
from fused_mqa.common.tensors import Cache, View, cache_row
from fused_mqa.decode import scheduler
from fused_mqa.decode.arguments import Destinations, Factors, Lengths, Sizes, Walk
from fused_mqa.decode.scheduler import Extent
from fused_mqa.sm90 import pdl


class Share(NamedTuple):
    """A worker's tiles of one sequence: those in `range(skip, stop, stride)`, counted from its first."""

    skip: tl.tensor
    stop: tl.tensor
    stride: tl.tensor
    is_whole: tl.tensor
    slot: tl.tensor
    """Unless it is whole, where the result goes among the partial ones."""


class RowTile(NamedTuple):
    first_head: tl.tensor
    first_row: tl.tensor


@triton.jit
def attend_to_all(
    attend: tl.constexpr, q: View, cache: Cache, factors: Factors, results: Destinations, lengths: Lengths,
    sizes: Sizes, sequences: tl.tensor, dims: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Calls `attend` on each piece. `sequences` counts up to `spec.batch_block`, and `dims` to `spec.block_d`."""
    workers = sizes.workers
    HEAD_BLOCKS: tl.constexpr = spec.heads // spec.pack
    first_head, worker = tl.program_id(0) % HEAD_BLOCKS * spec.pack, tl.program_id(0) // HEAD_BLOCKS
    first_row = 0
    if spec.multi_m_block:
        row_blocks = tl.cdiv(sizes.q_len * spec.pack, spec.block_q)
        first_row, worker = worker % row_blocks * spec.block_q, worker // row_blocks
    row_tile = RowTile(first_head, first_row)
    # One of our own kernels has itself waited for its predecessors. The append kernel leaves the lengths alone, so it
    # is awaited by `attend`. The prefill kernel writes other rows, so this one fills the SMs that it leaves.
    pdl.await_previous_kernel(spec.hopper and spec.follows == "")
    pdl.release_next_kernel(spec.hopper)

    if spec.batch_block:
        b_first, b_end, skip, budget = scheduler.persistent_share(lengths, sizes, worker, sequences, spec)
        # What the integer loop hoisted out of here would cost it registers.
        for step in tl.range(b_end - b_first, disable_licm=spec.format is not None):
            b = b_first + step
            extent = scheduler.extent_of(lengths, sizes, b, spec)
            tiles = scheduler.shared_tiles(extent, lengths, sizes, spec)
            take = tl.minimum(tiles - skip, budget)
            share = Share(skip, skip + take, 1, take == tiles, scheduler.partial_slot(worker, b, spec))
            _attend_share(attend, q, cache, factors, results, lengths, sizes, row_tile, b, extent, share, spec)
            skip, budget = skip * 0, budget - take
    else:
        b = worker // workers
        extent = scheduler.extent_of(lengths, sizes, b, spec)
        tiles, skip = scheduler.shared_tiles(extent, lengths, sizes, spec), worker - b * workers
        if skip < tiles:
            share = Share(skip, tiles, workers, tl.minimum(tiles, workers) == 1, worker.to(tl.int64))
            _attend_share(attend, q, cache, factors, results, lengths, sizes, row_tile, b, extent, share, spec)

    if lengths.cu_q is not None:
        out_rows = padding_rows.OutRows(results.out, spec.heads * spec.v_dim, spec.v_dim, spec.v_dim)
        padding_rows.clear(out_rows, results.lse, lengths.cu_q, sizes.batch, sizes.q_rows, spec.heads, dims)
    if tl.program_id(0) == 0:  # the next kernel waits for this one alone
        pdl.await_previous_kernel(spec.hopper and spec.follows == "prefill")


@triton.jit
def _attend_share(
    attend: tl.constexpr, q: View, cache: Cache, factors: Factors, results: Destinations, lengths: Lengths,
    sizes: Sizes, row_tile: RowTile, b: tl.tensor, extent: Extent, share: Share, spec: tl.constexpr,
) -> None:  # fmt: skip
    if lengths.cu_q is None and lengths.used_q is None:
        attend(q, cache, factors, results, sizes, row_tile, b, extent, share, spec)
    elif spec.skip_long_queries:
        if share.skip < share.stop:
            attend(q, cache, factors, results, sizes, row_tile, b, extent, share, spec)
    else:  # one round, unless the sequence has more queries than the host expected
        is_long = extent.queries.length > sizes.q_len
        for index in tl.range(tl.cdiv(extent.queries.length, sizes.q_len), disable_licm=True):
            part = scheduler.part_of(extent, index * sizes.q_len, sizes, spec)
            stop = tl.where(is_long, scheduler.count_tiles(part, spec), share.stop)
            stride = 1 if spec.batch_block else tl.where(is_long, 1, share.stride)
            own = Share(share.skip, stop, stride, share.is_whole, share.slot)
            attend(q, cache, factors, results, sizes, row_tile, b, part, own, spec)


@triton.jit
def walk_of(
    cache: Cache, sizes: Sizes, row_tile: RowTile, b: tl.tensor, extent: Extent, share: Share, spec: tl.constexpr
) -> Walk:
    span, first, _, origin, diagonal, _ = extent
    first_head, first_row = row_tile
    stride = share.stride
    kv_head, row = first_head // (spec.heads // spec.kv_heads), cache_row(cache, b)
    first_tile, end_tile = first // spec.block_k + share.skip, first // spec.block_k + share.stop
    if spec.multi_m_block and spec.row_mask:  # skip the tiles that none of this row tile's rows sees
        earliest = origin + lowest_key(diagonal + first_row // spec.pack, sizes.left, spec.mask)
        latest = diagonal + tl.minimum((first_row + spec.block_q - 1) // spec.pack, span.length)
        first_tile += tl.cdiv(tl.maximum(earliest // spec.block_k - first_tile, 0), stride) * stride
        end_tile = tl.minimum(end_tile, (origin + highest_key(latest, sizes.right, spec.mask)) // spec.block_k + 1)
    return Walk(row, kv_head, first_tile, end_tile, stride, extent)


@triton.jit
def rows_of(row_tile: RowTile, offsets: tl.tensor, spec: tl.constexpr) -> tuple:
    """The token and the head of each."""
    rows = row_tile.first_row + offsets
    return rows // spec.pack, row_tile.first_head + rows % spec.pack


@triton.jit
def store(
    out: tl.tensor, lse: tl.tensor, factors: Factors, results: Destinations, sizes: Sizes, extent: Extent,
    share: Share, tokens: tl.tensor, heads: tl.tensor, dims: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """`lse` is in base 2."""
    span = extent.queries
    live = tokens < span.length
    # A sink counts once, with the sequence's first tile.
    out, lse = with_sink(out, lse, factors.scores, heads, live & (share.skip == 0))
    out, lse = scheduler.spoilt(out, extent, spec), scheduler.spoilt(lse, extent, spec)

    inside = live[:, None] if spec.v_dim == spec.block_d else live[:, None] & (dims < spec.v_dim)[None, :]
    index, entry = tokens * spec.heads + heads, span.entry.to(tl.int64)
    if spec.split and not share.is_whole:
        slots = scheduler.count_slots(sizes, spec)
        at = index * slots + share.slot
        tl.store(results.partials + at[:, None] * spec.v_dim + dims[None, :], out, inside)
        tl.store(results.partials + slots * sizes.q_len * spec.heads * spec.v_dim + at, lse, live)
    else:
        at = (entry * sizes.q_rows + span.start) * spec.heads + index
        rounded = narrow(out, results.out.dtype.element_ty)
        tl.store(results.out + at[:, None] * spec.v_dim + dims[None, :], rounded, inside)
        if results.lse is not None:
            tl.store(results.lse + (entry * spec.heads + heads) * sizes.q_rows + span.start + tokens, lse * LN_2, live)
