"""What an interval says about a slowdown. `ab` adds rounds by the same rules that then judge them."""

import math
from collections.abc import Sequence
from typing import Literal

from fabench.results import Estimate, median, paired_speedup

Outcome = Literal["regressed", "improved", "unchanged", "unsure"]

# Half of the 1% that `ab` is to catch. Two processes on a CPU differ by far more, through their caches and cores.
PAIRED_TOLERANCES = {"cuda": 0.005, "cpu": 0.05}
# The same code can differ between two processes by under half of this, which matters in a call of 10 microseconds.
PAIRED_FLOOR_US = 0.2
# Paired runs have a tolerance under the noise of a long call, so an alarm needs a 99.9% interval instead of 95%.
_PAIRED_WIDENING = 3.29 / 1.96
_MUST_RULE_OUT = {"cuda": 0.1, "cpu": 0.5}


def must_rule_out(device: str, tolerance: float) -> float:
    """The slowdown that a pass must exclude. It stays clear of a wide tolerance, or no interval would fit between."""
    return max(_MUST_RULE_OUT[device], 1.5 * tolerance)


def paired_cost(old_us: Sequence[float], new_us: Sequence[float]) -> Estimate | None:
    """The new time over the old, round by round, with its 99.9% interval."""
    if (cost := paired_speedup(new_us, old_us)) is None:
        return None
    value, low, high = cost
    return Estimate(value, *(end and value * (end / value) ** _PAIRED_WIDENING for end in (low, high)))


def paired_tolerance(old_us: Sequence[float], tolerance: float) -> float:
    return max(tolerance, PAIRED_FLOOR_US / median(old_us).value)


def outcome_of(cost: Estimate, tolerance: float) -> Outcome:
    limit = 1 + tolerance
    if math.isnan(cost.value) or (cost.low is not None and cost.low > limit):
        return "regressed"
    if cost.high is not None and cost.high < 1 / limit:
        return "improved"
    return "unsure" if cost.value > limit else "unchanged"


def cannot_tell(cost: Estimate, tolerance: float, device: str) -> bool:
    """Whether the interval runs from under the tolerance to over what a pass must exclude."""
    if outcome_of(cost, tolerance) == "regressed":
        return False
    return cost.high is None or cost.high > 1 + must_rule_out(device, tolerance)
