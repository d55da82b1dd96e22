"""What `fabench advise` was asked, and what it read. A run stores it, so that its advice needs no other file."""

from fabench.serving.configs.weights import Weights
from fabench.suite.case import Frozen

Histogram = tuple[tuple[float, int], ...]  # the mean of each bin, and how many steps it has


class StratumSample(Frozen):
    """Of the trace's steps with chunks of prompts, or of those without."""

    has_chunks: bool
    steps: int
    # Neighbours come from neighbouring parts of the stratum. Each is a place among the distinct steps of a workload,
    # and the number of steps that it stands for.
    draws: tuple[tuple[int, float], ...]
    tokens: Histogram  # of all its steps
    requests: Histogram


class Deployment(Frozen):
    model: str  # as typed
    served_name: str | None = None  # the same, where vLLM can load it
    tp: int
    max_error: float
    trace: str | None = None  # None is the built-in mix
    prefix_caching: bool = False
    token_budget: int
    max_requests: int
    requests: int
    tokens: int  # that an engine computes for all of them
    played_tokens: int  # of those, in the steps that the strata hold
    too_long: int = 0  # requests with more tokens than the model has positions
    strata: tuple[StratumSample, ...]
    cache_bytes: dict[str, float]  # of one token on one GPU, by format
    weights: Weights | None = None  # on one GPU
    why_no_weights: str | None = None
