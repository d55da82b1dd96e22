"""The commits of a range, as one line from its start to its end."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fabench.errors import FabenchError
from fabench.revisions.checkout import commit_of
from fabench.revisions.git import git, listed, succeeds

_LOG = ("--no-show-signature", "--encoding=UTF-8", "--decorate=short", "--decorate-refs=refs/tags/")
_FORMAT = "--format=%H%n%h%n%T%n%P%n%cs%n%D%n%s"


class Commit(NamedTuple):
    id: str
    short: str
    tree: str
    parents: tuple[str, ...] = ()
    date: str = ""
    tags: tuple[str, ...] = ()
    subject: str = ""


def split_range(text: str) -> tuple[str, str]:
    first, dots, last = text.strip().partition("..")
    if not (first and dots) or last.startswith("."):
        raise FabenchError(f"expected a range with two dots, such as v1.2..main or main~30..main; got {text!r}")
    return first, last or "HEAD"


def commits_between(repository: Path, first: str, last: str) -> list[Commit]:
    """Oldest first, each a parent of the next. It follows first parents where those lead to the start.

    The start is `first`, or where `last` branched off it.
    """
    given, end = commit_of(repository, first), commit_of(repository, last)
    problem = f"{first} and {last} have no commit in common; a shallow clone may need `git fetch --unshallow`"
    start = git(repository, "merge-base", given, end, problem=problem)
    if start == end:
        hint = "" if given == end else f". The older commit comes first: {last}..{first}"
        raise FabenchError(f"{first}..{last} holds no commit{hint}")
    found = [*_log(repository, "--ancestry-path", f"{start}..{end}"), *_log(repository, "-1", start)]
    by_id = {commit.id: commit for commit in found}
    line = [by_id[end]]
    while line[-1].id != start:
        line.append(next(by_id[parent] for parent in line[-1].parents if parent in by_id))
    return line[::-1]


def existing(repository: Path, ids: Iterable[str]) -> list[Commit]:
    """Those that the repository still has, on a branch or not."""
    kept = (each for each in ids if succeeds(repository, "cat-file", "-e", f"{each}^{{commit}}"))
    return [commit for each in kept for commit in _log(repository, "-1", each)]


def _log(repository: Path, *arguments: str) -> list[Commit]:
    commits = []
    for entry in listed(repository, "log", *_LOG, _FORMAT, *arguments, "--"):
        whole, short, tree, parents, date, names, subject = entry.split("\n", 6)
        tags = tuple(name.removeprefix("tag: ") for name in names.split(", ") if name.startswith("tag: "))
        commits.append(Commit(whole, short, tree, tuple(parents.split()), date, tags, subject))
    return commits
