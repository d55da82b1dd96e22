"""The checks of single arguments. Each takes a name for its error, and returns the value as it is used."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from fused_mqa.config import KernelConfig

# More tokens than any sequence has, and so a window side that hides no key. Sums of two such numbers fit 32 bits.
UNBOUNDED = 2**30 - 1
# Makes a named tuple from all of its fields, in a third of the time that its class takes.
named: Any = tuple.__new__


def on_host(value: Any) -> Any:
    """A number may come as a tensor, as in FA3. Reading one that is on the GPU waits for it."""
    return value.tolist() if isinstance(value, Tensor) and not value.requires_grad else value


def check_tensor(name: str, x: object, device: torch.device | None = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the call runs on {device}")
    return x


def check_count(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt):  # a length that is being traced
        return value
    is_integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not is_integer or value < 0:
        raise ValueError(f"{name} must be an integer of 0 or more, not {value!r}")
    return int(value)


def count(name: str, value: Any) -> int:
    return min(check_count(name, on_host(value)), UNBOUNDED)


def flag(name: str, value: Any) -> bool:
    return bool(value)


def flag_or_none(name: str, value: Any) -> bool | None:
    if (value := on_host(value)) not in (None, True, False):
        raise ValueError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def finite(name: str, value: Any) -> float:
    value = on_host(value)
    if not isinstance(value, numbers.Real) or not abs(float(value)) < math.inf:  # torch.compile cannot trace isfinite
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def finite_or_none(name: str, value: Any) -> float | None:
    return None if value is None else finite(name, value)


def positive_or_0(name: str, value: Any) -> float:
    if (number := finite(name, value)) < 0:
        raise ValueError(f"{name} must be positive, or 0 for none, not {number!r}")
    return number


def window(name: str, value: Any) -> tuple[Any, Any]:
    """The keys visible to the left and right of the diagonal, with -1 for no limit."""
    sides = on_host(value)
    sides = [on_host(side) for side in sides] if isinstance(sides, tuple | list) else []
    if len(sides) != 2 or not all(isinstance(side, (numbers.Integral, torch.SymInt)) for side in sides):
        raise ValueError(f"{name} must be two integers (left, right), with -1 for no limit, not {value!r}")
    left, right = (side if isinstance(side, torch.SymInt) else max(int(side), -1) for side in sides)
    return left, right


def kernel_config(name: str, value: Any) -> KernelConfig | None:
    if value is not None and not isinstance(value, KernelConfig):
        raise TypeError(f"{name} must be a KernelConfig, not {type(value).__name__}")
    return value
