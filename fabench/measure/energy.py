"""The energy of one call, from a counter that moves only about ten times a second.

    counter   ___|___|___|___|___|___|___|___|___|___
    slice     [ lead-in ][ timed                    ]
    power                 <----------------------->

Read at the slice's ends, the counter would be off by up to a tick. So the power is taken from one tick to another, both
inside the timed part, and multiplied by the time of a call in that part.
"""

import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from fabench.measure.rounds import LEAD_IN_SHARE

# Its timed part holds a whole period of the swing that an H100's clock makes at the power limit.
SLICE_S = 1.5
ROUNDS = 3
_POLL_S = 0.002
_FEWEST_TICKS = 4

Counter = Callable[[], float | None]  # millijoules since some start


def call_energy_mj(time_slice: Callable[[float], float], counter: Counter) -> float | None:
    """`time_slice` keeps the GPU busy for so many seconds, and returns the microseconds of one call.

    None where the counter does not move.
    """
    clock, ended = time.perf_counter, threading.Event()
    readings: list[tuple[float, float]] = []

    def poll() -> None:  # in a thread, since the caller's is launching or waiting
        while not ended.wait(_POLL_S):
            if (millijoules := counter()) is not None:
                readings.append((clock(), millijoules))

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        began = clock()
        call_us = time_slice(SLICE_S)
        end = clock()
    finally:
        ended.set()
        poller.join()
    watts = power_w(readings, began + LEAD_IN_SHARE * (end - began), end)
    return None if watts is None else watts * call_us / 1e3


def power_w(readings: Sequence[tuple[float, float]], start: float, end: float) -> float | None:
    """The mean from the first tick to the last within these times. A reading is a time and the counter."""
    ticks = [
        ((before + after) / 2, new)
        for (before, old), (after, new) in pairwise(readings)
        if new != old and start <= before and after <= end
    ]
    if len(ticks) < _FEWEST_TICKS or any(new < old for (_, old), (_, new) in pairwise(ticks)):
        return None
    (first_s, first_mj), (last_s, last_mj) = ticks[0], ticks[-1]
    return (last_mj - first_mj) / (last_s - first_s) / 1e3
