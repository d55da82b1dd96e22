"""A clock that the tests control. It stands in the sweep's process, where no kernel's code runs.

A kernel of the tests says what its call is to cost with `takes(ms)`, and the rounds then get that time.
"""

from functools import partial

from fabench.measure.rounds import run_rounds
from fabench.runner import case_runner
from fabench.runner.process import Worker
from fabench.runner.protocol import Enter, Slice

TAKES = """
import os, pathlib
def takes(ms):
    pathlib.Path(os.environ["TEST_COSTS"], str(os.getpid())).write_text(str(ms))
"""


class Clock:
    """`noise` gives the factor by which a kernel's slice is slower at some time, as on a busy host."""

    def __init__(self, monkeypatch, folder):
        self.now, self.noise = 0.0, lambda kernel, now: 1
        ask = Worker.ask

        def timed(worker, request, *notify):
            if isinstance(request, Enter):
                costs.clear()
            if not isinstance(request, Slice):
                return ask(worker, request, *notify)
            cost, key = folder / str(worker._process.pid), (worker, request.kernel)
            if key not in costs:  # variants share a process, so one real slice has this one say its cost
                ask(worker, request, *notify)
                costs[key] = float(cost.read_text()) if cost.exists() else 1
            ms = costs[key] * self.noise(request.kernel, self.now)
            self.now += max(request.seconds, ms / 1e3)
            return 1e3 * ms

        costs = {}
        monkeypatch.setenv("TEST_COSTS", str(folder))
        monkeypatch.setattr(Worker, "ask", timed)
        monkeypatch.setattr(case_runner, "run_rounds", partial(run_rounds, clock=lambda: self.now))
