"""The harness's figures, derived from Nsight Compute's metrics. A figure is None where its metrics are lacking."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from fabench.ncu.launch import Launch, Report

DURATION = "gpu__time_duration.sum"
DRAM_BYTES = "dram__bytes.sum"
DRAM_READ = "dram__bytes_read.sum"
DRAM_WRITTEN = "dram__bytes_write.sum"
L2_BYTES = "lts__t_bytes.sum"
WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
WAVEFRONTS_PCT = f"{WAVEFRONTS}.pct_of_peak_sustained_elapsed"
# From SM100 on, in data centres, the tensor cores' reads have a counter of their own. On SM90 the above holds them.
TENSOR_WAVEFRONTS = "l1tex__data_pipe_tc_wavefronts_mem_shared.sum"
TENSOR_WAVEFRONTS_PCT = f"{TENSOR_WAVEFRONTS}.pct_of_peak_sustained_elapsed"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
TENSOR_PCT = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
SHARED_PER_BLOCK = "launch__shared_mem_per_block_allocated"
SHARED_PER_SM = "device__attribute_max_shared_memory_per_multiprocessor"
GRID_SIZE = "launch__grid_size"
SM_COUNT = "launch__sm_count"
# Each with its label on the details page.
BLOCK_LIMITS = {
    "launch__occupancy_limit_blocks": "Block Limit SM",
    "launch__occupancy_limit_registers": "Block Limit Registers",
    "launch__occupancy_limit_shared_mem": "Block Limit Shared Mem",
    "launch__occupancy_limit_warps": "Block Limit Warps",
}
# Not asked for, since GPUs before Hopper lack it; the raw page lists it wherever it exists.
BARRIER_LIMIT = "launch__occupancy_limit_barriers"

_COUNTS_TENSOR_READS_APART = ("10.", "11.")
_SHARES_THE_HOSTS_MEMORY = ("8.7", "10.1", "11.0", "12.1")  # and so has no DRAM counters

# The details page leaves out the SM's capacity, but names the compute capability, which fixes it.
_SHARED_KIB_PER_SM = {
    **{7.0: 96, 7.5: 64, 8.0: 164, 8.6: 100, 8.7: 164, 8.9: 100, 9.0: 228},
    **{10.0: 228, 10.3: 228, 11.0: 228, 12.0: 100, 12.1: 100},
}


def metrics_of(capability: str) -> list[str]:
    """What a sweep collects on a GPU of this compute capability."""
    counters = [DURATION, L2_BYTES, WAVEFRONTS, WAVEFRONTS_PCT, CONFLICTS, TENSOR_PCT]  # these cost replay passes
    if capability not in _SHARES_THE_HOSTS_MEMORY:
        counters.append(DRAM_BYTES)
    if capability.startswith(_COUNTS_TENSOR_READS_APART):
        counters += [TENSOR_WAVEFRONTS, TENSOR_WAVEFRONTS_PCT]
    return [*counters, SHARED_PER_BLOCK, SHARED_PER_SM, GRID_SIZE, SM_COUNT, *BLOCK_LIMITS]


@dataclass(frozen=True)
class Counters:
    """The figures of one call, which may launch several kernels."""

    launches: int
    dram_bytes: float | None
    l2_bytes: float | None
    sram_pct: float | None
    sram_bandwidth_pct: float | None
    bank_conflict_pct: float | None
    tensor_pct: float | None


def summarise(launches: Sequence[Launch]) -> Counters:
    """Bytes and conflicts add up over the launches; shares are weighted by duration."""

    def total(figure: Callable[[Launch], float | None]) -> float | None:
        return _sum(*map(figure, launches))

    def weighted(figure: Callable[[Launch], float | None]) -> float | None:
        if len(launches) == 1:
            return figure(launches[0])
        return _ratio(total(lambda launch: _product(figure(launch), duration_ns(launch))), total(duration_ns))

    conflicts = total(lambda launch: launch.number(CONFLICTS))
    wavefronts = total(lambda launch: _of_both_pipes(launch, WAVEFRONTS, TENSOR_WAVEFRONTS))
    return Counters(
        launches=len(launches),
        dram_bytes=total(_dram_bytes),
        l2_bytes=total(_l2_bytes),
        sram_pct=weighted(_sram_pct),
        sram_bandwidth_pct=weighted(lambda launch: _of_both_pipes(launch, WAVEFRONTS_PCT, TENSOR_WAVEFRONTS_PCT)),
        bank_conflict_pct=_product(_ratio(conflicts, wavefronts), 100),
        tensor_pct=weighted(lambda launch: launch.number(TENSOR_PCT)),
    )


def duration_ns(launch: Launch) -> float | None:
    """The launch's time under the profiler, which weighs launches and is never reported as a latency."""
    return launch.number(DURATION, "gpu__time_duration.avg", "Duration")


def to_json(report: Report) -> str:
    """A list with one object per launch, or per kernel of a summary."""
    objects = []
    for launch in report.launches:
        figures = asdict(summarise([launch]))
        del figures["launches"]
        head = {"kernel": launch.kernel, "invocations": launch.invocations, "duration_ns": duration_ns(launch)}
        objects.append({**head, **figures, "metrics": launch.metrics, "units": launch.units})
    return json.dumps(objects, indent=2)


def _of_both_pipes(launch: Launch, *names: str) -> float | None:
    """Of loads and stores, and of the tensor cores where they count apart. Without theirs it would be far too low."""
    own, tensor = (launch.number(name, name.replace("sum.pct", "avg.pct")) for name in names)
    return own if tensor is None and not launch.capability.startswith(_COUNTS_TENSOR_READS_APART) else _sum(own, tensor)


def _dram_bytes(launch: Launch) -> float | None:
    rate = launch.number("dram__bytes.sum.per_second", "Memory Throughput [byte/s]")
    if rate is None:
        rate = launch.number("Memory Throughput", unit="byte/s")
    return _first(
        _sum(launch.number(DRAM_READ), launch.number(DRAM_WRITTEN)),
        launch.number(DRAM_BYTES),
        _sum(launch.number("dram__bytes_op_read.sum"), launch.number("dram__bytes_op_write.sum")),  # on SM120
        _ratio(_product(rate, duration_ns(launch)), 1e9),
    )


def _l2_bytes(launch: Launch) -> float | None:
    return _first(launch.number(L2_BYTES), _product(launch.number("lts__t_sectors.sum"), 32))


def _sram_pct(launch: Launch) -> float | None:
    def part(name: str) -> float | None:
        return launch.number(f"launch__shared_mem_per_block_{name}", f"{name.title()} Shared Memory Per Block")

    per_block = _first(launch.number(SHARED_PER_BLOCK), _sum(part("static"), part("dynamic"), part("driver")))
    # Not launch__shared_mem_config_size: the driver fits that to the kernel, so any kernel would fill it.
    capacity = _first(launch.number(SHARED_PER_SM), _capacity(launch.capability))
    return _ratio(_product(per_block, _resident_blocks(launch), 100), capacity)


def _capacity(capability: str) -> float | None:
    try:
        return _product(_SHARED_KIB_PER_SM.get(float(capability)), 1024)
    except ValueError:
        return None


def _resident_blocks(launch: Launch) -> float | None:
    """Blocks on a busy SM: as many as fit, unless the grid has too few to go round."""
    limits = [launch.number(*names) for names in BLOCK_LIMITS.items()]
    known = [limit for limit in (*limits, launch.number(BARRIER_LIMIT, "Block Limit Barriers")) if limit]
    # Whatever the other limits are, none of them is under 1.
    if 1 in known:
        return 1
    if None in limits or not known:
        return launch.number("sm__ctas_active.avg.per_cycle_active")
    fit = min(known)
    blocks = _first(launch.number(GRID_SIZE, "Grid Size"), launch.blocks)
    offered = _first(
        _ratio(blocks, launch.number(SM_COUNT, "# SMs", "device__attribute_multiprocessor_count")),
        _product(launch.number("launch__waves_per_multiprocessor", "Waves Per SM"), fit),
    )
    return None if offered is None else min(fit, max(1, math.ceil(offered)))


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _sum(*values: float | None) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if values and len(known) == len(values) else None


def _product(*values: float | None) -> float | None:
    known = [value for value in values if value is not None]
    return math.prod(known) if len(known) == len(values) else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
