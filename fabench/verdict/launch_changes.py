"""What differs between the launches of two revisions on one case."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fabench.results import KernelLaunch, LaunchProfile
from fabench.results.launches import function_name
from fabench.verdict.wording import megabytes, microseconds

# Times in a trace scatter by a few percent, so they only say in which launch a change lies.
_TIME_SHARE = 0.05  # of the call


class LaunchChange(NamedTuple):
    launch: str
    figure: str
    old: str
    new: str


def _spelt(sizes: tuple[int, ...]) -> str:
    return " x ".join(map(str, sizes))


_EXACT: dict[str, Callable[[KernelLaunch], object]] = {
    "launches": lambda launch: launch.count,
    "grid": lambda launch: _spelt(launch.grid),
    "threads per block": lambda launch: launch.threads,
    "registers": lambda launch: launch.registers,
    "spilled bytes per thread": lambda launch: launch.local_bytes,
    "shared bytes": lambda launch: launch.shared_bytes,
    "blocks per SM": lambda launch: launch.blocks_per_sm,
}
# Each with the least change that is no noise, and its spelling.
_COUNTED: dict[str, tuple[str, float, Callable[[float], str]]] = {
    "instructions": ("warp instructions", 0.01, "{:,.0f}".format),
    "dram_bytes": ("HBM traffic", 0.05, megabytes),
    "l2_read_bytes": ("reads from the L2", 0.01, megabytes),
    "spilled_bytes": ("spill traffic", 0.05, megabytes),
    "wavefronts_ratio": ("shared-memory passes over the fewest", 0.05, "{:.2f}x".format),
    "sectors_ratio": ("global sectors over the fewest", 0.05, "{:.2f}x".format),
}


def launch_changes(old: LaunchProfile, new: LaunchProfile) -> list[LaunchChange]:
    before, after = _by_name(old), _by_name(new)
    least_us = _TIME_SHARE * min(old.span_us, new.span_us)
    changes = []
    for name in after | before:
        was, now = before.get(name), after.get(name)
        if was and now:
            changes += [LaunchChange(name, *change) for change in _changes(was, now, least_us)]
        else:
            changes.append(LaunchChange(name, "new launch" if now else "launch gone", _time(was), _time(now)))
    gaps = [sum(launch.gap_us for launch in each.launches) for each in (old, new)]
    if abs(gaps[1] - gaps[0]) >= max(1, least_us):
        changes.append(LaunchChange("all", "gaps between launches", *map(microseconds, gaps)))
    return changes


def _by_name(profile: LaunchProfile) -> dict[str, KernelLaunch]:
    """Template arguments are no part of a name, so that a kernel with other tiles is still the same."""
    seen: Counter[str] = Counter()
    named = {}
    for launch in profile.launches:
        seen[name := function_name(launch.name)] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = launch
    return named


def _changes(was: KernelLaunch, now: KernelLaunch, least_us: float) -> Iterator[tuple[str, str, str]]:
    if abs(now.time_us - was.time_us) >= least_us:
        yield "time", _time(was), _time(now)
    for figure, read in _EXACT.items():
        if None not in (values := (read(was), read(now))) and values[0] != values[1]:
            yield figure, str(values[0]), str(values[1])
    for field, (figure, least, spell) in _COUNTED.items():
        old, new = (getattr(each.counters, field, None) for each in (was, now))
        if old is not None and new is not None and abs(new - old) > least * min(old, new):
            yield figure, spell(old), spell(new)


def _time(launch: KernelLaunch | None) -> str:
    return microseconds(launch.time_us) if launch else "none"
