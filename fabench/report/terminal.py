"""Reports on a terminal. Everything is printed as `Text`, so that no name is read as rich's markup."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from fabench.errors import worst
from fabench.ncu import Report, summarise
from fabench.ncu.counters import duration_ns
from fabench.report import run_sections
from fabench.report.comparison_sections import comparison_document
from fabench.report.document import Cell, Column, Document, Room, Section, Table, printable, shortened
from fabench.report.figures import figure_cell
from fabench.report.grid import MOST_ROWS, STYLES, grid_of
from fabench.report.profile import sweep_sections
from fabench.report.verdict_sections import failure_sections, gates_section, headline, remark_sections, verdict_sections
from fabench.report.wrapping import fill
from fabench.results import Run
from fabench.verdict import Comparison, Verdict

_WIDE_COLUMNS = 110


def print_run(run: Run, verdict: Verdict, console: Console) -> None:
    """The answer comes last, where the eye rests on a terminal. Gates that clearly pass are only counted."""
    tables = [*run_sections.result_sections(run), run_sections.losses_section(run)]
    _print(f"{run.suite.name}: {run_sections.describe_run(run)}", console, "bold")
    sections = [
        *(replace(section, footnotes=()) for section in tables),
        sweep_sections(run)[0],
        *remark_sections(verdict),
        gates_section(verdict, doubtful_only=True),
        run_sections.summary_section(run),
        *failure_sections(verdict),
    ]
    _print_sections(sections, console)
    _print_ending(verdict.notices, [headline(verdict)], console)


def print_verdict(verdict: Verdict, console: Console) -> None:
    _print_sections(verdict_sections(verdict), console)
    _print_ending(verdict.notices, [headline(verdict)], console)


def print_comparison(comparison: Comparison, console: Console, verdict: Verdict | None = None) -> None:
    """`verdict` is that on the new run, which has the last line where it decides the exit code."""
    document = comparison_document(comparison)
    _print(document.subtitle, console)
    _print_sections(document.sections[::-1], console)
    decides = verdict and worst(verdict.exit_code, comparison.exit_code) != comparison.exit_code
    _print_ending(
        document.notices, [*document.headlines, *([headline(verdict)] if verdict and decides else [])], console
    )


def print_document(document: Document, console: Console) -> None:
    _print(f"{document.title}: {document.subtitle}", console, "bold")
    _print_sections(document.sections, console)
    _print_ending(document.notices, document.headlines, console)


def print_launches(report: Report, console: Console) -> None:
    shares = {
        "sram_pct": "SRAM%",
        "sram_bandwidth_pct": "SRAM bw%",
        "bank_conflict_pct": "conflicts%",
        "tensor_pct": "tensor%",
    }
    columns = [Column("#", True), Column("kernel"), *(Column(name, True) for name in ("count", "duration", "DRAM MB"))]
    averaged = any(launch.invocations > 1 for launch in report.launches)
    rows = []
    for number, launch in enumerate(report.launches):
        figures, duration = summarise([launch]), duration_ns(launch)
        row = [Cell(str(number)), Cell(shortened(launch.kernel.removeprefix("void "), 100))]
        row.append(Cell(f"{launch.invocations:,}" if averaged else ""))
        row.append(figure_cell("us", duration and duration / 1e3))
        row.append(figure_cell("amount", figures.dram_bytes and figures.dram_bytes / 1e6))
        rows.append(row + [figure_cell(name, getattr(figures, name)) for name in shares])
    table = Table(columns + [Column(title, True) for title in shares.values()], rows)
    note = "Durations under the profiler are not latencies. --json gives every launch with all its metrics."
    caption = "Each row is the average of its count of launches." if averaged else ""
    _print_sections([Section("Launches", caption, table, footnotes=[note])], console)


def _print_ending(notices: Sequence[str], headlines: Sequence[Cell], console: Console) -> None:
    console.print()
    for notice in notices:
        _print(notice, console, STYLES["doubt"])
    for line in headlines:  # never broken, so that the verdict is the last line at any width
        console.print(Text(printable(line.text), style=f"bold {STYLES[line.tone]}"), soft_wrap=True)


def _print_sections(sections: Iterable[Section], console: Console) -> None:
    for section in filter(None, sections):
        console.print()
        _print(section.title, console, "bold")
        if section.caption:
            _print(section.caption, console)
        if section.table:
            table = section.table.fitted(Room.WIDE if console.width >= _WIDE_COLUMNS else Room.NARROW)
            grid, left_out = grid_of(table, console.width)
            console.print(grid)
            if left_out:
                _print(f"A wider terminal also shows: {', '.join(left_out)}.", console, "dim")
        for item in section.items[:MOST_ROWS]:
            _print(item, console, bullet="- ")
        if section.command:
            console.print(Text(f"- {printable(section.command)}"), soft_wrap=True)
        if (more := len(section.table.rows if section.table else section.items) - MOST_ROWS) > 0:
            _print(f"... and {more:,} more", console)
        for footnote in section.footnotes:
            _print(footnote, console, "dim")


def _print(text: str, console: Console, style: str = "", bullet: str = "") -> None:
    console.print(Text(fill(printable(text), console, bullet), style=style), soft_wrap=True)
