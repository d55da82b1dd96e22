"""The vLLM engines of a run. Each has a process, since a CUDA graph holds its kernels, and they take turns on a GPU."""

import contextlib
import os
import subprocess
import sys
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch

from fabench.models.loopback import LOOPBACK, keep_store_in_memory
from fabench.models.serving import Engine, Facts
from fabench.refusals import Unsupported
from fabench.runner.process import python_command
from fused_mqa import UnsupportedError

_MEMORY_SHARE = 0.92  # of what is free, for all engines together
_QUIET = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_NO_USAGE_STATS": "1"}
_ALONE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class EngineProcess:
    """Ends with the worker, whose process group it shares, or at its first fault."""

    def __init__(self, device: torch.device, *arguments: Any) -> None:
        """`arguments` are `Engine`'s."""
        environment = _QUIET | dict(os.environ) | _ALONE | LOOPBACK
        if device.type == "cuda":
            visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index or 0
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index].strip() if visible else str(index)
        self._connection, theirs = Pipe()
        with theirs:
            command = [*python_command(__name__), str(theirs.fileno())]
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
        self._connection.send(arguments)
        self.facts: Facts = self._answer()

    @property
    def usable(self) -> bool:
        return not self._connection.closed

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of its `Engine`."""
        with contextlib.suppress(OSError):  # waiting for the answer finds out how it died
            self._connection.send((method, arguments))
        return self._answer()

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _answer(self) -> Any:
        try:
            while not self._connection.poll(1):  # a process that it forked would keep the pipe open
                if self._process.poll() is not None:
                    raise EOFError
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            answer = RuntimeError(f"vLLM's process ended with status {self._process.wait()}")
        if isinstance(answer, Exception):
            self.close()
            raise answer
        return answer


class Engines:
    """`count` of them share the device's memory, and all get room for as many tokens as the first."""

    def __init__(self, name: str, arguments: dict[str, Any], count: int, device: torch.device) -> None:
        self._name, self._arguments, self._device = name, arguments, device
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            self._arguments = {"gpu_memory_utilization": _MEMORY_SHARE * free / total / count} | arguments
        self._started: dict[tuple[str, str | None], EngineProcess | Exception] = {}

    def of(self, path: str, cache: str | None = None) -> EngineProcess:
        """`cache` is a `kv_cache_dtype` of its own. An engine that could not start is not tried again."""
        engine = self._started.get((path, cache))
        if engine is None or not (isinstance(engine, Exception) or engine.usable):
            try:
                own = {"kv_cache_dtype": cache} if cache else {}
                engine = EngineProcess(self._device, self._name, path, self._arguments | own)
                self._arguments = self._arguments | {"num_gpu_blocks_override": engine.facts.cache_blocks}
            except Exception as error:
                engine = error
            self._started[path, cache] = engine
        if isinstance(engine, Exception):
            raise engine
        return engine

    def close(self) -> None:
        for engine in self._started.values():
            if not isinstance(engine, Exception):
                engine.close()


def _answer_requests(connection: Connection) -> None:
    try:
        keep_store_in_memory()
        engine = Engine(*connection.recv())
        connection.send(engine.facts())
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(engine, method)(*arguments))
    except EOFError:
        return
    except Exception as error:  # vLLM's own types would load it in the worker
        traceback.print_exc()
        is_refusal = isinstance(error, UnsupportedError) or "is not valid for this configuration" in str(error)
        connection.send(Unsupported(str(error)) if is_refusal else RuntimeError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _answer_requests(Connection(int(sys.argv[1])))
