"""The warpgroups that turn an e4m3 cache's blocks into 16 bits, between the producer and the consumers.

    cache --TMA--> rings of e4m3 --one or two wideners--> rings of K and V --wgmma--> consumers

Every e4m3 value is exact in either 16-bit type, so the consumers compute what they would over a copy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from fused_mqa.prefill.hopper import scheduler
from fused_mqa.prefill.hopper.arguments import Rings
from fused_mqa.sm90 import pipeline, ptx
from fused_mqa.sm90.compat import barrier
from fused_mqa.sm90.pipeline import Ring


@gluon.jit
def _widen(stored: Ring, wide: Ring, n: gl.tensor) -> gl.shared_memory_descriptor:
    """Returns the barrier that marks item n of `wide` as full."""
    ACROSS: gl.constexpr = min(stored.buffers.shape[2] // 8, 16)
    x = pipeline.wait(stored, n).load(gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0]))
    buffer, full = pipeline.claim(wide, n)
    buffer.store(ptx.widen_e4m3(x, buffer.dtype))
    pipeline.release(stored, n)
    return full


@gluon.jit
def widen(stored: Rings, rings: Rings, KEYS: gl.constexpr, VALUES: gl.constexpr) -> None:
    """The producer fills `stored`, and the consumers read `rings`. The tiles must come from a `worklist`."""
    q_index = gl.to_tensor(0).to(gl.uint32)
    kv_index = q_index
    tile = scheduler.read(pipeline.wait(rings.mailbox, q_index))
    while ptx.uniform(tile.kv_head) >= 0:
        blocks = ptx.uniform(tile.stop - tile.first)
        pipeline.release(rings.mailbox, q_index)
        for _ in range(blocks):
            if KEYS:
                k_full = _widen(stored.k, rings.k, kv_index)
            if VALUES:
                v_full = _widen(stored.v, rings.v, kv_index)
            fence_async_shared()
            barrier()
            if KEYS:
                mbarrier.arrive(k_full)
            if VALUES:
                mbarrier.arrive(v_full)
            kv_index += 1
        q_index += 1
        tile = scheduler.read(pipeline.wait(rings.mailbox, q_index))
