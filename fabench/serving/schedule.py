"""The steps that an engine with chunked prefill makes of a trace, and a weighted sample of them. Never imports torch.

The engine is saturated, so no step depends on arrival times or on a GPU's speed. docs/serving.md states the model.
"""

import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice

from fabench.serving.traces import TracedRequest

MAX_STEPS = 20_000
# About so many query tokens take as long to multiply with a key as that key takes to read.
_QUERIES_PER_READ = 50

Step = tuple[tuple[int, int], ...]  # for each request its query tokens, and its keys with those


@dataclass(slots=True)
class Batch:
    """The requests in flight. Those past their prompts gain one key a step, so no step needs to visit them."""

    number: int = 0  # of the step
    decoding: dict[int, int] = field(default_factory=dict)  # for each request, its keys less the step's number
    offsets: int = 0  # the sum of those
    chunks: list[tuple[int, int]] = field(default_factory=list)  # of the requests that are in their prompts

    def step(self) -> Step:
        return (*((1, offset + self.number) for offset in self.decoding.values()), *self.chunks)

    def size(self) -> int:
        return len(self.decoding) + len(self.chunks)

    def cost(self) -> float:
        chunks = (max(keys, queries * (keys - queries / 2) / _QUERIES_PER_READ) for queries, keys in self.chunks)
        return sum(chunks, self.offsets + self.number * len(self.decoding))


class Sampler(ABC):
    """A way to choose a few steps of a trace, whose weighted times add up to that of all."""

    _batches: Callable[[], Iterator[Batch]]
    sizes: Sequence[int]  # the requests in each step

    def draw(self, count: int, seed: int) -> dict[Step, float]:
        """At most `count` steps in the engine's order, each with the number of steps that it stands for."""
        weights, steps = self._weights(count, seed), dict[Step, float]()
        for number, step in self.steps(weights).items():
            steps[step] = steps.get(step, 0.0) + weights[number]
        return steps

    def steps(self, numbers: Collection[int]) -> dict[int, Step]:
        """Those of these numbers, in the engine's order."""
        batches = islice(self._batches(), max(numbers) + 1)
        return {batch.number: batch.step() for batch in batches if batch.number in numbers}

    def count_requests(self, count: int, seed: int) -> int:
        """At most so many are in the steps of that draw. Takes no time to make them."""
        return sum(self.sizes[number] for number in self._weights(count, seed))

    @abstractmethod
    def _weights(self, count: int, seed: int) -> dict[int, float]:
        """By the number of the step."""


class Schedule(Sampler):
    """The first `MAX_STEPS` steps of a trace. `cached` has the tokens that each request skips of its prompt."""

    def __init__(
        self, requests: Sequence[TracedRequest], token_budget: int, max_requests: int, cached: Sequence[int] = ()
    ) -> None:
        self._batches = partial(play, requests, token_budget, max_requests, cached)
        first = islice(self._batches(), MAX_STEPS)
        self._costs, self.sizes = zip(*((batch.cost(), batch.size()) for batch in first), strict=True)
        self._by_cost = sorted(range(len(self._costs)), key=self._costs.__getitem__)
        self._ends = list(accumulate(self._costs[number] for number in self._by_cost))

    def _weights(self, count: int, seed: int) -> dict[int, float]:
        """A few long chunks can take as much time as thousands of single tokens.

        So the draws are spread evenly over the steps' estimated time, and weighted by the inverse of their chance: a
        poor estimate adds scatter, but no bias.
        """
        if len(self._costs) <= count:
            return dict.fromkeys(range(len(self._costs)), 1.0)
        share, offset, last = self._ends[-1] / count, random.Random(seed).random(), len(self._ends) - 1
        hits = Counter(self._by_cost[bisect_right(self._ends, (n + offset) * share, hi=last)] for n in range(count))
        return {number: times * share / self._costs[number] for number, times in hits.items()}


def play(
    requests: Sequence[TracedRequest], token_budget: int, max_requests: int, cached: Sequence[int] = ()
) -> Iterator[Batch]:
    """The oldest request is served first, and a new one starts while there is budget and a place for it.

    So at most one prompt is unfinished after a step, and all older requests decode. Yields one object, changed.
    """
    cached = cached or [0] * len(requests)
    batch, ending = Batch(), defaultdict[int, list[int]](list)
    index, done = 0, cached[0]  # the next request that is in its prompt, and the keys that it has
    while batch.decoding or index < len(requests):
        budget, first = token_budget - len(batch.decoding), index
        while budget and index < len(requests) and batch.size() < max_requests:
            tokens = min(budget, requests[index].prompt_tokens - done)
            done, budget = done + tokens, budget - tokens
            batch.chunks.append((tokens, done))
            if done == requests[index].prompt_tokens:
                index += 1
                done = cached[index] if index < len(requests) else 0
        yield batch
        for started, (prompt, output) in enumerate(requests[first:index], first):
            if output > 1:  # the last output token is never fed back
                batch.decoding[started] = prompt - batch.number
                batch.offsets += prompt - batch.number
                ending[batch.number + output - 1].append(started)
        batch.offsets -= sum(map(batch.decoding.pop, ending.pop(batch.number, ())))
        batch.number += 1
        batch.chunks.clear()
