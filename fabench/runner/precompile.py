"""Fills the compilers' caches from several processes at once. All of them have ended before anything is timed."""

import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from fabench.catalogue import KERNELS
from fabench.errors import FabenchError
from fabench.revisions.checkout import Revision
from fabench.runner.process import Worker, WorkerLost
from fabench.runner.protocol import Compile
from fabench.suite import Case, Suite

_MAX_WORKERS = 10  # each holds a CUDA context and a copy of torch
_MIN_VARIANTS = 3  # fewer compile in about the time that the workers take to start


def precompile(
    suite: Suite, cases: Sequence[Case], device: str | None, revisions: Mapping[str, Revision] | None = None
) -> None:
    """A failure here is left for the sweep to meet again, and to record."""
    jobs = variants(suite, cases)
    if len(jobs) < _MIN_VARIANTS or spare_cores() < 2:
        return
    queues: dict[Revision | None, SimpleQueue[Compile]] = defaultdict(SimpleQueue)
    for job in jobs:
        queues[(revisions or {}).get(job.kernel)].put(job)
    most = spare_cores() // len(queues)
    homes = [revision for revision, queue in queues.items() for _ in range(min(queue.qsize(), most))]

    def drain(worker: Worker, revision: Revision | None) -> None:
        with suppress(Empty, WorkerLost, FabenchError):
            while worker.usable:
                worker.ask(queues[revision].get_nowait())

    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(suite, device, revision)) for revision in homes]
        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                list(threads.map(drain, workers, homes))
            finally:
                for worker in workers:
                    worker.kill()


def spare_cores() -> int:
    """How many workers may compile at once."""
    return min(_MAX_WORKERS, _usable_cores() - 1)


def variants(suite: Suite, cases: Sequence[Case]) -> list[Compile]:
    """The smallest case for each variant of a built-in kernel. A user's code is never run side by side with itself."""
    chosen: dict[Hashable, Compile] = {}
    for case in sorted(cases, key=lambda case: (case.operation.cached, case.batch * case.q_len * case.kv_len)):
        for kernel in suite.workload(case.workload).kernels:
            built_in = KERNELS.get(suite.kernel(kernel).use or "")
            if built_in and (built_in.own or built_in.compiles) and not case.operation.whole_model:
                chosen.setdefault((kernel, _variant(case)), Compile(case, kernel))
    return list(chosen.values())


def _variant(case: Case) -> Hashable:
    """Prefill compiles the same code for every length; decode picks its schedule from the batch and the length."""
    same_code = {"workload", "inputs", "outlier_share", "input_seed", "l2", "weight"}
    if not case.operation.cached:
        same_code |= {"batch", "q_len", "kv_len"}
    return tuple(case.model_dump(exclude=same_code).values())


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
