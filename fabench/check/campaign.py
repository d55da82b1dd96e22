"""The course of one check: what the kernel accepts, each feature alone inside that, then every pair of features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fabench.check.cases import FIRST_CALL, EdgeCase, case_of
from fabench.check.families import PROPERTIES, property_cases, single_cases
from fabench.check.features import FEATURES, Combination, features_of, kind_of, named_by
from fabench.check.findings import Checkup, Finding, Property
from fabench.check.forms import REQUIRED, Form, first_calls, limits_to_try
from fabench.check.pairs import PAIRS, Pairing, accepted_edits
from fabench.errors import FabenchError
from fabench.suite.case import Dtype

# Gives a finding for each case, in their order; fewer once the kernel cannot go on.
Examiner = Callable[[Sequence[EdgeCase]], list[Finding]]
_MOST_FAILED_FIRST_CALLS = 8
_MOST_FAILED_PAIRS = 6  # each takes several cases in a row to narrow down


@dataclass(frozen=True)
class Scope:
    ops: Sequence[str] = ("prefill",)
    dtypes: Sequence[Dtype] = ("fp16", "bf16")
    head_dims: Sequence[int] = ()  # none: the usual one, with a few cases of other widths
    full: bool = False
    only: str | None = None
    seed: int = 0
    skip: Sequence[Combination] = ()
    mask: str | None = None
    score: str | None = None

    def singles(self, base: EdgeCase, on_gpu: bool) -> list[EdgeCase]:
        """The cases of each feature alone."""
        level = {"full": self.full, "on_gpu": on_gpu, "other_widths": not self.head_dims}
        return [
            case
            for dtype in sorted(self.dtypes, key=lambda dtype: dtype != base.dtype)
            for case in single_cases(replace(base, dtype=dtype), **level, thin=dtype != base.dtype and not self.full)
        ]


class Campaign:
    """A case with a feature that the user skips counts as refused, but leaves no finding."""

    def __init__(self, scope: Scope, gpu: str | None, examine: Examiner) -> None:
        self._scope = scope
        self._gpu = gpu
        self._examiner = examine
        self._known: dict[EdgeCase, Finding | None] = {}
        self._findings: list[Finding] = []
        self._properties: list[Property] = []
        self._pairs = [0, 0]
        self._not_run = 0

    def run(self, kernel: str) -> Checkup:
        scope, forms, unreached = self._scope, [], []
        if scope.only and (named := case_of(scope.only)):
            self._findings += self._examine([replace(named, mask=scope.mask, score=scope.score)])
        else:
            for op in scope.ops:
                for head_dims in [[each] for each in scope.head_dims] or [[]]:
                    form, findings = self._check(op, head_dims)
                    self._findings += findings
                    forms += [form.describe()] if form else []
                    if scope.only is None and not any(map(_is_hard_and_right, findings)):
                        unreached.append(op)
        if not (self._findings or self._not_run):
            raise FabenchError(self._nothing_chosen())
        return Checkup(
            *(kernel, self._gpu, self._findings, self._properties, forms),
            skipped=[kind_of(each) for each in scope.skip],
            only=scope.only,
            pairs=(self._pairs[0], self._pairs[1]),
            not_run=self._not_run,
            unreached=list(dict.fromkeys(unreached)),
        )

    def discover(self, op: str, head_dims: Sequence[int] = ()) -> tuple[Form | None, list[Finding]]:
        """The first call that the kernel gets right, or else one that it does not refuse; and any failures."""
        tried: list[Finding] = []
        required = {"mask": self._scope.mask, "score": self._scope.score}
        for case in first_calls(op, self._scope.dtypes, head_dims):
            found = self._examine([replace(case, **required)])  # type: ignore[arg-type]
            wanted = [REQUIRED[name] for each in found for name in each.required if name in REQUIRED]
            if edits := {key: x for each in wanted for key, x in each.items() if key != "kv_dtype" or op != "prefill"}:
                required |= edits
                found = self._examine([replace(case, **required)])  # type: ignore[arg-type]
            tried += found
            failures = [each for each in tried if each.failed]
            # Under --only these failures are not listed, so a form that gives wrong answers must not be passed over.
            is_found = any(each.status == "ok" or (self._scope.only and each.status == "wrong") for each in found)
            if self._not_run or is_found or len(failures) >= _MOST_FAILED_FIRST_CALLS:
                break
        failures = [each for each in tried if each.failed]
        if (
            first := next((each for each in [*tried[-1:], *failures] if each.status == "ok" or each.failed), None)
        ) is None:
            return None, tried[:1]
        limits = []
        for limit in limits_to_try(first.case):
            lifted = self._examine([limit.lifted(first.case)])
            failures += [each for each in lifted if each.failed]
            limits += [limit] * all(map(_is_refusal, lifted))
        return Form(first.case, limits), failures

    def _check(self, op: str, head_dims: Sequence[int]) -> tuple[Form | None, list[Finding]]:
        form, first = self.discover(op, head_dims)
        if form is None:
            return None, first
        found = self._within(form, self._scope.singles(form.base, self._gpu is not None))
        if self._scope.only is not None:
            return form, _with_causes(found or first * bool(self._not_run), form.base)
        found = _with_causes([*found, *first], form.base)
        found += self._check_pairs(form, found)
        asked = self._within(form, property_cases(form.base, self._gpu is not None))
        self._properties += [_property(op, name, asked) for name in PROPERTIES if not form.base.operation.gradients]
        return form, _with_causes([*found, *(each for each in asked if each.failed)], form.base)

    def _within(self, form: Form, cases: Sequence[EdgeCase]) -> list[Finding]:
        """Each case; and where it is refused, the nearest one that the kernel is known to take."""
        only = self._scope.only or ""
        found = self._examine([case for case in cases if only in case.case_id])
        taken = {each.case for each in found if not _is_refusal(each)}
        nearest = dict.fromkeys(form.fitted(case) for case in cases if only in case.case_id and case not in taken)
        found += self._examine([case for case in nearest if case not in self._known])
        order = {kind: place for place, kind in enumerate(dict.fromkeys(case.kind for case in cases))}
        return sorted(found, key=lambda each: order[each.case.kind])

    def _check_pairs(self, form: Form, singles: Sequence[Finding]) -> list[Finding]:
        right = [each.case for each in singles if each.status == "ok"]
        faulty = {each.case.kind for each in singles if each.failed and not each.cause}
        refused = {each.case.kind for each in singles} - {case.kind for case in right}
        if faulty - FEATURES.keys() or faulty & features_of(form.base):  # which every case would fail through
            return []
        edits = {name: edit for name, edit in accepted_edits(form.base, right).items() if name not in faulty}
        banned = [frozenset([name]) for name in (faulty | refused) - features_of(form.base) - {"lengths"}]
        pairing = Pairing(
            form, edits, [*banned, *self._scope.skip, *[named_by("lengths")] * ("lengths" in faulty)], self._scope.full
        )
        found: list[Finding] = []
        while (
            not self._not_run and sum(each.failed for each in found) < _MOST_FAILED_PAIRS and (plan := pairing.plan())
        ):
            self._examine([case for chosen in plan for case in pairing.cases(chosen)])
            for chosen in filter(pairing.allows, plan):
                outcomes = self._examine(pairing.cases(chosen))
                if outcomes and all(each.status == "ok" for each in outcomes):
                    pairing.passed(chosen)
                    found += outcomes
                elif sum(each.failed for each in found) < _MOST_FAILED_PAIRS:
                    found += self._narrowed(pairing, chosen, outcomes)
        self._pairs = [self._pairs[0] + len(pairing.met), self._pairs[1] + len(pairing.possible)]
        return found

    def _narrowed(self, pairing: Pairing, chosen: Combination, outcomes: Sequence[Finding]) -> list[Finding]:
        """Drops each feature without which the case still fails, or is still refused, and bans those that are left."""
        is_alike = (lambda each: each.failed) if any(each.failed for each in outcomes) else _is_refusal
        finding = next(filter(is_alike, outcomes), None)
        added = set(chosen)
        untried = [name for name in FEATURES if name in chosen] if finding else []
        while untried:
            for smaller in pairing.without(chosen, untried.pop()):
                if found := next(filter(is_alike, self._examine(pairing.cases(smaller))), None):
                    untried += sorted(smaller - chosen - added)
                    added |= smaller - chosen
                    chosen, finding = smaller, found
                    break
        pairing.ban(chosen)
        if finding is None:
            return []
        # Its values follow from its shape alone, so under its new name it is the same case.
        return [replace(finding, case=replace(finding.case, kind=kind_of(chosen) or PAIRS))]

    def _examine(self, cases: Iterable[EdgeCase]) -> list[Finding]:
        cases = [case for case in dict.fromkeys(cases) if not self._skips(features_of(case) | named_by(case.kind))]
        if new := [case for case in cases if case not in self._known]:
            found = self._examiner(new)
            self._not_run += len(new) - len(found)
            self._known |= dict.fromkeys(new) | {each.case: each for each in found}
        findings = filter(None, map(self._known.get, cases))
        return [each for each in findings if not self._skips(_features(each))]

    def _skips(self, features: Combination) -> bool:
        return any(combination <= features for combination in self._scope.skip)

    def _nothing_chosen(self) -> str:
        scope = self._scope
        if scope.only is None:
            return "--skip leaves no case to check"
        example = scope.singles(first_calls(scope.ops[0], scope.dtypes, scope.head_dims)[0], False)[0].case_id
        left = " that --skip leaves" if scope.skip else ""
        return f"--only {scope.only!r} is in no case id{left}; they look like {example}"


def _is_refusal(finding: Finding) -> bool:
    return not (finding.status == "ok" or finding.failed)


def _is_hard_and_right(finding: Finding) -> bool:
    return finding.status == "ok" and finding.case.pattern != "normal"


def _features(finding: Finding) -> Combination:
    return features_of(finding.case) | named_by(finding.case.kind) | named_by("empty rows" * finding.has_empty_rows)


def _with_causes(findings: Sequence[Finding], base: EdgeCase) -> list[Finding]:
    """Charges a failure to another feature of its case, if that one also fails on a simpler case without its own."""
    shared = features_of(base) - {"lengths"}
    guilty: dict[str, Combination] = {}
    causes = {}
    for finding in sorted(
        (x for x in findings if x.failed), key=lambda x: (x.case.kind == FIRST_CALL, len(_features(x)))
    ):
        kind, features = finding.case.kind, _features(finding) - shared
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
