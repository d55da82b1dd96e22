"""Makes FP8 operands of 16-bit Q, K and V: RoPE, smoothing, rotation, scales and rounding in one pass over each."""

import torch
import triton
import triton.language as tl

from fused_mqa import rows, sequences
from fused_mqa.fp8 import codes, rotation
from fused_mqa.launcher import Kernel
from fused_mqa.operands import Operands, logit_factors
from fused_mqa.primitives import E4M3_MAX, dot, narrow
from fused_mqa.problem import Problem
from fused_mqa.rows import Rope, Strided
from fused_mqa.sequences import Batch

_SIZES = [*rows.SIZES, "limit"]
_PARTS = tl.constexpr(16)  # programs that search one head's V for its largest values
_SAMPLE = tl.constexpr(256)  # keys whose mean smooths K; any vector would be exact, so a sample is enough
_QUERIES = 64


@triton.jit
def key_order(size: tl.constexpr) -> tl.tensor:
    """The key at each place of a V block: the order in which a wgmma's accumulator leaves P's columns."""
    place = tl.arange(0, size)
    return (place & ~14) + (place & 2) * 4 + (place & 12) // 2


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
    out = tl.zeros([starts.shape[0], dim], tl.float32)
    for first in tl.static_range(0, dim, 64):  # the whole matrix would not fit every GPU's shared memory
        column = first + tl.arange(0, 64)
        x = rows.load(starts, exists, position, first, 64, head_dim, rope)
        out = dot(x, tl.load(matrix + column[:, None] * dim + tl.arange(0, dim)[None, :]), out)
    return out


@triton.jit
def _scale_for(largest: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.maximum(largest, 1e-30) * (1 / 127 if dtype == tl.int8 else 1 / E4M3_MAX)


@triton.jit(do_not_specialize=_SIZES)
def survey_kernel(
    k: Strided,
    v: Strided,
    k_mean: tl.tensor,
    v_largest: tl.tensor,
    matrix: tl.tensor,
    rope: Rope,
    tables: tl.tuple,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    limit: tl.tensor,
    smooth: tl.constexpr,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    """For each sequence and head: the mean of its rotated keys, and in parts V's largest magnitude."""
    lane, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    span = sequences.keys(Batch(tables, count, q_rows, k_rows), tl.program_id(0) // heads)
    column = tl.arange(0, dim)
    if part == _PARTS:
        total = tl.zeros([dim], tl.float32)
        if smooth:
            step = tl.maximum(span.length // _SAMPLE, 1)
            for first in tl.range(0, _SAMPLE, 128, num_stages=1):  # buffers for more would not fit
                token = (first + tl.arange(0, 128)) * step
                starts, position = rows.starts(k, span, token, lane % heads), rows.positions(token, 0, limit)
                total += tl.sum(_rotated(starts, token < span.length, position, matrix, rope, head_dim, dim), 0)
        tl.store(k_mean + lane * dim + column, total / tl.maximum(tl.minimum(span.length, _SAMPLE), 1))
    else:
        size: tl.constexpr = 16384 // dim
        largest = tl.zeros([size, dim], tl.int16)
        for first in tl.range(part * size, span.length, _PARTS * size, num_stages=3):
            row = first + tl.arange(0, size)
            inside = (row < span.length)[:, None] & (column < head_dim)[None, :]
            values = tl.load(rows.starts(v, span, row, lane % heads) + column[None, :], mask=inside, other=0.0)
            # Without their signs, floats are ordered as their bits are.
            largest = tl.maximum(largest, values.to(tl.int16, bitcast=True) & 0x7FFF)
        found = tl.max(largest).to(tl.int16).to(v.data.dtype.element_ty, bitcast=True).to(tl.float32)
        # A maximum would skip a NaN. Infinity survives it, and makes the output NaN.
        tl.store(v_largest + lane * _PARTS + part, tl.where(found == found, found, float("inf")))


@triton.jit(do_not_specialize=_SIZES)
def round_kv_kernel(
    k: Strided,
    v: Strided,
    k_out: tl.tensor,
    v_out: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_mean: tl.tensor,
    v_largest: tl.tensor,
    matrix: tl.tensor,
    rope: Rope,
    tables: tl.tuple,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    limit: tl.tensor,
    size: tl.constexpr,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    """One block of one head: K in the first half of the grid, V in the second."""
    block, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads
    sequence, span, first, _ = rows.piece(Batch(tables, count, q_rows, k_rows), tl.program_id(0) // heads, size, False)
    lane, place, column = sequence.to(tl.int64) * heads + head, tl.arange(0, size), tl.arange(0, dim)
    if tl.program_id(1) == 1:
        token = first + place
        exists, position = token < span.length, rows.positions(token, 0, limit)
        x = _rotated(rows.starts(k, span, token, head), exists, position, matrix, rope, head_dim, dim)
        x = tl.where(exists[:, None], x - tl.load(k_mean + lane * dim + column)[None, :], 0.0)
        scale = _scale_for(tl.max(tl.abs(x)), k_out.dtype.element_ty)
        tl.store(k_scale + head * (tl.num_programs(0) // heads) + block // heads, scale)
        offsets = place[:, None] * dim + column[None, :]
        tl.store(k_out + block * (size * dim) + offsets, narrow(x * (1 / scale), k_out.dtype.element_ty))
    else:
        largest = tl.max(tl.load(v_largest + lane * _PARTS + tl.arange(0, _PARTS)))
        # A power of two, so that a value with few bits, such as 1, stays exact.
        bits = _scale_for(largest, tl.float8e4nv).to(tl.int32, bitcast=True)
        scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        if first == 0:
            tl.store(v_scale + lane, scale)
        row = first + key_order(size)
        inside = (row < span.length)[:, None] & (column < head_dim)[None, :]
        values = tl.load(rows.starts(v, span, row, head) + column[None, :], mask=inside, other=0.0)
        rounded = narrow(values.to(tl.float32) * (1 / scale), tl.float8e4nv)
        tl.store(v_out + block * (size * dim) + column[None, :] * size + place[:, None], rounded)


@triton.jit(do_not_specialize=[*_SIZES, "group"])
def round_q_kernel(
    q: Strided,
    q_out: Strided,
    q_scale: tl.tensor,
    q_shift: tl.tensor,
    k_mean: tl.tensor,
    matrix: tl.tensor,
    rope: Rope,
    tables: tl.tuple,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    limit: tl.tensor,
    group: tl.tensor,
    shift_scale: tl.tensor,
    size: tl.constexpr,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    sequence, span, first, origin = rows.piece(Batch(tables, count, q_rows, k_rows), slot, size, True)
    token, column = first + tl.arange(0, size), tl.arange(0, dim)
    exists, position = token < span.length, rows.positions(token, origin, limit)
    x = _rotated(rows.starts(q, span, token, head), exists, position, matrix, rope, head_dim, dim)
    scale = _scale_for(tl.max(tl.abs(x), 1), q_out.data.dtype.element_ty)
    rounded = narrow(x * (1 / scale)[:, None], q_out.data.dtype.element_ty)
    tl.store(rows.starts(q_out, span, token, head) + column[None, :], rounded, mask=exists[:, None])
    offsets = (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token
    tl.store(q_scale + offsets, scale, mask=exists)
    if q_shift is not None:
        mean = tl.load(k_mean + (sequence.to(tl.int64) * heads + head) // group * dim + column)
        tl.store(q_shift + offsets, tl.sum(x * mean[None, :], 1) * shift_scale, mask=exists)


class Prepare:
    """The passes, for problems of one likeness.

    Without `round_q`, Q stays as it is and the attention kernel gets the rotation.
    """

    def __init__(self, problem: Problem, *, round_q: bool, want_lse: bool) -> None:
        assert problem.fp8
        device, (count, q_rows, k_rows, heads), kv_heads = problem.q.device, problem.sizes, problem.k.shape[2]
        limit = len(problem.rotary.cos) if problem.rotary else 1
        self._q_sizes, self._kv_sizes = ((count, q_rows, k_rows, n, limit) for n in (heads, kv_heads))
        self._dims, self._blocks = (problem.head_dim, problem.tile_dim), problem.slots(k_rows, codes.BLOCK)
        self._gain, self._want_lse = rotation.gain(problem.head_dim, problem.fp8.iterations) ** 2, want_lse
        self._survey = Kernel(survey_kernel, (count * kv_heads, _PARTS.value + 1), device, num_warps=8)
        self._round_kv = Kernel(round_kv_kernel, (self._blocks * kv_heads, 2), device, num_warps=8)
        self._round_q = Kernel(round_q_kernel, (problem.slots(q_rows, _QUERIES) * heads,), device) if round_q else None

    def __call__(self, problem: Problem) -> Operands:
        assert problem.fp8
        q, fp8, new = problem.q, problem.fp8, problem.q.new_empty
        (count, _, _, kv_heads, _), (head_dim, dim), blocks = self._kv_sizes, self._dims, self._blocks
        matrix = rotation.matrix(head_dim, fp8.seed, fp8.iterations, q.dtype, q.device)
        kv, turns = (
            (rows.strided(problem.k), rows.strided(problem.v)),
            (matrix, rows.rope_of(problem), problem.tables()),
        )

        k_mean = new((count, kv_heads, dim), dtype=torch.float32)
        v_largest = new((count, kv_heads, _PARTS.value), dtype=torch.float32)
        # Smoothing shifts a row's scores by a constant, which a softcap would not ignore.
        self._survey(*kv, k_mean, v_largest, *turns, *self._kv_sizes, not problem.softcap, head_dim, dim)

        k = new((blocks, kv_heads, codes.BLOCK, dim), dtype=fp8.qk_dtype)
        v = new((blocks, kv_heads, dim, codes.BLOCK), dtype=torch.float8_e4m3fn)
        scales = new((kv_heads, blocks), dtype=torch.float32), new((count, kv_heads), dtype=torch.float32)
        self._round_kv(*kv, k, v, *scales, k_mean, v_largest, *turns, *self._kv_sizes, codes.BLOCK, head_dim, dim)

        q_scale = q_shift = None
        if self._round_q:
            entries, q_rows, heads, _ = q.shape
            q = new((entries, q_rows, heads, dim), dtype=fp8.qk_dtype)
            q_scale = new((entries, heads, q_rows), dtype=torch.float32)
            q_shift = torch.empty_like(q_scale) if self._want_lse else None
            tensors = rows.strided(problem.q), rows.strided(q), q_scale, q_shift, k_mean, *turns
            self._round_q(*tensors, *self._q_sizes, problem.group, problem.scale * self._gain, _QUERIES, head_dim, dim)

        scale, cap = logit_factors(problem)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return Operands(q, k, v, scale * self._gain, cap, q_scale, q_shift, *scales, None if self._round_q else matrix)
