"""Finding a suite by path or bundled name, and reading it."""

import os
from collections.abc import Sequence
from pathlib import Path

from fabench.errors import SuiteError, unknown_name
from fabench.suite import document
from fabench.suite.build import build_suite
from fabench.suite.grammar import SuiteKeys
from fabench.suite.model import Suite
from fabench.suite.sources import Sources

MAX_BYTES = 2**20


def bundled_suites() -> dict[str, Path]:
    """A wheel holds the suites inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "suites" if (package / "suites").is_dir() else package.parent / "suites"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_suite(source: Path | str, baseline: str | None = None, kernels: Sequence[str] = ()) -> Suite:
    """`source` is a file or the name of a bundled suite.

    `baseline` replaces that of every workload, and `kernels` join each: names, or `NAME=file.py:function`.
    """
    path = find_suite(str(source))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SuiteError(f"cannot read the suite: {error.strerror}", str(path)) from None
    if len(data) > MAX_BYTES:
        raise SuiteError("a suite may be at most 1 MiB", str(path))
    return parse_suite(document.decode(data, str(path)), path, baseline, kernels)


def parse_suite(
    text: str,
    path: Path = Path("suite.yaml"),
    baseline: str | None = None,
    kernels: Sequence[str] = (),
    sources: Sources | None = None,
) -> Suite:
    """`path` is where the text counts as lying: for messages, the default name and the files that it names.

    `sources` may hold some of those files, which are then not read again.
    """
    keys = SuiteKeys.model_validate(document.parse(text, str(path)))
    return build_suite(keys, path.stem, path.absolute().parent, baseline, kernels, sources)


def find_suite(source: str) -> Path:
    if os.path.exists(source) and not os.path.isdir(source):
        return Path(source)
    bundled = bundled_suites()
    if (name := source.removesuffix(".yaml")) in bundled:
        return bundled[name]
    if os.path.isdir(source):
        raise SuiteError("this is a folder, not a suite file", source)
    if os.sep in source or os.path.lexists(source):
        hint = f"; the bundled suite of that name is just {name!r}" if (name := Path(source).stem) in bundled else ""
        raise SuiteError(f"no such file{hint}", source)
    raise SuiteError(f"no such file, and an {unknown_name('bundled suite', name, bundled)}", source)
