"""What one check covers, and the findings that it has so far."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fabench.check.cases import EdgeCase
from fabench.check.families import single_cases
from fabench.check.features import Combination, features_of, named_by
from fabench.check.findings import Finding
from fabench.suite.case import Dtype

# Gives a finding for each case, in their order; fewer once the kernel cannot go on.
Examiner = Callable[[Sequence[EdgeCase]], list[Finding]]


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

    @property
    def starts(self) -> list[tuple[str, list[int]]]:
        """Each op with each width that was asked for, or with none."""
        return [(op, widths) for op in self.ops for widths in [[each] for each in self.head_dims] or [[]]]

    def singles(self, base: EdgeCase, on_gpu: bool) -> list[EdgeCase]:
        """The cases of each feature alone."""
        level = {"full": self.full, "on_gpu": on_gpu, "other_widths": not self.head_dims}
        return [
            case
            for dtype in sorted(self.dtypes, key=lambda dtype: dtype != base.dtype)
            for case in single_cases(replace(base, dtype=dtype), **level, thin=dtype != base.dtype and not self.full)
        ]

    def skips(self, subject: EdgeCase | Finding) -> bool:
        return any(combination <= features_in(subject) for combination in self.skip)


class Examinations:
    """Runs no case twice. One with a feature that the user skips gives no finding, and so counts as refused."""

    def __init__(self, scope: Scope, examiner: Examiner) -> None:
        self.scope = scope
        self._examiner = examiner
        self.known: dict[EdgeCase, Finding | None] = {}
        self.not_run = 0  # since the kernel hung, or kept ending its process

    def of(self, cases: Iterable[EdgeCase]) -> list[Finding]:
        cases = [case for case in dict.fromkeys(cases) if not self.scope.skips(case)]
        if new := [case for case in cases if case not in self.known]:
            found = self._examiner(new)
            self.not_run += len(new) - len(found)
            self.known |= dict.fromkeys(new) | {each.case: each for each in found if not self.scope.skips(each)}
        return list(filter(None, map(self.known.get, cases)))


def features_in(subject: EdgeCase | Finding) -> Combination:
    if isinstance(subject, Finding):
        return features_in(subject.case) | ({"empty rows"} if subject.has_empty_rows else set())
    return features_of(subject) | named_by(subject.kind)
