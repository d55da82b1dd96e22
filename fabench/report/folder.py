"""Write the reports of a run, or of a comparison, into a folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fabench.report import run_sections
from fabench.report.comparison_sections import comparison_document
from fabench.report.document import Document, Plot, Section
from fabench.report.junit import comparison_checks, render_junit, verdict_checks
from fabench.report.markdown import render_markdown
from fabench.report.page import render_html
from fabench.report.plots import draw_plots
from fabench.report.profile import profile_document, sweep_sections
from fabench.report.verdict_sections import gates_section, remark_sections
from fabench.results import Run, write_file, writing
from fabench.results.ownership import COMPARISON_FILES, PROFILE_PAGES, check_replaceable, free_path, own_plots
from fabench.verdict import Comparison, Verdict


def write_reports(
    run: Run, verdict: Verdict, folder: Path, *, comparison: Comparison | None = None, history: Sequence[Run] = ()
) -> None:
    """report.md, report.html, junit.xml and plots/. `history` holds earlier runs, oldest first, for the trend."""
    check_replaceable(folder, ("report.md", "report.html", "junit.xml"))
    plots = _make_room(draw_plots(run, history), folder)
    document = run_sections.run_document(run, verdict)
    checks = list(verdict_checks(verdict))
    changes: list[Section] = []
    if comparison:
        against = comparison_document(comparison)
        regressions, *changes = against.sections
        document = replace(
            document,
            headlines=[*document.headlines, *against.headlines],
            notices=[*document.notices, *against.notices],
            sections=[*document.sections, regressions],
        )
        checks += comparison_checks(comparison)
    results = run_sections.result_sections(run)
    if run.suite.deployment:
        results += run_sections.case_sections(run)
        plots = [plot._replace(leads=False) for plot in plots]
    causes, *launches = sweep_sections(run)
    sections = [
        *document.sections,
        run_sections.summary_section(run),
        Section("Speedup", plots=[plot for plot in plots if plot.leads]),
        causes,
        *(section for section in results if not section.folded),
        run_sections.losses_section(run),
        *launches,
        *remark_sections(verdict),
        *(replace(section, folded=True) for section in changes),
        gates_section(verdict),
        Section("More plots", plots=[plot for plot in plots if not plot.leads], folded=True),
        *(section for section in results if section.folded),
        run_sections.environment_section(run),
    ]
    # The pages come first, since a plot that they do not list would count as the user's.
    _write_pages(replace(document, sections=sections), folder, "report")
    write_file(folder / "junit.xml", render_junit(run.suite.name, checks))
    for plot in plots:
        write_file(_path(plot, folder), plot.png)


def write_comparison(comparison: Comparison, folder: Path) -> None:
    """Named apart from a run's reports, so that the folder may be a run's."""
    check_replaceable(folder, COMPARISON_FILES)
    _write_pages(comparison_document(comparison), folder, "comparison")
    write_file(folder / "comparison.xml", render_junit(comparison.new.suite.name, list(comparison_checks(comparison))))


def write_profile(run: Run, verdict: Verdict, folder: Path) -> None:
    check_replaceable(folder, PROFILE_PAGES)
    _write_pages(profile_document(run, verdict), folder, "profile")


def _make_room(plots: Sequence[Plot], folder: Path) -> list[Plot]:
    """Removes the last report's plots, and renames each new one whose name a file of the user's has."""
    with writing(folder):
        for path in own_plots(folder):
            path.unlink()
        return [plot._replace(name=free_path(_path(plot, folder), plot.png).stem) for plot in plots]


def _path(plot: Plot, folder: Path) -> Path:
    return folder / "plots" / f"{plot.name}.png"


def _write_pages(document: Document, folder: Path, name: str) -> None:
    write_file(folder / f"{name}.md", render_markdown(document, f"{name}.html"))
    write_file(folder / f"{name}.html", render_html(document))
