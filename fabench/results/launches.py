"""The launches of one call: what the timeline and the compiler know of each, and what the counters add."""

import math
import re
from typing import Literal

from fabench.suite.case import Frozen

MOST_LAUNCHES = 12  # of a call with more, the launches of each kernel function are taken together
_LONGEST_NAME = 48
_WRAPPER = re.compile(r"device_kernel|Kernel2?|enable_sm\w+")


def function_name(name: str) -> str:
    """A kernel's name without its return type, namespaces, template arguments and parameters.

    CUTLASS launches every kernel through wrappers, for which the type inside them stands.
    """
    bare = re.sub(r"^void |(\(anonymous namespace\)|<unnamed>)::", "", name)
    parts = (part.strip().rpartition("::")[2] for part in re.split(r"[<(]", bare))
    found = next((part for part in parts if part and not _WRAPPER.fullmatch(part)), name)
    return found if len(found) <= _LONGEST_NAME else f"{found[: _LONGEST_NAME - 1]}…"


class SourceLine(Frozen):
    file: str
    line: int
    text: str  # empty where the file is not on this machine
    samples_pct: float  # of all the launch's warp samples
    stall: str | None = None  # the commonest among them
    # Its shares of the launch's spill accesses, conflicting wavefronts and excess sectors.
    spills_pct: float = 0
    conflicts_pct: float = 0
    uncoalesced_pct: float = 0

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class LaunchCounters(Frozen):
    """From Nsight Compute, for one launch. A figure that the GPU does not count is None."""

    report_id: int = 0  # the launch's ID in the kept report
    units_pct: dict[str, float] = {}  # of each unit's peak, the busiest first
    stalls_pct: dict[str, float] = {}  # of the warp samples, the commonest first
    idle_pct: float | None = None  # of the launch's time, in which the average SM has no warp
    instructions: float | None = None
    dram_bytes: float | None = None
    l2_read_bytes: float | None = None  # that the SMs fetched
    spilled_bytes: float | None = None  # stored to local memory and loaded from it
    wavefronts_ratio: float | None = None  # of shared-memory accesses, over the fewest that could serve them
    sectors_ratio: float | None = None  # the same for the sectors of global accesses
    lines: tuple[SourceLine, ...] | None = None  # the hottest first; empty without line information, None if not read


class KernelLaunch(Frozen):
    """A copy or a fill has no grid. Of several launches, the times are sums and the rest is the longest one's."""

    name: str
    count: int = 1
    time_us: float
    gap_us: float = 0  # in which the GPU ran nothing before it
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    registers: int | None = None  # per thread
    local_bytes: int | None = None  # per thread: spilled registers, and arrays that are indexed at run time
    shared_bytes: int | None = None  # per block
    blocks_per_sm: int | None = None  # that fit at once
    limited_by: tuple[str, ...] = ()  # what allows no more
    occupancy_pct: float | None = None  # those blocks' share of the warps that an SM can hold
    waves: float | None = None  # the grid over the blocks that the GPU holds at once
    counters: LaunchCounters | None = None

    @property
    def blocks(self) -> int:
        return math.prod(self.grid) if self.grid else 0

    @property
    def threads(self) -> int:
        return math.prod(self.block) if self.block else 0

    @property
    def last_wave_waste_pct(self) -> float | None:
        """The share of all waves' places that the last wave leaves empty."""
        return 100 * (1 - self.waves / math.ceil(self.waves)) if self.waves else None


class LaunchProfile(Frozen):
    """One that has `failed` lacks even a timeline. In any other, `reason` says why counters are missing."""

    case_id: str
    kernel: str
    status: Literal["ok", "failed"] = "ok"
    reason: str | None = None
    launches: tuple[KernelLaunch, ...] = ()
    timeline: str | None = None  # the kept files, from the run's folder
    report: str | None = None

    @property
    def count(self) -> int:
        return sum(launch.count for launch in self.launches)

    @property
    def span_us(self) -> float:
        return sum(launch.time_us + launch.gap_us for launch in self.launches)

    @property
    def main(self) -> KernelLaunch:
        return max(self.launches, key=lambda launch: launch.time_us)

    def share_pct(self, launch: KernelLaunch) -> float:
        return 100 * launch.time_us / self.span_us if self.span_us else 0
