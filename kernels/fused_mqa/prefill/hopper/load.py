"""What each request of a step asks of the prefill kernel, before its keys are split."""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_mqa.common import sequences
from fused_mqa.common.mask import highest_key, lowest_key
from fused_mqa.common.sequences import Batch


class Step(NamedTuple):
    batch: Batch
    head_sets: tl.tensor
    kv_heads: tl.tensor
    left: tl.tensor
    right: tl.tensor


class Load(NamedTuple):
    slots: tl.tensor
    """The tiles of one head set. 0 past the last request."""
    tiles: tl.tensor
    rows: tl.tensor
    is_tall: tl.tensor
    """Whether its tiles keep more than one warpgroup busy."""
    most: tl.tensor
    """The blocks of its longest tile."""
    mean: tl.tensor


@triton.jit
def load_of(step: Step, request: tl.tensor, spec: tl.constexpr) -> Load:
    known = tl.minimum(request, step.batch.count - 1)
    q_len, k_len = sequences.queries(step.batch, known).length, sequences.keys(step.batch, known).length
    rows = tl.where(request < step.batch.count, q_len * spec.packed_heads, 0)
    slots, is_tall = tl.cdiv(rows, 64 * spec.warpgroups), (rows > 64) & (spec.warpgroups > 1)
    last, first = _seen(step, k_len - 1, k_len, spec), _seen(step, k_len - q_len, k_len, spec)
    most = tl.where(slots > 0, tl.maximum(first, last), 1.0)
    return Load(slots, slots * step.head_sets, rows * step.head_sets, is_tall, most, (first + last) * 0.5)


@triton.jit
def _seen(step: Step, diagonal: tl.tensor, k_len: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    first = tl.maximum(lowest_key(diagonal, step.left, spec.mask), 0)
    end = tl.minimum(highest_key(diagonal, step.right, spec.mask) + 1, k_len)
    return tl.maximum(tl.cdiv(end, spec.block_k) - first // spec.block_k, 1).to(tl.float32)
