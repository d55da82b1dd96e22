"""The intervals against the true totals, which made-up kernels have since every step of theirs can be timed."""

import itertools
import random
import statistics

import pytest
from scipy.stats import t

from fabench.advisor import totals
from fabench.advisor.planning import strata_of
from fabench.results import Estimate
from fabench.serving.configs import LayerShape
from fabench.serving.strata import Strata
from fabench.serving.traces import TracedRequest
from fabench.suite.deployment import StratumSample
from tests.advisor.made_up import call_us, lognormal_requests

MODELS = {
    "grouped": ((LayerShape(32, 8, 128), 32),),
    "one of eight GPUs": ((LayerShape(8, 1, 128), 80),),
    "windows": ((LayerShape(64, 8, 64), 12), (LayerShape(64, 8, 64, window=127), 12)),
}
# Requests, their median prompt and output, and the most in a step.
TRACES = {"documents": (150, 8000, 100, 16), "chat": (400, 800, 120, 64), "code": (600, 1500, 12, 128)}
DRAWS = 200


def coverage(requests, max_requests, layers, count=12):
    """The share of intervals that hold the truth, for a total and three speedups. Every time is off by some 3%."""
    sampler, noise = Strata(requests, 8192, max_requests, (), layers), random.Random(0)
    steps = sampler.steps(range(len(sampler.tokens))).values()
    times = [
        [sum(number * call_us(kernel, shape, step) for shape, number in layers) for step in steps]
        for kernel in ("vllm-fa3", "fused", "fused-fp8", "fused-kv4")
    ]
    truths, hits = [sum(times[0]), *(sum(times[0]) / sum(own) for own in times[1:])], [0] * 4
    for seed in range(DRAWS):
        draws = sampler.draws(count, seed)
        sample = [
            StratumSample(has_chunks=each.has_chunks, steps=len(each.numbers), draws=own, tokens=(), requests=())
            for each, own in zip(sampler.strata, draws, strict=True)
        ]
        numbers = sorted({number for own in draws for number, _ in own})
        sample = [each.model_copy(update={"draws": [(numbers.index(n), w) for n, w in each.draws]}) for each in sample]
        base, *others = ([Estimate(own[n] * noise.gauss(1, 0.03), None, None) for n in numbers] for own in times)
        found = [totals.total(sample, base), *(totals.speedup(sample, base, own) for own in others)]
        hits = [hit + each.holds(truth) for hit, each, truth in zip(hits, found, truths, strict=True)]
    return [hit / DRAWS for hit in hits]


def test_the_intervals_cover_about_95_percent():
    shares = []
    for (*lengths, max_requests), layers in itertools.product(TRACES.values(), MODELS.values()):
        shares += coverage([TracedRequest(*each) for each in lognormal_requests(*lengths)], max_requests, layers)
    print(f"least {min(shares):.1%}, mean {statistics.fmean(shares):.1%}, most {max(shares):.1%}")
    assert min(shares) >= 0.9
    assert 0.94 <= statistics.fmean(shares) <= 0.99


def test_a_trace_whose_every_step_is_timed_has_only_the_interval_of_its_timing():
    sample = strata_of(Strata([TracedRequest(100, 4)], 8192, 8, (), MODELS["grouped"]), 6)
    assert totals.total(sample, [Estimate(time, time, time) for time in (90, 2, 3, 5)]) == (100, 100, 100)
    noisy = totals.total(sample, [Estimate(90, 87, 93), Estimate(10, 6, 14), *[Estimate(0, None, None)] * 2])
    assert noisy == pytest.approx((100, 95, 105), rel=2e-3)


@pytest.mark.parametrize("freedom", [1.6, 2, 3.5, 8, 100])
def test_students_t(freedom):
    assert totals.t_quantile(freedom) == pytest.approx(t.ppf(0.975, freedom), rel=0.025)
