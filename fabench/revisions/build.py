"""Running a kernel's `build` command."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fabench.errors import FabenchError
from fabench.lifetime import ProcessGroup
from fabench.revisions.git import neutral_environment
from fabench.revisions.native import is_binary, is_source

_SHOWN_LINES = 30
_READ_BYTES = 2**16
_KEPT_BY_PIP = re.compile(r"Target directory (.+) already exists\. Specify --upgrade")
_PIP_INSTALL = re.compile(r"\bpip[\d.]*\s+(?:-\S+\s+)*install\s([^;&|\n]*)")
_OF_THIS_PROJECT = re.compile(r"""(^|\s)(['"]?\.|-e\b|--editable\b)""")
_ELSEWHERE = re.compile(r"(^|\s)(-t|--target|--prefix|--root)\b")


def run_build(command: str, root: Path, label: str, variables: Mapping[str, str] | None = None) -> None:
    """`python` and `pip` are those beside fabench. The first line that fails ends a command of several."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    with tempfile.TemporaryFile() as log:
        with ProcessGroup() as group:
            code = subprocess.call(
                ["/bin/sh", "-e", "-c", command],
                cwd=root,
                env=neutral_environment() | {"PATH": path} | dict(variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=group.id,
            )
        log.seek(max(0, log.seek(0, os.SEEK_END) - _READ_BYTES))
        output = log.read().decode(errors="replace")
    if code:
        end = "".join(f"\n  {line}" for line in output.splitlines()[-_SHOWN_LINES:])
        said = f"Its output ends:{end}" if end else "It printed nothing"
        raise FabenchError(f"the build of {label} failed with status {code}: `{command}`. {said}")
    for kept in _KEPT_BY_PIP.findall(output):
        if _is_stale(root / kept, root):
            raise FabenchError(
                f"the build of {label} left the outdated {kept} in place, since pip replaces nothing under --target. "
                "Have `build` remove it first"
            )


def installs_project(command: str) -> bool:
    """Whether it would put the checkout into the Python environment, which all revisions share."""
    installs = (words for words in _PIP_INSTALL.findall(command) if not _ELSEWHERE.search(words))
    return any(map(_OF_THIS_PROJECT.search, installs)) or bool(re.search(r"setup\.py\s+(install|develop)\b", command))


def _is_stale(product: Path, root: Path) -> bool:
    built = [path.stat().st_mtime for path in (product, *product.rglob("*")) if is_binary(path) and path.is_file()]
    sources = (path for path in root.rglob("*") if is_source(path) and path.is_file())
    return bool(built) and any(path.stat().st_mtime > max(built) for path in sources)
