"""Errors that a user can mend, and the exit codes of the command line."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    COULD_NOT_RUN = 2
    BUG = 3
    CANNOT_TELL = 4
    INTERRUPTED = 130
    TERMINATED = 143


def worst(*codes: Exit) -> Exit:
    """A fault that was found says more than evidence that is missing."""
    return min(codes, key=[Exit.FAILED, Exit.COULD_NOT_RUN, Exit.CANNOT_TELL, Exit.OK].index)


def install_hint(extra: str) -> str:
    """fabench is on no package index, where its name may one day be a stranger's."""
    return f"`pip install '.[{extra}]'` in a clone of fabench"


class FabenchError(Exception):
    """fabench could not do what was asked. The message names the cause and, where there is one, the remedy."""


class SuiteError(FabenchError):
    """A suite cannot be read or makes no sense."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        place = "".join(f"{part}:" for part in (file, line) if part is not None)
        super().__init__(f"{place} {message}".lstrip())
        self.file = file
        self.line = line


class RunFolderError(FabenchError):
    """A run folder cannot be read or written."""


class MachineError(FabenchError):
    """This machine lacks what the suite needs: a GPU, a baseline, a tool."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """A message for a misspelt name, with the nearest known one, or all of them when none is near."""
    names = list(known)
    nearest = get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint}"
