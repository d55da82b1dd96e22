"""Launches the Hopper backward kernel, and makes dQ of its sums."""

import torch
import triton
import triton.language as tl
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fused_mqa.backward.hopper.kernel import backward_kernel
from fused_mqa.backward.preprocess import TILE, shared_arguments
from fused_mqa.call.problem import Problem
from fused_mqa.common import devices, rows
from fused_mqa.common.launcher import kernel
from fused_mqa.common.rows import Strided
from fused_mqa.common.sequences import Batch, Tables, tables_of
from fused_mqa.sm90 import boxes

_L2_SHARE = 0.65


@triton.jit(do_not_specialize=rows.SIZES)
def unpack_kernel(
    sums: tl.tensor,
    d_q: Strided,
    gain: tl.tensor,
    tables: Tables,
    count: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.constexpr,
    dim: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    _, span, first, _ = rows.piece(Batch(tables, count, q_rows, k_rows), slot, TILE, True)
    tile = (head * (tl.num_programs(0) // heads) + slot).to(tl.int64)
    x = (tl.load(sums + tile * (TILE * dim) + tl.arange(0, TILE * dim)) * gain).to(d_q.data.dtype.element_ty)
    # The sums are [8 columns, warp, row, pair of columns, 8 rows, column].
    x = x.reshape(dim // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(TILE, dim)
    token, column = first + tl.arange(0, TILE), tl.arange(0, dim)[None, :]
    tl.store(rows.starts(d_q, span, token, head) + column, x, mask=(token < span.length)[:, None] & (column < head_dim))


def launch(
    problem: Problem,
    d_out: torch.Tensor,
    stats: torch.Tensor,
    d_q: torch.Tensor | None,
    d_k: torch.Tensor,
    d_v: torch.Tensor,
) -> None:
    """See `backward_kernel` for `d_k` and `d_v`."""
    dim, slots = problem.tile_dim, stats.shape[1]
    keys = 128 if dim <= 128 else 64
    sums = None if d_q is None else stats.new_zeros(problem.heads * slots, TILE.value * dim)
    heads, softcap = problem.heads, problem.options.softcap > 0
    q_box, k_box = (boxes.template(problem.q.dtype, size, 1, dim) for size in (TILE.value, keys))
    constants = problem.head_dim, problem.v_dim, softcap, problem.options.attention_chunk
    kernel(backward_kernel, *constants, num_warps=8)[(problem.k_slots(keys) * heads,)](
        *boxes.describe(problem.q, q_box),
        *boxes.describe(problem.k, k_box),
        *boxes.describe(problem.v, k_box),
        *boxes.describe(d_out, q_box),
        TensorDescriptor.from_tensor(stats.flatten(), [TILE.value], NVMMASharedLayout(0, 32, rank=1)),
        sums,
        rows.strided(d_k),
        rows.strided(d_v),
        *shared_arguments(problem),
        _section(problem),
    )
    if d_q is not None:
        unpack = kernel(unpack_kernel, problem.head_dim, dim)[(slots * heads,)]
        unpack(sums, rows.strided(d_q), problem.options.softmax_scale, tables_of(problem), *problem.sizes, heads)


def _section(problem: Problem) -> int:
    """The heads whose Q, dO and float32 sums stay in the L2 together. It divides the number of heads."""
    fitting = _L2_SHARE * devices.limits(problem.q.device).l2_bytes / (max(problem.max_q, 1) * problem.tile_dim * 8)
    return max(n for n in range(1, problem.heads + 1) if problem.heads % n == 0 and n <= max(fitting, 1))
