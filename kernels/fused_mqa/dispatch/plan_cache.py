"""Keeps what has been checked and planned, for later calls. Nothing kept holds a tensor.

    static_key   options, types, devices, alignments, heads, widths  -->  Variant: the checked options
    launch_key   the tiles that the lengths call for, and layouts    -->  the stages, which know no length
    shape_key    shapes and strides                                  -->  Call: those stages without checks or choice

A `Call` that keeps coming gets a `Replay`. A step's tokens and a sliced cache's length change all the time, so they are
no part of the `shape_key`. Compiled code is kept by `launcher`, for all that can use it.
"""

import numbers
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from fused_mqa.call import checks
from fused_mqa.call.features import Options
from fused_mqa.call.problem import Problem
from fused_mqa.call.values import UNBOUNDED
from fused_mqa.common import compat, devices, streams
from fused_mqa.common.launcher import kind_of
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.dispatch import tuning
from fused_mqa.dispatch.plan import Stages
from fused_mqa.dispatch.planner import Planner
from fused_mqa.dispatch.replay import Replay
from fused_mqa.fallback import Guard

_MAX_VARIANTS = 512
_MAX_CALLS = 256  # of each variant
_CALLS_BEFORE_REPLAY = 3  # recording takes as long as a few calls
_IMMUTABLE = numbers.Number, type(None), KernelConfig


class Variant:
    """What the problems of one `static_key` share."""

    def __init__(self, problem: Problem) -> None:
        self.options, self.device, self.guard = problem.options, problem.k.device, Guard()
        self.gpu = self.device.index if self.device.type == "cuda" else None
        self.calls: OrderedDict[Any, Call | _Lengths] = OrderedDict()
        self._planner: Planner | None = None
        self._bound: OrderedDict[Any, Any] = OrderedDict()

    def planner(self, problem: Problem) -> Planner:
        """Made when first needed, since a call that is rerouted needs no path."""
        if self._planner is None:
            self._planner = Planner(problem)
        return self._planner

    def bind(self, problem: Problem) -> Stages | Callable[[Problem], Any]:
        route = (planner := self.planner(problem)).route(problem)
        if (key := planner.launch_key(problem, route)) is None:
            return planner.bind(problem, route)
        return self._bound.get(key) or _keep(self._bound, key, planner.bind(problem, route), _MAX_CALLS)


class Call:
    """Runs the problems of one variant, `shape_key` and route."""

    __slots__ = ("_calls", "_launch", "_replay", "variant")

    def __init__(self, variant: Variant) -> None:
        self.variant, self._calls = variant, 0
        self._launch: Any = None
        self._replay: Replay | None = None

    def __call__(self, problem: Problem) -> Any:
        variant = self.variant
        if devices.is_current(variant.gpu):
            results = variant.guard.run(self._run, problem)
        else:
            with devices.current(variant.device):
                results = variant.guard.run(self._run, problem)
        if problem.out is None:
            return results
        out, lse = results
        if out is problem.out:
            torch.autograd.graph.increment_version(out)
        else:
            problem.out.copy_(out)
        return problem.out, lse

    def stages(self, problem: Problem) -> Stages | None:
        """None for the backward pass, and on the reference path."""
        self._launch = self._launch or self.variant.bind(problem)
        return self._launch if type(self._launch) is Stages else None

    def replay(self, problem: Problem, out: Any, lse: Any) -> Replay | None:
        """For a problem with `stages`, and results that they have allocated. None if they cannot be replayed."""
        if self._replay is None and self._calls <= _CALLS_BEFORE_REPLAY:
            self._calls = _CALLS_BEFORE_REPLAY + 1
            if compat.CAN_RELAUNCH and not devices.INTERPRETED and problem.host_length is None:
                with suppress(AttributeError, TypeError):
                    self._replay = Replay(self._launch, problem, out, lse)
        return self._replay

    def _run(self, problem: Problem) -> Any:
        launch = self._launch = self._launch or self.variant.bind(problem)
        if not isinstance(launch, Stages):
            return launch(problem)
        out, lse = launch.allocate(problem)
        if self._calls < _CALLS_BEFORE_REPLAY:
            self._calls += 1
        elif (replay := self._replay or self.replay(problem, out, lse)) and not compat.is_profiled():
            replay(problem, out, lse, streams.current(self.variant.gpu))
            return out, lse
        launch.run(problem, out, lse)
        return out, lse


class _Lengths:
    """The problems of one `shape_key` that leaves out what is `varying`. Those choose among a few routes."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._by_lengths: OrderedDict[Any, Call] = OrderedDict()
        self._by_route: OrderedDict[Any, Call] = OrderedDict()

    def call_for(self, problem: Problem) -> Call:
        length, *strides = lengths = problem.varying
        if call := self._by_lengths.get(known := (lengths, problem.bounds)):
            return call
        try:
            route = self._variant.planner(problem).route(problem)
        except UnsupportedError:  # for the call to raise, unless it is rerouted
            return Call(self._variant)
        key = min(length, 2), *map(kind_of, strides), *[choice.launch_key for choice in route]
        call = self._by_route.get(key) or _keep(self._by_route, key, Call(self._variant), _MAX_CALLS)
        return _keep(self._by_lengths, known, call, _MAX_CALLS)


_variants: OrderedDict[Any, Variant] = OrderedDict()


def lookup(problem: Problem) -> Call:
    """Checks `problem` as far as no earlier one vouches for it, and gives it its checked options."""
    if type(problem.options.window_size) is list:
        problem.options = problem.options._replace(window_size=tuple(problem.options.window_size))
    try:
        static_key, shape_key = _keys(problem, problem.options)
        variant = _variants.get(static_key)
    except (AttributeError, TypeError, ValueError):  # a wrong or mutable argument, which the checks will deal with
        variant = None
    if variant is None:
        given, problem.options = problem.options, checks.check_static(problem)
        static_key, shape_key = _keys(problem, given if _is_immutable(given) else problem.options)
        variant = _variants.get(static_key) or _keep(_variants, static_key, Variant(problem), _MAX_VARIANTS)
    problem.options = variant.options
    call = variant.calls.get(shape_key)
    if call is None:
        checks.check_sizes(problem)
        call = _keep(variant.calls, shape_key, (_Lengths if problem.varying else Call)(variant), _MAX_CALLS)
    if problem.host_length is not None or problem.out is not None:
        checks.check_call(problem)
    return call.call_for(problem) if isinstance(call, _Lengths) else call


def clear() -> None:
    _variants.clear()


def _keys(problem: Problem, options: Options) -> tuple[Any, Any]:
    """The `static_key` and the `shape_key`. Options count with their types: `2.0 == 2`, but only one is a count."""
    (left, right), q, k, v = options.window_size, problem.q, problem.k, problem.v
    (_, _, k_heads, k_dim), (_, _, v_heads, v_dim) = k_shape, v_shape = k.shape, v.shape
    k_start, v_start, is_step = k.data_ptr(), v.data_ptr(), problem.is_step
    static_key = [
        options, type(left), type(right), problem.host_length is None, tuning.table_file(), *map(type, options),
        k_heads, k_dim, k.dtype, k.device, k_start & 15, v_heads, v_dim, v.dtype, v.device, v_start & 15,
        k_start == v_start, problem.format,
    ]  # fmt: skip
    k_strides, v_strides = k.stride(), v.stride()
    if problem.cache is not None and _is_sliced(problem):
        problem.varying = k_shape[1], k_strides[0], k_strides[2], v_strides[0], v_strides[2]
        lengths = k_shape[1] - v_shape[1], k_shape[1] < UNBOUNDED
        shape_key = [*lengths, k_shape[0], v_shape[0], k_strides[1::2], v_strides[1::2]]
    else:
        shape_key = [problem.bounds.max_len if is_step else problem.bounds, k_shape, k_strides, v_shape, v_strides]
    if q is not None:
        _, tokens, heads, dim = shape = q.shape
        static_key += heads, dim, q.dtype, q.device, q.data_ptr() & 15
        shape_key += (q.stride()[1:],) if is_step else (shape, q.stride())
        if is_step:
            problem.varying = (tokens,)
    for group in problem.groups:
        if group is None:
            static_key.append(False)
            continue
        for x in group:
            if x is None:
                static_key.append(None)
                continue
            static_key += x.dtype, x.device, x.data_ptr() & 15
            if is_step and (x is problem.out or x is problem.qv):
                shape_key += x.shape[1] - tokens, x.shape[2:], x.stride()[1:]
            else:
                shape_key += x.shape, x.stride()
    return tuple(static_key), tuple(shape_key)


def _is_sliced(problem: Any) -> bool:
    """Whether single tokens read all of a cache without pages, which is then cut to a new length each time."""
    if problem.cache.cache_seqlens is not None or problem.cache.page_table is not None:
        return False
    return problem.packing is None and problem.new is None and problem.host_length is None and problem.q.shape[1] == 1


def _is_immutable(options: Options) -> bool:
    """An option such as a tensor may hold another value next time, so it is no key."""
    return all(isinstance(part, _IMMUTABLE) for x in options for part in (x if type(x) is tuple else [x]))


def _keep(kept: OrderedDict[Any, Any], key: Any, value: Any, most: int) -> Any:
    kept[key] = value
    if len(kept) > most:
        kept.popitem(last=False)
    return value
