"""The stages of a latent kernel and, if sequences may be split, of the combine kernel."""

import functools
import math
from typing import Any

import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, aligned, is_aligned
from fused_mqa.common import devices
from fused_mqa.common.launcher import Kernel, kernel
from fused_mqa.common.scores import scores_of
from fused_mqa.common.sequences import plain
from fused_mqa.common.stages import Stage, Work
from fused_mqa.common.tensors import Cache, View
from fused_mqa.config import UnsupportedError
from fused_mqa.decode.append_launch import advance_stages, append_stages
from fused_mqa.decode.cache_arguments import CacheArguments
from fused_mqa.latent.arguments import LatentSpec
from fused_mqa.latent.hopper.buffers import KEYS, ROPE_COLUMNS
from fused_mqa.latent.hopper.e4m3 import e4m3_kernel
from fused_mqa.latent.hopper.kernel import REGISTERS, latent_kernel
from fused_mqa.latent.portable import portable_kernel
from fused_mqa.latent.tiling import LatentTiling
from fused_mqa.sm90 import boxes
from fused_mqa.split.arguments import Destinations, Lengths, Sizes
from fused_mqa.split.launch import split_stages

_MERGING_PER_SM = 4


def stages(problem: Problem, tiling: LatentTiling, hopper: bool) -> list[Stage]:
    """They write into a contiguous output."""
    arguments = CacheArguments(problem, problem.q.shape[1] * (not problem.packs_q), 1)
    launch = (_WithTma if tiling.path == "hopper" and problem.k.dtype != E4M3 else _WithViews)(problem, tiling)

    def attend(work: Work, results: Destinations) -> tuple[Lengths, Sizes]:
        qv, (cache, lengths, descales, sizes) = work.problem.qv, arguments(work)
        sizes = sizes._replace(q_len=tiling.q_len, workers=tiling.workers)
        others = lengths, scores_of(work.problem), results, *sizes
        launch(work.q if qv is None else qv, work.q, cache, descales[1:], others)
        return lengths, sizes

    # The interpreter takes long over each program, even one that finds nothing to do.
    programs = 2 if devices.INTERPRETED else devices.limits(problem.q.device).sms * _MERGING_PER_SM
    workspace = tiling.spec.workspace(tiling.q_len, problem.sequences, tiling.workers)
    own = split_stages(attend, tiling.spec, workspace, tiling.combine, (programs,))
    append = append_stages(problem, hopper, arguments)
    return [*append, *own, *advance_stages(problem, hopper, arguments, is_spoilt=True)]


class _WithViews:
    def __init__(self, problem: Problem, tiling: LatentTiling) -> None:
        config, spec = tiling.config, tiling.spec
        assert config.num_warpgroups and config.prefetch
        # Triton keeps one buffer fewer than it has stages.
        options = {"num_warps": 4 * config.num_warpgroups, "num_stages": config.prefetch + 1}
        function = e4m3_kernel if tiling.path == "hopper" else portable_kernel
        self._launch = kernel(function, spec, launch_pdl=spec.hopper, **options)[(tiling.programs,)]
        self._packs_q = problem.packs_q

    def __call__(
        self, main: Tensor, rope: Tensor, cache: Cache, descales: tuple[Any, ...], others: tuple[Any, ...]
    ) -> None:
        views = (View(x, 0 if self._packs_q else x.stride(0), *x.stride()[1:]) for x in (main, rope))
        self._launch(*views, cache, *descales, *others)


@functools.cache
def _hopper_kernel(spec: LatentSpec) -> Kernel:
    constants = LatentSpec(*map(tl.constexpr, vars(spec).values()))  # which is what device code expects of each field
    return kernel(latent_kernel, constants, num_warps=4, maxnreg=REGISTERS, launch_pdl=True)


class _WithTma:
    def __init__(self, problem: Problem, tiling: LatentTiling) -> None:
        self._launch = _hopper_kernel(tiling.spec)[(tiling.programs,)]
        self._boxes = boxes.Box(problem.k.dtype, math.gcd(problem.page_size, KEYS.value), 1, ROPE_COLUMNS.value)
        self._has_pages = problem.page_size > 0
        self._copies_q = not all(x is None or is_aligned(x) for x in (problem.q, problem.qv))

    def __call__(
        self, main: Tensor, rope: Tensor, cache: Cache, descales: tuple[Any, ...], others: tuple[Any, ...]
    ) -> None:
        if self._copies_q:
            main, rope = aligned(main), aligned(rope)
        table, _, stride_table, last_page = cache.k[5:] if self._has_pages else (None,) * 4
        self._launch(
            *_in_vectors(main),
            *_in_vectors(rope),
            *boxes.describe(cache.v.data, self._boxes),
            *boxes.describe(cache.k.data, self._boxes),
            *(cache.rows, table, *map(plain, (stride_table, cache.last_row, last_page))),
            *others,
        )


def _in_vectors(x: Tensor) -> tuple[Any, ...]:
    """A tensor, and its strides in units of 16 bytes."""
    strides = [stride // 8 * (size > 1) for stride, size in zip(x.stride()[:3], x.shape, strict=False)]
    if max(strides) >= 2**31:
        raise UnsupportedError(f"a tensor with strides {x.stride()} spans too much; make it contiguous")
    return x, *strides
