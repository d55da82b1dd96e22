"""The stages of an attention kernel that may split keys, and of the combine kernel after it."""

from collections.abc import Callable

import torch

from fused_mqa.common.launcher import kernel
from fused_mqa.common.stages import Stage, Work
from fused_mqa.split.arguments import AttendSpec, CombineTile, Destinations, Lengths, Sizes
from fused_mqa.split.combine import combine_kernel


def split_stages(
    attend: Callable[[Work, Destinations], tuple[Lengths, Sizes]], spec: AttendSpec, workspace: int, tile: CombineTile,
    grid: tuple[int, ...], warps: int = 4,
) -> list[Stage]:  # fmt: skip
    """`attend` launches its kernel, and returns what it scheduled by. The last three arguments are the combine's."""
    launch = kernel(combine_kernel, spec.schedule(), tile, launch_pdl=spec.hopper, num_stages=1, num_warps=warps)[grid]

    def attend_stage(work: Work) -> None:
        partials = work.q.new_empty(workspace, dtype=torch.float32) if spec.split else None
        results = Destinations(work.out, work.lse, partials)
        lengths, sizes = attend(work, results)
        work.held[launch] = lengths, results, *sizes

    combine = [Stage("combine", lambda work: launch(*work.held[launch]))] if spec.split else []
    return [Stage("attend", attend_stage), *combine]
