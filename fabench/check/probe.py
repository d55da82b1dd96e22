"""Calls a kernel on one edge case, in the manner that the case asks for."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fabench.catalogue.kernels import CODE_BITS
from fabench.check import fresh
from fabench.check.bounds import Bounds, Miss
from fabench.check.cases import EdgeCase
from fabench.check.findings import Finding
from fabench.check.formats import storage_fault
from fabench.check.integrity import (
    PoisonedAllocations,
    Wrong,
    fingerprint,
    finished_call,
    hold_stream,
    parts_of,
    poison,
)
from fabench.check.patterns import edge_inputs
from fabench.contenders import Contender
from fabench.inputs.layout import described
from fabench.measure.replay import Replay, synchronize
from fabench.refusals import Unsupported

_REPEATS = 8


def probe(contender: Contender, edge: EdgeCase, seed: int) -> Finding:
    """Raises what the kernel raises, and `Wrong` or `Unsupported`."""
    if edge.layout == "nan-in-unused-slots" and (reason := contender.reads_unused_slots):
        raise Unsupported(reason)
    if edge.next_lengths and not contender.reads_lengths:
        raise Unsupported("it is planned on the host for one mix of requests")
    examination = _Examination(contender, edge, seed)
    share = 0.0
    for when, miss in examination.misses():
        if miss.fault:
            return Finding(edge, "wrong", when + miss.fault, miss.share)
        share = max(share, miss.share)
    return Finding(edge, "ok", examination.remark, share)


class _Examination:
    def __init__(self, contender: Contender, edge: EdgeCase, seed: int) -> None:
        self._contender = contender
        self._edge = edge
        self._device = contender.device
        self._inputs = edge_inputs(edge, seed, self._device)
        self._operands = contender.prepare(self._inputs)
        self._settings = contender.candidates(self._inputs.case)[0]
        self._call = contender.bind(self._operands, self._settings)
        self.remark: str | None = None

    def misses(self) -> Iterator[tuple[str, Miss]]:
        """Each with the words that say which call it was."""
        watched = [*self._operands.tensors, *self._inputs.tensors]
        untouched = fingerprint(watched)
        # A backward pass allocates in autograd's threads, out of this mode's reach.
        with nullcontext() if self._inputs.d_out is not None else PoisonedAllocations():
            out = finished_call(self._call, self._device)
        if fingerprint(watched) != untouched:
            raise Wrong("the kernel changed its inputs")
        self._bounds = self._new_bounds()
        yield "", self._bounds.judge(out)
        if self._edge.spare_rows and (out[-self._edge.spare_rows :] != 0).any():
            if self._contender.zeroes_spare_rows:
                raise Wrong("the rows of no request are not 0")
            self.remark = "the rows of no request are not 0"
        match self._edge.manner:
            case "lse":
                out, lse = self._contender.bind_with_lse(self._operands, self._settings)()
                yield "with the LSE, ", self._bounds.judge(out)
                yield "", self._bounds.judge_lse(lse)
            case "repeated":
                yield from self._repeat(out)
                yield from self._follow(self._call)
            case "side-stream":
                self._poison(out)
                yield "on a side stream, ", self._bounds.judge(self._on_a_side_stream())
            case "once" if self._edge.next_lengths:
                yield from self._follow(self._call)
            case "graph":
                replay = Replay([self._call], "graph")
                self._poison(replay.out)
                replay.time_slice(0)
                yield "replayed from a graph, ", self._bounds.judge(replay.out)
                yield from self._follow(lambda: (replay.time_slice(0), replay.out)[1])

    def _repeat(self, out: Any) -> Iterator[tuple[str, Miss]]:
        first = fingerprint(parts_of(out))
        for number in range(2, _REPEATS + 2):
            self._poison(out)
            out = finished_call(self._call, self._device)
            yield f"on call {number}, ", self._bounds.judge(out)
            if fingerprint(parts_of(out)) != first:
                self.remark = "repeats within the bound, but not bit for bit"

    def _follow(self, call: Any) -> Iterator[tuple[str, Miss]]:
        if self._edge.next_lengths:
            self._change_the_mix()
            yield "after the mix of requests changed, ", self._new_bounds().judge(call())
            return
        for name in fresh.changeable(self._inputs):
            fresh.flip(self._inputs, name)
            lent = self._contender.prepare(self._inputs)
            if fresh.refill(self._operands, lent)[1]:
                return
            yield f"with new values in {name}, ", self._new_bounds().judge(call())

    def _change_the_mix(self) -> None:
        """As an engine does between two replays: new lengths in the same tensors, under the same bound."""
        lengths = list(self._edge.next_lengths)
        for name, new in described(self._inputs.case, lengths, self._device).items():
            for each in (self._inputs, self._operands) if isinstance(new, torch.Tensor) else ():
                each.layout[name].copy_(new)
        self._inputs = replace(self._inputs, lengths=lengths)

    def _on_a_side_stream(self) -> Any:
        """Q arrives late on that stream, so work on any other reads zeros, or ends after the output is read."""
        q = fresh.storage_bytes(self._operands.q)
        values = q.clone()
        q.zero_()
        synchronize(self._device)
        with torch.cuda.stream(torch.cuda.Stream()):
            hold_stream(self._device)
            q.copy_(values)
            out = self._call()
            out = out.clone() if isinstance(out, torch.Tensor) else out
        synchronize(self._device)
        return out

    def _new_bounds(self) -> Bounds:
        inputs, precision = self._inputs, self._contender.precision(self._inputs.case)
        if precision not in CODE_BITS:
            return Bounds(inputs, precision)
        held = partial(self._contender.rounded, replace(self._operands, lengths=inputs.lengths))
        if fault := storage_fault(inputs, held, precision):
            raise Wrong(fault)
        return Bounds(inputs, inputs.case.dtype, held)

    def _poison(self, out: Any) -> None:
        poison([out], {x.untyped_storage().data_ptr() for x in self._operands.tensors})
