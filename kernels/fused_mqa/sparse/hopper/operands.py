"""Where both kernels find a token's indices and keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.sm90 import ptx
from fused_mqa.sparse.arguments import Keys, Place, share_of

KEYS, GROUPS = gl.constexpr(64), gl.constexpr(4)  # a group is 128 columns, whose codes share a scale
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
EIGHTHS = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
# An e4m3 code that is sign-extended and shifted by 4 is a bfloat16 of 2**-120 times its value. That is made up in two
# halves, since no scale or query could take all of it.
HALF_GAIN = gl.constexpr(2.0**60)


class Share(NamedTuple):
    """A program's `count` indices, into a cache of so many `slots`."""

    indices: gl.tensor
    owners: gl.tensor
    count: gl.tensor
    slots: gl.tensor


@gluon.jit
def find_share(
    keys: Keys, slots: gl.tensor, listed: gl.tensor, place: Place, splits: gl.tensor, spec: gl.constexpr
) -> Share:
    first, end = share_of(keys, listed, place, splits, spec)
    start = place.token * keys.stride_indices + first
    owners = keys.indices if keys.owners is None else keys.owners
    return Share(keys.indices + start, owners + start, gl.maximum(end - first, 0), slots)


@gluon.jit
def count_blocks(share: Share) -> gl.tensor:
    return (share.count + KEYS - 1) // KEYS


@gluon.jit
def load_indices(share: Share, block: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Past the share's end they are -1."""
    places = block * KEYS + gl.arange(0, KEYS, LAYOUT)
    return gl.load(share.indices + places, places < share.count, other=-1)


@gluon.jit
def is_key(share: Share, chosen: gl.tensor) -> gl.tensor:
    return chosen.to(gl.uint32) < share.slots.to(gl.uint32)


@gluon.jit
def key_rows(keys: Keys, chosen: gl.tensor, PAGE_SIZE: gl.constexpr) -> gl.tensor:
    rows = keys.data + (chosen // PAGE_SIZE).to(gl.int64) * keys.stride_page
    if PAGE_SIZE > 1:
        rows += (chosen % PAGE_SIZE).to(gl.int64) * keys.stride_token
    return gl.multiple_of(rows, 16)


@gluon.jit
def prefetch(rows: gl.tensor, exists: gl.tensor, SIZE: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> None:
    """Rows of so many bytes, into the L2, by `COUNT` places that between them meet each of a row's lines.

    A stand-in for those that do not exist would be slow, since all SMs would ask for the same lines.
    """
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    places = gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT)) * ((SIZE - 1) // (COUNT - 1))
    addresses = gl.convert_layout(rows.to(gl.int64), EACH_ROW, assert_trivial=True)[:, None] + places[None, :]
    ptx.prefetch(addresses, gl.convert_layout(exists, EACH_ROW, assert_trivial=True)[:, None])
