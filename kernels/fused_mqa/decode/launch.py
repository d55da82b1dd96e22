"""Launches the decode kernels. What shapes decide is worked out once, and a call only allocates and launches."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import UNBOUNDED, Problem, Results
from fused_mqa.call.storage import E4M3, Packing, Rotary, contiguous, is_aligned
from fused_mqa.common import unowned
from fused_mqa.common.addressing import Cache, View, descale, view
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import Kernel, kernel, kind_of
from fused_mqa.config import padded_dim
from fused_mqa.decode.append import BLOCK_ROWS, advance_kernel, append_kernel
from fused_mqa.decode.arguments import AppendSpec, CombineSpec, DecodeSpec, Destinations, Lengths, Rotations, Sizes
from fused_mqa.decode.combine import combine_kernel
from fused_mqa.decode.hopper.kernel import attend_to_codes_kernel
from fused_mqa.decode.kernel import attend_kernel
from fused_mqa.decode.tiling import DecodeShape, Tiling, combine_tile
from fused_mqa.formats import rotation

_ADVANCED = 128  # lengths in one program
_NO_DESCALES, _NO_PACKING = (None, None, None), Packing()
# Makes a named tuple from all of its fields, in a third of the time that its class takes.
_named: Any = tuple.__new__

# Attends with the q that it is given, which is rotated, over a cache that already holds the problem's new tokens.
Attention = Callable[[Problem, Tensor], Results]


class Kernels(Protocol):
    """Attention kernels that take the decode kernels' arguments."""

    def allocate(self, problem: Problem, q: Tensor) -> Results: ...

    def run(
        self, problem: Problem, q: Tensor, cache: Cache, lengths: Lengths, descales: Any, sizes: Sizes, into: Results
    ) -> None: ...


class Step:
    """Appends the new tokens, attends, and for a `KVCache` advances the lengths; each only if the call asks for it.

    It attends with the decode kernels if `attention` is their shape and tiling. It then serves any cache of the same
    `layout` that takes that tiling, whatever its length. With `leaves_long`, sequences of more queries than the shape
    has are left out, and `follows` may say that the Hopper `prefill` kernel for them is launched just before.
    """

    def __init__(
        self, problem: Problem, hopper: bool, attention: tuple[DecodeShape, Tiling] | Attention | Kernels,
        leaves_long: bool = False, follows: str = "",
    ) -> None:  # fmt: skip
        assert problem.cache
        k, v, new, paged = problem.k, problem.v, problem.new, problem.cache.page_table is not None
        alignment = math.gcd(16, *k.stride()[:3], *v.stride()[:3])
        self._k_steps, self._v_steps = _constant_steps(k, paged), _constant_steps(v, paged)
        self._scale_steps = _constant_steps(problem.encoding.scales, paged) if problem.encoding else ()
        self._page_size, self._alignment = tl.constexpr(k.shape[1] if paged else None), tl.constexpr(alignment)
        # The Hopper kernel over codes holds the rotation anyway, so without RoPE it saves q the append kernel.
        turns_q = isinstance(attention, tuple) and attention[0].keys_are_rows and problem.rotary is None
        self._append = _Append.if_needed(problem, hopper, for_decode=isinstance(attention, tuple) and not turns_q)
        self._attend: Kernels | None = None
        self._batch, self._q_len, self._workers = problem.sequences, 0 if problem.q is None else problem.q.shape[1], 1
        if isinstance(attention, tuple):
            shape, tiling = attention
            follows = "append" if self._append else follows
            self._attend = _Attend(problem, shape, tiling, hopper, alignment, leaves_long, follows, turns_q)
            self._q_len, self._workers = shape.q_len, tiling.workers
        elif callable(attention):
            self._attend_otherwise = attention
        else:
            self._attend = attention
        self._new = 0 if new is None else new.k.shape[1]
        self._left, self._right = (side if 0 <= side < UNBOUNDED else UNBOUNDED for side in problem.options.window_size)
        tables = *problem.cache, *(problem.packing or ()), new and new.counts
        self._has_strided_tables = any(x is not None and x.stride(-1) != 1 for x in tables)
        self._advance = None
        if new is not None and new.overflowed is not None:
            programs = cdiv(self._batch, _ADVANCED)
            self._advance = kernel(advance_kernel, hopper, _ADVANCED, launch_pdl=hopper)[(programs,)]

    @staticmethod
    def layout(problem: Problem) -> Hashable:
        """All that a step builds in of its problem's shapes and strides: everything but the lengths."""
        assert problem.cache
        k, v, (cached, rows, leftpad, table) = problem.k, problem.v, problem.cache
        if table is None:
            layout: Any = _kinds(k.stride()), _kinds(v.stride())
        else:  # a strided table is copied, and then has its width for a stride
            row_step, step = table.stride()
            layout = k.shape[1], k.stride(), v.stride(), kind_of(row_step), step == 1 or table.shape
        q, out = problem.q, problem.out
        if problem.packs_q:  # whose number of tokens is no part of it
            layout += tuple([x is not None and (x.stride()[1:], x.is_contiguous(), is_aligned(x)) for x in (q, out)])
            q = out = None
        own = q, out, problem.sinks, cached, rows, leftpad
        for group in (own, problem.packing, problem.rotary, problem.descales, problem.new, problem.encoding):
            for x in group or ():
                if x is not None:
                    layout += x.shape, x.stride()
        return layout

    def __call__(self, problem: Problem, results: Results | None = None) -> Results:
        """The decode kernels can be given contiguous `results` to write into."""
        assert problem.cache
        (cached, rows, leftpad, table), new, capacity = problem.cache, problem.new, problem.capacity
        counts, room = (None, None) if new is None else (new.counts, new.room)
        cu_q, _, used_q, _ = problem.packing or _NO_PACKING
        if self._has_strided_tables:
            tables = cached, rows, leftpad, counts, table, cu_q, used_q
            cached, rows, leftpad, counts, table, cu_q, used_q = map(contiguous, tables)
        k, v = _stored(problem.k, self._k_steps), _stored(problem.v, self._v_steps)
        scales = None if problem.encoding is None else _stored(problem.encoding.scales, self._scale_steps)
        table_step = None if table is None else table.stride(0)
        cache = _named(Cache, (k, v, scales, rows, table, table_step, self._page_size, self._alignment))
        lengths = _named(Lengths, (cached, counts, leftpad, room, cu_q, used_q))
        length = capacity if problem.host_length is None else problem.host_length
        q_rows = self._q_len if cu_q is None else problem.q.shape[1]
        sizes = _named(
            Sizes,
            (self._batch, self._q_len, q_rows, capacity, length, self._new, self._left, self._right, self._workers),
        )
        descales = _NO_DESCALES if problem.descales is None else tuple(map(descale, problem.descales))
        q = problem.q if self._append is None else self._append(problem, cache, lengths, descales, sizes)
        if self._attend is None:
            results = self._attend_otherwise(problem, q)
        else:
            results = results or self._attend.allocate(problem, q)
            self._attend.run(problem, q, cache, lengths, descales, sizes, results)
        if self._advance is not None and new is not None:
            self._advance(lengths, new.overflowed, self._batch, capacity, self._new)
        return results


def _constant_steps(x: Tensor, paged: bool) -> tuple[Any, Any]:
    # A constant token stride makes immediate offsets of the addresses within a tile.
    # A page's stride is as fixed, and as a constant it shortens the paged loop.
    return tl.constexpr(x.stride(0)) if paged else None, tl.constexpr(x.stride(1))


def _stored(x: Tensor, constants: Any) -> View:
    (page_step, token_step), steps = constants, x.stride()
    return _named(View, (x, steps[0] if page_step is None else page_step, token_step, steps[2], steps[-1]))


@functools.lru_cache(maxsize=16)
def _kinds(steps: tuple[int, ...]) -> tuple[int, ...]:
    return kind_of(steps[0]), steps[1], kind_of(steps[2]), kind_of(steps[3])


class _Append:
    """Writes k and v, if any, into the cache. Returns q as the attention kernel should see it.

    Only the decode kernel reads rotated keys, so for any other q gets RoPE alone.
    """

    @staticmethod
    def if_needed(problem: Problem, hopper: bool, for_decode: bool) -> "_Append | None":
        turns_q = for_decode and problem.encoding is not None and problem.encoding.hadamard is not None
        rotates_q = problem.q is not None and (problem.rotary is not None or turns_q)
        blocks = (_blocks(problem.q) if rotates_q else 0) + (_blocks(problem.new.k) if problem.new else 0)
        programs = blocks and blocks * problem.sequences
        return _Append(problem, hopper, rotates_q, for_decode, programs) if programs else None

    def __init__(self, problem: Problem, hopper: bool, rotates_q: bool, for_decode: bool, programs: int) -> None:
        rotary, head_dim = problem.rotary, problem.head_dim
        spec = AppendSpec(
            hopper=hopper,
            heads=problem.heads if rotates_q else 0,
            kv_heads=problem.kv_heads,
            head_dim=head_dim,
            v_dim=problem.v_dim,
            block_d=padded_dim(max(head_dim, problem.v_dim)),
            rotary_dim=0 if rotary is None else 2 * rotary.rotary_cos.shape[1],
            interleaved=rotary is not None and problem.options.rotary_interleaved,
            queries_advance=rotary is not None and problem.is_masked,
            turns_q=for_decode,
            format=problem.format,
        )
        self._kernel = kernel(append_kernel, spec, launch_pdl=hopper)
        self._launch = None if problem.packs_q else self._kernel[(programs,)]
        self._gain = rotation.gain(head_dim, iterations=1) if problem.encoding else 1.0
        self._rotates_q = rotates_q
        # Over a cache of under 16 bits the decode kernel rounds q itself, after scaling each row.
        is_narrow = problem.k.dtype == E4M3 or (for_decode and problem.format is not None)
        self._q_dtype = torch.float32 if is_narrow else problem.lead.dtype

    def __call__(self, problem: Problem, cache: Cache, lengths: Lengths, descales: Any, sizes: Sizes) -> Tensor:
        q, new, (_, k_descale, v_descale) = problem.q, problem.new, descales
        source = rotated = None
        if self._rotates_q:
            source = view(q)
            q = rotated = q.new_empty(q.shape, dtype=self._q_dtype)
        if (launch := self._launch) is None:  # packed queries have no RoPE and no new keys, so they are as one sequence
            launch, sizes = self._kernel[(_blocks(q),)], sizes._replace(q_len=q.shape[1])
        cos, sin, origins = (x if x is None else x.contiguous() for x in problem.rotary or Rotary())
        _, hadamard, centre, _ = problem.encoding or (None, None, None, None)
        rotations = Rotations(cos, sin, None if cos is None else cos.shape[0] - 1, origins, hadamard, self._gain)
        k, v, centre = (view(new.k), view(new.v), centre) if new else (None, None, None)
        launch(source, rotated, k, v, cache, lengths, k_descale, v_descale, centre, rotations, *sizes)
        return q


def _blocks(x: Tensor) -> int:
    return cdiv(x.shape[1] * x.shape[2], BLOCK_ROWS.value)


class _Attend:
    """The attention kernel and, if sequences may be split, the combine kernel."""

    def __init__(
        self,
        problem: Problem,
        shape: DecodeShape,
        tiling: Tiling,
        hopper: bool,
        alignment: int,
        leaves_long: bool,
        follows: str,
        turns_q: bool,
    ) -> None:
        assert problem.cache
        options, out, v_dim = problem.options, problem.out, problem.v_dim
        row_mask = shape.q_len > 1 and problem.is_masked
        starts_late = problem.has_left_edge or problem.cache.cache_leftpad is not None
        pairs = problem.k.dtype == E4M3 and alignment > 1 and all(map(_has_pairs, (problem.k, problem.v)))
        softcap = options.softcap > 0
        self._turns_back = bool(problem.format and problem.encoding and problem.encoding.hadamard is not None)
        gain = rotation.gain(shape.head_dim, iterations=self._turns_back)
        features = row_mask, starts_late, softcap, pairs, gain, options.attention_chunk, leaves_long, follows
        chosen = _kernels(shape, tiling, v_dim, hopper, *features, turns_q and self._turns_back)
        self._attend, self._workspace = chosen.attend[chosen.attend_grid], chosen.workspace
        self._combine = chosen.combine[chosen.combine_grid] if tiling.workers > 1 else None
        self._scalars = options.softmax_scale, options.softcap
        self._needs_centre = problem.encoding is not None and (softcap or problem.needs_true_logits)
        self._writes_out = out is not None and out.is_contiguous()
        self._out_dtype, self._wants_lse, self._packs_q = problem.out_dtype, options.return_softmax_lse, problem.packs_q
        self._has_gaps = problem.has_gaps
        self._is_like_q = out is None and shape.element_size == 2 and v_dim == shape.head_dim and _is_dense(problem.q)

    def allocate(self, problem: Problem, q: Tensor) -> Results:
        if self._is_like_q:  # the quickest way
            out = torch.empty_like(q)
        else:
            out = problem.out if self._writes_out else q.new_empty(problem.out_shape, dtype=self._out_dtype)
        lse = q.new_empty(problem.lse_shape, dtype=torch.float32) if self._wants_lse else None
        return unowned.cleared(out, lse) if self._has_gaps else (out, lse)

    def run(
        self, problem: Problem, q: Tensor, cache: Cache, lengths: Lengths, descales: Any, sizes: Sizes, into: Results
    ) -> None:
        partials = None if self._combine is None else q.new_empty(self._workspace, dtype=torch.float32)
        centre = problem.encoding.centre if self._needs_centre and problem.encoding else None
        hadamard = problem.encoding.hadamard if self._turns_back and problem.encoding else None
        results, sinks = _named(Destinations, (*into, partials)), contiguous(problem.sinks)
        source = View(q, 0, *q.stride()[1:]) if self._packs_q else View(q, *q.stride())
        self._attend(source, cache, lengths, *descales, centre, hadamard, sinks, results, *self._scalars, *sizes)
        if self._combine is not None:
            self._combine(lengths, results, *sizes)


def _is_dense(q: Tensor) -> bool:
    _, tokens, heads, dim = q.shape
    return q.stride() == (tokens * heads * dim, heads * dim, dim, 1)


def _has_pairs(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.data_ptr() % 2 == 0


class _Kernels(NamedTuple):
    attend: Kernel
    attend_grid: tuple[int]
    combine: Kernel
    combine_grid: tuple[int, int]
    workspace: int
    """The floats of `Destinations.partials`."""


@functools.lru_cache(maxsize=4096)
def _kernels(
    shape: DecodeShape,
    tiling: Tiling,
    v_dim: int,
    hopper: bool,
    row_mask: bool,
    starts_late: bool,
    softcap: bool,
    pairs: bool,
    gain: float,
    chunk: int,
    leaves_long: bool,
    follows: str,
    turns_q: bool,
) -> _Kernels:
    row_blocks = cdiv(shape.q_len * tiling.pack, tiling.block_q)
    spec = DecodeSpec(
        hopper=hopper,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        v_dim=v_dim,
        pack=tiling.pack,
        block_q=tiling.block_q,
        block_k=tiling.block_k,
        block_d=tiling.block_d,
        tall=row_blocks > 1,
        row_mask=row_mask,
        starts_late=starts_late,
        softcap=softcap,
        pairs=pairs,
        split=tiling.workers > 1,
        batch_block=tiling.batch_block,
        chunk=chunk,
        leaves_long=leaves_long,
        follows=follows,
        format=shape.format,
        gain=gain,
        sums_late=shape.element_size == 1 and tiling.block_q < (min(32, 16 * tiling.warps) if shape.format else 64),
        stages=tiling.prefetch,
        turns_q=turns_q,
    )
    # Triton keeps one buffer fewer than it has stages.
    stages = tiling.prefetch + 1
    function = attend_to_codes_kernel if shape.keys_are_rows else attend_kernel
    options = {"num_warps": tiling.warps, "num_stages": stages, "maxnreg": tiling.registers}
    attend = kernel(function, spec, launch_pdl=hopper, **options)
    workers = tiling.workers * (1 if tiling.persistent else shape.batch)

    rows, jobs = shape.q_len * shape.heads, min(shape.batch, workers - 1)
    block_rows, parts, block_dims, warps = combine_tile(shape, tiling, jobs)
    schedule = tiling.block_k, tiling.batch_block, chunk, leaves_long
    merging = CombineSpec(hopper, shape.heads, v_dim, *schedule, block_rows, parts, block_dims, tiling.fills_sm)
    return _Kernels(
        attend=attend,
        attend_grid=(workers * (shape.heads // tiling.pack) * row_blocks,),
        combine=kernel(combine_kernel, merging, launch_pdl=hopper, num_stages=1, num_warps=warps),
        combine_grid=(jobs * rows // block_rows, cdiv(v_dim, block_dims)),
        workspace=(workers + (shape.batch if tiling.persistent else 0)) * rows * (v_dim + 1),
    )
