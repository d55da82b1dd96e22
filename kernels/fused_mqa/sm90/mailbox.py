"""A ring of messages, each a tuple of integers, from a producer's warp to the other roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fused_mqa.sm90 import pipeline
from fused_mqa.sm90.pipeline import Ring


@gluon.jit
def allocate(slots: gl.constexpr, words: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [slots, words], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def post(mailbox: Ring, n: gl.tensor, fields: gl.tuple) -> None:
    """Fields that a slot has no room for are left out."""
    words: gl.constexpr = mailbox.buffers.shape[1]
    field = gl.arange(0, words, gl.BlockedLayout([8 if words == 8 else 1], [32], [1], [0]))
    message = gl.zeros_like(field)
    for i in gl.static_range(min(words, len(fields))):
        message = gl.where(field == i, fields[i], message)
    buffer, full = pipeline.claim(mailbox, n)
    buffer.store(message)
    mbarrier.arrive(full)


@gluon.jit
def load(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Every thread gets the whole message."""
    return buffer.load(gl.BlockedLayout([buffer.shape[0]], [32], [gl.num_warps()], [0]))


@gluon.jit
def field(message: gl.tensor, i: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, message.shape[0], message.type.layout) == i, message, 0), 0)
