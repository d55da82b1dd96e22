"""The first step of a check: trying plain calls until the kernel takes one, and then its limits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fabench.catalogue import OPS
from fabench.check.findings import Finding
from fabench.check.forms import Form, first_calls, limits_to_try
from fabench.check.scope import Examinations

_MOST_FAILURES = 8
# What a case gets when a kernel requires that keyword.
_REQUIRED: dict[str, dict[str, Any]] = {
    "softmax_scale": {"softmax_scale": 0.1},
    "softcap": {"softcap": 50.0},
    "window_size": {"window": 2**20},
    "attention_chunk": {"attention_chunk": 2**20},
    "sinks": {"sinks": True},
}
_REQUIRED_OF_A_CACHE = {name: {"kv_dtype": "e4m3"} for name in ("k_descale", "v_descale")}


def discover(examinations: Examinations, op: str, head_dims: Sequence[int] = ()) -> tuple[Form | None, list[Finding]]:
    """The form of the first call that is right, or else of the first that fails; and every failure on the way.

    If the kernel refuses them all, there is no form, and the finding is the first refusal.
    """
    tried, failures, right = [], [], None
    for finding in _first_findings(examinations, op, head_dims):
        tried.append(finding)
        failures += [finding] * finding.failed
        # Under --only these failures are not listed, so a form that gives wrong answers must not be passed over.
        if finding.status == "ok" or (examinations.scope.only and finding.status == "wrong"):
            right = finding
        if right or len(failures) == _MOST_FAILURES:
            break
    if not (right or failures):
        return None, tried[:1]
    base, limits = (right or failures[0]).case, []
    for limit in limits_to_try(base):
        lifted = examinations.of([limit.lifted(base)])
        failures += [each for each in lifted if each.failed]
        if all(each.refused for each in lifted):
            limits.append(limit)
    return Form(base, limits), failures


def _first_findings(examinations: Examinations, op: str, head_dims: Sequence[int]) -> Iterator[Finding]:
    scope, edits = examinations.scope, _REQUIRED | (_REQUIRED_OF_A_CACHE if OPS[op].cached else {})
    fields: dict[str, Any] = {"mask": scope.mask, "score": scope.score}
    for case in first_calls(op, scope.dtypes, head_dims):
        found = examinations.of([replace(case, **fields)])
        # Once for each of the kernel's functions, which may each require some.
        while found and any(edits.get(name, {}).items() - fields.items() for name in found[0].required):
            fields |= {key: value for name in found[0].required for key, value in edits.get(name, {}).items()}
            found = examinations.of([replace(case, **fields)])
        if examinations.not_run:
            return
        yield from found
