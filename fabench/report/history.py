"""What a report says about a range of commits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabench.errors import Exit
from fabench.report.document import Cell, Column, Document, Room, Section, Table, shortened
from fabench.report.figures import CaseNames, format_figure
from fabench.report.history_charts import Chart, chart_of, interval_of, percent
from fabench.report.junit import Check
from fabench.results import Estimate
from fabench.results.history import Attempt, Series
from fabench.verdict.history.judgement import HistoryVerdict, status_of
from fabench.verdict.history.search import Search, Step
from fabench.verdict.slowdown import PAIRED_FLOOR_US
from fabench.verdict.wording import count

_INTERVAL = Column("99.9% interval", True, Room.WIDE)
_LONGEST_SUBJECT = 120


@dataclass(frozen=True)
class Charts(Section):
    """Only a page shows them."""

    charts: Sequence[Chart] = ()

    def __bool__(self) -> bool:
        return bool(self.charts)


class HistoryReport:
    """`typed` is the range as the user gave it."""

    def __init__(self, verdict: HistoryVerdict, typed: str, notices: Sequence[str] = ()) -> None:
        self.verdict = verdict
        self._survey = verdict.survey
        self._commits = verdict.survey.commits
        self._typed = typed
        self._notices = notices
        chosen = {series.case_id for series in self._survey.searches}
        self._cases = {case.case_id: case for case in verdict.suite.cases if case.case_id in chosen}
        self._names = CaseNames(list(self._cases.values()))

    def document(self, brief: bool = False) -> Document:
        """`brief` leaves out the charts, and the table of their points."""
        verdict = self.verdict
        findings = [self._steps(), self._creeps(), self._faults()]
        doubts = [self._passed_over(), self._uncertain()]
        sections = [self._ends(False), *doubts, *findings] if brief else [*findings, self._charts(), *doubts]
        return Document(
            f"fabench: {verdict.suite.name}, over {self._typed}",
            self._subtitle(),
            [Cell(verdict.headline, tone="good" if verdict.exit_code == Exit.OK else "bad")],
            [*self._notices, *self._own_notices()],
            sections if brief else [*sections, self._ends(True), self._points()],
        )

    def checks(self) -> Iterator[Check]:
        verdict = self.verdict
        yield Check("history", "no regression", "failure" if verdict.exit_code else "system-out", verdict.headline)
        for (case_id, kernel), step in verdict.standing:
            commit = self._commits[step.after]
            message = f"{percent(step.cost.value)} time since {commit.short}: {commit.subject}"
            yield Check("history", f"{kernel} on {case_id} at {commit.short}", "failure", message)

    def _subtitle(self) -> str:
        first, last = self._commits[0], self._commits[-1]
        machines = self._survey.history.machines
        place = f", on {machines[0].gpu or 'a CPU'}" if machines else ""
        return (
            f"{count(len(self._commits), 'commit')} from {first.short} ({first.date}) to {last.short} ({last.date})"
            f"{place}. {self._names.caption}"
        )

    def _own_notices(self) -> Iterator[str]:
        survey = self._survey
        used = [survey.history.machines[each.machine or 0] for each in survey.measurements if each.cost]
        if used and survey.device == "cpu":
            yield "No speed result: these are wall times on a CPU."
        differing = ["cards" if survey.device == "cuda" else "hosts"] * (len({each.card for each in used}) > 1)
        differing += ["versions of the software"] * (len({(each.driver, str(each.versions)) for each in used}) > 1)
        if differing:
            yield (
                f"The measurements come from several {' and '.join(differing)}. Each step rests on times from one, "
                "and a chart may show a small jump between them that is no step."
            )

    def _steps(self) -> Section:
        columns = [Column("commit"), Column("subject"), Column("case"), Column("kernel"), Column("time", True)]
        rows, notes = [], []
        for series, step in self.verdict.steps:
            commit, before = self._commits[step.after], self._commits[step.before]
            row = [*self._commit(step.after), *self._series(series), *_change(step.cost, bool(step.stands))]
            rows.append([*row, self._fate(step)])
            if skipped := step.after - step.before - 1:
                others = f"{count(skipped, 'commit')} after {before.short} that could not be measured"
                notes.append(f"The step at {commit.short} may instead come from {others}.")
            elif merged := [parent for parent in commit.parents if parent != before.id]:
                inside = f"{before.short}..{merged[0][: len(commit.short)]}"
                notes.append(f"{commit.short} is a merge, and the range {inside} looks inside it.")
        rule = (
            f"Time changed by over {100 * self._survey.tolerance:g}% and {PAIRED_FLOOR_US:g} us across a 99.9% "
            "interval, in two measurements."
        )
        table = Table([*columns, _INTERVAL, Column("since then")], rows)
        return Section("Steps", rule, table, footnotes=list(dict.fromkeys(notes)))

    def _fate(self, step: Step) -> Cell:
        if not step.is_slower:
            return Cell()
        if step.stands is None:
            return Cell("cannot tell", tone="doubt")
        if step.stands:
            return Cell("stands", tone="bad")
        return Cell("undone" if step.undone_by is None else f"undone by {self._commits[step.undone_by].short}")

    def _creeps(self) -> Section:
        rows = [
            [*self._series(series), Cell(self._commits[since].short, since), *_change(cost, True)]
            for series, (since, cost) in self.verdict.creeps
        ]
        columns = [Column("case"), Column("kernel"), Column("since"), Column("time", True), _INTERVAL]
        caption = "The last commit is slower, and no single commit's share of that could be told from noise."
        return Section("Gradual slowdowns", caption, Table(columns, rows))

    def _faults(self) -> Section:
        rows = []
        for series, fault in self.verdict.faults:
            working = self._survey.searches[series].timeline.working
            since = self._commit(working[-1] + 1) if working else [Cell(), Cell()]
            rows.append([*self._series(series), Cell(status_of(fault), tone="bad"), *since])
        columns = [Column(title) for title in ("case", "kernel", "status", "fails since", "subject")]
        return Section(f"Failing at {self._commits[-1].short}", table=Table(columns, rows))

    def _passed_over(self) -> Section:
        """A case that no commit supports is no commit's failure."""
        failed: dict[tuple[int, str, str], list[tuple[Series, Attempt]]] = defaultdict(list)
        for series, search in self._survey.searches.items():
            for position, attempt in self._attempts(search):
                if attempt.status != "ok" and (search.timeline.working or attempt.status != "unsupported"):
                    failed[position, series.kernel, attempt.status].append((series, attempt))
        rows = []
        for (position, kernel, _), ((series, attempt), *more) in sorted(failed.items()):
            cases = Cell(count(len(more) + 1, "case")) if more else self._series(series)[0]
            rows.append([*self._commit(position), cases, Cell(kernel), Cell(status_of(attempt), tone="doubt")])
        columns = [Column(title) for title in ("commit", "subject", "case", "kernel", "status")]
        return Section("Passed over", "--retry measures these again.", Table(columns, rows))

    def _uncertain(self) -> Section:
        items = [
            f"{series.kernel} on {self._series(series)[0].text}: "
            + ", ".join(f"{self._commits[before].short}..{self._commits[after].short}" for before, after in stretches)
            for series, search in self._survey.searches.items()
            if (stretches := search.unknown)
        ]
        return Section("Too uncertain to tell", "A step may hide here. --retry measures these again.", items=items)

    def _ends(self, folded: bool) -> Section:
        rows = []
        for series, search in self._survey.searches.items():
            row = self._series(series)
            if search.overall:
                start, end = search.timeline.working[0], search.timeline.working[-1]
                was, cost = search.timeline.latency_us[self._commits[start].id], search.overall.cost
                is_whole = (start, end) == (0, len(self._commits) - 1)
                note = "" if is_whole else f"{self._commits[start].short}..{self._commits[end].short} only"
                times = [Cell(format_figure("us", each), each) for each in (was, was * cost.value)]
                rows.append([*row, *times, *_change(cost, search.overall.kind == "slower"), Cell(note)])
            elif not search.wants:
                last = search.timeline.attempts[self._commits[-1].id]
                rows.append([*row, *[Cell()] * 4, Cell("new" if last.status == "ok" else status_of(last))])
        columns = [Column("case"), Column("kernel"), *(Column(title, True) for title in ("first", "last", "time"))]
        return Section("From first to last", table=Table([*columns, _INTERVAL, Column("note")], rows), folded=folded)

    def _points(self) -> Section:
        rows = [
            [*self._commit(position), Cell(self._commits[position].date), *self._series(series), *_change(level)]
            for series, search in self._survey.searches.items()
            for position, level in search.levels().items()
        ]
        columns = [*(Column(title) for title in ("commit", "subject", "date", "case", "kernel")), Column("time", True)]
        caption = "Each commit's time against that of the first one that ran the case."
        return Section("Every point", caption, Table([*columns, _INTERVAL], rows), folded=True)

    def _charts(self) -> Charts:
        by_case: dict[str, dict[str, Search]] = defaultdict(dict)
        for (case_id, kernel), search in self._survey.searches.items():
            if search.timeline.working:
                by_case[case_id][kernel] = search
        kernels = list(dict.fromkeys(series.kernel for series in self._survey.searches))
        charts = [
            chart_of(self._names.label(self._cases[case_id]), searches, self._commits, kernels)
            for case_id, searches in by_case.items()
        ]
        caption = (
            "Time against the first commit's; up is slower. The grey band is the tolerance, a bar a 99.9% interval, "
            "and a cross a commit that was passed over. Point at a commit to read it; a click or an arrow key holds it."
        )
        return Charts("Each case", caption, charts=sorted(charts, key=lambda chart: chart.rank))

    def _attempts(self, search: Search) -> Iterator[tuple[int, Attempt]]:
        return ((each, search.timeline.attempts[self._commits[each].id]) for each in search.timeline.tried)

    def _commit(self, position: int) -> list[Cell]:
        """Its column sorts in the order of the commits."""
        commit = self._commits[position]
        return [Cell(commit.short, position), Cell(shortened(commit.subject, _LONGEST_SUBJECT))]

    def _series(self, series: Series) -> list[Cell]:
        return [Cell(self._names.label(self._cases[series.case_id])), Cell(series.kernel)]


def _change(cost: Estimate, is_bad: bool = False) -> list[Cell]:
    return [Cell(percent(cost.value), cost.value, "bad" if is_bad else "plain"), Cell(interval_of(cost), cost.low)]
