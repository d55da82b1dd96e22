"""Register layouts that several kernels use."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def batch_layout(size: int) -> gl.BlockedLayout:
    """While they fit, each warp holds all the lengths, and needs no other warp to add them up."""
    return gl.BlockedLayout([max(size // (32 if size <= 256 else 128), 1)], [32], [4], [0])
