"""What a report says about a run's figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fabench.catalogue import FIGURES
from fabench.report.advice import advice_sections
from fabench.report.document import Cell, Column, Document, Room, Section, Table
from fabench.report.figures import CROSSES_NOTE, CaseNames, figure_cell, interval_cell
from fabench.report.serving import serving_section
from fabench.report.verdict_sections import failure_sections, headline
from fabench.results import FAILING_STATUSES, Record, Run, average
from fabench.suite import Case, Workload
from fabench.suite.case import format_key
from fabench.suite.totals import separate_totals
from fabench.verdict import Verdict
from fabench.verdict.advice import throttling
from fabench.verdict.gates import geomean, stored_speedup
from fabench.verdict.limits import waits_for_python
from fabench.verdict.losses import worst_cases
from fabench.verdict.totals import time_weighted
from fabench.verdict.wording import count, crosses_precisions


def run_document(run: Run, verdict: Verdict) -> Document:
    """The verdict and what failed, with which every report begins."""
    sections = failure_sections(verdict)
    return Document(f"fabench: {run.suite.name}", describe_run(run), [headline(verdict)], verdict.notices, sections)


def describe_run(run: Run) -> str:
    commit = run.environment.git_commit
    devices = {record.card or record.device for record in run.records} - {None}
    machine = run.environment.gpu or "CPU"
    parts = [f"{len(devices)} x {machine}" if len(devices) > 1 else machine, f"{run.info.created:%Y-%m-%d %H:%M %Z}"]
    parts += [f"commit {commit[:12]}{' with changes' * commit.endswith('-dirty')}" if commit else ""]
    if not all(case.operation.whole_model for case in run.cases):
        parts.append(f"{run.suite.pacing} pacing")
    return ", ".join(filter(None, parts))


def crosses_baseline(run: Run, record: Record) -> bool:
    return crosses_precisions(record, run.record(record.case_id, record.baseline))


def speed_footnotes(run: Run, records: Sequence[Record]) -> list[str]:
    """What must be said wherever these records' speeds are shown."""
    timed = [record for record in records if record.status == "ok"]
    notes = [CROSSES_NOTE] if any(crosses_baseline(run, record) for record in timed) else []
    for field, value, sentence in (
        ("preparation", "included", "Timed from 16-bit inputs, preparation included: {}."),
        ("preparation", "excluded", "Given inputs ready-made, preparation not timed: {}."),
        ("timing", "eager", "Timed without a CUDA graph, so with launch overhead: {}."),
    ):
        # Always by op: one kernel may prepare its inputs within a prefill, and be given a ready cache for a decode.
        ops: dict[str, set[str]] = defaultdict(set)
        for record in timed:
            if getattr(record, field) == value:
                ops[record.kernel].add(record.case.op)
        named = [f"{kernel} in {' and '.join(sorted(its, reverse=True))}" for kernel, its in ops.items()]
        if named:
            notes.append(sentence.format("; ".join(named)))
    return notes


def by_workload(run: Run) -> list[tuple[Workload, list[Record]]]:
    records = defaultdict(list)
    for record in run.records:
        records[record.case.workload].append(record)
    return [(workload, records[workload.name]) for workload in run.suite.workloads if records[workload.name]]


def _by_total(run: Run) -> Iterator[tuple[Workload, list[Record]]]:
    """A workload that has several total times, such as one for each cache format, is split into a part for each."""
    for workload, records in by_workload(run):
        for where in separate_totals(workload.cases):
            name = " ".join([workload.name, *(format_key(key, value) for key, (value,) in where.items())])
            cases = tuple(case for case in workload.cases if case.matches(where))
            part = workload.model_copy(update={"name": name, "cases": cases})
            yield part, [record for record in records if record.case.matches(where)]


def _speed_title(run: Run, title: str) -> str:
    return f"{title} (CPU times: no speed result)" if run.environment.device == "cpu" else title


def summary_section(run: Run) -> Section:
    if run.suite.deployment:  # whose advice compares across workloads, and not with each one's baseline
        return Section("Summary")
    columns = [Column("workload", groups=True), Column("kernel"), Column("over"), Column("cases", True)]
    columns += [Column("speedup", True), Column("95% interval", True, Room.WIDE)]
    columns += [Column(title, True) for title in ("time-weighted", "least", "most")]
    columns += [Column("from Python", True, Room.WIDE), Column("energy", True), Column("worst error", True)]
    rows = []
    for workload, records in _by_total(run):
        for kernel in workload.kernels[1:]:
            timed = [record for record in records if record.kernel == kernel and record.speedup is not None]
            if speedups := list(filter(None, map(stored_speedup, timed))):
                crosses = any(crosses_baseline(run, record) for record in timed)
                errors = [record.rel_error for record in timed if record.rel_error is not None]
                row = [Cell(workload.name), Cell(kernel), Cell(workload.baseline), Cell(f"{len(timed)}", len(timed))]
                mean, values = average(speedups, geometric=True), [speedup.value for speedup in speedups]
                row += [figure_cell("speedup", mean.value, crosses), interval_cell(mean)]
                row.append(figure_cell("speedup", _time_weighted(workload, timed), crosses))
                row += [figure_cell("speedup", pick(values), crosses) for pick in (min, max)]
                row.append(figure_cell("speedup", _eager_speedup(run, timed), crosses))
                row.append(figure_cell("speedup", _times_less(run, timed, "energy_mj"), crosses))
                rows.append([*row, figure_cell("rel_error", max(errors, default=None))])
    caption = "Geometric mean of the speedups over each workload's baseline, and the largest relative error."
    if any(case.weight for case in run.cases):
        caption += " Time-weighted: the speedup of the total time over a trace's steps or a model's layers."
    if any(record.energy_mj for record in run.records):
        caption += " Energy is how many times less a call takes than the baseline's."
    footnotes = speed_footnotes(run, run.records) + _python_footnotes(run.records)
    return Section(_speed_title(run, "Summary"), caption, Table(columns, rows), footnotes=footnotes)


def _time_weighted(workload: Workload, records: Sequence[Record]) -> float | None:
    """For the steps of a trace or the layers of a model, if none is missing."""
    if len(records) < len(workload.cases) or not all(case.weight for case in workload.cases):
        return None
    parts = [(each.case, each.latency_us or 0, speedup) for each in records if (speedup := stored_speedup(each))]
    return time_weighted(parts).value


def _eager_speedup(run: Run, records: Sequence[Record]) -> float | None:
    """Where Python is the limit of any of these records, or of their baselines."""
    both = (run.record(record.case_id, kernel) for record in records for kernel in (record.kernel, record.baseline))
    return _times_less(run, records, "eager_us") if any(each and waits_for_python(each) for each in both) else None


def _times_less(run: Run, records: Sequence[Record], metric: str) -> float | None:
    """The geometric mean of the baseline's figure over the record's, if all have it."""
    pairs = [
        (getattr(run.record(each.case_id, each.baseline), metric, None), getattr(each, metric)) for each in records
    ]
    return geomean([theirs / own for theirs, own in pairs]) if all(map(all, pairs)) else None


def _python_footnotes(records: Sequence[Record]) -> list[str]:
    if not (cases := {record.case_id for record in records if waits_for_python(record)}):
        return []
    return [f"Without a CUDA graph, Python is the limit on {count(len(cases), 'case')}; see 'from Python'."]


def losses_section(run: Run) -> Section:
    names = CaseNames(run.suite.cases)
    profile = {"tensor_pct": "tensor%", "hbm_pct": "HBM%", "bank_conflict_pct": "conflicts%"}
    columns = [Column("kernel"), Column("case"), Column("speedup", True), Column("95% interval", True, Room.WIDE)]
    columns += [Column("over"), Column("likely reason")]
    columns += [Column(f"{title} (baseline's)", True, Room.WIDE) for title in profile.values()]
    rows, losses = [], [] if run.suite.deployment else worst_cases(run)
    for record, baseline, reason in losses:
        row = [Cell(record.kernel), Cell(names.label(record.case))]
        row.append(figure_cell("speedup", record.speedup, crosses_precisions(record, baseline)))
        row += [interval_cell(stored_speedup(record)), Cell(baseline.kernel), Cell(reason)]
        for metric in profile:
            own, theirs = (figure_cell(metric, getattr(each, metric)) for each in (record, baseline))
            row.append(Cell(f"{own.text} ({theirs.text})", own.value) if own.text and theirs.text else own)
        rows.append(row)
    caption = f"Each kernel's least speedup in each op; `fabench profile` looks closer. {names.caption}"
    footnotes = [CROSSES_NOTE] if any(crosses_precisions(loss.record, loss.baseline) for loss in losses) else []
    title = _speed_title(run, "Where each kernel loses most")
    return Section(title, caption, Table(columns, rows), footnotes=footnotes, folded=True)


def result_sections(run: Run) -> list[Section]:
    """The advice, for a run that was made to give it; else the figures of each case."""
    return advice_sections(run) if run.suite.deployment else case_sections(run)


def case_sections(run: Run) -> list[Section]:
    return [_results(run, workload, records) for workload, records in by_workload(run)]


def _figures(cases: Sequence[Case]) -> dict[str, tuple[str, Room]]:
    """The heading of each figure that follows latency and speedup, and the room that it needs."""
    bounds = {None, *(case.bound for case in cases)}
    shown = {name: (each.title, each.room) for name, each in FIGURES.items() if each.title and each.bound in bounds}
    if any(case.operation.whole_model for case in cases):  # which has few figures, and so room for these
        shown |= {"peak_mib": (shown["peak_mib"][0], Room.NARROW), "tokens": ("tokens", Room.NARROW)}
    return shown


def _results(run: Run, workload: Workload, records: Sequence[Record]) -> Section:
    if records[0].case.operation.served:
        title = _speed_title(run, f"Serving: {workload.name}")
        return serving_section(run, records, title, speed_footnotes(run, records))
    names = CaseNames(workload.cases)
    operations = {case.operation for case in workload.cases}
    figures = _figures(workload.cases)
    latency = "first token" if any(op.whole_model for op in operations) else "latency"
    columns = [
        *(Column("case", groups=True), Column("kernel"), Column(latency, True), Column("from Python", True)),
        *(Column("speedup", True), Column("95% interval", True, Room.WIDE)),
        *(Column(title, True, room) for title, room in figures.values()),
        *(Column("what ran", needs=Room.PAGE), Column("device", needs=Room.PAGE)),
    ]
    rows = []
    limited = {record.case_id for record in records if waits_for_python(record)}
    several = len({record.device for record in run.records}) > 1
    for record in records:
        row = [Cell(names.name(record.case), record.case.kv_len), Cell(record.kernel)]
        if record.status != "ok":
            row += [Cell(record.status, tone="bad" if record.status in FAILING_STATUSES else "doubt"), Cell(), Cell()]
        elif record.kernel == record.baseline:
            row += [figure_cell("latency_us", record.latency_us), Cell("base", 1) if record.rounds else Cell(), Cell()]
        else:
            speedup = figure_cell("speedup", record.speedup, crosses_baseline(run, record))
            row += [figure_cell("latency_us", record.latency_us), speedup, interval_cell(stored_speedup(record))]
        row.insert(3, figure_cell("eager_us", record.eager_us if record.case_id in limited else None))
        row += [figure_cell(metric, getattr(record, metric)) for metric in figures]
        rows.append([*row, Cell(record.config or record.path or ""), Cell((record.device or "") * several)])
    caption = f"{names.caption} Baseline: {workload.baseline}."
    title = _speed_title(run, f"Results: {workload.name}")
    footnotes = speed_footnotes(run, records) + _python_footnotes(records)
    # The summary has no row for a baseline alone, and no column for a model's figures.
    folded = len(workload.kernels) > 1 and not any(op.whole_model for op in operations)
    folded |= run.suite.deployment is not None
    return Section(title, caption, Table(columns, rows), footnotes=footnotes, folded=folded)


def environment_section(run: Run) -> Section:
    facts = run.environment.model_dump()
    versions, peaks = facts.pop("versions"), facts.pop("peak_tflops")
    facts |= {f"matmul_tflops at {count(tokens, 'token')}": rate for tokens, rate in facts.pop("matmul_tflops").items()}
    facts |= {f"peak_tflops {precision}": peak for precision, peak in peaks.items()} | versions | run.info.settings
    rows = [
        [Cell(name), Cell(f"{value:g}" if isinstance(value, float) else str(value))]
        for name, value in facts.items()
        if value is not None
    ]
    caption = throttling([record for record in run.records if record.throttle_reasons], run.records)
    return Section("Environment", caption, Table([Column("name"), Column("value")], rows), folded=True)
