"""RoPE as a pass of its own, for the 16-bit kernels. FP8 folds it into its preparation."""

import torch
import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.common import rows
from fused_mqa.common.launcher import kernel
from fused_mqa.common.rows import Rope
from fused_mqa.common.sequences import Batch, Tables, tables_of
from fused_mqa.common.tensors import View, row_starts, strided

_TOKENS = 32


@triton.jit(do_not_specialize=[*rows.SIZES, "limit"])
def rope_kernel(
    source: View,
    target: View,
    rope: Rope,
    tables: Tables,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    limit: tl.tensor,
    of_queries: tl.constexpr,
    size: tl.constexpr,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    _, span, first, origin = rows.piece(Batch(tables, count, q_rows, k_rows), slot, size, of_queries)
    token, column = first + tl.arange(0, size), tl.arange(0, dim)
    exists, position = token < span.length, rows.positions(token, origin, limit)
    x = rows.load(row_starts(source, span, token, head), exists, position, 0, dim, head_dim, rope)
    inside = exists[:, None] & (column < head_dim)[None, :]
    tl.store(row_starts(target, span, token, head) + column[None, :], x, mask=inside)


def rotate(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of Q and K with RoPE applied."""
    return _rotated(problem, problem.q, of_queries=True), _rotated(problem, problem.k, of_queries=False)


def _rotated(problem: Problem, x: torch.Tensor, *, of_queries: bool) -> torch.Tensor:
    out, rope, heads = problem.new_like(x), rows.rope_of(problem), x.shape[2]
    slots = problem.q_slots(_TOKENS) if of_queries else problem.k_slots(_TOKENS)
    launch = kernel(rope_kernel, of_queries, _TOKENS, problem.head_dim, problem.tile_dim)[(slots * heads,)]
    launch(strided(x), strided(out), rope, tables_of(problem), *problem.sizes, heads, rope.cos.shape[0])
    return out
