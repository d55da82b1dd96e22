"""A function that the suite names with `call:`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from fabench.contenders.base import Contender, Settings
from fabench.errors import unknown_name
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.refusals import Misnamed, Unavailable, Unsupported
from fabench.results import spell
from fabench.revisions.imports import relocated
from fabench.suite import Case, KernelSpec, Suite

_NOT_USERS = ("fused_mqa", "torch")
_LSE_KEYWORDS = ("return_softmax_lse", "return_attn_probs")


class UserKernel(Contender):
    reads_lengths = True

    def __init__(self, spec: KernelSpec, device: torch.device, suite: Suite) -> None:
        super().__init__(spec, device)
        self._function = _load(str(spec.call), suite.home_of(spec))
        self._name = str(spec.call).rpartition(":")[2]
        self._prepare = _load(spec.prepare, suite.home_of(spec)) if spec.prepare else None
        self.interpreted = device.type == "cpu" and _uses_triton(self._function)
        if self._prepare and spec.precision == "fp8":
            self.reads_unused_slots = "`prepare` is not told the lengths, so its scales span the unused slots"

    def precision(self, case: Case) -> str:
        return self.spec.precision or case.dtype

    def preparation(self, case: Case) -> Literal["excluded"] | None:
        return "excluded" if self._prepare else None

    def prepare(self, inputs: Inputs) -> Inputs:
        if self._prepare is None:
            return inputs
        own = inputs.clone()  # so that `prepare` may work in place
        match self._prepare(*own.qkv):
            case (Tensor() as q, Tensor() as k, Tensor() as v):
                return replace(own, q=q, k=k, v=v)
            case (Tensor() as q, Tensor() as k, Tensor() as v, dict() as keywords):
                return replace(own, q=q, k=k, v=v, layout=own.layout | keywords)
        raise TypeError(f"{self.spec.prepare} must return (q, k, v) or (q, k, v, keywords)")

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        function = self._bound(operands)

        def call() -> Any:
            result = function()
            if not (isinstance(result, tuple | list) and result):
                return result
            self.gives_lse = len(result) > 1
            return result[0]

        return call

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        """Asks by the first of FA3's two keywords that the function takes; it may also return the LSE unasked."""
        taken = [] if self.gives_lse else [name for name in _LSE_KEYWORDS if not _not_taken(self._function, [name])]
        function = self._bound(operands, **dict.fromkeys(taken[:1], True))

        def call() -> Any:
            result = function()
            if not isinstance(result, tuple | list) or len(result) < 2 or result[1] is None:
                raise Unsupported("it returns no LSE")
            return result[0], result[1]

        return call

    def element_bytes(self, operands: Inputs) -> tuple[float, float, float]:
        """`prepare` may pack several values into a byte, or hand over an 8-bit cache in an object of its own."""
        q, k, v = super().element_bytes(operands)
        k, v = (
            size / 2 if size == 1 and 2 * x.shape[-1] == width else size
            for size, x, width in ((k, operands.k, operands.case.head_dim), (v, operands.v, operands.case.v_dim))
        )
        if self._prepare and self.spec.precision == "fp8" and operands.case.operation.cached:
            return q, min(k, 1), min(v, 1)
        return q, k, v

    def _bound(self, operands: Inputs, **more: bool) -> Call:
        if missing := _not_taken(self._function, list(operands.keywords)):
            raise Unsupported(f"the case needs {', '.join(missing)}, which {self._name} does not take")
        return partial(self._function, *operands.qkv, **operands.keywords | self.spec.args | more)

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return str(self.spec.call), spell(self.spec.args)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError)


def _not_taken(function: Callable[..., Any], keywords: list[str]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # a compiled function may not say
        return []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    return [name for name in keywords if name not in parameters]


def _uses_triton(function: Callable[..., Any]) -> bool:
    """Whether its module holds a Triton kernel, or takes something from a module that does."""
    near = list(getattr(inspect.unwrap(function), "__globals__", {}).values())
    modules = {
        each for value in near if (each := inspect.getmodule(value)) and not each.__name__.startswith(_NOT_USERS)
    }
    values = [*near, *(value for module in modules for value in vars(module).values())]
    return any(type(value).__module__.startswith("triton.runtime") for value in values)


def _load(target: str, home: Path) -> Callable[..., Any]:
    """`target` is `file.py:function` or `package.module:function`."""
    place, _, name = target.rpartition(":")
    try:
        if place.endswith(".py"):
            module = _import_file(place, relocated((home / Path(place).expanduser()).resolve()))
        else:
            _search_too(relocated(home), relocated(Path.cwd()))
            module = importlib.import_module(place)
    except ImportError as error:
        # A package that is not installed is this machine's lack; a module that an installed one lacks is a slip.
        slip = (
            isinstance(error, ModuleNotFoundError)
            and "." in (error.name or "")
            and f"{place}.".startswith(f"{error.name}.")
        )
        if slip:
            raise Misnamed(f"{target}: there is no module {error.name}") from None
        raise Unavailable(f"cannot import {place}: {error}. Install it where fabench is installed.") from None
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise Misnamed(f"{place}: {unknown_name('function', name, functions)}") from None
    if not callable(function):
        raise Misnamed(f"{target} is not a function")
    return function


def _import_file(typed: str, path: Path) -> ModuleType:
    # Two files of one name, or one named like an installed package, must stay apart.
    name = f"fabench_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise Misnamed(f"{typed} does not exist. A suite names files from its own folder, and a flag from here.")
        _search_too(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_too(*folders: Path) -> None:
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
