"""What is known about one kernel on one case."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PositiveFloat

from fabench.catalogue import FIGURES
from fabench.results.stats import Estimate, median, paired_speedup
from fabench.suite import CASE_KEYS, Case
from fabench.suite.case import Frozen, format_requests

Status = Literal["ok", "wrong", "unsupported", "unavailable", "oom", "crashed", "timeout"]
FAILING_STATUSES = ("wrong", "crashed", "timeout")


class ProfileFigures(Frozen):
    """What Nsight Compute counted over the launches of one call."""

    dram_bytes: float | None = None
    l2_bytes: float | None = None
    sram_pct: float | None = None
    sram_bandwidth_pct: float | None = None
    bank_conflict_pct: float | None = None
    tensor_pct: float | None = None
    launches: int | None = None


class Profile(ProfileFigures):
    """The outcome of profiling one record. One that the user left out has no line at all."""

    case_id: str
    kernel: str
    status: Literal["ok", "failed"] = "ok"
    reason: str | None = None


class Record(ProfileFigures):
    """A figure that was not measured is None, never 0."""

    case: Case
    kernel: str
    precision: str | None = None
    path: str | None = None
    config: str | None = None
    settings: dict[str, Any] = {}  # those that were searched for, so that the profile runs the same kernel
    baseline: str
    status: Status
    reason: str | None = None
    preparation: Literal["included", "excluded"] | None = None  # in the time; None where the kernel needs none
    timing: Literal["graph", "eager", "wall"] | None = None  # eager: GPU events around a kernel that defies capture
    device: str | None = None  # such as `cuda:1`, under Ray after its node's address
    card: str | None = None  # as in `Environment`, for a run that has several

    # The time of one call in each round. Sample i of every kernel on a case comes from the same round.
    samples_us: tuple[PositiveFloat, ...] = ()
    latency_us: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    eager_us: float | None = None
    gpu_util_pct: float | None = None
    plan_us: float | None = None
    energy_mj: float | None = None
    tflops: float | None = None
    effective_gbps: float | None = None
    peak_mib: float | None = None

    rel_error: float | None = None
    worst_row_error: float | None = None
    rmse: float | None = None
    max_error: float | None = None
    quant_error: float | None = None
    kernel_error: float | None = None
    lse_error: float | None = None
    tolerance: float | None = None  # the worst_row_error beyond which the record is `wrong`
    measured_outlier_share: float | None = None

    first_token_ms: float | None = None
    token_ms: float | None = None
    first_token_samples_ms: tuple[PositiveFloat, ...] = ()  # of each round, under an engine
    token_samples_ms: tuple[PositiveFloat, ...] = ()
    tokens_per_s: float | None = None
    cache_mib: float | None = None
    logit_error: float | None = None  # against the baseline's logits
    perplexity: float | None = None
    perplexity_rise_pct: float | None = None
    kl_divergence: float | None = None  # of the predictions, from the baseline's
    tokens: int | None = None  # that the perplexity is over

    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    throttle_reasons: tuple[str, ...] = ()

    # `Run` fills these and the ProfileFigures from the run's profiles and environment.
    effective_pct: float | None = None
    hbm_gbps: float | None = None
    hbm_pct: float | None = None
    profile_status: Literal["ok", "skipped", "failed"] = "skipped"
    profile_reason: str | None = None

    @property
    def case_id(self) -> str:
        return self.case.case_id

    @property
    def rounds(self) -> int | None:
        return len(self.samples_us) or None

    def samples_of(self, metric: str) -> tuple[float, ...]:
        """Its value in each round, if it has one beside the latency."""
        return getattr(self, field) if (field := FIGURES[metric].samples) else ()

    def estimate(self, metric: str) -> Estimate | None:
        """A figure, with its interval where the rounds give one."""
        value, is_rate = getattr(self, metric), FIGURES[metric].rate
        samples = self.samples_us if is_rate or metric == "latency_us" else self.samples_of(metric)
        if value is not None and samples:
            middle, low, high = median(samples)
            if low and high:
                ends = (middle / high, middle / low) if is_rate else (low / middle, high / middle)
                return Estimate(value, value * ends[0], value * ends[1])
        return None if value is None else Estimate(value, None, None)

    def speedup_over(self, other: "Record") -> Estimate | None:
        """The paired speedup over another kernel on the same case. None unless both are right."""
        if self.status != "ok" or other.status != "ok":
            return None
        return paired_speedup(other.samples_us, self.samples_us)

    def failed(self, status: Status, reason: str) -> "Record":
        """The same without its times, which only a right kernel has."""
        times = dict.fromkeys(("tflops", "effective_gbps", "eager_us", "gpu_util_pct", "plan_us", "energy_mj"))
        return self.model_copy(update={"status": status, "reason": reason, "samples_us": (), **times})

    def row(self) -> dict[str, Any]:
        """The record as one flat row of `COLUMNS`."""
        row = {column: getattr(self.case if column in CASE_KEYS else self, column) for column in COLUMNS}
        row["requests"] = format_requests(self.case.requests) or None
        return row | {"throttle_reasons": " ".join(self.throttle_reasons) or None}


_FIRST_COLUMNS = (
    "case_id",
    *CASE_KEYS[: CASE_KEYS.index("model") + 1],
    *("kernel", "precision", "path", "config", "baseline", "status", "reason"),
    *("latency_us", "eager_us", "gpu_util_pct", "speedup", "speedup_low", "speedup_high"),
    *("tflops", "effective_gbps", "effective_pct", "hbm_gbps", "hbm_pct"),
    *("sram_pct", "sram_bandwidth_pct", "bank_conflict_pct", "tensor_pct", "peak_mib"),
    *("rel_error", "worst_row_error", "rmse", "max_error", "quant_error", "kernel_error", "tolerance"),
    *("measured_outlier_share", "preparation", "timing", "rounds"),
    *("sm_clock_mhz", "memory_clock_mhz", "power_w", "temperature_c", "throttle_reasons"),
    *("dram_bytes", "l2_bytes", "launches", "profile_status", "profile_reason"),
    *("first_token_ms", "token_ms", "cache_mib", "logit_error", "perplexity", "perplexity_rise_pct", "tokens"),
    *("lse_error", "device", "card"),
)
# Spreadsheets address columns by position, so a new metric or case key goes after the released ones.
COLUMNS = tuple(dict.fromkeys([*_FIRST_COLUMNS, *FIGURES, *CASE_KEYS]))


def spell(settings: dict[str, Any]) -> str:
    """Settings as a record's `config` shows them."""
    return " ".join(f"{name}={value}" for name, value in settings.items())


def with_statistics(records: Sequence[Record]) -> list[Record]:
    """The records of one case, with their latencies and speedups worked out from their samples."""
    by_kernel = {record.kernel: record for record in records}
    completed = []
    for record in records:
        baseline = by_kernel.get(record.baseline)
        speedup = record.speedup_over(baseline) if baseline else None
        figures = dict(zip(("speedup", "speedup_low", "speedup_high"), speedup or (None,) * 3, strict=True))
        figures["latency_us"] = median(record.samples_us).value if record.samples_us else None
        completed.append(record.model_copy(update=figures))
    return completed
