"""The portable kernels as an older GPU would run them, beside PyTorch's FA2: `python -m benchmarks.other_gpus [GPU]`.

GPU is a name from `tests/emulation.py`, and by default the A100. FA2 uses the same instructions on any GPU, so the
ratio compares like with like. It remains an estimate, since the GPU at hand has a balance of its own.
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

import fused_mqa
from fused_mqa import reference
from tests.emulation import GPUS, emulate

BATCH, LENGTH, MODEL_WIDTH, ROUNDS = 4, 4096, 2048, 3
# The width of a head, the query heads for each KV head, and whether the mask is causal.
CASES = list(product((64, 128, 256), (1, 4), (False, True)))


def fa2(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def passes(attend: Callable[..., Tensor], tensors: Sequence[Tensor], causal: bool) -> list[Callable[[], Any]]:
    """The forward and the backward pass over q, k, v and the output's gradient. Each returns a tuple of tensors."""
    *qkv, d_out = tensors
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves, causal=causal)
    return [lambda: (attend(*qkv, causal=causal),), partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)]


def errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    """`exact` is of the last sequence and the last KV head."""
    return [float((x[-1:, :, -y.shape[2] :] - y).norm() / y.norm()) for x, y in zip(results, exact, strict=True)]


def compare(dim: int, group: int, causal: bool) -> list[tuple[float, float]]:
    """Our milliseconds and FA2's, for each pass. Exits if an error of ours is over twice FA2's."""
    heads, groups = MODEL_WIDTH // dim // group, (group, 1, 1, group)
    tensors = [torch.randn(BATCH, LENGTH, heads * n, dim, dtype=torch.bfloat16, device="cuda") for n in groups]
    sample = [x[-1:, :, -n:].double() for x, n in zip(tensors, groups, strict=True)]
    # FA2 counts with the faster of two layouts: ours, and PyTorch's usual one, with the heads outermost.
    by_head = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    contenders = (reference.attention, sample), (fused_mqa.attention, tensors), (fa2, tensors), (fa2, by_head)
    times = []
    for exact, *calls in zip(*(passes(*each, causal) for each in contenders), strict=True):
        right = exact()
        ours, theirs = (errors(call(), right) for call in calls[:2])
        if not all(own <= 2 * other for own, other in zip(ours, theirs, strict=True)):
            sys.exit(f"wrong result at {dim=}, {group=}, {causal=}: errors of {ours}, beside FA2's {theirs}")
        rounds = [[do_bench(call, warmup=5, rep=25, return_mode="median") for call in calls] for _ in range(ROUNDS)]
        own, *others = map(statistics.median, zip(*rounds, strict=True))
        times.append((own, min(others)))
    return times


def main(gpu: str = "A100") -> None:
    if gpu not in GPUS:
        sys.exit(f"unknown GPU {gpu!r}; choose one of {', '.join(GPUS)}")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < GPUS[gpu].capability:
        sys.exit(f"this needs an {gpu} or a later GPU")
    emulate(gpu)
    torch.manual_seed(0)
    print(f"An {gpu}'s code on {torch.cuda.get_device_name()}; bf16, {BATCH} x {LENGTH} tokens")
    print(
        "width group causal" + "".join(f"{name + ', ms':>14}{'FA2':>8}{'speed':>7}" for name in ("prefill", "backward"))
    )
    speeds = []
    for dim, group, causal in CASES:
        times = compare(dim, group, causal)
        speeds.append([other / own for own, other in times])
        figures = "".join(f"{own:14.3f}{other:8.3f}{other / own:7.2f}" for own, other in times)
        print(f"{dim:5}{group:6}{causal!s:>7}{figures}", flush=True)
    for name, summary in (("geomean", statistics.geometric_mean), ("lowest", min)):
        print(f"{name:18}" + "".join(f"{summary(each):29.2f}" for each in zip(*speeds, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:2])
