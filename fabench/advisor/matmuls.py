"""The time that a trace's steps spend multiplying with the model's weights, at the rates that the GPU showed."""

from bisect import bisect_left
from collections.abc import Mapping

from fabench.advisor.totals import Sample
from fabench.serving.configs.weights import Weights


def matmul_us(sample: Sample, weights: Weights, tflops: Mapping[int, float]) -> float:
    """On one GPU. `tflops` is the rate of a product with a large matrix, by the number of tokens."""
    total = 0.0
    for stratum in sample:
        total += sum(steps * _layers_us(tokens, weights, tflops) for tokens, steps in stratum.tokens)
        total += sum(steps * weights.output * _weight_us(requests, tflops) for requests, steps in stratum.requests)
    return total


def _layers_us(tokens: float, weights: Weights, tflops: Mapping[int, float]) -> float:
    """Each token is taken to choose its experts evenly, and an expert that none chooses is not read."""
    time = weights.dense * _weight_us(tokens, tflops)
    if weights.routed:
        used = 1 - (1 - weights.chosen_share) ** tokens
        time += used * weights.routed * _weight_us(tokens * weights.chosen_share / used, tflops)
    return time


def _weight_us(tokens: float, tflops: Mapping[int, float]) -> float:
    """For each parameter: on a line between the two nearest measurements, and past the last at its rate."""
    points = sorted(tflops)
    if tokens >= points[-1]:
        return 2 * tokens / tflops[points[-1]] / 1e6
    place = max(1, bisect_left(points, tokens))
    few, many = points[place - 1 : place + 1]
    low, high = (2 * count / tflops[count] / 1e6 for count in (few, many))
    return low + (high - low) * (tokens - few) / (many - few)
