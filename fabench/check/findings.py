"""What `fabench check` found, case by case and feature by feature. Never imports torch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fabench.check.cases import EdgeCase
from fabench.errors import Exit
from fabench.results import FAILING_STATUSES, Status

MULTIPLE = 4  # of PyTorch's own error


@dataclass(frozen=True)
class Finding:
    case: EdgeCase
    status: Status
    reason: str | None = None  # of an `ok` one, a remark
    share_of_bound: float | None = None
    required: tuple[str, ...] = ()  # keywords that the kernel requires and the case lacks
    has_empty_rows: bool = False  # under the user's own mask
    same_bits: bool | None = None  # the answer, where the case asks about a property
    cause: str | None = None  # another feature of the case, which fails without this one too

    @property
    def failed(self) -> bool:
        return self.status in FAILING_STATUSES

    @property
    def refused(self) -> bool:
        return not (self.status == "ok" or self.failed)


@dataclass(frozen=True)
class FeatureFindings:
    """Those of one op and kind, the smallest case first."""

    op: str
    kind: str
    findings: Sequence[Finding]

    @property
    def failure(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.failed and not finding.cause), None)

    @property
    def passed(self) -> int:
        return sum(finding.status == "ok" for finding in self.findings)

    @property
    def status(self) -> str:
        """That of its smallest failure; else `ok`, `partly` where some cases say nothing of it, or why none does."""
        if self.failure:
            return self.failure.status
        if self.passed:
            return "ok" if self.passed == len(self.findings) else "partly"
        return "untested" if any(finding.cause for finding in self.findings) else self.findings[0].status

    @property
    def remark(self) -> str | None:
        if causes := dict.fromkeys(finding.cause for finding in self.findings if finding.cause):
            return f"some of its cases fail through {', '.join(causes)}"
        return next((each.reason for each in self.findings if each.reason and not each.failed), None)


@dataclass(frozen=True)
class Property:
    """Whether a request's bits stay the same when something else changes. It fails nothing either way."""

    op: str
    name: str
    holds: bool | None  # None where the kernel refuses the calls that would tell
    detail: str | None = None


@dataclass(frozen=True)
class Checkup:
    kernel: str  # as typed
    gpu: str | None
    findings: Sequence[Finding]
    properties: Sequence[Property] = ()
    forms: Sequence[str] = ()  # for each op, the calls that the kernel accepts
    skipped: Sequence[str] = ()  # features that the user left out
    only: str | None = None
    pairs: tuple[int, int] = (0, 0)  # of features that are right alone: how many are right together, out of how many
    not_run: int = 0  # cases that were left once the kernel had hung, or ended its process too often
    unreached: Sequence[str] = ()  # ops of which no hard case ran

    @cached_property
    def features(self) -> list[FeatureFindings]:
        groups = defaultdict(list)
        for finding in self.findings:
            groups[finding.case.op, finding.case.kind].append(finding)
        return [FeatureFindings(*key, sorted(found, key=lambda each: each.case.size)) for key, found in groups.items()]

    @property
    def statuses(self) -> Counter[str]:
        return Counter(finding.status for finding in self.findings)

    @property
    def exit_code(self) -> Exit:
        if any(finding.failed for finding in self.findings):
            return Exit.FAILED
        return Exit.OK if self.statuses["ok"] and not (self.unreached or self.not_run) else Exit.COULD_NOT_RUN
