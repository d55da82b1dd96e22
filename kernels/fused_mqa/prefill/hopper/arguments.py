"""The groups in which the prefill kernel hands its arguments to the warp roles."""

from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from fused_mqa.sm90.boxes import Boxes
from fused_mqa.sm90.pipeline import Ring


class Sources(NamedTuple):
    q: Any
    """`Boxes`, or None where the consumers gather Q."""
    k: Boxes
    v: Boxes
    page_table: gl.tensor
    stride_table: gl.tensor
    last_page: gl.tensor


class Rings(NamedTuple):
    mailbox: Ring
    q: Ring
    """Each warpgroup has one slot."""
    k: Ring
    v: Ring
    q_tail: Any
    """With `spec.tail`, these two are rings that share the barriers of `q` and `k`."""
    k_tail: Any


class Outputs(NamedTuple):
    out: Any
    """`Boxes`, or where `spec.gathers` a `View` whose strides count 16 bytes."""
    staging: gl.shared_memory_descriptor
    """A buffer for each warpgroup."""
    lse: gl.tensor
    """[entry, head, row], or None."""
    q_rows: gl.tensor
    partials: gl.tensor
    """See `merge`."""
