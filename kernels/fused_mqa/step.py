"""Plans an engine's step once, for all its layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fused_mqa import api
from fused_mqa.call import checks
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import Descales
from fused_mqa.common import compat, devices, streams
from fused_mqa.dispatch import derivatives, plan_cache
from fused_mqa.dispatch.replay import Repeat, Replay
from fused_mqa.fallback import is_rerouted

# What may differ from layer to layer, in the order of `run`'s arguments.
_LAYER_TENSORS = (
    *("q", "k_cache", "v_cache", "out", "sinks", "k_descale", "v_descale", "q_descale"),
    *("k", "v", "qv", "scales"),
)
_OPTIONAL = _LAYER_TENSORS[3:]
_PLAIN = Tensor, torch.nn.Parameter


def plan_step(q: Tensor, k_cache: Tensor, v_cache: Tensor, **keywords: Any) -> "StepPlan":
    """Does the part of `fused_mqa_kernel` that all layers of a step share. It takes the same keywords.

    It checks the call, chooses its kernels and lists their work on the device. It reads no values of q or the caches.
    """
    checks.check_keywords(api.fused_mqa_kernel, {name: x for name, x in keywords.items() if name not in ("k", "v")})
    return StepPlan(q, k_cache, v_cache, keywords)


class _Layer(NamedTuple):
    """A replay, for the layers whose tensors have one layout."""

    replay: Replay
    numbers: list[int]
    places: list[int]
    """Where the addresses of the layer's tensors go in `numbers`, and then those of the results that are allocated."""
    launches: list[Repeat]
    new_out: tuple[Any, torch.dtype] | None
    """The shape and type of an output to allocate, with no shape if it is like q."""
    lse_shape: Any


class StepPlan:
    """What `plan_step` returns. It holds the step's scratch memory, so keep it as long as a graph that runs it."""

    def __init__(
        self,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        keywords: dict[str, Any],
        keeps_layer: bool = True,
        keeps_list: bool = True,
    ) -> None:
        """Runs take no layer's tensor from `keywords` without `keeps_layer`, and list anew without `keeps_list`."""
        optional = [keywords.get(name) for name in _OPTIONAL]
        self._keywords = {name: x for name, x in keywords.items() if name not in _OPTIONAL}
        self._defaults = optional if keeps_layer and any(x is not None for x in optional) else None
        self._layers: dict[Any, _Layer | None] = {}
        self._listing: _Layer | None = None
        self._layouts: Any = None
        self._offsets: Any = None
        self._memory: Any = None
        if is_compiling():  # a compiled graph holds each call as one operator
            return
        problem = api.cached_problem(q, k_cache, v_cache, keywords)
        call = plan_cache.lookup(problem)
        self._layouts, self._gpu, self._device = _layouts(q, k_cache, v_cache), call.variant.gpu, call.variant.device
        self._is_captured = streams.is_capturing(self._gpu)
        # Runs on two streams would race for the scratch memory. A graph takes the place of the stream that planned.
        self._stream = None if self._is_captured else streams.current(self._gpu)
        if layer := self._prepare(problem, call):
            if keeps_list and layer.replay.scheduling:
                self._listing = layer = layer._replace(launches=layer.launches[layer.replay.scheduling :])
                offsets = keywords.get("cu_seqlens_q")
                self._offsets = None if offsets is None or offsets.is_inference() else offsets
            self._layers[_key((q, k_cache, v_cache, *optional), [])] = layer
            self.update()

    def run(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None = None, sinks: Tensor | None = None,
        k_descale: Tensor | None = None, v_descale: Tensor | None = None, *, q_descale: Tensor | None = None,
        k: Tensor | None = None, v: Tensor | None = None, qv: Tensor | None = None, scales: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """One layer's attention, as `fused_mqa_kernel` returns it.

        q and the caches must have the shapes, strides and types that were planned for. Any other tensor takes the
        place of the one that `plan_step` was given. `scales` is for the plans of `api.CODE_KEYWORDS`.
        """
        tensors: Any = q, k_cache, v_cache, out, sinks, k_descale, v_descale, q_descale, k, v, qv, scales
        if self._defaults:
            tensors = *tensors[:3], *[y if x is None else x for x, y in zip(tensors[3:], self._defaults, strict=True)]
        pointers: list[int] = []
        if is_compiling() or (key := _key(tensors, pointers)) is None or is_rerouted() or compat.is_profiled():
            return self._run_unplanned(tensors)
        if self._offsets is not None and self._offsets._version != self._version:
            self.update()
        if (layer := self._layers.get(key)) is None and key not in self._layers:
            problem = api.cached_problem(q, k_cache, v_cache, self._named(tensors))
            layer = self._layers[key] = self._prepare(problem, plan_cache.lookup(problem))
        stream = streams.current(self._gpu)
        if not (
            layer and devices.is_current(self._gpu) and (stream == self._stream or streams.is_capturing(self._gpu))
        ):
            return self._run_unplanned(tensors)
        replay, numbers, places, launches, new_out, lse_shape = layer
        if new_out is None:
            torch.autograd.graph.increment_version(result := tensors[3])
        else:
            result = torch.empty_like(q) if new_out[0] is None else q.new_empty(new_out[0], dtype=new_out[1])
            pointers.append(result.data_ptr())
        if lse_shape is not None:
            result = result, q.new_empty(lse_shape, dtype=torch.float32)
            pointers.append(result[1].data_ptr())
        try:
            with replay.lock:
                for place, pointer in zip(places, pointers):  # noqa: B905 (a keyword makes zip slow)
                    numbers[place] = pointer
                for launch in launches:
                    launch(stream, numbers)
        except Exception:  # the call fails again there, and can fall back
            self._layers[key] = None
            return self._run_unplanned(tensors)
        return result

    def update(self) -> None:
        """Lists the work again, in the same memory, after `cu_seqlens_q` has been changed in place."""
        if (layer := self._listing) is None:
            return
        try:
            with devices.current(self._device), layer.replay.lock:
                for launch in layer.replay.launches[: layer.replay.scheduling]:
                    launch(streams.current(self._gpu), layer.numbers)
        except Exception:  # each run then fails likewise, and can fall back
            self._layers, self._listing, self._offsets = {}, None, None
        self._version = None if self._offsets is None else self._offsets._version

    def _prepare(self, problem: Problem, call: plan_cache.Call) -> _Layer | None:
        """None if a run is to be an ordinary call."""
        if is_rerouted() or (stages := call.stages(problem)) is None or not stages.only_launches(problem):
            return None
        if stages.copies_keys:  # into so much memory that a plan should not hold it
            return None
        with devices.current(self._device):
            out, lse = stages.allocate(problem)
            if (replay := call.replay(problem, out, lse)) is None:
                return None
        first, launches = self._listing, replay.launches
        if first is not None:  # this layer shares its list
            if (first.replay.launches[0].kernel, first.replay.scratch_bytes) != (
                launches[0].kernel,
                replay.scratch_bytes,
            ):
                return None
            launches = launches[replay.scheduling :]
        if self._memory is None:
            self._memory = problem.k.new_empty(replay.scratch_bytes, dtype=torch.uint8)
        if replay.scratch_bytes > len(self._memory):
            return None
        own, (q_descale, k_descale, v_descale) = replay.problem, replay.problem.descales or Descales()
        given = own.q, own.k, own.v, own.out and replay.out, own.sinks, k_descale, v_descale, q_descale
        rarer = *(own.new or ())[:2], own.qv, own.encoding and own.encoding.scales
        varying = [x for x in (*given, *rarer, not own.out and replay.out, replay.lse) if x]
        places = [replay.operands.index(x) for x in varying]
        q, skipped = problem.q, int(problem.packs_q)
        is_like_q = q.is_contiguous() and (q.shape, q.dtype) == (out.shape, out.dtype)
        new_out = None if problem.out is not None else (None if is_like_q else out.shape[skipped:], out.dtype)
        lse_shape = None if lse is None else lse.shape[skipped:]
        return _Layer(replay, replay.numbers(problem, out, lse, self._memory), places, launches, new_out, lse_shape)

    def _named(self, tensors: Any) -> dict[str, Any]:
        if self._layouts is not None and not is_compiling():
            for name, x, planned in zip(_LAYER_TENSORS, tensors, self._layouts, strict=False):
                if (layout := _layouts(checks.check_tensor(name, x))[0]) != planned:
                    raise ValueError(f"{name} is {_in_words(*layout)}, but the plan is for {_in_words(*planned)}")
        if tensors[-1] is not None and self._keywords.get("format") is None:
            raise ValueError("scales describe a cache of integer codes, and this plan is for none")
        return self._keywords | dict(zip(_OPTIONAL, tensors[3:], strict=True))

    def _run_unplanned(self, tensors: Any) -> Any:
        return api.attend_to_cache(tensors[0], tensors[1], tensors[2], self._named(tensors))


def _key(tensors: Any, pointers: list[int]) -> Any:
    """All that a replay builds in of a layer's tensors, whose addresses go into `pointers`. None if it cannot run."""
    if derivatives.is_transformed() or tensors[0] is None or tensors[1] is None or tensors[2] is None:
        return None
    key: list[Any] = []
    follows_gradients = torch.is_grad_enabled()
    for x in tensors:
        if x is None:
            key.append(None)
        elif type(x) not in _PLAIN or (follows_gradients and x.requires_grad):
            return None
        else:
            pointers.append(pointer := x.data_ptr())
            key += x.shape, x.stride(), x.dtype, x.get_device(), pointer & 15
    # A latent cache's values lie in its keys. An `out` that lies in an input is for the checks to refuse.
    key += pointers[1] == pointers[2], tensors[3] is not None and pointers.count(pointers[3])
    return tuple(key)


def _layouts(*tensors: Tensor) -> list[tuple[Any, ...]]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _in_words(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> str:
    return f"{dtype} {list(shape)} with strides {list(strides)} on {device}"
