"""Digests of the files that a suite's kernels and inputs come from, so that one run never mixes two versions.

Nothing is imported: the files are found by reading their import statements. `loaded` has those that this misses.
"""

import ast
import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fabench.errors import FabenchError
from fabench.results.digests import digest
from fabench.revisions.checkout import working_tree
from fabench.revisions.git import GitError
from fabench.revisions.imports import is_installed
from fabench.revisions.native import NATIVE_SUFFIXES, is_binary, is_source, tracked_sources
from fabench.runner.building import builds_by_root, kernels_of
from fabench.suite import Suite

_LIBRARY = "fused_mqa"


def code_sources(suite: Suite) -> dict[str, str]:
    """By the name that a user knows each under. Our own kernels share one entry."""
    sources = {name: digest([path]) for path, name in code_files(suite).items() if path.is_file()}
    if any(not spec.is_peer for spec in kernels_of(suite)):
        sources[_LIBRARY] = digest([path for each in _package_folders(_LIBRARY) for path in sorted(each.rglob("*.py"))])
        if os.path.isfile(table := os.environ.get("FUSED_MQA_TUNING", "")):
            sources["the table of FUSED_MQA_TUNING"] = digest([Path(table)])
    return sources


def input_sources(suite: Suite) -> dict[str, str]:
    return {name: digest([path]) for name, path in input_files(suite).items() if os.path.isfile(path)}


def code_files(suite: Suite) -> dict[Path, str]:
    """Those of the user's functions, each with its name. The native sources stand for what `build` makes of them."""
    files: dict[Path, str] = {}
    specs, folder = kernels_of(suite), suite.resolve(".").resolve()
    targets = [(target, suite.home_of(spec).resolve()) for spec in specs for target in spec.functions]
    for target, home in dict.fromkeys([*targets, *((each, folder) for case in suite.cases for each in case.functions)]):
        place = target.rpartition(":")[0]
        if place.endswith(".py"):
            path = (home / Path(place).expanduser()).resolve()
            _follow(path, os.path.relpath(path, home), [path.parent, Path.cwd()], home, files)
        else:
            for path, name in _module_files(place, [home, Path.cwd()], home, installed=True):
                _follow(path, name, [home, Path.cwd()], home, files)
    for root, built in builds_by_root(suite).items():
        home = suite.home_of(built[0]).resolve()
        files = {path: name for path, name in files.items() if not is_binary(path)}
        files |= {path: os.path.relpath(path, home) for path in _native_sources(root)}
    return files


def input_files(suite: Suite) -> dict[str, Path]:
    return {name: suite.resolve(name) for case in suite.cases if (name := case.input_file)}


def git_commit() -> str | None:
    """That of the working folder, which holds the code under test; `-dirty` marks uncommitted changes."""
    with suppress(FabenchError):
        return working_tree(Path.cwd()).commit
    return None


def _native_sources(root: Path) -> list[Path]:
    with suppress(GitError):
        return tracked_sources(root)
    return sorted(path for path in root.rglob("*") if is_source(path) and not is_installed(path))


def _follow(path: Path, name: str, roots: list[Path], home: Path, files: dict[Path, str]) -> None:
    if path in files:
        return
    files[path] = name
    if path.suffix != ".py" or is_installed(path):
        return
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # loading it will say so
        return
    for node in nodes:
        found: list[tuple[Path, str]] = []
        match node:
            case ast.Import(names):
                found = [each for alias in names for each in _module_files(alias.name, roots, home)]
            case ast.ImportFrom(module, names, 0):
                found = [each for alias in names for each in _module_files(f"{module}.{alias.name}", roots, home)]
            case ast.ImportFrom(module, names, level):
                start = Path(name).parent.joinpath(*[".."] * (level - 1))
                folder = path.parent.joinpath(*[".."] * (level - 1)).resolve()
                inner = (each for alias in names for each in _files(f"{module or ''}.{alias.name}", folder))
                found = [(each, os.path.normpath(start / each.relative_to(folder))) for each in inner]
            case ast.Constant(str(text)) if text.endswith(NATIVE_SUFFIXES) and os.path.isfile(path.parent / text):
                found = [(path.parent / text, os.path.normpath(Path(name).parent / text))]
        for other, other_name in found:
            _follow(other, other_name, roots, home, files)


def _module_files(module: str, roots: list[Path], home: Path, installed: bool = False) -> list[tuple[Path, str]]:
    """The files that importing it runs, each with its name: the user's own, and with `installed` any."""
    top = module.partition(".")[0]
    if top in ("fabench", _LIBRARY):
        return []
    for root in roots:
        if found := list(_files(module, root)):
            return [(path, os.path.relpath(path, home)) for path in found]
    folders = [folder.parent for folder in _package_folders(top) if installed or not is_installed(folder)]
    return [(path, str(path.relative_to(root))) for root in folders for path in _files(module, root)]


def _files(module: str, folder: Path) -> Iterator[Path]:
    for part in filter(str.isidentifier, module.split(".")):
        candidates = (folder / part / "__init__.py", folder / f"{part}.py", *sorted(folder.glob(f"{part}.*so")))
        yield from filter(os.path.isfile, candidates)
        folder /= part


def _package_folders(name: str) -> list[Path]:
    """A package's folders, or a module's file."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
            return list(map(Path, places))
    return []
