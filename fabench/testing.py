"""`fabench check` inside a kernel's own tests, in the test's process.

def test_attend():
    assert_right(attend, op="decode")

@pytest.mark.parametrize("case", cases(op="decode"), ids=str)
def test_each_case(case):
    assert_right(attend, case=case)
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import cache
from typing import Any, get_args
from unittest import SkipTest

import torch

from fabench.catalogue.ops import ATTENTION_OPS
from fabench.check.campaign import Campaign
from fabench.check.cases import EdgeCase
from fabench.check.discovery import discover
from fabench.check.examine import examine
from fabench.check.features import FEATURES, named_by, read_combinations
from fabench.check.findings import Checkup, Finding
from fabench.check.forms import Form, first_calls
from fabench.check.pairs import Pairing, accepted_edits
from fabench.check.scope import Examinations, Examiner, Scope
from fabench.contenders import Contender
from fabench.contenders.backward import Backward
from fabench.contenders.user import UserKernel
from fabench.errors import Exit, FabenchError, unknown_name
from fabench.functions import Function
from fabench.inputs.mods import Mod, Mods
from fabench.measure.replay import CaptureError
from fabench.report.checkup import headline
from fabench.suite import KernelSpec
from fabench.suite.case import DTYPE_ALIASES, Dtype
from fabench.suite.model import Precision

__all__ = ["assert_right", "cases"]

_forms: dict[tuple[Any, ...], Form | None] = {}  # so that one kernel's cases need not each find out what it accepts


def cases(
    op: str | Sequence[str] = "prefill",
    *,
    dtype: Any = (),
    head_dim: int | Sequence[int] = (),
    full: bool = False,
    only: str | None = None,
    skip: str | Sequence[str] = (),
    device: str | torch.device | None = None,
) -> list[EdgeCase]:
    """The cases of each feature alone, and those in which every two meet. `str` of one is its id."""
    scope, on_gpu, found = _scope(op, dtype, head_dim, full, only, skip), _device(device).type == "cuda", []
    for each, head_dims in scope.starts:
        base = first_calls(each, scope.dtypes, head_dims)[0]
        singles = scope.singles(base, on_gpu)
        pairing = Pairing(Form(base), accepted_edits(base, singles), scope.skip, full)
        found += [*singles, *(case for chosen in pairing.plan() for case in pairing.cases(chosen))]
    return [case for case in found if (only or "") in case.case_id and not scope.skips(case)]


def assert_right(
    function: Function,
    op: str | Sequence[str] = "prefill",
    *,
    case: EdgeCase | None = None,
    plan: Function | None = None,
    prepare: Function | None = None,
    mask: Function | None = None,
    score: Function | None = None,
    precision: str | None = None,
    dtype: Any = (),
    head_dim: int | Sequence[int] = (),
    full: bool = False,
    only: str | None = None,
    skip: str | Sequence[str] = (),
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Checkup:
    """Raises `AssertionError` with the smallest case that fails, or if the kernel refuses every hard case.

    The keywords are the flags of `fabench check`, with functions in place of their names. Given one of `cases`, it
    checks that alone, in a form that the kernel accepts, and skips the test if there is none.
    """
    __tracebackhide__ = True
    if case and (dtype or head_dim or full or only):
        raise FabenchError("dtype, head_dim, full and only choose cases, so with a case they belong in cases()")
    scope = replace(_scope(op, dtype, head_dim, full, only, skip), seed=seed)
    on, name = _device(device), _name(function)
    roles = {role: each for role, each in (("call", function), ("plan", plan), ("prepare", prepare)) if each}
    precision = precision and _choice("precision", precision, get_args(Precision))
    spec = KernelSpec.model_validate({"name": name, "precision": precision} | {r: _name(f) for r, f in roles.items()})
    mods = Mods(*(each and Mod(kind, each, _name(each)) for kind, each in (("mask", mask), ("score", score))))

    def contender(edge: EdgeCase) -> Contender:
        kernel = UserKernel(spec, on, roles)
        return Backward(kernel) if edge.operation.gradients else kernel

    def run(edges: Sequence[EdgeCase]) -> list[Finding]:
        return [examine(contender(edge), edge, seed, mods) for edge in edges]

    gpu = torch.cuda.get_device_name(on) if on.type == "cuda" else None
    with _as_in_a_worker(on):
        if case is None:
            checkup = Campaign(scope, gpu, run).run(name)
        else:
            key = *roles.values(), mask, score, precision, on, case.op, case.dtype, *scope.skip
            checkup = Checkup(name, gpu, _one_case(case, scope, run, key))
    failures = [each for each in checkup.findings if each.failed and not each.cause]
    if failure := min(failures, key=lambda each: each.case.size, default=None):
        kinds = dict.fromkeys(each.case.kind for each in failures)
        others = f"\nFeatures that fail: {', '.join(kinds)}" if len(kinds) > 1 else ""
        raise AssertionError(f"{name}, on {failure.case.case_id}\n{failure.status}: {failure.reason}{others}")
    if checkup.exit_code != Exit.OK:
        reason = next((each.reason for each in checkup.findings if each.status != "ok"), "skipped")
        raise SkipTest(str(reason)) if case and checkup.findings else AssertionError(f"{headline(checkup)}\n{reason}")
    return checkup


def _one_case(case: EdgeCase, scope: Scope, examiner: Examiner, key: tuple[Any, ...]) -> list[Finding]:
    examinations = Examinations(replace(scope, dtypes=[case.dtype]), examiner)
    if not (found := examinations.of([case])):
        raise SkipTest("a feature of this case is skipped")
    if not found[0].refused:
        return found
    if key not in _forms:
        _forms[key] = discover(examinations, case.op)[0]
    if (form := _forms[key]) is None:
        return found
    return examinations.of([form.fitted(_rebased(case, form.base))]) or found


def _rebased(case: EdgeCase, base: EdgeCase) -> EdgeCase:
    """With the fields of the kernel's own first call, wherever the case has the usual one's and does not test them."""
    usual = _usual_first_call(case.op)
    own = {"lengths", "dtype", *(key for name in named_by(case.kind) for key in FEATURES[name].edit)}
    keys = [each.name for each in fields(case) if each.name not in own]
    return replace(case, **{key: getattr(base, key) for key in keys if getattr(case, key) == getattr(usual, key)})


@cache
def _usual_first_call(op: str) -> EdgeCase:
    return first_calls(op, Scope.dtypes)[0]


@contextmanager
def _as_in_a_worker(device: torch.device) -> Iterator[None]:
    """No graph can be captured on the default stream."""
    try:
        with torch.no_grad(), torch.cuda.stream(_stream(device)) if device.type == "cuda" else nullcontext():
            yield
    except CaptureError as error:
        raise AssertionError(f'no CUDA graph can hold the kernel: {error}. Pass skip="graphs"') from error


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _scope(op: Any, dtype: Any, head_dim: Any, full: bool, only: str | None, skip: Any) -> Scope:
    def listed(value: Any) -> list[Any]:
        return list(dict.fromkeys(value)) if isinstance(value, list | tuple | set) else [value]

    ops = [_choice("op", each, ATTENTION_OPS) for each in listed(op)]
    dtypes = [_choice("dtype", each, get_args(Dtype)) for each in listed(dtype)]
    return Scope(ops, dtypes or Scope.dtypes, listed(head_dim), full, only, skip=read_combinations(listed(skip)))


def _choice(what: str, value: Any, choices: Sequence[str]) -> Any:
    if (name := DTYPE_ALIASES.get(str(value), str(value))) not in choices:
        raise FabenchError(unknown_name(what, value, choices))
    return name


def _device(device: str | torch.device | None) -> torch.device:
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return torch.device("cuda", torch.cuda.current_device()) if chosen == torch.device("cuda") else chosen


def _name(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)
