"""The two numbers that a query row's gradients need, laid out for whole tiles to be read without a mask."""

from typing import Any

import torch
import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.common import rows, sequences
from fused_mqa.common.launcher import kernel
from fused_mqa.common.primitives import LOG2_E
from fused_mqa.common.scores import scores_of
from fused_mqa.common.sequences import Batch, Tables, tables_of
from fused_mqa.common.tensors import View, row_starts, strided

# Each sequence's queries are padded to a multiple of this.
TILE = tl.constexpr(64)


@triton.jit
def first_tile(batch: Batch, sequence: tl.tensor, head: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Where one head of a sequence starts among the tiles of all heads, each of which has `slots`."""
    return head * slots + sequences.first_slot(batch.tables.cu_q, batch.q_rows, sequence, TILE)


@triton.jit(do_not_specialize=rows.SIZES)
def stats_kernel(
    out: View,
    d_out: View,
    lse: tl.tensor,
    d_lse: tl.tensor,
    stats: tl.tensor,
    tables: Tables,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    v_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    _, span, first, _ = rows.piece(Batch(tables, count, q_rows, k_rows), slot, TILE, True)
    token, column = first + tl.arange(0, TILE), tl.arange(0, dim)[None, :]
    exists = token < span.length
    inside = exists[:, None] & (column < v_dim)
    result = tl.load(row_starts(out, span, token, head) + column, mask=inside, other=0.0)
    gradient = tl.load(row_starts(d_out, span, token, head) + column, mask=inside, other=0.0)
    mean = tl.sum(result.to(tl.float32) * gradient.to(tl.float32), 1)
    offsets = (span.entry.to(tl.int64) * heads + head) * q_rows + span.start + token
    if d_lse is not None:
        mean -= tl.load(d_lse + offsets, mask=exists, other=0.0)
    row_lse = tl.load(lse + offsets, mask=exists, other=float("-inf"))
    empty = row_lse == float("-inf")
    at = stats + (head * (tl.num_programs(0) // heads) + slot).to(tl.int64) * (2 * TILE) + tl.arange(0, TILE)
    tl.store(at, tl.where(empty, float("inf"), row_lse * LOG2_E))
    tl.store(at + TILE, tl.where(empty, 0.0, mean))


def row_stats(
    problem: Problem, out: torch.Tensor, lse: torch.Tensor, d_out: torch.Tensor, d_lse: torch.Tensor | None
) -> torch.Tensor:
    """float32 [head, slot, 2, TILE]: each row's LSE in base 2, and the weighted mean of its weights' gradients.

    Padding, and a row that sees no key, get an LSE of +inf, which makes every weight 0.
    """
    slots = problem.q_slots(TILE.value)
    stats = lse.new_empty(problem.heads, slots, 2, TILE.value)
    kernel(stats_kernel, problem.v_dim, problem.tile_dim)[(slots * problem.heads,)](
        strided(out),
        strided(d_out),
        lse.contiguous(),
        None if d_lse is None else d_lse.contiguous(),
        stats,
        tables_of(problem),
        *problem.sizes,
        problem.heads,
    )
    return stats


def shared_arguments(problem: Problem) -> tuple[Any, ...]:
    """What each kernel that reads the statistics takes after its tensors, from `tables` to `slots`."""
    sizes = *problem.sizes, problem.heads, problem.group, *problem.reach, problem.q_slots(TILE.value)
    return tables_of(problem), scores_of(problem), problem.options.softmax_scale, *sizes
