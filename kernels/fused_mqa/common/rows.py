"""Reads rows of Q, K or V in plain Triton, with RoPE applied on the way."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.common import sequences
from fused_mqa.common.primitives import narrow
from fused_mqa.common.sequences import Batch, Span

SIZES = [*sequences.SIZES, "heads"]


class Rope(NamedTuple):
    """`cos` is None for no RoPE. A kernel that rotates many heads may put their `pair_angles` in the tables' place."""

    cos: tl.tensor
    sin: tl.tensor
    pairs: tl.constexpr
    interleaved: tl.constexpr


_NO_ROPE = Rope(None, None, tl.constexpr(0), tl.constexpr(False))


def rope_of(problem: Problem) -> Rope:
    if problem.rotary is None:
        return _NO_ROPE
    cos, sin = problem.rotary.rotary_cos.contiguous(), problem.rotary.rotary_sin.contiguous()
    return Rope(cos, sin, tl.constexpr(cos.shape[1]), tl.constexpr(problem.options.rotary_interleaved))


@triton.jit
def load(
    rows: tl.tensor,
    exists: tl.tensor,
    position: tl.tensor,
    first: tl.constexpr,
    width: tl.constexpr,
    head_dim: tl.constexpr,
    rope: Rope,
) -> tl.tensor:
    """`width` columns from `first` of the `rows` from `row_starts`, with zeros outside the tensor."""
    column = first + tl.arange(0, width)
    x = tl.load(rows + column[None, :], mask=exists[:, None] & (column < head_dim)[None, :], other=0.0)
    if rope.cos is not None:
        x = narrow(apply_rope(x.to(tl.float32), rows, 1, exists, position, first, rope), x.dtype)
    return x


@triton.jit
def apply_rope(
    x: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    exists: tl.tensor,
    position: tl.tensor,
    first: tl.constexpr,
    rope: Rope,
) -> tl.tensor:
    """RoPE on float32 `x`, the columns from `first` of `rows`. In memory a row's elements are `step` apart."""
    width: tl.constexpr = x.shape[1]
    if rope.interleaved:
        cos, sin = rope.cos, rope.sin
        if cos.dtype.is_ptr():
            cos, sin = pair_angles(rope, exists, position, first, width)
        even, odd = tl.split(x.reshape(x.shape[0], width // 2, 2))
        rotated = tl.interleave(even * cos - odd * sin, odd * cos + even * sin)
    else:
        column = first + tl.arange(0, width)
        rotates = exists[:, None] & (column < 2 * rope.pairs)[None, :]
        across = ((column + rope.pairs) % (2 * rope.pairs)).to(tl.int64) * step
        partner = tl.load(rows + across[None, :], mask=rotates, other=0.0).to(tl.float32)
        cos, sin = _angles(rope, position, column % rope.pairs, rotates)
        rotated = x * cos + tl.where((column < rope.pairs)[None, :], -partner, partner) * sin
    return rotated


@triton.jit
def pair_angles(
    rope: Rope, exists: tl.tensor, position: tl.tensor, first: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For the interleaved layout. One for each pair, not each column: only neighbouring entries load as vectors."""
    pair = first // 2 + tl.arange(0, width // 2)
    return _angles(rope, position, pair, exists[:, None] & (pair < rope.pairs)[None, :])


@triton.jit
def _angles(rope: Rope, position: tl.tensor, pair: tl.tensor, rotates: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    at = position.to(tl.int64)[:, None] * rope.pairs + pair[None, :]
    cos, sin = tl.load(rope.cos + at, mask=rotates, other=1.0), tl.load(rope.sin + at, mask=rotates, other=0.0)
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def piece(
    batch: Batch, slot: tl.tensor, size: tl.constexpr, of_queries: tl.constexpr, per_token: tl.constexpr = 1
) -> tuple[tl.tensor, Span, tl.tensor, tl.tensor]:
    """The sequence that owns `slot`, its rows, the slot's first place, and the position of the sequence's first row."""
    offsets = batch.tables.cu_q if of_queries else batch.tables.cu_k
    rows = batch.q_rows if of_queries else batch.k_rows
    sequence = sequences.owner(offsets, rows, batch.count, slot, size, per_token)
    span, origin = sequences.keys(batch, sequence), slot * 0
    if of_queries:
        k_len, span = span.length, sequences.queries(batch, sequence)
        origin = k_len - span.length
    first = (slot - sequences.first_slot(offsets, rows, sequence, size, per_token)) * size
    return sequence, span, tl.where(first < 0, span.length * per_token, first), origin


@triton.jit
def positions(token: tl.tensor, origin: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A query before the first key counts as position 0."""
    return tl.minimum(tl.maximum(token + origin, 0), limit - 1)
