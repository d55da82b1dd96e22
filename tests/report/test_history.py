"""The history's page, and the filter of every page."""

import html
import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from benchmarks.history_search import ORDINARY, Simulation
from fabench.report.document import Cell, Column, Document, Section, Table
from fabench.report.history import HistoryReport
from fabench.report.page import render_html
from fabench.verdict.history.judgement import HistoryVerdict
from fabench.verdict.history.survey import Survey
from tests.report.test_folder import Page

SUBJECT = '</title></svg><script>alert(1)</script>" onload="x &lt; \x1b[2J'
BROWSER = shutil.which("chromium")


def truth(case, at):
    return "wrong" if at == 12 else 1.02 if case == 1 and at >= 7 else 1


@pytest.fixture(scope="module")
def page():
    simulation = Simulation(truth, (ORDINARY,) * 2)
    survey = simulation.run(0, 32).survey
    commits = [each._replace(subject=SUBJECT, tags=("<i>",)) for each in survey.commits]
    commits[7] = commits[7]._replace(parents=(commits[6].id, "fe" * 20))
    survey = Survey(replace(survey.question, commits=commits), survey.history)
    return render_html(HistoryReport(HistoryVerdict(survey, simulation.suite), "a..b").document())


def in_browser(page, script, folder):
    """What the body of a function returns, once the page has loaded."""
    probe = f"<script>document.title = JSON.stringify((() => {{ {script} }})())</script></body>"
    (folder / "page.html").write_text(page.replace("</body>", probe))
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={folder}", "--dump-dom"]
    dom = subprocess.run([BROWSER, *flags, folder / "page.html"], capture_output=True, text=True, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


def test_each_case_has_a_chart_and_the_one_with_a_step_comes_first(page):
    slowed, steady = re.findall("<figure.*?</figure>", page, re.DOTALL)
    assert ("prefill: 2K" in slowed, 'class="loss"' in slowed, 'class="loss"' in steady) == (True, True, False)
    heights = [float(y) for y in re.findall(r'<circle cx="[\d.]+" cy="([\d.]+)"', slowed)]
    assert min(heights[:3]) > max(heights[3:]) + 50
    assert (steady.count("<circle"), steady.count('class="cross"')) == (9, 1)
    assert "the range c6..fe looks inside it" in page


def test_subjects_and_tags_stay_text_and_nothing_is_fetched(page):
    parsed = Page(page)
    assert (parsed.tags.count("script"), "i" in parsed.tags, parsed.addresses) == (1, False, [])
    assert SUBJECT.replace("\x1b", "\ufffd") in parsed.texts
    assert '" onload' not in page


@pytest.mark.parametrize("factor", [1e-3, 0.3, 1, 3.5, 1e4])
def test_any_change_fits_the_frame_and_has_ticks(factor):
    verdict = Simulation(lambda case, at: factor if at else 1, (ORDINARY,)).run(0, 1)
    [chart] = next(each.charts for each in HistoryReport(verdict, "").document().sections if hasattr(each, "charts"))
    _, top, _, bottom = chart.frame
    assert all(top < point.y < bottom for point in chart.lines[0].points)
    assert 2 <= len(chart.y_ticks) <= 7


def test_a_report_can_be_made_at_every_moment_of_a_search():
    for jobs in range(30):
        simulation = Simulation(lambda case, at: "unbuilt" if at in (0, 32) else truth(case, at), (ORDINARY,) * 2)
        verdict = simulation.run(0, 32, jobs=jobs)
        assert ("UNFINISHED" in render_html(HistoryReport(verdict, "").document())) != verdict.finished
    assert verdict.finished


@pytest.mark.long
@pytest.mark.skipif(not BROWSER, reason="needs chromium")
def test_a_point_shows_its_commit_subject_and_figure(page, tmp_path):
    script = """
        const dot = document.querySelectorAll("circle")[3].getBoundingClientRect();
        const where = { clientX: dot.x + dot.width / 2, clientY: dot.y + dot.height / 2 };
        document.querySelector(".chart").dispatchEvent(new PointerEvent("pointermove", where));
        return document.querySelector(".tip:not([hidden])").textContent;
    """
    commit, subject, figure, step = in_browser(page, script, tmp_path).split("\n")
    assert (commit[:2], subject[:22], figure[:14], step[-7:]) == ("c7", SUBJECT[:22], "fused: 1.33 ms", "from c6")


@pytest.mark.long
@pytest.mark.skipif(not BROWSER, reason="needs chromium")
def test_the_filter_keeps_the_rows_that_have_every_word(tmp_path):
    def section(title, *rows, folded):
        table = Table([Column("case"), Column("kernel")], [list(map(Cell, row.split())) for row in rows])
        return Section(title, table=table, folded=folded)

    sections = [section("Prefill", "4K fused", "64K fused-fp8", folded=False), section("Decode", "4K a(b", folded=True)]
    expected = {
        "4k": ["4Kfused", "4Ka(b"],
        "fused": ["4Kfused", "64Kfused-fp8"],
        '"fused"': ["4Kfused"],
        "decode 4K": ["4Ka(b"],
        "(": ["4Ka(b"],
        ".*": [],
        "": ["4Kfused", "64Kfused-fp8"],
    }
    script = f"""
        const box = document.querySelector("#filter:not([hidden]) input");
        return {json.dumps(list(expected))}.map((words) => {{
            box.value = words;
            box.dispatchEvent(new Event("input"));
            const shown = [...document.querySelectorAll("tbody tr")].filter((row) => row.checkVisibility());
            return shown.map((row) => row.textContent.trim());
        }});
    """
    assert in_browser(render_html(Document("", "", [], sections=sections)), script, tmp_path) == list(expected.values())
