"""What the host hands to the sparse kernels, and how a program finds its share of a token's indices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fused_mqa.common.integers import cdiv

# Run-time integers. Kernels take them one by one, since Triton specialises on any integer inside a tuple.
SIZES = ("tokens", "splits", "slots", "listed", "extra_slots", "extra_listed")


@dataclass(frozen=True)
class SparseSpec:
    """The compile-time constants. A format is its bytes a token, or 0 for plain values."""

    heads: int
    block_q: int  # the rows that one program takes
    block_tokens: int  # the tokens among them, which then share one list of keys
    block_k: int
    v_dim: int
    rope_dim: int
    format: int
    page_size: int  # 1 if all slots are evenly spaced
    extra_format: int
    extra_page_size: int  # 0 without a second cache
    has_fp8: bool
    hopper: bool

    def units(self, tokens: int, splits: int) -> int:
        """The pieces of work of a call, as `locate` counts them."""
        return cdiv(tokens, self.block_tokens) * splits * cdiv(self.heads, self.block_q)


class Keys(NamedTuple):
    """A cache, and the slots of it that each token has chosen. Strides count the cache's elements."""

    data: Any
    stride_page: Any
    stride_token: Any
    indices: Any
    stride_indices: Any
    lengths: Any  # or None
    owners: Any = None  # where tokens share a list: a byte beside each index, with a bit for each that has chosen it


class Results(NamedTuple):
    out: Any  # contiguous [tokens, heads, v_dim]
    lse: Any  # [heads, tokens], or None
    flash_mla: Any  # [2, tokens, heads] or None: the largest logit, and the LSE as FlashMLA defines it
    partials: Any  # float32 [tokens, heads, splits, v_dim], or None
    statistics: Any  # of the partials, [tokens, heads, splits, 2]: the largest logit, and the sum of the weights


class Place(NamedTuple):
    token: tl.tensor  # or the number of a shared list
    split: tl.tensor
    first_head: tl.tensor


@triton.jit
def locate(unit: tl.tensor, splits: tl.tensor, spec: tl.constexpr) -> Place:
    """Units of work that read the same keys are neighbours, so that they meet in the L2."""
    ACROSS: tl.constexpr = (spec.heads + spec.block_q - 1) // spec.block_q
    share = unit // ACROSS
    return Place((share // splits).to(tl.int64), share % splits, unit % ACROSS * spec.block_q)


@triton.jit
def share_of(
    keys: Keys, listed: tl.tensor, place: Place, splits: tl.tensor, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first of the token's indices that this program takes, and the end of them. Shares are whole blocks."""
    if keys.lengths is not None:
        listed = tl.minimum(tl.maximum(tl.load(keys.lengths + place.token), 0), listed)
    share = (listed + spec.block_k * splits - 1) // (spec.block_k * splits) * spec.block_k
    return place.split * share, tl.minimum(place.split * share + share, listed)
