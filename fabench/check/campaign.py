"""The course of one check: what the kernel accepts, each feature alone inside that, then every pair of features."""

from collections.abc import Sequence
from dataclasses import replace

from fabench.check.cases import FIRST_CALL, EdgeCase, case_of
from fabench.check.discovery import discover
from fabench.check.families import PROPERTIES, property_cases
from fabench.check.features import Combination, features_of, kind_of
from fabench.check.findings import Checkup, Finding, Property
from fabench.check.forms import Form, first_calls
from fabench.check.pair_search import search_pairs
from fabench.check.pairs import Pairing
from fabench.check.scope import Examinations, Examiner, Scope, features_in
from fabench.errors import FabenchError


class Campaign:
    def __init__(self, scope: Scope, gpu: str | None, examiner: Examiner) -> None:
        self._scope = scope
        self._gpu = gpu
        self._examinations = Examinations(scope, examiner)
        self._forms: list[Form] = []
        self._pairings: list[Pairing] = []
        self._properties: list[Property] = []

    def run(self, kernel: str) -> Checkup:
        scope, findings, unreached = self._scope, [], []
        if scope.only and (named := case_of(scope.only)):
            findings = self._examinations.of([replace(named, mask=scope.mask, score=scope.score)])
        else:
            for op, head_dims in scope.starts:
                findings += (found := self._check(op, head_dims))
                if scope.only is None and not any(x.status == "ok" and x.case.pattern != "normal" for x in found):
                    unreached.append(op)
        if not (findings or self._examinations.not_run):
            raise FabenchError(self._nothing_chosen())
        return Checkup(
            *(kernel, self._gpu, findings, self._properties),
            forms=[form.describe() for form in self._forms],
            skipped=[kind_of(each) for each in scope.skip],
            only=scope.only,
            pairs=(sum(len(x.met) for x in self._pairings), sum(len(x.possible) for x in self._pairings)),
            not_run=self._examinations.not_run,
            unreached=list(dict.fromkeys(unreached)),
        )

    def _check(self, op: str, head_dims: Sequence[int]) -> list[Finding]:
        form, first = discover(self._examinations, op, head_dims)
        if form is None:
            return first
        self._forms.append(form)
        found = self._within(form, self._scope.singles(form.base, self._gpu is not None))
        if self._scope.only is not None:
            return _with_causes(found, form.base) or (first if self._examinations.not_run else [])
        found = _with_causes([*found, *first], form.base)
        together, pairing = search_pairs(self._examinations, form, found)
        self._pairings.append(pairing)
        asked = self._within(form, property_cases(form.base, self._gpu is not None))
        self._properties += [_property(op, name, asked) for name in PROPERTIES if not form.base.operation.gradients]
        return _with_causes([*found, *together, *(each for each in asked if each.failed)], form.base)

    def _within(self, form: Form, cases: Sequence[EdgeCase]) -> list[Finding]:
        """Each case; and where it is refused, the nearest one that the kernel is known to take."""
        cases = [case for case in cases if (self._scope.only or "") in case.case_id]
        found = self._examinations.of(cases)
        taken = {each.case for each in found if not each.refused}
        nearest = [form.fitted(case) for case in cases if case not in taken]
        found += self._examinations.of(case for case in nearest if case not in self._examinations.known)
        order = {kind: place for place, kind in enumerate(dict.fromkeys(case.kind for case in cases))}
        return sorted(found, key=lambda each: order[each.case.kind])

    def _nothing_chosen(self) -> str:
        scope = self._scope
        if scope.only is None:
            return "--skip leaves no case to check"
        example = scope.singles(first_calls(scope.ops[0], scope.dtypes, scope.head_dims)[0], False)[0].case_id
        left = " that --skip leaves" if scope.skip else ""
        return f"--only {scope.only!r} is in no case id{left}; they look like {example}"


def _with_causes(findings: Sequence[Finding], base: EdgeCase) -> list[Finding]:
    """Charges a failure to another feature of its case, if that one also fails on a simpler case without its own."""
    everywhere, failures = features_of(base), [finding for finding in findings if finding.failed]
    guilty: dict[str, Combination] = {}
    causes = {}
    for finding in sorted(failures, key=lambda each: (each.case.kind == FIRST_CALL, len(features_in(each)))):
        kind, features = finding.case.kind, features_in(finding) - everywhere
        others = (name for name, theirs in guilty.items() if name in features and kind not in theirs)
        if kind not in guilty and (cause := next(others, None)):
            causes[finding.case] = cause
        else:
            guilty.setdefault(kind, features)
    return [replace(finding, cause=causes.get(finding.case)) for finding in findings]


def _property(op: str, name: str, asked: Sequence[Finding]) -> Property:
    own = [finding for finding in asked if finding.case.kind == name]
    answers = [finding for finding in own if finding.same_bits is not None]
    telling = next((each for each in answers if not each.same_bits), None) or next(iter(answers or own), None)
    return Property(op, name, telling.same_bits, telling.reason) if telling else Property(op, name, None, "skipped")
