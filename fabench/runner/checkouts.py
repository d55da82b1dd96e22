"""The commits that a history has at hand: each is checked out and built once, while it is in use."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fabench.errors import FabenchError
from fabench.results import Record, median
from fabench.results.history import Attempt
from fabench.revisions.commits import Commit
from fabench.runner.building import command_of, kernels_of
from fabench.runner.progress import remark
from fabench.runner.project import Project
from fabench.runner.sides import Additions, Side
from fabench.suite import Case, KernelSpec, Suite

_MOST_KEPT = 16  # a build may take gigabytes
_LONGEST_REASON = 1000


class Checkout:
    """`last` is the range's last commit, unbuilt."""

    def __init__(self, commit: Commit, side: Side, last: Side, suite: Suite, cases: Sequence[Case]) -> None:
        self.commit = commit
        self.side = side
        self._additions = Additions(side, last, [spec.name for spec in kernels_of(suite, cases)], cases)
        self._failures: dict[str | None, str | None] = {None: None}  # of each build command that has run

    def build(self, kernel: str) -> Attempt | None:
        """The attempt, if that is the end of it."""
        if kernel in self._additions.kernels:  # whose command may fail where its sources are missing
            return None
        if (command := command_of(self.side.suite.kernel(kernel))) not in self._failures:
            self._failures[command] = None
            try:
                self.side.build([kernel])
            except FabenchError as error:
                self._failures[command] = str(error)
                remark(str(error))
        return self.attempt(kernel, "unbuilt", failure) if (failure := self._failures[command]) else None

    def outcome(self, record: Record) -> Attempt:
        record = self._additions.excused(record)
        latency_us = rounded(median(record.samples_us).value) if record.status == "ok" else None
        return self.attempt(record.kernel, record.status, record.reason, latency_us)

    def attempt(self, kernel: str, status: Any, reason: str | None, latency_us: float | None = None) -> Attempt:
        reason = None if status == "ok" else (reason or "").replace(f"{self.side.revision.root}/", "")
        if reason and len(reason) > _LONGEST_REASON:  # a build's output ends with its cause
            reason = f"{reason[: _LONGEST_REASON // 4]} … {reason[-3 * _LONGEST_REASON // 4 :]}"
        definition = digest_of(self.side.borrowed(kernel))
        return Attempt(
            commit=self.commit.id, status=status, reason=reason, latency_us=latency_us, definition=definition
        )


class Checkouts:
    def __init__(self, project: Project, scratch: Path, last: Side, suite: Suite, cases: Sequence[Case]) -> None:
        self._project = project
        self._scratch = scratch
        self._shared = last, suite, cases
        self._kept: dict[str, Checkout] = {}  # the one that was used last comes last

    def of(self, commit: Commit) -> Checkout:
        if not (checkout := self._kept.pop(commit.id, None)):
            if len(self._kept) >= _MOST_KEPT:
                oldest = next(iter(self._kept))
                shutil.rmtree(self._kept.pop(oldest).side.scratch, ignore_errors=True)
            side = self._project.side(commit.short, Path(tempfile.mkdtemp(dir=self._scratch)))
            for each in side.remarks:
                remark(f"warning: {each}")
            checkout = Checkout(commit, side, *self._shared)
        self._kept[commit.id] = checkout
        return checkout


def definitions_of(spec: KernelSpec) -> set[str]:
    """The digests of all that a commit may take from this definition."""
    return {digest_of(each) for each in (None, spec.build, spec)}


def digest_of(value: KernelSpec | object) -> str:
    plain = value.model_dump(mode="json", exclude_defaults=True) if isinstance(value, KernelSpec) else value
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12] if value else ""


def rounded(value: float) -> float:
    return float(f"{value:.6g}")
