"""What a prefill kernel reads."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.common import devices
from fused_mqa.common.scores import Scores
from fused_mqa.common.sequences import opaque, revealed
from fused_mqa.formats import codes

_PROGRAMS_PER_SM = 8


class Fp8Factors(NamedTuple):
    """What makes true values of 8-bit operands. In 16 bits all are None, but for an e4m3 cache's descales."""

    q_scale: Any = None
    """[entry, head, row]."""
    q_shift: Any = None
    """[entry, head, row], for the LSE: what smoothing K took off each of the row's scores."""
    k_scale: Any = None
    """[kv_head, block]."""
    v_scale: Any = None
    """[sequence, kv_head]."""
    rotation: Any = None
    """Given when Q is still in 16 bits, for the kernel to rotate and round."""
    qk_scale: Any = None
    """[sequence, kv_head], in 16 bits."""
    period: Any = None
    """If `v_scale` and `qk_scale` are expanded, after how many elements they repeat. It is `opaque`."""


@triton.jit
def load_factor(factors: tl.tensor, sequence_head: tl.tensor, period: tl.tensor) -> tl.tensor:
    """Of `v_scale` or `qk_scale`."""
    if period is not None:
        sequence_head %= revealed(period)
    return tl.load(factors + sequence_head)


def descale_factors(qk_scale: Tensor | None, v_scale: Tensor | None) -> Fp8Factors:
    """An engine expands one number, or one for each head, over its batch. Those are read where they lie."""
    given = [x for x in (qk_scale, v_scale) if x is not None]
    for strides in ((0, 0), (0, 1)):
        if given and all(x.stride() == strides for x in given):
            return Fp8Factors(v_scale=v_scale, qk_scale=qk_scale, period=opaque(given[0].shape[1] if strides[1] else 1))
    qk_scale, v_scale = (None if x is None else x.contiguous() for x in (qk_scale, v_scale))
    return Fp8Factors(v_scale=v_scale, qk_scale=qk_scale)


class Operands(NamedTuple):
    """In 16 bits, Q, K and V as the caller laid them out. In FP8, what `prepare` or `repack` made of them.

    With int8 scores alone, Q and K are as in FP8, and V is the caller's.
    """

    q: Tensor
    k: Tensor
    """In FP8, [block, key, kv_head, tile_dim], each sequence padded with zeros to whole blocks."""
    v: Tensor
    """In FP8, [block, tile_dim, kv_head, key], since wgmma takes an 8-bit V transposed."""
    scores: Scores
    factors: Fp8Factors = Fp8Factors()


def new_blocks(problem: Problem, k_dtype: torch.dtype) -> tuple[Tensor, Any, Tensor, Any]:
    """Room for K and V in 8 bits, with the heads before the rows, and for their scales. Without FP8, V gets none."""
    rounds_v = problem.options.fp8
    new, blocks, kv_heads, dim = problem.q.new_empty, problem.k_slots(codes.BLOCK), problem.kv_heads, problem.tile_dim
    return (
        new((blocks, kv_heads, codes.BLOCK, dim), dtype=k_dtype),
        new((blocks, kv_heads, dim, codes.BLOCK), dtype=torch.float8_e4m3fn) if rounds_v else None,
        new((kv_heads, blocks), dtype=torch.float32),
        new((problem.sequences, kv_heads), dtype=torch.float32) if rounds_v else None,
    )


def programs_for(problem: Problem, slots: int) -> int:
    """To fill `new_blocks`: one for each block and head, or over a cache no more than keep the GPU busy."""
    jobs = slots * problem.kv_heads
    return jobs if problem.cache is None else min(jobs, _PROGRAMS_PER_SM * devices.limits(problem.q.device).sms)
