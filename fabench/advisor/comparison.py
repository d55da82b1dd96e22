"""Each kernel and cache of a run, added up over the trace, and the choice among them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fabench.advisor import totals
from fabench.advisor.matmuls import matmul_us
from fabench.advisor.options import REFERENCES, Offer, cache_format, vllm_offer
from fabench.catalogue import KERNELS
from fabench.results import Estimate, Record, Run, median
from fabench.suite import Case, Workload

MEMORY_SHARE = 0.92  # vLLM's default --gpu-memory-utilization


@dataclass(frozen=True)
class Option:
    """A kernel over a cache, which was right and was timed on every drawn step."""

    kernel: str
    cache: str
    times: totals.Times  # in microseconds, over all layers
    error: float  # against attention over the 16-bit values
    offer: Offer

    @property
    def is_16_bit(self) -> bool:
        return self.cache in ("fp16", "bf16") and not KERNELS[self.kernel].eight_bit


class Choice(NamedTuple):
    option: Option
    tied: list[Option]  # whose times cannot be told from its


class Comparison:
    """`options` has the fastest first. A kernel that lacks a step has no total, and is in `partial` instead."""

    def __init__(self, run: Run) -> None:
        assert run.suite.deployment is not None
        self._run, self.deployment = run, run.suite.deployment
        self._sample = self.deployment.strata
        self.options: list[Option] = []
        self.partial: list[tuple[str, str, int, int]] = []  # kernel, cache, the cases that it ran, and all
        for workload in run.suite.workloads:
            for kernel in workload.kernels:
                self._add(workload, kernel)
        self.options.sort(key=lambda option: self.gpu_seconds(option).value)
        wide = {option.kernel: option for option in self.options if option.is_16_bit}
        self.reference = next((wide[kernel] for kernel in REFERENCES if kernel in wide), None)
        self.is_latent = any(case.latent for case in run.suite.cases)
        # Engines expand a latent cache for a long chunk, so only its other steps are whole steps as they run them.
        self._whole_steps = [each for each in self._sample if not (self.is_latent and each.has_chunks)]
        weights, rates = self.deployment.weights, run.environment.matmul_tflops
        self.rest_us = matmul_us(self._whole_steps, weights, rates) if weights and rates else 0.0

    def gpu_seconds(self, option: Option) -> Estimate:
        """Of all the GPUs together."""
        value, low, high = (self.deployment.tp * (each or 0) / 1e6 for each in totals.total(self._sample, option.times))
        return Estimate(value, low, high)

    def speedup(self, option: Option, over: Option) -> Estimate:
        return totals.speedup(self._sample, over.times, option.times)

    def share_of_step(self, option: Option) -> float | None:
        if not self.rest_us:
            return None
        attention_us = totals.total(self._whole_steps, option.times).value
        return attention_us / (attention_us + self.rest_us)

    def step_speedup(self, option: Option) -> Estimate | None:
        if not (self.rest_us and self.reference):
            return None
        return totals.speedup(self._whole_steps, self.reference.times, option.times, self.rest_us)

    @property
    def weight_bytes(self) -> float | None:
        weights = self.deployment.weights
        return 2 * (weights.dense + weights.routed + weights.output + weights.embedding) if weights else None

    def tokens_that_fit(self, cache: str) -> int | None:
        if not (self.weight_bytes and (memory_mib := self._run.environment.memory_mib)):
            return None
        return int(max(0, MEMORY_SHARE * memory_mib * 2**20 - self.weight_bytes) / self.deployment.cache_bytes[cache])

    def choose(self, options: Sequence[Option]) -> Choice:
        """The fastest of these; but nobody need leave the reference for a gain that may be chance."""
        fastest = next(option for option in self.options if option in options)
        close = [each for each in options if each is fastest or self.speedup(fastest, each).holds(1)]
        chosen = next((each for each in close if each is self.reference), fastest)
        return Choice(chosen, [each for each in close if each is not chosen])

    def _add(self, workload: Workload, kernel: str) -> None:
        found = (self._run.record(case.case_id, kernel) for case in workload.cases)
        records = [record for record in found if record and record.status == "ok"]
        cache = cache_format(workload.cases[0], kernel)
        if len(records) == len(workload.cases):
            error = max(record.rel_error or 0 for record in records)
            if cache == "fp8":  # whose records are compared with attention over the rounded values
                error = math.hypot(error, self._run.environment.e4m3_error or math.inf)
            offer = vllm_offer(kernel, cache, workload.cases)
            self.options.append(Option(kernel, cache, self._step_times(records), error, offer))
        elif records:
            self.partial.append((kernel, cache, len(records), len(workload.cases)))

    def _step_times(self, records: Sequence[Record]) -> totals.Times:
        """A case's weight is that of its step, times the number of its layers."""
        by_step: dict[object, list[tuple[Case, Estimate]]] = defaultdict(list)
        for record in records:
            by_step[record.case.requests].append((record.case, median(record.samples_us)))
        weights, times = totals.step_weights(self._sample), []
        for place, layers in enumerate(by_step.values()):
            parts = [[(case.weight or 0) * (end or each.value) for end in each] for case, each in layers]
            times.append(Estimate(*(sum(same) / weights[place] for same in zip(*parts, strict=True))))
        return times
