"""A worker process, seen from the sweep."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from fabench.lifetime import ProcessGroup
from fabench.results import Status
from fabench.revisions.checkout import Revision
from fabench.runner.loaded import LoadedFile
from fabench.runner.protocol import CaseRequest, Done, Notice, Open, Request, Running
from fabench.suite import Suite

_POLL_S = 0.2
# The harness's own work, such as importing torch from a cold disk, is not held to a short timeout_s.
_HARNESS_TIMEOUT_S = 600.0
_EXIT_WAIT_S = 10.0


class WorkerLost(Exception):
    """The worker died or hung while `kernel` ran; None is the harness itself.

    One that was `killed` got a signal that comes from outside, and not from a kernel's fault.
    """

    def __init__(self, kernel: str | None, status: Status, reason: str, killed: bool = False) -> None:
        super().__init__(reason)
        self.kernel = kernel
        self.status = status
        self.killed = killed


def python_command(module: str) -> list[str]:
    """The working folder is searched for modules only if this process searches it too."""
    searched = "" in sys.path or os.getcwd() in sys.path
    return [sys.executable, *([] if searched else ["-P"]), "-m", module]


def worker_environment(revision: Revision | None = None) -> dict[str, str]:
    """Both of fused_mqa's reroutes are off, so that a record describes the kernel that it names."""
    environment = {name: value for name, value in os.environ.items() if name != "FLASH_ATTN_VERSION"}
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")  # Triton's interpreter would keep a second core spinning
    environment.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would announce each start and stop
    if revision:
        environment |= {"PYTHONDONTWRITEBYTECODE": "1", **revision.variables}
    return environment | {"FUSED_MQA_FALLBACK": "0", "PYTHONUNBUFFERED": "1"}


class Worker:
    """Has a process group of its own, so Ctrl-C reaches only the sweep, and whatever a kernel spawns ends with it.

    One that `pauses` is stopped between requests, so that nothing which a kernel leaves running can slow another.
    """

    def __init__(
        self, suite: Suite, device: str | None, revision: Revision | None = None, pauses: bool = False
    ) -> None:
        self._pauses = pauses
        self._spent: Counter[str | None] = Counter()
        self._timeout_s = suite.timeout_s
        self._opened = False
        self.revision = revision
        self.loaded: dict[Path, LoadedFile] = {}
        self._started = time.time()
        self._group = ProcessGroup()  # a thread in the worker could not end it, under a kernel that holds the GIL
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*python_command("fabench.runner.worker"), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results, whatever a kernel prints
                env=worker_environment(revision),
                pass_fds=[theirs.fileno()],
                process_group=self._group.id,
            )
        # Now, so that several workers import torch at once. A thread, since a large suite overfills the pipe.
        self._opening = threading.Thread(target=self._send, args=[Open(suite, device, revision)], daemon=True)
        self._opening.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def usable(self) -> bool:
        return not self._connection.closed

    def kill(self) -> None:
        """Safe from any thread; a request under way ends with `WorkerLost`."""
        self._group.signal(signal.SIGKILL)
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._opening.join(_EXIT_WAIT_S)
        self._connection.close()
        self._group.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a wedged driver can hold even a killed process
            self._process.wait(_EXIT_WAIT_S)

    def ask(self, request: Request, notify: Callable[[Notice], None] = lambda notice: None) -> Any:
        """A kernel's requests on one case add up towards its timeout."""
        if not self._opened:
            self._opened = True
            self._result(notify)
        if not isinstance(request, CaseRequest):
            self._spent.clear()
        if self._pauses:
            self._group.signal(signal.SIGCONT)
        self._send(request)
        result = self._result(notify)
        if self._pauses and self.usable:
            self._group.signal(signal.SIGSTOP)
            os.kill(self._group.id, signal.SIGCONT)
        return result

    def _send(self, request: Request) -> None:
        with contextlib.suppress(OSError):  # waiting for the answer finds out how it died
            self._connection.send(request)

    def _result(self, notify: Callable[[Notice], None]) -> Any:
        try:
            done = self._await(notify)
        except WorkerLost:
            self.close()
            raise
        for path in done.loaded:
            self.loaded.setdefault(path, LoadedFile.of(path, self._started))
        if done.spent:
            self.close()
        if done.error is not None:
            raise done.error
        return done.result

    def _await(self, notify: Callable[[Notice], None]) -> Done:
        running: str | None = None
        spent = self._spent
        while True:
            began = time.monotonic()
            try:
                message = self._receive()
            except (EOFError, ConnectionError):
                cause = self._cause_of_death()
                killed = self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)
                raise WorkerLost(running, "crashed", cause, killed) from None
            # A wait far past the poll's end means that the sweep was suspended, which is no kernel's fault.
            spent[running] += round(1e6 * min(time.monotonic() - began, 2 * _POLL_S))
            limit = self._timeout_s if running is not None else max(self._timeout_s, _HARNESS_TIMEOUT_S)
            if isinstance(message, Done):
                return message
            if spent[running] > 1e6 * limit and (message is None or isinstance(message, Running)):
                raise WorkerLost(running, "timeout", f"took over {limit:g} s on this case; timeout_s sets the limit")
            if isinstance(message, Running):
                running = message.kernel
            if message is not None:
                notify(message)

    def _receive(self) -> Notice | Done | None:
        if self._connection.poll(_POLL_S):
            return self._connection.recv()
        # A process that the worker forked keeps the pipe open after the worker is gone.
        if self._process.poll() is not None and not self._connection.poll():
            raise EOFError
        return None

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            return "the process stopped answering"
        if code >= 0:
            return f"the process exited with status {code}"
        hint = ", as the system does when host memory runs out" if -code == signal.SIGKILL else ""
        return f"the process was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
