"""Writing files so that a failure leaves the old content whole, and says what went wrong."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fabench.errors import FabenchError, RunFolderError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into an error that names the cause."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunFolderError(
                f"cannot write {path}: the disk is full or a quota is reached ({error.strerror}). What was stored "
                "is whole: free some space and run the command again, a sweep with --resume"
            ) from None
        raise RunFolderError(f"cannot write {path}: {error.strerror or error}") from None


def write_file(path: Path, content: str | bytes) -> None:
    """Replaces the file in one step, creating its folder where needed."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Before the time is spent that fills it. Leaves nothing behind."""
    with writing(path):
        folder = next(each for each in path.absolute().parents if os.path.lexists(each))
        tempfile.TemporaryFile(dir=folder).close()


def check_out_file(out: Path, example: str, force: bool) -> None:
    """For an `--out` that names one file."""
    if out.is_dir():
        raise FabenchError(f"--out {out} is a folder; name a file, such as {out / example}")
    if out.exists() and not force:
        raise FabenchError(f"{out} exists; --force replaces it")
    check_writable(out)
