"""The Hopper backward kernel: a thread block owns a block of keys, and walks over one head's queries that see them.

Scores are computed transposed, keys by queries, so that the weights feed dV and dK from registers. Each step's share
of dQ is added to float32 sums in global memory.

Each of the two warpgroups holds dK and dV for 64 keys. Over head_dim 128 that would take all its registers, so there
the two share 64 keys, take half the columns of every product, and trade the weights through shared memory.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fused_mqa.backward.preprocess import TILE, first_tile
from fused_mqa.common import rows, sequences
from fused_mqa.common.rows import Strided
from fused_mqa.common.sequences import Batch, Blocks, Span, Tables
from fused_mqa.sm90 import boxes, ptx
from fused_mqa.sm90.boxes import Boxes
from fused_mqa.sm90.compat import barrier, tma_load

_SIZES = [*rows.SIZES, "group", "left", "right", "slots", "section"]
_STEPS = [f"{tensor}_per_{axis}" for tensor in ("q", "k", "v", "d_out") for axis in ("entry", "row")]


class _QueryRing(NamedTuple):
    """One head's queries in global memory, and the ring that their tiles pass through."""

    q: Boxes
    d_out: Boxes
    stats: tma.tensor_descriptor
    span: Span
    head: gl.tensor
    first_tile: gl.tensor
    q_buffers: gl.shared_memory_descriptor
    d_out_buffers: gl.shared_memory_descriptor
    stats_buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor


@gluon.constexpr_function
def _layout(row_warps: int, columns: int) -> gl.NVMMADistributedLayout:
    """Of a product that two warpgroups share: by rows with 8 `row_warps`, by columns with 4."""
    return gl.NVMMADistributedLayout([3, 0], [row_warps, 8 // row_warps], [16, columns * row_warps // 8, 16])


@gluon.jit
def _uniform_span(x: Span) -> Span:
    return Span(ptx.uniform(x.entry), ptx.uniform(x.start), ptx.uniform(x.length))


@gluon.jit
def _uniform_blocks(x: Blocks) -> Blocks:
    return Blocks(ptx.uniform(x.first), ptx.uniform(x.stop), ptx.uniform(x.whole_first), ptx.uniform(x.whole_stop))


@gluon.jit
def _fetch(queries: _QueryRing, tile: gl.tensor, stage: gl.tensor) -> None:
    span, full = queries.span, queries.full.index(stage)
    row, end = span.start + tile * TILE, span.start + span.length
    boxes.load(queries.q, span.entry, row, end, queries.head, queries.q_buffers.index(stage), full)
    boxes.load(queries.d_out, span.entry, row, end, queries.head, queries.d_out_buffers.index(stage), full)
    mbarrier.expect(full, 2 * queries.stats.block_type.nbytes)
    for i in gl.static_range(2):
        at = (2 * (queries.first_tile + tile) + i) * TILE
        tma_load(queries.stats, [at], full, queries.stats_buffers.index(2 * stage + i))


@gluon.jit
def _hide(
    x: gl.tensor, first: gl.tensor, diagonal: gl.tensor, k_len: gl.tensor, left: gl.tensor, right: gl.tensor,
    chunk: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """`first` is the position of the first key, and `diagonal` that of the first query."""
    key = first + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    query = gl.arange(0, TILE, gl.SliceLayout(0, x.type.layout))[None, :]
    # Bits 1 and 2 of a column come from its lane. Moved to the limits' side, they leave a constant to compare with.
    origin = diagonal + (query & 6)
    # Seen from a key, the window's sides change places.
    earliest = gl.where(key < k_len, sequences.lowest_key(key, right, chunk) - origin, TILE)
    visible = ((query & ~6) >= earliest) & ((query & ~6) <= sequences.highest_key(key, left, chunk) - origin)
    return gl.where(visible, x, float("-inf"))


@gluon.jit
def _add_to_sums(sums: gl.tensor, x: gl.tensor) -> None:
    """A tile's sums lie in the order of the threads' registers, so that a warp adds 512 bytes in a row."""
    row = gl.arange(0, TILE, gl.SliceLayout(1, x.type.layout))[:, None]
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    thread = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    ptx.add_quads(sums + thread * 4 + column // 8 * (8 * TILE), x)


@gluon.jit
def _deliver(
    target: Strided, keys: Span, first: gl.tensor, head: gl.tensor, x: gl.tensor, head_dim: gl.constexpr
) -> None:
    """Adds to float32 sums, or stores in 16 bits."""
    width: gl.constexpr = 128 // target.data.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, width], [4, 8], [8, 1], [1, 0])
    key = first + gl.arange(0, x.shape[0], gl.SliceLayout(1, layout))
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers, inside = rows.starts(target, keys, key, head) + column, (key < keys.length)[:, None] & (column < head_dim)
    x = gl.convert_layout(x.to(target.data.dtype.element_ty), layout)
    if x.dtype == gl.float32:
        gl.atomic_add(pointers, x, mask=inside, sem="relaxed")
    else:
        gl.store(pointers, x, mask=inside)


@gluon.jit(do_not_specialize=_SIZES + _STEPS)
def backward_kernel(
    q: tma.tensor_descriptor, q_per_entry: gl.tensor, q_per_row: gl.tensor,
    k: tma.tensor_descriptor, k_per_entry: gl.tensor, k_per_row: gl.tensor,
    v: tma.tensor_descriptor, v_per_entry: gl.tensor, v_per_row: gl.tensor,
    d_out: tma.tensor_descriptor, d_out_per_entry: gl.tensor, d_out_per_row: gl.tensor,
    stats: tma.tensor_descriptor, q_sums: gl.tensor, d_k: Strided, d_v: Strided, tables: Tables,
    scale: gl.tensor, cap: gl.tensor, gain: gl.tensor, count: gl.tensor, q_rows: gl.tensor, k_rows: gl.tensor,
    heads: gl.tensor, group: gl.tensor, left: gl.tensor, right: gl.tensor, slots: gl.tensor, section: gl.tensor,
    head_dim: gl.constexpr, v_dim: gl.constexpr, softcap: gl.constexpr, chunk: gl.constexpr,
) -> None:  # fmt: skip
    """Without `q_sums`, dQ is left out. `d_k` and `d_v` are float32 sums by KV head, or 16 bits by query head.

    Blocks start in sections of heads whose queries fit the L2, first keys first: under a causal mask, the longest.
    """
    dim: gl.constexpr = k.block_type.shape[4]
    owned: gl.constexpr = k.block_type.shape[2]
    wide: gl.constexpr = owned == 64
    stages: gl.constexpr = 2 if wide else 4
    by_queries: gl.constexpr = _layout(owned // 16, TILE)
    by_dims: gl.constexpr = _layout(owned // 16, dim)
    as_operand: gl.constexpr = gl.DotOperandLayout(0, by_dims, 2)
    batch, index = Batch(tables, count, q_rows, k_rows), gl.program_id(0)
    blocks = gl.num_programs(0) // heads
    head = index // (section * blocks) * section + index % section
    sequence, keys, first, _ = rows.piece(batch, index // section % blocks, owned, False)
    if first >= keys.length:
        return
    span, head = sequences.queries(batch, sequence), ptx.uniform(head)
    seen = sequences.watching_blocks(first, owned, span.length, keys.length, left, right, chunk, TILE)
    span, seen, first = _uniform_span(span), _uniform_blocks(seen), ptx.uniform(first)
    keys = _uniform_span(keys)

    k_block, v_block = boxes.allocate(1, k).index(0), boxes.allocate(1, v).index(0)
    shared = gl.allocate_shared_memory(k.dtype, [owned, TILE], gl.NVMMASharedLayout(128, 16))
    traded = gl.allocate_shared_memory(k.dtype, [owned, TILE], shared.layout) if wide else shared
    stats_buffers = gl.allocate_shared_memory(gl.float32, [2 * stages, TILE], stats.layout)
    full = gl.allocate_shared_memory(gl.int64, [stages + 1, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(stages + 1):
        mbarrier.init(full.index(i), count=3 if i < stages else 2)
    fence_async_shared()
    barrier()
    queries = _QueryRing(
        Boxes(q, q_per_entry, q_per_row), Boxes(d_out, d_out_per_entry, d_out_per_row), stats, span, head,
        ptx.uniform(first_tile(batch, sequence, head, slots)),
        boxes.allocate(stages, q), boxes.allocate(stages, d_out), stats_buffers, full,
    )  # fmt: skip
    place = keys.entry, keys.start + first, keys.start + keys.length, head // group
    boxes.load(Boxes(k, k_per_entry, k_per_row), *place, k_block, full.index(stages))
    boxes.load(Boxes(v, v_per_entry, v_per_row), *place, v_block, full.index(stages))
    # Last queries first, so that blocks which start together read the same tiles together.
    for i in gl.static_range(stages - 1):
        if seen.stop - 1 - i >= seen.first:
            _fetch(queries, seen.stop - 1 - i, i)
    mbarrier.wait(full.index(stages), 0)
    mbarrier.wait(full.index(0), 0, pred=seen.stop > seen.first)

    k_sum, v_sum = gl.zeros([owned, dim], gl.float32, by_dims), gl.zeros([owned, dim], gl.float32, by_dims)
    unused = gl.zeros([owned, TILE], gl.float32, by_queries)
    for n in tl.range(seen.stop - seen.first, disable_licm=True):
        tile, stage = seen.stop - 1 - n, n & (stages - 1)
        q_tile, d_out_tile = queries.q_buffers.index(stage), queries.d_out_buffers.index(stage)
        scores = warpgroup_mma(k_block, q_tile.permute((1, 0)), unused, use_acc=False, is_async=True)
        d_weights = warpgroup_mma(v_block, d_out_tile.permute((1, 0)), unused, use_acc=False, is_async=True)

        lse = stats_buffers.index(2 * stage).load(gl.SliceLayout(0, by_queries))[None, :]
        x, slope = warpgroup_mma_wait(1, deps=[scores]) * scale, 1.0
        if softcap:
            x = ptx.tanh(x)
            x, slope = x * cap, 1 - x * x
        x -= lse
        if (tile < seen.whole_first) | (tile >= seen.whole_stop):
            x = _hide(x, first, tile * TILE + keys.length - span.length, keys.length, left, right, chunk)
        weights = gl.exp2(x)
        if wide:
            traded.store(ptx.narrow(weights, k.dtype))
        else:
            operand = gl.convert_layout(ptx.narrow(weights, k.dtype), as_operand, assert_trivial=True)
            v_pending = warpgroup_mma(operand, d_out_tile, v_sum, is_async=True)

        mean = stats_buffers.index(2 * stage + 1).load(gl.SliceLayout(0, by_queries))[None, :]
        d_weights = warpgroup_mma_wait(0 if wide else 1, deps=[d_weights])
        d_scores = ptx.narrow(weights * slope * (d_weights - mean), k.dtype)
        if wide or q_sums is not None:
            shared.store(d_scores)
            fence_async_shared()
        barrier()  # past it, every warp has finished the step before this one
        if q_sums is not None:
            nothing = gl.zeros([TILE, dim], gl.float32, _layout(4, dim))
            d_q = warpgroup_mma(shared.permute((1, 0)), k_block, nothing, use_acc=False, is_async=True)
        if wide:
            v_pending, operand = warpgroup_mma(traded, d_out_tile, v_sum, is_async=True), shared
        else:
            operand = gl.convert_layout(d_scores, as_operand, assert_trivial=True)
        k_pending = warpgroup_mma(operand, q_tile, k_sum, is_async=True)
        if tile - (stages - 1) >= seen.first:
            _fetch(queries, tile - (stages - 1), (n - 1) & (stages - 1))
        if q_sums is not None:
            d_q = warpgroup_mma_wait(2 if wide else 1, deps=[d_q])
            _add_to_sums(q_sums + (queries.first_tile + tile).to(gl.int64) * (TILE * dim), d_q)
            if not wide:
                barrier()  # `shared` is free again
        # Its branch also keeps ptxas from hoisting the wait below over the additions.
        mbarrier.wait(full.index((n + 1) & (stages - 1)), ((n + 1) & stages != 0).to(gl.int32), pred=tile > seen.first)
        v_sum, k_sum = warpgroup_mma_wait(0, deps=[v_pending, k_pending])
        if wide:
            barrier()  # `shared` and `traded` are free again

    barrier()  # the buffers are reused below
    for i in gl.static_range(stages + 1):
        mbarrier.invalidate(full.index(i))
    if d_k.data.dtype.element_ty == gl.float32:
        head //= group
    _deliver(d_k, keys, first, head, k_sum * gain, head_dim)
    _deliver(d_v, keys, first, head, v_sum, v_dim)
