"""The kernel that ends a call over a cache: it advances the lengths, and gives NaN where tokens were lost."""

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.primitives import narrow
from fused_mqa.common.tensors import View, row_offsets
from fused_mqa.sm90 import pdl
from fused_mqa.split.arguments import Lengths, Sizes
from fused_mqa.split.extents import wanted_extent

SEQUENCES = tl.constexpr(128)  # in one program
_VALUES = tl.constexpr(512)  # that are written at a time


@triton.jit(do_not_specialize=["batch", "q_rows", "capacity", "cached", "new", "heads", "v_dim"])
def advance_kernel(
    lengths: Lengths, overflowed: tl.tensor, out: View, lse: tl.tensor, batch: tl.tensor, q_rows: tl.tensor,
    capacity: tl.tensor, cached: tl.tensor, new: tl.tensor, heads: tl.tensor, v_dim: tl.tensor, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """With `overflowed`, it adds to `lengths.cached` what was appended, and flags the sequences that had no room.

    With `out`, the queries of those, and of any that were flagged before, get NaN.
    """
    pdl.await_previous_kernel(HOPPER)
    pdl.release_next_kernel(HOPPER)
    b = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)
    live = b < batch
    sizes = Sizes(batch, 0, 0, capacity, cached, new, 0, 0, 0)
    before, wanted, fits = wanted_extent(lengths, sizes, tl.minimum(b, batch - 1))
    is_lost = live & ~fits
    if lengths.is_lost is not None:
        is_lost = tl.load(lengths.is_lost + b, live, other=False)
    if overflowed is not None:
        is_lost |= tl.load(overflowed + b, live, other=False)
        # Other threads may hold copies of the same length, and must all have read it.
        tl.debug_barrier()
        tl.store(lengths.cached + b, before + wanted, live & fits)
        tl.store(overflowed + b, True, is_lost)
    if out is not None:
        lost = tl.min(tl.where(is_lost, b, batch))
        while lost < batch:
            _spoil(out, lse, sequences.span_of(lengths.cu_q, lengths.used_q, q_rows, lost), q_rows, heads, v_dim)
            lost = tl.min(tl.where(is_lost & (b > lost), b, batch))


@triton.jit
def _spoil(
    out: View, lse: tl.tensor, queries: sequences.Span, q_rows: tl.tensor, heads: tl.tensor, v_dim: tl.tensor
) -> None:
    b, nan = queries.entry, tl.full([_VALUES], float("nan"), tl.float32)
    for token in range(queries.length):
        row = queries.start + tl.cast(token, tl.int32)
        for first in range(0, heads * v_dim, _VALUES):
            head, dim = (first + tl.arange(0, _VALUES)) // v_dim, (first + tl.arange(0, _VALUES)) % v_dim
            pointers = out.data + row_offsets(out, b, row, head) + dim * out.stride_dim
            tl.store(pointers, narrow(nan, out.data.dtype.element_ty), head < heads)
            if lse is not None:
                tl.store(lse + (b.to(tl.int64) * heads + head) * q_rows + row, nan, (head < heads) & (dim == 0))
