"""The stages of the decode kernels. What shapes decide is worked out once, and a call only allocates and launches."""

from torch import Tensor

from fused_mqa.call import features
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import kernel
from fused_mqa.common.scores import scores_of
from fused_mqa.common.stages import Stage, Work
from fused_mqa.common.tensors import View
from fused_mqa.decode.append_launch import advance_stages, append_stages, needs_spoiling
from fused_mqa.decode.arguments import DecodeSpec
from fused_mqa.decode.cache_arguments import CacheArguments
from fused_mqa.decode.hopper.kernel import attend_to_codes_kernel
from fused_mqa.decode.kernel import attend_kernel
from fused_mqa.decode.tiling import DecodeTiling, combine_tile
from fused_mqa.formats import centre, rotation
from fused_mqa.split.arguments import CombineTile, Destinations, Lengths, Sizes
from fused_mqa.split.launch import split_stages

SUPPORTS = features.SHARED | {
    *features.tensors_of("cache", "new", "rotary", "descales"),
    *("cu_seqlens_q", "seqused_q", "e4m3", "format", "head_dim_v"),
}


def stages(problem: Problem, choice: DecodeTiling, hopper: bool, skip_long_queries: bool = False) -> list[Stage]:
    """They write into a contiguous output.

    With `skip_long_queries`, sequences of more queries than the shape has are left out.
    """
    features.require(problem.features, SUPPORTS, "the decode kernel")
    assert problem.cache
    shape, tiling = choice
    arguments = CacheArguments(problem, shape.q_len, tiling.workers)
    # The Hopper kernel over codes holds the rotation anyway, so without RoPE it saves q the append kernel.
    hadamard_q = shape.swap_ab and problem.rotary is None
    append = append_stages(problem, hopper, arguments, for_decode=not hadamard_q)
    takes_hadamard = bool(shape.format and problem.encoding and problem.encoding.hadamard is not None)
    row_blocks = cdiv(shape.q_len * tiling.pack, tiling.block_q)
    spec = DecodeSpec(
        hopper=hopper,
        heads=shape.heads,
        group=problem.group,
        v_dim=problem.v_dim,
        block_k=tiling.block_k,
        mask=problem.mask,
        batch_block=tiling.batch_block,
        spacing="none",
        long_queries="skip" if skip_long_queries else "whole",
        block_q=tiling.block_q,
        split=tiling.workers > 1,
        spoils=needs_spoiling(problem),
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        pack=tiling.pack,
        block_d=tiling.block_d,
        multi_m_block=row_blocks > 1,
        row_mask=shape.q_len > 1 and problem.is_masked,
        starts_late=problem.has_left_edge or problem.cache.cache_leftpad is not None,
        pairs=problem.k.dtype == E4M3 and arguments.alignment > 1 and all(map(_has_pairs, (problem.k, problem.v))),
        follows_append=bool(append),
        format=shape.format,
        gain=rotation.gain(shape.head_dim, iterations=takes_hadamard),
        sums_late=shape.element_size == 1 and tiling.block_q < (min(32, 16 * tiling.warps) if shape.format else 64),
        stages=tiling.prefetch,
        hadamard_q=hadamard_q and takes_hadamard,
    )
    # Triton keeps one buffer fewer than it has stages.
    options = {"num_warps": tiling.warps, "num_stages": tiling.prefetch + 1, "maxnreg": tiling.registers}
    function = kernel(attend_to_codes_kernel if shape.swap_ab else attend_kernel, spec, launch_pdl=hopper, **options)
    workers = tiling.workers * (1 if tiling.persistent else shape.batch)
    launch = function[(workers * (shape.heads // tiling.pack) * row_blocks,)]
    needs_centres, packs_q = centre.noticed(problem) is not None, problem.packs_q

    def attend(work: Work, results: Destinations) -> tuple[Lengths, Sizes]:
        encoding, q, (cache, lengths, descales, sizes) = work.problem.encoding, work.q, arguments(work)
        centres = encoding.centres if encoding and needs_centres else None
        hadamard = encoding.hadamard if encoding and takes_hadamard else None
        source = View(q, 0, *q.stride()[1:]) if packs_q else View(q, *q.stride())
        launch(source, cache, lengths, *descales, centres, hadamard, scores_of(work.problem), results, *sizes)
        return lengths, sizes

    jobs = min(shape.batch, workers - 1)
    rows, parts, dims, warps = combine_tile(shape, tiling, jobs)
    tile = CombineTile(rows, parts, dims, releases_early=tiling.fills_sm)
    grid = jobs * shape.q_len * shape.heads // rows, cdiv(spec.v_dim, dims)
    own = split_stages(attend, spec, spec.workspace(shape.q_len, shape.batch, tiling.workers), tile, grid, warps)
    return [*append, *own, *advance_stages(problem, hopper, arguments, is_spoilt=True)]


def _has_pairs(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.data_ptr() % 2 == 0
