"""Which rows a prefill launch computes, and where they go."""

from typing import NamedTuple

from torch import Tensor

from fused_mqa.common.padding_rows import OutRows
from fused_mqa.common.sequences import Tables


class Target(NamedTuple):
    tables: Tables
    out: Tensor
    lse: Tensor | None
    padding_rows: OutRows | None
    """Given if it falls to this launch to clear the rows of no sequence."""
