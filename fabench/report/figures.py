"""How figures and cases are spelt."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from fabench.catalogue import FIGURES
from fabench.report.document import Cell
from fabench.results import Estimate
from fabench.suite import CASE_KEYS, Case, format_length, format_value
from fabench.suite.case import DEFAULT_OUTLIER_SHARE
from fabench.verdict.wording import CROSSES_MARK, four_digits

CROSSES_NOTE = f"{CROSSES_MARK} Crosses precisions: the two kernels do not compute in the same one."
_DEFAULTS = {key: field.default for key, field in Case.model_fields.items()}


def format_figure(metric: str, value: float | None) -> str:
    """`metric` is a metric's name, or a unit."""
    if value is None:
        return ""
    if not math.isfinite(value):
        return str(value)
    match FIGURES[metric].unit if metric in FIGURES else metric:
        case "tokens":
            return f"{value:,.0f}"
        case "ms":
            return format_figure("us", value * 1e3)
        case "us":
            scale, unit = (1e6, "s") if value >= 1e6 else (1e3, "ms") if value >= 1e3 else (1, "us")
            return f"{_three_digits(value / scale)} {unit}"
        case "mJ":
            return f"{_three_digits(value / 1e3)} J" if value >= 1e3 else f"{_three_digits(value)} mJ"
        case "perplexity":
            return f"{value:.3f}"
        case "rise":
            return f"{value:+.3f}"
        case "times":
            return f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"
        case "error" | "absolute error":
            return f"{value:.1e}".replace("e-0", "e-") if value else "0"
        case "percent":
            return f"{value:.1f}"
    return _three_digits(value)


def figure_cell(metric: str, value: float | None, crosses_precisions: bool = False) -> Cell:
    mark = CROSSES_MARK if crosses_precisions and value is not None else ""
    return Cell(format_figure(metric, value) + mark, value if value is not None and math.isfinite(value) else None)


def interval_cell(estimate: Estimate | None) -> Cell:
    if estimate is None or estimate.low is None or estimate.high is None:
        return Cell()
    return Cell(f"{four_digits(estimate.low)} to {four_digits(estimate.high)}", estimate.low)


def _three_digits(value: float) -> str:
    if value >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value >= 0.001 else f"{value:.1e}"


class CaseNames:
    """Short names for a set of cases: the length, and whatever departs from the usual case."""

    def __init__(self, cases: Sequence[Case]) -> None:
        ops = Counter(workload for workload, _ in {(case.workload, case.op) for case in cases})
        self._mixed = {workload for workload, count in ops.items() if count > 1}
        self._usual = {}
        for key in CASE_KEYS:
            if key not in ("workload", "op", "q_len", "kv_len", "outlier_share", "requests", "weight"):
                counts = Counter(_shown(case, key) for case in cases)
                commonest = max(counts, key=counts.__getitem__)
                # Where no value clearly dominates, a case that leaves a key out is best read as having the default.
                dominates = len(counts) == 1 or (3 * counts[commonest] > 2 * len(cases) and key != "inputs")
                self._usual[key] = commonest if dominates else _DEFAULTS[key]

    @property
    def caption(self) -> str:
        """Such as `Unless noted: batch=1 heads=32 kv_heads=1 head_dim=128 fp16 causal.`"""
        always = ("batch", "heads", "kv_heads", "head_dim", "dtype")
        words = [_word(key, value) for key, value in self._usual.items() if key in always or value != _DEFAULTS[key]]
        return f"Unless noted: {' '.join(words)}."

    def name(self, case: Case, without: Collection[str] = ()) -> str:
        words: dict[str, str] = {"op": case.op} if case.workload in self._mixed else {}
        if case.requests:
            words["requests"] = format_value("requests", case.requests)
        else:
            words["kv_len"] = format_length(case.kv_len)
        if not case.requests and case.q_len != case.operation.usual_q_len(case.kv_len):
            words["q_len"] = _word("q_len", case.q_len)
        words |= {key: _word(key, v) for key, usual in self._usual.items() if (v := getattr(case, key)) != usual}
        if case.requests:
            words.pop("batch", None)
        if case.outlier_share not in (None, DEFAULT_OUTLIER_SHARE):
            words["outlier_share"] = f"share={case.outlier_share!r}"
        return " ".join(word for key, word in words.items() if key not in without)

    def label(self, case: Case, without: Collection[str] = ()) -> str:
        """The name with its workload, where several stand together."""
        name = self.name(case, without)
        return f"{case.workload}: {name}" if name else case.workload


def _shown(case: Case, key: str) -> object:
    """A step's name has its requests, so their number is no case's usual batch."""
    return _DEFAULTS[key] if key == "batch" and case.requests else getattr(case, key)


def _word(key: str, value: object) -> str:
    if value is True:
        return key
    return str(value) if key in ("dtype", "inputs", "kv_layout") else f"{key}={format_value(key, value)}"
