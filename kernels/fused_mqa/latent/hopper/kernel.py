"""The Hopper latent kernel: works out its program's schedule, and gives each warp its role.

An output of 64 rows by 512 columns fills the registers of two warpgroups, so a third makes their weights:

    producer --keys--> scores --weights--> values, values --free slots--> producer
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fused_mqa.common import unowned
from fused_mqa.common.addressing import View
from fused_mqa.decode.arguments import Destinations, Lengths, Sizes
from fused_mqa.latent import scheduler
from fused_mqa.latent.hopper.buffers import allocate
from fused_mqa.latent.hopper.producer import Sources, produce
from fused_mqa.latent.hopper.scores import Queries, make_weights
from fused_mqa.latent.hopper.values import add_values
from fused_mqa.latent.hopper.work import Work
from fused_mqa.sm90 import ptx
from fused_mqa.sm90.boxes import Boxes
from fused_mqa.sm90.layouts import batch_layout

# For each thread at launch. The roles then share out 4 x 128, and the scores' warpgroup gets what the others leave.
REGISTERS = 128

_STEPS = [f"{q}_per_{axis}" for q in ("main", "rope") for axis in ("entry", "token", "head")]
_STEPS += [f"{cache}_per_{axis}" for cache in ("latents", "ropes") for axis in ("entry", "row")]


@gluon.jit(do_not_specialize=[*Sizes._fields, *_STEPS, "table_step"])
def latent_kernel(
    main: gl.tensor, main_per_entry: gl.tensor, main_per_token: gl.tensor, main_per_head: gl.tensor,
    rope: gl.tensor, rope_per_entry: gl.tensor, rope_per_token: gl.tensor, rope_per_head: gl.tensor,
    latents: tma.tensor_descriptor, latents_per_entry: gl.tensor, latents_per_row: gl.tensor,
    ropes: tma.tensor_descriptor, ropes_per_entry: gl.tensor, ropes_per_row: gl.tensor,
    rows: gl.tensor, page_table: gl.tensor, table_step: gl.tensor, lengths: Lengths, sinks: gl.tensor,
    results: Destinations, scale: gl.tensor, batch: gl.tensor, q_len: gl.tensor, q_rows: gl.tensor, capacity: gl.tensor,
    cached: gl.tensor, new: gl.tensor, left: gl.tensor, right: gl.tensor, workers: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """`main` and `rope` are those columns of Q, with strides that count 16 bytes."""
    ptx.declare()
    buffers = allocate(latents.dtype)
    fence_async_shared()
    ptx.follow_previous_kernel()
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    line, cursor = scheduler.begin(lengths, sizes, gl.arange(0, spec.batch_block, batch_layout(spec.batch_block)), spec)
    work = Work(lengths, sizes, line)
    q_main = View(main, main_per_entry, main_per_token, main_per_head, 1)
    queries = Queries(q_main, View(rope, rope_per_entry, rope_per_token, rope_per_head, 1), scale, sinks)
    cache = Boxes(latents, latents_per_entry, latents_per_row), Boxes(ropes, ropes_per_entry, ropes_per_row)
    sources = Sources(cache[0], cache[1], rows, page_table, table_step)
    gl.warp_specialize(
        [
            (make_weights, (queries, results, buffers, work, cursor, spec)),
            (add_values, (results, buffers, work, cursor, 0, spec)),
            (add_values, (results, buffers, work, cursor, 1, spec)),
            (produce, (sources, buffers, work, cursor, spec)),
        ],
        [4, 4, 1],
        [160, 160, 24],
    )
    if lengths.cu_q is not None:
        out = unowned.OutRows(results.out, spec.heads * spec.v_dim, spec.v_dim, spec.v_dim)
        column = gl.arange(0, spec.v_dim, gl.BlockedLayout([4], [32], [4], [0]))
        unowned.clear(out, results.lse, lengths.cu_q, batch, q_rows, spec.heads, column)
