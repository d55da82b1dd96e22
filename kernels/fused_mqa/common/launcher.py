"""Launches kernels without Triton's dispatch, which takes longer than a short kernel runs.

    kernel(function, *constants, **options)[grid](*arguments)

A `Launch` picks its compiled code at its first call, from the arguments themselves. One that is kept skips that too, so
later calls must bring tensors of the same types and alignments, and integers of the same `kind_of`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor

from fused_mqa.common import compat, devices

if devices.INTERPRETED:  # on import, so that it also serves the kernels that are checked against our reference
    compat.mend_interpreter()


class Kernel:
    """A function with its trailing constants and its options, and all the code that has been compiled for them."""

    def __init__(self, function: Any, *constants: Any, **options: Any) -> None:
        compat.pin_key(function)
        # Triton fuses multiplies with adds unless told otherwise, but announces that it will stop.
        self.function, self.constants, self.options = function, constants, {"enable_fp_fusion": True, **options}
        self.specialised = compat.specialised(function) if compat.can_relaunch(function) else None
        self.compiled: dict[Any, compat.Compiled] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(Launch(self).run, (*grid, 1, 1)[:3])


kernel = functools.cache(Kernel)


class Launch:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._compiled: compat.Compiled | None = None

    def run(self, grid: tuple[int, ...], *args: Any) -> None:
        """`grid` has three sizes."""
        kernel, compiled = self._kernel, self._compiled
        if compiled is None:
            key = kernel.specialised and tuple(_describe(kernel.specialised(args), [compat.current_device()]))
            compiled = self._compiled = kernel.compiled.get(key)
            if compiled is None:
                compat.allow_compile_hooks()
                dispatched = kernel.function[grid](*args, *kernel.constants, **kernel.options)
                if key:
                    self._compiled = kernel.compiled[key] = compat.Compiled(dispatched, compat.current_device())
                return
        if compat.is_profiled():
            compiled.kernel[grid](*args, *kernel.constants)
        else:
            compiled.run(*grid, compiled.stream(), *compiled.preamble, *args, *kernel.constants)


def kind_of(number: int) -> int:
    """Triton compiles apart for 1, for multiples of 16 and for 64 bits. This tells those apart, and each alignment."""
    return 0 if number == 1 else math.gcd(number, 16) + (number >> 31 << 5)


def _describe(values: Any, key: list[Any]) -> list[Any]:
    """Adds to `key` all that Triton may build into the code about `values`."""
    for x in values:
        if x is None:
            key.append(None)
        elif (kind := type(x)) is int:
            key.append(kind_of(x))
        elif kind is float or kind is bool:
            key.append(kind)
        elif isinstance(x, tuple):
            _describe(x, key)
        elif kind is tl.constexpr:
            key.append((x.value,))
        elif isinstance(x, Tensor):
            key += x.dtype, x.data_ptr() % 16 == 0
        else:  # a TMA descriptor, whose layout follows from these
            key += x.base.dtype, *x.block_shape
    return key
