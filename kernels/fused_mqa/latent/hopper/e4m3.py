"""The Hopper kernel over an e4m3 cache. One warpgroup takes 16 rows, and two programs share an SM.

As in `decode.hopper`, the keys are wgmma's rows. A block stays e4m3 in shared memory, in strips of 128 columns, and is
widened to float16 in registers for each of its two products.
"""

# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.language import condition

from fused_mqa.common.mask import hide
from fused_mqa.common.scores import Scores, logits
from fused_mqa.common.tensors import Cache, Descale, View, cache_row, load_descale, row_offsets
from fused_mqa.decode.arguments import Walk
from fused_mqa.decode.hopper import ring
from fused_mqa.decode.hopper.ring import DIM
from fused_mqa.decode.hopper.rows import BY_ROW, COLUMNS
from fused_mqa.formats.cache import E4M3_PAIRS
from fused_mqa.formats.integer.words import unit_of
from fused_mqa.latent import pieces
from fused_mqa.sm90 import boxes, pdl
from fused_mqa.sm90.compat import barrier
from fused_mqa.sm90.layouts import batch_layout
from fused_mqa.split import scheduler
from fused_mqa.split.arguments import NO_SCORE, Destinations, Lengths, Sizes
from fused_mqa.split.extents import Extent, visible_slots
from fused_mqa.split.results import clear_padding, finish, normaliser, store_rows
from fused_mqa.split.scheduler import Piece

ROWS, KEYS, STAGES = gl.constexpr(16), gl.constexpr(64), gl.constexpr(2)
_V_STRIPS = gl.constexpr(4)  # a fifth, of 64 columns, may hold RoPE
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _PRODUCT.value, 2))
_EACH_ROW = gl.constexpr(gl.SliceLayout(0, _PRODUCT.value))


class _Blocks(NamedTuple):
    strips: tuple  # each [stage, key, pair of columns]
    pages: gl.shared_memory_descriptor


@gluon.jit(do_not_specialize=Sizes._fields)
def e4m3_kernel(
    q: View, q_rope: View, cache: Cache, k_descale: Descale, v_descale: Descale, lengths: Lengths, scores: Scores,
    results: Destinations, batch: gl.tensor, q_len: gl.tensor, q_rows: gl.tensor, capacity: gl.tensor,
    cached: gl.tensor, new: gl.tensor, left: gl.tensor, right: gl.tensor, workers: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """It has the portable kernel's arguments. V lies in the keys, and `q` has all the columns."""
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    pdl.await_previous_kernel(True)
    pdl.release_next_kernel(True)
    worker, kv_head, _ = pieces.locate(spec)
    sequences = gl.arange(0, spec.batch_block, batch_layout(spec.batch_block))
    stream, cursor = scheduler.begin(lengths, sizes, worker, sequences, spec)
    while condition(cursor.start < cursor.end, disable_licm=True):
        piece, following = pieces.take(pieces.Work(lengths, sizes, stream), cursor, spec)
        if piece.first < piece.stop:
            walk = Walk(cache_row(cache, cursor.b), kv_head, piece.first, piece.stop, 1, piece.extent)
            scale = scores.scale * load_descale(k_descale, cursor.b, kv_head)
            sums, top, total = _attend(q, cache, scores, scale, walk, sizes, spec)
            _store(sums, top, total, load_descale(v_descale, cursor.b, kv_head), scores, results, piece, sizes, spec)
        cursor = following
    clear_padding(results, lengths, gl.arange(0, spec.v_dim, gl.BlockedLayout([4], [32], [4], [0])), sizes, spec)


@gluon.jit
def _fetch(
    blocks: _Blocks, stage: gl.tensor, cache: Cache, pages: gl.tensor, walk: Walk, block: gl.tensor, spec: gl.constexpr
) -> None:
    for i in gl.static_range(len(blocks.strips)):
        ring.fetch_words(blocks.strips[i].index(stage), cache, cache.k, pages, walk, block, spec, i * DIM // 2)
    ring.fetch_pages(blocks.pages.index(stage), cache, walk, block, spec)
    async_copy.commit_group()


@gluon.jit
def _read_q(q: View, extent: Extent, spec: gl.constexpr) -> tuple:
    """Each strip, as [column, row]."""
    tokens, heads, exists = pieces.rows_of(extent, gl.arange(0, ROWS, gl.SliceLayout(0, COLUMNS)), spec)
    rows, strips = q.data + row_offsets(q, extent.queries.entry, extent.queries.start + tokens, heads)[None, :], ()
    for i in gl.static_range(_V_STRIPS + (spec.rope_dim > 0)):
        columns = i * DIM + gl.arange(0, DIM if i < _V_STRIPS else spec.rope_dim, gl.SliceLayout(1, COLUMNS))
        strips += (gl.load(rows + columns[:, None].to(gl.int64) * q.stride_dim, exists[None, :], other=0.0),)
    return strips


@gluon.jit
def _as_operands(strips: gl.tuple) -> tuple[tuple, gl.tensor]:
    """In float16, whatever q's range, and the unit of each row."""
    unit, operands = unit_of(gl.abs(strips[0].to(gl.float32)), 0), ()
    for i in gl.static_range(1, len(strips)):
        unit = gl.maximum(unit, unit_of(gl.abs(strips[i].to(gl.float32)), 0))
    for i in gl.static_range(len(strips)):
        operands += (boxes.matrices(1, ROWS, strips[i].shape[0], gl.float16),)
        rounded = (strips[i].to(gl.float32) * (1 / unit)).to(gl.float16)
        operands[i].index(0).permute((1, 0)).store(ring.transposed_dims(rounded, 2))
    fence_async_shared()
    return operands, gl.convert_layout(gl.reshape(unit, [ROWS]), _EACH_ROW)


@gluon.jit
def _products(blocks: _Blocks, stage: gl.tensor, queries: gl.tuple, zero: gl.tensor) -> gl.tensor:
    """[key, row]. Each strip is awaited one strip late: that frees its registers, or ptxas would serialise them all."""
    total, pending = gl.zeros([KEYS, ROWS], gl.float32, _PRODUCT), ()
    for i in gl.static_range(len(queries)):
        keys, q = ring.keys(blocks.strips[i].index(stage), E4M3_PAIRS, _OPERAND), queries[i].index(zero)
        pending += (warpgroup_mma(keys, q.permute((1, 0)), gl.zeros_like(total), use_acc=False, is_async=True),)
        if i:
            total += warpgroup_mma_wait(1, deps=[pending[i - 1]])
    return total + warpgroup_mma_wait(0, deps=[pending[len(queries) - 1]])


@gluon.jit
def _add_values(
    sums: gl.tuple, decay: gl.tensor, blocks: _Blocks, stage: gl.tensor, weights: gl.shared_memory_descriptor
) -> tuple:
    pending, done = (), ()
    for i in gl.static_range(_V_STRIPS):
        values = ring.values(blocks.strips[i].index(stage), E4M3_PAIRS, _OPERAND)
        pending += (warpgroup_mma(values, weights, sums[i] * decay, is_async=True),)
        if i:
            done += (warpgroup_mma_wait(1, deps=[pending[i - 1]]),)
    done += (warpgroup_mma_wait(0, deps=[pending[_V_STRIPS - 1]]),)
    return done


@gluon.jit
def _attend(
    q: View, cache: Cache, scores: Scores, scale: gl.tensor, walk: Walk, sizes: Sizes, spec: gl.constexpr
) -> tuple[tuple, gl.tensor, gl.tensor]:
    """Each strip's weighted sums as `ring.values` orders them, and each row's largest logit and total weight."""
    q_strips, strips, found, sums = _read_q(q, walk.extent, spec), (), (), ()
    for i in gl.static_range(len(q_strips)):
        strips += (boxes.matrices(STAGES, KEYS, q_strips[i].shape[0] // 2, gl.int16),)
    blocks = _Blocks(strips, ring.allocate_pages(STAGES))
    for i in gl.static_range(STAGES):
        found += (ring.look_up(cache, walk, walk.first_tile + i, spec),)
    for i in gl.static_range(STAGES):
        _fetch(blocks, i, cache, found[i], walk, walk.first_tile + i, spec)
    queries, unit = _as_operands(q_strips)
    weights = boxes.matrices(1, ROWS, KEYS, gl.float16)
    tokens, _, _ = pieces.rows_of(walk.extent, gl.arange(0, ROWS, _EACH_ROW), spec)
    lowest, highest = visible_slots(walk.extent, tokens, sizes, spec)

    top, totals = gl.full([ROWS], NO_SCORE, gl.float32, _EACH_ROW), gl.zeros([KEYS, ROWS], gl.float32, _PRODUCT)
    for _ in gl.static_range(_V_STRIPS):
        sums += (gl.zeros([DIM, ROWS], gl.float32, _PRODUCT),)
    for n in range(walk.end_tile - walk.first_tile):
        # With a plain 0, every wgmma's descriptor is hoisted, and spills.
        block, stage, zero = walk.first_tile + n, n % STAGES, n >> 30
        async_copy.wait_group(STAGES - 1)
        barrier()
        pages = ring.next_blocks(blocks.pages.index(stage), cache, walk)
        x = logits(_products(blocks, stage, queries, zero) * (unit * scale)[None, :], scores)
        keys = (block * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, _PRODUCT)))[:, None]
        x = hide(x, keys, lowest[None, :] if spec.starts_late else None, highest[None, :])
        new_top = gl.maximum(top, gl.max(x, 0))
        decay, probs = gl.exp2(top - new_top)[None, :], gl.exp2(x - new_top[None, :])
        top, totals = new_top, totals * decay + probs
        weights.index(0).permute((1, 0)).store(probs.to(gl.float16))
        fence_async_shared()
        barrier()
        sums = _add_values(sums, decay, blocks, stage, weights.index(zero).permute((1, 0)))
        barrier()
        _fetch(blocks, stage, cache, pages, walk, block + STAGES, spec)
    async_copy.wait_group(0)
    barrier()
    return sums, top, gl.sum(totals, 0)


@gluon.jit
def _store(
    sums: gl.tuple, top: gl.tensor, total: gl.tensor, descale: gl.tensor, scores: Scores, results: Destinations,
    piece: Piece, sizes: Sizes, spec: gl.constexpr,
) -> None:  # fmt: skip
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, BY_ROW)
    tokens, heads, _ = pieces.rows_of(piece.extent, gl.arange(0, ROWS, EACH_ROW), spec)
    factor, lse = normaliser(gl.convert_layout(top, EACH_ROW), gl.convert_layout(total, EACH_ROW))
    factor = finish(factor * descale, lse, scores, results, piece, tokens, heads, sizes, spec)
    for i in gl.static_range(_V_STRIPS):
        out = gl.convert_layout(gl.permute(ring.transposed_dims(ring.in_order(sums[i]), DIM // 2), (1, 0)), BY_ROW)
        dims = i * DIM + gl.arange(0, DIM, gl.SliceLayout(0, BY_ROW))
        store_rows(out * factor[:, None], results, piece, tokens, heads, dims, sizes, spec)
