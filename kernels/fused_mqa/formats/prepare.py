"""Makes 8-bit operands of 16-bit Q and K, and in FP8 of V, by launching the kernels of `passes`."""

from functools import partial
from typing import Any

import torch

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.common import devices, rows
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import kernel
from fused_mqa.common.recording import fetched
from fused_mqa.common.scores import scores_of
from fused_mqa.common.sequences import tables_of
from fused_mqa.common.tensors import stored, strided
from fused_mqa.formats import codes, rotation
from fused_mqa.formats.operands import Fp8Factors, Operands, new_blocks, programs_for
from fused_mqa.formats.passes import HELD_DIM, PARTS, round_kv_kernel, round_q_kernel, survey_kernel

_QUERIES = 64
_MOST_HEADS = 8  # of Q, in one program


def prepare(problem: Problem, *, round_q: bool) -> Operands:
    """Without `round_q`, Q stays as it is and the attention kernel gets the rotation."""
    q, options, new = problem.q, problem.options, problem.q.new_empty
    sequences, kv_heads = problem.sequences, problem.kv_heads
    head_dim, v_dim, dim = problem.head_dim, problem.v_dim, problem.tile_dim
    matrix = fetched(q, partial(rotation.matrix, head_dim, options.seed, options.iterations, q.dtype, q.device))
    kv, shared = stored(problem, problem.k, problem.v), _shared(problem, matrix, kv_heads)

    k_mean = new((sequences, kv_heads, dim), dtype=torch.float32)
    v_largest = new((sequences, kv_heads, PARTS.value), dtype=torch.float32) if options.fp8 else None
    # Smoothing shifts a row's products by a constant, which only linear scores ignore.
    survey = kernel(survey_kernel, problem.has_linear_scores, head_dim, v_dim, dim, num_warps=8)
    survey[sequences * kv_heads, PARTS.value * options.fp8 + 1](*kv, k_mean, v_largest, *shared)
    k, v, k_scale, v_scale = new_blocks(problem, torch.int8 if options.qk_int8 else E4M3)
    loops = problem.cache is not None
    registers = 128 if loops and dim <= HELD_DIM.value else None  # so that an SM still holds two programs
    round_kv = kernel(round_kv_kernel, codes.BLOCK, head_dim, v_dim, dim, loops, num_warps=8, maxnreg=registers)
    grid = programs_for(problem, k.shape[0]), 1 + options.fp8
    round_kv[grid](*kv, k, v, k_scale, v_scale, k_mean, v_largest, *shared, k.shape[0])

    factors = Fp8Factors(None, None, k_scale, v_scale, matrix)
    gain, v = rotation.gain(head_dim, options.iterations) ** 2, v.transpose(1, 2) if options.fp8 else problem.v
    operands = Operands(q, k.transpose(1, 2), v, scores_of(problem, gain), factors)
    return with_rounded_q(problem, operands, k_mean, gain) if round_q else operands


def with_rounded_q(problem: Problem, operands: Operands, k_mean: torch.Tensor | None, gain: float) -> Operands:
    """Does what `operands` leave to the attention kernel. `k_mean` is what smoothing took off the keys, if anything."""
    new, heads, dim = problem.q.new_empty, problem.heads, problem.tile_dim
    q, q_scale = new((*problem.q.shape[:3], dim), dtype=operands.k.dtype), new(problem.lse_shape, dtype=torch.float32)
    q_shift = torch.empty_like(q_scale) if problem.needs_true_logits and k_mean is not None else None
    slots, most = problem.q_slots(_QUERIES), _MOST_HEADS if dim <= HELD_DIM.value else 1
    each = min(cdiv(slots * heads, 2 * devices.limits(q.device).sms), most)  # an SM holds two programs
    kernel(round_q_kernel, _QUERIES, problem.head_dim, dim, not problem.options.fp8)[(slots * cdiv(heads, each),)](
        *(strided(problem.q), strided(q), q_scale, q_shift, k_mean),
        *_shared(problem, operands.factors.rotation, heads),
        *(problem.group, each, problem.options.softmax_scale * gain),
    )
    return operands._replace(q=q, factors=operands.factors._replace(q_scale=q_scale, q_shift=q_shift, rotation=None))


def _shared(problem: Problem, matrix: torch.Tensor, heads: int) -> tuple[Any, ...]:
    """What each pass takes after its tensors, from `matrix` to `limit`."""
    rope = rows.rope_of(problem)
    return matrix, rope, tables_of(problem), *problem.sizes, heads, 1 if rope.cos is None else rope.cos.shape[0]
