"""The counter that deals out tiles, after each thread block's first.

A `worklist` brings its own, with a half for each end. Otherwise it is two int64s of fresh memory, which need no launch
of their own to be zeroed. The first thread block zeroes the count and stamps the other word. The others wait for the
stamp, and whoever takes the last ticket wipes it, so that memory which is used again never shows a stale one. Where
every tile has a thread block of its own, that counter is not touched.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fused_mqa.sm90 import ptx

_STAMP = gl.constexpr(0x7FB5_7FC3_7FE9_7F97)  # NaNs in every float type, and no plausible integer


@gluon.jit
def open_counter(counter: gl.tensor, tiles: gl.tensor) -> None:
    if (gl.program_id(0) == 0) & (tiles > gl.num_programs(0)):
        gl.store(counter + 1, 0)
        gl.atomic_xchg(counter, _STAMP, sem="release")


@gluon.jit
def take(counter: gl.tensor, tiles: gl.tensor, is_first: gl.tensor) -> gl.tensor:
    """Asks for a ticket, and does not wait for it."""
    ticket = tiles
    if tiles > gl.num_programs(0):
        while is_first:
            is_first = ptx.load_acquire(counter) != _STAMP
        ticket = ptx.take_ticket(counter + 1)
    return ticket


@gluon.jit
def redeem(counter: gl.tensor, tiles: gl.tensor, ticket: gl.tensor) -> gl.tensor:
    """The next tile's index, or `tiles` and more for none. Every tile takes one ticket."""
    ticket = ptx.uniform(ticket)
    if ticket == tiles - 1:
        gl.store(counter, 0)
    return gl.num_programs(0) + ticket


@gluon.jit
def first_listed(tiles: gl.tensor, front_blocks: gl.tensor) -> gl.tensor:
    block = gl.program_id(0)
    return gl.where(block < front_blocks, block, tiles - 1 - (block - front_blocks))


@gluon.jit
def take_listed(worklist: gl.tensor, front_blocks: gl.tensor) -> gl.tensor:
    return ptx.take_wide_ticket(
        worklist, gl.to_tensor(1).to(gl.int64) << gl.where(gl.program_id(0) < front_blocks, 0, 32)
    )


@gluon.jit
def redeem_listed(worklist: gl.tensor, tiles: gl.tensor, front_blocks: gl.tensor, ticket: gl.tensor) -> gl.tensor:
    """Every tile takes one ticket, and the last one leaves the counter at 0 for the list's next launch."""
    from_front = front_blocks + ptx.uniform(ticket.to(gl.int32))
    from_back = gl.num_programs(0) - front_blocks + ptx.uniform((ticket >> 32).to(gl.int32))
    if from_front + from_back - gl.num_programs(0) == tiles - 1:
        gl.store(worklist.to(gl.pointer_type(gl.int64), bitcast=True), 0)
    index = gl.where(gl.program_id(0) < front_blocks, from_front, tiles - 1 - from_back)
    return gl.where(from_front + from_back < tiles, index, tiles)
