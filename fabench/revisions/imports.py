"""Makes a worker's process take from one revision all the code that the repository holds."""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from fabench.revisions.checkout import Revision

# Where a repository keeps its packages. One that lies there wins over an installed copy of itself.
SOURCE_FOLDERS = ("", "src", "kernels", "python")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


class _Finder(MetaPathFinder):
    def __init__(self, revision: Revision) -> None:
        self.revision = revision
        self._folders = [str(revision.root / folder) for folder in SOURCE_FOLDERS]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top == "fabench" or top in sys.stdlib_module_names:  # the harness is the same for both revisions
            return None
        own = PathFinder.find_spec(name, self._folders) if path is None else None
        if own is not None and own.origin is not None:
            return own
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), own)
        place = _place_of(spec)
        if place is None or is_installed(place) or (moved := self.revision.path_of(place.resolve())) == place.resolve():
            return spec
        # An editable install has led into the working tree.
        if (spec := PathFinder.find_spec(name, [str(moved.parent)])) is None:
            raise ModuleNotFoundError(f"{self.revision.label} has no module named {name!r}", name=name)
        return spec


def enter(revision: Revision) -> None:
    """Before torch or any kernel is imported, and after the `fabench` package is."""
    for index, entry in enumerate(sys.path):
        if not is_installed(folder := Path(entry).resolve()):
            sys.path[index] = str(revision.path_of(folder))
    sys.meta_path.insert(0, _Finder(revision))
    if table := os.environ.get("FUSED_MQA_TUNING"):
        os.environ["FUSED_MQA_TUNING"] = os.path.abspath(table)
    folder = revision.working_folder()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["PWD"] = str(folder)


def relocated(path: Path) -> Path:
    """Where the revision that this process has entered, if any, keeps a path of the working tree."""
    finder = next((finder for finder in sys.meta_path if isinstance(finder, _Finder)), None)
    return finder.revision.path_of(path.resolve()) if finder else path


def holds_module(revision: Revision, name: str, folders: Sequence[Path] = ()) -> bool:
    """Whether a worker would take this top-level module from the revision. It also searches `folders`."""
    if PathFinder.find_spec(name, list(map(str, _search_path(revision, folders)))):
        return True
    place = _place_of(importlib.util.find_spec(name))
    return place is not None and not is_installed(place) and revision.holds(place.resolve())


def file_of(revision: Revision, target: str, home: Path) -> Path | None:
    """Where a revision has the Python source of `file.py:function` or `package.module:function`, if it has."""
    place = target.rpartition(":")[0]
    if place.endswith(".py"):
        paths = [revision.path_of((home / Path(place).expanduser()).resolve())]
    else:
        found = _place_of(importlib.util.find_spec(place.partition(".")[0]))
        folders = _search_path(
            revision, [home.resolve(), Path.cwd().resolve(), *([found.resolve().parent] if found else [])]
        )
        stem = place.replace(".", "/")
        paths = [folder / name for folder in folders for name in (f"{stem}/__init__.py", f"{stem}.py")]
    return next((path for path in paths if path.is_file()), None)


def _search_path(revision: Revision, folders: Sequence[Path]) -> list[Path]:
    own = [revision.path_of(folder) for folder in folders if revision.holds(folder)]
    return [*(revision.root / each for each in SOURCE_FOLDERS), *own]


def _place_of(spec: ModuleSpec | None) -> Path | None:
    """A package's folder, or a module's file."""
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return None
    return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python or to a package that pip copied, as a `.venv` in the repository holds."""
    return site_of(path) is not None or path.resolve().is_relative_to(_STANDARD_LIBRARY)


def site_of(path: Path) -> Path | None:
    """The folder of installed packages that a path lies in."""
    return next((each for each in (path, *path.parents) if each.name in ("site-packages", "dist-packages")), None)
