"""A tensor whose values are computed only if somebody looks at them.

A model holds our masks and our FP8 keys on their way to the attention function, and may do anything with them. Our
attention takes the cheap description that such a tensor carries. Every other use gets the real values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested", "requires_grad", "grad_fn")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, torch.is_floating_point),
}


class Deferred(Tensor):
    _computed: Tensor | None = None
    _first_version = 0

    @classmethod
    def shaped(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def compute(self) -> Tensor:
        raise NotImplementedError

    def moved(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """What `to` gives, if that is a change."""
        return self.computed().to(device, dtype)

    def computed(self) -> Tensor:
        if self._computed is None:
            with torch.inference_mode(False):  # or the tensor would not count its changes
                self._computed = self.compute()
            self._first_version = self._computed._version
        return self._computed

    @property
    def is_intact(self) -> bool:
        """Whether the description still holds: nobody has written to the values."""
        return self._computed is None or self._computed._version == self._first_version

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(self := args[0], Deferred) and self.is_intact:
            if function in (Tensor.contiguous, Tensor.detach):
                return self
            if function is Tensor.to and not kwargs.get("copy"):
                like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args[1:], **kwargs)
                is_same = (like.dtype, like.device) == (self.dtype, self.device)
                return self if is_same else self.moved(like.dtype, like.device)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return function(*args, **kwargs)
