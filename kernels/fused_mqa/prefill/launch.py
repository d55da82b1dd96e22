"""Takes a checked prefill problem to the kernels of one path."""

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch

from fused_mqa.call.problem import UNBOUNDED, Problem, Results
from fused_mqa.call.storage import E4M3, is_aligned
from fused_mqa.common import rope, unowned
from fused_mqa.common.devices import Limits
from fused_mqa.common.launcher import kind_of
from fused_mqa.common.sequences import tables_of
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.formats.operands import Fp8Factors, Operands
from fused_mqa.formats.prepare import prepare
from fused_mqa.formats.repack import repack
from fused_mqa.prefill import portable
from fused_mqa.prefill.hopper import tiling
from fused_mqa.prefill.hopper.tiling import Tiles
from fused_mqa.prefill.target import Target


def configure(
    problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool, listed: bool = False, page_size: int = 0
) -> Tiles:
    """Fills in what `wanted` leaves open. See `tiling.configure` for the last two."""
    if problem.q.shape[1] * problem.group >= UNBOUNDED:
        raise UnsupportedError(
            f"q has {problem.q.shape[1] * problem.group} rows a KV head; the limit is {UNBOUNDED - 1}"
        )
    if hopper:
        return tiling.configure(problem, wanted, gpu, listed, page_size)
    return Tiles(portable.configure(problem, wanted or KernelConfig(), gpu.shared_bytes))


@functools.cache
def _hopper() -> ModuleType:
    # Imported late: Gluon is not needed elsewhere, and does not work in the interpreter.
    from fused_mqa.prefill.hopper import launch

    return launch


class Prefill:
    """The launches for problems of any length that take these tiles and have one `layout`."""

    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        hopper, options = tiles.spec is not None, problem.options
        self._attend: Callable[..., Any] = functools.partial(portable.launch, tiles.config)
        if hopper:
            self._attend = _hopper().HopperLaunch(problem, tiles)
        self._reads_in_place = _are_aligned(problem)
        self._writes_out = problem.out is not None and is_aligned(problem.out)
        self._out_dtype, self._wants_lse = problem.out_dtype, options.return_softmax_lse
        self._has_gaps = problem.has_gaps
        self._operands: Callable[[Problem], Operands] = functools.partial(_in_16_bits, problem.logit_factors)
        if options.fp8 or options.qk_int8:
            make = repack if problem.k.dtype == E4M3 else prepare
            self._operands = functools.partial(make, round_q=not (hopper and tiles.spec.rotates_q))

    @staticmethod
    def layout(problem: Problem) -> Hashable:
        """All that the launches build in of their problem's shapes and strides."""
        out, packing = problem.out, problem.packing
        out_layout = None if out is None else (is_aligned(out), *map(kind_of, out.stride()))
        tables = packing and tuple([x.stride() for x in packing if x is not None])
        return _are_aligned(problem), out_layout, tables, problem.sinks is not None and problem.sinks.stride()

    def __call__(self, problem: Problem) -> Results:
        q = problem.q
        out = problem.out if self._writes_out else q.new_empty(problem.out_shape, dtype=self._out_dtype)
        lse = q.new_empty(problem.lse_shape, dtype=torch.float32) if self._wants_lse else None
        if self._has_gaps:
            unowned.cleared(out, lse)
        if not self._reads_in_place:
            problem = problem.aligned()
        self._attend(
            problem, self._operands(problem), Target(tables_of(problem), out, lse, unowned.out_rows(problem, out))
        )
        return out, lse

    def start(self, problem: Problem, target: Target) -> Callable[[], None] | None:
        """For a part of a call, whose tensors are aligned. Returns the launch that completes it, if one is needed."""
        return self._attend(problem, self._operands(problem), target)


def _are_aligned(problem: Problem) -> bool:
    return is_aligned(problem.q) and is_aligned(problem.k) and is_aligned(problem.v)


def _in_16_bits(logit_factors: tuple[float, float], problem: Problem) -> Operands:
    q, k = rope.rotate(problem) if problem.rotary else (problem.q, problem.k)
    if problem.descales is None:
        return Operands(q, k, problem.v, *logit_factors)
    q_descale, qk_scale, v_scale = problem.descales
    if q_descale is not None:
        qk_scale = q_descale if qk_scale is None else q_descale * qk_scale
    qk_scale, v_scale = (None if x is None else x.contiguous() for x in (qk_scale, v_scale))
    return Operands(q, k, problem.v, *logit_factors, Fp8Factors(v_scale=v_scale, qk_scale=qk_scale))
