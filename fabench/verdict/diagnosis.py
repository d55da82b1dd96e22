"""One plain diagnosis of a profiled call, and a next step. The first rule that holds gives it.

A rule needs both a fault and a sign that the fault costs time, so that a fast kernel is not accused.
"""

from collections.abc import Callable
from dataclasses import dataclass

from fabench.results import SourceLine
from fabench.results.launches import function_name
from fabench.verdict.limits import at_hbm_peak
from fabench.verdict.profiled_call import LITTLE_PCT, MUCH_PCT, Call
from fabench.verdict.stalls import stall_of
from fabench.verdict.wording import count, megabytes, microseconds

_MANY_LAUNCHES = 8
_SHORT_LAUNCH_US = 10  # in which starting and ending count as much as the work
_BUSY_PCT = 40  # of a unit's peak, from where needless work on it can cost time
_PEAK_PCT = 75  # of a unit's peak; the fastest attention kernels reach little more on the tensor cores
_EXCESS = 1.5  # times the wavefronts, sectors or bytes that would do
_MORE_PRODUCTS = 1.15
_SPILLED_SHARE = 0.25  # of the bytes that the SMs fetch
_SPILLED_BYTES = 192  # per thread; fast kernels spill up to about 150, where it costs little
_WAITING_PCT = 20  # of the warp samples; with less, the spills are served from the L1 in time


@dataclass(frozen=True)
class Diagnosis:
    cause: str | None  # None where no rule finds a fault
    finding: str
    next_step: str


def diagnose(call: Call) -> Diagnosis:
    if at_hbm_peak(call.record) and call.loss_pct < LITTLE_PCT:
        finding = f"No fault: it moves its inputs and output at {call.record.effective_pct:.0f}% of the HBM peak."
        return Diagnosis(None, finding, "Only fewer bytes can make it much faster, such as an 8-bit cache.")
    return next(filter(None, (rule(call) for rule in _RULES)), None) or _no_fault(call)


def _gaps_pct(call: Call) -> float:
    return 100 - sum(map(call.profile.share_pct, call.profile.launches))


def _host_gaps(call: Call) -> Diagnosis | None:
    if call.record.timing != "eager" or not call.costs_time(_gaps_pct):
        return None
    return Diagnosis(
        "host-gaps",
        f"The GPU waits for the host during {_gaps_pct(call):.0f}% of the call, which no CUDA graph can capture.",
        "Remove what waits for the GPU, such as .item() or a copy to the CPU, and pass such values as tensors.",
    )


def _many_launches(call: Call) -> Diagnosis | None:
    small = [
        launch
        for launch in call.profile.launches
        if launch.time_us / launch.count < _SHORT_LAUNCH_US or 2 * launch.blocks <= call.sm_count
    ]
    number, time_us = sum(each.count for each in small), sum(each.time_us + each.gap_us for each in small)
    if number < _MANY_LAUNCHES or 100 * time_us < MUCH_PCT * call.profile.span_us:
        return None
    return Diagnosis(
        "many-launches",
        f"Many small launches: {number:,} of them, of {microseconds(time_us / number)} each, take "
        f"{100 * time_us / call.profile.span_us:.0f}% of the call. Each is too short or too small to fill the GPU.",
        "Launch once: turn the host's loop into an axis of the grid, and fuse the operations between the launches.",
    )


def _few_programs(call: Call) -> Diagnosis | None:
    def unused_pct(each: Call) -> float:
        return each.profile.share_pct(each.main) * max(0, 1 - each.main.blocks / each.sm_count)

    blocks = call.main.blocks
    if not blocks or call.main.time_us < _SHORT_LAUNCH_US or not call.costs_time(unused_pct):
        return None
    work = "the keys of each sequence, and combine the parts" if call.record.case.bound == "memory" else "the queries"
    return Diagnosis(
        "few-programs",
        f"Too few programs: {call.name} launches {count(blocks, 'block')}, so "
        f"{call.sm_count - blocks} of the GPU's {call.sm_count} SMs have nothing to do.",
        f"Launch at least {call.sm_count} blocks: one for each sequence and KV head, and if those are too few, "
        f"split {work}.",
    )


def _spills(call: Call) -> Diagnosis | None:
    main, spilled = call.main, call.counters.spilled_bytes
    if spilled is None:
        if (main.local_bytes or 0) < _SPILLED_BYTES:
            return None
        traffic = ". Only counters can tell what that costs"
    elif (
        not spilled
        or spilled < _SPILLED_SHARE * (call.counters.l2_read_bytes or call.needed_bytes)
        or sum(call.counters.stalls_pct.get(reason, 0) for reason in ("long_scoreboard", "lg_throttle")) < _WAITING_PCT
    ):
        return None
    else:
        traffic = f", which makes {megabytes(spilled)} of traffic{_at(call, lambda line: line.spills_pct)}"
    size = f"{main.local_bytes:,} bytes" if main.local_bytes else "the rest"
    at_most = (main.registers or 0) >= 255
    return Diagnosis(
        "spills",
        f"Register spills: {call.name} has {main.registers} registers a thread and {size} in local memory{traffic}.",
        "Hold less in each thread: use smaller tiles, or more warps for the same tile."
        if at_most
        else "Allow more registers (maxnreg in Triton, __launch_bounds__ in CUDA), or use smaller tiles.",
    )


def _uncoalesced(call: Call) -> Diagnosis | None:
    ratio = call.counters.sectors_ratio or 0
    if ratio < _EXCESS or max(call.busy_pct("L1 and shared memory"), call.busy_pct("L2")) < _BUSY_PCT:
        return None
    return Diagnosis(
        "uncoalesced",
        f"Uncoalesced global accesses: {call.name} touches {ratio:.1f} times the 32-byte sectors that its data "
        f"fills{_at(call, lambda line: line.uncoalesced_pct)}.",
        "Let neighbouring threads touch neighbouring addresses: load whole rows of the head's width, and transpose "
        "after the load. In Triton, the last stride must be known to be 1.",
    )


def _bank_conflicts(call: Call) -> Diagnosis | None:
    ratio = call.counters.wavefronts_ratio or 0
    if ratio < _EXCESS or call.busy_pct("L1 and shared memory") < _BUSY_PCT:
        return None
    return Diagnosis(
        "bank-conflicts",
        f"Bank conflicts: the shared-memory accesses of {call.name} take {ratio:.1f} times the passes that they "
        f"need{_at(call, lambda line: line.conflicts_pct)}.",
        "Pad or swizzle that buffer, so that a warp's threads fall on different banks. In Triton, leave transposes to "
        "tl.trans and tl.dot, which swizzle.",
    )


def _rereads(call: Call) -> Diagnosis | None:
    """Prefill rereads K and V from the L2 for each tile of queries by design, so there only HBM counts."""
    case, counters = call.record.case, call.counters
    reads = [("HBM", counters.dram_bytes)] * (call.busy_pct("HBM") >= _BUSY_PCT)
    reads += [("the L2", counters.l2_read_bytes)] * (case.bound == "memory" and call.busy_pct("L2") >= _BUSY_PCT)
    level, moved = max(reads, key=lambda read: read[1] or 0, default=("", 0))
    if call.profile.share_pct(call.main) < 100 - MUCH_PCT or not 0 < _EXCESS * call.needed_bytes <= (moved or 0):
        return None
    times, group = (moved or 0) / call.needed_bytes, case.heads // case.kv_heads
    by_head = group > 1 and times <= 1.25 * group
    return Diagnosis(
        "rereads",
        f"K and V are read again{' for each query head' * (by_head and times >= 0.75 * group)}: {call.name} takes "
        f"{megabytes(moved or 0)} from {level}, {times:.1f} times the {megabytes(call.needed_bytes)} it needs.",
        f"Let one block serve all {group} query heads of a KV head, as rows of one tile (pack_gqa)."
        if by_head
        else "Give each block more queries, and order the grid so that blocks which share K and V run together.",
    )


def _intermediates(call: Call) -> Diagnosis | None:
    """ncu empties the L2 before each launch, so what would have stayed there must not count."""
    launches, l2_bytes = call.profile.launches, (call.environment.l2_mib or 0) * 2**20
    moved = sum(each.count * (each.counters.dram_bytes or 0) for each in launches if each.counters)
    if call.profile.share_pct(call.main) >= 100 - MUCH_PCT or not 0 < max(3 * call.needed_bytes, 2 * l2_bytes) <= moved:
        return None
    return Diagnosis(
        "intermediates",
        f"Intermediate results go through HBM: its {call.profile.count:,} launches move {megabytes(moved)}, "
        f"{moved / max(1, call.needed_bytes):.1f} times the {megabytes(call.needed_bytes)} of its inputs and output.",
        "Fuse the launches, so that scores and copies never leave the SM.",
    )


def _other_launches(call: Call) -> Diagnosis | None:
    def others_pct(each: Call) -> float:
        return 100 - each.profile.share_pct(each.main)

    others = [launch for launch in call.profile.launches if launch is not call.main]
    if not others or not call.costs_time(others_pct):
        return None
    longest = max(others, key=lambda launch: launch.time_us)
    theirs = f", against the baseline's {others_pct(call.baseline):.0f}%" if call.baseline else ""
    return Diagnosis(
        "other-launches",
        f"{others_pct(call):.0f}% of the call is spent outside {call.name}{theirs}. The longest other launch is "
        f"{function_name(longest.name)}, with {microseconds(longest.time_us)}.",
        f"Fuse {function_name(longest.name)} into {call.name}, or do its work once, outside the call.",
    )


def _idle_sms(call: Call) -> Diagnosis | None:
    main = call.main
    if main.counters is None or main.time_us < 2 * _SHORT_LAUNCH_US:
        return None
    # A baseline without counters is taken to idle as much, so that it explains no loss.
    if not call.costs_time(lambda each: (each.main.counters or call.counters).idle_pct or 0):
        return None
    idle = f"the average SM is idle for {main.counters.idle_pct:.0f}% of {call.name}"
    if (main.waves or 0) > 1 and (main.last_wave_waste_pct or 0) >= (main.counters.idle_pct or 0) / 2:
        return Diagnosis(
            "last-wave",
            f"The last wave is part empty: {main.blocks:,} blocks make {main.waves:.2f} waves, and {idle}.",
            "Cut the work into smaller blocks, or launch one wave of persistent blocks that share it evenly.",
        )
    return Diagnosis(
        "imbalance",
        f"The work is spread unevenly: {idle}.",
        "Start the longest blocks first, or split the long ones so that all end together.",
    )


def _extra_products(call: Call) -> Diagnosis | None:
    def tensor_us(each: Call) -> float:
        counted = ((launch.time_us, launch.counters) for launch in each.profile.launches)
        return sum(time_us * found.units_pct.get("tensor cores", 0) / 100 for time_us, found in counted if found)

    base = call.baseline
    if base is None or base.record.precision != call.record.precision or call.record.case.bound != "compute":
        return None
    if not (theirs_us := tensor_us(base)) or call.loss_pct < LITTLE_PCT:
        return None
    # Had it only the baseline's products, at its own pace, it would save this share of its time.
    times = tensor_us(call) / theirs_us
    if times < _MORE_PRODUCTS or 100 * (1 - 1 / times) < 0.75 * call.loss_pct:
        return None
    return Diagnosis(
        "extra-products",
        f"More work for the tensor cores: it keeps them busy {times:.1f} times as long as the baseline does.",
        "Skip the tiles that the mask hides, and pad fewer rows. On Hopper, use wgmma: 64 rows and 4 warps or more.",
    )


_RULES = (
    *(_host_gaps, _many_launches, _few_programs, _spills, _uncoalesced, _bank_conflicts),
    *(_rereads, _intermediates, _other_launches, _idle_sms, _extra_products),
)


def _no_fault(call: Call) -> Diagnosis:
    main, counters = call.main, call.counters
    if main.time_us < _SHORT_LAUNCH_US:
        finding = f"No fault: {call.name} lasts {microseconds(main.time_us)}, much of which any launch takes."
        return Diagnosis(None, finding, "Give each call more work, such as a larger batch.")
    if not counters.units_pct:
        occupancy = f", at an occupancy of {main.occupancy_pct:.0f}%" if main.occupancy_pct else ""
        finding = (
            f"The timeline shows no fault: {call.profile.share_pct(main):.0f}% of the call is {call.name}{occupancy}."
        )
        return Diagnosis(None, finding, "Take its counters, which show bank conflicts, uncoalesced loads and rereads.")
    unit, busy_pct = next(iter(counters.units_pct.items()))
    theirs = call.baseline.counters.units_pct.get(unit) if call.baseline else None
    unit = unit if unit == "HBM" else f"the {unit}"
    against = "" if theirs is None else f" against the baseline's {theirs:.0f}%"
    finding = f"No fault found: {call.name} keeps {unit} {busy_pct:.0f}% busy{against}, and no unit is busier."
    if busy_pct >= _PEAK_PCT or not counters.stalls_pct:
        return Diagnosis(None, finding, f"Only using {unit} less can make it much faster.")
    reason, share_pct = next(iter(counters.stalls_pct.items()))
    stall, place = stall_of(reason), _at(call, lambda line: line.samples_pct * (line.stall == reason))
    waiting = f"Its warps wait for {stall.waits_for} {share_pct:.0f}% of the time{place}."
    return Diagnosis(None, f"{finding} {waiting}", stall.next_step)


def _at(call: Call, share: Callable[[SourceLine], float]) -> str:
    """The line that has most of something, as the end of a sentence."""
    lines = [line for line in call.counters.lines or () if share(line)]
    return f", most at {worst.place}" if (worst := max(lines, key=share, default=None)) else ""
