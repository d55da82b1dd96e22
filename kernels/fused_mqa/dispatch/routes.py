"""Which kernels take the queries of a call over a cache.

The host knows only bounds, so it decides which kernels to launch. Each request then goes to one of them on the device:

| A request with                                | Goes to                                                  |
|-----------------------------------------------|----------------------------------------------------------|
| A few rows                                    | `decode`, which memory bounds                            |
| A long chunk, if a copy pays and has room     | `Copied`: the prefill kernel, over `staging`'s copy      |
| Anything else                                 | `InPlace`: the prefill kernel, over the cache            |

Beside chunks, the Hopper prefill kernel also takes the requests of a few rows. So it does where those are many.
No prefill kernel reads a `KVCache` with a format in place, so there `decode` takes whatever is not copied.
Each kernel is right for any length, so bounds that are wrong cost only time.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fused_mqa.call.checks import MAX_REQUESTS
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, is_aligned
from fused_mqa.common.devices import Limits
from fused_mqa.common.integers import cdiv
from fused_mqa.config import KernelConfig, UnsupportedError
from fused_mqa.decode import tiling
from fused_mqa.decode.tiling import DecodeTiling
from fused_mqa.latent import tiling as latent
from fused_mqa.latent.tiling import LatentTiling
from fused_mqa.prefill import launch as prefill
from fused_mqa.prefill import staging
from fused_mqa.prefill.hopper.tiling import LEAST_PIECE, Tiles

# Rows are tokens x the heads of a group. Decode takes so many when it is alone, and when it runs beside prefill.
_DECODE_ROWS, _MIXED_DECODE_ROWS = 32, 16
# The same for single tokens of narrow heads, whose exponentials prefill overlaps with its products.
_SINGLE_TOKEN_ROWS = 64
# Without the Hopper kernel's splits, decode is the better one up to here.
MAX_DECODE_TOKENS = 16
_PREFILL_TILE_ROWS = 128
# In place, each tile widens an e4m3 cache's keys again, which costs about a fifth more. A copy's launches cost about
# 20 us. The two are equal for a chunk of this many tokens and 32 heads, after a prefix as long as itself.
_WIDENED_ONCE_TOKENS = 1536
_SHORT_KEYS, _KEYS_WORTH_SPLITTING = 512, 2048
# Decode starts sooner, but waits for memory at each new request. From so many tiles on, prefill is the quicker.
_MANY_TILES, _MANY_ROUNDS = 16, 3


class InPlace(NamedTuple):
    tiles: Tiles

    @property
    def launch_key(self) -> Hashable:
        return self.tiles


class Copied(NamedTuple):
    tiles: Tiles
    places: int
    """The most requests that are copied."""
    shortest: int = 0

    @property
    def launch_key(self) -> Hashable:
        return self


# The kernels that are launched. The first takes the longest requests, and the caller's settings apply to it.
Route = tuple[Copied | InPlace | DecodeTiling | LatentTiling, ...]


def choose(problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool) -> Route:
    """Fills in what `wanted` leaves open."""
    if problem.is_latent:
        return (latent.configure(problem, wanted, gpu, hopper),)
    if problem.format:
        return _over_codes(problem, wanted, gpu, hopper)
    if problem.max_q == 1 and problem.group <= _SINGLE_TOKEN_ROWS and not _cramps_decode(problem, gpu):
        return decode_alone(problem, wanted, gpu, hopper)
    if _is_plain_prefill(problem, gpu):
        return (InPlace(prefill.configure(problem, wanted, gpu, hopper)),)
    if _suits_prefill(problem, gpu, hopper):
        by_tma = hopper and _suits_tma(problem)
        if by_tma and problem.k.dtype == E4M3:
            with suppress(UnsupportedError):  # the widener leaves no room for every tile that may be wanted
                return _with_prefill(problem, wanted, gpu, hopper, by_tma)
            by_tma = False
        try:
            return _with_prefill(problem, wanted, gpu, hopper, by_tma)
        except UnsupportedError:
            if (problem.packs_q and problem.max_q > MAX_DECODE_TOKENS) or problem.options.fp8:
                raise
    return decode_alone(problem, wanted, gpu, hopper)


def decode_alone(problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool) -> Route:
    return (tiling.configure(problem, wanted, gpu, hopper, max(problem.max_q, 1)),)


def in_16_bits(problem: Problem) -> Problem:
    return replace(problem, options=problem.options._replace(fp8=False)) if problem.options.fp8 else problem


def _cramps_decode(problem: Problem, gpu: Limits) -> bool:
    """Whether single tokens have so many heads, or such wide ones, that decode falls behind the memory."""
    if problem.k.dtype == E4M3 or not (problem.packs_q or (problem.page_size and problem.new is None)):
        return False
    fills_tiles = problem.group == _MIXED_DECODE_ROWS and problem.sequences * problem.kv_heads > _MANY_ROUNDS * gpu.sms
    return fills_tiles or problem.group > _MIXED_DECODE_ROWS or problem.head_dim > 128


def _is_readable(problem: Problem) -> bool:
    """Whether the prefill kernels can read the cache at all."""
    k = problem.k
    return (
        problem.encoding is None and k.numel() > 0 and problem.capacity > 0 and is_aligned(k) and is_aligned(problem.v)
    )


def _suits_tma(problem: Problem) -> bool:
    assert problem.cache
    return problem.page_size == 0 or (problem.page_size % LEAST_PIECE == 0 and problem.cache.cache_leftpad is None)


def _is_plain_prefill(problem: Problem, gpu: Limits) -> bool:
    """Chunks of one length over a contiguous cache, which fill the GPU without a list of work."""
    if problem.packing:
        return False
    (batch, q_len, heads, _), options = problem.q.shape, problem.options
    if q_len <= MAX_DECODE_TOKENS or options.num_splits > 1 or options.sm_margin > 0 or options.fp8:
        return False
    if problem.page_size or problem.k.dtype == E4M3 or not _is_readable(problem):
        return False
    few_rows = batch * q_len * heads <= _PREFILL_TILE_ROWS * (gpu.sms // 3)
    return not (few_rows and tiling.visible_keys(problem, q_len) >= _KEYS_WORTH_SPLITTING)


def _suits_prefill(problem: Problem, gpu: Limits, hopper: bool) -> bool:
    tokens, options = problem.max_q, problem.options
    if options.fp8 and tokens >= staging.LEAST_TOKENS:
        if not _is_readable(problem):
            raise UnsupportedError("fp8=True needs a cache whose rows are contiguous and aligned to 16 bytes")
        if problem.sequences > MAX_REQUESTS:
            raise UnsupportedError(f"fp8=True takes up to {MAX_REQUESTS} sequences, not {problem.sequences}")
        return True
    if not _is_readable(problem) or problem.sequences > MAX_REQUESTS:
        return False
    if not problem.packs_q and (options.num_splits > 1 or options.sm_margin > 0):
        return False
    if hopper and _suits_tma(problem):
        return tokens > MAX_DECODE_TOKENS or _outgrows_decode(problem, gpu)
    return tokens >= staging.LEAST_TOKENS


def _outgrows_decode(problem: Problem, gpu: Limits) -> bool:
    """Whether the Hopper prefill kernel is the quicker one for requests of a few tokens, its list of work included."""
    tokens = problem.max_q
    rows, keys = tokens * problem.group, tiling.visible_keys(problem, tokens)
    tiles = problem.sequences * problem.kv_heads * cdiv(rows, _PREFILL_TILE_ROWS)
    keys_per_sm = tiles * keys / gpu.sms
    if problem.k.dtype == E4M3:
        if rows > _DECODE_ROWS:  # decode widens the keys in each warp that has rows
            return keys_per_sm > _SHORT_KEYS
        return tokens > 1 and tiles > gpu.sms and keys <= _SHORT_KEYS
    if tokens < 1 or (rows <= _PREFILL_TILE_ROWS and not (problem.page_size or problem.packs_q)):
        return False
    if tokens == 1 and problem.head_dim > 64:
        return rows <= _DECODE_ROWS and tiles >= _MANY_TILES and keys_per_sm > _KEYS_WORTH_SPLITTING
    return tiles >= _MANY_TILES or (rows > _DECODE_ROWS and keys_per_sm > _SHORT_KEYS)


def _least_copied(problem: Problem, hopper: bool, by_tma: bool) -> int | None:
    """From how many tokens on a request is copied, if any is."""
    if problem.options.fp8 or (hopper and not by_tma):
        return staging.LEAST_TOKENS
    return _WIDENED_ONCE_TOKENS if by_tma and problem.k.dtype == E4M3 else None


def _with_prefill(problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool, by_tma: bool) -> Route:
    others = wanted and KernelConfig(pack_gqa=wanted.pack_gqa)
    route: Route = ()
    least = _least_copied(problem, hopper, by_tma)
    if least and problem.max_q >= least:
        copied, wanted = prefill.configure(problem, wanted, gpu, hopper, listed=True), others
        count = problem.sequences
        if problem.is_even and staging.room_for(problem, count) >= count * problem.capacity:
            return (Copied(copied, count),)
        route = (Copied(copied, staging.most_copies(problem, least), least),)
    in_place = prefill.configure(in_16_bits(problem), wanted, gpu, by_tma, listed=True, in_place=True)
    # The Hopper kernel reads the cache as fast as decode does, and beside the chunks instead of after them.
    if by_tma or not problem.packs_q or problem.is_even:
        return *route, InPlace(in_place)
    decode = tiling.configure(problem, others, gpu, hopper, max(_MIXED_DECODE_ROWS // problem.group, 1))
    return *route, InPlace(in_place), decode


def _over_codes(problem: Problem, wanted: KernelConfig | None, gpu: Limits, hopper: bool) -> Route:
    count, asks_for_splits = problem.sequences, problem.options.num_splits > 1 and not problem.packs_q
    if problem.max_q < staging.LEAST_TOKENS or count > MAX_REQUESTS or asks_for_splits:
        return decode_alone(problem, wanted, gpu, hopper)
    copied = prefill.configure(problem, wanted, gpu, hopper, listed=True)
    if problem.is_even and staging.room_for(problem, count) >= count * problem.capacity:
        return (Copied(copied, count),)
    # Packed requests are mostly single tokens, for which a tile as tall as the longest would be empty.
    tokens = max(_MIXED_DECODE_ROWS // problem.group, 1) if problem.packs_q and not problem.is_even else problem.max_q
    decode = tiling.configure(problem, wanted and KernelConfig(pack_gqa=wanted.pack_gqa), gpu, hopper, tokens)
    least = min(tokens + 1, staging.LEAST_TOKENS)
    return Copied(copied, staging.most_copies(problem, least), least), decode
