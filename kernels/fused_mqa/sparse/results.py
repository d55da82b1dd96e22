"""From a program's running softmax to the call's results, directly or through the kernel that combines splits."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import LN_2, narrow
from fused_mqa.common.scores import Scores, with_sink
from fused_mqa.sm90 import pdl
from fused_mqa.sparse.arguments import Place, Results
from fused_mqa.split.arguments import NO_SCORE
from fused_mqa.split.results import normaliser

# Beside more combining programs than this, those of the next kernel would crowd onto the SMs that have room first.
_FEW_PROGRAMS = tl.constexpr(512)


@triton.jit
def destination(results: Results, place: Place, heads: tl.tensor, splits: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Where each head's weighted sum of values goes."""
    rows = place.token * spec.heads + heads
    if results.partials is not None:
        pointers = results.partials + (rows * splits + place.split) * spec.v_dim
    else:
        pointers = results.out + rows * spec.v_dim
    return pointers


@triton.jit
def finish(
    top: tl.tensor, total: tl.tensor, scores: Scores, results: Results, place: Place, heads: tl.tensor,
    tokens: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores each head's statistics, and returns the factor of its weighted sum. `top` is its largest logit."""
    exists = heads < HEADS
    if results.partials is not None:
        pairs = results.statistics + 2 * ((place.token * HEADS + heads) * splits + place.split)
        tl.store(pairs, top, exists)
        tl.store(pairs + 1, total, exists)
        factor = exists.to(tl.float32)
    else:
        factor = _conclude(top, total, scores, results, place.token, heads, exists, tokens, HEADS)
    return factor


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
    PARTS: tl.constexpr, DIMS: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes `DIMS` columns of one head of one token. All of those store the same statistics."""
    row, parts = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    dims, rows = tl.program_id(1) * DIMS + tl.arange(0, DIMS), row * splits + parts
    pdl.await_previous_kernel(HOPPER)
    if tl.num_programs(0) * tl.num_programs(1) <= _FEW_PROGRAMS:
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
