"""The configs and traces that a suite names, each read once."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fabench.serving.configs import LayerShape, find_config, model_dtype, read_fields, read_kinds
from fabench.serving.mix import find_trace
from fabench.serving.schedule import Sampler, Schedule, Step
from fabench.serving.strata import Layers, Strata
from fabench.serving.trace_rows import Columns
from fabench.serving.traces import Trace


class Draw(NamedTuple):
    """The case keys that choose steps from a trace."""

    trace: str
    trace_columns: Columns | None
    prefix_caching: bool
    token_budget: int
    max_requests: int
    layers: Layers | None  # of one GPU, where the sampling is stratified
    steps: int
    input_seed: int


class Sources:
    def __init__(self, home: Path) -> None:
        """`home` is the folder from which the suite names its files."""
        self._home = home
        self.drawn_requests = 0  # in the steps of all the suite's cases so far
        self.dtype, self.steps = cache(self._dtype), cache(self._steps)
        self.kinds, self.trace, self.sampler = cache(self._kinds), cache(self._load_trace), cache(self._make_sampler)

    def count_requests(self, draw: Draw) -> int:
        return self.sampler(*draw[:-2]).count_requests(draw.steps, draw.input_seed)

    def _kinds(self, config: str, cached: bool) -> tuple[Counter[LayerShape], int | None]:
        return read_kinds(find_config(config, self._home), cached)

    def _dtype(self, config: str) -> str | None:
        return model_dtype(read_fields(find_config(config, self._home)))

    def _steps(self, draw: Draw) -> dict[Step, float]:
        return self.sampler(*draw[:-2]).draw(draw.steps, draw.input_seed)

    def _load_trace(self, name: str, columns: Columns | None, prefix_caching: bool) -> Trace:
        return find_trace(name, self._home, columns, prefix_caching)

    def _make_sampler(
        self,
        name: str,
        columns: Columns | None,
        prefix_caching: bool,
        token_budget: int,
        max_requests: int,
        layers: Layers | None,
    ) -> Sampler:
        trace = self.trace(name, columns, prefix_caching)
        engine = trace.requests, token_budget, max_requests, trace.cached
        return Strata(*engine, layers) if layers else Schedule(*engine)
