"""A tile's softmax weights, keys by queries."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.backward.preprocess import TILE
from fused_mqa.common.mask import earliest_query, hide, latest_query
from fused_mqa.common.scores import Scores, logits_and_slope


class Logits(NamedTuple):
    """The keys to the left and right of a query that it sees, and what makes logits of their products."""

    scores: Scores
    left: gl.tensor
    right: gl.tensor


@gluon.jit
def weigh(
    products: gl.tensor, lse: gl.tensor, is_masked: gl.tensor, first: gl.tensor, diagonal: gl.tensor, k_len: gl.tensor,
    logits: Logits, mask: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """With their logits' slope. `first` is the position of the first key, and `diagonal` that of the first query."""
    x, slope = logits_and_slope(products, logits.scores, True)
    x -= lse
    if is_masked:
        key = first + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
        query = gl.arange(0, TILE, gl.SliceLayout(0, x.type.layout))[None, :]
        # Bits 1 and 2 of a column come from its lane. Moved to the limits' side, they leave a constant to compare with.
        origin = diagonal + (query & 6)
        earliest = gl.where(key < k_len, earliest_query(key, logits.right, mask) - origin, TILE)
        x = hide(x, query & ~6, earliest, latest_query(key, logits.left, mask) - origin)
    return gl.exp2(x), slope
