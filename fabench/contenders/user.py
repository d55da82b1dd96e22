"""A user's kernel: the function that is timed, and the `plan` and `prepare` that come before it."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fabench.contenders.base import Contender, Settings
from fabench.contenders.patches import Patches
from fabench.functions import Function, Parameters, load_function
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.refusals import Lacking, Misuse, Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec, Suite

_NOT_USERS = ("fused_mqa", "torch")
_LSE_KEYWORDS = ("return_softmax_lse", "return_attn_probs", "return_lse")
_LENGTH_KEYWORDS = ("cache_seqlens", "cu_seqlens_q")
_CONSTANTS = (type(None), int, float, str, bytes, Enum, torch.dtype, torch.device)


def load_user_kernel(spec: KernelSpec, device: torch.device, suite: Suite) -> "UserKernel":
    patches = Patches()
    load = patches.around(load_function, loads=True)
    names = {role: getattr(spec, role) for role in ("call", "plan", "prepare")}
    functions = {role: load(name, suite.home_of(spec)) for role, name in names.items() if name}
    return UserKernel(spec, device, functions, patches)


class UserKernel(Contender):
    """`functions` has the `call`, and any `plan` and `prepare`, that `spec` names."""

    takes_mods = takes_chosen_keys = True

    def __init__(
        self, spec: KernelSpec, device: torch.device, functions: Mapping[str, Function], patches: Patches | None = None
    ) -> None:
        super().__init__(spec, device)
        self._functions = functions
        self._patches = patches
        self._parameters = {role: Parameters(function, 3) for role, function in functions.items()}
        self.interpreted = device.type == "cpu" and any(map(_uses_triton, functions.values()))
        before = [each for role, each in self._parameters.items() if role != "call"]
        self.reads_lengths = not any(each.takes(name) for each in before for name in _LENGTH_KEYWORDS)
        if spec.prepare and spec.precision == "fp8" and not self._parameters["prepare"].takes("cache_seqlens"):
            self.reads_unused_slots = "`prepare` does not take cache_seqlens, so its scales span the unused slots"

    def precision(self, case: Case) -> str:
        return self.spec.precision or case.dtype

    def preparation(self, case: Case) -> Literal["excluded"] | None:
        return "excluded" if self.spec.prepare else None

    def own(self, function: Function) -> Function:
        return self._patches.around(function) if self._patches else function

    def prepare(self, inputs: Inputs) -> Inputs:
        if untaken := [name for name in inputs.keywords if not any(p.takes(name) for p in self._parameters.values())]:
            takers = " or ".join(map(self._name, self._functions))
            raise Unsupported(f"the case needs {', '.join(untaken)}, which {takers} does not take")
        if not self.spec.prepare:
            return inputs
        own = replace(inputs.clone(), source=inputs)  # a copy, so that `prepare` may work in place
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)  # so that a random rotation repeats
            result = self._bound("prepare", own)(*own.qkv)
        if "extra_cache" in own.keywords:  # which stays as it was, whatever becomes of k
            own = replace(own, layout=own.layout | {"extra_cache": own.keywords["extra_cache"]})
        match result:
            case (Tensor() as q, Tensor() as k, Tensor() as v):
                return replace(own, q=q, k=k, v=v)
            case (Tensor() as q, Tensor() as k, Tensor() as v, dict() as keywords):
                self._refuse_objects(keywords)
                return replace(own, q=q, k=k, v=v, prepared=keywords)
        raise Misuse(f"{self.spec.prepare} must return (q, k, v) or (q, k, v, keywords)")

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        if not self.spec.plan:
            return None
        blank = (operands.source or operands).blank()
        function = self._bound("plan", blank)

        def plan() -> dict[str, Any]:
            if not isinstance(keywords := function(*blank.qkv), dict):
                raise Misuse(f"{self.spec.plan} must return a dict of keywords, not {type(keywords).__name__}")
            return keywords

        return plan

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        function = self._call(operands, settings)

        def call() -> Any:
            result = function()
            if not (isinstance(result, tuple | list) and result):
                return result
            self.gives_lse = len(result) > 1
            return result[0]

        return call

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        """Asks by the first keyword that the function names, or else takes; it may also return the LSE unasked."""
        parameters = self._parameters["call"]
        taken = sorted(filter(parameters.takes, _LSE_KEYWORDS), key=lambda name: name not in parameters.named)
        function = self._call(operands, settings, **dict.fromkeys(() if self.gives_lse else taken[:1], True))

        def call() -> Any:
            result = function()
            if not isinstance(result, tuple | list) or len(result) < 2 or result[1] is None:
                raise Unsupported("it returns no LSE")
            return result[0], result[1]

        return call

    def element_bytes(self, operands: Inputs) -> tuple[float, float, float]:
        """`prepare` may pack several values into a byte, or hand over an 8-bit cache among its keywords."""
        q, k, v = super().element_bytes(operands)
        if operands.case.operation.sparse and k == 1:  # a token's bytes include its scales
            return q, min(2, operands.k.shape[-1] / operands.case.head_dim), v
        k, v = (
            size / 2 if size == 1 and 2 * x.shape[-1] == width else size
            for size, x, width in ((k, operands.k, operands.case.head_dim), (v, operands.v, operands.case.v_dim))
        )
        if self.spec.prepare and self.spec.precision == "fp8" and operands.case.operation.cached:
            return q, min(k, 1), min(v, 1)
        return q, k, v

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return str(self.spec.call), spell(self.spec.args)

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError)

    def _call(self, operands: Inputs, settings: Settings, **more: bool) -> Call:
        given = {"plan": self.planned(operands, settings), "prepare": operands.prepared}
        for role, keywords in given.items():
            if untaken := [str(name) for name in keywords if not self._parameters["call"].takes(name)]:
                name = self._name("call")
                raise Misuse(f"{self._name(role)} returns {', '.join(untaken)}, which {name} does not take")
        return partial(self._bound("call", operands, given["plan"] | given["prepare"] | more), *operands.qkv)

    def _bound(self, role: str, inputs: Inputs, given: Mapping[str, Any] | None = None) -> Function:
        """One of the functions with the keywords that it names. An arg that no other names goes to the call."""
        parameters = self._parameters[role]
        keywords = {name: value for name, value in inputs.keywords.items() if parameters.takes(name)}
        keywords |= {name: mod for name, mod in inputs.bound_mods().items() if name in parameters.named}
        keywords |= given or {}
        named = {name for each in self._parameters.values() for name in each.named}
        for name, value in self.spec.args.items():
            if name in parameters.named or (role == "call" and name not in named):
                keywords[name] = value
        if missing := sorted(parameters.required - keywords.keys()):
            raise Lacking(f"{self._name(role)} requires {', '.join(missing)}, which the case does not have", missing)
        return self.own(partial(self._functions[role], **keywords))

    def _refuse_objects(self, keywords: dict[str, Any]) -> None:
        for name, value in keywords.items():
            for leaf in leaves_of(value):
                if type(leaf) not in (Tensor, torch.nn.Parameter) and not isinstance(leaf, _CONSTANTS):
                    raise Misuse(
                        f"{self.spec.prepare} returns a {type(leaf).__name__} in {name}. It may return only tensors "
                        "and constants, so that fabench can copy new inputs into them. Make anything else in a `plan`"
                    )

    def _name(self, role: str) -> str:
        return str(getattr(self.spec, role)).rpartition(":")[2]


def leaves_of(value: Any) -> Iterator[Any]:
    """What its lists, tuples and dicts hold."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item)
    else:
        yield value


def _uses_triton(function: Function) -> bool:
    """Whether its module holds a Triton kernel, or takes something from a module that does."""
    function = function.func if isinstance(function, partial) else function
    near = list(getattr(inspect.unwrap(function), "__globals__", {}).values())
    modules = {
        each for value in near if (each := inspect.getmodule(value)) and not each.__name__.startswith(_NOT_USERS)
    }
    values = [*near, *(value for module in modules for value in vars(module).values())]
    return any(type(value).__module__.startswith("triton.runtime") for value in values)
