"""What `fabench profile` asks Nsight Compute for, and the figures of one launch that it takes from the answer."""

import re
from collections.abc import Mapping, Sequence

from fabench.ncu import counters
from fabench.ncu.launch import Launch
from fabench.results import KernelLaunch, LaunchCounters
from fabench.results.launches import function_name

# Whole sections, so that the kept report is of use in Nsight Compute's own window too.
_SECTIONS = (
    *("SpeedOfLight", "LaunchStats", "Occupancy", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis"),
    *("WarpStateStats", "SchedulerStats", "SourceCounters"),
)
_OF_PEAK = "avg.pct_of_peak_sustained_elapsed"
_L1_PCT = f"l1tex__throughput.{_OF_PEAK}"
_L2_READ_BYTES = "l1tex__m_xbar2l1tex_read_bytes.sum"
_CYCLES = "sm__cycles_elapsed.avg"
_UNITS = {
    "HBM": f"gpu__dram_throughput.{_OF_PEAK}",
    "L2": f"lts__throughput.{_OF_PEAK}",
    "L1 and shared memory": _L1_PCT,
    "tensor cores": counters.TENSOR_PCT,
    "FMA pipe": f"sm__pipe_fma_cycles_active.{_OF_PEAK}",
    "ALU pipe": f"sm__pipe_alu_cycles_active.{_OF_PEAK}",
    "special functions": f"sm__inst_executed_pipe_xu.{_OF_PEAK}",
    "warp schedulers": f"sm__inst_issued.{_OF_PEAK}",
}
_STALL = re.compile(r"smsp__pcsamp_warps_issue_stalled_(\w+)(?<!_not_issued)")
NO_STALLS = ("selected", "not_selected")  # a warp in these states could issue
_SECTOR_BYTES = 32


def collection_flags(capability: str, once_each: bool) -> list[str]:
    """`once_each` profiles only the first of the launches that have the same sizes."""
    metrics = [*counters.metrics_of(capability), _L1_PCT, _L2_READ_BYTES, _CYCLES]
    flags = [word for section in _SECTIONS for word in ("--section", section)]
    flags += ["--metrics", ",".join(metrics), "--import-source", "yes"]
    return [*flags, "--filter-mode", "per-launch-config", "--launch-count", "1"] if once_each else flags


def with_counters(launches: Sequence[KernelLaunch], counted: Sequence[Launch]) -> list[KernelLaunch]:
    """Pairs a timeline's launches with ncu's by their sizes and in their order, since the two spell names apart."""
    left, paired = list(counted), []
    for launch in launches:
        alike = [each for each in left if _sizes(each) == (launch.blocks, launch.threads, launch.registers)]
        if found := next((each for each in alike if function_name(each.kernel) == function_name(launch.name)), None):
            left.remove(found)
        paired.append(launch.model_copy(update={"counters": counters_of(found)}) if found else launch)
    return paired


def counters_of(launch: Launch) -> LaunchCounters:
    states = {found[1]: launch.number(name) or 0 for name in launch.metrics if (found := _STALL.fullmatch(name))}
    samples = sum(states.values())
    stalls = {name: 100 * number / samples for name, number in states.items() if number and name not in NO_STALLS}
    active, local = (
        _ratio(launch, "sm__cycles_active.avg", _CYCLES),
        launch.number("memory_l2_theoretical_sectors_local"),
    )
    return LaunchCounters(
        report_id=launch.index,
        units_pct=_ranked({unit: launch.number(metric) for unit, metric in _UNITS.items()}),
        stalls_pct=_ranked({name: share for name, share in stalls.items() if share >= 1}),
        idle_pct=None if active is None else round(max(0, 100 * (1 - active)), 1),
        instructions=launch.number("smsp__inst_executed.sum"),
        dram_bytes=counters.summarise([launch]).dram_bytes,
        l2_read_bytes=launch.number(_L2_READ_BYTES),
        spilled_bytes=None if local is None else local * _SECTOR_BYTES,
        wavefronts_ratio=_ratio(launch, "memory_l1_wavefronts_shared", "memory_l1_wavefronts_shared_ideal"),
        sectors_ratio=_ratio(
            launch, "memory_l2_theoretical_sectors_global", "memory_l2_theoretical_sectors_global_ideal"
        ),
    )


def _sizes(launch: Launch) -> tuple[float | None, ...]:
    return launch.blocks, launch.number("launch__block_size"), launch.number("launch__registers_per_thread")


def _ratio(launch: Launch, top: str, bottom: str) -> float | None:
    above, below = launch.number(top), launch.number(bottom)
    return round(above / below, 4) if above is not None and below else None


def _ranked(shares: Mapping[str, float | None]) -> dict[str, float]:
    known = {name: round(share, 1) for name, share in shares.items() if share is not None}
    return dict(sorted(known.items(), key=lambda item: item[1], reverse=True))
