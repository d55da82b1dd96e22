"""Every figure that a gate can judge, and how reports show it. Each is a field of `Record`."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from fabench.catalogue.ops import Bound

# A `share` and an `error` are fractions of 1, a `percent` of 100, and a `rise` is a signed percent.
Unit = Literal["us", "ms", "mJ", "times", "percent", "rise", "share", "error", "absolute error", "perplexity", "amount"]
Source = Literal["rounds", "speedup", "check", "profile", "eager", "energy", "model"]


class Room(IntEnum):
    """How much room a renderer has, and how much a column needs before it is shown."""

    NARROW = 0
    WIDE = 1
    PAGE = 2


@dataclass(frozen=True)
class Metric:
    name: str
    unit: Unit
    source: Source
    better: Literal["lower", "higher"] = "lower"  # the direction that counts in a `vs:` ratio
    title: str | None = None  # of its column in a table of results, which follow this table's order
    room: Room = Room.NARROW
    bound: Bound | None = None  # shown only for ops with this limit
    rate: bool = False  # work divided by the latency, from which it takes its interval
    samples: str | None = None  # the field that may hold its own value in each round

    @property
    def whole(self) -> float | None:
        """What `100%` stands for in a gate's bound, where a percentage makes sense."""
        return {"percent": 100, "rise": 100, "share": 1, "error": 1}.get(self.unit)


FIGURES = {
    metric.name: metric
    for metric in (
        Metric("latency_us", "us", "rounds"),
        Metric("speedup", "times", "speedup", "higher"),
        Metric("speedup_low", "times", "speedup", "higher"),
        Metric("speedup_high", "times", "speedup", "higher"),
        Metric("tflops", "amount", "rounds", "higher", "TFLOP/s", bound="compute", rate=True),
        Metric("effective_gbps", "amount", "rounds", "higher", "GB/s", bound="memory", rate=True),
        Metric("effective_pct", "percent", "rounds", "higher", "% of peak", Room.WIDE, "memory", rate=True),
        Metric("rel_error", "error", "check", title="error"),
        Metric("quant_error", "error", "check", title="quantisation", room=Room.PAGE),
        Metric("kernel_error", "error", "check", title="kernel error", room=Room.PAGE),
        Metric("worst_row_error", "error", "check", title="worst row", room=Room.PAGE),
        Metric("rmse", "absolute error", "check"),
        Metric("max_error", "absolute error", "check"),
        Metric("lse_error", "absolute error", "check", title="LSE error", room=Room.PAGE),
        Metric("measured_outlier_share", "share", "check", title="outlier share", room=Room.PAGE),
        Metric("hbm_gbps", "amount", "profile", rate=True),
        Metric("hbm_pct", "percent", "profile", title="HBM%", rate=True),
        Metric("dram_bytes", "amount", "profile"),
        Metric("l2_bytes", "amount", "profile"),
        Metric("sram_pct", "percent", "profile", "higher", "SRAM%"),
        Metric("sram_bandwidth_pct", "percent", "profile", "higher"),
        Metric("tensor_pct", "percent", "profile", "higher", "tensor%", Room.WIDE, "compute"),
        Metric("bank_conflict_pct", "percent", "profile", title="conflicts%", room=Room.PAGE),
        Metric("eager_us", "us", "eager"),
        Metric("gpu_util_pct", "percent", "eager", "higher"),
        Metric("first_token_ms", "ms", "model", samples="first_token_samples_ms"),
        Metric("token_ms", "ms", "model", title="per token", samples="token_samples_ms"),
        Metric("peak_mib", "amount", "eager", title="peak MiB", room=Room.PAGE),
        Metric("cache_mib", "amount", "model", title="cache MiB"),
        Metric("logit_error", "error", "model", title="logits off by", room=Room.WIDE),
        Metric("perplexity", "perplexity", "model", title="perplexity"),
        Metric("perplexity_rise_pct", "rise", "model", title="rise%"),
        Metric("tokens_per_s", "amount", "model", "higher", rate=True),
        Metric("plan_us", "us", "eager", title="planning", room=Room.WIDE),
        Metric("energy_mj", "mJ", "energy", title="energy"),
        Metric("kl_divergence", "absolute error", "model", title="KL divergence"),
    )
}
