"""What `fabench check` says: on a terminal, as JSON, and in a folder."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from fabench.check.findings import MULTIPLE, Checkup, Feature, Finding
from fabench.errors import Exit
from fabench.report.document import Cell, Column, Document, Section, Table, Tone, shortened
from fabench.report.junit import Check
from fabench.verdict.wording import count

_TONES: dict[str, Tone] = {"ok": "good", "wrong": "bad", "crashed": "bad", "timeout": "bad"}
_VERDICTS = {Exit.OK: "PASSED", Exit.FAILED: "FAILED", Exit.COULD_NOT_RUN: "NO CASE COULD RUN"}


class CheckupReport:
    """`command` is the check as it was typed, less `--op` and `--only`."""

    def __init__(self, checkup: Checkup, command: Sequence[str]) -> None:
        self._checkup = checkup
        self._command = command
        self._features = checkup.features

    @property
    def headline(self) -> str:
        statuses = self._checkup.statuses
        parts = [f"{count(statuses.pop('ok', 0), 'case')} right", *(f"{n:,} {word}" for word, n in statuses.items())]
        return f"{_VERDICTS[self._checkup.exit_code]}: {', '.join(parts)}"

    def document(self) -> Document:
        checkup = self._checkup
        notices = []
        if checkup.not_run:
            notices.append(
                f"{count(checkup.not_run, 'case')} did not run, since the kernel kept ending its process or hung."
            )
        if checkup.environment.device == "cpu":
            notices.append("On a CPU: side streams, graphs and the longest cases need a GPU.")
        bound = f"A row may be {MULTIPLE} times as far from float64 as PyTorch's worst at that precision."
        columns = [
            Column("op", groups=True),
            Column("feature"),
            Column("result"),
            Column("right", True),
            Column("note"),
        ]
        remarks = [feature.remark or "" for feature in self._features]
        notes = ["the same" if each and each == last else each for last, each in pairwise(["", *remarks])]
        rows = [
            [
                *(Cell(feature.op), Cell(feature.kind), Cell(feature.status, tone=_TONES.get(feature.status, "doubt"))),
                *(Cell(f"{feature.passed}/{len(feature.findings)}"), Cell(shortened(note, 200))),
            ]
            for feature, note in zip(self._features, notes, strict=True)
        ]
        sections = [Section("Features", bound, Table(columns, rows), footnotes=self._shapes())]
        sections += [self._failure(feature, feature.failure) for feature in self._features if feature.failure]
        headline = Cell(self.headline, tone="good" if checkup.exit_code == Exit.OK else "bad")
        return Document(
            f"fabench: check of {checkup.kernel}", checkup.environment.gpu or "CPU", [headline], notices, sections
        )

    def checks(self) -> Iterator[Check]:
        """A test for each feature."""
        for feature in self._features:
            right = f"{feature.passed} of {count(len(feature.findings), 'case')} right"
            if failure := feature.failure:
                message = f"{failure.case.case_id}: {failure.status}: {failure.reason}. {self._reproduce(failure)}"
                yield Check(feature.op, feature.kind, "failure", message)
            elif feature.passed:
                yield Check(feature.op, feature.kind, "system-out", right)
            else:
                yield Check(feature.op, feature.kind, "skipped", f"{feature.status}: {feature.remark}")
        if self._checkup.exit_code == Exit.COULD_NOT_RUN:
            yield Check("check", "a case runs", "failure", self.headline)

    def json(self) -> str:
        checkup = self._checkup
        whole = {
            "kernel": checkup.kernel,
            "device": checkup.environment.gpu or "cpu",
            "passed": checkup.exit_code == Exit.OK,
            "multiple": MULTIPLE,
            "counts": checkup.statuses,
            "not_run": checkup.not_run,
            "features": [{"op": each.op, "feature": each.kind, "status": each.status} for each in self._features],
            "failures": [
                self._entry(each.failure) | {"reproduce": self._reproduce(each.failure)}
                for each in self._features
                if each.failure
            ],
            "cases": [self._entry(finding) for finding in checkup.findings],
        }
        return json.dumps(whole, indent=1, allow_nan=False)

    def _shapes(self) -> list[str]:
        right = [finding.case for finding in self._checkup.findings if finding.status == "ok"]
        seen: dict[str, Sequence[object]] = {
            "dtypes": sorted({case.dtype for case in right}),
            "widths": sorted({case.head_dim for case in right}),
            "heads over KV heads": [f"{a}:{b}" for a, b in sorted({(case.heads, case.kv_heads) for case in right})],
        }
        lists = (f"{name} {', '.join(map(str, values))}" for name, values in seen.items())
        return [f"Right on: {'; '.join(lists)}."] if right else []

    def _failure(self, feature: Feature, failure: Finding) -> Section:
        items = [f"Smallest case: {failure.case.case_id.rpartition('/')[2]}", f"What: {failure.reason}"]
        return Section(
            f"{failure.status.upper()}: {feature.op}, {feature.kind}",
            items=items,
            command=f"Again: {self._reproduce(failure)}",
        )

    def _reproduce(self, finding: Finding) -> str:
        return shlex.join([*self._command, "--op", finding.case.op, "--only", finding.case.case_id])

    def _entry(self, finding: Finding) -> dict[str, Any]:
        case, share = finding.case, finding.share_of_bound
        entry: dict[str, Any] = {"case": case.case_id, "op": case.op, "feature": case.kind, "status": finding.status}
        known = share is not None and math.isfinite(share)
        return entry | {"reason": finding.reason, "share_of_bound": round(share or 0, 4) if known else None}
