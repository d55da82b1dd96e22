"""Where a piece's results go: to the output, or among the partial results. A row is `token * heads + head`."""

import triton
import triton.language as tl

from fused_mqa.common import padding_rows
from fused_mqa.common.primitives import LN_2, narrow
from fused_mqa.common.scores import Scores, with_sink
from fused_mqa.common.sequences import Span
from fused_mqa.split.arguments import Destinations, Lengths, Sizes
from fused_mqa.split.scheduler import Piece, count_slots


@triton.jit
def normaliser(top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor and the LSE of rows whose weights, relative to `top`, add up to `total`. Without keys it is -inf."""
    divisor = tl.where(total == 0, 1.0, total)
    return 1 / divisor, tl.where(total == 0, float("-inf"), top + tl.log2(divisor))


@triton.jit
def out_rows(results: Destinations, queries: Span, rows: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> tl.tensor:
    first = (queries.entry.to(tl.int64) * sizes.q_rows + queries.start) * spec.heads
    return results.out + first * spec.v_dim + rows * spec.v_dim


@triton.jit
def partial_rows(results: Destinations, slot: tl.tensor, rows: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> tuple:
    """Pointers to the rows, and to their LSEs."""
    slots = count_slots(sizes, spec)
    places, lses = rows * slots + slot, results.partials + slots.to(tl.int64) * sizes.q_len * spec.heads * spec.v_dim
    return results.partials + places.to(tl.int64) * spec.v_dim, lses + places


@triton.jit
def store_lse(
    results: Destinations, lse: tl.tensor, queries: Span, tokens: tl.tensor, heads: tl.tensor, exists: tl.tensor,
    sizes: Sizes, spec: tl.constexpr,
) -> None:  # fmt: skip
    if results.lse is not None:
        places = (queries.entry.to(tl.int64) * spec.heads + heads) * sizes.q_rows + queries.start + tokens
        tl.store(results.lse + places, lse * LN_2, exists)


@triton.jit
def finish(
    x: tl.tensor, lse: tl.tensor, scores: Scores, results: Destinations, piece: Piece, tokens: tl.tensor,
    heads: tl.tensor, sizes: Sizes, spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the LSE, which comes in base 2. Returns `x`, the rows or a factor of each, as it is to be stored."""
    exists = tokens < piece.extent.queries.length
    x, lse = with_sink(x, lse, scores, heads, exists & piece.leads)  # once, with the unit's first block
    if spec.spoils:  # without the new tokens, a result would look right
        x, lse = tl.where(piece.extent.fits, x, float("nan")), tl.where(piece.extent.fits, lse, float("nan"))
    if spec.split and not piece.is_whole:
        tl.store(partial_rows(results, piece.slot, tokens * spec.heads + heads, sizes, spec)[1], lse, exists)
    else:
        store_lse(results, lse, piece.extent.queries, tokens, heads, exists, sizes, spec)
    return x


@triton.jit
def store(
    out: tl.tensor, lse: tl.tensor, scores: Scores, results: Destinations, piece: Piece, tokens: tl.tensor,
    heads: tl.tensor, dims: tl.tensor, sizes: Sizes, spec: tl.constexpr,
) -> None:  # fmt: skip
    """The whole of a piece's results, from registers."""
    out = finish(out, lse, scores, results, piece, tokens, heads, sizes, spec)
    store_rows(out, results, piece, tokens, heads, dims, sizes, spec)


@triton.jit
def store_rows(
    out: tl.tensor, results: Destinations, piece: Piece, tokens: tl.tensor, heads: tl.tensor, dims: tl.tensor,
    sizes: Sizes, spec: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of the rows, after `finish`."""
    rows = tokens * spec.heads + heads
    inside = (tokens < piece.extent.queries.length)[:, None]
    if spec.v_dim != dims.shape[0]:
        inside &= (dims < spec.v_dim)[None, :]
    if spec.split and not piece.is_whole:
        tl.store(partial_rows(results, piece.slot, rows, sizes, spec)[0][:, None] + dims[None, :], out, inside)
    else:
        pointers = out_rows(results, piece.extent.queries, rows, sizes, spec)[:, None] + dims[None, :]
        tl.store(pointers, narrow(out, results.out.dtype.element_ty), inside)


@triton.jit
def clear_padding(results: Destinations, lengths: Lengths, dims: tl.tensor, sizes: Sizes, spec: tl.constexpr) -> None:
    """The rows of a packed output that belong to no sequence."""
    if lengths.cu_q is not None:
        rows = padding_rows.OutRows(results.out, spec.heads * spec.v_dim, spec.v_dim, spec.v_dim)
        padding_rows.clear(rows, results.lse, lengths.cu_q, sizes.batch, sizes.q_rows, spec.heads, dims)
