"""Runs the cases of `fabench check`, in workers that are replaced after a fault."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from queue import SimpleQueue

from fabench.check.campaign import Campaign
from fabench.check.cases import EdgeCase
from fabench.check.findings import Checkup, Finding
from fabench.check.pairs import PAIRS
from fabench.check.scope import Scope
from fabench.errors import MachineError
from fabench.results import Environment
from fabench.runner.precompile import spare_cores
from fabench.runner.process import Worker, WorkerLost
from fabench.runner.progress import SweepProgress
from fabench.runner.protocol import Describe, Load, Probe
from fabench.runner.workers import Workers
from fabench.suite import KernelSpec, Suite

_MOST_LOSSES = 4  # each costs a new process
_CASES_OF_A_WORKER = 20  # with fewer, starting it takes longer than they do


class Checker:
    """`start` makes a worker, as `Worker` does."""

    def __init__(
        self,
        spec: KernelSpec,
        scope: Scope,
        device: str | None,
        timeout_s: float,
        start: Callable[..., Worker] = Worker,
    ) -> None:
        self._spec = spec
        self._scope = scope
        suite = Suite(name="check", timeout_s=timeout_s, kernels={spec.name: spec}, workloads=())
        self._new_slot = lambda: Workers(suite, device, {}, start)
        self._slots = [self._new_slot()]
        self._most_slots = 1
        self._losses = 0

    def run(self) -> Checkup:
        try:
            environment = self._open()
            # Compiling takes most of the time. A user's code is never run side by side with itself.
            if self._spec.use and not environment.exclusive:
                self._most_slots = max(2, spare_cores())
            gpu = (environment.gpu or "GPU") if environment.device == "cuda" else None
            return Campaign(self._scope, gpu, self._examine).run(self._spec.name)
        finally:
            self._losses = _MOST_LOSSES  # after Ctrl-C, no thread may start another worker
            for slot in self._slots:
                slot.close()

    def _open(self) -> Environment:
        worker = self._slots[0].of(self._spec.name)
        try:
            environment: Environment = worker.ask(Describe())
            problem = worker.ask(Load(self._spec.name))
        except WorkerLost as lost:
            raise MachineError(f"{self._spec.name} did not load: {lost}") from None
        if problem:
            raise MachineError(f"{self._spec.name} cannot run. {problem.message}")
        return environment

    def _examine(self, cases: Sequence[EdgeCase]) -> list[Finding]:
        batches = defaultdict(list)
        for case in cases:
            batches[_variant(case)].append(case)
        wanted = min(self._most_slots, len(cases) // _CASES_OF_A_WORKER)
        self._slots += [self._new_slot() for _ in range(wanted - len(self._slots))]
        free: SimpleQueue[Workers] = SimpleQueue()
        for slot in self._slots:
            free.put(slot)
        found: dict[EdgeCase, Finding] = {}

        def work(batch: list[EdgeCase]) -> None:
            slot = free.get()
            try:
                for case in batch:
                    if self._losses < _MOST_LOSSES:
                        found[case] = self._probe(slot, case)
                        if progress:
                            progress.advance(case.case_id)
            finally:
                free.put(slot)

        threads = ThreadPoolExecutor(len(self._slots))
        try:
            with SweepProgress(len(cases)) if len(cases) >= _CASES_OF_A_WORKER else nullcontext() as progress:
                list(threads.map(work, batches.values()))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [found[case] for case in cases if case in found]

    def _probe(self, slot: Workers, case: EdgeCase) -> Finding:
        worker = slot.of(self._spec.name)
        try:
            finding: Finding = worker.ask(Probe(self._spec.name, case, self._scope.seed))
        except WorkerLost as lost:
            finding = Finding(case, lost.status, str(lost).replace("timeout_s", "--timeout"))
        if not worker.usable and finding.failed:
            self._losses += _MOST_LOSSES if finding.status == "timeout" else 1
        return finding


def _variant(case: EdgeCase) -> Hashable:
    """Cases that are likely to share compiled code go to one worker."""
    if case.kind == PAIRS:
        return replace(case, pattern="normal", softcap=bool(case.softcap))
    return case.op, case.kind, case.dtype, case.head_dim, case.heads, case.page_size
