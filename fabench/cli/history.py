"""`fabench history`, from its parsed flags to its exit code."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from fabench.cli.commands import chosen_cases
from fabench.report import terminal
from fabench.report.history import HistoryReport
from fabench.report.history_json import history_json
from fabench.report.junit import render_junit
from fabench.report.markdown import render_markdown
from fabench.report.page import render_html
from fabench.results import write_file
from fabench.results.history import HistoryFolder
from fabench.results.ownership import check_replaceable
from fabench.revisions.checkout import commit_of, working_tree
from fabench.runner.history import HistoryRun
from fabench.runner.progress import remark
from fabench.suite import Selection
from fabench.verdict.history.judgement import HistoryVerdict

_REPORTS = ("history.html", "history.md", "history.xml")


def trace_history(
    file: str,
    commits: str,
    *,
    out: Path,
    only: str | None,
    kernels: Sequence[str],
    samples: int,
    speed_tolerance: float | None,
    strict: bool,
    retry: bool,
    force: bool,
    device: str | None,
    as_json: bool,
) -> int:
    check_replaceable(out, _REPORTS)
    with HistoryRun(file, commits, kernels) as run:
        cases = chosen_cases(run.suite, Selection(only=only))
        run.refuse_uncommitted(cases)
        notices = list(_notices(run))
        with HistoryFolder(out, force) as folder:
            try:
                # Before each measurement too, so that a kill leaves no earlier verdict in the folder.
                for survey in run.run(folder, cases, device, samples, speed_tolerance, retry):
                    verdict = HistoryVerdict(survey, run.suite, strict, run.outside)
                    report = HistoryReport(verdict, f"{run.first}..{run.last}", notices)
                    _write(report, out)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("Finished cases are stored, and the same command goes on from there")
                if force:
                    interrupt.add_note("if you leave --force out")
                raise
    remark(f"The charts are in {out / _REPORTS[0]}")
    if as_json:
        print(history_json(verdict))
    else:
        terminal.print_document(report.document(brief=True), Console())
    return verdict.exit_code


def _notices(run: HistoryRun) -> Iterator[str]:
    repository, start, end = run.project.repository, run.commits[0], run.commits[-1]
    if commit_of(repository, run.first) != start.id:
        yield f"{run.last} branched off before {run.first}, so the range starts where they part, at {start.short}."
    if working_tree(repository).commit == f"{end.id}-dirty":
        yield "Uncommitted changes to the kernels are not measured; `fabench ab` times those."


def _write(report: HistoryReport, out: Path) -> None:
    page, markdown, junit = _REPORTS
    write_file(out / page, render_html(report.document()))
    write_file(out / markdown, render_markdown(report.document(brief=True), page))
    write_file(out / junit, render_junit(f"history {report.verdict.suite.name}", list(report.checks())))
