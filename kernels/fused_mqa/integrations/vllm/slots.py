"""From the positions that vLLM's indexer chose in each token's request to slots of the cache."""

import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.common import devices
from fused_mqa.common.integers import next_power_of_2
from fused_mqa.common.launcher import kernel

_MOST_AT_ONCE = 2048


def find_slots(positions: Tensor, requests: Tensor, table: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """The `indices` and `lengths` of `sparse_attention`, for `positions` [tokens, k] and each token's row of `table`.

    A position that is negative or past the table gives -1. A length ends with the token's last key.
    """
    tokens, listed = positions.shape
    slots, lengths = positions.new_empty(tokens, listed), positions.new_empty(tokens)
    launch = kernel(slots_kernel, listed, min(next_power_of_2(listed), _MOST_AT_ONCE), page_size)
    if tokens:
        with devices.current(positions.device):
            sizes = positions.stride(0), table.stride(0), *table.shape
            launch[(tokens,)](positions, requests, table, slots, lengths, *sizes)
    return slots, lengths


@triton.jit(do_not_specialize=["stride_table", "rows", "width"])
def slots_kernel(
    positions: tl.tensor, requests: tl.tensor, table: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    stride_positions: tl.tensor, stride_table: tl.tensor, rows: tl.tensor, width: tl.tensor, LISTED: tl.constexpr,
    BLOCK: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    request, length = tl.load(requests + token), tl.zeros([], tl.int32)
    for first in range(0, LISTED, BLOCK):
        index = first + tl.arange(0, BLOCK)
        position = tl.load(positions + token * stride_positions + index, index < LISTED, other=-1)
        exists = (position >= 0) & (position // PAGE < width) & (request >= 0) & (request < rows)
        page = tl.load(table + request.to(tl.int64) * stride_table + position // PAGE, exists, other=0)
        tl.store(slots + token * LISTED + index, tl.where(exists, page * PAGE + position % PAGE, -1), index < LISTED)
        length = tl.maximum(length, tl.max(tl.where(exists, index + 1, 0)))
    tl.store(lengths + token, length)
