"""The attention kernel over integer codes, with the keys along wgmma's 64 rows and the queries along its columns.

    scores[key, row] = K's codes x q        sums[dim, row] += V's levels x p

So the codes go from shared memory through registers into the tensor cores, and each is unpacked once however many
queries there are. The arithmetic is that of `decode.integer_loop`, but V's middle comes off as it is unpacked.
With many rows, it also reads a `KVCache` in e4m3, whose pairs of values it takes for words.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fused_mqa.common.mask import hide
from fused_mqa.common.primitives import log2, reciprocal
from fused_mqa.common.scores import Scores, logits, shifted_lse
from fused_mqa.common.tensors import Cache, Descale, View
from fused_mqa.decode import pieces
from fused_mqa.decode.arguments import Factors, Walk
from fused_mqa.decode.hopper import ring, rows
from fused_mqa.decode.hopper.ring import DIM
from fused_mqa.decode.pieces import RowTile
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import boxes, pdl, ptx
from fused_mqa.sm90.compat import barrier
from fused_mqa.sm90.layouts import batch_layout
from fused_mqa.split.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.split.extents import visible_slots
from fused_mqa.split.scheduler import Piece

# A row's reference rises only once a score is this many octaves above it, since that takes a word from every warp.
_HEADROOM = gl.constexpr(8)


@gluon.jit(do_not_specialize=Sizes._fields)
def attend_to_codes_kernel(
    q: View, cache: Cache, lengths: Lengths, q_descale: Descale, k_descale: Descale, v_descale: Descale,
    centres: gl.tensor, hadamard: gl.tensor, scores: Scores, results: Destinations,
    batch: gl.tensor, q_len: gl.tensor, q_rows: gl.tensor, capacity: gl.tensor, cached: gl.tensor,
    new: gl.tensor, left: gl.tensor, right: gl.tensor, workers: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    ptx.declare_flag()
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(not spec.follows_append)
    rotation = None if hadamard is None else rows.fetch_rotation(hadamard)
    factors = Factors(q_descale, k_descale, v_descale, centres, rotation, scores)
    sequences = gl.arange(0, spec.batch_block or 1, batch_layout(spec.batch_block))
    dims = gl.arange(0, DIM, gl.BlockedLayout([1], [32], [4], [0]))
    pieces.attend_to_all(_attend_piece, q, cache, factors, results, lengths, sizes, sequences, dims, spec)
    async_copy.wait_group(0)


@gluon.jit
def _fill(cache: Cache, sizes: Sizes, walk: Walk, spec: gl.constexpr) -> ring.Ring:
    """Tiles without new tokens need not wait for the append kernel."""
    STAGES: gl.constexpr = spec.stages
    tiles = ring.allocate(spec)
    reach = gl.minimum(walk.first_tile + (STAGES - 1) * walk.stride + 1, walk.end_tile) * spec.block_k
    if gl.minimum(reach, walk.extent.end) > walk.extent.end - sizes.new:
        pdl.await_previous_kernel(spec.follows_append)
    blocks: gl.tuple = ()
    for stage in gl.static_range(STAGES):
        blocks += (ring.look_up(cache, walk, walk.first_tile + stage * walk.stride, spec),)
    for stage in gl.static_range(STAGES):
        ring.fetch(tiles, stage, cache, blocks[stage], walk, walk.first_tile + stage * walk.stride, spec)
    pdl.await_previous_kernel(spec.follows_append)
    return tiles


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """Of [key, row], with the keys that a thread has along axis 0, and those of the others along axis 1."""
    KEYS: gl.constexpr = x.shape[0]
    ROWS: gl.constexpr = x.shape[1]
    products = gl.reshape(x, [KEYS // 64, 4, 2, 8, ROWS])  # a warp has 16 keys of each, and a thread two of those
    return gl.reshape(gl.permute(products, (0, 2, 1, 3, 4)), [KEYS // 32, 32, ROWS])


@gluon.jit
def _like(x: gl.tensor, other: gl.tensor) -> gl.tensor:
    """A value for each row, against every element of `other`."""
    return gl.convert_layout(x, gl.SliceLayout(0, other.type.layout), assert_trivial=True)[None, :]


@gluon.jit
def _attend_piece(
    q: View, cache: Cache, factors: Factors, results: Destinations, sizes: Sizes, row_tile: RowTile, b: gl.tensor,
    piece: Piece, stride: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    K: gl.constexpr = spec.format.keys
    V: gl.constexpr = spec.format.values
    ROWS: gl.constexpr = spec.block_q
    KEYS: gl.constexpr = spec.block_k
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    EACH_ROW: gl.constexpr = gl.SliceLayout(0, PRODUCT)
    walk = pieces.walk_of(cache, sizes, row_tile, b, piece, stride, spec)
    if spec.hadamard_q:  # no kernel of this call writes q, so it can come ahead of the tiles
        x = rows.read(q, row_tile, walk.extent.queries, rows.COLUMNS, spec)
    tiles = _fill(cache, sizes, walk, spec)
    if not spec.hadamard_q:
        x = rows.read(q, row_tile, walk.extent.queries, PRODUCT, spec)
    queries = rows.as_operand(x, cache, factors, walk, PRODUCT, spec)
    weights = boxes.matrices(1, ROWS, KEYS, gl.float16)
    tokens, _ = pieces.rows_of(row_tile, gl.arange(0, ROWS, EACH_ROW), spec)
    row_first, row_last = visible_slots(piece.extent, tokens, sizes, spec)

    top, sums = gl.full([ROWS], NO_SCORE, gl.float32, EACH_ROW), gl.zeros([DIM, ROWS], gl.float32, PRODUCT)
    totals = gl.sum(_by_thread(gl.zeros([KEYS, ROWS], gl.float32, PRODUCT)), 0)
    stage, lead = gl.to_tensor(0), spec.stages * walk.stride
    for tile in range(walk.first_tile, walk.end_tile, walk.stride):
        async_copy.wait_group(spec.stages - 1)
        barrier()
        k = ring.keys(tiles.k.index(stage), K, OPERAND)
        scores = gl.zeros([KEYS, ROWS], gl.float32, PRODUCT)
        scores = warpgroup_mma(k, queries.operand, scores, use_acc=False, is_async=True)
        k_scale, v_scale = words.split_scales(tiles.scales.index(stage).load(gl.SliceLayout(1, PRODUCT))[:, None])
        scores = warpgroup_mma_wait(0, deps=[scores])

        scores = (scores * queries.unit + queries.middle) * k_scale
        scores = logits(scores, factors.scores, queries.shift[None, :]) + log2(v_scale)
        if spec.row_mask:
            keys = (tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCT)))[:, None]
            scores = hide(scores, keys, row_first[None, :] if spec.starts_late else None, row_last[None, :])
        peaks = gl.max(_by_thread(scores), 0)
        if ptx.any_above(peaks - _like(top, peaks), _HEADROOM):
            raised = gl.maximum(top, gl.convert_layout(gl.max(peaks, 0), EACH_ROW, assert_trivial=True))
            decay = gl.exp2(top - raised)
            top, sums, totals = raised, sums * decay[None, :], totals * _like(decay, totals)
        probs = gl.exp2(scores - top[None, :])
        totals += gl.sum(_by_thread(probs * reciprocal(v_scale + 2.0**-100)), 0)
        v = ring.values(tiles.v.index(stage), V, OPERAND)
        blocks = ring.next_blocks(tiles.pages.index(stage), cache, walk)
        weights.index(0).permute((1, 0)).store(probs.to(gl.float16))
        fence_async_shared()
        barrier()
        zero = stage >> 30  # with a plain 0, the descriptors of `weights` are hoisted, and take a dozen registers
        sums = warpgroup_mma(v, weights.index(zero).permute((1, 0)), sums, is_async=True)
        ring.fetch(tiles, stage, cache, blocks, walk, tile + lead, spec)
        stage = gl.where(stage == spec.stages - 1, 0, stage + 1)
        sums = warpgroup_mma_wait(0, deps=[sums])

    async_copy.wait_group(0)
    barrier()
    if factors.centres is not None:
        top = shifted_lse(top, factors.scores, queries.shift)
    rows.finish(sums, totals, top, factors, results, sizes, row_tile, piece, spec)
