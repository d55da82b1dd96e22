"""Which files of the user's, and which packages, this process has run, compiled or linked, however it found them."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from fabench.results.digests import PACKAGE
from fabench.revisions.imports import is_installed, site_of
from fabench.revisions.native import NATIVE_SUFFIXES, is_binary

_WORD = re.compile(r"""[^\s'"=;]+""")


class Loads:
    """Make it once the harness is imported, and before any kernel is. It stays for the life of the process."""

    def __init__(self) -> None:
        tops = [module for name, module in sys.modules.items() if "." not in name]
        self._harness = {Path(each).resolve() for module in tops for each in vars(module).get("__path__", ())}
        self._names: set[tuple[str, str]] = set()  # each with the folder that it is relative to
        self._reported = self._mapped()
        sys.addaudithook(self._notice)

    def new(self) -> tuple[Path, ...]:
        """Those since the last call."""
        names = (self._names | self._mapped()) - self._reported
        self._reported |= names
        paths = {Path(os.path.realpath(os.path.join(*name))) for name in names}
        return tuple(sorted({each for path in paths for each in self._tracked(path)}))

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            self._add(getattr(arguments[0], "co_filename", ""), ".py")
        elif event == "open":
            self._add(arguments[0], NATIVE_SUFFIXES)
        elif event in ("subprocess.Popen", "os.system"):
            command, folder = arguments[1:3] if event == "subprocess.Popen" else (arguments[0], None)
            for argument in map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command):
                for word in (argument, *_WORD.findall(argument)):
                    self._add(os.path.join(os.fsdecode(folder or ""), word), NATIVE_SUFFIXES)

    def _add(self, name: object, suffixes: str | tuple[str, ...]) -> None:
        if isinstance(name, str | bytes | os.PathLike) and (text := os.fsdecode(name)).endswith(suffixes):
            self._names.add(("" if os.path.isabs(text) else os.getcwd(), text))

    def _mapped(self) -> set[tuple[str, str]]:
        """The system's libraries end in a version."""
        with suppress(OSError):
            rows = (os.fsdecode(line).split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines())
            return {("", row[5]) for row in rows if row[5:] and is_binary(Path(row[5]))}
        return set()

    def _tracked(self, path: Path) -> list[Path]:
        """The file itself if it is the user's, or else the packages from an index that it may belong to."""
        if not (self._harness.isdisjoint(path.parents) and os.path.isfile(path)):
            return []
        if site := site_of(path):
            top = path.relative_to(site).parts[0]
            return [path] if top in _installed_from_source(site) else _packages(site).get(top, [])
        return [] if is_installed(path) else [path]


@cache
def _packages(site: Path) -> dict[str, list[Path]]:
    """For each top-level name, the packages that have files under it, each as `SITE/NAME.dist-info`."""
    packages: dict[str, list[Path]] = {}
    for record in site.glob(f"*{PACKAGE}/RECORD"):
        with suppress(OSError):
            for top in set(re.findall(r"^[^/,\n]+", record.read_text(errors="replace"), re.MULTILINE)):
                packages.setdefault(top, []).append(site / (record.parent.name.partition("-")[0] + PACKAGE))
    return packages


@cache
def _installed_from_source(site: Path) -> set[str]:
    """The top-level names of what pip took from a path or an address, which may change under one version."""
    packages = (each for each in distributions(path=[str(site)]) if each.read_text("direct_url.json"))
    return {file.parts[0] for package in packages for file in package.files or ()}
