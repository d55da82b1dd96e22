"""A trace's total time from the times of its drawn steps, with a 95% interval that covers the draw."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from fabench.results import Estimate
from fabench.suite.deployment import StratumSample

Sample = Sequence[StratumSample]
Times = Sequence[Estimate]  # of each distinct step that was drawn, with the interval of its own rounds

_Z = 1.959964
# Fisher's expansion of Student's t in powers of 1 / degrees of freedom, at that quantile of the normal distribution.
_T_TERMS = (
    _Z,
    (_Z**3 + _Z) / 4,
    (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
    (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
)


def step_weights(sample: Sample) -> Counter[int]:
    """How many steps each distinct one stands for."""
    weights = Counter[int]()
    for stratum in sample:
        for place, weight in stratum.draws:
            weights[place] += weight  # type: ignore[assignment]
    return weights


def total(sample: Sample, times: Times) -> Estimate:
    value = _sum(sample, times)
    return _around(value, _scatter(sample, [each.value / value for each in times]), _noise(sample, times) / value)


def speedup(sample: Sample, theirs: Times, own: Times, rest: float = 0.0) -> Estimate:
    """`rest` is time that both spend besides. Both ran the same steps, so most of the draw's scatter cancels."""
    before, after = _sum(sample, theirs) + rest, _sum(sample, own) + rest
    gaps = [a.value / before - b.value / after for a, b in zip(theirs, own, strict=True)]
    noise = math.hypot(_noise(sample, theirs) / before, _noise(sample, own) / after)
    return _around(before / after, _scatter(sample, gaps), noise)


def t_quantile(freedom: float) -> float:
    """For a 95% interval."""
    return sum(term / freedom**power for power, term in enumerate(_T_TERMS))


def _sum(sample: Sample, times: Times) -> float:
    return sum(weight * times[place].value for place, weight in step_weights(sample).items())


def _around(value: float, scatter: float, noise: float) -> Estimate:
    """The scatter between steps holds the noise of their timing already, unless no step was left to chance."""
    factor = math.exp(max(scatter, noise))
    return Estimate(value, value / factor, value * factor)


def _noise(sample: Sample, times: Times) -> float:
    spans = ((weight, times[place]) for place, weight in step_weights(sample).items())
    return math.hypot(*(weight * (high - low) / 2 for weight, (_, low, high) in spans if low and high))


def _scatter(sample: Sample, values: Sequence[float]) -> float:
    """Half the interval of the weighted sum of `values`.

    Each part of a stratum gave one draw, so its variance is taken from the differences between neighbouring parts.
    The strata's degrees of freedom are pooled as Satterthwaite's are.
    """
    variance = inverse_freedom = 0.0
    for stratum in sample:
        if (count := len(stratum.draws)) < stratum.steps:
            parts = [weight * values[place] for place, weight in stratum.draws]
            own = count / (count - 1) * sum((a - b) ** 2 for a, b in pairwise(parts)) / 2
            variance += own
            inverse_freedom += own**2 * (3 * count - 4) / (2 * (count - 1) ** 2)
    return t_quantile(variance**2 / inverse_freedom) * math.sqrt(variance) if inverse_freedom else 0.0
