"""What the host hands to the latent kernels, beside what it hands to decode's.

A score is the sum of two products: one over a head's main columns, and one over the few that hold RoPE.

| Call                              | Main columns        | RoPE columns        | Values           |
|-----------------------------------|---------------------|---------------------|------------------|
| v is a view of k's first columns  | q's first x v       | q's rest x k's rest | The main columns |
| With `qv`                         | qv x v              | q x k               | The main columns |
| v lies elsewhere                  | q's first x k's     | q's rest x k's rest | Loaded apart     |
"""

from dataclasses import dataclass

from fused_mqa.split.arguments import AttendSpec


@dataclass(frozen=True)
class LatentSpec(AttendSpec):
    """The compile-time constants of the attention kernels."""

    main_dim: int
    rope_dim: int
    rope_start: int  # in q and k
    own_values: bool
    row_tiles: int  # of `block_q` rows, for each KV head
    page_size: int  # 0 without pages
    pingpong: bool  # whether a block's P x V is held back until the next block's Q x K is nearly over
    stages: int  # these two are those of `DecodeSpec`
    starts_late: bool
