"""A small Triton prefill kernel, and the two functions through which own-kernel.yaml benchmarks it."""

import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def _attend(Q, K, V, Out, length, group, scale, CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    tile, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows, dims = tile * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DIM)
    own = (head * length + rows[:, None]) * DIM + dims
    q = tl.load(Q + own, mask=rows[:, None] < length, other=0)
    top = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, DIM], tl.float32)
    end = tl.minimum((tile + 1) * BLOCK, length) if CAUSAL else length
    for start in range(0, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        shared = (head // group * length + keys[:, None]) * DIM + dims
        k = tl.load(K + shared, mask=keys[:, None] < length, other=0)
        v = tl.load(V + shared, mask=keys[:, None] < length, other=0)
        seen = keys[None, :] <= (rows[:, None] if CAUSAL else length - 1)
        scores = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        out = out * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        total, top = total * decay + tl.sum(weights, 1), new_top
    tl.store(Out + own, out / total[:, None], mask=rows[:, None] < length)


def heads_first(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Not timed: stores each tensor heads first, as the kernel reads it, so that `attend` has nothing to copy."""
    return tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, num_warps: int = 4) -> torch.Tensor:
    """Timed. Takes and returns `[batch, seq, heads, dim]`."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    batch, heads, length, dim = q.shape
    if k.shape[2] != length:
        raise NotImplementedError("queries and keys must be equally long")
    if dim not in (16, 32, 64, 128):
        raise NotImplementedError("head_dim must be a power of two from 16 to 128")
    if v.shape != k.shape:
        raise NotImplementedError("keys and values must be equally wide")
    out = torch.empty_like(q)
    grid = (triton.cdiv(length, BLOCK), batch * heads)
    _attend[grid](q, k, v, out, length, heads // k.shape[1], dim**-0.5, causal, dim, BLOCK, num_warps=num_warps)
    return out.transpose(1, 2)
