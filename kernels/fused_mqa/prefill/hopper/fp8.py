"""What the consumers do in 8 bits alone: round Q, and in FP8 keep a second level of sums."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from fused_mqa.prefill.hopper import softmax
from fused_mqa.prefill.hopper.softmax import Sums, by_row
from fused_mqa.sm90.compat import barrier, reinterpret

# FP8 wgmma drops what lies 14 bits below its accumulator, so the sums move on after this many blocks.
FLUSH_BLOCKS = gl.constexpr(16)


class Scales(NamedTuple):
    """See `Fp8Factors`."""

    q: gl.tensor
    q_shift: gl.tensor
    k: gl.tensor
    v: gl.tensor
    qk: gl.tensor
    period: gl.tensor
    rotation: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor
    """P times these gives the row sums, from the same rounded bytes as the output."""


@gluon.jit
def make_ones(keys: gl.constexpr) -> gl.shared_memory_descriptor:
    # 1.0 by its bits: ptxas miscompiles a constant converted to FP8 and stored twice in a word.
    one = gl.full([8, keys], 0x38, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 8)
    return gl.allocate_shared_memory(gl.float8e4nv, [8, keys], layout, one.to(gl.float8e4nv, bitcast=True))


@gluon.jit
def make_rotation(matrix: gl.tensor, dim: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row, column = gl.arange(0, dim, gl.SliceLayout(1, layout)), gl.arange(0, dim, gl.SliceLayout(0, layout))
    values = gl.load(matrix + row[:, None] * dim + column[None, :])
    return gl.allocate_shared_memory(values.dtype, [dim, dim], gl.NVMMASharedLayout(128, 16), values)


@gluon.jit
def round_q(
    q: gl.shared_memory_descriptor, rotation: gl.shared_memory_descriptor, dtype: gl.constexpr, keeps_nan: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.tensor]:
    """Rotates Q and rounds it to `dtype`, into the first half of its own buffer. Returns that, and each row's scale."""
    dim: gl.constexpr = q.shape[1]
    x = warpgroup_mma(q, rotation, gl.zeros([64, dim], gl.float32, softmax.mma_layout(dim, False)), use_acc=False)
    largest = gl.max(gl.abs(x), axis=1)
    scale = gl.maximum(largest, 1e-30) * (1 / 127 if dtype.is_int() else 1 / 448)
    if keeps_nan:  # no integer is one, so only the scale can carry it on
        scale = gl.where(largest == largest, scale, largest)
    x *= (1 / scale)[:, None]
    if dtype.is_int():  # beside 1.5 x 2**23, the low byte of a float32 is the nearest integer
        x = (x + 12582912.0).to(gl.int32, bitcast=True)
    rounded = reinterpret(q, dtype, [2, 64, q.shape[1]], gl.NVMMASharedLayout(q.shape[1], 8)).index(0)
    barrier()
    rounded.store(x.to(dtype))
    fence_async_shared()
    barrier()
    return rounded, scale


@gluon.jit
def both_levels(sums: Sums, staging: gl.shared_memory_descriptor, spec: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The weighted sum of V, and the sum of the weights."""
    out = sums.out
    if spec.overlap:
        out += sums.kept
    elif sums.kept:
        out += _means(staging).load(out.type.layout).to(gl.float32) * by_row(sums.kept_total, out)
    return out, softmax.row_totals(sums, spec) + sums.kept_total


@gluon.jit
def flush(sums: Sums, staging: gl.shared_memory_descriptor, spec: gl.constexpr) -> Sums:
    """Moves the sums to the second level.

    Where registers are short, that is a mean in the output's buffer: it fits float16, and outlives a new reference.
    """
    out, total = both_levels(sums, staging, spec)
    if spec.overlap:
        flushed = Sums(sums.reference, sums.out, sums.total, False, out, total, sums.peak)
    else:
        tma.store_wait(0)
        barrier()
        _means(staging).store((out * by_row(gl.where(total == 0, 0.0, 1 / total), out)).to(gl.float16))
        flushed = Sums(sums.reference, gl.zeros_like(out), sums.total, False, True, total, sums.peak)
    return flushed


@gluon.jit
def _means(staging: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(staging, gl.float16, staging.shape, staging.layout)
