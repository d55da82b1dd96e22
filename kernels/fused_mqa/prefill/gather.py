"""Copies the keys and values that `staging` chose out of the cache, in 16 bits."""

from dataclasses import replace

import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.common import devices, rows, sequences
from fused_mqa.common.launcher import kernel
from fused_mqa.common.primitives import narrow, widen
from fused_mqa.common.sequences import Batch, Span, Tables, tables_of
from fused_mqa.common.tensors import View, row_starts, stored, strided
from fused_mqa.formats import centre, rotation
from fused_mqa.formats.integer import words

_GATHERED = 64  # keys at a time
_GATHERING_PER_SM = 8


@triton.jit(do_not_specialize=rows.SIZES)
def gather_kernel(
    k: View, v: View, k_out: View, v_out: View, scales: View, hadamard: tl.tensor, centres: tl.tensor,
    tables: Tables, count: tl.tensor, q_rows: tl.tensor, k_rows: tl.tensor, heads: tl.tensor, size: tl.constexpr,
    head_dim: tl.constexpr, v_dim: tl.constexpr, dim: tl.constexpr, codes: tl.constexpr, gain: tl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(tables, count, q_rows, k_rows)
    for job in range(
        tl.program_id(0), sequences.count_slots(tables.cu_k, k_rows, count, size) * heads, tl.num_programs(0)
    ):
        head = tl.cast(job % heads, tl.int32)
        sequence, span, first, _ = rows.piece(batch, job // heads, size, False)
        token, packed = first + tl.arange(0, size), Span(sequence * 0, tl.load(tables.cu_k + sequence), span.length)
        exists = token < span.length
        if codes is None:
            _copy(row_starts(k, span, token, head), row_starts(k_out, packed, token, head), exists, head_dim, dim)
            _copy(row_starts(v, span, token, head), row_starts(v_out, packed, token, head), exists, v_dim, dim)
        else:
            K: tl.constexpr = codes.keys
            V: tl.constexpr = codes.values
            k_scale, v_scale = words.split_scales(
                tl.load(row_starts(scales, span, token, head), exists[:, None], other=0)
            )
            keys = words.levels(row_starts(k, span, token, head), exists, hadamard, K, head_dim, dim) * k_scale
            if centres is not None:
                own = centre.of_row(centres, k, span.entry, head, heads, head_dim)
                keys = words.plus_centre(keys, own, hadamard, K, head_dim, dim)
            _store(row_starts(k_out, packed, token, head), keys * gain, exists, head_dim)
            values = words.levels(row_starts(v, span, token, head), exists, hadamard, V, v_dim, dim) * (v_scale * gain)
            _store(row_starts(v_out, packed, token, head), values, exists, v_dim)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, exists: tl.tensor, width: tl.constexpr) -> None:
    column = tl.arange(0, x.shape[1])[None, :]
    DTYPE: tl.constexpr = target.dtype.element_ty
    tl.store(target + column, narrow(words.saturated(x, DTYPE), DTYPE), exists[:, None] & (column < width))


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, exists: tl.tensor, width: tl.constexpr, dim: tl.constexpr) -> None:
    column = tl.arange(0, dim)[None, :]
    inside = exists[:, None] & (column < width)
    x = tl.load(source + column, mask=inside, other=0.0)
    tl.store(target + column, widen(x, target.dtype.element_ty), inside)


def gather(problem: Problem) -> Problem:
    """What `staging.choose` made, over packed copies in q's type. An e4m3 cache's descales still apply."""
    heads, widths = problem.kv_heads, (problem.head_dim, problem.v_dim)
    k, v = (problem.q.new_empty((1, problem.capacity, heads, width)) for width in widths)
    size = _GATHERED // 2 if problem.format and problem.tile_dim > 128 else _GATHERED
    programs = min(problem.k_slots(size) * heads, _GATHERING_PER_SM * devices.limits(k.device).sms)
    scales = hadamard = centres = None
    if encoding := problem.encoding:
        scales, hadamard = stored(problem, encoding.scales, encoding.scales)[0], encoding.hadamard
        centres = centre.noticed(problem)
    gain = rotation.gain(problem.head_dim, iterations=hadamard is not None)
    launch = kernel(gather_kernel, size, *widths, problem.tile_dim, problem.format, gain)[(programs,)]
    copies = *stored(problem, problem.k, problem.v), strided(k), strided(v)
    launch(*copies, scales, hadamard, centres, tables_of(problem), *problem.sizes, heads)
    return replace(problem, k=k, v=v, cache=None, encoding=None, format=None)
