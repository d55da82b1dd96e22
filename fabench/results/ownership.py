"""Telling a run's files from the user's, in a folder that holds both."""

import codecs
import os
import re
from base64 import b64encode
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from fabench.errors import RunFolderError
from fabench.results.files import writing
from fabench.results.launches import LaunchProfile

# How every release has begun each kind of report.
_BEGINNINGS = {
    ".md": rb"# fabench: ",
    ".html": rb"<!doctype html>[\s\S]*<title>fabench: ",
    ".xml": rb'<\?xml .*\s+<testsuites name="[^"]*" tests="\d+" failures="\d+" errors="0"( skipped="\d+")?>',
    ".csv": rb"case_id,workload,",
}
COMPARISON_FILES = ("comparison.md", "comparison.html", "comparison.xml")
PROFILE_PAGES = ("profile.md", "profile.html")
PROFILES_FOLDER = "profiles"
_PROFILE_FILE = re.compile(rf"{PROFILES_FOLDER}/[\w-]+\.(json|ncu-rep)")
_PAGES = ("report.md", "report.html")
_PLOT_LINK = re.compile(rb"^!\[.*\]\((plots/[\w-]+\.png)\)\r?$", re.MULTILINE)


def is_report(path: Path) -> bool:
    """Whether fabench wrote this Markdown, HTML, JUnit or CSV file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(_BEGINNINGS[path.suffix], file.read(4096).removeprefix(codecs.BOM_UTF8)))


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Reports have fixed names, so a file of the user's that has one of them stops the command."""
    for path in map(folder.joinpath, names):
        with writing(path):
            if os.path.lexists(path) and not is_report(path):
                raise RunFolderError(f"a report would replace {path}, which fabench did not write; move it away")


def own_plots(folder: Path) -> list[Path]:
    """The reports are the list of a run's plots: report.md links each, and report.html holds its very bytes."""
    markdown, page = (path.read_bytes() if path.is_file() else b"" for path in map(folder.joinpath, _PAGES))
    linked = {folder / link.decode() for link in _PLOT_LINK.findall(markdown)}
    plots = (path for path in linked if path.is_file() and path.stat().st_size < len(page))
    return [path for path in plots if b';base64,%b"' % b64encode(path.read_bytes()) in page]


def own_profile_files(folder: Path, profiles: Iterable[LaunchProfile]) -> set[Path]:
    """The timelines, reports and pages that `fabench profile` has left. A stored name leads nowhere else."""
    names = {name for each in profiles for name in (each.timeline, each.report) if name}
    kept = {folder / name for name in names if _PROFILE_FILE.fullmatch(name) and (folder / name).is_file()}
    return kept | set(filter(is_report, map(folder.joinpath, PROFILE_PAGES)))


def free_path(path: Path, content: bytes | None = None) -> Path:
    """`path`, or else the first of `name-2`, `name-3` and so on, where writing `content` would lose nothing."""
    for number in count(1):
        other = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        if not os.path.lexists(other) or (content is not None and _holds(other, content)):
            break
    return other


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
