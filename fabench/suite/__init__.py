"""Suites: YAML in, a checked `Suite` with its `Case`s out. Never imports torch."""

from fabench.suite.case import CASE_KEYS, Case, Filter, format_length, format_value
from fabench.suite.loader import bundled_suites, load_suite, parse_suite
from fabench.suite.model import Gate, KernelSpec, Suite, Workload
from fabench.suite.names import BUILTIN_KERNELS, ERROR_METRICS, METRICS, PROFILE_METRICS, SPEEDUP_METRICS
from fabench.suite.selection import Selection

__all__ = [
    "BUILTIN_KERNELS",
    "CASE_KEYS",
    "ERROR_METRICS",
    "METRICS",
    "PROFILE_METRICS",
    "SPEEDUP_METRICS",
    "Case",
    "Filter",
    "Gate",
    "KernelSpec",
    "Selection",
    "Suite",
    "Workload",
    "bundled_suites",
    "format_length",
    "format_value",
    "load_suite",
    "parse_suite",
]
