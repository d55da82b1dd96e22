"""An attention case in the worker: the runs of the kernels that live in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fabench.check.audit import Answers
from fabench.check.integrity import Wrong, fingerprint
from fabench.check.seal import Seal
from fabench.contenders import load_contender
from fabench.inputs.generate import make_inputs, outlier_share
from fabench.measure.eager import EagerLoops
from fabench.results import Record
from fabench.runner.protocol import Entry
from fabench.runner.worker.case import CaseRun, KernelDropped, StartAgain
from fabench.runner.worker.kernel_run import KernelRun


class AttentionRun(CaseRun):
    """Call each method through `guarded`, and `enter` first."""

    def enter(self, seal: Seal) -> dict[str, Entry]:
        self._seal = seal
        self._inputs = inputs = make_inputs(self._suite, self._case, self._device)
        self._untouched = fingerprint(inputs.tensors)
        self._kernel_runs: dict[str, KernelRun] = {}
        share, answers, rotation = outlier_share(inputs), Answers(inputs), self._rotation(inputs)
        for kernel, figures in list(self._figures.items()):
            figures["measured_outlier_share"] = share
            wants_lse = any(
                gate.metric == "lse_error" and kernel in (gate.kernel, *gate.rivals) for gate in self._workload.gates
            )
            try:
                with self._watching(kernel):
                    contender = load_contender(self._suite, kernel, self._device, self._case.op)
                    self._contenders[kernel] = contender
                    self._kernel_runs[kernel] = KernelRun(
                        contender, rotation, answers, self._timing(kernel), figures, wants_lse
                    )
            except KernelDropped:
                continue
        return {kernel: run.entry for kernel, run in self._kernel_runs.items()}

    def time_slice(self, kernel: str, seconds: float) -> float:
        # A graph runs none of the kernel's Python, so it can have replaced nothing.
        with self._watching(kernel, sealed=self._timing(kernel) != "graph"):
            return self._kernel_runs[kernel].time_slice(seconds, self._nvml)

    def energy(self, kernel: str) -> None:
        if self._timing(kernel) != "wall":
            with self._watching(kernel):
                self._kernel_runs[kernel].energy(self._nvml)

    def loop(self, kernel: str, latency_us: float, was_idle: bool) -> bool:
        """Whether the loop left the GPU idle."""
        loops = EagerLoops(self._nvml, was_idle)
        if self._timing(kernel) != "wall":
            with self._watching(kernel):
                self._kernel_runs[kernel].loop(loops, latency_us)
        return loops.was_idle

    def conclude(self, kernel: str, samples_us: Sequence[float]) -> Record:
        with self._watching(kernel):
            self._kernel_runs[kernel].conclude(samples_us)
        return self._record(kernel, "ok")

    @contextmanager
    def _watching(self, kernel: str, sealed: bool = True) -> Iterator[None]:
        """`_running`; and a kernel that tampers with the process, or spoils the inputs, retires it."""
        broken, replaced = self._seal.broken, None
        try:
            with self._running(kernel):
                try:
                    yield
                finally:
                    if replaced := sealed and broken():
                        raise Wrong(f"it replaced {replaced}, which fabench times or checks with")
        except KernelDropped:
            self._kernel_runs.pop(kernel, None)
            if replaced or (self._figures and fingerprint(self._inputs.tensors) != self._untouched):
                raise StartAgain from None
            raise
