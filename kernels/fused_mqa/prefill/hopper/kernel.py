"""The Hopper prefill kernel: sets up shared memory and gives each warp its role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fused_mqa.common.padding_rows import OutRows
from fused_mqa.common.scores import Scores
from fused_mqa.common.sequences import SIZES, Batch, Tables
from fused_mqa.common.tensors import View
from fused_mqa.formats.operands import Fp8Factors
from fused_mqa.prefill.hopper import fp8, scheduler
from fused_mqa.prefill.hopper.arguments import Outputs, Rings, Sources
from fused_mqa.prefill.hopper.consumer import consume
from fused_mqa.prefill.hopper.fp8 import Scales
from fused_mqa.prefill.hopper.producer import produce
from fused_mqa.prefill.hopper.scheduler import Schedule, Shape
from fused_mqa.prefill.hopper.tiling import PrefillSpec
from fused_mqa.prefill.hopper.widener import widen
from fused_mqa.sm90 import boxes, ptx
from fused_mqa.sm90.boxes import Boxes
from fused_mqa.sm90.pipeline import Ring, make_ring

# An SM has 512 registers for each thread of a warpgroup; the producer's warp counts as a whole warpgroup.
# These are the registers per thread at launch, for one to three consumers. The producer then hands most of its over.
# ptxas holds each instruction to this number, and a product of 256 columns needs 158.
_REGISTERS = {1: 160, 2: 168, 3: 128}

_SIZES = [*SIZES, "heads", "group", "left", "right", "tile_count", "section", "k_slots", "stride_table", "last_page"]
_STRIDES = [f"{tensor}_stride_{axis}" for tensor in ("q", "k", "v", "out") for axis in ("batch", "row")] + [
    "q_stride_head",
    "out_stride_head",
]


def registers(spec: PrefillSpec) -> int:
    return _REGISTERS[3 if spec.warpgroups + spec.wideners == 3 else spec.warpgroups]


@gluon.jit
def _tail(ring: Ring, spec: gl.constexpr) -> Ring:
    shape: gl.constexpr = ring.buffers.shape
    return Ring(boxes.matrices(shape[0], shape[1], spec.tail, ring.buffers.dtype), ring.full, ring.free)


@gluon.jit
def _e4m3_ring(free: gl.constexpr, spec: gl.constexpr) -> Ring:
    return make_ring(boxes.matrices(spec.e4m3_stages, spec.block_k, spec.dim, gl.float8e4nv), free, 1)


@gluon.jit(do_not_specialize=_SIZES + _STRIDES)
def prefill_kernel(
    q: tma.tensor_descriptor,
    q_stride_batch: gl.tensor,
    q_stride_row: gl.tensor,
    q_stride_head: gl.tensor,
    k: tma.tensor_descriptor,
    k_stride_batch: gl.tensor,
    k_stride_row: gl.tensor,
    v: tma.tensor_descriptor,
    v_stride_batch: gl.tensor,
    v_stride_row: gl.tensor,
    out: tma.tensor_descriptor,
    out_stride_batch: gl.tensor,
    out_stride_row: gl.tensor,
    out_stride_head: gl.tensor,
    lse: gl.tensor,
    out_rows: OutRows,
    tables: Tables,
    factors: Fp8Factors,
    counter: gl.tensor,
    worklist: gl.tensor,
    partials: gl.tensor,
    page_table: gl.tensor,
    stride_table: gl.tensor,
    last_page: gl.tensor,
    scores: Scores,
    count: gl.tensor,
    q_rows: gl.tensor,
    k_rows: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    tile_count: gl.tensor,
    section: gl.tensor,
    k_slots: gl.tensor,
    spec: gl.constexpr,
) -> None:
    """Where `spec.gathers`, q and out are pointers instead of descriptors."""
    ptx.declare()
    q_boxes = None if spec.gathers else Boxes(q, q_stride_batch, q_stride_row)
    own_q = View(q if spec.gathers else None, q_stride_batch, q_stride_row, q_stride_head)
    out_strides = out_stride_batch, out_stride_row
    target = View(out, *out_strides, out_stride_head) if spec.gathers else Boxes(out, *out_strides)
    q_buffers = boxes.matrices(spec.warpgroups, 64, spec.dim, q.dtype.element_ty if spec.gathers else q.dtype)
    q_ring = make_ring(q_buffers, scheduler.MAILBOX_SLOTS, 1)
    first: gl.constexpr = scheduler.MAILBOX_SLOTS + spec.warpgroups
    WIDE: gl.constexpr = gl.bfloat16 if spec.bf16 else gl.float16
    k_buffers = boxes.matrices(spec.stages, spec.block_k, spec.dim, k.dtype if spec.qk8 else WIDE)
    k_ring = make_ring(k_buffers, first, spec.warpgroups)
    v_buffers = (
        boxes.allocate(spec.stages, v) if spec.fp8 else boxes.matrices(spec.stages, spec.block_k, spec.out_dim, WIDE)
    )
    v_ring = make_ring(v_buffers, first + spec.stages, spec.warpgroups)
    q_tail = _tail(q_ring, spec) if spec.tail else None
    k_tail = _tail(k_ring, spec) if spec.tail else None
    rings = Rings(scheduler.make_mailbox(spec), q_ring, k_ring, v_ring, q_tail, k_tail)
    staging = boxes.matrices(spec.warpgroups, 64, spec.out_columns, WIDE)
    if spec.e4m3_stages:  # the producer fills these in place of K's and V's
        last: gl.constexpr = first + 2 * spec.stages
        stored = Rings(
            rings.mailbox, q_ring, _e4m3_ring(last, spec), _e4m3_ring(last + spec.e4m3_stages, spec), None, None
        )
    outputs = Outputs(target, staging, lse, q_rows, partials)
    rotation = fp8.make_rotation(factors.rotation, spec.dim) if spec.rotates_q else None
    ones = fp8.make_ones(spec.block_k) if spec.fp8 else None
    scales = Scales(
        factors.q_scale,
        factors.q_shift,
        factors.k_scale,
        factors.v_scale,
        factors.qk_scale,
        factors.period,
        rotation,
        ones,
    )
    shape = Shape(heads, group, left, right)
    k_boxes, v_boxes = Boxes(k, k_stride_batch, k_stride_row), Boxes(v, v_stride_batch, v_stride_row)
    sources = Sources(q_boxes, k_boxes, v_boxes, page_table, stride_table, last_page)
    batch, schedule = Batch(tables, count, q_rows, k_rows), Schedule(tile_count, section, worklist, k_slots)
    fence_async_shared()

    if spec.wideners == 2:
        gl.warp_specialize(
            [
                (consume, (rings, shape, scores, outputs, scales, own_q, 0, spec)),
                (widen, (stored, rings, True, False)),
                (widen, (stored, rings, False, True)),
                (produce, (sources, stored, batch, shape, schedule, counter, out_rows, lse, spec)),
            ],
            [4, 4, 1],
            [88, 88, 96],
        )
    elif spec.wideners and spec.warpgroups == 1:
        gl.warp_specialize(
            [
                (consume, (rings, shape, scores, outputs, scales, own_q, 0, spec)),
                (widen, (stored, rings, True, True)),
                (produce, (sources, stored, batch, shape, schedule, counter, out_rows, lse, spec)),
            ],
            [4, 1],
            [120, 120],
        )
    elif spec.wideners:
        gl.warp_specialize(
            [
                (consume, (rings, shape, scores, outputs, scales, own_q, 0, spec)),
                (consume, (rings, shape, scores, outputs, scales, own_q, 1, spec)),
                (widen, (stored, rings, True, True)),
                (produce, (sources, stored, batch, shape, schedule, counter, out_rows, lse, spec)),
            ],
            [4, 4, 1],
            [192, 72, 56],
        )
    elif spec.warpgroups == 1:
        gl.warp_specialize(
            [
                (consume, (rings, shape, scores, outputs, scales, own_q, 0, spec)),
                (produce, (sources, rings, batch, shape, schedule, counter, out_rows, lse, spec)),
            ],
            [1],
            [80],
        )
    elif spec.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (rings, shape, scores, outputs, scales, own_q, 0, spec)),
                (consume, (rings, shape, scores, outputs, scales, own_q, 1, spec)),
                (produce, (sources, rings, batch, shape, schedule, counter, out_rows, lse, spec)),
            ],
            [4, 1],
            [240, 24] if spec.fp8 else [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (rings, shape, scores, outputs, scales, own_q, 0, spec)),
                (consume, (rings, shape, scores, outputs, scales, own_q, 1, spec)),
                (consume, (rings, shape, scores, outputs, scales, own_q, 2, spec)),
                (produce, (sources, rings, batch, shape, schedule, counter, out_rows, lse, spec)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
