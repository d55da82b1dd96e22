"""The choice of tiles and of the number of workers, from shapes alone."""

import functools
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import CacheFormat
from fused_mqa.common.devices import Limits
from fused_mqa.common.integers import cdiv, next_power_of_2
from fused_mqa.config import KernelConfig, UnsupportedError, padded_dim
from fused_mqa.decode.hopper.ring import DIM, RUNS
from fused_mqa.formats.cache import E4M3_WORDS

# The persistent schedule keeps every length in registers. One of these sizes is compiled, not one per batch size.
_BATCH_BLOCKS = (128, 1024, 4096)
_TILE_SIZES = (16, 32, 64, 128, 256)
_MERGED_VALUES = 2048
_MERGING_PROGRAMS = 1024
_IDLE_WORKERS = 1 / 32
# Under Triton 3.6 a taller tile, which takes wgmma, gives NaN or faults over 4-bit codes. Under 3.9 it does not.
_MOST_ROWS_OVER_CODES = 32


class DecodeShape(NamedTuple):
    batch: int
    q_len: int
    heads: int
    kv_heads: int
    head_dim: int
    keys: int  # the most that a sequence's queries can see, in whole tiles of the smallest size
    element_size: int  # of the cache; 1 for any integer codes
    paged: bool
    format: CacheFormat | None = None
    swap_ab: bool = False  # whether the kernel of `decode.hopper` runs


class Tiling(NamedTuple):
    block_q: int
    block_k: int
    block_d: int
    prefetch: int
    warps: int
    pack_gqa: bool
    pack: int
    batch_block: int  # see DecodeSpec
    workers: int  # see Sizes
    registers: int  # of a thread, at most
    fills_sm: bool  # whether no further program would fit

    @property
    def persistent(self) -> bool:
        return self.batch_block > 0

    def as_config(self, path: str) -> KernelConfig:
        return KernelConfig(
            block_q=self.block_q,
            block_k=self.block_k,
            prefetch=self.prefetch,
            num_warpgroups=self.warps // 4 or None,
            persistent=self.persistent,
            pack_gqa=self.pack_gqa,
            path=path,
        )


class DecodeTiling(NamedTuple):
    shape: DecodeShape
    tiling: Tiling

    @property
    def launch_key(self) -> Hashable:
        return self.shape.q_len, self.tiling


class _Tile(NamedTuple):
    block_q: int
    block_k: int
    block_d: int
    prefetch: int
    warps: int
    shared_bytes: int
    # Such a tile leaves one program too few bytes in flight, and widening keeps it too busy to ask for more.
    is_small: bool


def visible_keys(problem: Problem, q_len: int) -> int:
    left, capacity = problem.options.window_size[0], problem.capacity
    reach = min(capacity if left < 0 else left, problem.options.attention_chunk or capacity)
    return min(capacity, reach + q_len)


def configure(problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool, q_len: int) -> DecodeTiling:
    """Fills in what `wanted` leaves open, for sequences of up to `q_len` queries."""
    assert problem.cache
    (_, _, heads, head_dim), k, options, unit = problem.q.shape, problem.k, problem.options, _TILE_SIZES[0]
    keys, paged = cdiv(visible_keys(problem, q_len), unit) * unit, problem.cache.page_table is not None
    size, codes = 1 if problem.format else k.itemsize, problem.format
    swap_ab = hopper and problem.encoding is not None and head_dim == DIM.value and problem.page_size % 8 == 0
    if swap_ab and codes is None:  # the plain kernel widens a key in each warp that has rows
        swap_ab = q_len * problem.group > _MOST_ROWS_OVER_CODES and not _misfit(wanted or KernelConfig())
        codes = E4M3_WORDS if swap_ab else None
    shape = DecodeShape(problem.sequences, q_len, heads, k.shape[2], head_dim, keys, size, paged, codes, swap_ab)
    return DecodeTiling(shape, _choose(shape, wanted, options.num_splits, options.sm_margin, gpu))


@functools.lru_cache(maxsize=4096)
def _choose(shape: DecodeShape, wanted: KernelConfig | None, num_splits: int, sm_margin: int, limits: Limits) -> Tiling:
    if (sms := limits.sms - sm_margin) < 1:
        raise UnsupportedError(f"sm_margin is {sm_margin}, but the GPU has only {limits.sms} SMs")
    config = wanted or KernelConfig()
    _check_config(shape, config, num_splits)
    pack_gqa = config.pack_gqa is not False
    pack = shape.heads // shape.kv_heads if pack_gqa else 1
    rows = shape.q_len * pack
    load = shape.batch * shape.heads // pack * cdiv(shape.keys, 128) / sms  # tiles of 128 keys for each SM
    tile = (_tile_of_key_rows if shape.swap_ab else _tile_of_query_rows)(shape, config, rows, load, limits)
    block_q, block_k, block_d, prefetch, warps, shared, is_small = tile
    if shared > limits.shared_bytes:
        raise UnsupportedError(
            f"block_q={block_q}, block_k={block_k} and prefetch={prefetch} need {shared} "
            f"bytes of shared memory, and this GPU has {limits.shared_bytes}"
        )

    row_tiles = shape.heads // pack * cdiv(rows, block_q)
    tiles = max(1, cdiv(shape.keys, block_k))
    is_short = shape.batch * row_tiles * tiles <= 4 * sms
    per_sm = 2 if 2 * shared <= limits.shared_bytes and is_small and not is_short else 1
    if warps < 4:  # as many warps on an SM as otherwise
        per_sm = max(1, min(per_sm * 4 // warps, limits.shared_bytes // shared))
    # Programs that share an SM leave registers for the combine kernel, which does its arithmetic while they run.
    is_crowded = shape.swap_ab or (shape.format is not None and block_q * block_d > 32 * 128)
    registers = 208 if per_sm > 1 and not is_crowded else 255
    resident, persistent = per_sm * sms, config.persistent
    if persistent is None:  # balancing by length takes a microsecond, which a few short sequences do not win back
        may_differ = shape.batch > 16 or (shape.batch > 1 and not is_short)
        persistent = not num_splits and may_differ and shape.batch <= _BATCH_BLOCKS[-1] and 2 * row_tiles <= resident
    if persistent:
        batch_block = next(size for size in _BATCH_BLOCKS if size >= shape.batch)
        workers = min(resident // row_tiles, shape.batch * tiles)
        # With the same number for each sequence, equal lengths leave no worker with pieces of two.
        if workers % shape.batch <= _IDLE_WORKERS * workers:
            workers -= workers % shape.batch
    else:
        batch_block, workers = 0, min(num_splits or resident // (row_tiles * shape.batch), tiles)
    fills_sm = (per_sm + 1) * shared > limits.shared_bytes
    return Tiling(
        block_q, block_k, block_d, prefetch, warps, pack_gqa, pack, batch_block, max(1, workers), registers, fills_sm
    )


def _tile_of_query_rows(shape: DecodeShape, config: KernelConfig, rows: int, load: float, limits: Limits) -> _Tile:
    codes = shape.format
    if codes and (config.block_q or 0) > _MOST_ROWS_OVER_CODES:
        raise UnsupportedError(f"over an integer cache, this kernel takes a block_q of 16 or 32, not {config.block_q}")
    block_d = padded_dim(shape.head_dim) if codes else max(32, next_power_of_2(shape.head_dim))
    block_q = config.block_q or _best_rows(shape, rows, block_d, load)
    key_bytes = block_d * (codes.keys.bits + codes.values.bits) // 8 if codes else 2 * block_d * shape.element_size
    # With pages, each key that a thread loads has an address of its own, and one warpgroup runs out of registers.
    is_cramped = shape.paged and block_q >= 32 and key_bytes >= 512
    is_tight = is_cramped and (block_q, block_d) == (32, 128)  # but one has room for halved tiles
    is_large = block_q * block_d > 64 * 256 or block_q >= 128 or (is_cramped and not is_tight)
    warps = 4 * (config.num_warpgroups or (2 if is_large else 1))
    # Where a part of V is no wider than the tile is tall, Triton deals out rows, 16 to a warp. Further warps would
    # only repeat the work of the first.
    if codes and block_d // codes.values.parts <= block_q and not config.num_warpgroups:
        warps = block_q // 16

    def shared_bytes(block_k: int, prefetch: int) -> int:
        """K/V buffers, Q, P, and for wgmma a widened tile; or after those a part of V's rotation."""
        if shape.element_size == 2 and block_q >= 64 and limits.capability >= (9, 0):
            # wgmma reads its tile where it lies, beside those in flight, and takes P from registers.
            return (prefetch + 1) * block_k * key_bytes + 2 * block_q * block_d + 2048
        widened = 4 * block_k * block_d if shape.element_size == 1 and block_q >= 64 else 0
        in_loop = prefetch * block_k * (key_bytes + 8) + 2 * block_q * (block_d + block_k) + widened
        return max(in_loop, 2 * (block_d + block_q) * block_d // codes.values.parts if codes else 0) + 4096

    most_keys, depth = (config.block_k, 2) if config.block_k else _best_keys(shape, block_q, block_d, load)
    most_keys = 64 if warps < 4 else most_keys
    prefetch = config.prefetch or depth
    sizes = [config.block_k] if config.block_k else [size for size in (128, 64, 32) if size <= most_keys]
    if block_d > 256 and not config.block_k:  # more keys would not fit the registers
        sizes = [32, 16]
    block_k = next((size for size in sizes if shared_bytes(size, prefetch) <= limits.shared_bytes), sizes[-1])
    if shared_bytes(block_k, prefetch) > limits.shared_bytes and not config.block_q and block_q > _TILE_SIZES[0]:
        return _tile_of_query_rows(shape, replace(config, block_q=block_q // 2), rows, load, limits)
    is_small = block_q <= 32 and warps <= 4
    return _Tile(block_q, block_k, block_d, prefetch, warps, shared_bytes(block_k, prefetch), is_small)


def _misfit(config: KernelConfig) -> str | None:
    """What the kernel of `decode.hopper` would take in place of a setting."""
    for name, sizes in {"block_q": (16, 32, 64), "block_k": (64, 128), "num_warpgroups": (1,)}.items():
        if (size := getattr(config, name)) not in (None, *sizes):
            return f"a {name} in {sizes}, not {size}"
    return None


def _tile_of_key_rows(shape: DecodeShape, config: KernelConfig, rows: int, load: float, limits: Limits) -> _Tile:
    assert shape.format
    if misfit := _misfit(config):
        raise UnsupportedError(f"over an integer cache, the Hopper kernel takes {misfit}")
    block_q = config.block_q or (16 if rows <= 32 and load <= 2 else min(max(16, next_power_of_2(rows)), 64))
    dim, bits = shape.head_dim, shape.format.keys.bits + shape.format.values.bits
    # More bytes in flight only slow the memory down, and more scores than 32 a thread would spill.
    block_k = config.block_k or (128 if block_q < 64 and bits < 16 else 64)
    stage = block_k * (dim * bits // 8 + 4) + 32 * RUNS.value
    prefetch = config.prefetch or 2
    beside = 2 * dim * dim + 2 * block_q * (dim + block_k) + 2048
    return _Tile(block_q, block_k, dim, prefetch, 4, max(prefetch * stage, 4 * block_q * dim) + beside, True)


def _best_rows(shape: DecodeShape, rows: int, block_d: int, load: float) -> int:
    """A small call waits for latency and not for bytes, so its rows are spread thinner. Widening FP8 adds to that."""
    small = 1 if shape.element_size == 2 else 16 if shape.batch == 1 else 2
    if (rows <= 32 and load <= small) or block_d > 256:
        return 16
    return min(max(16, next_power_of_2(rows)), _MOST_ROWS_OVER_CODES if shape.format else 128 if block_d <= 128 else 64)


def _best_keys(shape: DecodeShape, block_q: int, block_d: int, load: float) -> tuple[int, int]:
    """`block_k` and `prefetch`, as `fabench tune` finds them on an H100."""
    if shape.format:
        return 64 if block_d > 128 else 128, 2
    # A table's width says little about the lengths. Larger tiles gain only where FP8 is widened for many rows.
    if shape.paged and (shape.element_size == 2 or block_q == 16):
        return 64, 2
    if shape.element_size == 1:
        # Until the cache is very large, one program with three tiles in flight beats two programs with two each.
        return 64 if block_d > 128 else 128, 3 if block_q == 32 and 4 < load <= 128 else 2
    # With halved tiles a short call's loads and products overlap, and wgmma's scores take fewer registers.
    return 64 if block_d > 128 or load <= 2 or (block_q >= 64 and block_d == 128) else 128, 2


def combine_tile(shape: DecodeShape, tiling: Tiling, jobs: int) -> tuple[int, int, int, int]:
    """(rows, partial results, dims, warps) of a combine program. With even lengths it makes one trip to the L2."""
    usual = cdiv(tiling.workers, shape.batch) + 1 if tiling.persistent else tiling.workers
    if usual > 16:
        return 1, 64 if usual <= 64 else 256, 32, 4
    # A lone warp needs no shared memory to add them up. It takes as many rows as its registers hold, if rows abound.
    rows, parts = shape.q_len * shape.heads, max(4, next_power_of_2(usual))
    most = min(_MERGED_VALUES // (parts * tiling.block_d), next_power_of_2(cdiv(jobs * rows, _MERGING_PROGRAMS)))
    return math.gcd(rows, max(1, most)), parts, tiling.block_d, 1


def _check_config(shape: DecodeShape, config: KernelConfig, num_splits: int) -> None:
    for name in ("block_q", "block_k"):
        if (size := getattr(config, name)) not in (None, *_TILE_SIZES):
            raise UnsupportedError(f"decode needs a {name} that is a power of two from 16 to 256, not {size}")
    if config.block_v is not None:
        raise UnsupportedError("decode has no block_v: it loads keys and values in the same tiles")
    if config.num_warpgroups not in (None, 1, 2):
        raise UnsupportedError(f"decode runs on 1 or 2 warpgroups, not num_warpgroups={config.num_warpgroups}")
    if config.pingpong:
        raise UnsupportedError("decode has no pingpong: it waits for memory, not for the tensor cores")
    if config.persistent and num_splits:
        raise UnsupportedError("persistent=True places the splits itself, so num_splits must be 0")
    if config.persistent and shape.batch > _BATCH_BLOCKS[-1]:
        raise UnsupportedError(f"persistent=True takes up to {_BATCH_BLOCKS[-1]} sequences, not {shape.batch}")
