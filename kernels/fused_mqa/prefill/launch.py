"""The stages that take a checked problem to the prefill kernels of one path."""

import functools
from operator import attrgetter
from types import ModuleType
from typing import Any

from fused_mqa.call import features
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, is_aligned
from fused_mqa.call.values import UNBOUNDED, named
from fused_mqa.common import padding_rows, rope
from fused_mqa.common.devices import Limits
from fused_mqa.common.scores import scores_of
from fused_mqa.common.sequences import tables_of
from fused_mqa.common.stages import Stage, Work
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.formats.operands import Fp8Factors, Operands, descale_factors
from fused_mqa.formats.prepare import prepare
from fused_mqa.formats.repack import repack
from fused_mqa.prefill import portable
from fused_mqa.prefill.hopper import tiling
from fused_mqa.prefill.hopper.tiling import Tiles
from fused_mqa.prefill.target import Target

_UNSCALED = Fp8Factors()
SUPPORTS = features.SHARED | {
    *features.tensors_of("packing", "cache", "rotary", "descales"),
    *("e4m3", "format", "head_dim_v"),
}


def configure(
    problem: Problem,
    wanted: KernelConfig | None,
    gpu: Limits,
    hopper: bool,
    listed: bool = False,
    in_place: bool = False,
) -> Tiles:
    """Fills in what `wanted` leaves open. See `tiling.configure` for the last two."""
    if (rows := problem.q.shape[1] * problem.group) >= UNBOUNDED:
        raise UnsupportedError(f"q has {rows} rows a KV head; the limit is {UNBOUNDED - 1}")
    if hopper:
        return tiling.configure(problem, wanted, gpu, listed, in_place)
    return Tiles(portable.configure(problem, wanted or KernelConfig(), gpu.shared_bytes))


@functools.cache
def _hopper() -> ModuleType:
    # Imported late: Gluon is not needed elsewhere, and does not work in the interpreter.
    from fused_mqa.prefill.hopper import launch

    return launch


def are_aligned(problem: Problem) -> bool:
    return is_aligned(problem.q) and is_aligned(problem.k) and is_aligned(problem.v)


def stages(
    problem: Problem, tiles: Tiles, *, copies: int = 0, shortest: int | None = None, clears: bool = True
) -> list[Stage]:
    """They serve problems of any length that take these tiles, and write into an aligned output.

    With `copies`, they take `Work.copied`, which has so many sequences. Sequences of under `shortest` queries are
    another kernel's. With `clears`, it falls to them to clear the rows of no sequence.
    """
    features.require(problem.features, SUPPORTS, "the prefill kernel")
    own, options = _Prefill(problem, tiles, copies, shortest, clears), problem.options
    is_plain = problem.rotary is None and problem.descales is None and not (options.fp8 or options.qk_int8)
    found = [] if is_plain and own.reads_in_place else [Stage("copy", own.convert)]
    if tiles.spec is None or not tiles.spec.listed:
        return [*found, Stage("attend", own.attend)]
    return [*found, Stage("schedule", own.schedule), Stage("attend", own.attend), Stage("combine", own.combine)]


class _Prefill:
    def __init__(self, problem: Problem, tiles: Tiles, copies: int, shortest: int | None, clears: bool) -> None:
        self._problem = attrgetter("copied" if copies else "problem")
        self._shortest, self._clears = shortest, clears and problem.packs_q
        self.reads_in_place = problem.cache is not None or are_aligned(problem)
        self._attend: Any = functools.partial(portable.launch, tiles.config)
        self._list: Any = None
        if tiles.spec is not None:
            self._attend = _hopper().HopperLaunch(problem, tiles)
            if tiles.spec.listed:
                self._list = _hopper().WorkList(problem, self._attend, copies or problem.sequences)
        self._operands: Any = _in_16_bits
        if problem.options.fp8 or problem.options.qk_int8:
            make = repack if problem.k.dtype == E4M3 else prepare
            self._operands = functools.partial(make, round_q=not (tiles.spec and tiles.spec.rotates_q))

    def convert(self, work: Work) -> None:
        problem = self._problem(work)
        work.held[self._operands] = self._operands(problem if self.reads_in_place else problem.aligned())

    def schedule(self, work: Work) -> None:
        problem = self._problem(work)
        work.held[self._list] = self._list.make(problem, tables_of(problem, self._shortest))

    def attend(self, work: Work) -> None:
        problem, held = self._problem(work), work.held
        operands = held.pop(self._operands, None) or named(
            Operands, (problem.q, problem.k, problem.v, scores_of(problem), _UNSCALED)
        )
        rows = padding_rows.out_rows(work.out) if self._clears else None
        if self._list is None:
            self._attend(
                problem, operands, named(Target, (tables_of(problem, self._shortest), work.out, work.lse, rows))
            )
        else:
            listed = held[self._list]
            self._attend(problem, operands, Target(listed.tables, work.out, work.lse, rows), listed)
            held[self] = operands

    def combine(self, work: Work) -> None:
        self._list.merge(work.held[self._list], work.out, work.lse, work.held.pop(self).scores)


def _in_16_bits(problem: Problem) -> Operands:
    q, k = rope.rotate(problem) if problem.rotary else (problem.q, problem.k)
    if problem.descales is None:
        return Operands(q, k, problem.v, scores_of(problem))
    q_descale, qk_scale, v_scale = problem.descales
    if q_descale is not None:
        qk_scale = q_descale if qk_scale is None else q_descale * qk_scale
    return Operands(q, k, problem.v, scores_of(problem), descale_factors(qk_scale, v_scale))
