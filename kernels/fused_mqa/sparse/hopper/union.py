"""Merges the lists of a few neighbouring tokens into one, so that a key which several have chosen is gathered once.

Each entry has a bit for each token that has chosen it. The tokens are taken in turn, and a hash table gives the entry
that a key had last. Of one token's indices with the same hash, only the last may join an entry. So a repeated index
counts each time, a collision costs only an entry, and the order of the entries never varies.
"""

# mypy: disable-error-code="assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.common.integers import next_power_of_2
from fused_mqa.sm90 import pdl
from fused_mqa.sm90.compat import SHARED_SYMBOL, barrier, keep_alive
from fused_mqa.sparse.arguments import Keys

WARPS = 16
MOST_ENTRIES = gl.constexpr(1 << 14)
_BUCKETS = gl.constexpr(1 << 15)
_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))
# Gluon can neither scatter to shared memory nor gather from it, so these arrays are at fixed places inside one
# allocation. That is a KiB longer, since Triton's own scratch memory may come before it.
_ARRAYS = {"buckets": (1 << 10, 4), "entries": (129 << 10, 4), "owners": (193 << 10, 1)}  # offset and item size
SHARED_KIB = gl.constexpr(209)


def width_for(listed: int) -> int:
    """Each thread has indices of its own."""
    return max(next_power_of_2(listed), 32 * WARPS)


@gluon.constexpr_function
def _instruction(array: str, code: str) -> str:
    offset, size = _ARRAYS[array]
    address = f"mov.u32 at, {SHARED_SYMBOL}; add.u32 at, at, {offset}; mad.lo.u32 at, $1, {size}, at;"
    return f"{{ .reg .b32 at; .reg .pred p; {address} setp.ne.b32 p, $3, 0; mov.b32 $0, 0; @p {code}; }} // $2"


@gluon.jit
def _on(array: gl.constexpr, code: gl.constexpr, places: gl.tensor, x: gl.tensor, mask: gl.tensor) -> gl.tensor:
    operands = [places, x, mask.to(gl.int32)]
    return gl.inline_asm_elementwise(_instruction(array, code), "=&r,r,r,r,~{memory}", operands, gl.int32, False, 1)


@gluon.jit
def _read(array: gl.constexpr, places: gl.tensor, mask: gl.tensor) -> gl.tensor:
    """0 where it is masked."""
    return _on(array, "ld.shared.u8 $0, [at]" if array == "owners" else "ld.shared.b32 $0, [at]", places, places, mask)


@gluon.jit
def _write(array: gl.constexpr, places: gl.tensor, x: gl.tensor, mask: gl.tensor) -> None:
    _on(array, "st.shared.u8 [at], $2" if array == "owners" else "st.shared.b32 [at], $2", places, x, mask)


@gluon.jit(do_not_specialize=["tokens", "slots", "listed"])
def union_kernel(
    keys: Keys, merged: Keys, tokens: gl.tensor, slots: gl.tensor, listed: gl.tensor, TOKENS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """A program takes `TOKENS` lists of at most `WIDTH` indices, and writes one row of `merged`."""
    arrays = gl.allocate_shared_memory(gl.int32, [SHARED_KIB, 256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    fours = 4 * gl.arange(0, _BUCKETS // 4, _LAYOUT)
    _on("buckets", "st.shared.v4.b32 [at], {$2, $2, $2, $2}", fours, gl.zeros_like(fours), fours >= 0)
    pdl.await_previous_kernel(True)
    row, places, lists = gl.program_id(0).to(gl.int64), gl.arange(0, WIDTH, _LAYOUT), ()
    own = gl.arange(0, WIDTH, gl.BlockedLayout([WIDTH // (32 * gl.num_warps())], [32], [gl.num_warps()], [0]))
    for i in gl.static_range(TOKENS):
        token = gl.minimum(row * TOKENS + i, tokens - 1)
        length = listed if keys.lengths is None else gl.minimum(gl.load(keys.lengths + token), listed)
        exists = (own < length) & (row * TOKENS + i < tokens)
        lists += (gl.load(keys.indices + token * keys.stride_indices + own, exists, other=-1),)
    count = listed * 0
    for i in gl.static_range(TOKENS):
        barrier()
        count = _add(lists[i], slots, i * WIDTH + own, 1 << i, count)
    barrier()
    pdl.release_next_kernel(True)
    for first in range(0, count, WIDTH):
        at, is_entry = row * merged.stride_indices + first + places, first + places < count
        gl.store(merged.indices + at, _read("entries", first + places, is_entry), is_entry)
        gl.store(merged.owners + at, _read("owners", first + places, is_entry).to(gl.uint8), is_entry)
    gl.store(merged.lengths + row, count)
    keep_alive(arrays)


@gluon.jit
def _add(chosen: gl.tensor, slots: gl.tensor, places: gl.tensor, bit: gl.constexpr, count: gl.tensor) -> gl.tensor:
    """Adds one token's indices to `count` entries, and returns their new count.

    A bucket holds the place of the last index that has claimed it, times `MOST_ENTRIES`, plus an entry.
    """
    exists, buckets = chosen.to(gl.uint32) < slots.to(gl.uint32), chosen & (_BUCKETS - 1)
    last, claim = _read("buckets", buckets, exists) & (MOST_ENTRIES - 1), places * MOST_ENTRIES
    _on("buckets", "red.shared.max.s32 [at], $2", buckets, claim | last, exists)
    is_known = (last < count) & (_read("entries", last, exists) == chosen)
    barrier()
    leads = exists & ((_read("buckets", buckets, exists) & -MOST_ENTRIES) == claim)
    joins = leads & is_known
    is_new = exists & ~joins
    entry = gl.where(joins, last, count - 1 + gl.associative_scan(is_new.to(gl.int32), 0, _plus))
    _write("owners", entry, _read("owners", entry, joins) | bit, exists)
    _write("entries", entry, chosen, is_new)
    _write("buckets", buckets, claim | entry, leads & is_new)
    return count + gl.sum(is_new.to(gl.int32), 0)


@gluon.jit
def _plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b
