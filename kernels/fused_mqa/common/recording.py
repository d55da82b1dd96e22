"""Launches that are written down instead of run: to be repeated on other tensors, or only to be compiled."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fused_mqa.common import launcher
from fused_mqa.common.launcher import Recorded


class Operand:
    """Stands for whichever tensor of this layout a launch is repeated on.

    It is no tensor, so a PyTorch operation on it, which a repeat would leave out, raises.
    """

    __slots__ = ("_scratch", "_strides", "device", "dtype", "itemsize", "pointer", "shape")

    def __init__(
        self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device, strides: Any = None, pointer: int = 0,
        scratch: list["Operand"] | None = None,
    ) -> None:  # fmt: skip
        """`scratch` collects what `new_empty` makes."""
        self.shape, self.dtype, self.device, self.itemsize = tuple(shape), dtype, device, dtype.itemsize
        self._strides, self.pointer, self._scratch = strides or _dense(shape), pointer, scratch

    def data_ptr(self) -> int:
        return self.pointer

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def size(self, axis: int) -> int:
        return self.shape[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        return self._strides == _dense(self.shape)

    def contiguous(self) -> "Operand":
        if not self.is_contiguous():
            raise TypeError("an operand cannot be copied")
        return self

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> "Operand":
        assert self._scratch is not None
        shape = [shape] if isinstance(shape, int) else shape
        self._scratch.append(new := Operand(shape, dtype or self.dtype, self.device, scratch=self._scratch))
        return new


class Length:
    """Stands for a size or a stride that changes from call to call. It can be handed to a kernel, not computed with.

    Whether it is over 1, and whatever Triton specialises on, stays as in the `example`.
    """

    def __init__(self, example: int) -> None:
        self.example = example

    def __gt__(self, other: int) -> bool:
        return self.example > 1 if other == 1 else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Length):
            raise TypeError("a length cannot be compared")
        return self is other

    def __bool__(self) -> bool:
        raise TypeError("a length cannot be tested")

    __hash__ = object.__hash__


def resolved(x: Any) -> Any:
    """Arguments with each `Length` as its example."""
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(resolved, x))
    return x.example if isinstance(x, Length) else x


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@contextmanager
def recording() -> Iterator[list[Recorded]]:
    """Inside, this thread launches nothing."""
    recorded: list[Recorded] = []
    launcher.thread.recorded = recorded
    try:
        yield recorded
    finally:
        launcher.thread.recorded = None


def without_memory(x: Any) -> Any:
    """Arguments that compile as these do, and hold no tensor."""
    if isinstance(x, tuple):
        return tuple.__new__(type(x), map(without_memory, x))
    if hasattr(x, "block_shape"):
        x = copy.copy(x)
        x.base = without_memory(x.base)
    return Operand(x.shape, x.dtype, x.device, x.stride(), x.data_ptr()) if isinstance(x, torch.Tensor) else x
