"""A batch of calls that can be run again and timed: as a CUDA graph, between CUDA events, or by the wall clock."""

import gc
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from fabench.inputs.work import Work
from fabench.measure.rounds import LEAD_IN_SHARE

Call = Callable[[], Any]
Timing = Literal["graph", "eager", "wall"]

# The GPU pauses for a few microseconds between graphs, so a graph should last a millisecond.
_GRAPH_SECONDS = 1e-3
_MAX_REPEATED_CALLS = 64
# Round figures for a fast GPU. They only size the graph, before anything has been timed.
_BYTES_PER_SECOND = 3e12
_FLOPS_PER_SECOND = 1e15
_LONG_BATCH_S = 0.02  # beside which the delay of one launch does not count
_MAX_KEPT_OUTPUTS = 1024
_MAX_KEPT_BYTES = 2**28


class CaptureError(Exception):
    """The calls cannot be captured. PyTorch's allocator and generators may be left mid-capture: end the process."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def repeats_of(calls: int, work: Work) -> int:
    """How often a graph holds each of so many calls."""
    floor = max(work.moved_bytes / _BYTES_PER_SECOND, work.flops / _FLOPS_PER_SECOND)
    return math.ceil(min(_MAX_REPEATED_CALLS, _GRAPH_SECONDS / floor) / calls)


class Replay:
    """`calls` are one per copy of the inputs, and `outs` what the latest of them returned.

    Without `keep` that is one. With it, it is every output of a graph, or of plain calls up to a limit.
    For `graph`, the current stream must not be the default one, and a call of this kind must have run before.
    """

    def __init__(self, calls: Sequence[Call], timing: Timing, work: Work | None = None, keep: bool = False) -> None:
        """Given one call's `work`, a graph repeats short calls."""
        self.timing = timing
        self.call_us: float | None = None  # from the latest slice
        self.repeats = repeats_of(len(calls), work) if work and timing == "graph" else 1
        self._calls = list(calls) * self.repeats
        self._graph: torch.cuda.CUDAGraph | None = None
        kept = len(self._calls)
        if work and timing != "graph":
            kept = max(1, min(_MAX_KEPT_OUTPUTS, _MAX_KEPT_BYTES // max(1, work.output_bytes)))
        self.outs: deque[Any] = deque(maxlen=kept if keep else 1)
        if timing == "graph":
            self._graph = self._capture()

    @property
    def out(self) -> Any:
        return self.outs[-1] if self.outs else None

    def time_slice(self, seconds: float, meanwhile: Callable[[], None] | None = None) -> float:
        """Keeps the device busy for about `seconds`, or for one batch, and returns the microseconds of one call.

        The first quarter is not timed. It lets the clocks settle after another kernel, and lets the host get ahead
        of the GPU, so that no host delay falls between the events. `meanwhile` runs while the GPU is busy.
        """
        batch_s = (self.call_us or math.inf) * len(self._calls) / 1e6
        batches = max(1, round(seconds / batch_s))
        if seconds and self.timing != "wall" and batch_s < _LONG_BATCH_S:
            batches = max(2, batches)
        lead_in = math.ceil(batches * LEAD_IN_SHARE) if batches > 1 else 0
        if self._graph is None:
            self.outs.clear()
        elapsed_us = self._time(lead_in, batches - lead_in, meanwhile)
        self.call_us = elapsed_us / ((batches - lead_in) * len(self._calls))
        return self.call_us

    def _time(self, lead_in: int, timed: int, meanwhile: Callable[[], None] | None) -> float:
        """The clocks are looked up before the kernel runs, which therefore cannot swap them."""
        if self.timing == "wall":
            clock = time.perf_counter
            self._run(lead_in)
            began = clock()
            self._run(timed)
            return (clock() - began) * 1e6
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin, finish, elapsed_ms, join = start.record, end.record, start.elapsed_time, torch.cuda.synchronize
        self._run(lead_in)
        begin()
        self._run(timed)
        if self._graph is None:
            join()  # every stream; a graph has joined its own
        finish()
        if meanwhile is not None:
            start.synchronize()
            meanwhile()
        end.synchronize()
        return elapsed_ms(end) * 1e3

    def _run(self, batches: int) -> None:
        for _ in range(batches):
            if self._graph is None:
                self._call_all()
            else:
                self._graph.replay()

    def _call_all(self) -> None:
        for call in self._calls:
            if len(self.outs) == self.outs.maxlen:
                self.outs.popleft()  # first, so that the call can have its memory
            self.outs.append(call())

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which empties the allocator's cache each time: a search captures dozens of graphs.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()  # a capture can neither use that cache nor free it
        gc.disable()  # collecting another graph would spoil this capture
        try:
            graph.capture_begin()
            try:
                self._call_all()
            finally:
                graph.capture_end()
        except Exception as error:
            raise CaptureError(str(error.__context__ or error)) from error
        finally:
            gc.enable()
        return graph
