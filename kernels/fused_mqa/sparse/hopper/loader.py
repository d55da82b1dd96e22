"""The warpgroup that gathers keys into shared memory for the kernel of many heads, in 16 bits.

A block of keys fills four slots of `latents`, and one of the two stages of everything else. The last slot brings the
RoPE columns, and is claimed only once all of the block before last is free. So a stage needs no barrier of its own.
"""

# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from fused_mqa.sm90 import pipeline
from fused_mqa.sm90.compat import async_load, reinterpret
from fused_mqa.sparse.arguments import Keys
from fused_mqa.sparse.hopper import strips
from fused_mqa.sparse.hopper.operands import (
    COPY,
    GROUPS,
    KEYS,
    SHARED,
    Share,
    count_blocks,
    is_key,
    key_rows,
    load_indices,
)

_PAIRS = gl.constexpr(gl.NVMMASharedLayout(128, 32))


class Buffers(NamedTuple):
    latents: pipeline.Ring
    ropes: gl.shared_memory_descriptor  # a block's weights then take their place
    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor  # of the sums: one for each stage, and the last one
    weighed: gl.shared_memory_descriptor  # a barrier for each of `factors`


@gluon.jit
def allocate(dtype: gl.constexpr, spec: gl.constexpr) -> Buffers:
    latents = gl.allocate_shared_memory(dtype, [2 * GROUPS, KEYS, 128], SHARED)
    weighed = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(3):
        mbarrier.init(weighed.index(i), count=1)
    return Buffers(
        pipeline.make_ring(latents, 0, 1, 1 if spec.format else 128),  # each thread reports its own copies
        gl.allocate_shared_memory(dtype, [2, KEYS, 64], SHARED),
        gl.allocate_shared_memory(dtype, [GROUPS, spec.block_q, 128], SHARED),
        gl.allocate_shared_memory(dtype, [1, spec.block_q, 64], SHARED),
        gl.allocate_shared_memory(gl.float32, [3, spec.block_q], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        weighed,
    )


@gluon.jit
def slot_of(block: gl.tensor, group: gl.constexpr) -> gl.tensor:
    return (GROUPS * block + group).to(gl.uint32)


@gluon.jit
def load_keys(buffers: Buffers, keys: Keys, share: Share, extra: Keys, extra_share: Share, spec: gl.constexpr) -> None:
    """Only a cache of bytes may have a second one, whose blocks follow its own."""
    if spec.format:
        _widen_codes(buffers, keys, share, 0, spec.format, spec.page_size)
        if spec.extra_page_size:
            _widen_codes(buffers, extra, extra_share, count_blocks(share), spec.extra_format, spec.extra_page_size)
    else:
        _copy_values(buffers, keys, share, spec)


@gluon.jit
def _copy_values(buffers: Buffers, keys: Keys, share: Share, spec: gl.constexpr) -> None:
    """The row of an index that is no key is filled with zeros."""
    ROWS: gl.constexpr = gl.SliceLayout(1, COPY)
    columns = gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
    ahead = load_indices(share, 0, ROWS)
    for block in range(count_blocks(share)):
        rows, exists = key_rows(keys, ahead, spec.page_size)[:, None], is_key(share, ahead)[:, None]
        ahead = load_indices(share, block + 1, ROWS)
        for group in gl.static_range(GROUPS):
            buffer, full = pipeline.claim(buffers.latents, slot_of(block, group))
            async_load(buffer, rows + 128 * group + columns, exists)
            if spec.rope_dim and group == GROUPS - 1:
                ropes = rows + 512 + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :]
                async_load(buffers.ropes.index(block & 1), ropes, exists)
            async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _widen_codes(
    buffers: Buffers, keys: Keys, share: Share, before: gl.tensor, FORMAT: gl.constexpr, PAGE_SIZE: gl.constexpr
) -> None:
    """It holds one block in registers. So many blocks come `before` its first."""
    chosen, ahead = load_indices(share, 0, strips.ROWS), load_indices(share, 1, strips.ROWS)
    held = _fetch(keys, share, chosen, FORMAT, PAGE_SIZE)
    for block in range(before, before + count_blocks(share)):
        chosen, ahead = ahead, load_indices(share, block - before + 2, strips.ROWS)
        strips.prefetch(key_rows(keys, gl.where(is_key(share, chosen), chosen, 0), PAGE_SIZE), FORMAT)
        for half in gl.static_range(2):
            fulls = ()
            for group in gl.static_range(2 * half, 2 * half + 2):
                buffer, full = pipeline.claim(buffers.latents, slot_of(block, group))
                fulls += (full,)
                for i in gl.static_range(2):
                    pairs = strips.widen(held, 2 * group + i, FORMAT)
                    reinterpret(buffer, gl.int32, [2, KEYS, 32], _PAIRS).index(i).store(pairs)
            if half and FORMAT == 656:
                reinterpret(buffers.ropes, gl.int32, [2, KEYS, 32], _PAIRS).index(block & 1).store(held[strips.STRIPS])
            fence_async_shared()
            mbarrier.arrive(fulls[0])
            mbarrier.arrive(fulls[1])
        held = _fetch(keys, share, chosen, FORMAT, PAGE_SIZE)  # only now, since a fence waits for the thread's loads


@gluon.jit
def _fetch(keys: Keys, share: Share, chosen: gl.tensor, FORMAT: gl.constexpr, PAGE_SIZE: gl.constexpr) -> tuple:
    """Slot 0 stands in for what is no key."""
    exists = is_key(share, chosen)
    chosen = gl.where(exists, chosen, 0)
    rows = key_rows(keys, chosen, PAGE_SIZE)
    return strips.fetch(rows, rows + (PAGE_SIZE * 576 - chosen % PAGE_SIZE * (576 - 8)), exists, FORMAT)
