"""Records, and the run folder that stores them. Never imports torch."""

from fabench.results.files import write_file, writing
from fabench.results.info import FORMAT_VERSION, Environment, RunInfo
from fabench.results.intervals import estimate_of
from fabench.results.launches import KernelLaunch, LaunchCounters, LaunchProfile, SourceLine
from fabench.results.merge import merge_runs
from fabench.results.reader import read_run
from fabench.results.record import (
    COLUMNS,
    FAILING_STATUSES,
    Profile,
    ProfileFigures,
    Record,
    Status,
    spell,
    with_statistics,
)
from fabench.results.run import Run
from fabench.results.stats import MIN_ROUNDS, Estimate, average, median, paired_speedup
from fabench.results.table import to_frame, write_csv
from fabench.results.writer import RunWriter

__all__ = [
    "COLUMNS",
    "FAILING_STATUSES",
    "FORMAT_VERSION",
    "MIN_ROUNDS",
    "Environment",
    "Estimate",
    "KernelLaunch",
    "LaunchCounters",
    "LaunchProfile",
    "Profile",
    "ProfileFigures",
    "Record",
    "Run",
    "RunInfo",
    "RunWriter",
    "SourceLine",
    "Status",
    "average",
    "estimate_of",
    "median",
    "merge_runs",
    "paired_speedup",
    "read_run",
    "spell",
    "to_frame",
    "with_statistics",
    "write_csv",
    "write_file",
    "writing",
]
