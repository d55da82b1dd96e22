"""Files that a compiler reads or writes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fabench.revisions.git import listed

SOURCE_SUFFIXES = (
    ".cu",
    ".cuh",
    ".c",
    ".cc",
    ".cpp",
    ".cxx",
    ".h",
    ".hh",
    ".hpp",
    ".hxx",
    ".inl",
    ".inc",
    ".ptx",
    ".pyx",
)
BINARY_SUFFIXES = (".so", ".o", ".a", ".cubin", ".fatbin")
NATIVE_SUFFIXES = (*SOURCE_SUFFIXES, *BINARY_SUFFIXES)
_INCLUDE = re.compile(rb'#\s*include\s*["<](?:[^">\n]*/)?([^">/\n]+)[">]')


def is_source(path: Path) -> bool:
    return path.suffix in SOURCE_SUFFIXES


def is_binary(path: Path) -> bool:
    return path.suffix in BINARY_SUFFIXES


def tracked_sources(repository: Path) -> list[Path]:
    """Without those of its submodules."""
    return [path for name in listed(repository, "ls-files") if is_source(path := repository / name)]


def with_includes(sources: Iterable[Path], candidates: Iterable[Path]) -> set[Path]:
    """The sources, and the candidates that they include, at any depth. The search path is unknown, so names decide."""
    by_name = defaultdict(list)
    for path in candidates:
        by_name[path.name].append(path)
    found = set(waiting := list(sources))
    while waiting:
        with suppress(OSError):
            for name in _INCLUDE.findall(waiting.pop().read_bytes()):
                included = by_name.pop(name.decode(errors="replace"), [])
                found.update(included)
                waiting += included
    return found
