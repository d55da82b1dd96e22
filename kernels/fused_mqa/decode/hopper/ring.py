"""The tiles of codes in shared memory: how they get there, and how they become operands of wgmma."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fused_mqa.common.tensors import Cache, View, find_blocks, table_entries, token_offsets
from fused_mqa.decode.arguments import Walk
from fused_mqa.formats.integer import words
from fused_mqa.sm90 import boxes, ptx
from fused_mqa.sm90.compat import async_load

DIM = gl.constexpr(128)
LEVEL_UNIT = gl.constexpr(2.0**-9)
# Eight lanes copy a run of neighbouring keys, which lie in one page.
RUNS = gl.constexpr(16)
_RUNS = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    pages: gl.shared_memory_descriptor


@gluon.constexpr_function
def _bits(first: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(first.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def _copied(keys: int, width: int) -> gl.DistributedLinearLayout:
    """Of [key, word], with 16 bytes for a thread."""
    run, at_once = keys // 16, 64 // width
    registers = [[0, word] for word in _bits(1, 8)] + [[key, 0] for key in _bits(at_once, run)]
    lanes = [[0, word] for word in _bits(8, width)] + [[key, 0] for key in [*_bits(1, at_once), run, 2 * run]]
    return gl.DistributedLinearLayout(registers, lanes, [[4 * run, 0], [8 * run, 0]], [], [keys, width])


@gluon.constexpr_function
def _transposed(keys: int, width: int) -> gl.DistributedLinearLayout:
    """Of V's [word, key]. A warp has 8 of each 32 words, so that the codes of a word stay in its thread."""
    registers = [[0, key] for key in [1, *_bits(8, keys)]] + [[word, 0] for word in _bits(32, width)]
    lanes = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [width, keys])


@gluon.jit
def allocate(spec: gl.constexpr) -> Ring:
    k = boxes.matrices(spec.stages, spec.block_k, DIM // spec.format.keys.parts, gl.int16)
    v = boxes.matrices(spec.stages, spec.block_k, DIM // spec.format.values.parts, gl.int16)
    return Ring(
        k, v, gl.allocate_shared_memory(gl.int32, [k.shape[0], k.shape[1]], _PLAIN), allocate_pages(spec.stages)
    )


@gluon.jit
def allocate_pages(stages: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [stages, 8 * RUNS], _PLAIN)


@gluon.jit
def _run_starts(tile: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    return tile * KEYS + gl.arange(0, RUNS, gl.SliceLayout(1, _RUNS)) * (KEYS // RUNS)


@gluon.jit
def look_up(cache: Cache, walk: Walk, tile: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """The blocks that `fetch` takes."""
    return find_blocks(cache, walk.row, _run_starts(tile, spec.block_k), walk.extent.end)


@gluon.jit
def next_blocks(pages: gl.shared_memory_descriptor, cache: Cache, walk: Walk) -> gl.tensor:
    """The same from what `fetch_pages` brought."""
    return pages.slice(0, RUNS).load(gl.SliceLayout(1, _RUNS)) if cache.k.page_size else walk.row


@gluon.jit
def _slots(
    cache: Cache, tensor: View, blocks: gl.tensor, walk: Walk, tile: gl.tensor, AT_ONCE: gl.constexpr,
    spec: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Each key's offset, and whether it is read: a slot outside the range may hold anything.

    A run's lanes have `AT_ONCE` keys side by side.
    """
    KEYS: gl.constexpr = spec.block_k
    RUN: gl.constexpr = KEYS // RUNS
    lanes: gl.constexpr = gl.BlockedLayout([1, 1, 1], [4, AT_ONCE, 8 // AT_ONCE], [4, 1, 1], [2, 1, 0])
    layout: gl.constexpr = gl.SliceLayout(2, lanes)
    runs = token_offsets(cache, tensor, blocks, _run_starts(tile, KEYS), walk.kv_head)
    within = gl.arange(0, RUN, gl.SliceLayout(0, layout))[None, :]
    offsets = gl.convert_layout(runs, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    offsets += within.to(gl.int64) * tensor.stride_row
    index = gl.arange(0, RUNS, gl.SliceLayout(1, layout))[:, None] * RUN + within
    present = index < gl.where(tile < walk.end_tile, walk.extent.end - tile * KEYS, 0)
    if spec.starts_late:
        present &= index >= walk.extent.first - tile * KEYS
    return gl.reshape(offsets, [KEYS]), gl.reshape(present, [KEYS])


@gluon.jit
def fetch_words(
    into: gl.shared_memory_descriptor, cache: Cache, tensor: View, blocks: gl.tensor, walk: Walk, tile: gl.tensor,
    spec: gl.constexpr, FIRST: gl.constexpr = 0,
) -> None:  # fmt: skip
    """Each key's words from `FIRST` on."""
    WIDTH: gl.constexpr = into.shape[1]
    layout: gl.constexpr = _copied(into.shape[0], WIDTH)
    offsets, present = _slots(cache, tensor, blocks, walk, tile, 64 // WIDTH, spec)
    offsets = gl.convert_layout(offsets, gl.SliceLayout(1, layout), assert_trivial=True)
    starts = tensor.data + gl.multiple_of(offsets, 128 // tensor.data.dtype.element_ty.primitive_bitwidth)[:, None]
    present = gl.convert_layout(present, gl.SliceLayout(1, layout), assert_trivial=True)
    pointers = (
        starts.to(gl.pointer_type(gl.int16)) + gl.arange(FIRST, FIRST + WIDTH, gl.SliceLayout(0, layout))[None, :]
    )
    async_load(into, pointers, present[:, None], eviction_policy="evict_first")


@gluon.jit
def fetch_pages(
    into: gl.shared_memory_descriptor, cache: Cache, walk: Walk, tile: gl.tensor, spec: gl.constexpr
) -> None:
    """Those of the tile that will replace this one. With a plain load, the loop would wait for all earlier copies."""
    if cache.k.page_size:
        runs = gl.arange(0, 8 * RUNS, _LANES) % RUNS  # with a copy for each lane, none has to branch
        starts = (tile + spec.stages * walk.stride) * spec.block_k + runs * (spec.block_k // RUNS)
        entries, exists = table_entries(cache, walk.row, starts, walk.extent.end)
        async_load(into, entries, exists)


@gluon.jit
def fetch(
    ring: Ring, stage: gl.tensor, cache: Cache, blocks: gl.tensor, walk: Walk, tile: gl.tensor, spec: gl.constexpr
) -> None:
    """Starts to copy a tile, as one group. Past the walk's end it reads nothing."""
    fetch_words(ring.k.index(stage), cache, cache.k, blocks, walk, tile, spec)
    fetch_words(ring.v.index(stage), cache, cache.v, blocks, walk, tile, spec)
    offsets, present = _slots(cache, cache.scales, blocks, walk, tile, 8, spec)
    async_load(ring.scales.index(stage), cache.scales.data + offsets, present)
    fetch_pages(ring.pages.index(stage), cache, walk, tile, spec)
    async_copy.commit_group()


@gluon.jit
def _part(tile: gl.tensor, PART: gl.constexpr, code: gl.constexpr, CENTRED: gl.constexpr) -> gl.tensor:
    operand = words.operand(tile, PART, code)
    if CENTRED and not code.is_e4m3:
        operand = ptx.fma_halves(operand, LEVEL_UNIT / (words.UNIT * code.gains[PART]), -code.middle * LEVEL_UNIT)
    return operand


@gluon.jit
def _unpacked(tile: gl.tensor, code: gl.constexpr, CENTRED: gl.constexpr) -> gl.tensor:
    """[..., part], by naming registers."""
    if code.parts == 2:
        parts = gl.join(_part(tile, 0, code, CENTRED), _part(tile, 1, code, CENTRED))
    else:
        even = gl.join(_part(tile, 0, code, CENTRED), _part(tile, 2, code, CENTRED))
        odd = gl.join(_part(tile, 1, code, CENTRED), _part(tile, 3, code, CENTRED))
        parts = gl.reshape(gl.join(even, odd), [tile.shape[0], tile.shape[1], 4])
    return parts


@gluon.jit
def keys(tile: gl.shared_memory_descriptor, code: gl.constexpr, operand: gl.constexpr) -> gl.tensor:
    """[key, dim], as `words.operand` gives them."""
    codes = gl.permute(_unpacked(tile.load(operand), code, False), (0, 2, 1))
    return gl.convert_layout(
        gl.reshape(codes, [tile.shape[0], tile.shape[1] * code.parts]), operand, assert_trivial=True
    )


@gluon.jit
def values(tile: gl.shared_memory_descriptor, code: gl.constexpr, operand: gl.constexpr) -> gl.tensor:
    """[dim, key]: their levels in `LEVEL_UNIT`, or e4m3's values. The dims are in an order that `in_order` undoes."""
    KEYS: gl.constexpr = tile.shape[0]
    levels = _unpacked(tile.permute((1, 0)).load(_transposed(KEYS, tile.shape[1])), code, True)
    levels = gl.permute(gl.reshape(gl.permute(levels, (2, 0, 1)), [2, 2, 4, 8, KEYS]), (0, 2, 1, 3, 4))
    return gl.convert_layout(gl.reshape(levels, [DIM, KEYS]), operand, assert_trivial=True)


@gluon.jit
def in_order(sums: gl.tensor) -> gl.tensor:
    """[dim, row] of a product with `values`."""
    ROWS: gl.constexpr = sums.shape[1]
    return gl.reshape(gl.permute(gl.reshape(sums, [2, 4, 2, 8, ROWS]), (0, 2, 1, 3, 4)), [DIM, ROWS])


@gluon.jit
def transposed_dims(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """[dim, row], whose dims are read as rows of `WIDTH` and written as columns.

    With 2, e4m3's dims get the order of `keys`, the even ones first. With `DIM // 2`, they get their own back.
    """
    return gl.reshape(gl.permute(gl.reshape(x, [x.shape[0] // WIDTH, WIDTH, x.shape[1]]), (1, 0, 2)), x.shape)
