"""The steps that an engine with chunked prefill makes of a trace, and a weighted sample of them. Never imports torch.

The engine is saturated, so no step depends on arrival times or on a GPU's speed. docs/serving.md states the model.
"""

import random
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from fabench.serving.traces import TracedRequest

MAX_STEPS = 20_000
# About so many query tokens take as long to multiply with a key as that key takes to read.
_QUERIES_PER_READ = 50

Step = tuple[tuple[int, int], ...]  # for each request its query tokens, and its keys with those


@dataclass(slots=True)
class _Running:
    prompt: int
    last: int  # keys at its last step; the last output token is never fed back
    cached: int = 0


def engine_steps(requests: Sequence[TracedRequest], token_budget: int, max_requests: int) -> Iterator[Step]:
    """The oldest request is served first, and a new one starts while there is budget and a place for it."""
    waiting = deque(requests)
    running: list[_Running] = []
    while waiting or running:
        step: list[tuple[int, int]] = []
        budget = token_budget
        while budget and len(step) < min(max_requests, len(running) + len(waiting)):
            if len(step) == len(running):
                prompt, output = waiting.popleft()
                running.append(_Running(prompt, prompt + max(0, output - 1)))
            request = running[len(step)]
            tokens = min(budget, max(1, request.prompt - request.cached))
            request.cached += tokens
            budget -= tokens
            step.append((tokens, request.cached))
        running = [request for request in running if request.cached < request.last]
        yield tuple(step)


def draw_steps(
    requests: Sequence[TracedRequest], count: int, token_budget: int, max_requests: int, seed: int
) -> dict[Step, float]:
    """At most `count` steps in the engine's order, each with the number of steps that it stands for.

    A few long chunks can take as much time as thousands of single tokens. So the draws are spread evenly over the
    steps' estimated time, and weighted by the inverse of their chance: a poor estimate adds scatter, but no bias.
    """

    def steps() -> Iterator[Step]:
        return islice(engine_steps(requests, token_budget, max_requests), MAX_STEPS)

    costs = list(map(_cost, steps()))
    weights = dict.fromkeys(range(len(costs)), 1.0)
    if len(costs) > count:
        order = sorted(range(len(costs)), key=costs.__getitem__)
        ends = list(accumulate(costs[index] for index in order))
        share, offset = ends[-1] / count, random.Random(seed).random()
        hits = Counter(order[bisect_right(ends, (n + offset) * share, hi=len(ends) - 1)] for n in range(count))
        weights = {index: times * share / costs[index] for index, times in hits.items()}
    drawn: dict[Step, float] = {}
    for index, step in enumerate(islice(steps(), max(weights) + 1)):
        if index in weights:
            drawn[step] = drawn.get(step, 0.0) + weights[index]
    return drawn


def _cost(step: Step) -> float:
    return sum(max(keys, queries * (keys - queries / 2) / _QUERIES_PER_READ) for queries, keys in step)
