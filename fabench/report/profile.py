"""What a report says about calls that were profiled launch by launch."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fabench.report.document import Cell, Column, Document, Room, Section, Table, Tone, shortened
from fabench.report.figures import CROSSES_NOTE, CaseNames, figure_cell, format_figure
from fabench.report.run_sections import crosses_baseline, describe_run
from fabench.report.verdict_sections import failure_sections, headline, remark_sections
from fabench.results import KernelLaunch, Run, SourceLine
from fabench.results.launches import function_name
from fabench.suite import KernelSpec
from fabench.verdict import Verdict
from fabench.verdict.diagnosis import diagnose
from fabench.verdict.losses import losses_to_explain
from fabench.verdict.profiled_call import Call, call_of, calls_of, untraced_kernels
from fabench.verdict.stalls import stall_of
from fabench.verdict.wording import count, microseconds

_LINES, _BASELINE_LINES = 5, 2  # shown for each launch
_COLD_PCT = 3  # of its samples
_NOTE = (
    "Registers and spilled bytes are per thread. Blocks/SM: how many fit at once, and what allows no more. "
    "Waste: the share of all waves' places that the last wave leaves empty."
)


def profile_document(run: Run, verdict: Verdict, answer_last: bool = False) -> Document:
    """A page begins with the diagnoses, and a terminal ends with them."""
    calls = calls_of(run)
    subjects = _subjects(run, calls)
    details = [*detail_sections(run, calls), _files(run, calls)]
    absent = [section for section in remark_sections(verdict) if section.title == "Not measured"]
    answers = [*failure_sections(verdict), *absent, diagnosis_section(run, subjects if subjects[1:] else ())]
    sections = [*details, *answers] if answer_last else [*answers, *details]
    headlines = _headlines(run, subjects[0]) if subjects else []
    if untraced := untraced_kernels(run):
        headlines.append(Cell(f"NO PROFILE: {', '.join(untraced)} could not be traced on any case", tone="bad"))
    headlines += [] if verdict.passed else [headline(verdict)]
    return Document(
        f"fabench: {run.suite.name}, profiled", describe_run(run), headlines, profile_notices(run), sections
    )


def sweep_sections(run: Run) -> list[Section]:
    """For a sweep, which has profiled only its losses. The first has the causes."""
    if not run.launch_profiles:
        return [Section("Why it loses")]
    losers = [call for record, *_ in losses_to_explain(run) if (call := call_of(run, record))]
    causes = diagnosis_section(run, losers)
    causes = replace(causes, title="Why it loses", items=profile_notices(run))
    if losers:
        flags = shlex.join(
            ["--only", losers[0].record.case_id, "--kernel", _as_flag(run.suite.kernel(losers[0].record.kernel))]
        )
        causes = replace(causes, footnotes=[*causes.footnotes, f"For a timeline too: fabench profile SUITE {flags}"])
    return [causes, *(replace(section, folded=True) for section in detail_sections(run, calls_of(run)))]


def _as_flag(spec: KernelSpec) -> str:
    """The suite's file does not know a kernel that came from the command line."""
    if spec.relative_to == "suite":
        return spec.name
    functions = {spec.name: spec.call, "plan": spec.plan, "prepare": spec.prepare}
    return ",".join(f"{role}={function}" for role, function in functions.items() if function)


def profile_notices(run: Run) -> list[str]:
    kernels = defaultdict(list)
    for profile in run.launch_profiles.values():
        if profile.reason:
            kernels[profile.status, profile.reason].append(profile.kernel)
    return [
        f"{'No counters' if status == 'ok' else 'No profile'} for {count(len(names), 'call')} "
        f"({shortened(', '.join(dict.fromkeys(names)), 200)}): {reason}"
        for (status, reason), names in kernels.items()
    ]


def diagnosis_section(run: Run, calls: Sequence[Call]) -> Section:
    names = CaseNames(run.suite.cases)
    columns = [Column("kernel"), Column("case"), Column("speedup", True), Column("diagnosis"), Column("next step")]
    rows = []
    for call in calls:
        record, diagnosis = call.record, diagnose(call)
        speedup = figure_cell("speedup", record.speedup, crosses_baseline(run, record))
        row = [Cell(record.kernel), Cell(names.label(record.case)), speedup]
        rows.append([*row, Cell(diagnosis.finding), Cell(diagnosis.next_step)])
    footnotes = [CROSSES_NOTE] if any(crosses_baseline(run, call.record) for call in calls) else []
    return Section("Diagnoses", names.caption, Table(columns, rows), footnotes=footnotes)


def detail_sections(run: Run, calls: Sequence[Call]) -> Iterator[Section]:
    names = CaseNames(run.suite.cases)
    by_case = defaultdict(list)
    for call in calls:
        by_case[call.record.case].append(call)
    for case, together in by_case.items():
        label = names.label(case)
        times = ", ".join(f"{call.record.kernel} {format_figure('us', call.record.latency_us)}" for call in together)
        yield Section(f"Launches: {label}", f"{case.case_id}. A timed call takes: {times}.", _launches(together))
        yield Section(f"Occupancy: {label}", table=_occupancy(together), footnotes=[_NOTE])
        yield Section(f"Counters: {label}", table=_counters(together))
        yield _lines(f"Hottest lines: {label}", together)


def _subjects(run: Run, calls: Sequence[Call]) -> list[Call]:
    """Those that get a diagnosis, the greatest loss first. A peer that is only the baseline is nobody's to change."""
    rivals = {call.record.case_id for call in calls if call.record.kernel != call.record.baseline}
    chosen = [
        call
        for call in calls
        if call.record.kernel != call.record.baseline
        or not (run.suite.kernel(call.record.kernel).is_peer and call.record.case_id in rivals)
    ]
    return sorted(chosen, key=lambda call: (run.suite.kernel(call.record.kernel).is_peer, call.record.speedup or 1))


def _headlines(run: Run, call: Call) -> list[Cell]:
    record, diagnosis = call.record, diagnose(call)
    speedup = figure_cell("speedup", record.speedup, crosses_baseline(run, record)).text
    subject = f"{record.kernel} on {CaseNames(run.suite.cases).label(record.case)}"
    subject += f", {speedup} the speed of {record.baseline}" if speedup and record.kernel != record.baseline else ""
    tone: Tone = "bad" if diagnosis.cause else "plain"
    return [Cell(f"{subject}. {diagnosis.finding}", tone=tone), Cell(f"Next step: {diagnosis.next_step}")]


def _launches(calls: Sequence[Call]) -> Table:
    columns = [Column("kernel", groups=True), Column("launch")]
    columns += [Column(title, True) for title in ("share%", "count", "time", "gap", "blocks", "threads")]
    rows = []
    for call in calls:
        for launch in call.profile.launches:
            row = [Cell(call.record.kernel), _name(launch), figure_cell("percent", call.profile.share_pct(launch))]
            row.append(_whole(launch.count if launch.count > 1 else None))
            row += [Cell(microseconds(each), each) for each in (launch.time_us, launch.gap_us)]
            rows.append([*row, _whole(launch.blocks or None), _whole(launch.threads or None)])
    return Table(columns, rows)


def _occupancy(calls: Sequence[Call]) -> Table:
    columns = [Column("kernel", groups=True), Column("launch")]
    columns += [Column(title, True) for title in ("regs", "spilled", "shared KiB")]
    columns += [
        Column("blocks/SM"),
        Column("waste%", True),
        Column("waves", True),
        Column("occupancy%", True, Room.WIDE),
    ]
    rows = []
    for call in calls:
        for launch in (each for each in call.profile.launches if each.grid):
            row = [Cell(call.record.kernel), _name(launch), _whole(launch.registers), _whole(launch.local_bytes)]
            row.append(figure_cell("percent", (launch.shared_bytes or 0) / 1024))
            fit, waves = launch.blocks_per_sm, launch.waves
            row.append(Cell(f"{fit}: {', '.join(launch.limited_by)}" if fit else "", fit))
            row += [figure_cell("percent", launch.last_wave_waste_pct), Cell(f"{waves:.2f}" if waves else "", waves)]
            rows.append([*row, figure_cell("percent", launch.occupancy_pct)])
    return Table(columns, rows)


def _counters(calls: Sequence[Call]) -> Table:
    columns = [Column("kernel", groups=True), Column("launch"), Column("nearest its peak"), Column("warps wait for")]
    columns += [Column(title, True, Room.WIDE) for title in ("SMs idle%", "HBM MB", "L2 read MB")]
    rows = []
    for call in calls:
        for launch, counters in ((each, each.counters) for each in call.profile.launches if each.counters):
            units = [f"{unit} {share:.0f}%" for unit, share in counters.units_pct.items()]
            stalls = [f"{_stall(reason)} {share:.0f}%" for reason, share in counters.stalls_pct.items()]
            row = [Cell(call.record.kernel), _name(launch), Cell(", ".join(units[:2])), Cell(", ".join(stalls[:2]))]
            row.append(figure_cell("percent", counters.idle_pct))
            sizes = (counters.dram_bytes, counters.l2_read_bytes)
            rows.append(row + [figure_cell("percent", size and size / 1e6) for size in sizes])
    return Table(columns, rows)


def _lines(title: str, calls: Sequence[Call]) -> Section:
    columns = [Column("kernel", groups=True), Column("line"), Column("samples%", True), Column("waits for")]
    rows, unplaced = [], []
    for call in calls:
        most = _BASELINE_LINES if call.record.kernel == call.record.baseline and calls[1:] else _LINES
        for launch in call.profile.launches:
            lines = launch.counters.lines if launch.counters else None
            unplaced += [function_name(launch.name)] if lines == () else []
            for rank, line in enumerate(lines or ()):
                if (rank < most and line.samples_pct >= _COLD_PCT) or _is_named(call, line):
                    row = [Cell(call.record.kernel), Cell(line.place), figure_cell("percent", line.samples_pct)]
                    rows.append([*row, Cell(_stall(line.stall) if line.stall else ""), Cell(shortened(line.text, 160))])
    note = f"No lines for {', '.join(dict.fromkeys(unplaced))}, built without line information (-lineinfo)."
    table = Table([*columns, Column("source")], rows)
    return Section(title, table=table if rows else None, items=[note] if unplaced else [])


def _is_named(call: Call, line: SourceLine) -> bool:
    return f"{line.place}." in diagnose(call).finding


def _files(run: Run, calls: Sequence[Call]) -> Section:
    names = CaseNames(run.suite.cases)
    rows = []
    for call in calls:
        profile, ids = call.profile, [each.counters.report_id for each in call.profile.launches if each.counters]
        row = [Cell(names.label(call.record.case)), Cell(profile.kernel), Cell(profile.timeline or "")]
        rows.append([*row, Cell(profile.report or ""), Cell(" ".join(map(str, ids)))])
    columns = [
        Column("case", groups=True),
        Column("kernel"),
        Column("timeline"),
        Column("report"),
        Column("IDs", needs=Room.WIDE),
    ]
    caption = "Open a timeline in Perfetto (ui.perfetto.dev), and a report in Nsight Compute (ncu-ui)."
    return Section("Files", caption, Table(columns, rows), folded=True)


def _name(launch: KernelLaunch) -> Cell:
    return Cell(function_name(launch.name))


def _whole(number: int | None) -> Cell:
    return Cell() if number is None else Cell(f"{number:,}", number)


def _stall(reason: str) -> str:
    return f"{stall_of(reason).waits_for} ({reason})"
