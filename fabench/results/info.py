"""What run.json holds: what was asked for, and where it ran."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from fabench.suite import Selection, Suite
from fabench.suite.case import Frozen

FORMAT_VERSION = 1


class Environment(Frozen):
    device: Literal["cuda", "cpu"]  # times on a CPU come from Triton's interpreter and are no speed result
    gpu: str | None = None
    card: str | None = None  # a digest of its UUID, which tells two of one model apart
    exclusive: bool = False  # it takes one process at a time, which all kernels then share
    capability: str | None = None  # such as "9.0"
    sm_count: int | None = None
    memory_mib: float | None = None
    l2_mib: float | None = None
    peak_hbm_gbps: float | None = None
    peak_tflops: dict[str, float] = {}  # dense, by precision
    matmul_tflops: dict[int, float] = {}  # measured for `fabench advise`, by the number of tokens
    e4m3_error: float | None = None  # likewise: the relative error that rounding the cache to FP8 gives attention
    power_limit_w: float | None = None
    driver: str | None = None
    versions: dict[str, str] = {}  # fabench, python, torch, triton, cuda, cudnn, fa3, ncu: those that are there
    fa3_source: str | None = None
    git_commit: str | None = None


class RunInfo(Frozen):
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    environment: Environment
    settings: dict[str, str | int | float | bool] = {}  # how times were taken; `compare` says when they differ
    selection: Selection = Selection()
    sources: dict[str, str] = {}  # a digest of each file that the kernels and inputs come from
    loaded: dict[str, str] = {}  # the same for the user's files that the workers loaded, by their relative paths
    merged: bool = False  # by `fabench merge`, so a shard that it lacks is missing and not left out
    paired: str | None = None  # two runs that share it were timed in alternation, so their samples pair up
    problems: tuple[str, ...] = ()  # from `fabench ab`: why the two may not have run their own revisions' code
    outside: tuple[str, ...] = ()  # from `fabench ab`: the user's kernels that it left out
    suite: Suite
