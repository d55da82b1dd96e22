"""The speedup of a whole trace or model, whose cases each stand for many calls."""

import math
from collections.abc import Sequence

from fabench.results import Estimate
from fabench.suite import Case


def time_weighted(cases: Sequence[tuple[Case, float, Estimate]]) -> Estimate:
    """The other kernel's total time over this one's, from each case with this one's latency and its speedup.

    The interval is that of the timing, as in `average`. It leaves out the scatter of a trace's sample.
    """
    total = sum((case.weight or 1) * latency for case, latency, _ in cases)
    parts = [((case.weight or 1) * latency / total, speedup) for case, latency, speedup in cases]
    middle = sum(share * speedup.value for share, speedup in parts)
    ends = [(share * (value - low), share * (high - value)) for share, (value, low, high) in parts if low and high]
    if len(ends) < len(parts):
        return Estimate(middle, None, None)
    down, up = (math.hypot(*side) for side in zip(*ends, strict=True))
    return Estimate(middle, middle - down, middle + up)
