"""A warpgroup's two matrix products, Q x K and P x V, each started and finished apart so that work fits between."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fused_mqa.common.mask import hide, highest_key, lowest_key
from fused_mqa.common.scores import Scores, factored_logits
from fused_mqa.formats import codes
from fused_mqa.prefill.hopper import softmax
from fused_mqa.prefill.hopper.arguments import Rings
from fused_mqa.prefill.hopper.fp8 import Scales
from fused_mqa.prefill.hopper.scheduler import Shape
from fused_mqa.prefill.hopper.softmax import Sums
from fused_mqa.sm90 import pipeline, ptx


class Queries(NamedTuple):
    """A warpgroup's 64 rows of one tile."""

    q: gl.shared_memory_descriptor
    tail: gl.shared_memory_descriptor
    """Read only with `spec.tail`."""
    scale: gl.tensor
    """That of the `Scores`. In 8 bits, one for each row."""
    diagonal: gl.tensor
    """The key on the first row's diagonal."""
    phase: gl.tensor
    """The rows of that row's token that lie before it."""
    k_len: gl.tensor
    k_scales: gl.tensor
    """In 8 bits, the index of the first block's scale."""


@gluon.jit
def wait_turn(warpgroup: gl.constexpr, spec: gl.constexpr) -> None:
    if spec.pingpong:
        ptx.wait_turn(warpgroup)


@gluon.jit
def pass_turn(warpgroup: gl.constexpr, spec: gl.constexpr) -> None:
    if spec.pingpong:
        ptx.give_turn((warpgroup + 1) % spec.warpgroups)


@gluon.jit
def key_scale(queries: Queries, block: gl.tensor, scales: Scales, spec: gl.constexpr) -> gl.tensor:
    prepared = block // (codes.BLOCK // spec.block_k)
    return gl.load(scales.k + (queries.k_scales + prepared).to(gl.uint32)) if spec.qk8 else 1.0


@gluon.jit
def start_scores(
    queries: Queries, k: gl.shared_memory_descriptor, rings: Rings, kv_index: gl.tensor, old_weights: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The scores overwrite `old_weights`. Left to itself, ptxas would give each their own registers."""
    unused = old_weights
    if spec.fp8:
        layout: gl.constexpr = softmax.mma_layout(spec.block_k, True)
        unused = gl.zeros([64, spec.block_k], gl.int32 if k.dtype.is_int() else gl.float32, layout)
    elif spec.qk8:
        unused = old_weights.to(gl.int32, bitcast=True)
    pending = warpgroup_mma(queries.q, k.permute((1, 0)), unused, use_acc=False, is_async=True)
    if spec.tail:
        k_tail = pipeline.peek(rings.k_tail, kv_index)
        pending = warpgroup_mma(queries.tail, k_tail.permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def finish_scores(
    pending: gl.tensor, scale: gl.tensor, scores: Scores, spec: gl.constexpr, before_values: gl.constexpr = False
) -> tuple[gl.tensor, gl.tensor]:
    """Returns a block's scores, and the factor that makes logits of them. A later P x V may stay in flight."""
    in_flight: gl.constexpr = before_values * (2 if spec.fp8 else 1)
    products = warpgroup_mma_wait(in_flight, deps=[pending]).to(gl.float32)
    return factored_logits(products, scale, scores, hardware=True)


@gluon.jit
def mask(logits: gl.tensor, queries: Queries, block: gl.tensor, shape: Shape, spec: gl.constexpr) -> gl.tensor:
    row = gl.arange(0, 64, gl.SliceLayout(1, logits.type.layout))[:, None]
    column = gl.arange(0, spec.block_k, gl.SliceLayout(0, logits.type.layout))[None, :]
    diagonal = queries.diagonal + (row + queries.phase if spec.gathers else row) // spec.packed_heads
    # Bits 1 and 2 of a column come from its lane. Moved to the limit's side, they leave a constant to compare with.
    origin = block * spec.block_k + (column & 6)
    highest = gl.minimum(highest_key(diagonal, shape.right, spec.mask), queries.k_len - 1) - origin
    lowest = lowest_key(diagonal, shape.left, spec.mask) - origin if spec.window else None
    return hide(logits, column & ~6, lowest, highest)


@gluon.jit
def start_values(
    sums: Sums, p: gl.tensor, v: gl.shared_memory_descriptor, scales: Scales, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    if spec.fp8:
        p_again = gl.convert_layout(p, gl.DotOperandLayout(0, sums.total.type.layout, 4), assert_trivial=True)
        out = warpgroup_mma(p, v.permute((1, 0)), sums.out, use_acc=sums.begun, is_async=True)
        total = warpgroup_mma(p_again, scales.ones.permute((1, 0)), sums.total, use_acc=sums.begun, is_async=True)
    else:
        out, total = warpgroup_mma(p, v, sums.out, use_acc=sums.begun, is_async=True), sums.total
    return out, total


@gluon.jit
def finish_values(sums: Sums, pending: gl.tuple, spec: gl.constexpr) -> Sums:
    out, total = pending
    if spec.fp8:
        out, total = warpgroup_mma_wait(0, deps=[out, total])
    else:
        out = warpgroup_mma_wait(0, deps=[out])
    return Sums(sums.reference, out, total, True, sums.kept, sums.kept_total, sums.peak)
