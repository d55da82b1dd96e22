"""Loading a function that the user names as `file.py:function` or `package.module:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from fabench.errors import FabenchError, unknown_name
from fabench.refusals import Misnamed, Unavailable
from fabench.revisions.checkout import repository_of
from fabench.revisions.imports import SOURCE_FOLDERS, relocated

Function = Callable[..., Any]


def load_function(target: str, home: Path) -> Function:
    """A file is named from `home`."""
    place, _, name = target.rpartition(":")
    try:
        if place.endswith(".py"):
            module = _import_file(place, (home / Path(place).expanduser()).resolve())
        else:
            _search_too(home)
            module = importlib.import_module(place)
    except ImportError as error:
        # A package that is not installed is this machine's lack; a module that an installed one lacks is a slip.
        slip = (
            isinstance(error, ModuleNotFoundError)
            and "." in (error.name or "")
            and f"{place}.".startswith(f"{error.name}.")
        )
        if slip:
            raise Misnamed(f"{target}: there is no module {error.name}") from None
        raise Unavailable(f"cannot import {place}: {error}. Install it where fabench is installed.") from None
    try:
        function: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise Misnamed(f"{place}: {unknown_name('function', name, functions)}") from None
    if not callable(function):
        raise Misnamed(f"{target} is not a function")
    return function


class Parameters:
    """The keywords of a function, which gets its first `positional` arguments by position."""

    def __init__(self, function: Function, positional: int) -> None:
        self.named: set[str] = set()
        self.required: set[str] = set()
        self.takes_any = True  # a compiled function may not say
        with suppress(TypeError, ValueError):
            every = list(inspect.signature(function).parameters.values())
            leading = [each for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD][:positional]
            kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
            keywords = [each for each in every if each.kind in kinds and each.name not in {x.name for x in leading}]
            self.named = {each.name for each in keywords}
            self.required = {each.name for each in keywords if each.default is each.empty}
            self.takes_any = any(each.kind is each.VAR_KEYWORD for each in every)

    def takes(self, keyword: str) -> bool:
        return self.takes_any or keyword in self.named


def _import_file(typed: str, original: Path) -> ModuleType:
    path = relocated(original)
    # Two files of one name, or one named like an installed package, must stay apart.
    name = f"fabench_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise Misnamed(f"{typed} does not exist. A suite names files from its own folder, and a flag from here.")
        _search_too(original.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_too(folder: Path) -> None:
    """After the installed packages: this folder, the working folder, and where the repository keeps its packages."""
    for each in map(relocated, [folder, Path.cwd(), *_source_folders(folder)]):
        if str(each) not in sys.path and each.is_dir():
            sys.path.append(str(each))


@cache
def _source_folders(folder: Path) -> list[Path]:
    try:
        root = repository_of(folder)
    except FabenchError:
        return []
    return [root / each for each in SOURCE_FOLDERS]
