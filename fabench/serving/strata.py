"""A stratified sample of all of a trace's steps, from which a total and its scatter can both be estimated.

Steps with chunks of prompts and steps of single tokens are the two strata, since kernels rank differently on them.
Each is cut into parts of equal estimated time, and one step is drawn from each part.
"""

import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

from fabench.serving.configs import LayerShape
from fabench.serving.schedule import Batch, Sampler, play
from fabench.serving.traces import TracedRequest

MOST_STEPS = 500_000
FEWEST_DRAWS = 6
# Round figures for a fast GPU. They only decide which steps are drawn: an error in them adds scatter, but no bias.
_CALL_US = 10
_VALUES_PER_US = 1.5e6
_FLOPS_PER_US = 6e8
_GATHER_HEADS = 64  # fetching a chosen key takes as long as multiplying it with so many heads

Layers = tuple[tuple[LayerShape, int], ...]  # each kind, with how many there are


class Stratum(NamedTuple):
    has_chunks: bool
    numbers: list[int]  # of its steps, with those that are alike beside each other
    ends: list[float]  # the running sum of their estimated times


class Strata(Sampler):
    """The first `MOST_STEPS` steps of a trace, as they run on these layers."""

    def __init__(
        self,
        requests: Sequence[TracedRequest],
        token_budget: int,
        max_requests: int,
        cached: Sequence[int],
        layers: Layers,
    ) -> None:
        self._batches = partial(play, requests, token_budget, max_requests, cached)
        batches, estimates = self._batches(), [_estimator(*layer) for layer in layers]
        self.tokens, self._costs, sizes, chunk_shares = list[int](), list[float](), list[int](), list[float]()
        for batch in islice(batches, MOST_STEPS):
            singles_us, chunks_us = map(sum, zip(*(estimate(batch) for estimate in estimates), strict=True))
            self.tokens.append(len(batch.decoding) + sum(queries for queries, _ in batch.chunks))
            self._costs.append(singles_us + chunks_us)
            sizes.append(batch.size())
            chunk_shares.append(chunks_us / self._costs[-1])
        self.sizes = sizes
        self.is_whole = next(batches, None) is None
        order = sorted(range(len(sizes)), key=lambda number: (chunk_shares[number], self._costs[number]))
        singles = chunk_shares.count(0)
        self.strata = [
            Stratum(has_chunks, numbers, list(accumulate(self._costs[number] for number in numbers)))
            for has_chunks, numbers in ((False, order[:singles]), (True, order[singles:]))
            if numbers
        ]

    def draws(self, count: int, seed: int) -> list[list[tuple[int, float]]]:
        """For each stratum in its own order: the numbers of the steps, each with how many steps it stands for."""
        draw = random.Random(seed)
        return [self._draw_from(*each, draw) for each in zip(self.strata, self._shares(count), strict=True)]

    def _weights(self, count: int, seed: int) -> dict[int, float]:
        weights = Counter[int]()
        for number, weight in (each for draws in self.draws(count, seed) for each in draws):
            weights[number] += weight  # type: ignore[assignment]
        return dict(weights)

    def _shares(self, count: int) -> list[int]:
        """The draws of each stratum. They follow the root of its time, so that a small one still shows its scatter."""
        shares = [min(FEWEST_DRAWS // 2, len(each.numbers)) for each in self.strata]
        for _ in range(min(count, len(self.tokens)) - sum(shares)):
            with_room = [place for place, each in enumerate(self.strata) if shares[place] < len(each.numbers)]
            shares[max(with_room, key=lambda place: self.strata[place].ends[-1] / shares[place] ** 2)] += 1
        return shares

    def _draw_from(self, stratum: Stratum, count: int, draw: random.Random) -> list[tuple[int, float]]:
        _, numbers, ends = stratum
        if count == len(numbers):
            return [(number, 1.0) for number in numbers]
        part = ends[-1] / count
        places = (bisect_right(ends, (n + draw.random()) * part, hi=len(ends) - 1) for n in range(count))
        return [(numbers[place], part / self._costs[numbers[place]]) for place in places]


def as_dense(shape: LayerShape, topk: int | None) -> LayerShape:
    """A layer that takes about as long as one whose queries each choose `topk` keys, if they do."""
    return shape._replace(window=topk - 1, heads=max(shape.heads, _GATHER_HEADS)) if topk else shape


def _estimator(shape: LayerShape, count: int) -> Callable[[Batch], tuple[float, float]]:
    """Gives the microseconds that so many layers spend on a step's single tokens, and on its chunks."""
    read_us, most_keys = shape.cached_values / _VALUES_PER_US, shape.most_keys
    pair_us = 2 * shape.heads * (shape.head_dim + shape.v_dim) / _FLOPS_PER_US
    key_us = max(read_us, pair_us)

    def estimate(batch: Batch) -> tuple[float, float]:
        singles = len(batch.decoding)
        single_keys = min(batch.offsets + batch.number * singles, singles * most_keys) if singles else 0
        chunks_us = 0.0
        for queries, keys in batch.chunks:
            pairs = queries * min(keys - queries / 2, most_keys)
            chunks_us += max(min(keys, queries + most_keys) * read_us, pairs * pair_us)
        return count * (_CALL_US + single_keys * key_us), count * chunks_us

    return estimate
