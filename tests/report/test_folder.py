import io
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from rich.console import Console

from fabench.errors import RunFolderError
from fabench.report import folder as reports
from fabench.report.document import Cell, Document, Plot, Section
from fabench.report.markdown import MOST_CHARACTERS, render_markdown
from fabench.report.terminal import print_run
from fabench.results import RunWriter, read_run, write_file
from fabench.suite import Selection
from fabench.verdict import compare, judge
from tests.verdict.runs import CPU, make_run, timed

FIGURES = {"tflops": 600, "effective_gbps": 100, "hbm_pct": 5, "sram_pct": 90}
FP8 = {"precision": "fp8", "rel_error": 0.05, **FIGURES}
KERNELS = {
    "fused": timed(90, **FIGURES),
    "fused-fp8": timed(50, preparation="included", quant_error=0.04, kernel_error=0.03, **FP8),
    "fa3-fp8": timed(70, preparation="excluded", **FP8),
}
GATES = [
    {"metric": "speedup", "min": 1.0},
    {"kernel": "fused-fp8", "metric": "speedup", "min": 3.0},
    {"metric": "tensor_pct", "min": 50},
]
HOSTILE = ["<script>alert(1)</script>", "=1+1", "../x", "a$b$", r"$\bad{$", "a|b", "_[x](y)*`", "&lt;", "1. x", "日本"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.addresses = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def rendered(markdown):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


def write(run, folder, **options):
    reports.write_reports(run, judge(run), folder, **options)
    return [(folder / name).read_text() for name in ("report.md", "report.html", "junit.xml")]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(reports, "draw_plots", lambda run, history: [])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    cases = [{"kv_len": length} for length in (1024, 2048, 4096)] + [{"op": "decode", "batch": 8, "kv_len": 4096}]
    cases += [{"kv_len": 4096, "inputs": "outliers", "outlier_share": share} for share in (1e-4, 1e-3, 1e-2)]
    run, folder = (
        make_run(KERNELS, GATES, cases=cases, selection=Selection(profile=False)),
        tmp_path_factory.mktemp("run"),
    )
    return folder, *write(run, folder, history=[run])


def test_every_plot_is_written_linked_and_embedded(written):
    folder, markdown, html, _ = written
    names = {"speedup", "latency", "tflops", "bandwidth", "hbm", "sram", "roofline", "trend"}
    names |= {"error", "error_outliers", "error_parts", "tradeoff"}
    assert {path.stem for path in (folder / "plots").iterdir()} == names
    assert set(re.findall(r"\]\(plots/(\w+)\.png\)", markdown)) == names
    assert all(len(Image.open(path).getcolors()) > 5 for path in (folder / "plots").iterdir())
    addresses = [address for address in Page(html).addresses if not address.startswith("#")]
    assert [address[:22] for address in addresses] == ["data:image/png;base64,"] * len(names)


def test_the_verdict_comes_first(written):
    for page in (rendered(written[1]), Page(written[2].partition("<body>")[2])):
        assert [text for text in page.texts if text][
            1
        ] == "FAILED: 1 gate passed, 1 failed, 1 skipped; 28 records timed and checked"


def test_only_what_failed_the_summary_and_the_speedup_plot_are_unfolded(written):
    for text, page in ((written[1], rendered), (written[2].partition("<body>")[2], Page)):
        opening, _, rest = text.partition("<details")
        titles = [title for title in page(opening).texts if title in ("Failed gates", "Summary", "Speedup")]
        assert titles == ["Failed gates", "Summary", "Speedup"]
        assert len(page(opening).addresses) == 1 and "passed" not in page(opening).texts
        assert {"Where each kernel loses most", "Advice", "Gates: 1 passed, 1 skipped"} <= set(page(rest).texts)
        assert "<section" not in rest and "\n## " not in rest


def test_under_strict_what_was_left_out_is_what_failed(tmp_path, no_plots):
    run = make_run({"fused": timed(90), "cudnn": {"status": "unsupported"}}, GATES[2:])
    reports.write_reports(run, judge(run, strict=True), tmp_path)
    opening = (tmp_path / "report.md").read_text().partition("## Summary")[0]
    assert "| skipped |" in opening and "cudnn on w/" in opening


def test_precisions_and_preparation_are_marked(written):
    for page in (rendered(written[1]), Page(written[2])):
        assert {"1.11x", "2.00x†", "1.43x†", "2.000†"} <= set(page.texts)
        assert not {"1.11x†", "2.00x", "1.43x"} & set(page.texts)
        assert "preparation included: fused-fp8 in prefill and decode." in " ".join(page.texts)
        assert "ready-made, preparation not timed: fa3-fp8 in prefill and decode." in " ".join(page.texts)


@pytest.mark.parametrize("prefill_status", ["ok", "wrong"])
def test_preparation_is_stated_for_each_op(tmp_path, no_plots, prefill_status):
    by_op = {"prefill": {"preparation": "included", "status": prefill_status}, "decode": {"preparation": "excluded"}}
    kernels = {"fused-fp8": lambda case: timed(50, **by_op[case.op]), "fa3-fp8": KERNELS["fa3-fp8"]}
    run = make_run(kernels, cases=[{"kv_len": 4096}, {"op": "decode", "kv_len": 4096}])
    console = Console(file=io.StringIO())
    print_run(run, judge(run), console)
    for text in (console.file.getvalue(), *write(run, tmp_path)[:2]):
        assert "not timed: fa3-fp8 in prefill and decode; fused-fp8 in decode." in " ".join(text.split())
        assert ("preparation included: fused-fp8 in prefill." in text) == (prefill_status == "ok")


def test_junit_has_a_test_per_gate(written):
    suite = ElementTree.fromstring(written[3]).find("testsuite")
    assert [test[0].tag for test in suite] == ["system-out", "failure", "skipped"]
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]


def test_junit_keeps_to_the_common_schema(written):
    """Jenkins' junit-10.xsd: by element, the attributes that it must have, and those that it may have too."""
    schema = {
        "testsuites": (set(), {"name", "time", "tests", "failures", "errors"}),
        "testsuite": ({"name", "tests", "failures", "errors"}, {"skipped", "time", "timestamp"}),
        "testcase": ({"name"}, {"classname", "time"}),
        "failure": (set(), {"type", "message"}),
        "skipped": (set(), {"type", "message"}),
        "system-out": (set(), set()),
    }
    for element in ElementTree.fromstring(written[3]).iter():
        required, optional = schema[element.tag]
        assert required <= set(element.attrib) <= required | optional


def test_junit_is_red_whenever_the_run_fails(tmp_path, no_plots):
    run = make_run({"fused": {"status": "crashed", "reason": "\x1b[31mboom\0"}})
    failures = ElementTree.fromstring(write(run, tmp_path)[2]).findall(".//failure")
    assert len(failures) == 3
    assert "boom" in failures[0].get("message")


def test_cpu_times_are_no_speed_result(tmp_path, no_plots):
    for text in write(make_run(KERNELS, environment=CPU), tmp_path)[:2]:
        assert "No speed result" in text
        assert "Results: w (CPU times: no speed result)" in text


def test_hostile_names_stay_text(tmp_path):
    kernels = {name: timed(50, config=name, **FIGURES) for name in HOSTILE}
    run = make_run(kernels, [{"kernel": name, "metric": "speedup", "min": 9} for name in HOSTILE], name="../$<b>|^$")
    markdown, html, junit = write(run, tmp_path / "run")
    for page, scripts in ((rendered(markdown), 0), (Page(html), 1)):
        assert set(HOSTILE) <= set(page.texts)
        assert page.tags.count("script") == scripts
        assert not {"b", "em", "code", "ol"} & set(page.tags)
    assert "a$b$" not in markdown
    names = [test.get("name") for test in ElementTree.fromstring(junit).iter("testcase")]
    assert names == [f"{name} speedup >= 9" for name in HOSTILE]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_without_records_still_gets_reports(tmp_path):
    markdown, _, _ = write(make_run({"fa3": None, "fused": None}, GATES[:1]), tmp_path)
    assert "INCOMPLETE: 3 of 3 cases" in markdown


def test_a_large_run_fits_a_pull_request(tmp_path, no_plots):
    markdown, html, _ = write(make_run(KERNELS, cases=[{"kv_len": n} for n in range(1, 401)]), tmp_path)
    assert len(markdown) <= MOST_CHARACTERS
    assert "more in report.html" in markdown
    assert html.count("<tr>") > 1600


def test_a_comparison_alone_and_within_a_run(tmp_path, no_plots):
    old, new = make_run({"fused": timed(50)}), make_run({"fused": timed(55)})
    comparison = compare(old, new)
    reports.write_comparison(comparison, tmp_path)
    alone = [(tmp_path / f"comparison.{kind}").read_text() for kind in ("md", "html", "xml")]
    for text in alone + write(new, tmp_path, comparison=comparison):
        assert "REGRESSED: 6 regressions in 6 records" in text
        assert "+10.0% time" in text


def plots_in(folder):
    return {path.name: path.read_bytes() for path in (folder / "plots").iterdir()}


def draw(monkeypatch, **pngs):
    monkeypatch.setattr(reports, "draw_plots", lambda *_: [Plot(name, "A [plot]", png) for name, png in pngs.items()])


def test_the_users_plots_stay_and_the_report_shows_its_own(tmp_path, monkeypatch):
    mine = {"latency.png": b"my latency", "mine.png": b"mine"}
    for name, content in mine.items():
        write_file(tmp_path / "plots" / name, content)
    run = make_run({"fused": {"status": "crashed", "reason": "see ](plots/mine.png)\n![x](plots/mine.png)"}})
    RunWriter(tmp_path, run.info).close()
    draw(monkeypatch, latency=b"first", trend=b"trend")
    write(run, tmp_path)
    draw(monkeypatch, latency=b"second")
    markdown, _, _ = write(run, tmp_path)
    assert rendered(markdown).addresses == ["plots/latency-2.png"]
    assert plots_in(tmp_path) == mine | {"latency-2.png": b"second"}
    RunWriter(tmp_path, run.info, force=True).close()
    assert plots_in(tmp_path) == mine


def test_a_stored_runs_plots_are_replaced_unless_the_user_changed_them(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "results/stored_v1_with_pages", tmp_path, dirs_exist_ok=True)
    (tmp_path / "plots/latency.png").write_bytes(b"annotated")
    draw(monkeypatch, latency=b"new latency", speedup=b"new speedup")
    write(read_run(tmp_path), tmp_path)
    expected = {"latency.png": b"annotated", "latency-2.png": b"new latency", "speedup.png": b"new speedup"}
    assert plots_in(tmp_path) == expected


def test_rebuilding_deleted_pages_doubles_no_plot(tmp_path, monkeypatch):
    draw(monkeypatch, latency=b"png")
    write(make_run(KERNELS), tmp_path)
    (tmp_path / "report.html").unlink()
    write(make_run(KERNELS), tmp_path)
    assert plots_in(tmp_path) == {"latency.png": b"png"}


def test_a_report_that_is_cut_short_still_links_its_plots():
    sections = [*[Section("long", items=["x" * 900] * 3)] * 30, Section("Plots", plots=[Plot("latency", "L", b"")])]
    markdown = render_markdown(Document("t", "s", [Cell("PASSED")], sections=sections), "report.html")
    assert "The rest is in" in markdown and len(markdown) <= MOST_CHARACTERS
    assert rendered(markdown).addresses == ["plots/latency.png"]


@pytest.mark.parametrize("kind", ["md", "html", "xml"])
@pytest.mark.parametrize("stem", ["report", "comparison"])
def test_a_report_replaces_only_a_report(tmp_path, no_plots, stem, kind):
    run = make_run(KERNELS)

    def publish():
        return write(run, tmp_path) if stem == "report" else reports.write_comparison(compare(run, run), tmp_path)

    publish()
    publish()
    (path,) = tmp_path.glob(f"*.{kind}")
    mine = {"md": "# fabench notes", "html": "<!doctype html><title>x</title>", "xml": "<?xml ?>\n<testsuites/>"}[kind]
    path.write_text(mine)
    with pytest.raises(RunFolderError, match=f"{path.name}, which fabench did not write"):
        publish()
    assert path.read_text() == mine


def test_nothing_here_imports_torch():
    code = "import sys, fabench.report.folder, fabench.report.terminal; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
