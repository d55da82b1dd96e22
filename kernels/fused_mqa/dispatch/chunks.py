"""Launches the kernels of a `Route` that has a prefill kernel in it. All of them write into one output."""

from dataclasses import replace

import torch
from torch import Tensor

from fused_mqa.call.problem import Problem, Results
from fused_mqa.call.storage import E4M3, Packing, aligned, is_aligned
from fused_mqa.common import unowned
from fused_mqa.common.sequences import tables_of
from fused_mqa.decode.launch import Step
from fused_mqa.dispatch.routes import Route, in_16_bits
from fused_mqa.prefill import staging
from fused_mqa.prefill.launch import Prefill
from fused_mqa.prefill.target import Target


class Chunks:
    """A `decode.launch.Attention`, for problems of one `Step.layout`."""

    def __init__(self, problem: Problem, hopper: bool, route: Route) -> None:
        self._route, self._hopper, out = route, hopper, problem.out
        self._copied: Prefill | None = None
        self._in_place: Prefill | None = None
        self._decode = self._shortest = None
        if route.decode and route.in_place:
            self._decode = Step(problem, hopper, route.decode, True, "prefill" if route.in_place.spec else "")
            self._shortest = route.decode[0].q_len + 1
        self._writes_out = out is not None and is_aligned(out) and (out.is_contiguous() or not route.decode)
        self._has_gaps = problem.has_gaps
        self._is_ready = problem.new is None and problem.cache is not None and problem.cache.cache_seqlens is not None
        self._copies_q = problem.q.dtype == E4M3 or not is_aligned(problem.q)

    def __call__(self, problem: Problem, q: Tensor) -> Results:
        out = problem.out if self._writes_out else q.new_empty(problem.out_shape, dtype=problem.out_dtype)
        lse = q.new_empty(problem.lse_shape, dtype=torch.float32) if problem.options.return_softmax_lse else None
        if self._has_gaps:
            unowned.cleared(out, lse)
        rest = problem
        if self._copies_q or not self._is_ready:
            rest = problem.after_append(aligned(q.to(problem.out_dtype)), problem.lengths()[1])
        rest = self._attend_to_copy(rest, out, lse) if self._route.copied else in_16_bits(rest)
        if tiles := self._route.in_place:
            self._in_place = self._in_place or Prefill(rest, tiles)
            clears = None if self._decode else unowned.out_rows(rest, out)
            finish = self._in_place.start(rest, Target(tables_of(rest, self._shortest), out, lse, clears))
            if self._decode:
                self._decode(problem, (out, lse))
            if finish:
                finish()
        elif self._route.decode:
            self._decode = self._decode or Step(rest, self._hopper, self._route.decode)
            self._decode(rest, (out, lse))
        return out, lse

    def _attend_to_copy(self, problem: Problem, out: Tensor, lse: Tensor | None) -> Problem:
        """Returns the problem of the requests that are left."""
        decode, in_place, tiles, places, least, _ = self._route
        assert tiles
        chosen, others = staging.choose(problem, places, least)
        if not problem.options.fp8:
            chosen = staging.gather(chosen)
        self._copied = self._copied or Prefill(chosen, tiles)
        clears = None if in_place or decode else unowned.out_rows(problem, out)
        if finish := self._copied.start(chosen, Target(tables_of(chosen), out, lse, clears)):
            finish()
        return replace(in_16_bits(problem), packing=(problem.packing or Packing())._replace(seqused_q=others))
