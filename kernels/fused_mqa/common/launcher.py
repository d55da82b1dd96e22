"""Launches kernels without Triton's dispatch, which takes longer than a short kernel runs.

    kernel(function, *constants, **options)[grid](*arguments)

A `Launch` picks its compiled code at its first call, from the arguments themselves. One that is kept skips that too, so
later calls must bring tensors of the same types and alignments, and integers of the same `kind_of`.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl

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

    def key(self, arguments: tuple[Any, ...]) -> Any:
        """What picks the code for these arguments. None where only Triton can tell."""
        return self.specialised and tuple(_describe(self.specialised(arguments), [compat.current_device()]))

    def compile(self, arguments: tuple[Any, ...]) -> None:
        """Also loads the code, and launches nothing."""
        compat.allow_compile_hooks()
        code = self.function.run(*arguments, *self.constants, grid=(1,), warmup=True, **self.options)
        if key := self.key(arguments):
            self.compiled[key] = compat.Compiled(code, compat.current_device())

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(Launch(self).run, (*grid, 1, 1)[:3])


_kernels: dict[Any, Kernel] = {}


def kernel(function: Any, *constants: Any, **options: Any) -> Kernel:
    key = function.fn, constants, *options.items()  # the hash of `function` itself changes when its key is pinned
    return _kernels.get(key) or _kernels.setdefault(key, Kernel(function, *constants, **options))


class Recorded(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


class _Thread(threading.local):
    recorded: list[Recorded] | None = None
    """See `recording`."""


thread = _Thread()


class Launch:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._compiled: compat.Compiled | None = None

    def run(self, grid: tuple[int, ...], *args: Any) -> None:
        """`grid` has three sizes."""
        kernel, compiled = self._kernel, self._compiled
        if thread.recorded is not None:
            thread.recorded.append(Recorded(kernel, grid, args))
            return
        if compiled is None:
            key = kernel.key(args)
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
        elif hasattr(x, "data_ptr"):
            key += x.dtype, x.data_ptr() % 16 == 0
        else:  # a TMA descriptor, whose layout follows from these
            key += x.base.dtype, *x.block_shape
    return key
