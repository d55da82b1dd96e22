"""Notices a kernel that replaces part of the clock or the checker in its process. It is no sandbox."""

import builtins
import copy
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fabench.contenders.patches import BORROWED, is_torchs_own

_ABSENT = object()


class Seal:
    """Take it once the harness is imported, and before any kernel is."""

    def __init__(self) -> None:
        modules = [module for name, module in sorted(sys.modules.items()) if _is_harness(name)]
        owners: list[Any] = [*modules, *(kind for module in modules for kind in _classes(module))]
        functions = [each for owner in owners for each in map(_function, vars(owner).values()) if each]
        used = {name for function in functions for name in _names(function.__code__)}
        places = [(owner, name) for owner in owners for name in vars(owner) if not name.startswith("__warning")]
        # A module's own name would hide the built-in one.
        self._hideable = [(module, (used & vars(builtins).keys()) - vars(module).keys()) for module in modules]
        places += [(torch.Tensor, name) for name in dir(torch.Tensor) if name.startswith("__")]
        places += [(owner, name) for owner in BORROWED for name in used if callable(getattr(owner, name, None))]
        self._entries = [(owner, vars(owner), name, vars(owner).get(name, _ABSENT)) for owner, name in places]
        self._codes = [(function, function.__code__) for function in functions]
        self._tables = [
            (owner, name, table, copy.copy(table))
            for owner, _, name, table in self._entries
            if name.isupper() and type(table) in (dict, list, set)
        ]

    def broken(self) -> str | None:
        """The name of something that is no longer what it was."""
        for owner, namespace, name, value in self._entries:
            if (now := namespace.get(name, _ABSENT)) is not value and not (owner in BORROWED and is_torchs_own(now)):
                return f"{owner.__name__}.{name}"
        for module, names in self._hideable:
            for name in module.__dict__.keys() & names:
                return f"{module.__name__}.{name}"
        for function, code in self._codes:
            if function.__code__ is not code:
                return function.__qualname__
        return next((f"{owner.__name__}.{name}" for owner, name, table, was in self._tables if table != was), None)


def _is_harness(module: str) -> bool:
    return module.startswith("fabench.")


def _classes(module: ModuleType) -> list[type]:
    kinds = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    return [kind for kind in kinds if not hasattr(kind, "__pydantic_fields__")]  # pydantic completes those lazily


def _function(value: Any) -> FunctionType | None:
    function = getattr(value, "fget", value) if isinstance(value, property) else value
    return function if isinstance(function, FunctionType) and _is_harness(function.__module__ or "") else None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
