"""Processes and folders that end with fabench, however it ends.

Each has a shell that waits on a pipe whose only write end is this process's. Even after kill -9, `read` returns.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

# SIGTERM unwinds as Ctrl-C does. An exception of its own would not pass through Ray's calls, so this tells them apart.
terminated = threading.Event()


@contextlib.contextmanager
def sigterm_unwinds() -> Iterator[None]:
    def unwind(*_: object) -> None:
        if not terminated.is_set():  # a second one must not cut the cleaning up short
            terminated.set()
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


class ProcessGroup:
    """Ctrl-C does not reach it, and whatever its members spawn ends with it."""

    def __init__(self) -> None:
        self._guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        self.id = self._guard.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def signal(self, number: int) -> None:
        """Safe from any thread."""
        if self._guard.returncode is None:  # until it is reaped, its id cannot be another group's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        if self._guard.returncode is None:
            self._guard.communicate()


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: str | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
    # In the background, since Ray kills the children of an actor that it ends.
    script = 'exec 3<&0; (read _ <&3; chmod -R u+rwX "$0"; rm -rf "$0") &'
    guard = subprocess.Popen(
        ["/bin/sh", "-c", script, str(folder)], start_new_session=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        yield folder
    finally:
        guard.communicate()
