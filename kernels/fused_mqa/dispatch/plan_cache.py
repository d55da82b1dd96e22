"""Keeps what has been checked and planned, for later calls. Nothing kept holds a tensor.

    static_key   options, types, devices, alignments, heads, widths  -->  Variant: the checked options
    launch_key   the tiles that the lengths call for, and layouts    -->  Call: its stages. It knows no length
    shape_key    shapes and strides                                  -->  that Call again, without checks or choice

Grids and sizes are arithmetic, done in each call. Compiled code is kept by `launcher`, for all that can use it.
"""

import numbers
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from fused_mqa.call import checks
from fused_mqa.call.problem import Options, Problem
from fused_mqa.common import devices
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.dispatch import tuning
from fused_mqa.dispatch.planner import Planner
from fused_mqa.fallback import Guard

_MAX_VARIANTS = 512
_MAX_CALLS = 256  # of each variant
_IMMUTABLE = numbers.Number, type(None), KernelConfig


class Variant:
    """What the problems of one `static_key` share."""

    def __init__(self, problem: Problem) -> None:
        self.options, self.device, self.guard = problem.options, problem.k.device, Guard()
        self.gpu = self.device.index if self.device.type == "cuda" else None
        self.calls: OrderedDict[Any, Call] = OrderedDict()
        self._planner: Planner | None = None
        self._by_launch_key: OrderedDict[Any, Call] = OrderedDict()

    def planner(self, problem: Problem) -> Planner:
        """Made when first needed, since a call that is rerouted needs no path."""
        if self._planner is None:
            self._planner = Planner(problem)
        return self._planner

    def call_for(self, problem: Problem) -> "Call":
        try:
            launch_key = self.planner(problem).launch_key(problem)
        except UnsupportedError:  # for the call to raise, unless it is rerouted
            launch_key = None
        if launch_key is None:
            return Call(self)
        return self._by_launch_key.get(launch_key) or _keep(self._by_launch_key, launch_key, Call(self), _MAX_CALLS)


class Call:
    """Runs the problems of one variant and one `launch_key` or, lacking that, one `shape_key`."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._launch: Callable[[Problem], Any] | None = None

    def __call__(self, problem: Problem) -> Any:
        variant, launch = self._variant, self._launch or self._plan_and_launch
        if devices.is_current(variant.gpu):
            results = variant.guard.run(launch, problem)
        else:
            with devices.current(variant.device):
                results = variant.guard.run(launch, problem)
        if problem.out is None:
            return results
        out, lse = results
        if out is problem.out:
            torch.autograd.graph.increment_version(out)
        else:
            problem.out.copy_(out)
        return problem.out, lse

    def _plan_and_launch(self, problem: Problem) -> Any:
        self._launch = self._variant.planner(problem).bind(problem)
        return self._launch(problem)


_variants: OrderedDict[Any, Variant] = OrderedDict()


def lookup(problem: Problem) -> Call:
    """Checks `problem` as far as no earlier one vouches for it, and gives it its checked options."""
    if type(problem.options.window_size) is list:
        problem.options = problem.options._replace(window_size=tuple(problem.options.window_size))
    try:
        static_key, shape_key = _key(problem, problem.options)
        variant = _variants.get(static_key)
    except (AttributeError, TypeError, ValueError):  # a wrong or mutable argument, which the checks will deal with
        variant = None
    if variant is None:
        given, problem.options = problem.options, checks.check_static(problem)
        static_key, shape_key = _key(problem, given if _is_immutable(given) else problem.options)
        variant = _variants.get(static_key) or _keep(_variants, static_key, Variant(problem), _MAX_VARIANTS)
    problem.options = variant.options
    call = variant.calls.get(shape_key)
    if call is None:
        checks.check_sizes(problem)
        call = _keep(variant.calls, shape_key, variant.call_for(problem), _MAX_CALLS)
    if problem.host_length is not None or problem.out is not None:
        checks.check_call(problem)
    return call


def clear() -> None:
    _variants.clear()


def _key(problem: Problem, options: Options) -> tuple[Any, Any]:
    """The `static_key` and the `shape_key`. Options count with their types: `2.0 == 2`, but only one is a count."""
    (left, right), q, k, v = options.window_size, problem.q, problem.k, problem.v
    (_, _, k_heads, k_dim), (_, _, v_heads, v_dim) = k_shape, v_shape = k.shape, v.shape
    k_start, v_start = k.data_ptr(), v.data_ptr()
    static_key = [
        options, type(left), type(right), problem.host_length is None, tuning.table_file(), *map(type, options),
        k_heads, k_dim, k.dtype, k.device, k_start % 16, v_heads, v_dim, v.dtype, v.device, v_start % 16,
        k_start == v_start, problem.format,
    ]  # fmt: skip
    shape_key = [problem.bounds, k_shape, k.stride(), v_shape, v.stride()]
    if q is not None:
        _, _, heads, dim = shape = q.shape
        static_key += heads, dim, q.dtype, q.device, q.data_ptr() % 16
        shape_key += shape, q.stride()
    for group in problem.groups:
        if group is None:
            static_key.append(False)
            continue
        for x in group:
            if x is None:
                static_key.append(None)
            else:
                static_key += x.dtype, x.device, x.data_ptr() % 16
                shape_key += x.shape, x.stride()
    return tuple(static_key), tuple(shape_key)


def _is_immutable(options: Options) -> bool:
    """An option such as a tensor may hold another value next time, so it is no key."""
    return all(isinstance(part, _IMMUTABLE) for x in options for part in (x if type(x) is tuple else [x]))


def _keep(kept: OrderedDict[Any, Any], key: Any, value: Any, most: int) -> Any:
    kept[key] = value
    if len(kept) > most:
        kept.popitem(last=False)
    return value
