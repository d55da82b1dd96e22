"""Launches the Hopper prefill kernel and, for a worklist, the kernels before and after it."""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, contiguous
from fused_mqa.common import devices, rows
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import Kernel, Launch, kernel
from fused_mqa.config import UnsupportedError
from fused_mqa.formats.operands import Operands
from fused_mqa.prefill.hopper import merge, worklist
from fused_mqa.prefill.hopper.kernel import REGISTERS, prefill_kernel
from fused_mqa.prefill.hopper.tiling import ROWS, PrefillSpec, Tiles
from fused_mqa.prefill.target import Target
from fused_mqa.sm90 import boxes

_STRIP = 64  # the columns of 128 bytes
# One of these numbers of requests is compiled for, not each batch size.
_LIST_WARPS = {32: 4, 128: 4, 512: 8, 4096: 16}
_MERGING_PER_SM = 8
_LEAST_SPLIT_KEYS = 512


@functools.cache
def _kernel(spec: PrefillSpec) -> Kernel:
    constants = PrefillSpec(*map(tl.constexpr, astuple(spec)))  # which is what device code expects of each field
    return kernel(prefill_kernel, constants, num_warps=4, maxnreg=REGISTERS[spec.warpgroups], launch_pdl=spec.listed)


class HopperLaunch:
    """The kernel, for problems of any length that take these tiles. With a worklist, of one number of sequences."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        spec, gpu, dtype = tiles.spec, devices.limits(problem.q.device), problem.q.dtype
        k_dtype = torch.int8 if problem.options.qk_int8 else E4M3 if spec.fp8 else dtype
        columns = _STRIP if spec.tail else spec.dim
        self._q = self._out = _gathered
        if not spec.gathers:
            box = ROWS // spec.packed_heads, spec.packed_heads
            self._q = functools.partial(_boxed, boxes.template(dtype if spec.rotates_q else k_dtype, *box, columns))
            self._out = functools.partial(_boxed, boxes.template(problem.out_dtype, *box, spec.out_columns))
        if spec.page_size:
            self._k = self._v = boxes.template(dtype, math.gcd(spec.page_size, spec.block_k), 1, _STRIP)
        else:
            values = (E4M3, spec.out_dim, 1, spec.block_k) if spec.fp8 else (dtype, spec.block_k, 1, spec.out_dim)
            self._k, self._v = boxes.template(k_dtype, spec.block_k, 1, columns), boxes.template(*values)
        self._heads, self._kv_heads, self._group, self._spec = problem.heads, problem.kv_heads, problem.group, spec
        key_bytes = problem.head_dim * k_dtype.itemsize + problem.v_dim * (1 if spec.fp8 else 2)
        # Each half of the L2 keeps its own copy of K and V, and Q and O pass through.
        self._keys_in_l2 = gpu.l2_bytes // 3 // key_bytes
        self._most_blocks = max(gpu.sms - problem.options.sm_margin, 1) if tiles.config.persistent else sys.maxsize
        self._launch = Launch(_kernel(spec))
        self._list = _List(problem, spec, self._most_blocks, self._keys_in_l2) if spec.listed else None

    def __call__(self, problem: Problem, operands: Operands, target: Target) -> Callable[[], None] | None:
        """Returns the launch that merges split tiles, if there may be any. Until then, scratch memory stays held."""
        (q, k, v, scale, cap, factors), spec = operands, self._spec
        sizes, reach, sinks = problem.sizes, problem.reach, contiguous(problem.sinks)
        table = partials = pages = counter = None
        if self._list is None:
            tiles = problem.q_slots(ROWS * spec.warpgroups, spec.packed_heads) * (self._heads // spec.packed_heads)
            kv_heads_in_l2 = min(self._keys_in_l2 // (problem.max_k or 1) or 1, sizes[0] * self._kv_heads)
            section, counter = kv_heads_in_l2 * self._group // spec.packed_heads, q.new_empty(2, dtype=torch.int64)
        else:
            pages = contiguous(problem.cache.page_table) if problem.cache and spec.page_size else None
            (table, partials), tiles, section = self._list.make(problem, target, sizes, reach), self._most_blocks, 0
        self._launch.run(
            (min(tiles, self._most_blocks), 1, 1),
            *self._q(q),
            *boxes.describe(k, self._k),
            *boxes.describe(v, self._v),
            *self._out(target.out),
            *(target.lse, sinks, target.unowned, target.tables, factors, counter),
            *(table, partials, pages, 0 if pages is None else pages.stride(0), scale, cap),
            *(*sizes, self._heads, self._group, *reach, tiles, section, k.shape[0]),
        )
        if self._list is None:
            return None
        return functools.partial(self._list.merge, table, partials, target, sinks, sizes, (pages, operands))


class _List:
    def __init__(self, problem: Problem, spec: PrefillSpec, sms: int, keys_in_l2: int) -> None:
        count, self._heads = problem.sequences, problem.heads
        size = next(size for size in _LIST_WARPS if size >= count)
        self._sms, self._words = sms, worklist.words(count)
        self._floats = merge.ROOM.value * (spec.out_dim + 2)
        self._most_splits, self._blocks_in_l2 = problem.options.num_splits or sms, keys_in_l2 // spec.block_k
        self._head_sets = problem.heads // spec.packed_heads, problem.kv_heads
        listing = kernel(worklist.worklist_kernel, size, spec, launch_pdl=True, num_warps=_LIST_WARPS[size])
        self._list = listing[(cdiv(count, worklist.REQUESTS.value),)]
        self._merge = Launch(kernel(merge.merge_kernel, problem.v_dim, size, spec, launch_pdl=True, num_stages=1))

    def make(self, problem: Problem, target: Target, sizes: Any, reach: Any) -> tuple[Tensor, Tensor]:
        """The list, and room for the partial results."""
        most_splits = self._most_splits if min(reach[0], problem.max_k) >= _LEAST_SPLIT_KEYS else 1
        table = target.out.new_empty(self._words, dtype=torch.int32)
        limits = self._sms, merge.ROOM.value, most_splits, self._blocks_in_l2
        self._list(table, target.tables, *sizes, *self._head_sets, *reach, *limits)
        return table, table.new_empty(self._floats * (most_splits > 1), dtype=torch.float32)

    def merge(self, table: Any, partials: Any, target: Target, sinks: Any, sizes: Any, held: Any) -> None:
        if partials.shape[0]:
            entry_step, row_step, head_step, _ = target.out.stride()
            out = rows.Strided(target.out, entry_step * (target.out.shape[0] > 1), row_step, head_step)
            arguments = table, partials, out, target.lse, sinks, target.tables, *sizes, self._heads
            self._merge.run((self._sms * _MERGING_PER_SM, 1, 1), *arguments)


def _boxed(template: Any, x: Tensor) -> tuple[Any, ...]:
    return *boxes.describe(x, template), 0


def _gathered(x: Tensor) -> tuple[Any, ...]:
    """The fields of a `Gathered`."""
    steps = [step * x.itemsize // 16 * (size > 1) for step, size in zip(x.stride()[:3], x.shape, strict=False)]
    if max(steps) >= 2**31:
        raise UnsupportedError(f"a tensor with strides {x.stride()} spans too much; make it contiguous")
    return x, *steps
