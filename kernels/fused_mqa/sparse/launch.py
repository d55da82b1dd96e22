"""Chooses a checked call's path, and launches its kernels."""

import functools
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fused_mqa.call.storage import aligned, contiguous
from fused_mqa.common import devices
from fused_mqa.common.integers import cdiv, next_power_of_2
from fused_mqa.common.launcher import Kernel, kernel
from fused_mqa.common.scores import Scores
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.sparse import tiling
from fused_mqa.sparse.arguments import Keys, Results, SparseSpec
from fused_mqa.sparse.call import Call
from fused_mqa.sparse.formats import FORMATS
from fused_mqa.sparse.hopper import union
from fused_mqa.sparse.hopper.few_heads import few_heads_kernel
from fused_mqa.sparse.hopper.many_heads import REGISTERS, ROWS, many_heads_kernel
from fused_mqa.sparse.portable import sparse_kernel
from fused_mqa.sparse.results import combine_kernel
from fused_mqa.sparse.tiling import SparseShape, Tiling

_COMBINED_VALUES = 4096  # of the partial results, in one program


def path_of(call: Call) -> str:
    path = devices.choose_path(call.q.device, KernelConfig(path=call.path) if call.path else None)
    if path != "hopper":
        return path
    if (lack := _beyond_hopper(call)) and call.path:
        raise UnsupportedError(f"the Hopper kernel of sparse attention needs {lack}")
    return "portable" if lack else path


def _beyond_hopper(call: Call) -> str | None:
    q, caches = call.q, [x for x in (call.cache, call.extra_cache) if x is not None]
    storages = list(map(_storage, caches))
    in_bytes = q.dtype == torch.bfloat16 and all(size for size, *_ in storages)
    if not (in_bytes or (len(caches) == 1 and call.cache.itemsize == 2)):
        return "one cache in 16 bits, or caches of bytes and q in bfloat16"
    if call.head_dim_v != 512 or q.shape[2] not in (512, 576):
        return "576 or 512 columns, with a V of 512"
    if any(len(x) == 0 or math.gcd(x.data_ptr(), *each[2:]) % 16 for x, each in zip(caches, storages, strict=True)):
        return "caches with tokens, which are aligned to 16 bytes"
    return None


def choose(call: Call, path: str) -> Tiling:
    listed = tuple([x.shape[1] for x in (call.indices, call.extra_indices) if x is not None])
    storage = *_storage(call.cache)[:2], *_storage(call.extra_cache)[:2]
    tokens, heads, dim = call.q.shape
    shape = SparseShape(tokens, heads, dim, call.head_dim_v, listed, storage)
    return tiling.choose(shape, path, call.num_splits, devices.limits(call.q.device), devices.INTERPRETED)


@functools.cache
def _kernel(path: str, spec: SparseSpec) -> Kernel:
    constants = SparseSpec(*map(tl.constexpr, vars(spec).values()))  # which is what device code expects of each field
    if spec.block_q == ROWS.value:
        return kernel(many_heads_kernel, constants, num_warps=4, maxnreg=REGISTERS, launch_pdl=True)
    if path == "hopper":
        return kernel(few_heads_kernel, constants, num_warps=4, launch_pdl=True)
    return kernel(sparse_kernel, constants, num_warps=8, num_stages=2, launch_pdl=spec.hopper)


def launch(call: Call, chosen: Tiling, out: Tensor, statistics: Tensor | None) -> None:
    """`out` is contiguous."""
    (path, spec, splits), q, (tokens, heads, v_dim) = chosen, contiguous(call.q), call.out_shape
    assert q is not None
    scratch = [
        q.new_empty(tokens * heads * splits * n, dtype=torch.float32) if splits > 1 else None for n in (v_dim, 2)
    ]
    results = Results(out, *(statistics if call.statistics == x else None for x in ("lse", "flash_mla")), *scratch)
    scores = Scores(call.softmax_scale * math.log2(math.e), None, contiguous(call.sinks))
    keys, *sizes = _merged(*_keys(call.cache, call.indices, call.lengths), spec.block_tokens)
    extra, *extra_sizes = _merged(*_keys(call.extra_cache, call.extra_indices, call.extra_lengths), spec.block_tokens)
    programs = spec.units(tokens, splits)
    if path == "hopper":
        q = aligned(q[None])[0]
        programs = min(programs, devices.limits(q.device).sms) if spec.block_q == ROWS.value else programs
    attend = _kernel(path, spec)[(programs,)]
    attend(q, *q.stride()[:2], keys, extra, scores, results, tokens, splits, *sizes, *extra_sizes)
    if splits > 1:
        parts = max(8, next_power_of_2(splits))
        dims = min(v_dim, _COMBINED_VALUES // parts)
        combine = kernel(combine_kernel, heads, v_dim, parts, dims, spec.hopper, launch_pdl=spec.hopper)
        combine[tokens * heads, v_dim // dims](scores, results, tokens, splits)


def _merged(keys: Keys | None, slots: int, listed: int, block_tokens: int) -> tuple[Keys | None, int, int]:
    """The same with one list for each `block_tokens` tokens."""
    if keys is None or block_tokens == 1:
        return keys, slots, listed
    tokens, width, new = len(keys.indices), union.width_for(listed), keys.indices.new_empty
    shape = lists, most = cdiv(tokens, block_tokens), block_tokens * width
    merged = Keys(*keys[:3], new(shape), most, new(lists), new(shape, dtype=torch.uint8))
    merge = kernel(union.union_kernel, block_tokens, width, num_warps=union.WARPS, launch_pdl=True)
    merge[(lists,)](keys, merged, tokens, slots, listed)
    return merged, slots, most


def _storage(cache: Tensor | None) -> tuple[int, int, int, int]:
    """A cache's format, and its page size and strides as a kernel counts them."""
    if cache is None:
        return 0, 0, 0, 0
    (_, page_size, _, size), (stride_page, stride_token, _, _) = cache.shape, cache.stride()
    size = size if cache.itemsize == 1 and size in FORMATS else 0
    if size and FORMATS[size].APART:
        return size, page_size, stride_page, size - FORMATS[size].APART
    if page_size == 1 or stride_page == page_size * stride_token:
        return size, 1, stride_page // page_size, 0
    return size, page_size, stride_page, stride_token


def _keys(cache: Tensor | None, indices: Any, lengths: Tensor | None) -> tuple[Keys | None, int, int]:
    """With the cache's slots, as far as an index can name them, and the indices of a token."""
    if cache is None:
        return None, 0, 0
    size, _, *strides = _storage(cache)
    if size and cache.data_ptr() % 4:
        raise ValueError(f"a cache of {size} bytes a token must begin at a multiple of 4 bytes")
    data, indices = cache.view(torch.uint8) if cache.itemsize == 1 else cache, contiguous(indices)
    keys = Keys(data, strides[0], strides[1], indices, indices.stride(0), contiguous(lengths))
    return keys, min(cache.shape[0] * cache.shape[1], 2**31 - 1), indices.shape[1]
