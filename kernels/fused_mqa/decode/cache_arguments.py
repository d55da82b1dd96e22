"""How a call over a cache is described to the append, decode and latent kernels."""

import math
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import Packing, contiguous
from fused_mqa.call.values import UNBOUNDED
from fused_mqa.common.sequences import opaque
from fused_mqa.common.stages import Work
from fused_mqa.common.tensors import NO_PAGES, Cache, View, descale
from fused_mqa.split.arguments import Lengths, Sizes

_NO_DESCALES, _NO_PACKING = (None, None, None), Packing()
# Makes a named tuple from all of its fields, in a third of the time that its class takes.
_named: Any = tuple.__new__


class Described(NamedTuple):
    cache: Cache
    lengths: Lengths
    descales: tuple[Any, ...]
    sizes: Sizes


class CacheArguments:
    """For problems of one `launch_key`. The stages that share it describe each call once."""

    def __init__(self, problem: Problem, q_len: int, workers: int) -> None:
        assert problem.cache
        k, v, new, paged = problem.k, problem.v, problem.new, problem.cache.page_table is not None
        self.alignment = math.gcd(16, *k.stride()[:3], *v.stride()[:3])
        self._k_strides, self._v_strides = _constant_strides(k, paged), _constant_strides(v, paged)
        self._scale_strides = _constant_strides(problem.encoding.scales, paged) if problem.encoding else ()
        self._page_size, self._alignment = tl.constexpr(k.shape[1]), tl.constexpr(self.alignment)
        self._batch, self._q_len, self._workers = problem.sequences, q_len, workers
        self._new = 0 if new is None else new.k.shape[1]
        self._left, self._right = (side if 0 <= side < UNBOUNDED else UNBOUNDED for side in problem.options.window_size)
        tables = *problem.cache, *(problem.packing or ()), new and new.counts
        self._has_strided_tables = any(x is not None and x.stride(-1) != 1 for x in tables)

    def __call__(self, work: Work) -> Described:
        if (described := work.held.get(self)) is not None:
            return described
        problem = work.problem
        assert problem.cache
        (cached, rows, leftpad, table, is_lost), new, capacity = problem.cache, problem.new, problem.capacity
        counts, room = (None, None) if new is None else (new.counts, new.room)
        cu_q, _, used_q, _ = problem.packing or _NO_PACKING
        if self._has_strided_tables:
            tables = cached, rows, leftpad, counts, table, cu_q, used_q
            cached, rows, leftpad, counts, table, cu_q, used_q = map(contiguous, tables)
        pages: Any = NO_PAGES
        if table is not None:
            pages = table, self._page_size, opaque(table.stride(0)), opaque(problem.k.shape[0] - 1)
        k, v = _stored(problem.k, self._k_strides, pages), _stored(problem.v, self._v_strides)
        scales = None if problem.encoding is None else _stored(problem.encoding.scales, self._scale_strides)
        last_row = None if rows is None else opaque(problem.cache_rows - 1)
        length = capacity if problem.host_length is None else problem.host_length
        q_rows = self._q_len if cu_q is None else problem.q.shape[1]
        sizes = self._batch, self._q_len, q_rows, capacity, length, self._new, self._left, self._right, self._workers
        parts = (
            _named(Cache, (k, v, scales, rows, last_row, self._alignment)),
            _named(Lengths, (cached, counts, leftpad, room, cu_q, used_q, is_lost)),
            _NO_DESCALES if problem.descales is None else tuple(map(descale, problem.descales)),
            _named(Sizes, sizes),
        )
        described = work.held[self] = _named(Described, parts)
        return described


def _constant_strides(x: Tensor, paged: bool) -> tuple[Any, Any]:
    # A constant token stride makes immediate offsets of the addresses within a tile.
    # A page's stride is as fixed, and as a constant it shortens the paged loop.
    return tl.constexpr(x.stride(0)) if paged else None, tl.constexpr(x.stride(1))


def _stored(x: Tensor, constants: Any, pages: Any = NO_PAGES) -> View:
    (stride_page, stride_row), strides = constants, x.stride()
    stride_batch = strides[0] if stride_page is None else stride_page
    return _named(View, (x, stride_batch, stride_row, strides[2], strides[-1], *pages))
