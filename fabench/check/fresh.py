"""New values in the tensors that a timed call reads, so that a kernel cannot keep or borrow its answer.

The new values are the old ones with the signs of some channels changed. That is exact, needs no memory, undoes
itself, suits every layout, and leaves every scale that was computed from the magnitudes as it is.
"""

import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from fabench.inputs.layout import Inputs

_TENSORS = ("q", "k", "v", "d_out", "sinks")
_MAX_DEPTH = 6
_SIGN_BIT = 0x80


def changeable(inputs: Inputs) -> tuple[str, ...]:
    """A backward pass reads what its forward pass saved, so only the gradient of the output can change under it."""
    return ("q", "k", "v") if inputs.d_out is None else ("d_out",)


def flip(inputs: Inputs, name: str) -> None:
    """Negates half the channels of one tensor, unseen by its version counter. Channel 0 stays: a sink lives there."""
    x = getattr(inputs, name)
    width = x.shape[-1]
    negated = set(random.Random(f"{name} {inputs.case.input_seed}").sample(range(1, width), width // 2))
    if x.element_size() == 1:  # e4m3 has no arithmetic
        codes = x.data.view(torch.uint8)
        codes.bitwise_xor_(codes.new_tensor([_SIGN_BIT * (channel in negated) for channel in range(width)]))
    else:
        x.data.mul_(x.new_tensor([-1 if channel in negated else 1 for channel in range(width)]))


def refill(operands: Inputs, fresh: Inputs) -> tuple[Inputs, list[str]]:
    """Copies `fresh` into the tensors of `operands`, wherever those lie within their keywords.

    An argument that differs in more than its tensors' values must be exchanged instead. Returns the operands to call
    with, and the names of such arguments.
    """
    exchanged = {}
    old = _arguments(operands)
    for name, value in _arguments(fresh).items():
        if name not in old or (pairs := _paired([old[name], value])) is None:
            exchanged[name] = value
            continue
        for target, source in pairs:
            target.copy_(source)
    if not exchanged:
        return operands, []
    arguments: dict[str, Any] = {name: exchanged.get(name, old.get(name)) for name in _arguments(fresh)}
    tensors = {name: arguments.pop(name) for name in _TENSORS}
    return replace(operands, **tensors, layout=arguments), list(exchanged)


def refill_values_apart(operands: Inputs, inputs: Inputs, prepare: Callable[[Inputs], Inputs]) -> bool:
    """Flips V in `inputs`, and brings that into `operands` without showing `prepare` their present Q.

    Laying out and rounding treat Q and V apart, so the bytes that V's change moves are the same beside any Q. Whatever
    `prepare` computed from both comes out wrong. False, with `operands` as they were, if it does not repeat itself.
    """
    flip(inputs, "q")
    before, again = prepare(inputs), prepare(inputs)
    flip(inputs, "v")
    after = prepare(inputs)
    flip(inputs, "q")
    groups = _paired([_arguments(each) for each in (operands, before, again, after)])
    if groups is None or not all(torch.equal(first, second) for _, first, second, _ in groups):
        return False
    for target, old, _, new in groups:
        target.copy_(torch.where(old != new, new, target))
    return True


def _arguments(operands: Inputs) -> dict[str, Any]:
    return {name: getattr(operands, name) for name in _TENSORS} | operands.layout


def _paired(values: list[Any]) -> list[tuple[Tensor, ...]] | None:
    """The storages that stand at one place in each of `values`, as bytes. None unless all else in them is alike."""
    leaves = [list(_leaves(value, 0, set())) for value in values]
    if len({len(each) for each in leaves}) > 1:
        return None
    groups = {}
    for first, *others in zip(*leaves, strict=True):
        if all(other is first for other in others):
            continue
        if not all(_alike(first, other) for other in others):
            return None
        if isinstance(first, Tensor):
            groups[first.untyped_storage().data_ptr()] = tuple(map(storage_bytes, (first, *others)))
    return list(groups.values())


def _leaves(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    inner = None if depth > _MAX_DEPTH else _contents(value)
    if inner is None:
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for item in inner:
            yield from _leaves(item, depth + 1, seen)


def _contents(value: Any) -> list[Any] | None:
    match value:
        case Tensor() | type() | ModuleType():
            return None
        case dict():
            return [*value.keys(), *value.values()]
        case list() | tuple():
            return list(value)
        case functools.partial():
            return [value.func, *value.args, *value.keywords.values()]
        case MethodType():
            return [value.__func__, value.__self__]
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, *cells, *(value.__defaults__ or ())]
    return list(getattr(value, "__dict__", {}).values()) or None


def _alike(first: Any, other: Any) -> bool:
    if type(first) is not type(other):
        return False
    if isinstance(first, Tensor):
        return first.layout == other.layout == torch.strided and _geometry(first) == _geometry(other)
    return isinstance(first, int | float | str | bytes | torch.device) and first == other


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.untyped_storage().nbytes()


def storage_bytes(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
