"""Chooses a call's kernel, its tiles and its splits, from shapes alone. Each way is weighed by its time."""

import functools
from dataclasses import replace
from typing import NamedTuple

from fused_mqa.common.devices import Limits
from fused_mqa.common.integers import cdiv, next_power_of_2
from fused_mqa.sparse.arguments import SparseSpec
from fused_mqa.sparse.call import MOST_SPLITS
from fused_mqa.sparse.hopper import union
from fused_mqa.sparse.hopper.many_heads import ROWS
from fused_mqa.sparse.hopper.operands import KEYS

_FEW_HEADS, _LEAST_HEADS = 16, 8
_SMALL_SHARED_BYTES = 128 << 10
# Fewer tokens are most likely those of different requests, which have no key in common.
_LEAST_SHARING = 512
_MERGED_SHARE = 0.75  # of the indices, that a merged list is expected to keep at most
# Microseconds on an H100: to launch the merging of lists; and to launch the combine kernel, and for each of its values.
_MERGE_US, _COMBINE_US, _PARTIAL_US = 8.0, 2.0, 4e-6


class SparseShape(NamedTuple):
    tokens: int
    heads: int
    dim: int
    v_dim: int
    listed: tuple[int, ...]  # for each cache
    storage: tuple[int, int, int, int]  # the format and the page size of both


class Tiling(NamedTuple):
    path: str
    spec: SparseSpec
    splits: int


class _Way(NamedTuple):
    spec: SparseSpec
    programs: int  # that run at a time
    block_us: float  # for 64 keys
    unit_us: float


@functools.lru_cache(maxsize=4096)
def choose(shape: SparseShape, path: str, num_splits: int, gpu: Limits, interpreted: bool) -> Tiling:
    """With `num_splits`, the choice does not depend on the number of tokens."""
    _, heads, dim, v_dim, listed, storage = shape
    has_fp8, hopper = (gpu.capability >= least and not interpreted for least in ((8, 9), (9, 0)))
    spec = SparseSpec(heads, ROWS.value, 1, KEYS.value, v_dim, dim - v_dim, *storage, has_fp8, hopper)
    ways = _hopper_ways(spec, gpu) if path == "hopper" else [_portable_way(spec, gpu, interpreted)]
    if num_splits:
        return Tiling(path, ways[0].spec, num_splits)
    most = min(cdiv(max(*listed, 1), KEYS.value), MOST_SPLITS)
    choices = [(way, splits) for way in ways for splits in range(1, most + 1)]
    if (tokens := _sharing(shape, ways[0].spec)) > 1:
        choices.append((ways[0]._replace(spec=replace(spec, block_tokens=tokens)), 1))
    way, splits = min(choices, key=lambda choice: _microseconds(shape, *choice))
    return Tiling(path, way.spec, splits)


def _portable_way(spec: SparseSpec, gpu: Limits, interpreted: bool) -> _Way:
    is_small = gpu.shared_bytes < _SMALL_SHARED_BYTES
    would_spill = not spec.rope_dim and (spec.format or spec.extra_format)  # their many scales take registers
    rows = 16 if spec.heads <= 16 or is_small or would_spill else 32
    return _Way(replace(spec, block_q=rows, block_k=16 if is_small else 32), 1 if interpreted else 2 * gpu.sms, 10, 3)


def _hopper_ways(spec: SparseSpec, gpu: Limits) -> list[_Way]:
    """The first is the best for many tokens."""
    many = _Way(spec, gpu.sms, 3.1 if spec.format else 2.0, 3)
    if spec.format != 656 or spec.extra_page_size:
        return [many]
    rows = min(max(_LEAST_HEADS, next_power_of_2(spec.heads)), _FEW_HEADS)
    few = _Way(replace(spec, block_q=rows), gpu.sms, 2.2, 1.5)
    return [few] if spec.heads <= _FEW_HEADS else [many, few]


def _sharing(shape: SparseShape, spec: SparseSpec) -> int:
    """How many tokens can share a tile and a list."""
    if spec.block_q != ROWS.value or shape.tokens < _LEAST_SHARING:
        return 1
    fitting = union.MOST_ENTRIES.value // union.width_for(max(shape.listed))
    return min(ROWS.value // max(_LEAST_HEADS, next_power_of_2(shape.heads)), fitting)


def _microseconds(shape: SparseShape, way: _Way, splits: int) -> float:
    together, units = way.spec.block_tokens, way.spec.units(shape.tokens, splits)
    blocks = sum(cdiv(listed, KEYS.value * splits) for listed in shape.listed)
    each = blocks * way.block_us * (together * _MERGED_SHARE if together > 1 else 1) + way.unit_us
    combining = _COMBINE_US + shape.tokens * shape.heads * splits * shape.v_dim * _PARTIAL_US
    return cdiv(units, way.programs) * each + (splits > 1) * combining + (together > 1) * _MERGE_US
