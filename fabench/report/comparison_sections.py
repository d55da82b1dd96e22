"""What a report says about two runs."""

from collections import defaultdict
from collections.abc import Sequence

from fabench.report.document import Cell, Column, Document, Room, Section, Table, shortened
from fabench.report.figures import CROSSES_NOTE, CaseNames, figure_cell
from fabench.report.profile import profile_notices
from fabench.report.run_sections import describe_run
from fabench.results import Estimate, Record, average
from fabench.verdict import Change, Comparison
from fabench.verdict.launch_changes import LaunchChange, launch_changes
from fabench.verdict.slowdown import PAIRED_FLOOR_US


def comparison_document(comparison: Comparison) -> Document:
    subtitle = f"Old: {describe_run(comparison.old)}. New: {describe_run(comparison.new)}."
    return Document(
        f"fabench: {comparison.new.suite.name}, against an earlier {'revision' if comparison.paired else 'run'}",
        subtitle,
        [Cell(comparison.headline, tone="good" if comparison.passed else "bad")],
        comparison.notices,
        _sections(comparison),
    )


def describe_change(change: Change) -> str:
    """Such as `+5.2% time`, or what became of the status."""
    if change.cost is None:
        return shortened(change.note, 500)
    return f"{_percent(change.cost.value)} {'error' if change.metric == 'rel_error' else 'time'}"


def _percent(cost: float) -> str:
    return f"{cost - 1:+.2%}" if abs(cost - 1) < 0.02 else f"{cost - 1:+.1%}"


def _sections(comparison: Comparison) -> list[Section]:
    reach = f"and {PAIRED_FLOOR_US:g} us across a 99.9%" if comparison.paired else "across its whole 95%"
    rule = (
        f"Time up by over {100 * comparison.speed_tolerance:g}% {reach} interval, "
        f"error up by over {100 * comparison.error_tolerance:g}%, or a record that fails."
    )
    doubt = "The median is beyond the tolerance but its interval is not, or the interval is too wide to tell."
    interval = Column(f"{99.9 if comparison.paired else 95}% interval", True, Room.WIDE)
    names = CaseNames(comparison.new.suite.cases)
    # Two revisions are timed finely enough for a small change to be worth reading.
    steady = [each for each in comparison.having("unchanged") if comparison.paired and each.metric == "latency_us"]
    return [
        _changes("Regressions", rule, names, interval, comparison.having("regressed")),
        _launch_changes(comparison, names),
        _changes("Unsure", doubt, names, interval, comparison.having("unsure")),
        _changes("Improvements", "", names, interval, comparison.having("improved"), folded=True),
        _changes("Within the tolerance", "", names, interval, steady, folded=True),
        _averages(comparison),
        _records("New", "Measured only in the new run.", comparison.added),
        _records("Missing", "Measured only in the old run.", comparison.missing),
    ]


def _changes(
    title: str, caption: str, names: CaseNames, interval: Column, changes: Sequence[Change], folded: bool = False
) -> Section:
    columns = [Column("case"), Column("kernel"), Column("figure"), Column("old", True), Column("new", True)]
    columns += [Column("change"), interval]
    rows = []
    for change in sorted(changes, key=_size, reverse=True):
        record, cost = change.record, change.cost
        row = [Cell(names.label(record.case)), Cell(record.kernel)]
        row.append(Cell(f"{change.metric} {change.note}".strip() if cost else change.metric))
        row += [figure_cell(change.metric, value, change.crosses_precisions) for value in (change.old, change.new)]
        row.append(Cell(describe_change(change), cost.value if cost else None))
        rows.append([*row, _interval(cost)])
    footnotes = [CROSSES_NOTE] if any(change.crosses_precisions for change in changes) else []
    return Section(
        title, f"{caption} {names.caption}".strip(), Table(columns, rows), footnotes=footnotes, folded=folded
    )


def _launch_changes(comparison: Comparison, names: CaseNames) -> Section:
    """With a row for a time that changed though its launches did not, so that nobody looks there."""
    columns = [Column("case", groups=True), Column("kernel", groups=True), Column("launch"), Column("what")]
    rows = []
    for change in sorted((each for each in comparison.changes if each.is_of_time), key=_size, reverse=True):
        record = change.record
        old, new = comparison.old.launches(record), comparison.new.launches(record)
        if not (comparison.paired and old and new):
            continue
        found = launch_changes(old, new)
        if not found and change.outcome in ("regressed", "improved"):
            counted = " or counters" * bool(old.main.counters and new.main.counters)
            found = [LaunchChange("all", f"no change in grids, registers, shared memory{counted}", "", "")]
        rows += [[Cell(names.label(record.case)), Cell(record.kernel), *map(Cell, each)] for each in found]
    table = Table([*columns, Column("old", True), Column("new", True)], rows)
    return Section("What changed in the launches", table=table, footnotes=profile_notices(comparison.new))


def _averages(comparison: Comparison) -> Section:
    costs = defaultdict(list)
    for change in comparison.changes if comparison.paired else ():
        if change.metric == "latency_us" and change.cost:
            costs[change.record.case.workload, change.record.kernel].append(change.cost)
    columns = [Column("workload", groups=True), Column("kernel"), Column("cases", True), Column("time", True)]
    rows = []
    for (workload, kernel), each in costs.items():
        mean = average(each, geometric=True)
        row = [Cell(workload), Cell(kernel), Cell(str(len(each)), len(each)), Cell(_percent(mean.value), mean.value)]
        rows.append([*row, _interval(mean)])
    table = Table([*columns, Column("99.9% interval", True)], rows)
    return Section("Averages", "Geometric means of the new time over the old.", table)


def _interval(cost: Estimate | None) -> Cell:
    if not (cost and cost.low and cost.high):
        return Cell()
    return Cell(f"{_percent(cost.low)} to {_percent(cost.high)}", cost.low)


def _size(change: Change) -> float:
    return max(change.cost.value, 1 / change.cost.value) if change.cost else float("inf")


def _records(title: str, caption: str, records: Sequence[Record]) -> Section:
    kernels: dict[str, list[str]] = {}
    for record in records:
        kernels.setdefault(record.case_id, []).append(record.kernel)
    items = [f"{case_id}: {', '.join(names)}" for case_id, names in kernels.items()]
    return Section(title, caption, items=items, folded=True)
