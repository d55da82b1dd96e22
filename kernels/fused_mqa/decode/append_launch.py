"""The stages around a call's attention: writing its new tokens into the cache, and advancing a `KVCache`'s lengths."""

import torch
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, Rotary
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import kernel
from fused_mqa.common.stages import Stage, Work
from fused_mqa.common.tensors import view
from fused_mqa.config import padded_dim
from fused_mqa.decode.advance import SEQUENCES, advance_kernel
from fused_mqa.decode.append import BLOCK_ROWS, append_kernel
from fused_mqa.decode.arguments import AppendSpec, Centres, Rotations
from fused_mqa.decode.cache_arguments import CacheArguments
from fused_mqa.decode.first_tokens import centre_kernel
from fused_mqa.formats import centre, rotation
from fused_mqa.formats.cache import codes_of

_SHORT_APPEND = 32  # up to so many tokens, the append kernel chooses any new centres itself


def append_stages(problem: Problem, hopper: bool, arguments: CacheArguments, for_decode: bool = False) -> list[Stage]:
    """Only the decode kernel reads rotated keys, so for any other q gets RoPE alone."""
    hadamard_q = for_decode and problem.encoding is not None and problem.encoding.hadamard is not None
    rotates_q = problem.q is not None and (problem.rotary is not None or hadamard_q)
    blocks = (_blocks(problem.q) if rotates_q else 0) + (_blocks(problem.new.k) if problem.new else 0)
    programs = blocks and blocks * problem.sequences
    return [Stage("append", _Append(problem, hopper, arguments, rotates_q, for_decode, programs))] if programs else []


def needs_spoiling(problem: Problem) -> bool:
    """Whether tokens may be lost in a call that has no lengths to advance. See `results.finish`."""
    assert problem.cache
    may_lose = problem.cache.is_lost is not None if problem.new is None else problem.new.overflowed is None
    return problem.q is not None and may_lose


def advance_stages(problem: Problem, hopper: bool, arguments: CacheArguments, is_spoilt: bool = False) -> list[Stage]:
    """`is_spoilt` says that the attention kernel does what `needs_spoiling` asks."""
    advances = problem.new is not None and problem.new.overflowed is not None
    if not advances and (is_spoilt or not needs_spoiling(problem)):
        return []
    launch = kernel(advance_kernel, hopper, launch_pdl=hopper)[(cdiv(problem.sequences, SEQUENCES.value),)]
    widths = (0, 0) if problem.q is None else (problem.heads, problem.v_dim)

    def advance(work: Work) -> None:
        given = work if work.given.new else Work(work.given, None, None)  # the stages before have changed its problem
        _, lengths, _, (batch, _, q_rows, capacity, cached, new, *_) = arguments(given)
        overflowed = work.given.new.overflowed if work.given.new else None
        out = None if work.out is None else view(work.out)
        launch(lengths, overflowed, out, work.lse, batch, q_rows, capacity, cached, new, *widths)

    return [Stage("advance", advance)]


class _Append:
    """Writes k and v, if any, into the cache, and leaves q as the attention kernel should see it."""

    def __init__(
        self, problem: Problem, hopper: bool, arguments: CacheArguments, rotates_q: bool, for_decode: bool,
        programs: int,
    ) -> None:  # fmt: skip
        rotary, head_dim, (k_code, v_code) = problem.rotary, problem.head_dim, codes_of(problem.format)
        centres_keys = problem.encoding is not None and problem.new is not None
        is_short = problem.new is not None and problem.new.k.shape[1] <= _SHORT_APPEND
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
            hadamard_q=for_decode,
            k_code=k_code,
            v_code=v_code,
            sample=centre.sample_size(problem) if centres_keys else 0,
            chooses_centres=centres_keys and is_short,
        )
        options = {"launch_pdl": hopper, "num_warps": 8 if problem.encoding and head_dim > 128 else 4}
        self._choose = None
        if centres_keys and not is_short:
            self._choose = kernel(centre_kernel, spec, **options)[(problem.sequences * problem.kv_heads,)]
        self._kernel = kernel(append_kernel, spec, **options)
        self._launch = None if problem.packs_q else self._kernel[(programs,)]
        self._gain = rotation.gain(head_dim, iterations=1) if problem.encoding else 1.0
        self._arguments, self._rotates_q = arguments, rotates_q
        # Over a cache of under 16 bits the decode kernel rounds q itself, after scaling each row.
        is_narrow = problem.k.dtype == E4M3 or (for_decode and problem.format is not None)
        self._q_dtype = torch.float32 if is_narrow else problem.lead.dtype

    def __call__(self, work: Work) -> None:
        problem, (cache, lengths, (_, k_descale, v_descale), sizes) = work.problem, self._arguments(work)
        q, new = work.q, problem.new
        source = rotated = None
        if self._rotates_q:
            source = view(q)
            work.q = rotated = q.new_empty(q.shape, dtype=self._q_dtype)
        if (launch := self._launch) is None:  # packed queries have no RoPE and no new keys, so they are as one sequence
            launch, sizes = self._kernel[(_blocks(q),)], sizes._replace(q_len=q.shape[1])
        cos, sin, origins = (x if x is None else x.contiguous() for x in problem.rotary or Rotary())
        hadamard = problem.encoding and problem.encoding.hadamard
        rotations = Rotations(cos, sin, None if cos is None else cos.shape[0] - 1, origins, hadamard, self._gain)
        k, v = (view(new.k), view(new.v)) if new else (None, None)
        centres = Centres(*problem.encoding[2:]) if new and problem.encoding else None
        if self._choose:
            self._choose(k, cache, lengths, centres, rotations, *sizes)
        launch(source, rotated, k, v, cache, lengths, k_descale, v_descale, centres, rotations, *sizes)


def _blocks(x: Tensor) -> int:
    return cdiv(x.shape[1] * x.shape[2], BLOCK_ROWS.value)
