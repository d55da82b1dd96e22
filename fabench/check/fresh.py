"""New values in the tensors that a timed call reads, so that a kernel cannot keep or borrow its answer.

The new values are the old ones with the signs of some channels changed. That is exact, needs no memory, undoes
itself, suits every layout, and leaves every scale that was computed from the magnitudes as it is.
"""

import random
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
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


def refill(operands: Inputs, fresh: Inputs, own: Collection[int]) -> list[str]:
    """Copies `fresh` into the tensors of `operands`, wherever those lie within their keywords.

    `own` are the storages that the kernel writes to, which stay as they are. Returns the names of the arguments that
    differ in more than their tensors' values, and so could not be refilled.
    """
    groups, unlike = _by_storage([operands, fresh], own)
    for target, source in groups:
        target.copy_(source)
    return unlike


def refill_apart(
    operands: Inputs, inputs: Inputs, name: str, prepare: Callable[[Inputs], Inputs], own: Collection[int]
) -> list[str]:
    """Flips K or V in `inputs`, and brings that into `operands` without showing `prepare` their present Q.

    Laying out and rounding treat Q apart, so the bytes that the flip moves are the same beside any Q. Whatever
    `prepare` computed from both comes out wrong. `own` and the result are as in `refill`.
    """
    flip(inputs, "q")
    before = prepare(inputs)
    flip(inputs, name)
    after = prepare(inputs)
    flip(inputs, "q")
    groups, unlike = _by_storage([operands, before, after], own)
    for target, old, new in groups:
        torch.where(old != new, new, target, out=target)
    return unlike


def _by_storage(versions: list[Inputs], own: Collection[int]) -> tuple[list[tuple[Tensor, ...]], list[str]]:
    """The storages that stand at one place in each version, as bytes; and the arguments that are otherwise unlike."""
    arguments = [{name: getattr(each, name) for name in _TENSORS} | each.layout | each.prepared for each in versions]
    groups, unlike = dict[int, tuple[Tensor, ...]](), []
    for name in dict.fromkeys(name for each in arguments for name in each):
        paired = _paired([each.get(name) for each in arguments])
        unlike += [name] if paired is None else []
        groups |= paired or {}
    return [group for address, group in groups.items() if address not in own], unlike


def _paired(values: list[Any]) -> dict[int, tuple[Tensor, ...]] | None:
    """By the address of the first one's storage. None unless all else in them is alike."""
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
    return groups


def storages_in(value: Any) -> set[int]:
    """The addresses of the tensors that it holds, however deep."""
    tensors = (x for x in _leaves(value, 0, set()) if isinstance(x, Tensor) and x.layout == torch.strided)
    return {x.untyped_storage().data_ptr() for x in tensors}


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
