"""FA3's `scheduler_metadata`, as the `StepPlan`s of the calls that share it.

FA3's users may change lengths and offsets under one metadata, so these plans list their work in every call.
"""

from typing import Any

import torch
from torch import Tensor

from fused_mqa.api import fused_mqa_kernel
from fused_mqa.step import StepPlan

_MOST_PLANS = 16
_PLAIN = frozenset({int, float, bool, type(None)})


class SchedulerMetadata:
    def __init__(self) -> None:
        self.plans: dict[Any, StepPlan | None] = {}
        """A call is planned when it comes for the second time."""

    @staticmethod
    def key(layer: tuple[Any, ...], step: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        """Of q and the caches, of the tensors that all layers share, and of the rest. None if no plan is to run it."""
        key: list[Any] = []
        try:
            for x in layer:
                key += x.shape, x.stride(), x.dtype
            for x in step:
                key += (x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else (x,)
            for x in options:
                key += x if type(x) in (tuple, list) else (x,)
                if type(x) not in _PLAIN and not (type(x) in (tuple, list) and _PLAIN.issuperset(map(type, x))):
                    return None
            # A graph has no use for a plan, and would outlive its memory.
            return None if layer[0].is_cuda and torch.cuda.is_current_stream_capturing() else tuple(key)
        except (AttributeError, RuntimeError):  # a wrong argument, which the call will name
            return None

    def attend(self, key: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, **keywords: Any) -> Any:
        """`fused_mqa_kernel`, for a call that has no plan yet."""
        results = fused_mqa_kernel(q, k_cache, v_cache, k, v, **keywords)
        if key in self.plans:
            self.plans[key] = StepPlan(
                q, k_cache, v_cache, keywords | {"k": k, "v": v}, keeps_layer=False, keeps_list=False
            )
        elif key is not None and len(self.plans) < _MOST_PLANS:
            self.plans[key] = None
        return results
