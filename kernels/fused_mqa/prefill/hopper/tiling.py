"""The choice of the Hopper prefill kernel's tiles, and the shared memory that they take."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fused_mqa.call.features import Mask, summary
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.call.values import named
from fused_mqa.common.devices import Limits
from fused_mqa.common.integers import cdiv
from fused_mqa.config import KernelConfig, UnsupportedError, padded_dim
from fused_mqa.formats import codes

ROWS = 64  # one wgmma has 64 rows, so this is a warpgroup's share of a tile
LEAST_PIECE = 8  # the keys of a page that TMA copies at a time, at least: the swizzle repeats after so many
_BARRIER_BYTES = 2048
_MAX_STAGES = 8
_SHORT_KEYS = 1024
_DRAFT_TOKENS, _SHORT_CHUNK_TOKENS = 64, 1536
# Where each key is read once, more bytes in flight only slow the memory down.
_STREAMED_BYTES = 128 << 10
# Over an e4m3 cache: the bytes that TMA has in flight, and the values of a block of K, that one widener can hold.
_E4M3_BYTES, _WIDENED_VALUES = 64 << 10, 8192


class PrefillShape(NamedTuple):
    """All of a problem that the choice depends on. Its lengths come down to the last four."""

    head_dim: int
    v_dim: int
    group: int
    bf16: bool
    qk8: bool
    fp8: bool
    rotates_q: bool
    window: bool
    mask: Mask
    listed: bool
    page_size: int
    widens: bool
    halves_blocks: bool
    """Whether a window leaves most of two whole blocks unseen, or short chunks of several tiles need more stages."""
    is_small: bool
    is_short: bool
    """Whether a request may have too few tokens to fill a tile without all its heads."""
    streams: bool
    """Whether each request fits one warpgroup's rows."""

    @property
    def tile_dim(self) -> int:
        return padded_dim(self.head_dim)


@dataclass(frozen=True)
class PrefillSpec:
    """What a compiled kernel is specialised on."""

    warpgroups: int
    packed_heads: int
    """A tile's rows run through this many heads of each token."""
    gathers: bool
    """Whether that number does not divide 64, so that rows of Q and of the output are no box for TMA."""
    head_dim: int
    """These two are 0 unless it gathers: TMA needs no word of them."""
    v_dim: int
    block_k: int
    stages: int
    dim: int
    """The columns of a tile of Q or K, but for its tail."""
    tail: int
    """Further columns, in buffers of their own: Gluon's shapes are powers of two, and 192 is none."""
    out_dim: int
    """The columns of a tile of V or of the output."""
    out_columns: int
    """Output columns that are staged in shared memory at a time."""
    bf16: bool
    overlap: bool
    """Whether a block's softmax runs beside the previous block's P x V."""
    pingpong: bool
    window: bool
    """Whether rows have a left edge."""
    mask: Mask
    listed: bool
    """Whether the tiles come from a `worklist`."""
    page_size: int
    """0 without pages."""
    e4m3_stages: int
    """Where K and V come in e4m3, the blocks that await the `widener`. Else 0."""
    wideners: int
    """Their warpgroups. Two keep up with the memory, but have registers only beside one consumer of 128 columns."""
    qk8: bool
    """Whether Q x K is in 8 bits, with a scale for each row of Q and each block of K."""
    fp8: bool
    """Whether P x V is too."""
    rotates_q: bool
    """Whether Q arrives in 16 bits, to be rotated and rounded by the kernel."""

    def stage_bytes(self) -> int:
        return self.block_k * ((self.dim + self.tail) * (1 if self.qk8 else 2) + self.out_dim * (1 if self.fp8 else 2))

    def shared_bytes(self) -> int:
        q = self.warpgroups * ROWS * (self.dim + self.tail) * (1 if self.qk8 and not self.rotates_q else 2)
        kv = self.stages * self.stage_bytes() + self.e4m3_stages * self.stage_bytes() // 2
        out = self.warpgroups * ROWS * self.out_columns * 2
        rotation = self.dim * self.dim * 2 if self.rotates_q else 0
        ones = 8 * self.block_k if self.fp8 else 0
        return q + kv + out + rotation + ones + _BARRIER_BYTES


@dataclass(frozen=True, eq=False)
class Tiles:
    config: KernelConfig
    spec: Any = None
    """The Hopper path's `PrefillSpec`."""


def _rotates_q(problem: Problem) -> bool:
    """Whether the kernel rotates and rounds Q itself, which saves a pass over it.

    It has no room for the matrix over head_dim 128, and leaves RoPE and the LSE's correction to the preparation.
    """
    is_plain = problem.rotary is None and not problem.needs_true_logits
    return (problem.q.dtype != E4M3 or problem.cache is not None) and problem.tile_dim <= 128 and is_plain


def configure(problem: Problem, wanted: KernelConfig | None, gpu: Limits, listed: bool, in_place: bool) -> Tiles:
    """Fills in what `wanted` leaves open.

    With `listed`, a `worklist` orders the tiles, and may split their keys. With `in_place` too, the kernel reads the
    problem's cache as it is, and not a copy.
    """
    q, options, max_q, max_k = problem.q, problem.options, problem.max_q, problem.max_k
    (entries, rows, heads, head_dim), kv_heads, known = q.shape, problem.kv_heads, summary(options)
    group = heads // kv_heads
    # Small tiles reach SMs that would idle, and even out one short round. Over long keys they only lose the overlap.
    is_small = entries * rows * heads <= (2 if max_k <= _SHORT_KEYS else 1) * ROWS * gpu.sms
    rereads = streams = False
    if listed:  # where splits reach the SMs
        tokens, is_small = max_q, is_small and max_k <= _SHORT_KEYS
        is_brief = tokens <= _DRAFT_TOKENS and (
            problem.sequences * kv_heads * cdiv(tokens * group, 2 * ROWS) * max_k <= _SHORT_KEYS * gpu.sms
        )
        streams, rereads = tokens * group <= ROWS, tokens * group > 2 * ROWS and tokens <= _SHORT_CHUNK_TOKENS
        is_small = is_small or is_brief or streams or tokens == 1
    qk8 = options.fp8 or options.qk_int8
    numbers = q.dtype != torch.float16, qk8, options.fp8, qk8 and _rotates_q(problem)
    mask = options.window_size[0] >= 0 or known.has_mask, known.mask
    is_short = group & (group - 1) > 0 and (max_q < 2 * ROWS or (listed and not problem.is_even))
    is_narrow = listed and 0 <= options.window_size[0] < 2 * ROWS
    sizes = is_narrow or (rereads and head_dim > 64 and not is_small), is_small, is_short, streams
    storage = problem.page_size * in_place, in_place and problem.k.dtype == E4M3
    shape = named(PrefillShape, (head_dim, problem.v_dim, group, *numbers, *mask, listed, *storage, *sizes))
    return _configure(shape, wanted, gpu.shared_bytes)


@functools.cache
def _configure(shape: PrefillShape, given: KernelConfig | None, budget: int) -> Tiles:
    wanted = given or KernelConfig()
    warpgroups = _warpgroups(shape, wanted)
    _, _, out_dim = _widths(shape, wanted)
    block_k = wanted.block_k or (64 if (out_dim == 256 or shape.halves_blocks) and not shape.fp8 else 128)
    most_widened = _WIDENED_VALUES * _wideners(shape, warpgroups, out_dim) // out_dim
    if shape.widens and (block_k := wanted.block_k or min(most_widened, 128)) > most_widened:
        raise UnsupportedError(f"block_k={block_k}: an e4m3 cache is read up to {most_widened} keys at a time")
    if shape.fp8 and block_k != codes.BLOCK:
        raise UnsupportedError(f"block_k={block_k}: FP8 keys are scaled and stored in blocks of {codes.BLOCK}")
    if block_k not in (32, 64, 128):
        raise UnsupportedError(f"block_k={block_k}: the Hopper path takes 32, 64 or 128, as more would spill registers")
    if wanted.block_v not in (None, block_k):
        raise UnsupportedError(f"block_v={wanted.block_v}: on the Hopper path, V's blocks have the size of K's")
    if (wanted.prefetch or 0) > _MAX_STAGES:
        raise UnsupportedError(f"prefetch={wanted.prefetch}: the Hopper path holds at most {_MAX_STAGES} blocks")
    if wanted.pingpong and warpgroups == 1:
        raise UnsupportedError("pingpong=True needs two or more warpgroups to take turns")
    if shape.listed and wanted.persistent is False:
        raise UnsupportedError("persistent=False: only the device knows how many tiles these requests have")
    packed_heads = _packed_heads(shape, wanted.pack_gqa)
    config = KernelConfig(
        block_q=ROWS * warpgroups,
        block_k=block_k,
        prefetch=wanted.prefetch or 1,
        num_warpgroups=warpgroups,
        pingpong=warpgroups > 1 if wanted.pingpong is None else wanted.pingpong,
        persistent=wanted.persistent is not False,
        pack_gqa=packed_heads > 1,
        path="hopper",
    )
    spec = _spec(shape, config, packed_heads, wanted)
    if spec.shared_bytes() > budget:
        raise UnsupportedError(
            f"block_q={config.block_q}, block_k={block_k} and prefetch={config.prefetch} need "
            f"{spec.shared_bytes():,} bytes of shared memory at head_dim {shape.head_dim}; the GPU has {budget:,}"
        )
    fitting = spec.stages + (budget - spec.shared_bytes()) // spec.stage_bytes()
    if shape.streams:
        fitting = min(fitting, max(_STREAMED_BYTES // spec.stage_bytes(), 2))
    if shape.qk8 and not shape.fp8 and shape.tile_dim == 128:  # a third stage measures slower
        fitting = min(fitting, 2)
    config = replace(config, prefetch=wanted.prefetch or min(fitting, _MAX_STAGES))
    return Tiles(config, _spec(shape, config, packed_heads, wanted))


def _warpgroups(shape: PrefillShape, wanted: KernelConfig) -> int:
    most = (2 if shape.tile_dim == 256 else 3) - shape.widens
    count = wanted.num_warpgroups or (wanted.block_q // ROWS if wanted.block_q else _best_warpgroups(shape, wanted))
    if wanted.block_q not in (None, ROWS * count):
        raise UnsupportedError(
            f"block_q={wanted.block_q}: on the Hopper path it is {ROWS} x num_warpgroups, as wgmma has {ROWS} rows"
        )
    if count > most:
        raise UnsupportedError(
            f"num_warpgroups={count} (block_q={ROWS * count}): "
            f"an SM has registers for {most} at head_dim {shape.head_dim}"
        )
    return count


def _best_warpgroups(shape: PrefillShape, wanted: KernelConfig) -> int:
    if (shape.is_small or (shape.widens and shape.tile_dim == 256)) and not wanted.pingpong:
        return 1
    # Narrow heads wait for the exponentials and not for the tensor cores, and a third warpgroup keeps those busier.
    return 3 if shape.tile_dim == 64 and not shape.fp8 and not shape.listed else 2


def _wideners(shape: PrefillShape, warpgroups: int, out_dim: int) -> int:
    return (2 if warpgroups == 1 and out_dim <= 128 else 1) * shape.widens


def _packed_heads(shape: PrefillShape, pack_gqa: bool | None) -> int:
    """Gathering rows costs a microsecond a tile, so long requests pack only a part of the group that divides 64."""
    part = math.gcd(shape.group, ROWS)
    if pack_gqa is False:
        return 1
    return shape.group if (part == 1 and pack_gqa) or (part < 16 and shape.is_short) else part


def _widths(shape: PrefillShape, wanted: KernelConfig) -> tuple[int, int, int]:
    """`dim`, `tail` and `out_dim`."""
    dim, out_dim = shape.tile_dim, padded_dim(shape.v_dim)
    if shape.qk8:
        return dim, 0, dim if shape.fp8 else out_dim
    if 128 < shape.head_dim <= 192 and out_dim <= 128 and wanted.block_k in (None, 128) and not shape.widens:
        return 128, 64, out_dim
    return dim, 0, dim


def _spec(shape: PrefillShape, config: KernelConfig, packed_heads: int, wanted: KernelConfig) -> PrefillSpec:
    assert config.num_warpgroups and config.block_k and config.prefetch
    dim, tail, out_dim = _widths(shape, wanted)
    # Scores, P and the output at once take more registers than three warpgroups have, or FP8's widest heads leave.
    roomy = config.num_warpgroups < 3 and not (shape.fp8 and out_dim == 256)
    # FP8 keeps its second level of sums in the output's buffer, which must then hold whole rows. Where a tail takes
    # room, a narrower buffer leaves enough for one more stage.
    out_columns = out_dim if shape.fp8 else 64 if tail else min(out_dim, 128)
    gathers = ROWS % packed_heads > 0
    return PrefillSpec(
        warpgroups=config.num_warpgroups,
        packed_heads=packed_heads,
        gathers=gathers,
        head_dim=shape.head_dim * gathers,
        v_dim=shape.v_dim * gathers,
        block_k=config.block_k,
        stages=config.prefetch,
        dim=dim,
        tail=tail,
        out_dim=out_dim,
        out_columns=out_columns,
        bf16=shape.bf16,
        overlap=roomy and config.prefetch > 1,
        pingpong=bool(config.pingpong),
        window=shape.window,
        mask=shape.mask,
        listed=shape.listed,
        page_size=shape.page_size,
        e4m3_stages=min(_E4M3_BYTES // (2 * config.block_k * dim), _MAX_STAGES) * shape.widens,
        wideners=_wideners(shape, config.num_warpgroups, out_dim),
        qk8=shape.qk8,
        fp8=shape.fp8,
        rotates_q=shape.rotates_q,
    )
