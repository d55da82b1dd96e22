"""The Hopper latent kernel: works out its program's schedule, and gives each warp its role.

An output of 64 rows by 512 columns fills the registers of two warpgroups, so a third makes their weights:

    producer --keys--> scores --weights--> values, values --free slots--> producer
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fused_mqa.common.scores import Scores
from fused_mqa.common.tensors import View
from fused_mqa.latent import pieces
from fused_mqa.latent.hopper.buffers import allocate
from fused_mqa.latent.hopper.producer import Sources, produce
from fused_mqa.latent.hopper.scores import Queries, make_weights
from fused_mqa.latent.hopper.values import add_values
from fused_mqa.sm90 import ptx
from fused_mqa.sm90.boxes import Boxes
from fused_mqa.sm90.layouts import batch_layout
from fused_mqa.split import scheduler
from fused_mqa.split.arguments import Destinations, Lengths, Sizes
from fused_mqa.split.results import clear_padding

# For each thread at launch. The roles then share out 4 x 128, and the scores' warpgroup gets what the others leave.
REGISTERS = 128

_STRIDES = [f"{q}_stride_{axis}" for q in ("main", "rope") for axis in ("batch", "row", "head")]
_STRIDES += [f"{cache}_stride_{axis}" for cache in ("latents", "ropes") for axis in ("batch", "row")]


@gluon.jit(do_not_specialize=[*Sizes._fields, *_STRIDES, "stride_table", "last_row", "last_page"])
def latent_kernel(
    main: gl.tensor, main_stride_batch: gl.tensor, main_stride_row: gl.tensor, main_stride_head: gl.tensor,
    rope: gl.tensor, rope_stride_batch: gl.tensor, rope_stride_row: gl.tensor, rope_stride_head: gl.tensor,
    latents: tma.tensor_descriptor, latents_stride_batch: gl.tensor, latents_stride_row: gl.tensor,
    ropes: tma.tensor_descriptor, ropes_stride_batch: gl.tensor, ropes_stride_row: gl.tensor,
    rows: gl.tensor, page_table: gl.tensor, stride_table: gl.tensor, last_row: gl.tensor, last_page: gl.tensor,
    lengths: Lengths, scores: Scores, results: Destinations,
    batch: gl.tensor, q_len: gl.tensor, q_rows: gl.tensor, capacity: gl.tensor,
    cached: gl.tensor, new: gl.tensor, left: gl.tensor, right: gl.tensor, workers: gl.tensor, spec: gl.constexpr,
) -> None:  # fmt: skip
    """`main` and `rope` are those columns of Q, with strides that count 16 bytes."""
    ptx.declare()
    buffers = allocate(latents.dtype)
    fence_async_shared()
    ptx.follow_previous_kernel()
    sizes = Sizes(batch, q_len, q_rows, capacity, cached, new, left, right, workers)
    sequences = gl.arange(0, spec.batch_block, batch_layout(spec.batch_block))
    stream, cursor = scheduler.begin(lengths, sizes, pieces.locate(spec)[0], sequences, spec)
    work = pieces.Work(lengths, sizes, stream)
    q_main = View(main, main_stride_batch, main_stride_row, main_stride_head, 1)
    queries = Queries(q_main, View(rope, rope_stride_batch, rope_stride_row, rope_stride_head, 1), scores)
    cache = Boxes(latents, latents_stride_batch, latents_stride_row), Boxes(ropes, ropes_stride_batch, ropes_stride_row)
    sources = Sources(cache[0], cache[1], rows, page_table, stride_table, last_row, last_page)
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
    clear_padding(results, lengths, gl.arange(0, spec.v_dim, gl.BlockedLayout([4], [32], [4], [0])), sizes, spec)
