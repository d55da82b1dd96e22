"""Digests of files, by which a run tells that its code is still the same."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fabench.suite import Suite

PACKAGE = ".dist-info"  # ends the name of an installed package, whose version stands for its files


def digest(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]


def project_folder(suite: Suite) -> Path:
    """From which a run names the files that its workers loaded. A suite given `--kernel` may lie anywhere."""
    typed = any(spec.relative_to == "cwd" for spec in suite.kernels.values())
    return (Path.cwd() if typed else suite.resolve(".")).resolve()


def fingerprint(path: Path) -> str | None:
    """A file's digest, or for `SITE/NAME.dist-info` the version of that package. None if it is not there."""
    if path.suffix != PACKAGE:
        return digest([path]) if path.is_file() else None
    folders = path.parent.glob(f"{path.stem}-*{PACKAGE}")
    return " ".join(sorted(each.stem.partition("-")[2] for each in folders)) or None


def edited_files(suite: Suite, loaded: Mapping[str, str]) -> list[str]:
    """A file outside the project that is gone may have been a cache's, and does not count."""
    now = {name: fingerprint(project_folder(suite) / name) for name in loaded}
    present = (name for name in loaded if now[name] or not name.startswith(".."))
    return [name for name in present if (now[name] or digest([])) != loaded[name]]
