"""One case, seen from the sweep: its kernels enter, take turns in their processes, and are checked once more.

    Enter -> Slice, Slice, ... -> Energy, ... -> Loop -> Conclude -> Leave

A kernel that fails is out with its record. If the rounds were under way, or another kernel's process went with it, the
others start again, so that their samples stay paired. A process that is killed from outside is nobody's fault the first
time: the case runs again.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fabench.check.peaks import beyond_peak
from fabench.measure import energy
from fabench.measure.rounds import Pace, Samples, longest_wait_s, run_rounds
from fabench.results import Environment, Record, median
from fabench.runner import protocol
from fabench.runner.process import Worker, WorkerLost
from fabench.runner.progress import remark
from fabench.runner.protocol import Entry, Notice, Request
from fabench.runner.thresholds import gate_is_close
from fabench.runner.twins import Twins
from fabench.runner.workers import Workers
from fabench.suite import Case, Suite


class _StartAgain(Exception):
    pass


class CaseRunner:
    """`uncapturable` names the kernels that defy a CUDA graph, and gains those that turn out to."""

    def __init__(
        self,
        suite: Suite,
        case: Case,
        workers: Workers,
        environment: Environment,
        uncapturable: set[str],
        running: Callable[[str | None], None],
        twins: Twins | None = None,
    ) -> None:
        self._twins = twins
        self._suite = suite
        self._case = case
        self._workload = suite.workload(case.workload)
        self._workers = workers
        self._environment = environment
        self._uncapturable = uncapturable
        self._running = running
        self._records: dict[str, Record] = {}
        self._entered: dict[str, tuple[Worker, Entry]] = {}
        self._visited: set[Worker] = set()
        self._repeated = False

    def run(self, warm_up_s: Callable[[], float], eager: bool) -> list[Record]:
        """`eager` also times the calls from a Python loop, and takes their energy if the suite asks for it."""
        self._workers.keep_only(self._workload.kernels)
        while self._standing():
            with suppress(_StartAgain):
                if self._case.operation.whole_model:
                    self._measure_whole()
                elif self._enter():
                    self._conclude(self._rounds(warm_up_s()), eager)
        for worker in self._visited:
            if worker.usable:
                with suppress(WorkerLost):
                    worker.ask(protocol.Leave())
        return [self._records[kernel] for kernel in self._workload.kernels]

    def _standing(self) -> list[str]:
        return [kernel for kernel in self._workload.kernels if kernel not in self._records]

    def _measure_whole(self) -> None:
        for worker, kernels in self._workers.gather(self._standing()).items():
            records = self._ask(worker, kernels, protocol.Measure(self._case, kernels, frozenset(self._uncapturable)))
            self._records |= {record.kernel: record for record in records or ()}

    def _enter(self) -> bool:
        """One process after another, since a peer's search is timed. Whether all that still stand are in."""
        for worker, kernels in self._workers.gather(self._standing()).items():
            if any(kernel not in self._entered for kernel in kernels):
                entries = self._ask(worker, kernels, protocol.Enter(self._case, kernels, frozenset(self._uncapturable)))
                self._entered |= {kernel: (worker, entry) for kernel, entry in (entries or {}).items()}
        return bool(self._entered) and self._entered.keys() == set(self._standing())

    def _rounds(self, warm_up_s: float) -> Samples:
        def time_slice(kernel: str, seconds: float) -> float:
            if (call_us := self._ask_kernel(kernel, protocol.Slice(kernel, seconds))) is None:
                raise _StartAgain
            return call_us

        entries = {kernel: entry for kernel, (_, entry) in self._entered.items()}
        device = self._environment.device
        pace = Pace.on(device, self._suite.budget_s, self._suite.slice_s, self._suite.pacing)
        quickest_first = sorted(entries, key=lambda kernel: entries[kernel].call_us)
        work = {kernel: entry.work for kernel, entry in entries.items()}
        twins, of_gates = self._twins, partial(gate_is_close, self._workload, self._case, work)
        return run_rounds(
            {kernel: partial(time_slice, kernel) for kernel in quickest_first},
            self._workload.baseline,
            pace.of(self._case.op, self._case.bound),
            warm_up_s=warm_up_s,
            gate_is_close=partial(twins.are_close, device) if twins else of_gates,
            cannot_tell=partial(twins.cannot_tell, device) if twins else None,
            longest_s=longest_wait_s(self._suite.budget_s, self._suite.timeout_s),
            fewest=self._suite.rounds,
        )

    def _conclude(self, samples: Samples, eager: bool) -> None:
        if eager and self._suite.wants_energy(self._workload):
            self._energy()
        was_idle = False
        # The slowest are the likeliest to keep the GPU busy, which keeps their loops short.
        for kernel in [name for name in reversed(samples) if eager and name in self._entered]:
            was_idle = (
                self._ask_kernel(kernel, protocol.Loop(kernel, median(samples[kernel]).value, was_idle)) is not False
            )
        records = {}
        for kernel, (_, entry) in list(self._entered.items()):
            if (record := self._ask_kernel(kernel, protocol.Conclude(kernel, tuple(samples[kernel])))) is not None:
                fault = beyond_peak(record, self._environment, entry.from_hbm)
                records[kernel] = record.failed("wrong", fault) if fault else record
        self._records |= records

    def _energy(self) -> None:
        """Each round starts one kernel later, since a GPU that has warmed up draws more."""
        order = deque(self._entered)
        for _ in range(energy.ROUNDS):
            for kernel in order:
                if kernel in self._entered:
                    self._ask_kernel(kernel, protocol.Energy(kernel))
            order.rotate(-1)

    def _ask_kernel(self, kernel: str, request: Request) -> Any:
        """None if that was the end of this kernel alone."""
        worker = self._entered[kernel][0]
        result = self._ask(worker, tuple(name for name, (home, _) in self._entered.items() if home is worker), request)
        if self._entered.keys() != set(self._standing()):
            raise _StartAgain
        return result

    def _repeat(self, lost: WorkerLost) -> None:
        """In new processes throughout, since whatever killed one may have killed the others."""
        self._repeated = True
        self._entered.clear()
        self._workers.close()
        self._workers.gather(self._standing())
        remark(f"{self._case.case_id} runs again, since its worker was lost: {lost}")

    def _ask(self, worker: Worker, kernels: tuple[str, ...], request: Request) -> Any:
        def notify(notice: Notice) -> None:
            match notice:
                case protocol.Running(kernel):
                    self._running(kernel)
                case protocol.Dropped(record) if record.kernel in kernels:
                    self._records[record.kernel] = record
                case protocol.Uncapturable(kernel) if kernel in kernels:
                    self._uncapturable.add(kernel)

        self._visited.add(worker)
        result = None
        try:
            result = worker.ask(request, notify)
        except WorkerLost as lost:
            if lost.killed and not self._repeated:
                self._repeat(lost)
                raise _StartAgain from None
            reason = str(lost) if lost.kernel else f"outside any kernel, {lost}"
            for kernel in [lost.kernel] if lost.kernel in kernels else kernels:
                record = Record(case=self._case, kernel=kernel, baseline=self._workload.baseline, status=lost.status)
                self._records.setdefault(kernel, record.failed(lost.status, reason))
        self._entered = {k: each for k, each in self._entered.items() if each[0].usable and k not in self._records}
        return result
