"""Where a token lies in a tensor, which may be a pool of pages. Offsets are 64-bit throughout.

Page ids and cache rows live on the device, where no check can raise. One that is out of range reads the last page or
row, and nothing is written through it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import contiguous
from fused_mqa.common.sequences import Span, held_to, opaque, revealed

# Triton 3.6 cannot ask whether a tuple is None if it holds a None.
_NONE = tl.constexpr(0)
NO_PAGES = (_NONE,) * 4


class View(NamedTuple):
    """A tensor [batch, row, head, dim] and its strides in elements."""

    data: Any
    stride_batch: Any
    stride_row: Any
    stride_head: Any
    stride_dim: Any = 1
    page_table: Any = _NONE
    """With it, the tensor's batch entries are pages, and a sequence's entry is a row of this table."""
    page_size: Any = _NONE
    """A compile-time constant. The last two fields are `opaque`."""
    stride_table: Any = _NONE
    last_page: Any = _NONE


class Cache(NamedTuple):
    k: View
    """It holds the page table for all three."""
    v: View
    scales: Any  # a View or None; per token and head, a word that holds K's and V's scale as two bfloat16
    rows: Any  # the cache row of each sequence, or None for its own index
    last_row: Any  # `opaque`
    alignment: Any  # compile-time: a number of elements that divides every stride but `stride_dim`


class Descale(NamedTuple):
    """A factor for each sequence and KV head, with its strides.

    Kernels take each as an argument of its own: Triton 3.6 loses the constants of a nested tuple that follows a None.
    """

    data: Any
    stride_batch: Any
    stride_head: Any


def view(x: Tensor) -> View:
    return View(x, *x.stride())


def strided(x: Tensor) -> View:
    """Of a tensor whose last stride is 1. Triton specialises on strides, so those that are never used become 0."""
    shape, strides = x.shape, x.stride()
    return View(x, strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1), strides[2] * (shape[2] > 1))


def paging(problem: Problem) -> tuple[Any, ...]:
    """The last four fields of a `View` of the problem's keys."""
    if problem.cache is None or (table := contiguous(problem.cache.page_table)) is None:
        return NO_PAGES
    pages, size, _, _ = problem.k.shape
    return table, tl.constexpr(size), opaque(table.stride(0)), opaque(pages - 1)


def stored(problem: Problem, k: Tensor, v: Tensor) -> tuple[View, View]:
    """Keys and values that are laid out as the problem's, in pages or not."""
    pages = paging(problem)
    return View(*strided(k)[:5], *pages), View(*strided(v)[:5], *pages)


def descale(x: Tensor | None) -> Descale | None:
    return None if x is None else Descale(x, *x.stride())


@triton.constexpr_function
def _is_pointer(x: Any) -> bool:
    return isinstance(x, tl.tensor) and x.dtype.is_ptr()


@triton.jit
def _entries(
    table: tl.tensor, stride: tl.tensor, row: tl.tensor, positions: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    return table + row.to(tl.int64) * stride + (positions.to(tl.uint32) // tl.cast(size, tl.uint32)).to(tl.int32)


@triton.jit
def find_pages(
    table: tl.tensor, stride: tl.tensor, row: tl.tensor, positions: tl.tensor, exists: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """The ids as the table has them. They are held to the pool where they are used, so that this load can run ahead."""
    return tl.load(_entries(table, stride, row, positions, size), exists, other=0)


@triton.jit
def table_entries(cache: Cache, row: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the ids of the positions' pages, and which of those pages begin below `end`."""
    SIZE: tl.constexpr = cache.k.page_size
    exists = (positions.to(tl.uint32) // SIZE).to(tl.int32) < tl.cdiv(end, SIZE)
    return _entries(cache.k.page_table, revealed(cache.k.stride_table), row, positions, SIZE), exists


@triton.jit
def cache_row(cache: Cache, b: tl.tensor) -> tl.tensor:
    """The row of the cache, or of the page table, that sequence b uses."""
    if cache.rows is not None:
        b = held_to(tl.load(cache.rows + b), revealed(cache.last_row))
    return b.to(tl.int64)


@triton.jit
def find_blocks(cache: Cache, row: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For each position below `end`, its index along the cache's first dimension."""
    if _is_pointer(cache.k.page_table):
        entries, exists = table_entries(cache, row, positions, end)
        row = tl.load(entries, exists, other=0)
    return row


@triton.constexpr_function
def _tile_pages(page_size: int, keys: int) -> int:
    """How many pages a tile covers; 0 if it can straddle a page's edge, or a load for each key is quicker."""
    count = 1 if page_size % keys == 0 else 0 if keys % page_size else keys // page_size
    return count * (count <= 4)


@triton.jit
def look_up_tile(cache: Cache, row: tl.tensor, tile: tl.tensor, end: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """The ids of a tile's pages, for `tile_blocks`. As scalars they need fewer loads and registers than one a key."""
    SIZE: tl.constexpr = cache.k.page_size or KEYS
    PAGES: tl.constexpr = _tile_pages(SIZE, KEYS)
    found: tl.tuple = ()
    if PAGES and _is_pointer(cache.k.page_table):
        first = (tile * KEYS).to(tl.uint32) // SIZE
        ids = cache.k.page_table + row * revealed(cache.k.stride_table) + first
        left = end - first.to(tl.int32) * SIZE
        for page in tl.static_range(PAGES):
            found += (tl.load(ids + page, left > page * SIZE, other=0),)
    else:
        found += (find_blocks(cache, row, tile * KEYS + tl.arange(0, KEYS), end),)
    return found


@triton.jit
def tile_blocks(found: tl.tuple, KEYS: tl.constexpr) -> tl.tensor:
    """What `find_blocks` gives for the tile's keys."""
    blocks = found[0]
    for page in tl.static_range(1, len(found)):
        blocks = tl.where(tl.arange(0, KEYS) // (KEYS // len(found)) == page, found[page], blocks)
    return blocks


@triton.jit
def is_writable(cache: Cache, b: tl.tensor, blocks: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Those of sequence b's `live` tokens whose row and whose `blocks` are the cache's."""
    if cache.rows is not None:
        live &= tl.load(cache.rows + b) == cache_row(cache, b)
    if _is_pointer(cache.k.page_table):
        live &= blocks == held_to(blocks, revealed(cache.k.last_page))
    return live


@triton.jit
def row_offsets(tensor: View, b: tl.tensor, rows: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The offset of the first element of each (row, head)."""
    offsets = b.to(tl.int64) * tensor.stride_batch + heads.to(tl.int64) * tensor.stride_head
    return offsets + rows.to(tl.int64) * tensor.stride_row


@triton.jit
def _placed(paged: View, blocks: tl.tensor, positions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if _is_pointer(paged.page_table):
        blocks = held_to(blocks, revealed(paged.last_page)).to(tl.uint32)
        positions = positions.to(tl.uint32) % tl.cast(paged.page_size, tl.uint32)
    return blocks, positions


@triton.jit
def token_offsets(cache: Cache, tensor: View, blocks: tl.tensor, positions: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """Offsets in `tensor`, one of the cache's, of the first element of each position."""
    entries, rows = _placed(cache.k, blocks, positions)
    return row_offsets(tensor, entries, rows, kv_head)


@triton.jit
def row_starts(x: View, span: Span, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A column of pointers to the rows of a sequence's `token` and `head`."""
    entry, row = span.entry, span.start + token
    if _is_pointer(x.page_table):
        pages = find_pages(x.page_table, revealed(x.stride_table), entry, row, token < span.length, x.page_size)
        entry, row = _placed(x, pages, row)
    return (x.data + row_offsets(x, entry, row, head))[:, None]


@triton.jit
def element_pointers(tensor: View, offsets: tl.tensor, dims: tl.tensor) -> tl.tensor:
    """`[tokens, dims]` pointers."""
    return tensor.data + offsets[:, None] + dims[None, :].to(tl.int64) * tensor.stride_dim


@triton.jit
def within(indices: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """`indices < LIMIT` for indices that count from 0; a constant if none reaches it."""
    return tl.full(indices.shape, True, tl.int1) if indices.shape[0] <= LIMIT else indices < LIMIT


@triton.jit
def load_descale(descale: Descale, b: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    factor = 1.0
    if descale is not None:
        factor = tl.load(descale.data + b.to(tl.int64) * descale.stride_batch + kv_head * descale.stride_head)
    return factor
