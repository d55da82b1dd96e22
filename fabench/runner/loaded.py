"""The user's files that workers have loaded, and which of them a run stores as its sources."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from fabench.errors import FabenchError
from fabench.results.digests import PACKAGE, digest, fingerprint, project_folder
from fabench.revisions.checkout import CACHE_VARIABLES
from fabench.suite import Suite

_SHARED_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class LoadedFile(NamedTuple):
    digest: str
    generated: bool  # it was written while the worker ran

    @classmethod
    def of(cls, path: Path, started: float) -> Self:
        if path.suffix == PACKAGE and (version := fingerprint(path)):
            return cls(version, False)
        with suppress(OSError):
            return cls(digest([path]), started < path.stat().st_mtime <= time.time())
        return cls("", True)


def edited(names: Iterable[str]) -> FabenchError:
    return FabenchError(f"{', '.join(names)} changed during the run. Undo that and --resume, or start again")


def named_sources(suite: Suite, files: Iterable[tuple[Path, LoadedFile]]) -> dict[str, str]:
    """Digests by relative path, without what compilers wrote. Raises where two workers loaded different versions."""
    project = project_folder(suite)
    sources: dict[str, str] = {}
    for path, file in files:
        if not (file.generated or is_cached(path, project)):
            name = os.path.relpath(path, project)
            if sources.setdefault(name, file.digest) != file.digest:
                raise edited([name])
    return sources


def is_cached(path: Path, project: Path) -> bool:
    """Whether a compiler keeps it, and makes it again when it is gone."""
    named = (os.environ.get(name) for name in (*_SHARED_CACHES, *CACHE_VARIABLES))
    folders = [Path(each).resolve() for each in named if each]
    folders += [each for each in path.parents if each.name in (".cache", ".triton") or "torchinductor_" in each.name]
    return any(path.is_relative_to(each) and not project.is_relative_to(each) for each in folders)
