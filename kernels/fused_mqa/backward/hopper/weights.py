"""A step's softmax weights, keys by queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.backward.preprocess import TILE
from fused_mqa.common import sequences
from fused_mqa.sm90 import ptx


class Logits(NamedTuple):
    """`Problem.logit_factors`, and the keys to the left and right of a query that it sees."""

    scale: gl.tensor
    cap: gl.tensor
    left: gl.tensor
    right: gl.tensor


@gluon.jit
def weigh(
    scores: gl.tensor, lse: gl.tensor, is_masked: gl.tensor, first: gl.tensor, diagonal: gl.tensor, k_len: gl.tensor,
    logits: Logits, softcap: gl.constexpr, chunk: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """With the softcap's slope. `first` is the position of the first key, and `diagonal` that of the first query."""
    x, slope = scores * logits.scale, 1.0
    if softcap:
        x = ptx.tanh(x)
        x, slope = x * logits.cap, 1 - x * x
    x -= lse
    if is_masked:
        key = first + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
        query = gl.arange(0, TILE, gl.SliceLayout(0, x.type.layout))[None, :]
        # Bits 1 and 2 of a column come from its lane. Moved to the limits' side, they leave a constant to compare with.
        origin = diagonal + (query & 6)
        # Seen from a key, the window's sides change places.
        earliest = gl.where(key < k_len, sequences.lowest_key(key, logits.right, chunk) - origin, TILE)
        latest = sequences.highest_key(key, logits.left, chunk) - origin
        x = gl.where(((query & ~6) >= earliest) & ((query & ~6) <= latest), x, float("-inf"))
    return gl.exp2(x), slope
