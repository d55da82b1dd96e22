"""Softmax against a reference that stays put, for a warpgroup's 64 rows.

Any reference gives the same result as a row's maximum, as long as no weight overflows. So only an online update looks
for the maximum. A fixed update keeps the reference and reports when a weight may not fit P's type. The block is then
repaired, by scaling its weights and the sums down, or if even the wide weights overflowed, redone as an online
update. In FP8 the reference never exceeds the maximum.

In 16 bits a repair lifts every row's reference to the most that a lane's weights have added up to in one block, which
makes the next repair rare. That is up to five octaves above the maximum, but never above the row's total, which is all
that online updates would promise about underflow.

Weights are float32, or in FP8 e5m2 codes, two to an int32.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.formats.codes import CODES_PER_OCTAVE, MAX_CODE, REFERENCE_CODE
from fused_mqa.sm90 import ptx

_FP16_UNIT = gl.constexpr(2.0**-24)
_EXACT_CODES = gl.constexpr(2047)  # up to here, a float16's bits count its units
# Finite, so that a row with every key masked subtracts no infinity from another.
_NO_LOGIT = gl.constexpr(-3.0e38)


class Sums(NamedTuple):
    """Sums over the blocks so far, in units of 2**reference."""

    reference: gl.tensor
    out: gl.tensor
    total: gl.tensor
    """In 16 bits, a part for each of a row's four lanes. In FP8, the whole in each of eight columns."""
    begun: gl.tensor
    """Until a P x V sets this, what the tensor cores accumulate in holds leftovers; that saves zeroing it."""
    kept: gl.tensor
    """FP8's second level of `out`; or, where that lies in shared memory, whether it holds anything."""
    kept_total: gl.tensor
    peak: gl.tensor
    """In 16 bits, the most that a block has added to each part of `total`."""


@gluon.constexpr_function
def mma_layout(columns: int, in_8_bits: bool) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if in_8_bits else 16])


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value for each row, as a column that combines with `like`."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def initial_state(spec: gl.constexpr) -> tuple[gl.tensor, Sums]:
    """Weights and sums of the right types, for before the first tile."""
    scores = gl.zeros([64, spec.block_k], gl.float32, mma_layout(spec.block_k, spec.qk8))
    weights, added = _weigh(scores, 1.0, 0.0, spec)
    out = gl.zeros([64, spec.out_dim], gl.float32, mma_layout(spec.out_dim, spec.fp8))
    total = gl.zeros([64, 8], gl.float32, mma_layout(8, True)) if spec.fp8 else gl.zeros_like(added)
    return gl.zeros_like(weights), _empty(
        gl.zeros([64], gl.float32, gl.SliceLayout(1, scores.type.layout)), out, total, spec
    )


@gluon.jit
def first_update(old: Sums, logits: gl.tensor, spec: gl.constexpr) -> tuple[gl.tensor, Sums]:
    """Takes the block's maximum as the reference. Returns its weights, and the sums that lack only P x V."""
    reference = gl.maximum(gl.max(logits, axis=1), _NO_LOGIT)
    weights, added = _weigh(logits - reference[:, None], 1.0, 0.0, spec)
    if spec.fp8:  # which has no registers to hold the old output through the epilogue
        sums = _empty(reference, gl.zeros_like(old.out), old.total, spec)
    else:
        sums = _empty(reference, old.out, added, spec)
    return weights, sums


@gluon.jit
def online_update(sums: Sums, logits: gl.tensor, spec: gl.constexpr) -> tuple[gl.tensor, Sums]:
    """The same for a later block, which may raise the reference."""
    reference = gl.maximum(sums.reference, gl.max(logits, axis=1))
    weights, added = _weigh(logits - reference[:, None], 1.0, 0.0, spec)
    return weights, add_row_sums(_raised(sums, reference, gl.exp2(sums.reference - reference), spec), added, spec)


@gluon.jit
def fixed_update(
    scores: gl.tensor, scale: gl.tensor, reference: gl.tensor, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The weights of the logits `scores * scale`, their row sums, and flags for where one may not fit P."""
    weights, added = _weigh(scores, scale, reference[:, None], spec)
    # A sum bounds each of its terms. bf16 could go further, but a key that strong is more exact with a weight of 1.
    too_large = _codes_over(weights, MAX_CODE) if spec.fp8 else added > 65504.0
    return weights, added, too_large


@gluon.jit
def beyond_repair(weights: gl.tensor, added: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    return _codes_over(weights, _EXACT_CODES) if spec.fp8 else added > 2.0**120


@gluon.jit
def repair(sums: Sums, weights: gl.tensor, added: gl.tensor, spec: gl.constexpr) -> tuple[gl.tensor, Sums]:
    """Raises the reference to the largest weight, with codes by whole octaves, and counts the weights."""
    if spec.fp8:
        pairs = gl.reduce(weights, 1, ptx.max_halves)
        octaves = gl.maximum(gl.maximum(pairs & 0xFFFF, pairs >> 16) - REFERENCE_CODE, 0) // CODES_PER_OCTAVE
        weights = ptx.lower_halves(weights, (octaves * (CODES_PER_OCTAVE * 0x10001))[:, None])
        rise = gl.convert_layout(octaves, sums.reference.type.layout, assert_trivial=True).to(gl.float32)
        shrink = gl.exp2(-rise)
    else:
        largest = gl.max(gl.maximum(sums.peak, added), axis=1)
        largest = gl.maximum(gl.convert_layout(largest, sums.reference.type.layout, assert_trivial=True), 1.0)
        rise, shrink = gl.log2(largest), 1 / largest
        weights, added = weights * shrink[:, None], added * by_row(shrink, added)
    return weights, add_row_sums(_raised(sums, sums.reference + rise, shrink, spec), added, spec)


@gluon.jit
def add_row_sums(sums: Sums, added: gl.tensor, spec: gl.constexpr) -> Sums:
    """Adds a block's weights to the total. In FP8 the tensor cores do that, along with P x V."""
    if not spec.fp8:
        total, peak = sums.total + added, gl.maximum(sums.peak, added)
        sums = Sums(sums.reference, sums.out, total, sums.begun, sums.kept, sums.kept_total, peak)
    return sums


@gluon.jit
def row_totals(sums: Sums, spec: gl.constexpr) -> gl.tensor:
    """Of the first level."""
    total = gl.max(sums.total, axis=1) if spec.fp8 else gl.sum(sums.total, axis=1)
    return gl.convert_layout(total, sums.reference.type.layout, assert_trivial=True)


@gluon.jit
def operand(weights: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """P, as wgmma takes it."""
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(spec.out_dim, spec.fp8), 4 if spec.fp8 else 2)
    if spec.fp8:
        # This only renames registers, because V's tokens are stored in the same order.
        p = gl.join(weights, weights).reshape([64, spec.block_k // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4])
        p = gl.convert_layout(p.reshape([64, spec.block_k]), layout, assert_trivial=True)
        p = ptx.low_bytes(p).to(gl.float8e5, bitcast=True)
    else:
        p = gl.convert_layout(
            ptx.narrow(weights, gl.bfloat16 if spec.bf16 else gl.float16), layout, assert_trivial=True
        )
    return p


@gluon.jit
def _empty(reference: gl.tensor, out: gl.tensor, total: gl.tensor, spec: gl.constexpr) -> Sums:
    kept = gl.zeros_like(out) if spec.fp8 and spec.overlap else False
    return Sums(reference, out, total, False, kept, gl.zeros_like(reference), False if spec.fp8 else total)


@gluon.jit
def _raised(sums: Sums, reference: gl.tensor, shrink: gl.tensor, spec: gl.constexpr) -> Sums:
    out, total = sums.out * by_row(shrink, sums.out), sums.total * by_row(shrink, sums.total)
    kept = sums.kept * by_row(shrink, sums.kept) if spec.fp8 and spec.overlap else sums.kept
    peak = False if spec.fp8 else sums.peak * by_row(shrink, sums.peak)
    return Sums(reference, out, total, sums.begun, kept, sums.kept_total * shrink, peak)


@gluon.jit
def _weigh(
    scores: gl.tensor, scale: gl.tensor, reference: gl.tensor, spec: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The weights of `scores * scale - reference`, and in 16 bits their sums."""
    if spec.fp8:
        # A float16 subnormal's bits count units of 2**-24, so one conversion rounds two codes and clamps them at 0.
        step: gl.constexpr = CODES_PER_OCTAVE * _FP16_UNIT
        scaled = gl.fma(scores, scale * step, REFERENCE_CODE * _FP16_UNIT - reference * step)
        even, odd = gl.split(scaled.reshape([64, spec.block_k // 2, 2]))
        weights, added = ptx.relu_halves(even, odd), 0.0
    else:
        weights = gl.exp2(scores * scale - reference)
        added = _lane_sums(weights)
    return weights, added


@gluon.jit
def _lane_sums(p: gl.tensor) -> gl.tensor:
    # The four lanes of a row meet once, in the epilogue.
    return gl.sum(gl.sum(p.reshape([64, p.shape[1] // 8, 4, 2]), axis=3), axis=1)


@gluon.jit
def _codes_over(pairs: gl.tensor, limit: gl.constexpr) -> gl.tensor:
    """Nonzero for each lane of each row that holds a code over `limit`."""
    largest = gl.reduce(pairs.reshape([64, pairs.shape[1] // 4, 4]), 1, ptx.max_halves)
    ceiling: gl.constexpr = limit * 0x10001
    return ptx.max_halves(largest, gl.full_like(largest, ceiling)) ^ ceiling
