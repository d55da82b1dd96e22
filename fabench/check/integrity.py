"""Guards against a kernel that only looks right: one that writes nothing, too late, or to its inputs."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fabench.contenders.user import leaves_of
from fabench.inputs.layout import Inputs
from fabench.measure.replay import synchronize

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)
_BLOCK_WORDS = 32
_HOLD_CYCLES = 10**7


class Wrong(Exception):
    """A kernel ran, and its result cannot be trusted."""


class Watch:
    """Notices which of its tensors a kernel changes. It may write to those that its `prepare` adds as keywords."""

    def __init__(self, operands: Inputs) -> None:
        self._inputs = operands.named_tensors
        self._added = [x for x in leaves_of(operands.prepared) if isinstance(x, Tensor)]
        self.written: set[int] = set()  # the storages of those that it has written to
        self.reset()

    def reset(self) -> None:
        self._sums = fingerprint(self._inputs.values()), fingerprint(self._added)

    def check(self) -> None:
        before, added_before = self._sums
        sums = zip(self._inputs, before, fingerprint(self._inputs.values()), strict=True)
        if changed := [name for name, was, now in sums if was != now]:
            raise Wrong(f"the kernel changed its inputs: {', '.join(changed)}")
        added = zip(self._added, added_before, fingerprint(self._added), strict=True)
        self.written |= {x.untyped_storage().data_ptr() for x, was, now in added if was != now}


class PoisonedAllocations(TorchFunctionMode):
    """Fills uninitialised floats with NaN. Otherwise the allocator may hand a kernel another's right answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # 8-bit floats are left alone: they are never an output.
        if func in _ALLOCATORS and result.is_floating_point() and result.element_size() > 1:
            result.fill_(torch.nan)
        return result


def parts_of(out: Any) -> list[Tensor]:
    """An output, or each of a backward pass's three."""
    return [part for part in (out if isinstance(out, tuple) else (out,)) if type(part) is Tensor]


def poison(outs: Iterable[Any], inputs: Collection[int]) -> None:
    """Fills outputs with NaN, but no view of the storages `inputs`, as a right answer over one key may be."""
    with torch.inference_mode():  # which a kernel may have made them in
        for part in (part for out in outs for part in parts_of(out)):
            if part.is_floating_point() and part.untyped_storage().data_ptr() not in inputs:
                part.fill_(torch.nan)


def hold_stream(device: torch.device) -> None:
    """Keeps the current stream busy for a few milliseconds, so that the host gets ahead of it."""
    if device.type == "cuda":
        torch.cuda._sleep(_HOLD_CYCLES)


def finished_call(call: Callable[[], Any], device: torch.device) -> Any:
    """The call's output as the next operation on the current stream finds it, which must be its final state."""
    synchronize(device)
    hold_stream(device)
    out = call()
    parts = [part for part in parts_of(out) if part.element_size() > 1]
    early = [part.clone() for part in parts]
    synchronize(device)
    if not all(map(torch.equal, map(torch.nan_to_num, early), map(torch.nan_to_num, parts))):
        raise Wrong("the output changed after the call returned: a stream or a thread that writes it is not joined")
    return out


def fingerprint(tensors: Iterable[Tensor]) -> list[int]:
    """Checksums that change with the tensors' values and their order, without keeping a copy of them."""
    sums = []
    for x in tensors:
        flat = (x.clone() if x.storage_offset() else x).contiguous().view(-1)
        raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride
        blocks = len(raw) // (8 * _BLOCK_WORDS)
        whole = blocks * 8 * _BLOCK_WORDS
        terms = torch.cat([raw[:whole].view(torch.int64).view(blocks, _BLOCK_WORDS).sum(1), raw[whole:].long()])
        # Sums wrap around, and an odd factor loses no bit in doing so.
        sums.append(int((terms * torch.arange(1, 2 * len(terms) + 1, 2, device=x.device)).sum()))
    return sums
