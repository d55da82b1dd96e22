"""Progress on stderr: a bar on a terminal, and elsewhere a line for each case with the time that it took."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from fabench.report.wrapping import fill
from fabench.results import FAILING_STATUSES, Profile, Record
from fabench.suite import Case


def remark(text: str) -> None:
    """From any thread. It stands above the bar, which takes over stderr while it shows."""
    print(text, file=sys.stderr, flush=True)


class SweepProgress:
    def __init__(self, cases: int) -> None:
        console = Console(stderr=True)
        self._live = console.is_interactive
        label = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        self._bar = Progress(
            *(BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), label),
            console=console,
            expand=True,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=cases)
        self._cases = cases
        self._done = 0
        self._began: dict[str, float] = {}  # of the cases in flight
        self.names_devices = False
        self._said: set[str | None] = set()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        self._bar.update(self._task, description=name)
        yield
        if not self._live:
            self._say(f"{name}: {time.monotonic() - began:.1f} s")

    def begin(self, case: Case) -> None:
        self._began[case.case_id] = time.monotonic()
        self._bar.update(self._task, description=self._in_flight())

    def advance(self, description: str) -> None:
        """For cases too many and too short to get a line each."""
        self._bar.update(self._task, description=description, advance=1)

    def running(self, kernel: str | None) -> None:
        if kernel is not None:
            self._bar.update(self._task, description=f"{self._in_flight()} {kernel}")

    def end(self, records: Sequence[Record]) -> None:
        self._done += 1
        first = records[0]
        seconds = time.monotonic() - self._began.pop(first.case_id)
        self._bar.update(self._task, description=self._in_flight(), advance=1)
        if not self._live:
            outcomes = ", ".join(f"{record.kernel} {_outcome(record)}" for record in records)
            place = f" on {first.device}" if self.names_devices else ""
            self._say(f"[{self._done}/{self._cases}] {first.case_id}{place} in {seconds:.1f} s: {outcomes}")
        for record in records:
            if record.status in FAILING_STATUSES:
                self._say(f"{record.kernel} on {record.case_id}: {record.status}: {record.reason}")

    def profiled(self, profile: Profile) -> None:
        """Says once why profiles are missing, however many share the cause."""
        if profile.status == "failed" and profile.reason not in self._said:
            self._said.add(profile.reason)
            self._say(f"not profiled: {profile.reason}")

    def _in_flight(self) -> str:
        oldest = next(iter(self._began), "")
        return f"{len(self._began)} running: {oldest}" if len(self._began) > 1 else oldest

    def _say(self, line: str) -> None:
        console = self._bar.console
        console.print(
            fill(line, console) if self._live else line, markup=False, emoji=False, highlight=False, soft_wrap=True
        )


def _outcome(record: Record) -> str:
    if record.perplexity is not None:
        return f"perplexity {record.perplexity:.3f}"
    return record.status if record.latency_us is None else f"{record.latency_us:,.1f} us"
