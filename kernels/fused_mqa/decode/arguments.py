"""What the host hands to the decode kernels.

Triton compiles a kernel per distinct `DecodeSpec`, and per pattern of absent tensors and of strides that are 1 or
multiples of 16. Nothing that grows with a sequence is among those: it travels in `Sizes`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fused_mqa.call.storage import CacheFormat, Code
from fused_mqa.split.arguments import AttendSpec


@dataclass(frozen=True)
class DecodeSpec(AttendSpec):
    """The compile-time constants of the attention kernel."""

    kv_heads: int
    head_dim: int
    pack: int  # query heads whose rows share a tile
    block_d: int
    multi_m_block: bool  # whether those rows need more than one tile
    row_mask: bool  # whether the query tokens see different keys
    starts_late: bool  # whether a window or padding can hide the cache's first tokens
    pairs: bool  # whether FP8 keys and values are loaded two at a time
    follows_append: bool  # whether the kernel just before is the call's own `append`
    format: CacheFormat | None
    gain: float  # of the rotation that is taken off the output
    sums_late: bool  # summing along the keys may cross warps; under 16 bits that waits until the loop is over
    stages: int  # the tiles in shared memory
    hadamard_q: bool  # whether q has yet to get the keys' rotation


@dataclass(frozen=True)
class AppendSpec:
    """The compile-time constants of the append kernel."""

    hopper: bool
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    block_d: int
    rotary_dim: int
    interleaved: bool
    queries_advance: bool  # see Problem.is_masked
    hadamard_q: bool  # whether q gets the keys' Hadamard rotation
    k_code: Code | None
    v_code: Code | None
    sample: int  # the first keys of a sequence, which decide its centres
    chooses_centres: bool  # if not, the centre kernel has, or the cache has none


class Centres(NamedTuple):
    """The last three fields of an `Encoding`."""

    by_block: Any
    first_keys: Any
    homes: Any


class Factors(NamedTuple):
    """What makes true values and weights of stored ones. A tensor is None if there is nothing to do."""

    q_descale: Any
    k_descale: Any
    v_descale: Any
    centres: Any  # what a `KVCache` has taken off its keys
    hadamard: Any  # the rotation that its values have had
    scores: Any


class Walk(NamedTuple):
    """The tiles in `range(first_tile, end_tile, stride)` of one cache row and KV head."""

    row: Any
    kv_head: Any
    first_tile: Any
    end_tile: Any
    stride: Any
    extent: Any


class Rotations(NamedTuple):
    """RoPE and the Hadamard rotation. The tensors of either may be None."""

    cos: Any
    sin: Any
    last_position: Any
    origins: Any  # each sequence's first new position, where that is not its length
    hadamard: Any
    gain: Any
