"""Which kernels run a checked problem, and with what settings."""

import functools
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fused_mqa.backward import launch as backward
from fused_mqa.call import features
from fused_mqa.call.checks import MAX_HEAD_DIM
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.common import devices
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.decode.tiling import DecodeTiling
from fused_mqa.dispatch import plan, routes, tuning
from fused_mqa.dispatch.routes import Copied, InPlace, Route
from fused_mqa.fallback import pytorch
from fused_mqa.latent.tiling import LatentTiling
from fused_mqa.prefill import launch as prefill


class Planner:
    """For the problems of one variant. What no length changes is settled here, once."""

    def __init__(self, problem: Problem) -> None:
        options, k = problem.options, problem.k
        self.path = _path(problem)
        self._hopper, self._gpu, self._wanted = self.path == "hopper", devices.limits(k.device), options.config
        if options.pack_gqa is not None:
            self._wanted = replace(options.config or KernelConfig(), pack_gqa=options.pack_gqa)
        self._table = tuning.table_for(self._wanted)

    def route(self, problem: Problem) -> Route:
        return self._choose(problem)[0]

    def launch_key(self, problem: Problem, route: Route) -> Hashable | None:
        """Problems that agree in this can share what `bind` makes. None if only those of equal shapes can."""
        if not route or (problem.cache is None and (problem.is_empty or not self._hopper)):
            return None
        return plan.launch_key(problem, route)

    def bind(self, problem: Problem, route: Route) -> "plan.Stages | Callable[[Problem], Any]":
        """What runs this problem, and any other of its `launch_key`."""
        if self.path == "reference" or (problem.cache is None and problem.is_empty):
            return pytorch.run
        if problem.upstream:
            features.require(problem.features, backward.SUPPORTS, "the backward pass")
            return functools.partial(backward.run, self._hopper)
        return plan.Stages(problem, route, self._hopper)

    def describe(self, problem: Problem) -> Plan:
        (route, is_tuned), options, path = self._choose(problem), problem.options, self.path
        if not route:
            return Plan(path, KernelConfig())
        details: list[tuple[str, Any]] = []
        if isinstance(lead := route[0], LatentTiling):
            config, path = lead.config, lead.path
            details += [("workers", lead.workers), ("kernel", "latent")]
        elif isinstance(lead, DecodeTiling):
            shape, tiling = lead
            config = tiling.as_config(path)
            details.append(("workers" if tiling.persistent else "num_splits", tiling.workers))
            if config.num_warpgroups is None:
                details.append(("warps", tiling.warps))
            if shape.swap_ab:
                details.append(("keys_as_rows", True))
        else:
            config = lead.tiles.config
        if (options.fp8 or options.qk_int8) and (isinstance(lead, Copied) or not problem.cache):
            iterations = 0 if problem.k.dtype == E4M3 else options.iterations
            details += [("qk", "int8" if options.qk_int8 else "e4m3"), ("iterations", iterations)]
        if is_tuned:
            details.append(("tuned", True))
        if _kernel(route) == "prefill" and problem.cache:
            details.append(("kernel", "prefill+decode" if isinstance(route[-1], DecodeTiling) else "prefill"))
        if isinstance(lead, Copied):
            details.append(("copies_keys", True))
        paths = [str(choice.tiles.config.path) for choice in route if isinstance(choice, InPlace)]
        details += [("uncopied", own) for own in paths if own != path]
        return Plan(path, config, tuple(details), tuning.key_for(problem, _kernel(route), self.path))

    def describe_backward(self, problem: Problem) -> Plan:
        return Plan(
            self.path, KernelConfig(), () if self.path == "reference" else backward.details(problem, self._hopper)
        )

    def _choose(self, problem: Problem) -> tuple[Route, bool]:
        """The attention kernels, and whether a tuning table gave their settings.

        There are none in the backward pass, on the reference path, or for a cache without queries.
        """
        if self.path == "reference" or problem.upstream is not None:
            return (), False
        if problem.rotary is not None and problem.is_latent and problem.values_lie_in_keys:
            raise UnsupportedError(
                "RoPE would turn the first columns of k, which are v_cache: apply it beforehand, or use qv"
            )
        if problem.cache is not None and (problem.q is None or problem.q.numel() == 0 or problem.sequences == 0):
            return (), False
        route = self._configure(problem, self._wanted)
        if not self._table:
            return route, False
        entry = functools.partial(tuning.entry_for, self._table, problem, path=self.path)
        # A table may have tuned decode for chunks that would otherwise go to prefill.
        is_even = problem.cache is not None and not problem.packs_q and not problem.options.fp8
        own, for_decode = entry(_kernel(route)), entry("decode") if is_even and not problem.is_latent else None
        with suppress(UnsupportedError):  # an option that is no part of the key may rule the entry out
            if own:
                return self._configure(problem, own), True
            if for_decode:
                return routes.decode_alone(problem, for_decode, self._gpu, self._hopper), True
        return route, False

    def _configure(self, problem: Problem, wanted: KernelConfig | None) -> Route:
        if problem.cache is None:
            return (InPlace(prefill.configure(problem, wanted, self._gpu, self._hopper)),)
        return routes.choose(problem, wanted, self._gpu, self._hopper)


def _path(problem: Problem) -> str:
    options, k = problem.options, problem.k
    path = devices.choose_path(k.device, options.config, fp8=options.fp8 or k.dtype == E4M3)
    if path == "reference" and options.fp8 and k.dtype != E4M3:
        raise UnsupportedError("fp8=True needs a GPU with FP8, or on a CPU TRITON_INTERPRET=1")
    if path == "reference" and options.qk_int8:
        raise UnsupportedError("qk_int8=True needs a GPU, or on a CPU TRITON_INTERPRET=1")
    if path == "hopper" and problem.head_dim > MAX_HEAD_DIM and not problem.is_latent:
        if options.config and options.config.path:
            raise UnsupportedError(f"path='hopper' takes heads of up to {MAX_HEAD_DIM}, not {problem.head_dim}")
        return "portable"
    return path


def _kernel(route: Route) -> str:
    return {LatentTiling: "latent", DecodeTiling: "decode"}.get(type(route[0]), "prefill")
