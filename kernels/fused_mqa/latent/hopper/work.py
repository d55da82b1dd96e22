"""A program's schedule, which each warp role follows by itself."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.decode.arguments import Lengths, Sizes
from fused_mqa.latent import scheduler
from fused_mqa.latent.scheduler import Cursor, Line, Piece


class Work(NamedTuple):
    lengths: Lengths
    sizes: Sizes
    line: Line


@gluon.jit
def take(work: Work, cursor: Cursor, spec: gl.constexpr) -> tuple[Piece, Cursor]:
    return scheduler.take(work.lengths, work.sizes, work.line, cursor, spec)
