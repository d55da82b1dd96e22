"""A record's figure with its 95% interval, where it has one."""

from fabench.catalogue import FIGURES
from fabench.results.record import Record
from fabench.results.stats import Estimate, median


def estimate_of(record: Record, metric: str) -> Estimate | None:
    """A rate takes its interval from the latency's. None if the figure was not measured."""
    if (value := getattr(record, metric)) is None:
        return None
    if metric == "speedup":
        return Estimate(value, record.speedup_low, record.speedup_high)
    is_rate = FIGURES[metric].rate
    if record.samples_us and (is_rate or metric == "latency_us"):
        middle, low, high = median(record.samples_us)
        if low and high:
            ends = (middle / high, middle / low) if is_rate else (low / middle, high / middle)
            return Estimate(value, value * ends[0], value * ends[1])
    return Estimate(value, None, None)
