"""Kernels that are timed against their own other revision, and how long their rounds go on."""

from collections.abc import Iterator
from dataclasses import dataclass

from fabench.measure.rounds import Samples
from fabench.results import Estimate
from fabench.verdict.slowdown import PAIRED_TOLERANCES, cannot_tell, paired_cost, paired_tolerance


@dataclass(frozen=True)
class Twins:
    pairs: tuple[tuple[str, str], ...]  # the old kernel's name, and the new one's
    tolerance: float | None = None  # None: that of the device

    def tolerance_on(self, device: str) -> float:
        return PAIRED_TOLERANCES[device] if self.tolerance is None else self.tolerance

    def are_close(self, device: str, samples: Samples) -> bool:
        """Whether a few more rounds could show a regression."""
        return any(cost.holds(1 + tolerance) for cost, tolerance in self._costs(device, samples))

    def cannot_tell(self, device: str, samples: Samples) -> bool:
        return any(cannot_tell(cost, tolerance, device) for cost, tolerance in self._costs(device, samples))

    def _costs(self, device: str, samples: Samples) -> Iterator[tuple[Estimate, float]]:
        for old, new in self.pairs:
            if cost := paired_cost(samples.get(old, ()), samples.get(new, ())):
                yield cost, paired_tolerance(samples[old], self.tolerance_on(device))
