"""A Triton decode kernel into which `fault` plants one common mistake. Every form gives the right result."""

import torch
import triton
import triton.language as tl

BLOCK = 64  # keys at a time
ROWS = 16  # the fewest that tl.dot takes; a program's query heads fill the first of them


@triton.jit(do_not_specialize=["first_job"])
def _decode(Q, K, V, Lengths, Out, first_job, jobs, slots, scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,  # noqa: ANN001, ANN202
    PACKED: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, FAULT: tl.constexpr):  # fmt: skip
    """A job is PACKED query heads of one sequence, which share their keys and values."""
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM)
    for job in range(first_job + tl.program_id(0), first_job + jobs, tl.num_programs(0)):
        sequence, head = job // (HEADS // PACKED), job % (HEADS // PACKED) * PACKED
        own = (job * PACKED + rows[:, None]) * DIM + dims[None, :]
        q = tl.load(Q + own, mask=rows[:, None] < PACKED, other=0)
        length = tl.load(Lengths + sequence)
        cache = (tl.cast(sequence, tl.int64) * slots * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM
        top = tl.full([ROWS], -float("inf"), tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        out = tl.zeros([ROWS, DIM], tl.float32)
        for start in range(0, length, BLOCK):
            keys = start + tl.arange(0, BLOCK)
            tile = cache + keys[:, None] * (KV_HEADS * DIM) + dims[None, :]
            if FAULT == "uncoalesced":  # neighbouring threads read different keys, which lie far apart
                flat = tl.arange(0, DIM * BLOCK)
                key, dim = start + flat % BLOCK, flat // BLOCK
                k = tl.load(K + cache + key * (KV_HEADS * DIM) + dim, mask=key < length, other=0).reshape(DIM, BLOCK)
            elif FAULT == "bank-conflicts":  # a transpose through shared memory, with no padding or swizzle
                k = tl.load(K + tile, mask=keys[:, None] < length, other=0).reshape(BLOCK * DIM)
                flat = tl.arange(0, DIM * BLOCK)
                k = tl.gather(k, flat % BLOCK * DIM + flat // BLOCK, 0).reshape(DIM, BLOCK)
            else:
                k = tl.load(K + tile, mask=keys[:, None] < length, other=0).T
            v = tl.load(V + tile, mask=keys[:, None] < length, other=0)
            scores = tl.where(keys[None, :] < length, tl.dot(q, k) * scale, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            out = out * decay[:, None] + tl.dot(weights.to(v.dtype), v)
            total, top = total * decay + tl.sum(weights, 1), new_top
        tl.store(Out + own, out / total[:, None], mask=rows[:, None] < PACKED)


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cache_seqlens: torch.Tensor, causal: bool, fault: str = "none"
) -> torch.Tensor:
    """Takes one query token of each sequence, and contiguous `[batch, seq, heads, dim]` tensors."""
    batch, tokens, heads, dim = q.shape
    slots, kv_heads = k.shape[1:3]
    if tokens != 1 or heads // kv_heads > ROWS or dim not in (64, 128) or v.shape != k.shape:
        raise NotImplementedError("only one token, at most 16 heads for each KV head, and a width of 64 or 128")
    packed = 1 if fault == "rereads" else heads // kv_heads
    jobs = batch * heads // packed
    jobs_per_launch = kv_heads if fault == "many-launches" else jobs
    programs = min(16, jobs) if fault == "few-programs" else jobs_per_launch
    registers = 32 if fault == "spills" else None
    out = torch.empty_like(q)
    for first_job in range(0, jobs, jobs_per_launch):
        _decode[programs, 1, 1](
            q, k, v, cache_seqlens, out, first_job, jobs_per_launch, slots, dim**-0.5,
            heads, kv_heads, packed, dim, BLOCK, ROWS, fault, num_stages=2, maxnreg=registers,
        )  # fmt: skip
    return out
