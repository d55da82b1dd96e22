"""The warpgroup that gathers keys into shared memory for the kernel of many heads, in 16 bits.

A block of keys fills four slots of `latents`, and one of the two stages of `ropes`. The last slot brings the RoPE
columns, and is claimed only once all of the block before last is free. So a stage needs no barrier of its own.

A proxy fence would wait for this warpgroup's loads in flight, so that is left to the first reader.
"""

# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fused_mqa.sm90 import mailbox, pipeline
from fused_mqa.sm90.compat import async_load, reinterpret
from fused_mqa.sparse.arguments import Keys, locate
from fused_mqa.sparse.hopper import strips
from fused_mqa.sparse.hopper.operands import (
    COPY,
    GROUPS,
    KEYS,
    SHARED,
    Share,
    count_blocks,
    find_share,
    is_key,
    key_rows,
    load_indices,
    prefetch,
)

_PAIRS = gl.constexpr(gl.NVMMASharedLayout(128, 32))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_DEPTH = gl.constexpr(4)  # of the rings of small items


class Buffers(NamedTuple):
    latents: pipeline.Ring
    ropes: gl.shared_memory_descriptor  # a block's weights then take their place
    q: gl.shared_memory_descriptor
    q_rope: gl.shared_memory_descriptor
    blocks: pipeline.Ring  # of each unit
    owners: pipeline.Ring  # of a block's keys: a bit for each token that has chosen it
    factors: pipeline.Ring  # of the sums: one with each block's weights, and one that ends each unit


class Source(NamedTuple):
    """A cache of so many `slots`, and lists of `listed` indices into it."""

    keys: Keys
    slots: gl.tensor
    listed: gl.tensor


@gluon.jit
def allocate(dtype: gl.constexpr, spec: gl.constexpr) -> Buffers:
    latents = gl.allocate_shared_memory(dtype, [2 * GROUPS, KEYS, 128], SHARED)
    factors = gl.allocate_shared_memory(gl.float32, [_DEPTH, spec.block_q], _PLAIN)
    return Buffers(
        pipeline.make_ring(latents, 0, 1, 1 if spec.format else 128),  # each thread reports its own copies
        gl.allocate_shared_memory(dtype, [2, KEYS, 64], SHARED),
        gl.allocate_shared_memory(dtype, [GROUPS, spec.block_q, 128], SHARED),
        gl.allocate_shared_memory(dtype, [1, spec.block_q, 64], SHARED),
        pipeline.make_ring(mailbox.allocate(_DEPTH, 1), 2 * GROUPS, 3),
        pipeline.make_ring(gl.allocate_shared_memory(gl.uint8, [_DEPTH, KEYS], _PLAIN), 2 * GROUPS + _DEPTH, 1),
        pipeline.make_ring(factors, 2 * GROUPS + 2 * _DEPTH, 2),
    )


@gluon.jit
def slot_of(block: gl.tensor, group: gl.constexpr) -> gl.tensor:
    """`block` counts through all of a program's units."""
    return (GROUPS * block + group).to(gl.uint32)


@gluon.jit
def post(ring: pipeline.Ring, n: gl.tensor, x: gl.tensor) -> None:
    buffer, full = pipeline.claim(ring, n.to(gl.uint32))
    buffer.store(x)
    mbarrier.arrive(full)


@gluon.jit
def take(ring: pipeline.Ring, n: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    x = pipeline.wait(ring, n.to(gl.uint32)).load(LAYOUT)
    pipeline.release(ring, n.to(gl.uint32))
    return x


@gluon.jit
def blocks_of(buffers: Buffers, turn: gl.tensor) -> gl.tensor:
    return gl.sum(take(buffers.blocks, turn, gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def unit_of(turn: gl.tensor) -> gl.tensor:
    """Programs take the units in turn."""
    return gl.program_id(0) + turn * gl.num_programs(0)


@gluon.jit
def load_keys(
    buffers: Buffers, main: Source, extra: Source, splits: gl.tensor, turns: gl.tensor, spec: gl.constexpr
) -> None:
    """Only a cache of bytes may have a second one, whose blocks follow its own."""
    done = turns * 0
    for turn in range(turns):
        place = locate(unit_of(turn), splits, spec)
        share = find_share(main.keys, main.slots, main.listed, place, splits, spec)
        blocks = count_blocks(share)
        if spec.extra_page_size:
            extra_share = find_share(extra.keys, extra.slots, extra.listed, place, splits, spec)
            blocks += count_blocks(extra_share)
        post(buffers.blocks, turn, gl.full([1], blocks, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
        if spec.format:
            _widen_codes(buffers, main.keys, share, done, spec.format, spec.page_size)
            if spec.extra_page_size:
                before = done + count_blocks(share)
                _widen_codes(buffers, extra.keys, extra_share, before, spec.extra_format, spec.extra_page_size)
        else:
            _copy_values(buffers, main.keys, share, done, spec)
        done += blocks


@gluon.jit
def _load_owners(keys: Keys, share: Share, block: gl.tensor, chosen: gl.tensor) -> gl.tensor:
    if keys.owners is None:
        owners = is_key(share, chosen)
    else:
        places = block * KEYS + gl.arange(0, KEYS, chosen.type.layout)
        owners = gl.load(share.owners + places, places < share.count, other=0)
    return owners.to(gl.uint8)


@gluon.jit
def _copy_values(buffers: Buffers, keys: Keys, share: Share, before: gl.tensor, spec: gl.constexpr) -> None:
    """So many blocks come `before` its first. The row of an index that is no key is filled with zeros."""
    ROWS: gl.constexpr = gl.SliceLayout(1, COPY)
    columns = gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
    ahead = load_indices(share, 0, ROWS)
    for block in range(count_blocks(share)):
        rows, exists = key_rows(keys, ahead, spec.page_size)[:, None], is_key(share, ahead)[:, None]
        owners, ahead = _load_owners(keys, share, block, ahead), load_indices(share, block + 1, ROWS)
        for group in gl.static_range(GROUPS):
            buffer, full = pipeline.claim(buffers.latents, slot_of(before + block, group))
            async_load(buffer, rows + 128 * group + columns, exists)
            if spec.rope_dim and group == GROUPS - 1:
                ropes = rows + 512 + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :]
                async_load(buffers.ropes.index(before + block & 1), ropes, exists)
            async_copy.mbarrier_arrive(full, increment_count=False)
        post(buffers.owners, before + block, owners)


@gluon.jit
def _widen_codes(
    buffers: Buffers, keys: Keys, share: Share, before: gl.tensor, FORMAT: gl.constexpr, PAGE_SIZE: gl.constexpr
) -> None:
    """It holds one block in registers, while the next is on its way to the L2."""
    chosen, ahead = load_indices(share, 0, strips.ROWS), load_indices(share, 1, strips.ROWS)
    owners, held = _load_owners(keys, share, 0, chosen), _fetch(keys, share, chosen, FORMAT, PAGE_SIZE)
    for block in range(count_blocks(share)):
        chosen, ahead = ahead, load_indices(share, block + 2, strips.ROWS)
        prefetch(key_rows(keys, chosen, PAGE_SIZE), is_key(share, chosen), FORMAT, 8, strips.QUARTERS)
        post(buffers.owners, before + block, owners)
        _store(buffers, held, owners != 0, before + block, FORMAT)
        owners, held = _load_owners(keys, share, block + 1, chosen), _fetch(keys, share, chosen, FORMAT, PAGE_SIZE)


@gluon.jit
def _store(buffers: Buffers, held: gl.tuple, exists: gl.tensor, block: gl.tensor, FORMAT: gl.constexpr) -> None:
    """A NaN anywhere in a key spoils its score, so the first strip carries that of any code."""
    is_nan = strips.has_nan(held) & exists[:, None]
    for group in gl.static_range(GROUPS):
        buffer, full = pipeline.claim(buffers.latents, slot_of(block, group))
        pairs = reinterpret(buffer, gl.int32, [2, KEYS, 32], _PAIRS)
        pairs.index(0).store(strips.widen(held[2 * group], None if group else is_nan, FORMAT))
        pairs.index(1).store(strips.widen(held[2 * group + 1], None, FORMAT))
        if FORMAT == 656 and group == GROUPS - 1:
            rope = strips.widen(held[strips.STRIPS], None, FORMAT)
            reinterpret(buffers.ropes, gl.int32, [2, KEYS, 32], _PAIRS).index(block & 1).store(rope)
        mbarrier.arrive(full)


@gluon.jit
def _fetch(keys: Keys, share: Share, chosen: gl.tensor, FORMAT: gl.constexpr, PAGE_SIZE: gl.constexpr) -> tuple:
    """Slot 0 stands in for what is no key."""
    exists = is_key(share, chosen)
    chosen = gl.where(exists, chosen, 0)
    rows = key_rows(keys, chosen, PAGE_SIZE)
    return strips.fetch(rows, rows + (PAGE_SIZE * 576 - chosen % PAGE_SIZE * (576 - 8)), exists, FORMAT)
