"""The last step of a check: running the pairs of features, and narrowing down each case that fails or is refused."""

from collections.abc import Sequence
from dataclasses import replace

from fabench.check.features import FEATURES, Combination, features_of, kind_of
from fabench.check.findings import Finding
from fabench.check.forms import Form
from fabench.check.pairs import PAIRS, Pairing, accepted_edits
from fabench.check.scope import Examinations

_MOST_FAILURES = 6  # each takes several cases in a row to narrow down


def search_pairs(examinations: Examinations, form: Form, singles: Sequence[Finding]) -> tuple[list[Finding], Pairing]:
    """Among the features that were right in `singles`."""
    pairing, found, before = _pairing(examinations, form, singles), list[Finding](), set(examinations.known)

    def goes_on() -> bool:
        return not examinations.not_run and sum(each.failed for each in found) < _MOST_FAILURES

    while goes_on() and (plan := pairing.plan()):
        examinations.of([case for chosen in plan for case in pairing.cases(chosen)])  # side by side
        for chosen in filter(pairing.allows, plan):
            outcomes = examinations.of(pairing.cases(chosen))
            if outcomes and all(each.status == "ok" for each in outcomes):
                pairing.passed(chosen)
                found += outcomes
            elif goes_on():
                found += _narrowed(examinations, pairing, chosen, outcomes)
    if not any(each.failed for each in found):  # one that was met only on the way to a refusal counts too
        found += [each for case, each in examinations.known.items() if each and each.failed and case not in before][:1]
    return found, pairing


def _pairing(examinations: Examinations, form: Form, singles: Sequence[Finding]) -> Pairing:
    scope, everywhere = examinations.scope, features_of(form.base)
    right = [each.case for each in singles if each.status == "ok"]
    faulty = {each.case.kind for each in singles if each.failed and not each.cause}
    if faulty - FEATURES.keys() or faulty & everywhere:  # which every case would fail through
        return Pairing(form, {}, [], scope.full)
    # Where only some lengths are refused, the form's limits see to that.
    refused = {each.case.kind for each in singles} - {case.kind for case in right} - {"lengths"}
    edits = {name: edit for name, edit in accepted_edits(form.base, right).items() if name not in faulty}
    banned = [frozenset([name]) for name in (faulty | refused) - everywhere]
    return Pairing(form, edits, [*banned, *scope.skip], scope.full)


def _narrowed(
    examinations: Examinations, pairing: Pairing, chosen: Combination, outcomes: Sequence[Finding]
) -> list[Finding]:
    """Drops each feature without which the case still fails, or is still refused, and bans those that are left."""
    has_failed = any(each.failed for each in outcomes)

    def alike(findings: Sequence[Finding]) -> Finding | None:
        return next((each for each in findings if (each.failed if has_failed else each.refused)), None)

    if (finding := alike(outcomes)) is None:
        pairing.ban(chosen)
        return []
    untried, seen = [name for name in FEATURES if name in chosen], set(chosen)
    while untried:
        for smaller in pairing.without(chosen, untried.pop()):
            if found := alike(examinations.of(pairing.cases(smaller))):
                untried += sorted(smaller - seen)
                chosen, finding, seen = smaller, found, seen | smaller
                break
    pairing.ban(chosen)
    # Its values follow from its shape alone, so under its new name it is the same case.
    return [replace(finding, case=replace(finding.case, kind=kind_of(chosen) or PAIRS))]
