"""Launches that are written down instead of run: to be repeated on other tensors, or only to be compiled."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fused_mqa.common import launcher
from fused_mqa.common.launcher import Recorded


class Operand:
    """Stands for whichever tensor of this layout a launch is repeated on.

    It is no tensor, so a PyTorch operation on it, which a repeat would leave out, raises.
    """

    __slots__ = ("_strides", "device", "dtype", "itemsize", "made", "pointer", "shape")

    def __init__(
        self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device, strides: Any = None, pointer: int = 0,
        made: "Made | None" = None,
    ) -> None:  # fmt: skip
        self.shape, self.dtype, self.device, self.itemsize = tuple(shape), dtype, device, dtype.itemsize
        self._strides, self.pointer, self.made = strides or _dense(shape), pointer, made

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
        assert self.made
        new = Operand([shape] if isinstance(shape, int) else shape, dtype or self.dtype, self.device, made=self.made)
        self.made.scratch.append(new)
        return new

    def transpose(self, one: int, other: int) -> "Operand":
        axes = [{one: other, other: one}.get(axis, axis) for axis in range(len(self.shape))]
        return self._view([self.shape[axis] for axis in axes], [self._strides[axis] for axis in axes], 0)

    def unbind(self) -> list["Operand"]:
        return [self._view(self.shape[1:], self._strides[1:], i * self._strides[0]) for i in range(self.shape[0])]

    def _view(self, shape: Sequence[int], strides: Sequence[int], start: int) -> "Operand":
        if not self.made or self not in self.made.scratch:
            raise TypeError("only scratch memory has views")
        view = Operand(shape, self.dtype, self.device, tuple(strides), start * self.itemsize, self.made)
        self.made.views[view] = self, view.pointer
        return view


class Made(NamedTuple):
    """The operands that stages have added to a call's own."""

    scratch: list[Operand]
    views: dict[Operand, tuple[Operand, int]]
    """Each begins so many bytes into one of `scratch`."""
    fetched: dict[Operand, Callable[[], torch.Tensor]]


def fetched(beside: Any, fetch: Callable[[], torch.Tensor]) -> Any:
    """A tensor that the library keeps, for a launch that also gets the tensor `beside`. Each repeat fetches it anew."""
    x = fetch()
    if not (isinstance(beside, Operand) and beside.made):
        return x
    beside.made.fetched[operand := without_memory(x)] = fetch
    return operand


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
