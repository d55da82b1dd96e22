"""What the host hands to every kernel that reads a cache in pieces."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import triton.language as tl

from fused_mqa.call.features import Mask

# The running maximum before any key is seen. It is finite, so that a masked score minus it is -inf and not NaN.
NO_SCORE = tl.constexpr(-3e38)


@dataclass(frozen=True)
class SplitSpec:
    """The compile-time constants that decide who reads which keys. `scheduler` explains the last three."""

    hopper: bool
    heads: int
    group: int
    v_dim: int
    block_k: int
    mask: Mask
    batch_block: int  # stream-K holds this many lengths in registers; 0 for the fixed schedule
    spacing: str
    long_queries: str

    def schedule(self) -> "SplitSpec":
        """Without an attention kernel's own constants, so that many of those share one combine kernel."""
        return SplitSpec(*(getattr(self, field.name) for field in fields(SplitSpec)))

    def workspace(self, q_len: int, batch: int, workers: int) -> int:
        """The floats of `Destinations.partials`."""
        return q_len * self.heads * workers * (2 if self.batch_block else batch) * (self.v_dim + 1)


@dataclass(frozen=True)
class AttendSpec(SplitSpec):
    block_q: int
    split: bool  # whether a sequence's keys may be shared among workers
    spoils: bool  # whether to give NaN to a sequence that lacks some of its tokens


@dataclass(frozen=True)
class CombineTile:
    """A combine program merges `dims` values of each of `rows` rows, `parts` partial results at a time."""

    rows: int
    parts: int
    dims: int
    loops: bool = False  # if not, the grid has a program for each tile that there can be
    # Whether the next kernel may start at once. If that is another step, its programs would crowd any SM with room.
    releases_early: bool = False


class Lengths(NamedTuple):
    """Per-sequence int32 tensors. Where one is None, its counterpart in `Sizes` holds for the whole batch."""

    cached: Any
    new: Any
    leftpad: Any
    room: Any
    cu_q: Any  # these two are those of `storage.Packing`
    used_q: Any
    is_lost: Any  # bool: see `storage.Cached`


class Sizes(NamedTuple):
    """Run-time integers. Kernels take them one by one, since Triton specialises on any integer inside a tuple."""

    batch: Any
    q_len: Any  # the queries of a sequence that are taken at once
    q_rows: Any  # of a batch entry of q
    capacity: Any
    cached: Any
    new: Any
    left: Any
    right: Any
    workers: Any  # in all under stream-K, per sequence under the fixed schedule


class Destinations(NamedTuple):
    out: Any  # [entry, row, heads, v_dim]
    lse: Any  # [entry, heads, row], or None
    partials: Any  # float32 [q_len * heads, slots, v_dim] and after it [q_len * heads, slots], or None
