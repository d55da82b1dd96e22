"""Kernels for RoPE, smoothing, rotation, scales and rounding in one pass over each of Q, K and V."""

import triton
import triton.language as tl

from fused_mqa.common import rows, sequences
from fused_mqa.common.primitives import E4M3_MAX, dot, narrow, power_of_two_above
from fused_mqa.common.rows import Rope
from fused_mqa.common.sequences import Batch, Span, Tables
from fused_mqa.common.tensors import View, row_starts

_SIZES = [*rows.SIZES, "limit"]
PARTS = tl.constexpr(16)  # programs that search one head's V for its largest values
_SAMPLE = tl.constexpr(256)  # keys whose mean smooths K; any vector would be exact, so a sample is enough
_GROUP = tl.constexpr(32)  # sampled keys that smoothing may not enlarge, taken together
HELD_DIM = tl.constexpr(128)  # the widest rotation matrix that a program loads whole


@triton.jit
def key_order(size: tl.constexpr) -> tl.tensor:
    """The key at each place of a V block: the order in which a wgmma's accumulator leaves P's columns."""
    place = tl.arange(0, size)
    return (place & ~14) + (place & 2) * 4 + (place & 12) // 2


@triton.jit
def _hold(matrix: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """The matrix, loaded once. The widest would not fit every GPU's shared memory, and stays a pointer."""
    if dim <= HELD_DIM:
        matrix = tl.load(matrix + tl.arange(0, dim)[:, None] * dim + tl.arange(0, dim)[None, :])
    return matrix


@triton.jit
def _rotated(
    starts: tl.tensor,
    exists: tl.tensor,
    position: tl.tensor,
    matrix: tl.tensor,
    rope: Rope,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
) -> tl.tensor:
    """`matrix` is a pointer, or from `_hold`."""
    if not matrix.dtype.is_ptr():
        out = dot(rows.load(starts, exists, position, 0, dim, head_dim, rope), matrix)
    else:
        out = tl.zeros([starts.shape[0], dim], tl.float32)
        for first in tl.static_range(0, dim, 64):
            x, column = rows.load(starts, exists, position, first, 64, head_dim, rope), first + tl.arange(0, 64)
            out = dot(x, tl.load(matrix + column[:, None] * dim + tl.arange(0, dim)[None, :]), out)
    return out


@triton.jit
def _scale_for(largest: tl.tensor, dtype: tl.constexpr, keeps_nan: tl.constexpr = False) -> tl.tensor:
    """No integer is a NaN, so only the scale can carry one on."""
    least = tl.maximum(largest, 1e-30, tl.PropagateNan.ALL if keeps_nan else tl.PropagateNan.NONE)
    return least * (1 / 127 if dtype == tl.int8 else 1 / E4M3_MAX)


@triton.jit
def _smoothing_vector(
    k: View, span: Span, head: tl.tensor, rope: Rope, limit: tl.tensor, head_dim: tl.constexpr, dim: tl.constexpr
) -> tl.tensor:
    """The mean of the sampled keys, shortened until taking it off enlarges no group of them.

    A key's rounding error grows with its size, and a query may see only keys that have no share in the mean. Under a
    causal mask the first keys are such a group, so they are always sampled.
    """
    groups: tl.constexpr = _SAMPLE // _GROUP
    members: tl.constexpr = 8192 // dim // groups
    step, place = tl.maximum(span.length // _SAMPLE, 1), tl.arange(0, members * groups)
    total = tl.zeros([members * groups, dim], tl.float32)
    for first in tl.static_range(0, _GROUP, members):
        group, member = place % groups, first + place // groups
        token = tl.where(group == 0, member, (group * _GROUP + member) * step)
        starts, position = row_starts(k, span, token, head), rows.positions(token, 0, limit)
        total += rows.load(starts, token < span.length, position, 0, dim, head_dim, rope).to(tl.float32)
    sums = tl.sum(total.reshape(members, groups, dim), 0)  # only now, so that no barrier stands between the loads
    mean = tl.sum(sums, 0) / tl.maximum(tl.minimum(span.length, _SAMPLE), 1)
    # With a x mean taken off, the squares of n keys fall by a (2 sum . mean - a n mean . mean).
    counts = tl.minimum(tl.maximum(span.length - tl.arange(0, groups) * _GROUP, 0), _GROUP)
    gain, loss = tl.maximum(2 * tl.sum(sums * mean[None, :], 1), 0.0), counts * tl.sum(mean * mean)
    return mean * tl.min(tl.where(gain < loss, gain, 1.0) / tl.where(gain < loss, loss, 1.0))


@triton.jit(do_not_specialize=_SIZES)
def survey_kernel(
    k: View,
    v: View,
    k_mean: tl.tensor,
    v_largest: tl.tensor,
    matrix: tl.tensor,
    rope: Rope,
    tables: Tables,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    limit: tl.tensor,
    smooth: tl.constexpr,
    head_dim: tl.constexpr,
    v_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    """For each sequence and head: the rotated vector that smooths its keys, and in parts V's largest magnitude.

    Where V stays in 16 bits, there is no `v_largest`, and a single part.
    """
    sequence_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    span = sequences.keys(Batch(tables, count, q_rows, k_rows), tl.program_id(0) // heads)
    column = tl.arange(0, dim)
    if v_largest is None or part == PARTS:
        if smooth and span.length > 0:
            held = _hold(matrix, dim)
            mean = _smoothing_vector(k, span, sequence_head % heads, rope, limit, head_dim, dim)[:, None]
            width: tl.constexpr = dim if dim <= HELD_DIM else 64
            for start in tl.static_range(0, dim, width):
                some = start + tl.arange(0, width)
                columns = held if dim <= HELD_DIM else tl.load(matrix + column[:, None] * dim + some[None, :])
                tl.store(k_mean + sequence_head * dim + some, tl.sum(mean * columns.to(tl.float32), 0))
        else:
            tl.store(k_mean + sequence_head * dim + column, 0.0)
    else:
        size: tl.constexpr = 16384 // dim
        largest = tl.zeros([size, dim], tl.int16)
        for first in tl.range(part * size, span.length, PARTS * size, num_stages=3):
            row = first + tl.arange(0, size)
            inside = (row < span.length)[:, None] & (column < v_dim)[None, :]
            values = tl.load(row_starts(v, span, row, sequence_head % heads) + column[None, :], mask=inside, other=0.0)
            # Without their signs, floats are ordered as their bits are.
            largest = tl.maximum(largest, values.to(tl.int16, bitcast=True) & 0x7FFF)
        found = tl.max(largest).to(tl.int16).to(v.data.dtype.element_ty, bitcast=True).to(tl.float32)
        # A maximum would skip a NaN. Infinity survives it, and makes the output NaN.
        tl.store(v_largest + sequence_head * PARTS + part, tl.where(found == found, found, float("inf")))


@triton.jit(do_not_specialize=[*_SIZES, "slots"])
def round_kv_kernel(
    k: View, v: View, k_out: tl.tensor, v_out: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor,
    k_mean: tl.tensor, v_largest: tl.tensor, matrix: tl.tensor, rope: Rope, tables: Tables, count: tl.tensor,
    q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, limit: tl.tensor, slots: tl.tensor, size: tl.constexpr,
    head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, loops: tl.constexpr,
) -> None:  # fmt: skip
    """A job is one block of one head: of K, and with a `v_out` of V in one half of the grid.

    Over a cache, most of the `slots` may be unused. So with `loops`, a few programs share the jobs that there are.
    """
    batch, tensors = Batch(tables, count, q_rows, k_rows), (k_out, v_out, k_scale, v_scale, k_mean, v_largest, matrix)
    if loops:
        jobs = sequences.count_slots(tables.cu_k, k_rows, count, size) * heads
        for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), num_stages=1, disable_licm=True):
            _round_block(
                k, v, tensors, rope, batch, heads, limit, slots, tl.cast(job, tl.int32), size, head_dim, v_dim, dim
            )
    else:
        _round_block(k, v, tensors, rope, batch, heads, limit, slots, tl.program_id(0), size, head_dim, v_dim, dim)


@triton.jit
def _round_block(
    k: View, v: View, tensors: tl.tuple, rope: Rope, batch: Batch, heads: tl.tensor, limit: tl.tensor,
    slots: tl.tensor, job: tl.tensor, size: tl.constexpr, head_dim: tl.constexpr, v_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:  # fmt: skip
    k_out, v_out, k_scale, v_scale, k_mean, v_largest, matrix = tensors
    block, head = job.to(tl.int64), job % heads
    sequence, span, first, _ = rows.piece(batch, job // heads, size, False)
    sequence_head, place, column = sequence.to(tl.int64) * heads + head, tl.arange(0, size), tl.arange(0, dim)
    if v_out is None or tl.program_id(1) == 1:
        token = first + place
        exists, position = token < span.length, rows.positions(token, 0, limit)
        x = _rotated(row_starts(k, span, token, head), exists, position, matrix, rope, head_dim, dim)
        x = tl.where(exists[:, None], x - tl.load(k_mean + sequence_head * dim + column)[None, :], 0.0)
        sizes = tl.abs(x)
        if v_out is None:  # a maximum would skip a NaN
            sizes = tl.where(x == x, sizes, float("inf"))
        scale = _scale_for(tl.max(sizes), k_out.dtype.element_ty)
        tl.store(k_scale + head * slots + block // heads, scale)
        offsets = place[:, None] * dim + column[None, :]
        tl.store(k_out + block * (size * dim) + offsets, narrow(x * (1 / scale), k_out.dtype.element_ty))
    else:
        largest = tl.max(tl.load(v_largest + sequence_head * PARTS + tl.arange(0, PARTS)))
        # A power of two, so that a value with few bits, such as 1, stays exact.
        scale = power_of_two_above(_scale_for(largest, tl.float8e4nv))
        # Only at the top of V's range does it give way, or the largest value would round up to infinity.
        top: tl.constexpr = 2.0**8 if v.data.dtype.element_ty == tl.float16 else 2.0**120
        scale = tl.where((scale == top) & (largest >= 248 * top), largest * (1 / 256), scale)
        if first == 0:
            tl.store(v_scale + sequence_head, scale)
        row = first + key_order(size)
        inside = (row < span.length)[:, None] & (column < v_dim)[None, :]
        values = tl.load(row_starts(v, span, row, head) + column[None, :], mask=inside, other=0.0)
        rounded = narrow(values.to(tl.float32) * (1 / scale), tl.float8e4nv)
        tl.store(v_out + block * (size * dim) + column[None, :] * size + place[:, None], rounded)


@triton.jit(do_not_specialize=[*_SIZES, "group", "each"])
def round_q_kernel(
    q: View,
    q_out: View,
    q_scale: tl.tensor,
    q_shift: tl.tensor,
    k_mean: tl.tensor,
    matrix: tl.tensor,
    rope: Rope,
    tables: Tables,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    limit: tl.tensor,
    group: tl.tensor,
    each: tl.tensor,
    shift_scale: tl.tensor,
    size: tl.constexpr,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
    keeps_nan: tl.constexpr,
) -> None:
    """`size` tokens of `each` heads. They share the matrix and RoPE's angles, which outweigh one head's rows."""
    parts = tl.cdiv(heads, each)
    slot, first_head = tl.program_id(0) // parts, tl.program_id(0) % parts * each
    sequence, span, first, origin = rows.piece(Batch(tables, count, q_rows, k_rows), slot, size, True)
    if first >= span.length:
        return
    token, column, held = first + tl.arange(0, size), tl.arange(0, dim), _hold(matrix, dim)
    exists, position = token < span.length, rows.positions(token, origin, limit)
    # The other layout's angles are twice as wide, and fit neither the registers nor a pipeline's buffers.
    loads_q_alone: tl.constexpr = dim <= HELD_DIM and (rope.cos is None or rope.interleaved)
    cos, sin = rope.cos, rope.sin
    if loads_q_alone and rope.cos is not None:
        cos, sin = rows.pair_angles(rope, exists, position, 0, dim)
    # `each` is 1 for wide heads. As a constant it leaves no loop, which would spill.
    for i in tl.range(min(each, heads - first_head) if dim <= HELD_DIM else 1, num_stages=3 if loads_q_alone else 1):
        head = first_head + i
        starts = row_starts(q, span, token, head)
        x = _rotated(starts, exists, position, held, Rope(cos, sin, rope.pairs, rope.interleaved), head_dim, dim)
        scale = _scale_for(tl.max(tl.abs(x), 1), q_out.data.dtype.element_ty, keeps_nan)
        rounded = narrow(x * (1 / scale)[:, None], q_out.data.dtype.element_ty)
        tl.store(row_starts(q_out, span, token, head) + column[None, :], rounded, mask=exists[:, None])
        offsets = (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token
        tl.store(q_scale + offsets, scale, mask=exists)
        if q_shift is not None:
            mean = tl.load(k_mean + (sequence.to(tl.int64) * heads + head) // group * dim + column)
            tl.store(q_shift + offsets, tl.sum(x * mean[None, :], 1) * shift_scale, mask=exists)
