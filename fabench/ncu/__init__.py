"""Run Nsight Compute, read its output, and derive the harness's figures from it. Nothing here imports torch."""

from fabench.ncu.causes import NOT_FOUND, NcuError
from fabench.ncu.counters import Counters, summarise, to_json
from fabench.ncu.launch import Launch, Report
from fabench.ncu.parse import parse_report
from fabench.ncu.tool import RangeProfile, find_ncu, ncu_version, profile_ranges, read_report, source_page

__all__ = [
    "NOT_FOUND",
    "Counters",
    "Launch",
    "NcuError",
    "RangeProfile",
    "Report",
    "find_ncu",
    "ncu_version",
    "parse_report",
    "profile_ranges",
    "read_report",
    "source_page",
    "summarise",
    "to_json",
]
