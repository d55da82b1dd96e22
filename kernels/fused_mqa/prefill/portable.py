"""Prefill in plain Triton: online softmax over blocks of keys, with each product in 16 bits or in 8."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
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
from fused_mqa.formats.operands import Fp8Factors, Operands, load_factor
from fused_mqa.formats.passes import key_order
from fused_mqa.prefill.target import Target

_FP8_BLOCK = tl.constexpr(codes.BLOCK)
# More columns of the output would not fit the registers. A wider V is shared out, and each share repeats the scores.
_WIDEST_OUT = 256
# Where warps multiply by themselves: `block_q`, `block_k` and `num_warpgroups` for each width. They are the largest
# that do not spill in 16 bits, over a paged or e4m3 cache, and with 8-bit scores.
_WARP_TILES = {
    64: ((128, 64, 1), (128, 64, 1), (128, 64, 1)),
    128: ((128, 32, 1), (128, 64, 2), (128, 64, 2)),
    256: ((128, 32, 2), (128, 16, 2), (64, 32, 2)),
    512: ((64, 16, 1), (64, 16, 1), (64, 16, 1)),
}


class _Queries(NamedTuple):
    q: tl.tensor
    scale: tl.tensor
    lowest: tl.tensor
    """A column of each row's first visible key, or None where that is the sequence's first."""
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
    x: View, keys: _Keys, first: tl.tensor, size: tl.constexpr, column: tl.tensor, width: tl.constexpr,
    masked: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`size` rows from key `first`."""
    row, inside = tl.arange(0, size), column < width
    if masked:
        inside &= ((row >= keys.lowest - first) & (row < keys.span.length - first))[:, None]
    if x.page_size:
        starts = row_starts(x, keys.span, first + row, keys.head)
    else:  # only a scalar changes from block to block
        starts = row_starts(x, keys.span, row, keys.head) + first.to(tl.int64) * x.stride_row
    return tl.load(starts + column, mask=inside, other=0.0)


@triton.jit
def _prepared(keys: _Keys, first: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """In 8 bits, the offset of the block that holds key `first`, and K's scale there."""
    slot = keys.prepared + first // _FP8_BLOCK
    offset = (slot.to(tl.int64) * keys.kv_heads + keys.head) * (_FP8_BLOCK * dim)
    return offset, tl.load(keys.scales + keys.head * keys.slots + slot)


@triton.jit
def _add_values(
    out: tl.tuple, p: tl.tensor, q: tl.tensor, keys: _Keys, first: tl.tensor, v_dim: tl.constexpr, masked: tl.constexpr
) -> tl.tuple:
    """Adds the weights `p` times the values from key `first` on to each panel of the output."""
    size: tl.constexpr = p.shape[1]
    added: tl.tuple = ()
    for i in tl.static_range(len(out)):
        column = keys.first_column + i * out[0].shape[1] + tl.arange(0, out[0].shape[1])[None, :]
        if keys.scales is None:  # an e4m3 cache is widened
            v = widen(_load_16bit(keys.v, keys, first, size, column, v_dim, masked), q.dtype)
        elif keys.v.data.dtype.element_ty.is_fp8():
            place = (first % _FP8_BLOCK + tl.arange(0, size))[:, None] + column * _FP8_BLOCK
            v = tl.load(keys.v.data + _prepared(keys, first, q.shape[1])[0] + place).to(tl.float16)
        else:
            v = _load_16bit(keys.v, keys, first, size, column, v_dim, masked)
        added += (dot(narrow(p, v.dtype), v, out[i]),)
    return added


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
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Adds blocks `first` to `stop` - 1 to the running maximum, sum of weights and output."""
    top, total, out = state
    q, column = queries.q, tl.arange(0, queries.q.shape[1])[None, :]
    fp8: tl.constexpr = keys.scales is not None and keys.v.data.dtype.element_ty.is_fp8()
    for block in range(first, stop):
        start = tl.cast(block * size, tl.int32)  # the interpreter's loops count in Python integers
        order = key_order(size) if fp8 else tl.arange(0, size)  # K's rows are read in the order that V is stored in
        if keys.scales is None:
            k = widen(_load_16bit(keys.k, keys, start, size, column, head_dim, masked), q.dtype)
            logits = dot(q, tl.trans(k)) * queries.scale
        else:
            offset, k_scale = _prepared(keys, start, q.shape[1])
            k = tl.load(keys.k.data + offset + (start % _FP8_BLOCK + order)[:, None] * q.shape[1] + column)
            logits = tl.dot(q, tl.trans(k)).to(tl.float32) * (queries.scale * k_scale)
        logits = scoring.logits(logits, scores)
        if masked:
            logits = hide(logits, start + order[None, :], queries.lowest, queries.highest)
        new_top = tl.maximum(top, tl.max(logits, 1))
        shrink, top = tl.exp2(top - new_top), new_top
        if not fp8:
            p = tl.exp2(logits - top[:, None])
        else:  # an e5m2 byte is the high byte of a float16
            code = (logits - top[:, None]) * CODES_PER_OCTAVE + (REFERENCE_CODE + 0.5)
            code = tl.where(code != code, MAX_CODE + 4, tl.maximum(code, 0.0)).to(tl.int16)
            p = (code << 8).to(tl.float16, bitcast=True).to(tl.float32)
        total = total * shrink + tl.sum(p, 1)
        out = [panel * shrink[:, None] for panel in out]
        if v_size != size:
            early, p = tl.split(p.reshape(p.shape[0], 2, v_size).permute(0, 2, 1))
            out = _add_values(out, early, q, keys, start, v_dim, masked)
        out = _add_values(out, p, q, keys, start + (size - v_size), v_dim, masked)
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
    panel: tl.constexpr,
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
        scale *= load_factor(factors.qk_scale, sequence_head, factors.period)
    prepared = sequence * 0
    if factors.k_scale is None:
        q_tile = tl.load(row_starts(q, span, token, head) + column, mask=inside, other=0.0)
    else:  # rows past the end repeat the last, and are not stored
        q_tile = tl.load(row_starts(q, span, tl.minimum(token, span.length - 1), head) + column)
        scale = tl.load(factors.q_scale + row_offsets, mask=exists, other=0.0)[:, None] * scale
        prepared = sequences.first_slot(tables.cu_k, k_rows, sequence, _FP8_BLOCK)
    highest = tl.minimum(highest_key(token + offset, right, mask), k_span.length - 1)
    queries = _Queries(
        q_tile, scale, lowest_key(token + offset, left, mask)[:, None] if window else None, highest[:, None]
    )
    first_token, last_token = first // packed_heads, tl.minimum((first + block_q - 1) // packed_heads, span.length - 1)
    lowest = lowest_key(first_token + offset, left, mask) if window else 0
    keys = _Keys(k, v, k_span, prepared, lowest, kv_head, heads // group, k_slots, factors.k_scale, first_column)
    blocks = k_block_range(first_token, last_token, span.length, k_span.length, left, right, mask, block_k)

    # The maximum starts finite, so that a row with every key masked subtracts no infinity from another.
    zeros = [tl.zeros([block_q, panel], tl.float32) for _ in (0,) * (out_dim // panel)]
    state = tl.full([block_q], -3.0e38, tl.float32), tl.zeros([block_q], tl.float32), zeros
    start, stop, whole_first, whole_stop = blocks
    if window:
        state = _attend(state, queries, scores, keys, start, whole_first, block_k, block_v, head_dim, v_dim, True)
    state = _attend(state, queries, scores, keys, whole_first, whole_stop, block_k, block_v, head_dim, v_dim, False)
    state = _attend(state, queries, scores, keys, whole_stop, stop, block_k, block_v, head_dim, v_dim, True)
    top, total, result = state

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    factor = 1 / total
    if factors.v_scale is not None:
        factor *= tl.where(empty, 0.0, load_factor(factors.v_scale, sequence_head, factors.period))
    gain: tl.constexpr = 0.0 if factors.k_scale is None or factors.v_scale is None else LOG2_GAIN
    row_lse = tl.where(empty, float("-inf"), top + tl.log2(total) - gain)
    if factors.q_shift is not None:
        row_lse += tl.load(factors.q_shift + row_offsets, mask=exists, other=0.0) * LOG2_E
    factor, row_lse = scoring.with_sink(factor, row_lse, scores, head)
    for i in tl.static_range(len(result)):
        column = first_column + i * panel + tl.arange(0, panel)[None, :]
        value = narrow(result[i] * factor[:, None], out.data.dtype.element_ty)
        tl.store(row_starts(out, span, token, head) + column, value, mask=exists[:, None] & (column < v_dim))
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
    qk8 = options.fp8 or options.qk_int8
    k_bytes, v_bytes = dim * (1 if qk8 else 2), out_dim * (1 if options.fp8 else 2)
    if warp_mma := _has_warp_mma(problem):
        usual_q, block_k, groups = _WARP_TILES[dim][2 if qk8 else problem.page_size > 0 or problem.k.dtype == E4M3]
    else:  # the interpreter's time goes by the block, not by its size
        usual_q, block_k, groups = (64, 32, 2) if dim >= 256 else (128, 128 if devices.INTERPRETED else 64, dim // 64)
    block_q = wanted.block_q or (64 if problem.max_q * problem.group <= 64 else usual_q)
    block_k = wanted.block_k or block_k
    if block_q != usual_q:
        groups = 2 if block_q * min(dim, _WIDEST_OUT) >= 128 * 128 else 1
    groups = wanted.num_warpgroups or groups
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
        buffers = max(stages - 1, 1) if warp_mma else stages  # a warp's registers are its last stage
        weights = 0 if block_q >= 64 * groups else 2 * block_q * block_k  # between warps that share rows
        return block_q * k_bytes + buffers * block_k * (k_bytes + v_bytes) + weights

    room = budget if warp_mma else budget * 0.8
    prefetch = wanted.prefetch or max((n for n in (2, 3) if shared_bytes(n) <= room), default=1)
    if shared_bytes(prefetch) > budget:
        raise UnsupportedError(
            f"block_q={block_q}, block_k={block_k} and prefetch={prefetch} need {shared_bytes(prefetch):,} bytes of "
            f"shared memory at head_dim {problem.head_dim}; the GPU has {budget:,}"
        )
    return KernelConfig(
        block_q=block_q,
        block_k=block_k,
        prefetch=prefetch,
        num_warpgroups=groups,
        pingpong=False,
        persistent=False,
        pack_gqa=problem.group > 1 and wanted.pack_gqa is not False,
        path="portable",
        block_v=wanted.block_v,
    )


def _has_warp_mma(problem: Problem) -> bool:
    """Whether each warp multiplies by itself, from registers (`mma.sync`), as on all but SM90 and SM100."""
    return devices.limits(problem.q.device).capability[0] in (8, 12)


def _out_dim(problem: Problem) -> int:
    """The columns of a tile of V."""
    has_own_width = problem.tile_dim > _WIDEST_OUT or (problem.options.qk_int8 and not problem.options.fp8)
    return min(padded_dim(problem.v_dim), _WIDEST_OUT) if has_own_width else problem.tile_dim


def launch(config: KernelConfig, problem: Problem, operands: Operands, target: Target) -> None:
    assert config.block_q and config.num_warpgroups and config.prefetch
    packed_heads, options = problem.group if config.pack_gqa else 1, problem.options
    kv = map(strided, operands[1:3]) if options.fp8 else stored(problem, operands.k, operands.v)
    out_dim = _out_dim(problem)
    # Triton shares the rows of such products out among the warps only if the last one is no wider than it is tall.
    by_rows = _has_warp_mma(problem) and config.block_q >= 64 * config.num_warpgroups
    panel = min(out_dim, config.block_q) if by_rows else out_dim
    tiles = problem.q_slots(config.block_q, packed_heads) * (problem.heads // packed_heads)
    kernel(
        prefill_kernel,
        *(config.block_q, config.block_k, config.block_v or config.block_k, packed_heads),
        *(problem.head_dim, problem.v_dim, problem.tile_dim, out_dim, panel),
        *(problem.has_left_edge, problem.mask),
        num_warps=4 * config.num_warpgroups,
        num_stages=config.prefetch,
    )[tiles, cdiv(problem.v_dim, out_dim)](
        *(strided(operands.q), *kv, strided(target.out), target.lse),
        *(target.padding_rows, target.tables, operands.factors, operands.scores),
        *(*problem.sizes, problem.heads, problem.group, *problem.reach, operands.k.shape[0]),
    )
