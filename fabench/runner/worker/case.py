"""One case in the worker: who is to blame for a fault, and which records are left."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fabench.check.faults import classify, is_out_of_memory
from fabench.contenders import Contender
from fabench.inputs.layout import Inputs
from fabench.measure.replay import CaptureError, Timing, synchronize
from fabench.measure.rotation import Rotation
from fabench.measure.telemetry import Nvml
from fabench.refusals import Unavailable, Unsupported
from fabench.results import Record, Status
from fabench.runner.protocol import Done, Dropped, Enter, Measure, Notice, Running, Uncapturable
from fabench.runner.worker.device import is_healthy
from fabench.suite import Suite

COPIES_MEMORY_SHARE = 0.2
_PLACEMENTS_MEMORY_SHARE = 0.16  # of what is free, so that every later process finds some


class KernelDropped(Exception):
    """The kernel that ran is out, and the sweep knows."""


class StartAgain(Exception):
    """The other kernels need a fresh process."""


class CaseRun:
    def __init__(
        self, suite: Suite, request: Measure | Enter, device: torch.device, nvml: Nvml, notify: Callable[[Notice], None]
    ) -> None:
        self._suite = suite
        self._case = request.case
        self._request = request
        self._workload = suite.workload(request.case.workload)
        self._device = device
        self._nvml = nvml
        self._notify = notify
        self._contenders: dict[str, Contender] = {}
        # The fields of the record of each kernel that is still in.
        self._figures: dict[str, dict[str, Any]] = {kernel: {} for kernel in request.kernels}

    def guarded(self, action: Callable[[], Any]) -> Done:
        """The action's result; None if a kernel dropped out, or if the case cannot run here at all."""
        try:
            return Done(action())
        except KernelDropped:
            return Done()
        except StartAgain:
            return Done(spent=True)
        except Exception as error:
            if not (isinstance(error, Unavailable | Unsupported) or is_out_of_memory(error)):
                raise
            status, reason = classify(error)
            for kernel in list(self._figures):
                self._drop(kernel, status, f"the case's inputs: {reason}")
            return Done()

    @contextmanager
    def _running(self, kernel: str) -> Iterator[None]:
        """Whatever goes wrong inside, on the host or the GPU, is this kernel's fault."""
        self._notify(Running(kernel))
        try:
            yield
            synchronize(self._device)
        except CaptureError as error:
            if error.__cause__ is not None and is_out_of_memory(error.__cause__):
                self._drop(kernel, *classify(error.__cause__))
            else:
                self._notify(Uncapturable(kernel))
            raise StartAgain from None
        except BaseException as error:
            status, reason = classify(error, self._contenders.get(kernel))
            if status == "crashed":
                traceback.print_exc()
            self._drop(kernel, status, reason)
            if not is_healthy(self._device):
                raise StartAgain from None
            self._notify(Running(None))
            raise KernelDropped from None
        self._notify(Running(None))

    def _timing(self, kernel: str) -> Timing:
        if self._device.type == "cpu":
            return "wall"
        return "eager" if kernel in self._request.uncapturable else "graph"

    def _rotation(self, inputs: Inputs) -> Rotation:
        if self._device.type == "cpu":
            return Rotation(inputs, 0, 0)
        gpu = torch.cuda.get_device_properties(self._device)
        placement_bytes = 0
        if self._suite.pacing == "alternating":  # the only pacing that is fine enough to see a placement
            placement_bytes = int(
                _PLACEMENTS_MEMORY_SHARE * torch.cuda.mem_get_info(self._device)[0] / len(self._figures)
            )
        return Rotation(inputs, gpu.L2_cache_size, int(COPIES_MEMORY_SHARE * gpu.total_memory), placement_bytes)

    def _drop(self, kernel: str, status: Status, reason: str) -> None:
        self._notify(Dropped(self._record(kernel, status).failed(status, reason)))
        del self._figures[kernel]

    def _record(self, kernel: str, status: Status) -> Record:
        baseline = self._workload.baseline
        return Record(case=self._case, kernel=kernel, baseline=baseline, status=status, **self._figures[kernel])
