"""The messages between a sweep and its worker. A request gets any number of notices, then one `Done`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabench.check.cases import EdgeCase
from fabench.inputs.work import Work
from fabench.results import Record
from fabench.revisions.checkout import Revision
from fabench.suite import Case, Suite


@dataclass(frozen=True)
class Open:
    """The first request."""

    suite: Suite
    device: str | None
    revision: Revision | None = None


@dataclass(frozen=True)
class Describe:
    """Its result is the `Environment`."""


@dataclass(frozen=True)
class Load:
    """Its result is None, or the `Problem` with this kernel."""

    kernel: str


@dataclass(frozen=True)
class LoadMods:
    """Its result is None, or the `Problem` with this case's mask or score function."""

    case: Case


@dataclass(frozen=True)
class Problem:
    message: str
    misnamed: bool = False


@dataclass(frozen=True)
class Compile:
    """Calls a kernel once, only so that Triton's cache holds it."""

    case: Case
    kernel: str


@dataclass(frozen=True)
class Measure:
    """A whole-model case. Its result is the records; None if they must be measured again, after a notice."""

    case: Case
    kernels: tuple[str, ...]
    uncapturable: frozenset[str]


@dataclass(frozen=True)
class Entry:
    """A kernel that is right so far, and ready to be timed."""

    work: Work
    call_us: float
    from_hbm: bool  # its timed calls do not find their inputs in the L2


@dataclass(frozen=True)
class Enter:
    """Begins an attention case. Its result is the `Entry` of each kernel that did not drop out.

    This and the next four give None after a notice that a kernel has.
    """

    case: Case
    kernels: tuple[str, ...]
    uncapturable: frozenset[str]


@dataclass(frozen=True)
class Slice:
    """Runs a kernel for about so long. Its result is the microseconds of one call."""

    kernel: str
    seconds: float


@dataclass(frozen=True)
class Energy:
    """Runs a kernel for one slice that is long enough for the GPU's energy counter."""

    kernel: str


@dataclass(frozen=True)
class Loop:
    """Times a kernel from a Python loop. Its result is whether that left the GPU idle, as the last loop may have."""

    kernel: str
    latency_us: float
    was_idle: bool


@dataclass(frozen=True)
class Conclude:
    """Its result is the kernel's `Record`."""

    kernel: str
    samples_us: tuple[float, ...]


@dataclass(frozen=True)
class Leave:
    """Ends the case, and frees its memory."""


@dataclass(frozen=True)
class Probe:
    """One case of `fabench check`. Its result is the `Finding`."""

    kernel: str
    case: EdgeCase
    seed: int


Config = dict[str, Any]  # fields of a KernelConfig


@dataclass(frozen=True)
class Space:
    """What can be tuned in one call of our kernels."""

    key: str  # in a tuning table
    default: Config
    legal: list[Config]


@dataclass(frozen=True)
class Explore:
    """Its result is the `Space`, or None where the kernel cannot run the case."""

    case: Case
    kernel: str


@dataclass(frozen=True)
class Trace:
    """Runs a record's call under PyTorch's profiler. Its result is the `Timeline`, or a `Problem`.

    The worker's launches are slower from then on, so it must time nothing more.
    """

    record: Record


@dataclass(frozen=True)
class Timeline:
    trace: bytes  # in Chrome's JSON format
    calls: int
    local_bytes: dict[tuple[int, ...], int]  # per thread, by a launch's grid, block and registers


CaseRequest = Slice | Energy | Loop | Conclude  # of a case that has been entered
Request = Open | Describe | Load | LoadMods | Compile | Measure | Enter | CaseRequest | Leave | Probe | Explore | Trace


@dataclass(frozen=True)
class Running:
    """Whose code runs from now on, and is to blame if the worker dies or hangs. None is the harness."""

    kernel: str | None


@dataclass(frozen=True)
class Dropped:
    """A kernel is out of this case, with this record."""

    record: Record


@dataclass(frozen=True)
class Uncapturable:
    """A kernel cannot be captured in a CUDA graph."""

    kernel: str


Notice = Running | Dropped | Uncapturable


@dataclass(frozen=True)
class Done:
    result: Any = None
    error: Exception | None = None  # to be raised in the sweep
    spent: bool = False  # the worker cannot go on, and must be replaced
    loaded: tuple[Path, ...] = ()  # the user's files that it has loaded since it last said


@dataclass(frozen=True)
class ProfileJob:
    """One call for the process under Nsight Compute to make, inside the NVTX range of this name."""

    name: str
    record: Record


def finished_mark(job: ProfileJob) -> str:
    """What that process prints once a job's call is complete."""
    return f"{job.name} finished\n"


def failed_mark(job: ProfileJob) -> str:
    """What it prints before the reason that it could not make the call."""
    return f"{job.name} failed: "
