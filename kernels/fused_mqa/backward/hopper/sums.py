"""The sums of a gradient, in tiles of 64 rows.

A tile lies in the order of the threads' registers, so that a warp adds 512 bytes in a row. Tiles are [head, slot].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.backward.preprocess import TILE
from fused_mqa.backward.unpack import Layout
from fused_mqa.sm90 import ptx


def layout(dim: int) -> Layout:
    """Rows are [warp, 8 rows, row], and columns [8 columns, pair of columns, column]."""
    return Layout((4, 2, 8, dim // 8, 4, 2), (3, 0, 2, 4, 1, 5))


@gluon.jit
def places(x: gl.tensor) -> gl.tensor:
    """Where in its tile each four registers of a product begin."""
    row = gl.arange(0, TILE, gl.SliceLayout(1, x.type.layout))[:, None]
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    thread = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    return thread * 4 + column // 8 * (8 * TILE)


@gluon.jit
def deliver(sums: gl.tensor, tile: gl.tensor, x: gl.tensor) -> None:
    """Adds to float32 sums, or stores a share in 16 bits."""
    pointers = sums + tile.to(gl.int64) * (TILE * x.shape[1]) + places(x)
    if sums.dtype.element_ty == gl.float32:
        ptx.add_quads(pointers, x)
    else:
        ptx.store_quads(pointers, x)
