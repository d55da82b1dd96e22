"""Rows of a packed batch that lie before the first sequence or after the last. They get 0, and an LSE of -inf.

The attention kernels see to that themselves: a launch of its own would slow every call, and few have such rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Results
from fused_mqa.common import sequences


class OutRows(NamedTuple):
    data: tl.tensor
    stride_row: tl.tensor
    stride_head: tl.tensor
    width: tl.tensor


def out_rows(out: Tensor) -> OutRows:
    _, stride_row, stride_head, _ = out.stride()
    return OutRows(out, stride_row, stride_head, out.shape[3])


def cleared(out: Tensor, lse: Tensor | None) -> Results:
    """With `seqused_q` such rows lie between the sequences too, so the host clears everything beforehand."""
    return out.zero_(), None if lse is None else lse.fill_(-torch.inf)


@triton.jit
def clear(
    out: OutRows,
    lse: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    column: tl.tensor,
) -> None:
    """Every program must come here. `column` counts up to the width or past it, in a layout of the caller's."""
    owned = sequences.all_rows(offsets, count, rows, column % column.shape[0])
    for row in range(tl.program_id(0), (rows - owned.length) * heads, tl.num_programs(0)):
        token, head = tl.cast(row // heads, tl.int32), tl.cast(row % heads, tl.int64)
        token = (token + owned.length * (token >= owned.start).to(tl.int32)).to(tl.int64)
        tl.store(out.data + (token * out.stride_row + head * out.stride_head) + column, 0.0, column < out.width)
        if lse is not None:
            tl.store(lse + head * rows + token, float("-inf"))
