"""From a program's running softmax to the call's results, directly or through the kernel that combines splits."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import LN_2, narrow
from fused_mqa.common.scores import Scores, with_sink
from fused_mqa.sm90 import pdl
from fused_mqa.sparse.arguments import Place, Results
from fused_mqa.split.arguments import NO_SCORE
from fused_mqa.split.results import normaliser

COMBINED_DIMS = tl.constexpr(64)


@triton.jit
def finish(
    top: tl.tensor, total: tl.tensor, scores: Scores, results: Results, place: Place, heads: tl.tensor,
    tokens: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr, V_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Stores each head's statistics. Returns where its weighted sum of values goes, and the factor that it takes."""
    rows, exists = place.token * HEADS + heads, heads < HEADS
    if results.partials is not None:
        rows = rows * splits + place.split
        tl.store(results.statistics + 2 * rows, top, exists)
        tl.store(results.statistics + 2 * rows + 1, total, exists)
        pointers, factor = results.partials + rows * V_DIM, exists.to(tl.float32)
    else:
        factor = _conclude(top, total, scores, results, place.token, heads, exists, tokens, HEADS)
        pointers = results.out + rows * V_DIM
    return pointers, factor


@triton.jit
def _conclude(
    top: tl.tensor, total: tl.tensor, scores: Scores, results: Results, token: tl.tensor, heads: tl.tensor,
    exists: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    factor, lse = normaliser(top, total)
    if results.flash_mla is not None:
        rows = results.flash_mla + token * HEADS + heads
        tl.store(rows, tl.where(total == 0, float("-inf"), top * LN_2), exists)
        tl.store(rows + tokens.to(tl.int64) * HEADS, tl.where(total == 0, float("inf"), lse * LN_2), exists)
    if scores.sinks is not None:
        factor, lse = with_sink(factor, lse, scores, heads, exists)
        takes_all = tl.load(scores.sinks + heads, exists, other=0).to(tl.float32) == float("inf")
        factor, lse = tl.where(takes_all, 0.0, factor), tl.where(takes_all, float("inf"), lse)
    if results.lse is not None:
        tl.store(results.lse + heads.to(tl.int64) * tokens + token, lse * LN_2, exists)
    return factor


@triton.jit(do_not_specialize=["tokens", "splits"])
def combine_kernel(
    scores: Scores, results: Results, tokens: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr, V_DIM: tl.constexpr,
    PARTS: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes some columns of one head of one token. All of those store the same statistics."""
    row, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    dims, rows = tl.program_id(1) * COMBINED_DIMS + tl.arange(0, COMBINED_DIMS), row * splits + parts
    pdl.await_previous_kernel(HOPPER)
    pdl.release_next_kernel(HOPPER)
    tops = tl.load(results.statistics + 2 * rows, parts < splits, other=NO_SCORE)
    totals = tl.load(results.statistics + 2 * rows + 1, parts < splits, other=0.0)
    sums = tl.load(results.partials + rows[:, None] * V_DIM + dims[None, :], (parts < splits)[:, None], other=0.0)
    top = tl.max(tops)
    weights, head = tl.exp2(tops - top), row % HEADS
    total = tl.sum(totals * weights)
    factor = _conclude(top, total, scores, results, row // HEADS, head, head < HEADS, tokens, HEADS)
    out = tl.sum(sums * weights[:, None], 0) * factor
    tl.store(results.out + row * V_DIM + dims, narrow(out, results.out.dtype.element_ty))
