"""What the host hands to the latent kernels, beside what it hands to decode's.

A score is the sum of two products: one over a head's main columns, and one over the few that hold RoPE.

| Call                              | Main columns        | RoPE columns        | Values           |
|-----------------------------------|---------------------|---------------------|------------------|
| v is a view of k's first columns  | q's first x v       | q's rest x k's rest | The main columns |
| With `qv`                         | qv x v              | q x k               | The main columns |
| v lies elsewhere                  | q's first x k's     | q's rest x k's rest | Loaded apart     |
"""

from dataclasses import dataclass

from fused_mqa.call.features import Mask


@dataclass(frozen=True)
class LatentSpec:
    """The compile-time constants of the attention kernels."""

    hopper: bool
    heads: int
    group: int
    main_dim: int
    rope_dim: int
    rope_start: int  # in q and k
    v_dim: int
    own_values: bool
    block_q: int
    block_k: int
    row_tiles: int  # of `block_q` rows, for each KV head
    page_size: int  # 0 without pages
    mask: Mask
    batch_block: int  # the schedule holds this many lengths in registers
    balances: bool  # if not, every sequence gets the same number of workers
    has_parts: bool  # whether a sequence may have more queries than `Sizes.q_len`, or none
    pingpong: bool  # whether a block's P x V is held back until the next block's Q x K is nearly over
    split: bool  # whether a sequence's keys may be shared among workers
    spoils: bool  # whether to give NaN to a sequence whose new tokens did not fit


@dataclass(frozen=True)
class MergeSpec:
    """The compile-time constants of the merge kernel. They have the meanings of `CombineSpec`'s."""

    heads: int
    v_dim: int
    rows: int
    parts: int
    dims: int
