"""The manual's links lead somewhere, its suites load, and its Python examples run."""

import re
import shutil
from pathlib import Path

import pytest

from fabench.suite import parse_suite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each as its file and its anchor. Addresses on the web are left out."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = (each.partition("#") for each in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text))
    return [((page.parent / name).resolve() if name else page.resolve(), anchor) for name, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = [(path, name) for path, name in links(page) if not path.exists() or (name and name not in anchors(path))]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {path for path, _ in links(PAGES[0])} == set()


def test_the_source_names_only_pages_that_exist():
    folders = ("fabench", "kernels", "suites", "benchmarks", "docs/examples")
    files = [path for folder in folders for kind in ("py", "yaml") for path in (ROOT / folder).rglob(f"*.{kind}")]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and {name for name in named if not (ROOT / name).exists()} == set()


def test_every_suite_that_the_manual_shows_loads(tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "synthetic-trace.csv", tmp_path / "requests.csv")
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    suites = [parse_suite(block, tmp_path / "suite.yaml") for block in blocks if "workloads:" in block]
    assert suites and all(suite.cases for suite in suites)


def run_examples(page):
    """A page's `python` blocks continue each other. A fragment that cannot run alone is fenced as `py`."""
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


@pytest.mark.long
@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("api", "decode", "kv-cache", "fp8", "pytorch"))]
)
def test_the_librarys_examples_run(page):
    out = run_examples(page)["out"]
    assert out.isfinite().all() and out.any()


def test_the_example_that_reads_a_stored_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert run_examples("docs/reports.md")["table"]["fused"].max() > 100
