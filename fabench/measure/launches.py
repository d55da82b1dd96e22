"""The launches of one call, from a trace of several calls by PyTorch's profiler."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fabench.results import KernelLaunch
from fabench.results.launches import MOST_LAUNCHES

Event = dict[str, Any]

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_WARP = 32
# How an SM hands out its resources, from SM80 on.
_SCHEDULERS = 4  # each with a quarter of the registers
_REGISTERS_UNIT = 256  # for a warp
_SHARED_UNIT, _RESERVED_SHARED_BYTES = 128, 1024  # for a block
_MOST_BLOCKS = {(8, 6): 16, (8, 7): 16, (8, 9): 24, (12, 0): 24, (12, 1): 24}  # on any other GPU, 32


def read_launches(trace: bytes, calls: int, local_bytes: Mapping[tuple[int, ...], int]) -> tuple[KernelLaunch, ...]:
    """In their order, with the median times over the calls."""
    content = json.loads(trace)
    events = sorted((each for each in content["traceEvents"] if each.get("cat") in _ON_THE_GPU), key=lambda e: e["ts"])
    if not events:
        return ()
    busy_until = events[0]["ts"]
    for event in events:  # a launch may begin before another has ended
        event["gap"] = max(0, event["ts"] - busy_until)
        event["time"] = max(0, event["ts"] + event["dur"] - max(busy_until, event["ts"]))
        busy_until = max(busy_until, event["ts"] + event["dur"])

    # The last call is the pattern. An earlier one that launched something else is left out.
    length = max(1, round(len(events) / calls))
    *earlier, last = [events[end - length : end] for end in range(len(events), length - 1, -length)][::-1]
    alike = [call for call in earlier[1:] if [each["name"] for each in call] == [each["name"] for each in last]]
    gpus = {gpu["id"]: gpu for gpu in content.get("deviceProperties", ())}
    launches = [_launch(same, gpus, local_bytes) for same in zip(last, *alike, strict=True)]
    return tuple(launches if length <= MOST_LAUNCHES else _by_function(launches))


def within(launches: Sequence[KernelLaunch], latency_us: float) -> tuple[KernelLaunch, ...]:
    """For a call from Python, which the profiler slows: its gaps are shrunk to what the timed call leaves for them."""
    gaps_us = sum(launch.gap_us for launch in launches)
    left_us = max(0, latency_us - sum(launch.time_us for launch in launches))
    scale = left_us / gaps_us if gaps_us > left_us else 1
    return tuple(launch.model_copy(update={"gap_us": round(scale * launch.gap_us, 3)}) for launch in launches)


def _launch(
    same: Sequence[Event], gpus: Mapping[int, Event], local_bytes: Mapping[tuple[int, ...], int]
) -> KernelLaunch:
    time_us, gap_us = (round(statistics.median(each[key] for each in same), 3) for key in ("time", "gap"))
    launch, facts = KernelLaunch(name=same[0]["name"], time_us=time_us, gap_us=gap_us), same[0]["args"]
    if "grid" not in facts:
        return launch
    grid, block, registers = tuple(facts["grid"]), tuple(facts["block"]), facts["registers per thread"]
    fields = {"grid": grid, "block": block, "registers": registers, "shared_bytes": facts["shared memory"]}
    launch = launch.model_copy(update=fields | {"local_bytes": local_bytes.get((*grid, *block, registers))})
    return _with_occupancy(launch, gpus[facts["device"]]) if facts["device"] in gpus else launch


def _with_occupancy(launch: KernelLaunch, gpu: Event) -> KernelLaunch:
    warps, most_warps = math.ceil(launch.threads / _WARP), gpu["maxThreadsPerMultiprocessor"] // _WARP
    registers = _rounded_up(max(1, launch.registers or 0) * _WARP, _REGISTERS_UNIT)
    shared_bytes = _rounded_up((launch.shared_bytes or 0) + _RESERVED_SHARED_BYTES, _SHARED_UNIT)
    limits = {
        "registers": gpu["regsPerMultiprocessor"] // _SCHEDULERS // registers * _SCHEDULERS // warps,
        "shared memory": gpu["sharedMemPerMultiprocessor"] // shared_bytes,
        "warps": most_warps // warps,
        "blocks": _MOST_BLOCKS.get((gpu["computeMajor"], gpu["computeMinor"]), 32),
    }
    blocks = max(1, min(limits.values()))
    fields = {
        "blocks_per_sm": blocks,
        "limited_by": tuple(name for name, limit in limits.items() if limit <= blocks),
        "occupancy_pct": 100 * blocks * warps / most_warps,
        "waves": launch.blocks / (blocks * gpu["numSms"]),
    }
    return launch.model_copy(update=fields)


def _rounded_up(amount: int, unit: int) -> int:
    return math.ceil(amount / unit) * unit


def _by_function(launches: Sequence[KernelLaunch]) -> list[KernelLaunch]:
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.name, launch.block, launch.registers].append(launch)
    merged = []
    for group in groups.values():
        sums = {key: round(sum(getattr(each, key) for each in group), 3) for key in ("time_us", "gap_us")}
        merged.append(max(group, key=lambda each: each.time_us).model_copy(update=sums | {"count": len(group)}))
    return merged
