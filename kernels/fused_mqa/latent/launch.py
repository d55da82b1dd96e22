"""Launches a latent kernel and, if sequences may be split, the merge kernel. `decode.launch.Step` does the rest."""

import functools
import math
from collections.abc import Hashable
from dataclasses import astuple
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem, Results
from fused_mqa.call.storage import aligned, contiguous, is_aligned
from fused_mqa.common import devices
from fused_mqa.common.addressing import Cache, View
from fused_mqa.common.launcher import Kernel, kernel
from fused_mqa.config import UnsupportedError
from fused_mqa.decode.arguments import Destinations, Lengths, Sizes
from fused_mqa.latent.arguments import LatentSpec
from fused_mqa.latent.hopper.buffers import KEYS, ROPE_COLUMNS
from fused_mqa.latent.hopper.kernel import REGISTERS, latent_kernel
from fused_mqa.latent.merge import merge_kernel
from fused_mqa.latent.portable import portable_kernel
from fused_mqa.latent.tiling import LatentTiling
from fused_mqa.sm90 import boxes

_MERGING_PER_SM = 4


class Latent:
    """A `decode.launch.Kernels`, for problems of one layout that take this tiling."""

    def __init__(self, problem: Problem, tiling: LatentTiling) -> None:
        spec, out = tiling.spec, problem.out
        self._attend = (_Hopper if tiling.path == "hopper" else _Portable)(problem, tiling)
        self._merge = None
        if spec.split:
            merge = kernel(merge_kernel, spec, tiling.merge, launch_pdl=spec.hopper, num_stages=1)
            # The interpreter takes long over each program, even one that finds nothing to do.
            programs = 2 if devices.INTERPRETED else devices.limits(problem.q.device).sms * _MERGING_PER_SM
            self._merge = merge[(programs,)]
        self._q_len, self._workers = tiling.q_len, tiling.workers
        self._workspace = 2 * tiling.workers * tiling.q_len * spec.heads * (spec.v_dim + 1)
        self._writes_out = out is not None and out.is_contiguous()

    @staticmethod
    def layout(problem: Problem) -> Hashable:
        """What it builds in beyond `Step.layout`."""
        qv = problem.qv
        return qv is not None and (qv.stride()[int(problem.packs_q) :], is_aligned(qv))

    def allocate(self, problem: Problem, q: Tensor) -> Results:
        out = problem.out if self._writes_out else q.new_empty(problem.out_shape)
        return out, q.new_empty(problem.lse_shape, dtype=torch.float32) if problem.options.return_softmax_lse else None

    def run(
        self, problem: Problem, q: Tensor, cache: Cache, lengths: Lengths, descales: Any, sizes: Sizes, into: Results
    ) -> None:
        partials = None if self._merge is None else q.new_empty(self._workspace, dtype=torch.float32)
        results, sizes = Destinations(*into, partials), sizes._replace(q_len=self._q_len, workers=self._workers)
        main = q if problem.qv is None else problem.qv
        self._attend(main, q, cache, (lengths, contiguous(problem.sinks), results), sizes)
        if self._merge is not None:
            self._merge(lengths, results, *sizes)


class _Portable:
    def __init__(self, problem: Problem, tiling: LatentTiling) -> None:
        config, spec = tiling.config, tiling.spec
        assert config.num_warpgroups and config.prefetch
        # Triton keeps one buffer fewer than it has stages.
        options = {"num_warps": 4 * config.num_warpgroups, "num_stages": config.prefetch + 1}
        self._launch = kernel(portable_kernel, spec, launch_pdl=spec.hopper, **options)[(tiling.programs,)]
        self._factors, self._packs_q = problem.logit_factors, problem.packs_q

    def __call__(self, main: Tensor, rope: Tensor, cache: Cache, others: tuple[Any, ...], sizes: Sizes) -> None:
        views = (View(x, 0 if self._packs_q else x.stride(0), *x.stride()[1:]) for x in (main, rope))
        self._launch(*views, cache, *others, *self._factors, *sizes)


@functools.cache
def _hopper_kernel(spec: LatentSpec) -> Kernel:
    constants = LatentSpec(*map(tl.constexpr, astuple(spec)))  # which is what device code expects of each field
    return kernel(latent_kernel, constants, num_warps=4, maxnreg=REGISTERS, launch_pdl=True)


class _Hopper:
    def __init__(self, problem: Problem, tiling: LatentTiling) -> None:
        self._launch = _hopper_kernel(tiling.spec)[(tiling.programs,)]
        self._boxes = boxes.template(problem.k.dtype, math.gcd(problem.page_size, KEYS.value), 1, ROPE_COLUMNS.value)
        self._scale, _ = problem.logit_factors
        self._copies_q = not all(x is None or is_aligned(x) for x in (problem.q, problem.qv))

    def __call__(self, main: Tensor, rope: Tensor, cache: Cache, others: tuple[Any, ...], sizes: Sizes) -> None:
        if self._copies_q:
            main, rope = aligned(main), aligned(rope)
        self._launch(
            *_in_vectors(main),
            *_in_vectors(rope),
            *boxes.describe(cache.v.data, self._boxes),
            *boxes.describe(cache.k.data, self._boxes),
            *(cache.slots, cache.page_table, cache.table_stride or 0),
            *(*others, self._scale, *sizes),
        )


def _in_vectors(x: Tensor) -> tuple[Any, ...]:
    """A tensor, and its strides in units of 16 bytes."""
    steps = [step // 8 * (size > 1) for step, size in zip(x.stride()[:3], x.shape, strict=False)]
    if max(steps) >= 2**31:
        raise UnsupportedError(f"a tensor with strides {x.stride()} spans too much; make it contiguous")
    return x, *steps
