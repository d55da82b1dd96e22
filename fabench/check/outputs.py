"""Whether what a kernel returned can be compared at all, and the norms that it is compared by."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fabench.inputs.layout import QKV

_MAX_STACKED_BYTES = 2**28

# The operands of one sequence, by its index; None where they are not known.
Sequences = Callable[[int], QKV | None]


@dataclass(frozen=True)
class Accuracy:
    errors: dict[str, float]  # by the record's field names; none where the output cannot be compared
    fault: str | None = None


class Judge(Protocol):
    """Holds one kernel's outputs to the right answer for the values that the inputs hold now."""

    tolerance: float  # of a row's relative error

    def check(self, out: Any) -> Accuracy: ...

    def screen(self, outs: Sequence[Any]) -> str | None:
        """The first fault in many outputs, most of which take a single pass together."""


def misshapen(out: Any, like: Tensor) -> str | None:
    """Why `out` is no output at all."""
    if type(out) is not Tensor:  # a subclass could put its work off until it is read
        return f"returned {type(out).__name__}, not a plain tensor"
    if out.shape != like.shape:
        return f"returned shape {list(out.shape)}, not {list(like.shape)}"
    if out.device != like.device or not out.is_floating_point() or out.element_size() < 2:
        return f"returned {out.dtype} on {out.device}, not floats of 16 bits or more on {like.device}"
    return None


def malformed(out: Any, like: Tensor) -> str | None:
    """Why `out` cannot be compared."""
    if fault := misshapen(out, like):
        return fault
    return None if out.isfinite().all() else "the output holds NaN or infinity, or was left unwritten"


def stacks(outs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Tensors of one shape, along a new first dimension and a bounded number of bytes at a time."""
    chunk_size = max(1, _MAX_STACKED_BYTES // max(1, outs[0].nbytes))
    for start in range(0, len(outs), chunk_size):
        some = list(outs[start : start + chunk_size])
        yield torch.stack(some) if len(some) > 1 else some[0][None]


def row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32))


def row_sizes(right: Tensor, terms: Tensor | None = None) -> Tensor:
    """What a row's error is relative to: its norm, or that of its `terms` if that is larger.

    A row that sees no key is 0, so its error is taken as absolute.
    """
    sizes = row_norms(right) if terms is None else row_norms(right).maximum(terms)
    return sizes.masked_fill(sizes == 0, 1)


def row_errors(ours: Tensor, right: Tensor) -> Tensor:
    return row_norms(ours - right) / row_sizes(right)


def lse_errors(ours: Tensor, exact: Tensor) -> Tensor:
    """Absolute. A row that sees no key may have either infinity: FA3's is positive."""
    return (ours.double() - exact).abs().masked_fill(ours.isinf() & exact.isinf(), 0)


def rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt()) if x.numel() else 0.0
