"""What Nsight Compute's stall reasons mean in plain words, and what to try against each."""

from typing import NamedTuple


class Stall(NamedTuple):
    waits_for: str
    next_step: str


_OVERLAP = "Give the SM other work meanwhile: more warps, or the softmax of one tile during the product of the next."
_FEWER_ACCESSES = "Make fewer, wider accesses: 16 bytes a thread, which takes aligned, contiguous rows."
_UNKNOWN = Stall("", "Open the report in Nsight Compute, and start from its hottest instructions.")
STALLS = {
    "long_scoreboard": Stall("global memory", "Load further ahead: more pipeline stages, or more blocks on each SM."),
    "short_scoreboard": Stall("shared memory or exp", _OVERLAP),
    "mio_throttle": Stall("the shared-memory queue", _FEWER_ACCESSES),
    "lg_throttle": Stall("the global-memory queue", _FEWER_ACCESSES),
    "tex_throttle": Stall("the texture queue", _FEWER_ACCESSES),
    "math_pipe_throttle": Stall("a busy math pipe", "Do less arithmetic for each score, and skip masked tiles."),
    "gmma": Stall("the tensor cores", _OVERLAP),
    "warpgroup_arrive": Stall("the tensor cores", _OVERLAP),
    "wait": Stall("the previous instruction", _OVERLAP),
    "dispatch_stall": Stall("the dispatcher", _OVERLAP),
    "barrier": Stall("other warps", "Synchronise less often: larger tiles, and fewer changes of layout between warps."),
    "membar": Stall("a memory fence", "Fence less often, or at a narrower scope."),
    "sleeping": Stall("the end of a sleep", "Find what the sleeping warps poll for, and produce it sooner."),
    "branch_resolving": Stall("a branch", "Move the branches out of the inner loop."),
    "no_instructions": Stall("instruction fetch", "Unroll less, so that the loop fits the instruction cache."),
    "imc_miss": Stall("the constant cache", "Give each block more work, so that reading its arguments counts less."),
    "drain": Stall("its last stores", "Coalesce the last stores, or give each block more work."),
}


def stall_of(reason: str) -> Stall:
    return STALLS.get(reason, _UNKNOWN._replace(waits_for=reason.replace("_", " ")))
