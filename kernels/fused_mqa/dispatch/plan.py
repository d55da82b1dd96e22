"""A plan is a list of stages, which all write into one output.

| Stage    | Launches                                                                     |
|----------|------------------------------------------------------------------------------|
| append   | New keys and values into the cache, and RoPE on q                            |
| copy     | Operands into the form that a kernel reads: aligned, rotated, or in 8 bits   |
| schedule | The list of a step's tiles, from lengths on the device                       |
| attend   | One attention kernel                                                         |
| combine  | The partial results of split keys                                            |
| advance  | A `KVCache`'s lengths                                                        |
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from fused_mqa.call.problem import Problem, Results
from fused_mqa.call.storage import E4M3, Packing, aligned, is_aligned
from fused_mqa.common import padding_rows
from fused_mqa.common.launcher import kind_of
from fused_mqa.common.stages import Stage, Work
from fused_mqa.decode import launch as decode
from fused_mqa.decode.append_launch import advance_stages, append_stages
from fused_mqa.decode.cache_arguments import CacheArguments
from fused_mqa.decode.tiling import DecodeTiling
from fused_mqa.dispatch.routes import Copied, InPlace, Route, in_16_bits
from fused_mqa.latent import launch as latent
from fused_mqa.latent.tiling import LatentTiling
from fused_mqa.prefill import launch as prefill
from fused_mqa.prefill import staging
from fused_mqa.prefill.gather import gather

_launch_key = attrgetter("launch_key")


class Stages:
    """The plan of a route, for any problem of the same `launch_key`."""

    def __init__(self, problem: Problem, route: Route, hopper: bool) -> None:
        self.stages = _stages(problem, route, hopper)
        self._runs = [stage.run for stage in self.stages]
        q, out = problem.q, problem.out
        has_prefill = [isinstance(choice, InPlace | Copied) for choice in route]
        self.copies_keys = any(isinstance(choice, Copied) for choice in route)
        self._writes_out = out is not None and (
            (is_aligned(out) or not any(has_prefill)) and (out.is_contiguous() or all(has_prefill))
        )
        self._dtype = None if q is None else problem.out_dtype
        # `empty_like` is the quickest way. Only a plan over a cache has q's layout in its key.
        self._is_like_q = problem.cache is not None and q is not None and _is_like_out(problem)
        self._wants_lse, self._clears = problem.options.return_softmax_lse, problem.has_gaps or not route

    def allocate(self, problem: Problem) -> Results:
        q, out, lse = problem.q, problem.out, None
        if q is not None:
            if not self._writes_out:
                out = torch.empty_like(q) if self._is_like_q else q.new_empty(problem.out_shape, dtype=self._dtype)
            if self._wants_lse:
                lse = q.new_empty(problem.lse_shape, dtype=torch.float32)
            if self._clears:
                padding_rows.cleared(out, lse)
        return out, lse

    def run(self, problem: Problem, out: Any, lse: Any) -> None:
        work = Work(problem, out, lse)
        for run in self._runs:
            run(work)

    def only_launches(self, problem: Problem) -> bool:
        """Whether the results need neither clearing nor copying."""
        return (problem.out is None or self._writes_out) and not self._clears


def launch_key(problem: Problem, route: Route) -> Hashable:
    """All that a plan builds in of its problem's shapes and strides: everything but the lengths."""
    q, k, v, out, choices = problem.q, problem.k, problem.v, problem.out, tuple(map(_launch_key, route))
    if problem.cache is None:
        out_layout = None if out is None else (is_aligned(out), *map(kind_of, out.stride()))
        return choices, prefill.are_aligned(problem), out_layout
    cached, rows, leftpad, table, _ = problem.cache
    if table is None:
        key: Any = choices, _kinds(k.stride()), _kinds(v.stride())
    else:
        key = choices, k.shape[1], k.stride(), v.stride(), table.stride(1) == 1
    own = q, out, problem.qv
    if problem.packs_q:  # whose number of tokens is no part of it
        key += tuple([x is not None and (x.stride()[1:], x.is_contiguous(), is_aligned(x)) for x in own])
        own = None, None, None
    for group in (own, (cached, rows, leftpad), problem.packing, problem.rotary, problem.descales, problem.new):
        if group is not None:
            for x in group:
                if x is not None:
                    key += x.shape, x.stride()
    if problem.encoding is not None:
        key += (problem.encoding.scales.stride(),)
    return key


@functools.lru_cache(maxsize=16)
def _kinds(strides: tuple[int, ...]) -> tuple[int, ...]:
    return kind_of(strides[0]), strides[1], kind_of(strides[2]), kind_of(strides[3])


def _is_like_out(problem: Problem) -> bool:
    q, (_, tokens, heads, dim) = problem.q, problem.q.shape
    is_dense = q.stride() == (tokens * heads * dim, heads * dim, dim, 1)
    return is_dense and q.dtype == problem.out_dtype and dim == problem.v_dim and not problem.packs_q


def _stages(problem: Problem, route: Route, hopper: bool) -> list[Stage]:
    match route:
        case [InPlace(tiles)] if problem.cache is None:
            return prefill.stages(problem, tiles)
        case [DecodeTiling() as choice]:
            return decode.stages(problem, choice, hopper)
        case [LatentTiling() as tiling]:
            return latent.stages(problem, tiling, hopper)
    assert problem.cache
    arguments = CacheArguments(problem, 0 if problem.q is None else problem.q.shape[1], 1)
    stages = append_stages(problem, hopper, arguments)
    if route:
        is_ready = problem.new is None and problem.cache.cache_seqlens is not None
        if not is_ready or problem.q.dtype == E4M3 or not is_aligned(problem.q):
            stages.append(Stage("copy", _settle))
        stages += _with_prefill(replace(problem, new=None, rotary=None), route, hopper)
    return stages + advance_stages(problem, hopper, arguments)


def _with_prefill(problem: Problem, route: Route, hopper: bool) -> list[Stage]:
    """Each kernel takes what those before it leave, and the last one clears the rows of no sequence."""
    stages, rest = [], in_16_bits(problem)
    if isinstance(lead := route[0], Copied):
        route, copies = route[1:], lead.places if problem.packs_q else problem.sequences
        stages = [Stage("copy", functools.partial(_choose_copies, lead))]
        stages += prefill.stages(problem, lead.tiles, copies=copies, clears=not route)
    match route:
        case [InPlace(tiles)]:
            stages += prefill.stages(rest, tiles)
        case [DecodeTiling() as choice]:
            stages += decode.stages(rest, choice, hopper)
        case [InPlace(tiles), DecodeTiling() as choice]:
            stages += prefill.stages(rest, tiles, shortest=choice.shape.q_len + 1, clears=False)
            stages += decode.stages(rest, choice, hopper, skip_long_queries=True)
    return stages


def _settle(work: Work) -> None:
    """The prefill kernels take an aligned q in 16 bits, and lengths that count the new tokens."""
    problem = work.problem
    work.q = aligned(work.q.to(problem.out_dtype))
    work.problem = problem.after_append(work.q, problem.lengths()[1])


def _choose_copies(choice: Copied, work: Work) -> None:
    problem = work.problem
    chosen, others = staging.choose(problem, choice.places, choice.shortest)
    work.copied = chosen if problem.options.fp8 else gather(chosen)
    work.problem = replace(in_16_bits(problem), packing=(problem.packing or Packing())._replace(seqused_q=others))
