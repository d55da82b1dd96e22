"""The choice of kernel, tiles and number of workers, from shapes and options alone."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from fused_mqa.call import features
from fused_mqa.call.checks import MAX_REQUESTS
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, is_aligned
from fused_mqa.common.devices import Limits
from fused_mqa.common.integers import cdiv, next_power_of_2
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.decode.append_launch import needs_spoiling
from fused_mqa.decode.tiling import visible_keys
from fused_mqa.latent.arguments import LatentSpec
from fused_mqa.latent.hopper import e4m3
from fused_mqa.latent.hopper.buffers import KEYS, ROWS, STAGES
from fused_mqa.split.arguments import CombineTile
from fused_mqa.split.scheduler import FEW_ROWS, FIXED_OVERHEAD_BLOCKS

_MAIN_DIM, _ROPE_DIM, _LEAST_PAGE = 512, 64, 16
_BATCH_BLOCKS = (128, 256, 1024, MAX_REQUESTS)
# Up to the first number of rows, a sequence's queries are one unit. Longer chunks are cut into units of the second.
_MOST_ROWS, _CHUNK_ROWS = 1024, 128
_MERGED_VALUES = 8192
_CACHED = {*features.tensors_of("cache", "new", "rotary"), "cu_seqlens_q", "seqused_q", "qv", "head_dim_v"}
SUPPORTS = features.SHARED | _CACHED | {"e4m3", "k_descale", "v_descale"}
HOPPER_SUPPORTS = frozenset(
    {"softmax_scale", "window_size", "sinks", "return_softmax_lse", *_CACHED} - {"cache_leftpad"}
)


class LatentTiling(NamedTuple):
    config: KernelConfig
    spec: LatentSpec
    combine: CombineTile
    q_len: int  # these two are those of `Sizes`
    workers: int

    @property
    def path(self) -> str:
        return str(self.config.path)

    @property
    def launch_key(self) -> Hashable:
        return self

    @property
    def programs(self) -> int:
        spec = self.spec
        return self.workers * spec.heads // spec.group * spec.row_tiles


class _Columns(NamedTuple):
    """The fields of `LatentSpec` that say where a head's two parts lie."""

    main_dim: int
    rope_dim: int
    rope_start: int
    v_dim: int
    own_values: bool


def configure(problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool) -> LatentTiling:
    """Fills in what `wanted` leaves open."""
    options, batch, wanted = problem.options, problem.sequences, wanted or KernelConfig()
    features.require(used := problem.features, SUPPORTS, "a latent cache")
    if (sms := gpu.sms - options.sm_margin) < 1:
        raise UnsupportedError(f"sm_margin is {options.sm_margin}, but the GPU has only {gpu.sms} SMs")
    if batch > MAX_REQUESTS:
        raise UnsupportedError(f"a latent cache takes up to {MAX_REQUESTS} sequences, not {batch}")
    if problem.k.dtype == E4M3 and problem.rotary is not None:
        raise UnsupportedError("over a latent cache in e4m3, apply RoPE beforehand")
    if wanted.persistent and options.num_splits:
        raise UnsupportedError("persistent=True places the splits itself, so num_splits must be 0")
    columns, tokens = _columns(problem), max(problem.max_q, 1)
    q_len = tokens if tokens * problem.heads <= _MOST_ROWS else max(_CHUNK_ROWS // problem.heads, 1)
    is_e4m3 = problem.k.dtype == E4M3
    taken = SUPPORTS if is_e4m3 else HOPPER_SUPPORTS
    lack = (features.missing(used, taken) or _hopper_lacks(problem, columns)) if hopper else "this path"
    if lack and wanted.path == "hopper":
        raise UnsupportedError(f"the Hopper latent kernel does not take {lack}; the portable one does")
    balances = wanted.persistent is not False and not options.num_splits
    settings = _portable(wanted, columns, q_len * problem.group, gpu) if lack else _hopper(wanted, is_e4m3)
    config = replace(settings, persistent=balances)
    for name, value in wanted.given().items():
        if value != (own := getattr(config, name) or False):
            raise UnsupportedError(f"the {config.path} latent kernel has {name}={own}, not {value}")
    assert config.block_q and config.block_k and config.prefetch

    blocks = cdiv(visible_keys(problem, tokens), config.block_k) + 1
    units = batch + problem.q.shape[0] * problem.q.shape[1] // q_len
    if units * (2 * blocks + FIXED_OVERHEAD_BLOCKS.value) >= 2**31:
        raise UnsupportedError(f"{units * q_len} queries over {problem.capacity} keys are too many for one call")
    row_tiles = cdiv(q_len * problem.group, config.block_q)
    resident = max(sms * (2 if is_e4m3 and not lack else 1) // (problem.kv_heads * row_tiles), 1)
    workers = resident if balances else batch * min(options.num_splits or max(resident // batch, 1), blocks)
    spec = LatentSpec(
        hopper=hopper,
        heads=problem.heads,
        group=problem.group,
        **columns._asdict(),
        block_q=config.block_q,
        block_k=config.block_k,
        row_tiles=row_tiles,
        page_size=problem.page_size,
        mask=problem.mask,
        batch_block=next(size for size in _BATCH_BLOCKS if size >= batch),
        spacing="cheapest" if balances else "padded",
        long_queries="units" if problem.packing is not None or q_len < tokens else "",
        pingpong=bool(config.pingpong),
        split=workers > (1 if balances else batch),
        spoils=needs_spoiling(problem),
        stages=config.prefetch,
        starts_late=problem.has_left_edge or "cache_leftpad" in used,
    )
    rows = q_len * problem.heads
    usual = min(cdiv(workers, batch), blocks // (2 if balances and rows > FEW_ROWS.value else 1))
    return LatentTiling(config, spec, _combine_tile(spec, rows, usual), q_len, workers)


def _columns(problem: Problem) -> _Columns:
    head_dim, v_dim = problem.head_dim, problem.v_dim
    if problem.qv is not None:
        return _Columns(v_dim, head_dim, 0, v_dim, False)
    is_shared = problem.values_lie_in_keys and head_dim - v_dim <= 2 * _ROPE_DIM
    main_dim = v_dim if is_shared else min(head_dim, _MAIN_DIM)
    return _Columns(main_dim, head_dim - main_dim, main_dim, v_dim, not is_shared)


def _hopper(wanted: KernelConfig, is_e4m3: bool) -> KernelConfig:
    if is_e4m3:
        return KernelConfig(e4m3.ROWS.value, e4m3.KEYS.value, e4m3.STAGES.value, 1, pack_gqa=True, path="hopper")
    tiles = ROWS.value, KEYS.value, STAGES.value
    return KernelConfig(*tiles, num_warpgroups=3, pingpong=wanted.pingpong is not False, pack_gqa=True, path="hopper")


def _hopper_lacks(problem: Problem, columns: _Columns) -> str | None:
    assert problem.cache
    options, k, v = problem.options, problem.k, problem.v
    lacks = {
        "a v_cache that is neither a view of k_cache nor paired with qv": columns.own_values,
        f"widths other than {_MAIN_DIM} and up to {_ROPE_DIM} more": (
            columns.v_dim != _MAIN_DIM or columns.rope_dim > _ROPE_DIM
        ),
        f"pages that are no multiple of {_LEAST_PAGE}": problem.page_size % _LEAST_PAGE,
        "a cache that is empty, or not aligned to 16 bytes": not (k.numel() and is_aligned(k) and is_aligned(v)),
    }
    if k.dtype == E4M3:
        lacks[f"in e4m3, RoPE columns other than {_ROPE_DIM}"] = columns.rope_dim % _ROPE_DIM
    else:
        lacks["a window's left side"] = problem.has_left_edge
        lacks["a softmax_scale that is not positive"] = options.softmax_scale <= 0
    return next((what for what, applies in lacks.items() if applies), None)


def _portable(wanted: KernelConfig, columns: _Columns, rows: int, gpu: Limits) -> KernelConfig:
    for name in ("block_q", "block_k"):
        if (size := getattr(wanted, name)) not in (None, 16, 32, 64):
            raise UnsupportedError(f"the latent kernel needs a {name} of 16, 32 or 64, not {size}")
    if wanted.num_warpgroups not in (None, 1, 2):
        raise UnsupportedError(f"the portable kernel runs on 1 or 2 warpgroups, not {wanted.num_warpgroups}")
    q_bytes = 2 * (next_power_of_2(columns.main_dim) + next_power_of_2(columns.rope_dim))
    key_bytes = q_bytes + 2 * next_power_of_2(columns.v_dim) * columns.own_values
    prefetch = wanted.prefetch or 2

    def shared_bytes(block_q: int, block_k: int) -> int:
        """wgmma reads its block where it lies, beside those in flight."""
        held = prefetch + (block_q >= 64 and gpu.capability >= (9, 0))
        return held * block_k * key_bytes + block_q * (q_bytes + 4 * block_k) + 4096

    heights = [wanted.block_q] if wanted.block_q else [32, 16] if rows > 16 else [16]
    tiles = [(height, keys) for height in heights for keys in ([wanted.block_k] if wanted.block_k else [32, 16])]
    block_q, block_k = next((tile for tile in tiles if shared_bytes(*tile) <= gpu.shared_bytes), tiles[-1])
    if (shared := shared_bytes(block_q, block_k)) > gpu.shared_bytes:
        raise UnsupportedError(
            f"block_q={block_q}, block_k={block_k} and prefetch={prefetch} need {shared} "
            f"bytes of shared memory, and this GPU has {gpu.shared_bytes}"
        )
    return KernelConfig(block_q, block_k, prefetch, wanted.num_warpgroups or 2, pack_gqa=True, path="portable")


def _combine_tile(spec: LatentSpec, rows: int, usual: int) -> CombineTile:
    """With even lengths, a program fetches all of a tile's partial results in one trip to the L2."""
    parts = next((size for size in (4, 8, 16, 32, 64) if size >= usual), 128)
    dims = min(next_power_of_2(spec.v_dim), _MERGED_VALUES // parts)
    return CombineTile(math.gcd(rows, _MERGED_VALUES // (parts * dims)), parts, dims, loops=True)
