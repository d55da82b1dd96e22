"""Shared-memory buffers that a producer fills and consumers drain."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fused_mqa.sm90 import ptx


class Ring(NamedTuple):
    """Item n lives in slot n % stages. Callers count the items, as uint32."""

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.tensor
    """The number of the first slot's raw barrier."""


@gluon.jit
def make_ring(
    buffers: gl.shared_memory_descriptor, free: gl.constexpr, warpgroups: gl.constexpr, loads: gl.constexpr = 1,
    lone_warps: gl.constexpr = 0,
) -> Ring:  # fmt: skip
    """A slot is full after so many `loads`, and free again once every warp of its readers has released it."""
    stages: gl.constexpr = buffers.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(stages):
        mbarrier.init(full.index(slot), count=loads)
        ptx.raw_init(free + slot, 4 * warpgroups + lone_warps)
    return Ring(buffers, full, free)


@gluon.jit
def _place(ring: Ring, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    stages: gl.constexpr = ring.buffers.shape[0]
    return (n % stages).to(gl.int32), (n // stages & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, n: gl.tensor) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """Waits until a slot is free, and returns its buffer and the barrier that marks it full."""
    slot, phase = _place(ring, n)
    ptx.raw_wait(ring.free + slot, phase ^ 1)
    return ring.buffers.index(slot), ring.full.index(slot)


@gluon.jit
def wait(ring: Ring, n: gl.tensor) -> gl.shared_memory_descriptor:
    slot, phase = _place(ring, n)
    mbarrier.wait(ring.full.index(slot), phase)
    return ring.buffers.index(slot)


@gluon.jit
def peek(ring: Ring, n: gl.tensor) -> gl.shared_memory_descriptor:
    """The buffer of an item that has been waited for."""
    slot, _ = _place(ring, n)
    return ring.buffers.index(slot)


@gluon.jit
def release(ring: Ring, n: gl.tensor, when: gl.tensor = True) -> None:
    slot, _ = _place(ring, n)
    ptx.raw_arrive(ring.free + slot, when)


@gluon.jit
def slot_of(ring: Ring, n: gl.tensor) -> gl.tensor:
    """For buffers that lie outside the ring, and go with its slots."""
    return _place(ring, n)[0]
