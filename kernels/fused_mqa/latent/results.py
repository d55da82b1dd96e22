"""Where a piece's results go: to the output, or among the partial results in the form that decode's combine reads."""

import triton
import triton.language as tl

from fused_mqa.common.primitives import LN_2
from fused_mqa.common.scores import Scores, with_sink
from fused_mqa.decode.arguments import Destinations, Sizes
from fused_mqa.decode.scheduler import spoilt
from fused_mqa.latent import scheduler
from fused_mqa.latent.scheduler import Piece


@triton.jit
def out_rows(
    results: Destinations, piece: Piece, offsets: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Columns of pointers to the rows of a whole piece, and of whether those exist."""
    queries = piece.extent.queries
    tokens, heads, exists = scheduler.rows_of(piece.extent, offsets, spec)
    first = (queries.entry.to(tl.int64) * sizes.q_rows + queries.start) * spec.heads
    return (results.out + first * spec.v_dim + (tokens * spec.heads + heads) * spec.v_dim)[:, None], exists[:, None]


@triton.jit
def partial_rows(
    results: Destinations, piece: Piece, offsets: tl.tensor, sizes: Sizes, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same for any other piece."""
    tokens, heads, exists = scheduler.rows_of(piece.extent, offsets, spec)
    places = (tokens * spec.heads + heads) * scheduler.count_slots(sizes) + piece.slot
    return (results.partials + places.to(tl.int64) * spec.v_dim)[:, None], exists[:, None]


@triton.jit
def finish_softmax(
    results: Destinations, scores: Scores, piece: Piece, offsets: tl.tensor, top: tl.tensor, total: tl.tensor,
    sizes: Sizes, spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the LSE of rows whose weights are relative to `top`, and returns the factors of their outputs."""
    queries, divisor = piece.extent.queries, tl.where(total == 0, 1.0, total)
    tokens, heads, exists = scheduler.rows_of(piece.extent, offsets, spec)
    factor, lse = 1 / divisor, tl.where(total == 0, float("-inf"), top + tl.log2(divisor))
    factor, lse = with_sink(factor, lse, scores, heads, exists & piece.leads)  # once, with the unit's first block
    factor, lse = spoilt(factor, piece.extent, spec), spoilt(lse, piece.extent, spec)
    if spec.split and not piece.is_whole:
        slots = scheduler.count_slots(sizes)
        lses = results.partials + slots.to(tl.int64) * sizes.q_len * spec.heads * spec.v_dim
        tl.store(lses + (tokens * spec.heads + heads) * slots + piece.slot, lse, exists)
    elif results.lse is not None:
        places = (queries.entry.to(tl.int64) * spec.heads + heads) * sizes.q_rows + queries.start + tokens
        tl.store(results.lse + places, lse * LN_2, exists)
    return factor
