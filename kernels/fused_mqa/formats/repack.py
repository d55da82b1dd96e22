"""Makes FP8 operands of a caller's own e4m3 tensors. Their bytes are only moved, so nothing is rounded again."""

from functools import partial

import torch
import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, Descales
from fused_mqa.common import rows, sequences
from fused_mqa.common.launcher import kernel
from fused_mqa.common.recording import fetched
from fused_mqa.common.scores import scores_of
from fused_mqa.common.sequences import Batch, Span, Tables, tables_of
from fused_mqa.common.tensors import Descale, View, descale, load_descale, row_starts, stored
from fused_mqa.formats import codes, rotation
from fused_mqa.formats.operands import Fp8Factors, Operands, new_blocks, programs_for
from fused_mqa.formats.passes import key_order
from fused_mqa.formats.prepare import with_rounded_q


@triton.jit
def _bytes(x: View, span: Span, token: tl.tensor, head: tl.tensor, column: tl.tensor, width: tl.constexpr) -> tl.tensor:
    pointers = row_starts(x, span, token, head).to(tl.pointer_type(tl.int8)) + column
    return tl.load(pointers, mask=(token < span.length)[:, None] & (column < width), other=0)


@triton.jit(do_not_specialize=[*rows.SIZES, "slots"])
def repack_kernel(
    k: View, v: View, k_out: tl.tensor, v_out: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor,
    q_descale: Descale, k_descale: Descale, v_descale: Descale, tables: Tables, count: tl.tensor, q_rows: tl.tensor,
    k_rows: tl.tensor, heads: tl.tensor, slots: tl.tensor, size: tl.constexpr, head_dim: tl.constexpr,
    v_dim: tl.constexpr, dim: tl.constexpr,
) -> None:  # fmt: skip
    """A job is one block of one head. Q's descale is the same for all queries that see the block, so it joins K's."""
    batch, jobs = Batch(tables, count, q_rows, k_rows), sequences.count_slots(tables.cu_k, k_rows, count, size) * heads
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), num_stages=1, disable_licm=True):
        slot, head = tl.cast(job // heads, tl.int32), tl.cast(job % heads, tl.int32)
        sequence, span, first, _ = rows.piece(batch, slot, size, False)
        start, place, column = tl.cast(job, tl.int64) * (size * dim), tl.arange(0, size), tl.arange(0, dim)[None, :]
        keys = _bytes(k, span, first + place, head, column, head_dim)
        values = _bytes(v, span, first + key_order(size), head, column, v_dim)
        tl.store(k_out.to(tl.pointer_type(tl.int8)) + start + place[:, None] * dim + column, keys)
        tl.store(v_out.to(tl.pointer_type(tl.int8)) + start + column * size + place[:, None], values)
        scale = load_descale(q_descale, sequence, head) * load_descale(k_descale, sequence, head)
        tl.store(k_scale + head * slots + slot, scale)
        if first == 0:
            tl.store(v_scale + sequence.to(tl.int64) * heads + head, load_descale(v_descale, sequence, head))


def repack(problem: Problem, *, round_q: bool) -> Operands:
    """A Q in 16 bits is rounded as `prepare` would, but not rotated, since K is not."""
    q, head_dim, dim, kv_heads = problem.q, problem.head_dim, problem.tile_dim, problem.kv_heads
    k, v, k_scale, v_scale = new_blocks(problem, E4M3)
    launch = kernel(repack_kernel, codes.BLOCK, head_dim, problem.v_dim, dim, num_warps=8)[
        (programs_for(problem, k.shape[0]),)
    ]
    tensors = *stored(problem, problem.k, problem.v), k, v, k_scale, v_scale
    launch(
        *tensors,
        *map(descale, problem.descales or Descales()),
        tables_of(problem),
        *problem.sizes,
        kv_heads,
        k.shape[0],
    )
    operands = Operands(q, k.transpose(1, 2), v.transpose(1, 2), scores_of(problem))
    if q.dtype != E4M3:
        identity = fetched(q, partial(rotation.matrix, head_dim, 0, 0, q.dtype, q.device))
        operands = operands._replace(factors=Fp8Factors(None, None, k_scale, v_scale, identity))
        return with_rounded_q(problem, operands, None, 1.0) if round_q else operands
    if head_dim < dim:
        q = torch.nn.functional.pad(q.view(torch.uint8), (0, dim - head_dim)).contiguous().view(E4M3)
    q_scale = q.new_ones(problem.lse_shape, dtype=torch.float32)
    return operands._replace(q=q, factors=Fp8Factors(q_scale, None, k_scale, v_scale))
