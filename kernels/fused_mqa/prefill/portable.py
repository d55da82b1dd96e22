"""Prefill in plain Triton: online softmax over blocks of keys, with each product in 16 bits or in 8."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.common import devices, padding_rows, rows, sequences
from fused_mqa.common import scores as scoring
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import kernel
from fused_mqa.common.mask import hide, highest_key, k_block_range, lowest_key
from fused_mqa.common.primitives import LN_2, LOG2_E, dot, narrow, widen
from fused_mqa.common.scores import Scores
from fused_mqa.common.sequences import Batch, Span, Tables
from fused_mqa.common.tensors import View, row_starts, stored, strided
from fused_mqa.config import KernelConfig, UnsupportedError, padded_dim
from fused_mqa.formats import codes
from fused_mqa.formats.codes import CODES_PER_OCTAVE, LOG2_GAIN, MAX_CODE, REFERENCE_CODE
from fused_mqa.formats.operands import Fp8Factors, Operands
from fused_mqa.formats.passes import key_order
from fused_mqa.prefill.target import Target

_FP8_BLOCK = tl.constexpr(codes.BLOCK)
# More columns of the output would not fit the registers. A wider V is shared out, and each share repeats the scores.
_WIDEST_OUT = 256


class _Queries(NamedTuple):
    q: tl.tensor
    scale: tl.tensor
    lowest: tl.tensor
    """Each row's first visible key."""
    highest: tl.tensor


class _Keys(NamedTuple):
    k: View
    v: View
    span: Span
    prepared: tl.tensor
    """In 8 bits, the sequence's first block."""
    lowest: tl.tensor
    """The first one that any row sees. A cache may hold anything before it."""
    head: tl.tensor
    kv_heads: tl.tensor
    slots: tl.tensor
    """In 8 bits, the prepared blocks of all sequences."""
    scales: tl.tensor
    """None in 16 bits."""
    first_column: tl.tensor
    """Of V, which may be wider than a tile."""


@triton.jit
def _load_16bit(
    x: View, keys: _Keys, key: tl.tensor, head_dim: tl.constexpr, dim: tl.constexpr, dtype: tl.constexpr,
    masked: tl.constexpr, first_column: tl.tensor = 0,
) -> tl.tensor:  # fmt: skip
    """An e4m3 cache is widened to `dtype`."""
    column = first_column + tl.arange(0, dim)[None, :]
    inside = column < head_dim
    if masked:
        inside &= ((key >= keys.lowest) & (key < keys.span.length))[:, None]
    return widen(tl.load(row_starts(x, keys.span, key, keys.head) + column, mask=inside, other=0.0), dtype)


@triton.jit
def _order(size: tl.constexpr, fp8: tl.constexpr) -> tl.tensor:
    """K's rows are read in the order that V is stored in."""
    return key_order(size) if fp8 else tl.arange(0, size)


@triton.jit
def _load_8bit(
    keys: _Keys, first: tl.tensor, size: tl.constexpr, dim: tl.constexpr, fp8: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The keys' numbers, K, in `fp8` V, and K's scale."""
    first = tl.cast(first, tl.int32)  # the interpreter's loops count in Python integers
    slot = keys.prepared + first // _FP8_BLOCK
    block = slot.to(tl.int64) * keys.kv_heads + keys.head
    start, column = first % _FP8_BLOCK, tl.arange(0, dim)[None, :]
    k = tl.load(keys.k.data + block * (_FP8_BLOCK * dim) + (start + _order(size, fp8))[:, None] * dim + column)
    v = 0.0
    if fp8:
        places = (start + tl.arange(0, size))[:, None]
        v = tl.load(keys.v.data + block * (_FP8_BLOCK * dim) + places + column * _FP8_BLOCK).to(tl.float16)
    return first + _order(size, fp8), k, v, tl.load(keys.scales + keys.head * keys.slots + slot)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: _Queries,
    scores: Scores,
    keys: _Keys,
    first: tl.tensor,
    stop: tl.tensor,
    size: tl.constexpr,
    v_size: tl.constexpr,
    head_dim: tl.constexpr,
    v_dim: tl.constexpr,
    masked: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds blocks `first` to `stop` - 1 to the running maximum, sum of weights and output."""
    top, total, out = state
    dim: tl.constexpr = queries.q.shape[1]
    out_dim: tl.constexpr = out.shape[1]
    fp8: tl.constexpr = keys.scales is not None and keys.v.data.dtype.element_ty.is_fp8()
    for block in range(first, stop):
        if keys.scales is None:
            key, v_key = block * size + tl.arange(0, size), block * size + tl.arange(0, v_size)
            k = _load_16bit(keys.k, keys, key, head_dim, dim, queries.q.dtype, masked)
            v = _load_16bit(keys.v, keys, v_key, v_dim, out_dim, queries.q.dtype, masked, keys.first_column)
            logits = dot(queries.q, tl.trans(k)) * queries.scale
        else:
            key, k, v, k_scale = _load_8bit(keys, block * size, size, dim, fp8)
            if not fp8:
                v_key = block * size + tl.arange(0, v_size)
                v = _load_16bit(
                    keys.v, keys, v_key, v_dim, out_dim, keys.v.data.dtype.element_ty, masked, keys.first_column
                )
            logits = tl.dot(queries.q, tl.trans(k)).to(tl.float32) * (queries.scale * k_scale)
        logits = scoring.logits(logits, scores)
        if masked:
            logits = hide(logits, key[None, :], queries.lowest[:, None], queries.highest[:, None])
        new_top = tl.maximum(top, tl.max(logits, 1))
        shrink, top = tl.exp2(top - new_top), new_top
        if not fp8:
            p = tl.exp2(logits - top[:, None])
        else:  # an e5m2 byte is the high byte of a float16
            code = (logits - top[:, None]) * CODES_PER_OCTAVE + (REFERENCE_CODE + 0.5)
            code = tl.where(code != code, MAX_CODE + 4, tl.maximum(code, 0.0)).to(tl.int16)
            p = (code << 8).to(tl.float16, bitcast=True).to(tl.float32)
        total = total * shrink + tl.sum(p, 1)
        weights, out = narrow(p, v.dtype), out * shrink[:, None]
        if v_size == size:
            out = dot(weights, v, out)
        else:
            early, late = tl.split(weights.reshape(out.shape[0], 2, v_size).permute(0, 2, 1))
            out = dot(
                late,
                _load_16bit(keys.v, keys, v_key + v_size, v_dim, out_dim, v.dtype, masked, keys.first_column),
                dot(early, v, out),
            )
    return top, total, out


@triton.jit(do_not_specialize=[*rows.SIZES, "group", "left", "right", "k_slots"])
def prefill_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: tl.tensor,
    out_rows: padding_rows.OutRows,
    tables: Tables,
    factors: Fp8Factors,
    scores: Scores,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    k_slots: tl.tensor,
    block_q: tl.constexpr,
    block_k: tl.constexpr,
    block_v: tl.constexpr,
    packed_heads: tl.constexpr,
    head_dim: tl.constexpr,
    v_dim: tl.constexpr,
    dim: tl.constexpr,
    out_dim: tl.constexpr,
    window: tl.constexpr,
    mask: tl.constexpr,
) -> None:
    batch, slots = Batch(tables, count, q_rows, k_rows), tl.num_programs(0) // (heads // packed_heads)
    first_column = tl.program_id(1) * out_dim if v_dim > out_dim else 0
    if out_rows is not None:
        padding_rows.clear(out_rows, lse, tables.cu_q, count, q_rows, heads, first_column + tl.arange(0, out_dim))
    # Last tokens first: under a causal mask they take longest.
    slot, first_head = slots - 1 - tl.program_id(0) % slots, tl.program_id(0) // slots * packed_heads
    sequence, span, first, offset = rows.piece(batch, slot, block_q, True, packed_heads)
    if first >= span.length * packed_heads:
        return
    row, column = first + tl.arange(0, block_q), tl.arange(0, dim)[None, :]
    token, head = row // packed_heads, first_head + row % packed_heads
    exists = token < span.length
    inside = exists[:, None] & (column < head_dim)
    row_offsets = (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token

    k_span, kv_head = sequences.keys(batch, sequence), first_head // group
    sequence_head = sequence * (heads // group) + kv_head
    scale = scores.scale
    if factors.qk_scale is not None:
        scale *= tl.load(factors.qk_scale + sequence_head)
    prepared = sequence * 0
    if factors.k_scale is None:
        q_tile = tl.load(row_starts(q, span, token, head) + column, mask=inside, other=0.0)
    else:  # rows past the end repeat the last, and are not stored
        q_tile = tl.load(row_starts(q, span, tl.minimum(token, span.length - 1), head) + column)
        scale = tl.load(factors.q_scale + row_offsets, mask=exists, other=0.0)[:, None] * scale
        prepared = sequences.first_slot(tables.cu_k, k_rows, sequence, _FP8_BLOCK)
    highest = tl.minimum(highest_key(token + offset, right, mask), k_span.length - 1)
    queries = _Queries(q_tile, scale, lowest_key(token + offset, left, mask), highest)
    first_token, last_token = first // packed_heads, tl.minimum((first + block_q - 1) // packed_heads, span.length - 1)
    lowest = lowest_key(first_token + offset, left, mask)
    keys = _Keys(k, v, k_span, prepared, lowest, kv_head, heads // group, k_slots, factors.k_scale, first_column)
    blocks = k_block_range(first_token, last_token, span.length, k_span.length, left, right, mask, block_k)

    # The maximum starts finite, so that a row with every key masked subtracts no infinity from another.
    state = (
        tl.full([block_q], -3.0e38, tl.float32),
        tl.zeros([block_q], tl.float32),
        tl.zeros([block_q, out_dim], tl.float32),
    )
    start, stop, whole_first, whole_stop = blocks
    if window:
        state = _attend(state, queries, scores, keys, start, whole_first, block_k, block_v, head_dim, v_dim, True)
    state = _attend(state, queries, scores, keys, whole_first, whole_stop, block_k, block_v, head_dim, v_dim, False)
    state = _attend(state, queries, scores, keys, whole_stop, stop, block_k, block_v, head_dim, v_dim, True)
    top, total, result = state

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    result /= total[:, None]
    if factors.v_scale is not None:
        result *= tl.where(empty, 0.0, tl.load(factors.v_scale + sequence_head))[:, None]
    gain: tl.constexpr = 0.0 if factors.k_scale is None or factors.v_scale is None else LOG2_GAIN
    row_lse = tl.where(empty, float("-inf"), top + tl.log2(total) - gain)
    if factors.q_shift is not None:
        row_lse += tl.load(factors.q_shift + row_offsets, mask=exists, other=0.0) * LOG2_E
    result, row_lse = scoring.with_sink(result, row_lse, scores, head)
    column = first_column + tl.arange(0, out_dim)[None, :]
    in_value = exists[:, None] & (column < v_dim)
    tl.store(row_starts(out, span, token, head) + column, narrow(result, out.data.dtype.element_ty), mask=in_value)
    if lse is not None:
        tl.store(lse + row_offsets, row_lse * LN_2, mask=exists)


def configure(problem: Problem, wanted: KernelConfig, budget: int) -> KernelConfig:
    """Fills in what `wanted` leaves open."""
    if wanted.pingpong:
        raise UnsupportedError("pingpong=True needs warp roles, which only the Hopper path has")
    if wanted.persistent:
        raise UnsupportedError(
            "persistent=True needs a producer warp to deal out tiles, which only the Hopper path has"
        )
    options, dim, out_dim = problem.options, problem.tile_dim, _out_dim(problem)
    wide, qk8 = dim >= 256, options.fp8 or options.qk_int8
    k_bytes, v_bytes = dim * (1 if qk8 else 2), out_dim * (1 if options.fp8 else 2)
    is_cramped = 64 * k_bytes + 32 * (k_bytes + v_bytes) > budget
    block_q = wanted.block_q or (32 if is_cramped else 64 if wide or problem.max_q * problem.group <= 64 else 128)
    # The interpreter's time goes by the block, not by its size.
    block_k = wanted.block_k or (128 if devices.INTERPRETED and not wide else 32 if wide else 64)
    keys = (32, 64, 128) if qk8 else (16, 32, 64, 128, 256)
    for name, value, allowed in (("block_q", block_q, (16, 32, 64, 128, 256)), ("block_k", block_k, keys)):
        if value not in allowed:
            raise UnsupportedError(f"{name}={value}: here the portable path takes one of {allowed}")
    if wanted.block_v not in (None, block_k, *([] if options.fp8 or block_k == 16 else [block_k // 2])):
        raise UnsupportedError(
            f"block_v={wanted.block_v}: it is block_k ({block_k}) or, in 16 bits and from 16 up, half"
        )
    if wanted.num_warpgroups not in (None, 1, 2, 4):
        raise UnsupportedError(f"num_warpgroups={wanted.num_warpgroups}: the portable path takes 1, 2 or 4")

    def shared_bytes(stages: int) -> int:
        return block_q * k_bytes + stages * block_k * (k_bytes + v_bytes)

    prefetch = wanted.prefetch or max((n for n in (2, 3) if shared_bytes(n) <= budget * 0.8), default=1)
    if shared_bytes(prefetch) > budget:
        raise UnsupportedError(
            f"block_q={block_q}, block_k={block_k} and prefetch={prefetch} need {shared_bytes(prefetch):,} bytes of "
            f"shared memory at head_dim {problem.head_dim}; the GPU has {budget:,}"
        )
    return KernelConfig(
        block_q=block_q,
        block_k=block_k,
        prefetch=prefetch,
        num_warpgroups=wanted.num_warpgroups or (2 if block_q * min(dim, _WIDEST_OUT) >= 128 * 128 else 1),
        pingpong=False,
        persistent=False,
        pack_gqa=problem.group > 1 and wanted.pack_gqa is not False,
        path="portable",
        block_v=wanted.block_v,
    )


def _out_dim(problem: Problem) -> int:
    """The columns of a tile of V."""
    has_own_width = problem.tile_dim > _WIDEST_OUT or (problem.options.qk_int8 and not problem.options.fp8)
    return min(padded_dim(problem.v_dim), _WIDEST_OUT) if has_own_width else problem.tile_dim


def launch(config: KernelConfig, problem: Problem, operands: Operands, target: Target) -> None:
    assert config.block_q and config.num_warpgroups and config.prefetch
    packed_heads, options = problem.group if config.pack_gqa else 1, problem.options
    kv = map(strided, operands[1:3]) if options.fp8 else stored(problem, operands.k, operands.v)
    out_dim = _out_dim(problem)
    tiles = problem.q_slots(config.block_q, packed_heads) * (problem.heads // packed_heads)
    kernel(
        prefill_kernel,
        *(config.block_q, config.block_k, config.block_v or config.block_k, packed_heads),
        *(problem.head_dim, problem.v_dim, problem.tile_dim, out_dim),
        *(problem.has_left_edge, problem.mask),
        num_warps=4 * config.num_warpgroups,
        num_stages=config.prefetch,
    )[tiles, cdiv(problem.v_dim, out_dim)](
        *(strided(operands.q), *kv, strided(target.out), target.lse),
        *(target.padding_rows, target.tables, operands.factors, operands.scores),
        *(*problem.sizes, problem.heads, problem.group, *problem.reach, operands.k.shape[0]),
    )
