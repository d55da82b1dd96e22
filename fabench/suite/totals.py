"""Which cases of a workload add up to one total time."""

from collections.abc import Sequence

from fabench.suite.case import Case, Filter

# A model's layers and a trace's steps never differ in these, so each value is another way to serve them.
_SETTINGS = ("op", "dtype", "causal", "inputs", "outlier_share", "l2", "page_size", "kv_dtype", "kv_layout", "max_len")
_FUNCTIONS = ("mask", "score")


def separate_totals(cases: Sequence[Case]) -> list[Filter]:
    """A filter for each total: of each config or trace, and among weighted cases of each setting. One asks nothing."""
    keys = ["total", *(_SETTINGS + _FUNCTIONS if all(case.weight for case in cases) else ())]
    keys = [key for key in keys if len({getattr(case, key) for case in cases}) > 1]
    settings = dict.fromkeys(tuple(getattr(case, key) for key in keys) for case in cases)
    return [{key: (value,) for key, value in zip(keys, values, strict=True)} for values in settings]
