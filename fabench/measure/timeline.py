"""A timeline of some calls on a GPU, from PyTorch's profiler. It needs no permission to read the GPU's counters."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.autograd.profiler import profile  # torch.profiler takes seconds to import Inductor

from fabench.measure.replay import Call, Replay, Timing

_FEWEST_CALLS = 3  # so that most have a call before them, and a gap to it
_WARM_UP_S = 0.05


def trace_calls(calls: Sequence[Call], timing: Timing) -> tuple[bytes, int]:
    """A trace in Chrome's JSON format, and how many calls it holds. They run as they do when they are timed.

    The profiler slows every later launch of this process, which must therefore time nothing more.
    """
    calls = list(calls) * -(-_FEWEST_CALLS // len(calls))
    replay = Replay(calls, timing)
    replay.time_slice(0)
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory(prefix="fabench-trace-") as scratch:
        # The first trace of a process starts the profiler, and the GPU's clock falls meanwhile.
        for is_kept in (False, True):
            if is_kept:
                replay.time_slice(_WARM_UP_S)
            with profile(use_device="cuda", use_kineto=True) as profiler:
                replay.time_slice(0)
                torch.cuda.synchronize()
        path = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(path))
        return path.read_bytes(), len(calls)
