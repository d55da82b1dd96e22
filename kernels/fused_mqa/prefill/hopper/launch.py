"""Launches the Hopper prefill kernel and, for a worklist, the kernels before and after it."""

import functools
import math
import sys
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, contiguous
from fused_mqa.common import devices
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import Kernel, Launch, kernel
from fused_mqa.common.scores import Scores
from fused_mqa.common.sequences import Tables
from fused_mqa.common.tensors import View
from fused_mqa.config import UnsupportedError
from fused_mqa.formats.operands import Operands
from fused_mqa.prefill.hopper import merge, worklist
from fused_mqa.prefill.hopper.kernel import prefill_kernel, registers
from fused_mqa.prefill.hopper.tiling import ROWS, PrefillSpec, Tiles
from fused_mqa.prefill.target import Target
from fused_mqa.sm90 import boxes

_STRIP = 64  # the 16-bit columns of 128 bytes
# One of these numbers of requests is compiled for, not each batch size.
_LIST_WARPS = {32: 4, 128: 4, 512: 8, 4096: 16}
_MERGING_PER_SM = 8
_LEAST_SPLIT_KEYS = 512


@functools.cache
def _kernel(spec: PrefillSpec) -> Kernel:
    constants = PrefillSpec(*map(tl.constexpr, vars(spec).values()))  # which is what device code expects of each field
    return kernel(prefill_kernel, constants, num_warps=4, maxnreg=registers(spec), launch_pdl=spec.listed)


class HopperLaunch:
    """The kernel, for problems of any length that take these tiles."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        spec, gpu = tiles.spec, devices.limits(problem.q.device)
        dtype = problem.out_dtype if problem.cache else problem.q.dtype
        k_dtype = torch.int8 if problem.options.qk_int8 else E4M3 if spec.fp8 else dtype
        columns = _STRIP if spec.tail else spec.dim
        self._q = self._out = _gathered
        if not spec.gathers:
            box = ROWS // spec.packed_heads, spec.packed_heads
            self._q = functools.partial(_boxed, boxes.Box(dtype if spec.rotates_q else k_dtype, *box, columns))
            self._out = functools.partial(_boxed, boxes.Box(problem.out_dtype, *box, spec.out_columns))
        if spec.e4m3_stages:
            keys = math.gcd(spec.page_size, spec.block_k)
            self._k = self._v = boxes.Box(E4M3, keys, 1, min(spec.dim, 2 * _STRIP) if spec.page_size else spec.dim)
        elif spec.page_size:
            self._k = self._v = boxes.Box(dtype, math.gcd(spec.page_size, spec.block_k), 1, _STRIP)
        else:
            values = (E4M3, spec.out_dim, 1, spec.block_k) if spec.fp8 else (dtype, spec.block_k, 1, spec.out_dim)
            self._k, self._v = boxes.Box(k_dtype, spec.block_k, 1, columns), boxes.Box(*values)
        self._heads, self._kv_heads, self._group, self.spec = problem.heads, problem.kv_heads, problem.group, spec
        key_bytes = problem.head_dim * self._k.dtype.itemsize + problem.v_dim * self._v.dtype.itemsize
        # Each half of the L2 keeps its own copy of K and V, and Q and O pass through.
        self.keys_in_l2 = gpu.l2_bytes // 3 // key_bytes
        self.most_blocks = max(gpu.sms - problem.options.sm_margin, 1) if tiles.config.persistent else sys.maxsize
        self._launch = Launch(_kernel(spec))

    def __call__(self, problem: Problem, operands: Operands, target: Target, listed: "Listed | None" = None) -> None:
        (q, k, v, scores, factors), spec = operands, self.spec
        table = partials = pages = counter = None
        if listed is None:
            sizes, reach, counter = problem.sizes, problem.reach, q.new_empty(2, dtype=torch.int64)
            tiles = problem.q_slots(ROWS * spec.warpgroups, spec.packed_heads) * (self._heads // spec.packed_heads)
            kv_heads_in_l2 = min(self.keys_in_l2 // (problem.max_k or 1) or 1, sizes[0] * self._kv_heads)
            section = kv_heads_in_l2 * self._group // spec.packed_heads
        else:
            (table, partials, _, sizes, reach, _), tiles, section = listed, self.most_blocks, 0
            pages = contiguous(problem.cache.page_table) if problem.cache and spec.page_size else None
        self._launch.run(
            (min(tiles, self.most_blocks), 1, 1),
            *self._q(q),
            *boxes.describe(k, self._k),
            *boxes.describe(v, self._v),
            *self._out(target.out),
            *(target.lse, target.padding_rows, target.tables, factors, counter),
            *(table, partials, pages, 0 if pages is None else pages.stride(0), k.shape[0] - 1, scores),
            *(*sizes, self._heads, self._group, *reach, tiles, section, k.shape[0]),
        )


class Listed(NamedTuple):
    """A `worklist`, and what it was made from."""

    table: Tensor
    partials: Tensor
    tables: Tables
    sizes: tuple[int, int, int]
    reach: tuple[int, int]
    may_split: bool


class WorkList:
    """The kernels before and after the prefill kernel, for `count` sequences."""

    def __init__(self, problem: Problem, launch: HopperLaunch, count: int) -> None:
        spec, sms, self._heads = launch.spec, launch.most_blocks, problem.heads
        size = next(size for size in _LIST_WARPS if size >= count)
        self._sms, self._words = sms, worklist.words(count)
        self._floats = merge.ROOM.value * (spec.out_dim + 2)
        self._most_splits, self._blocks_in_l2 = problem.options.num_splits or sms, launch.keys_in_l2 // spec.block_k
        self._head_sets = problem.heads // spec.packed_heads, problem.kv_heads
        listing = kernel(worklist.worklist_kernel, size, spec, launch_pdl=True, num_warps=_LIST_WARPS[size])
        self._list = listing[(cdiv(count, worklist.REQUESTS.value),)]
        merging = kernel(merge.merge_kernel, problem.v_dim, size, spec, launch_pdl=True, num_stages=1)
        self._merge = merging[(sms * _MERGING_PER_SM,)]

    def make(self, problem: Problem, tables: Tables) -> Listed:
        sizes, reach, new = problem.sizes, problem.reach, problem.q.new_empty
        most_splits = self._most_splits if min(reach[0], problem.max_k) >= _LEAST_SPLIT_KEYS else 1
        table = new(self._words, dtype=torch.int32)
        limits = self._sms, merge.ROOM.value, most_splits, self._blocks_in_l2
        self._list(table, tables, *sizes, *self._head_sets, *reach, *limits)
        partials = new(self._floats * (most_splits > 1), dtype=torch.float32)
        return Listed(table, partials, tables, sizes, reach, most_splits > 1)

    def merge(self, listed: Listed, out: Tensor, lse: Tensor | None, scores: Scores) -> None:
        table, partials, tables, sizes, _, may_split = listed
        if may_split:
            stride_batch, stride_row, stride_head, _ = out.stride()
            rows = View(out, stride_batch * (out.shape[0] > 1), stride_row, stride_head)
            self._merge(table, partials, rows, lse, scores, tables, *sizes, self._heads)


def _boxed(box: boxes.Box, x: Tensor) -> tuple[Any, ...]:
    return *boxes.describe(x, box), 0


def _gathered(x: Tensor) -> tuple[Any, ...]:
    """The fields of a `View`."""
    steps = [step * x.itemsize // 16 * (size > 1) for step, size in zip(x.stride()[:3], x.shape, strict=False)]
    if max(steps) >= 2**31:
        raise UnsupportedError(f"a tensor with strides {x.stride()} spans too much; make it contiguous")
    return x, *steps
