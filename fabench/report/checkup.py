"""What `fabench check` says: on a terminal, as JSON, and in a folder."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from fabench.check.features import FEATURES, named_by
from fabench.check.findings import MULTIPLE, Checkup, FeatureFindings, Finding
from fabench.errors import Exit
from fabench.report.document import Cell, Column, Document, Section, Table, Tone, shortened
from fabench.report.junit import Check
from fabench.verdict.wording import count

_TONES: dict[str, Tone] = {"ok": "good", "wrong": "bad", "crashed": "bad", "timeout": "bad"}
_ANSWERS = {True: "yes", False: "no", None: "not tried"}


def headline(checkup: Checkup) -> str:
    """The verdict, and what it rests on."""
    statuses, (met, pairs) = checkup.statuses, checkup.pairs
    verdict = {Exit.OK: "PASSED", Exit.FAILED: "FAILED"}.get(checkup.exit_code)
    verdict = verdict or ("NOT CHECKED" if statuses["ok"] else "NO CASE COULD RUN")
    counts = [f"{count(statuses.pop('ok', 0), 'case')} right", *(f"{n:,} {word}" for word, n in statuses.items())]
    parts = [", ".join(counts)]
    parts += [f"no hard case of {' or '.join(checkup.unreached)} ran"] * (
        bool(checkup.unreached) and verdict != "FAILED"
    )
    features = [each for each in checkup.features if each.kind in FEATURES]
    if checkup.only is not None:
        parts.append("only the cases that --only chose")
    elif features:
        untested = sum(not (each.passed or each.failure) for each in features)
        parts.append(f"not covered: {untested} of {count(len(features), 'feature')}")
        parts[-1] += f", and {pairs - met:,} of the {pairs:,} pairs of the others" * (
            bool(pairs) and verdict != "FAILED"
        )
    parts += [f"skipped: {', '.join(checkup.skipped)}"] * bool(checkup.skipped)
    return f"{verdict}: {'; '.join(parts)}"


class CheckupReport:
    """`command` is the check as it was typed, less the flags that choose cases."""

    def __init__(self, checkup: Checkup, command: Sequence[str]) -> None:
        self._checkup = checkup
        self._command = command
        self._features = checkup.features

    def document(self) -> Document:
        checkup = self._checkup
        notices = []
        if checkup.not_run:
            notices.append(
                f"{count(checkup.not_run, 'case')} did not run, since the kernel kept ending its process or hung."
            )
        if checkup.gpu is None:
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
        sections = [Section("Features", bound, Table(columns, rows), footnotes=[*checkup.forms, *self._shapes()])]
        sections.append(self._properties())
        sections += [self._failure(feature, feature.failure) for feature in self._features if feature.failure]
        verdict = Cell(headline(checkup), tone="good" if checkup.exit_code == Exit.OK else "bad")
        return Document(f"fabench: check of {checkup.kernel}", checkup.gpu or "CPU", [verdict], notices, sections)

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
            yield Check("check", "hard cases run", "failure", headline(self._checkup))

    def json(self) -> str:
        checkup = self._checkup
        whole = {
            "kernel": checkup.kernel,
            "device": checkup.gpu or "cpu",
            "passed": checkup.exit_code == Exit.OK,
            "multiple": MULTIPLE,
            "counts": checkup.statuses,
            "not_run": checkup.not_run,
            "verdict": headline(checkup),
            "skipped": checkup.skipped,
            "pairs": dict(zip(("right", "possible"), checkup.pairs, strict=True)),
            "properties": [
                {"op": each.op, "property": each.name, "holds": each.holds, "detail": each.detail}
                for each in checkup.properties
            ],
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

    def _properties(self) -> Section:
        columns = [Column("op", groups=True), Column("property"), Column("holds"), Column("note")]
        rows = [
            [Cell(each.op), Cell(each.name), Cell(_ANSWERS[each.holds]), Cell(shortened(each.detail or "", 200))]
            for each in self._checkup.properties
        ]
        caption = (
            "Whether a request gets the same bits in any batch, and however its prompt is cut. Neither is required."
        )
        return Section("Properties", caption, Table(columns, rows))

    def _failure(self, feature: FeatureFindings, failure: Finding) -> Section:
        items = [f"Smallest case: {failure.case.case_id.rpartition('/')[2]}", f"What: {failure.reason}"]
        if named_by(feature.kind):
            items.append(f"To accept this: --skip {feature.kind.replace(' + ', '+').replace(' ', '-')}")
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
        entry |= {"cause": finding.cause} if finding.cause else {}
        return entry | {"reason": finding.reason, "share_of_bound": round(share or 0, 4) if known else None}
