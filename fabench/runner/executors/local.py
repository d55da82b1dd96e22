"""Several devices of this machine. Each has a thread, which takes the next case when its last one ends."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from fabench.errors import FabenchError, MachineError
from fabench.results import LaunchProfile, Profile, Record
from fabench.results.compatibility import changed_sources
from fabench.runner.device_runner import DeviceRunner
from fabench.runner.executors.devices import shared_environment
from fabench.runner.launch_profiling import Effort
from fabench.runner.loaded import named_sources
from fabench.runner.process import Worker
from fabench.runner.progress import SweepProgress, remark
from fabench.runner.sweep import Executor
from fabench.suite import Case, Suite


class LocalExecutor(Executor):
    """A `DeviceRunner` replaces a lost worker itself. A device on which none starts any more leaves the sweep."""

    def __init__(self, suite: Suite, cases: Sequence[Case], devices: Sequence[str]) -> None:
        self._suite = suite
        self._threads = ThreadPoolExecutor(len(devices))
        self._starting = threading.Lock()
        self._closed = False
        self._workers: list[Worker] = []
        self._runners: list[DeviceRunner] = []
        try:
            opening = [self._threads.submit(DeviceRunner, suite, cases, each, start=self._start) for each in devices]
            self._runners = [future.result() for future in opening]
            self.environment = shared_environment({runner.name: runner.environment for runner in self._runners})
            self._sources = self._runners[0].sources
            for runner in self._runners[1:]:
                if changed := changed_sources(self._sources, runner.sources):
                    raise FabenchError(f"{', '.join(changed)} changed while the workers started. Start again")
        except BaseException:
            self.close()
            raise

    @property
    def sources(self) -> dict[str, str]:
        return self._sources

    @property
    def loaded(self) -> dict[str, str]:
        files = (each for worker in list(self._workers) for each in worker.loaded.copy().items())
        return named_sources(self._suite, files)

    def compile(self, cases: Sequence[Case], progress: SweepProgress) -> None:
        self._runners[0].compile(cases, progress)  # the devices share one cache

    def measure_all(self, cases: Sequence[Case], progress: SweepProgress) -> Iterator[list[Record]]:
        progress.names_devices = True
        waiting, idle = deque(cases), deque(self._runners)
        flying: dict[Future[list[Record]], tuple[DeviceRunner, Case]] = {}
        while waiting or flying:
            while waiting and idle:
                runner, case = idle.popleft(), waiting.popleft()
                progress.begin(case)
                flying[self._threads.submit(runner.measure, case)] = runner, case
            for future in wait(flying, return_when=FIRST_COMPLETED).done:
                runner, case = flying.pop(future)
                if isinstance(error := future.exception(), MachineError) and len(self._runners) > 1:
                    remark(f"{runner.name} leaves the sweep, and {case.case_id} runs on another: {error}")
                    self._runners.remove(runner)
                    runner.close()
                    waiting.appendleft(case)
                else:
                    idle.append(runner)
                    yield future.result()

    def profile(self, records: Sequence[Record]) -> Iterator[Profile]:
        """On one device: counters do not depend on the card, and profilers on one machine wait for each other."""
        return self._runners[0].profile(records)

    def profile_launches(self, records: Sequence[Record], effort: Effort) -> list[LaunchProfile]:
        return self._runners[0].profile_launches(records, effort)

    def close(self) -> None:
        with self._starting:
            self._closed = True
        for worker in self._workers:
            worker.kill()  # which ends the threads' requests
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _start(self, *arguments: Any, **keywords: Any) -> Worker:
        with self._starting:
            if self._closed:
                raise MachineError("the sweep has ended")
            self._workers.append(Worker(*arguments, **keywords))
            return self._workers[-1]
