"""What differs between two revisions, and whether each of them really ran its own version of it."""

import filecmp
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from fabench.revisions.checkout import Revision
from fabench.revisions.git import listed
from fabench.revisions.imports import is_installed, site_of
from fabench.revisions.native import is_binary, is_source, with_includes

Loads = Mapping[Revision, Collection[Path]]  # the user's files that each revision's workers loaded
_HOW_TO_BUILD = "such as `build: python setup.py build_ext --inplace --force`"


def changed_files(old: Revision, new: Revision, against_working_tree: bool) -> list[Path]:
    """From the root, with those of submodules. Call it before any build."""
    commits = [str(old.commit)] if against_working_tree else [str(old.commit), str(new.commit)]
    changed = []
    # `git diff` would rewrite the user's index. This one also lists files that were only touched.
    command = "diff-index" if against_working_tree else "diff-tree"
    for name in listed(old.repository, command, "-r", "--name-only", "--no-renames", *commits, "--"):
        if _is_same_file(old.root / name, new.root / name):
            continue
        inner = {path.relative_to(each.root) for each in (old, new) for path in _files_in(each.root / name)}
        differing = [path for path in sorted(inner) if not _is_same_file(old.root / path, new.root / path)]
        changed += differing or [Path(name)]
    return changed


def shared_code(changed: Collection[Path], loads: Loads) -> Iterator[str]:
    """A phrase for each changed file that a revision took from the working tree, or from an installed copy."""
    for revision, paths in loads.items():
        for path in sorted(paths):
            if site := site_of(path):
                inner = path.relative_to(site).parts
                if twin := next((each for each in changed if each.parts[-len(inner) :] == inner), None):
                    yield (
                        f"{twin} has changed, but {revision.label} ran the installed copy {path}. "
                        "Install the project with `pip install -e`, or put its folder on PYTHONPATH"
                    )
            elif revision.path_of(path) != path and (name := path.relative_to(revision.repository)) in changed:
                yield f"{revision.label} read {name} from the working tree. Name that file by a relative path"


def unbuilt_sources(changed: Collection[Path], loads: Loads, kernel: str) -> Iterator[str]:
    """Where no `build` has run: a phrase if native sources changed that no kernel compiled as it loaded or ran."""
    left = {path for path in changed if is_source(path)}
    for revision, paths in loads.items() if left else ():
        own = [path for path in paths if revision.owns(path) and not is_installed(path)]
        sources = [path for path in own if is_source(path)]
        if not sources and revision.root != revision.repository and any(_is_made(revision, path) for path in own):
            return  # by a build system of its own, which does not show what it reads
        read = with_includes(sources, filter(is_source, _files_in(revision.root))) if sources else set()
        left -= {path.relative_to(revision.root) for path in read if path.is_relative_to(revision.root)}
    if left:
        yield (
            f"{_some(left)} changed, but neither revision built or compiled that, so both may have run one binary. "
            f"In the suite, give the kernel {kernel} the command that builds it, {_HOW_TO_BUILD}; or `build: none` "
            "if it needs none of that code. After --kernel, that is `,build=none`"
        )


def unused_builds(changed: Collection[Path], loads: Loads) -> Iterator[str]:
    """Where `build` has run: a phrase if a revision loaded a binary from elsewhere, and none of its own."""
    sources = {path for path in changed if is_source(path)}
    for revision, paths in loads.items() if sources else ():
        binaries = sorted(filter(is_binary, paths))
        if binaries and not any(map(revision.owns, binaries)):
            yield (
                f"{_some(sources)} changed, but {revision.label} loaded {binaries[0]} and nothing that it had built. "
                f"`build` must leave its products in the checkout, {_HOW_TO_BUILD}"
            )


def _is_made(revision: Revision, path: Path) -> bool:
    if not is_binary(path):
        return False
    return not (path.is_relative_to(revision.root) and listed(revision.root, "ls-files", "--", str(path)))


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in (".git", "site-packages")]
        yield from (Path(parent, name) for name in names if name != ".git")


def _is_same_file(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _some(paths: Collection[Path]) -> str:
    first, more = sorted(map(str, paths))[:3], len(paths) - 3
    return ", ".join(first) + (f" and {more:,} more" if more > 0 else "")
