"""The stages of the decode kernels. What shapes decide is worked out once, and a call only allocates and launches."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fused_mqa.call import features
from fused_mqa.call.features import Mask
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import Kernel, kernel
from fused_mqa.common.scores import scores_of
from fused_mqa.common.stages import Stage, Work
from fused_mqa.common.tensors import View
from fused_mqa.decode.append_launch import advance_stages, append_stages, needs_spoiling
from fused_mqa.decode.arguments import CombineSpec, DecodeSpec, Destinations
from fused_mqa.decode.cache_arguments import CacheArguments
from fused_mqa.decode.combine import combine_kernel
from fused_mqa.decode.hopper.kernel import attend_to_codes_kernel
from fused_mqa.decode.kernel import attend_kernel
from fused_mqa.decode.tiling import DecodeShape, DecodeTiling, Tiling, combine_tile
from fused_mqa.formats import centre, rotation

SUPPORTS = features.SHARED | {
    *features.tensors_of("cache", "new", "rotary", "descales"),
    *("cu_seqlens_q", "seqused_q", "e4m3", "format", "head_dim_v"),
}


def stages(
    problem: Problem, choice: DecodeTiling, hopper: bool, skip_long_queries: bool = False, follows: str = ""
) -> list[Stage]:
    """They write into a contiguous output.

    With `skip_long_queries`, sequences of more queries than the shape has are left out, and `follows` may say that the
    Hopper `prefill` kernel for them is launched just before.
    """
    features.require(problem.features, SUPPORTS, "the decode kernel")
    arguments = CacheArguments(problem, choice.shape.q_len, choice.tiling.workers)
    # The Hopper kernel over codes holds the rotation anyway, so without RoPE it saves q the append kernel.
    hadamard_q = choice.shape.swap_ab and problem.rotary is None
    append = append_stages(problem, hopper, arguments, for_decode=not hadamard_q)
    own = _Decode(problem, choice, hopper, arguments, skip_long_queries, "append" if append else follows, hadamard_q)
    combine = [Stage("combine", own.combine)] if choice.tiling.workers > 1 else []
    return [*append, Stage("attend", own.attend), *combine, *advance_stages(problem, hopper, arguments, True)]


class _Decode:
    def __init__(
        self, problem: Problem, choice: DecodeTiling, hopper: bool, arguments: CacheArguments, skip_long_queries: bool,
        follows: str, hadamard_q: bool,
    ) -> None:  # fmt: skip
        assert problem.cache
        shape, tiling = choice
        row_mask = shape.q_len > 1 and problem.is_masked
        starts_late = problem.has_left_edge or problem.cache.cache_leftpad is not None
        pairs = problem.k.dtype == E4M3 and arguments.alignment > 1 and all(map(_has_pairs, (problem.k, problem.v)))
        self._undo_hadamard = bool(problem.format and problem.encoding and problem.encoding.hadamard is not None)
        gain = rotation.gain(shape.head_dim, iterations=self._undo_hadamard)
        constants = row_mask, starts_late, pairs, gain, problem.mask, skip_long_queries, follows
        flags = hadamard_q and self._undo_hadamard, needs_spoiling(problem)
        chosen = _kernels(shape, tiling, problem.v_dim, hopper, *constants, *flags)
        self._attend, self._combine = chosen.attend[chosen.attend_grid], chosen.combine[chosen.combine_grid]
        self._arguments, self._workspace = arguments, chosen.workspace * (tiling.workers > 1)
        self._needs_centres, self._packs_q = centre.noticed(problem) is not None, problem.packs_q

    def attend(self, work: Work) -> None:
        problem, q, (cache, lengths, descales, sizes) = work.problem, work.q, self._arguments(work)
        partials = q.new_empty(self._workspace, dtype=torch.float32) if self._workspace else None
        centres = problem.encoding.centres if problem.encoding and self._needs_centres else None
        hadamard = problem.encoding.hadamard if problem.encoding and self._undo_hadamard else None
        results = Destinations(work.out, work.lse, partials)
        source = View(q, 0, *q.stride()[1:]) if self._packs_q else View(q, *q.stride())
        self._attend(source, cache, lengths, *descales, centres, hadamard, scores_of(problem), results, *sizes)
        work.held[self] = lengths, results, *sizes

    def combine(self, work: Work) -> None:
        self._combine(*work.held[self])


def _has_pairs(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.data_ptr() % 2 == 0


class _Kernels(NamedTuple):
    attend: Kernel
    attend_grid: tuple[int]
    combine: Kernel
    combine_grid: tuple[int, int]
    workspace: int
    """The floats of `Destinations.partials`."""


@functools.lru_cache(maxsize=4096)
def _kernels(
    shape: DecodeShape,
    tiling: Tiling,
    v_dim: int,
    hopper: bool,
    row_mask: bool,
    starts_late: bool,
    pairs: bool,
    gain: float,
    mask: Mask,
    skip_long_queries: bool,
    follows: str,
    hadamard_q: bool,
    spoils: bool,
) -> _Kernels:
    row_blocks = cdiv(shape.q_len * tiling.pack, tiling.block_q)
    spec = DecodeSpec(
        hopper=hopper,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        v_dim=v_dim,
        pack=tiling.pack,
        block_q=tiling.block_q,
        block_k=tiling.block_k,
        block_d=tiling.block_d,
        multi_m_block=row_blocks > 1,
        row_mask=row_mask,
        starts_late=starts_late,
        pairs=pairs,
        split=tiling.workers > 1,
        batch_block=tiling.batch_block,
        mask=mask,
        skip_long_queries=skip_long_queries,
        follows=follows,
        format=shape.format,
        gain=gain,
        sums_late=shape.element_size == 1 and tiling.block_q < (min(32, 16 * tiling.warps) if shape.format else 64),
        stages=tiling.prefetch,
        hadamard_q=hadamard_q,
        spoils=spoils,
    )
    # Triton keeps one buffer fewer than it has stages.
    stages = tiling.prefetch + 1
    function = attend_to_codes_kernel if shape.swap_ab else attend_kernel
    options = {"num_warps": tiling.warps, "num_stages": stages, "maxnreg": tiling.registers}
    attend = kernel(function, spec, launch_pdl=hopper, **options)
    workers = tiling.workers * (1 if tiling.persistent else shape.batch)

    rows, jobs = shape.q_len * shape.heads, min(shape.batch, workers - 1)
    block_rows, parts, block_dims, warps = combine_tile(shape, tiling, jobs)
    schedule = tiling.block_k, tiling.batch_block, mask, skip_long_queries
    merging = CombineSpec(hopper, shape.heads, v_dim, *schedule, block_rows, parts, block_dims, tiling.fills_sm)
    return _Kernels(
        attend=attend,
        attend_grid=(workers * (shape.heads // tiling.pack) * row_blocks,),
        combine=kernel(combine_kernel, merging, launch_pdl=hopper, num_stages=1, num_warps=warps),
        combine_grid=(jobs * rows // block_rows, cdiv(v_dim, block_dims)),
        workspace=(workers + (shape.batch if tiling.persistent else 0)) * rows * (v_dim + 1),
    )
