"""What a kernel's imports replace in PyTorch or Python, as importing vLLM replaces `torch.cuda.set_stream`.

Such a patch holds only while the kernel's own code runs, so the harness times and checks with the originals.
"""

import builtins
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch

_CLOCKS = (time, torch.cuda.Event)
# The harness calls functions of these by name.
BORROWED = (*_CLOCKS, builtins, math, statistics, torch, torch.Tensor, torch.linalg, torch.cuda, torch.cuda.CUDAGraph)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any  # None where a class inherited it
    replacement: Any

    def undo(self) -> None:
        if self.original is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)


_patches: dict[tuple[Any, str], _Patch] = {}  # of this process, which imports each module once


class Patches:
    """Make it before the kernel is loaded."""

    def __init__(self) -> None:
        self._before = {owner: dict(vars(owner)) for owner in BORROWED}
        self._modules = len(sys.modules)

    def around(self, function: Callable[..., Any], loads: bool = False) -> Callable[..., Any]:
        """The kernel's `function`, with its patches in place. No call has a reason to replace a clock."""
        owners = [owner for owner in BORROWED if loads or owner not in _CLOCKS]

        def patched(*arguments: Any, **keywords: Any) -> Any:
            for patch in _patches.values():
                setattr(patch.owner, patch.name, patch.replacement)
            try:
                return function(*arguments, **keywords)
            finally:
                if len(sys.modules) != self._modules:
                    self._collect(owners)
                for patch in _patches.values():
                    patch.undo()

        return patched

    def _collect(self, owners: Sequence[Any]) -> None:
        self._modules = len(sys.modules)
        for owner in owners:
            before, bases = self._before[owner], getattr(owner, "__mro__", ())[1:]
            for name, now in list(vars(owner).items()):
                existed = callable(before.get(name)) or any(callable(getattr(base, name, None)) for base in bases)
                if existed and now is not before.get(name) and not is_torchs_own(now):
                    _patches[owner, name] = _Patch(owner, name, before.get(name), now)


def is_torchs_own(replacement: Any) -> bool:
    """`torch.compile` wraps a few of PyTorch's functions when it is first used."""
    return isinstance(replacement, FunctionType) and replacement.__code__.co_filename.startswith(_TORCH_FOLDER)
