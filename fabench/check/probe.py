"""Calls a kernel on one edge case, in the manner that the case asks for."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fabench.catalogue.precisions import PRECISIONS
from fabench.check import fresh
from fabench.check.bounds import Bounds, Miss
from fabench.check.cases import EdgeCase
from fabench.check.features import features_of
from fabench.check.findings import Finding
from fabench.check.formats import storage_fault
from fabench.check.integrity import (
    PoisonedAllocations,
    Watch,
    Wrong,
    fingerprint,
    finished_call,
    hold_stream,
    parts_of,
    poison,
)
from fabench.check.patterns import edge_inputs
from fabench.contenders import Contender
from fabench.inputs.layout import Inputs, described
from fabench.inputs.mods import Mods
from fabench.measure.replay import Call, Replay, synchronize
from fabench.refusals import Unsupported

_REPEATS, _REPEATS_OF_LONG_KEYS = 8, 2
_Misses = Iterator[tuple[str, Miss]]  # each with the words that say which call it was


def probe(contender: Contender, edge: EdgeCase, seed: int, mods: Mods) -> Finding:
    """Raises what the kernel raises, and `Wrong` or `Unsupported`."""
    if edge.nan_in_unused_slots and (reason := contender.reads_unused_slots):
        raise Unsupported(reason)
    if edge.next_lengths and not contender.reads_lengths:
        raise Unsupported("it is planned on the host for one mix of requests")
    examination = _Examination(contender, edge, seed, mods)
    share = 0.0
    for when, miss in examination.misses():
        if miss.fault:
            return Finding(edge, "wrong", when + miss.fault, miss.share)
        share = max(share, miss.share)
    return Finding(edge, "ok", examination.remark, share)


class Bound:
    """A kernel with its first settings, ready to be called on `inputs`."""

    def __init__(self, contender: Contender, inputs: Inputs, lse: bool = False) -> None:
        contender.admit(inputs)
        self._contender = contender
        self._lse = lse
        self.inputs = inputs
        self.operands = contender.prepare(inputs)
        self._settings = contender.candidates(inputs.case)[0]
        self.call: Call = (contender.bind_with_lse if lse else contender.bind)(self.operands, self._settings)

    def judge(self, result: Any, bounds: Bounds) -> Miss:
        if not self._lse:
            return bounds.judge(result)
        return max(bounds.judge(result[0]), bounds.judge_lse(result[1]), key=lambda miss: miss.share)

    def bounds(self) -> Bounds:
        """For the values that the inputs hold now."""
        inputs, precision = self.inputs, self._contender.precision(self.inputs.case)
        if not PRECISIONS[precision].code_bits:
            return Bounds(inputs, precision)
        held = partial(self._contender.rounded, replace(self.operands, lengths=inputs.lengths))
        if fault := storage_fault(inputs, held, precision):
            raise Wrong(fault)
        return Bounds(inputs, inputs.case.dtype, held)

    def follow_lengths(self) -> None:
        self._contender.follow_lengths(self.operands, self._settings)

    def kept(self, result: Any) -> Any:
        """A copy of what lies in a buffer that `plan` or `prepare` gave the kernel, which is its own to write again."""
        given = fresh.storages_in([self.operands.prepared, self._contender.planned(self.operands, self._settings)])
        return _copied(result) if fresh.storages_in(result) & given else result


class _Examination:
    def __init__(self, contender: Contender, edge: EdgeCase, seed: int, mods: Mods) -> None:
        self._contender = contender
        self._edge = edge
        self._device = contender.device
        self._new_inputs = partial(edge_inputs, edge, seed, self._device, mods)
        self._own = Bound(contender, self._new_inputs(), edge.lse)
        self._watch = Watch(self._own.operands)
        self.remark: str | None = None

    def misses(self) -> _Misses:
        own = self._own
        # A backward pass allocates in autograd's threads, out of this mode's reach.
        with nullcontext() if own.inputs.d_out is not None else PoisonedAllocations():
            result = finished_call(own.call, self._device)
        self._watch.check()
        self._bounds = own.bounds()
        yield "", own.judge(result, self._bounds)
        if self._edge.spare_rows and (parts_of(result)[0][-self._edge.spare_rows :] != 0).any():
            if self._contender.zeroes_spare_rows:
                raise Wrong("the rows of no request are not 0")
            self.remark = "the rows of no request are not 0"
        call = own.call
        match self._edge.manner:
            case "repeated":
                yield from self._repeat(result)
                yield from self._follow(call)
            case "overlapping":
                yield from self._overlap()
            case "side-stream":
                self._poison(result)
                yield "on a side stream, ", own.judge(self._on_a_side_stream(), self._bounds)
            case "graph":
                call = self._captured()
                yield "replayed from a graph, ", own.judge(call(), self._bounds)
                yield from self._follow(call)
        if self._edge.next_lengths:
            self._change_the_mix()
            yield "after the mix of requests changed, ", own.judge(call(), own.bounds())

    def _repeat(self, result: Any) -> _Misses:
        first = fingerprint(parts_of(result))
        repeats = _REPEATS_OF_LONG_KEYS if "long" in features_of(self._edge) else _REPEATS
        for number in range(2, repeats + 2):
            self._poison(result)
            result = finished_call(self._own.call, self._device)
            yield f"on call {number}, ", self._own.judge(result, self._bounds)
            if fingerprint(parts_of(result)) != first:
                self.remark = "repeats within the bound, but not bit for bit"

    def _overlap(self) -> _Misses:
        """As two layers do: both forward passes come before either result is read, or either backward pass runs."""
        inputs = self._new_inputs()
        for name in dict.fromkeys([*self._flippable(("q", "k", "v")), *self._flippable(fresh.changeable(inputs))]):
            fresh.flip(inputs, name)
        own, other = self._own, Bound(self._contender, inputs, self._edge.lse)
        first = own.kept(own.call())
        second = other.call()
        yield "once another call has run, ", own.judge(first, self._bounds)
        yield "in a second call on other tensors, ", other.judge(second, other.bounds())

    def _follow(self, call: Call) -> _Misses:
        own = self._own
        for name in self._flippable(fresh.changeable(own.inputs)):
            fresh.flip(own.inputs, name)
            lent = self._contender.prepare(own.inputs)  # which the operands may point into
            if fresh.refill(own.operands, lent, self._watch.written):
                own = self._own = Bound(self._contender, own.inputs, self._edge.lse)
                call = own.call
            yield f"with new values in {name}, ", own.judge(call(), own.bounds())

    def _flippable(self, names: Sequence[str]) -> list[str]:
        """Flipping Q or K would undo a pattern's aim, and leave races between keys that any rounding decides."""
        fixed = () if self._edge.pattern == "normal" else ("q", "k", "v") if self._edge.latent else ("q", "k")
        return [name for name in names if name not in fixed]

    def _captured(self) -> Call:
        """A failed capture spoils the process, so a call that is seen to wait for the GPU is not tried."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._own.call()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise Unsupported("no graph can hold it: it waits for the GPU") from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        replay = Replay([self._own.call], "graph")
        self._poison(replay.out)
        return lambda: (replay.time_slice(0), replay.out)[1]

    def _change_the_mix(self) -> None:
        """As an engine does between two replays: new lengths in the same tensors, under the same bound."""
        own, lengths = self._own, list(self._edge.next_lengths)
        for name, new in described(own.inputs.case, lengths, self._device).items():
            for each in (own.inputs, own.operands) if isinstance(new, torch.Tensor) else ():
                each.layout[name].copy_(new)
        own.inputs = replace(own.inputs, lengths=lengths)
        own.follow_lengths()

    def _on_a_side_stream(self) -> Any:
        """Q arrives late on that stream, so work on any other reads zeros, or ends after the output is read."""
        q = fresh.storage_bytes(self._own.operands.q)
        values = q.clone()
        q.zero_()
        synchronize(self._device)
        with torch.cuda.stream(torch.cuda.Stream()):
            hold_stream(self._device)
            q.copy_(values)
            result = _copied(self._own.call())
        synchronize(self._device)
        return result

    def _poison(self, result: Any) -> None:
        poison([result], {x.untyped_storage().data_ptr() for x in self._own.operands.tensors})


def _copied(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_copied, result))
    return result.clone() if isinstance(result, torch.Tensor) else result
