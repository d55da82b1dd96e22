"""Several devices of this machine. Each has a thread, which takes the next case when its last one ends."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from fabench.errors import FabenchError, MachineError
from fabench.results import Profile, Record
from fabench.results.compatibility import changed_sources
from fabench.runner.bench import Bench
from fabench.runner.executors.devices import shared_environment
from fabench.runner.loaded import named_sources
from fabench.runner.process import Worker
from fabench.runner.progress import SweepProgress, remark
from fabench.runner.sweep import Executor
from fabench.suite import Case, Suite


class LocalExecutor(Executor):
    """A `Bench` replaces a lost worker itself. A device on which none starts any more leaves the sweep."""

    def __init__(self, suite: Suite, cases: Sequence[Case], devices: Sequence[str]) -> None:
        self._suite = suite
        self._threads = ThreadPoolExecutor(len(devices))
        self._starting = threading.Lock()
        self._closed = False
        self._workers: list[Worker] = []
        self._benches: list[Bench] = []
        try:
            opening = [self._threads.submit(Bench, suite, cases, each, start=self._start) for each in devices]
            self._benches = [future.result() for future in opening]
            self.environment = shared_environment({bench.name: bench.environment for bench in self._benches})
            self._sources = self._benches[0].sources
            for bench in self._benches[1:]:
                if changed := changed_sources(self._sources, bench.sources):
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
        self._benches[0].compile(cases, progress)  # the devices share one cache

    def measure_all(self, cases: Sequence[Case], progress: SweepProgress) -> Iterator[list[Record]]:
        progress.names_devices = True
        waiting, idle = deque(cases), deque(self._benches)
        flying: dict[Future[list[Record]], tuple[Bench, Case]] = {}
        while waiting or flying:
            while waiting and idle:
                bench, case = idle.popleft(), waiting.popleft()
                progress.begin(case)
                flying[self._threads.submit(bench.measure, case)] = bench, case
            for future in wait(flying, return_when=FIRST_COMPLETED).done:
                bench, case = flying.pop(future)
                if isinstance(error := future.exception(), MachineError) and len(self._benches) > 1:
                    remark(f"{bench.name} leaves the sweep, and {case.case_id} runs on another: {error}")
                    self._benches.remove(bench)
                    bench.close()
                    waiting.appendleft(case)
                else:
                    idle.append(bench)
                    yield future.result()

    def profile(self, records: Sequence[Record]) -> Iterator[Profile]:
        """On one device: counters do not depend on the card, and profilers on one machine wait for each other."""
        return self._benches[0].profile(records)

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
