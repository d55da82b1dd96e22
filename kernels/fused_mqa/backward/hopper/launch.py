"""Launches the Hopper backward kernel, and makes gradients of its sums."""

import functools

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fused_mqa.backward.hopper.jobs import KEYS
from fused_mqa.backward.hopper.kernel import REGISTERS, BackwardSpec, backward_kernel
from fused_mqa.backward.hopper.sums import layout
from fused_mqa.backward.preprocess import TILE, shared_arguments
from fused_mqa.backward.unpack import unpack
from fused_mqa.call.problem import Problem
from fused_mqa.common import devices
from fused_mqa.common.launcher import Kernel, kernel
from fused_mqa.sm90 import boxes

_L2_SHARE = 0.65


@functools.cache
def _kernel(spec: BackwardSpec) -> Kernel:
    constants = BackwardSpec(*map(tl.constexpr, vars(spec).values()))
    return kernel(backward_kernel, constants, **{"num_warps": 8} if spec.wide else {"maxnreg": REGISTERS})


def launch(problem: Problem, d_out: Tensor, stats: Tensor, d_q: Tensor | None, d_k: Tensor, d_v: Tensor) -> None:
    """Only heads wider than 128 can do without `d_q`."""
    options, heads, dim, q_slots = problem.options, problem.heads, problem.tile_dim, stats.shape[1]
    spec = BackwardSpec(dim > 128, options.deterministic, problem.mask)
    keys = TILE.value if spec.wide else KEYS.value
    k_slots = problem.k_slots(keys)
    # A job has one query head, so that one KV head fills the GPU. A group's shares of dK and dV are added by atomics
    # or, where the order matters, kept apart and summed.
    per_sum = 1 if spec.ordered else problem.group
    kv_shape = 2, heads // per_sum, k_slots * keys, dim
    kv_sums = stats.new_zeros(kv_shape) if per_sum > 1 else d_k.new_empty(kv_shape)
    q_sums = tickets = turns = None
    if d_q is not None:
        q_sums = (stats.new_empty if spec.ordered else stats.new_zeros)(heads * q_slots, TILE.value * dim)
    if not spec.wide:
        counters = stats.new_zeros(4 + heads * q_slots * spec.ordered, dtype=torch.int32)
        tickets, turns = counters, counters[4:] if spec.ordered else None
    box, jobs = boxes.Box(problem.q.dtype, TILE.value, 1, dim), k_slots * heads
    _kernel(spec)[(jobs if spec.wide else min(jobs, devices.limits(stats.device).sms),)](
        *(field for x in (problem.q, problem.k, problem.v, d_out) for field in boxes.describe(x, box)),
        TensorDescriptor.from_tensor(stats.flatten(), [TILE.value], NVMMASharedLayout(0, 32, rank=1)),
        *(q_sums, *kv_sums, tickets, turns),
        *shared_arguments(problem),
        *(k_slots, _section(problem), per_sum),
    )
    if d_q is not None and q_sums is not None:
        unpack(problem, q_sums, layout(dim), d_q, written=turns)
    for sums, gradient in zip(kv_sums, (d_k, d_v), strict=True):
        unpack(problem, sums, layout(dim), gradient, keys, problem.group // per_sum)


def _section(problem: Problem) -> int:
    """The heads whose Q, dO and float32 sums stay in the L2 together. It divides the number of heads."""
    fitting = _L2_SHARE * devices.limits(problem.q.device).l2_bytes / (max(problem.max_q, 1) * problem.tile_dim * 8)
    return max(n for n in range(1, problem.heads + 1) if problem.heads % n == 0 and n <= max(fitting, 1))
