"""The Hopper backward kernel: gives each warp its role. A thread block takes `jobs` until none is left."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fused_mqa.backward.hopper.adder import add
from fused_mqa.backward.hopper.buffers import allocate
from fused_mqa.backward.hopper.consumer import consume
from fused_mqa.backward.hopper.jobs import Schedule
from fused_mqa.backward.hopper.producer import Sources, produce
from fused_mqa.backward.hopper.weights import Logits
from fused_mqa.backward.hopper.wide import wide_blocks
from fused_mqa.call.features import Mask
from fused_mqa.common import rows
from fused_mqa.common.scores import Scores
from fused_mqa.common.sequences import Batch, Tables
from fused_mqa.sm90.boxes import Boxes

REGISTERS = 168  # of each thread at launch: an SM has 512 for three warpgroups, of which the lone warps make one

_SIZES = [*rows.SIZES, "group", "left", "right", "q_slots", "k_slots", "section", "per_sum"]
_STRIDES = [f"{tensor}_stride_{axis}" for tensor in ("q", "k", "v", "d_out") for axis in ("batch", "row")]


@dataclass(frozen=True)
class BackwardSpec:
    wide: bool
    """Over head_dim 128 there are no roles: see `wide`."""
    ordered: bool
    mask: Mask


@gluon.jit(do_not_specialize=_SIZES + _STRIDES)
def backward_kernel(
    q: tma.tensor_descriptor, q_stride_batch: gl.tensor, q_stride_row: gl.tensor,
    k: tma.tensor_descriptor, k_stride_batch: gl.tensor, k_stride_row: gl.tensor,
    v: tma.tensor_descriptor, v_stride_batch: gl.tensor, v_stride_row: gl.tensor,
    d_out: tma.tensor_descriptor, d_out_stride_batch: gl.tensor, d_out_stride_row: gl.tensor,
    stats: tma.tensor_descriptor, q_sums: gl.tensor, k_sums: gl.tensor, v_sums: gl.tensor, tickets: gl.tensor,
    turns: gl.tensor, tables: Tables, scores: Scores, gain: gl.tensor, count: gl.tensor,
    q_rows: gl.tensor, k_rows: gl.tensor, heads: gl.tensor, group: gl.tensor, left: gl.tensor, right: gl.tensor,
    q_slots: gl.tensor, k_slots: gl.tensor, section: gl.tensor, per_sum: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """`tickets` and `turns` start as zeros."""
    sources = Sources(
        Boxes(q, q_stride_batch, q_stride_row), Boxes(k, k_stride_batch, k_stride_row),
        Boxes(v, v_stride_batch, v_stride_row), Boxes(d_out, d_out_stride_batch, d_out_stride_row), stats,
    )  # fmt: skip
    batch, logits = Batch(tables, count, q_rows, k_rows), Logits(scores, left, right)
    schedule = Schedule(heads, section, q_slots, k_slots, per_sum)
    if spec.wide:
        wide_blocks(sources, batch, schedule, logits, group, gain, q_sums, k_sums, v_sums, spec)
    else:
        buffers = allocate(q, stats)
        fence_async_shared()
        gl.warp_specialize(
            [
                (consume, (buffers, logits, gain, k_sums, v_sums, 0, spec)),
                (consume, (buffers, logits, gain, k_sums, v_sums, 1, spec)),
                (produce, (sources, buffers, batch, schedule, logits, group, tickets, spec)),
                (add, (buffers, q_sums, turns, 0, spec)),
                (add, (buffers, q_sums, turns, 1, spec)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
