"""A problem in plain PyTorch, for devices that Triton does not serve and as the last fallback."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fused_mqa import reference
from fused_mqa.call import features
from fused_mqa.call.problem import Gradients, Problem, Results
from fused_mqa.call.storage import E4M3, Descales, Packing
from fused_mqa.formats import cache, centre

# Bound now, since `use_for_sdpa` replaces the name.
torch_sdpa = torch.nn.functional.scaled_dot_product_attention
# The math backend would hold every score at once.
_FUSED_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_FUSED_SUPPORTS = frozenset({"softmax_scale", "window_size", "head_dim_v"})
SUPPORTS = frozenset(
    {*features.WEIGHING, "return_softmax_lse", "qv", "e4m3", "format", "head_dim_v"}
    | {*features.tensors_of("packing", "cache", "new", "rotary", "descales")}
)

# Batch entries and rows.
Index = tuple[slice, slice]
# A faster way than the reference. It returns None for what it cannot do.
Shortcut = Callable[[Problem], Any]


def run(problem: Problem, attend: Shortcut = lambda _: None, differentiate: Shortcut = lambda _: None) -> Any:
    """`attend` gets no new tokens. An FP8 problem runs in 16 bits."""
    features.require(problem.features, SUPPORTS, "the PyTorch path")
    if problem.upstream:
        return differentiate(problem) or _differentiate(problem)
    rest = problem
    if problem.cache:
        rest = _append(problem)
    elif problem.rotary and not problem.packing:
        q, k = with_rope(problem, problem.q, problem.k)
        rest = replace(problem, q=q, k=k, rotary=None)
    results = blank(rest) if rest.q is None else (not rest.is_empty and attend(rest)) or _attend(rest)
    if problem.cache and rest.cache and (new := problem.new):
        before, after = problem.lengths()
        is_lost = (after == before) & (
            (new.k.shape[1] if new.counts is None else new.counts.clamp(max=new.k.shape[1])) > 0
        )
        if new.overflowed is not None:
            is_lost = new.overflowed.logical_or_(is_lost)
            problem.cache.cache_seqlens.copy_(after)
        spoil(problem, results, is_lost)
    elif problem.cache and problem.cache.is_lost is not None:
        spoil(problem, results, problem.cache.is_lost)
    return results


def spoil(problem: Problem, results: Results, is_lost: Tensor) -> None:
    """Gives NaN to the queries of these sequences, which lack some of their tokens."""
    (out, lse), rows = results, is_lost[:, None]
    if out is None or not len(is_lost):
        return
    if packing := problem.packing:
        starts, ends = spans(packing.cu_seqlens_q, packing.seqused_q, problem.q)
        row = torch.arange(out.shape[1], device=out.device)
        rows = rows & (starts[:, None] <= row) & (row < ends[:, None])
        rows = rows.any(0, keepdim=True) if problem.packs_q else rows
    out.masked_fill_(rows[:, :, None, None], torch.nan)
    if lse is not None:
        lse.masked_fill_(rows[:, None], torch.nan)


def blank(problem: Problem) -> Results:
    """The results of rows that belong to no sequence."""
    if problem.q is None:
        return None, None
    out = problem.q.new_zeros(problem.out_shape, dtype=problem.out_dtype)
    wants_lse = problem.options.return_softmax_lse
    return out, out.new_full(problem.lse_shape, -torch.inf, dtype=torch.float32) if wants_lse else None


def attend_fused(problem: Problem) -> Results | None:
    """PyTorch's own kernels, where they need no mask."""
    options = problem.options
    causal = options.window_size == (-1, 0) and problem.max_q == problem.max_k
    is_plain = problem.cache is None and not features.missing(problem.features, _FUSED_SUPPORTS)
    if not (is_plain and options.softmax_scale > 0 and (causal or options.window_size == (-1, -1))):
        return None
    q, k, v = (x.transpose(1, 2) for x in (problem.q, problem.k, problem.v))
    try:
        with sdpa_kernel(_FUSED_BACKENDS), warnings.catch_warnings(action="ignore"):
            out = torch_sdpa(q, k, v, is_causal=causal, scale=options.softmax_scale, enable_gqa=True)
    except RuntimeError:
        return None
    return out.transpose(1, 2).contiguous(), None


def with_rope(problem: Problem, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """A prefill problem's RoPE, if it has one, on sequences of one length."""
    if not problem.rotary:
        return q, k
    positions = torch.arange(k.shape[1], device=k.device), torch.arange(-q.shape[1], 0, device=q.device) + k.shape[1]
    return _rotate(problem, q, positions[1]), _rotate(problem, k, positions[0])


def read(problem: Problem, row: int, length: int) -> tuple[Tensor, Tensor]:
    """A cache row's first keys and values in float32, with a `KVCache`'s encoding undone."""
    assert problem.cache
    table = problem.cache.page_table
    k, v = (reference.read_cache(x, row, length, table) for x in (problem.k, problem.v))
    if problem.encoding is None:
        return k.float(), v.float()
    scales = reference.read_cache(problem.encoding.scales, row, length, table)
    if (centres := problem.encoding.centres) is None:
        own = scales.new_zeros(())
    else:
        own = centres[row] if table is None else centres[table[row, :1].clamp(0, len(centres) - 1)]
    return cache.decode(k, v, scales, own, problem.encoding, problem.format)


def spans(offsets: Tensor | None, used: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's first row and its end, held within `x` as the kernels hold them."""
    if offsets is None:
        starts = x.new_zeros(len(x), dtype=torch.int32)
        ends = starts + x.shape[1]
    else:
        offsets = offsets.clamp(0, x.shape[1]).cummax(0).values
        starts, ends = offsets[:-1], offsets[1:]
    return starts, ends if used is None else starts + used.clamp(min=0).minimum(ends - starts)


def _rotate(problem: Problem, x: Tensor, positions: Tensor) -> Tensor:
    assert problem.rotary
    cos, sin = (table.float() if table.dtype == E4M3 else table for table in problem.rotary[:2])
    return reference.rotate(x, cos, sin, problem.options.rotary_interleaved, positions.clamp(0, len(cos) - 1))


def _append(problem: Problem) -> Problem:
    """A failed call may have written its new tokens already. Writing them again changes nothing."""
    assert problem.cache
    q, (before, after) = problem.q, problem.lengths()
    if problem.new is None:
        return problem.after_append(q, after)
    k, v = problem.new.k.float(), problem.new.v.float()
    if rotary := problem.rotary:
        origins = (before if rotary.rotary_seqlens is None else rotary.rotary_seqlens)[:, None]
        k = _rotate(problem, k, origins + torch.arange(k.shape[1], device=k.device))
        if q is not None:
            offsets = torch.arange(q.shape[1], device=q.device) * problem.is_masked
            q = _rotate(problem, q.to(problem.out_dtype), origins + offsets)
    where = before, after - before, problem.cache.cache_batch_idx, problem.cache.page_table
    if problem.encoding:
        k, v, words = cache.encode(k, v, centre.update(problem, k, before, after), problem.encoding, problem.format)
        reference.write_cache(problem.encoding.scales, words, *where)
    _, k_descale, v_descale = problem.descales or Descales()
    for target, x, descale in ((problem.k, k, k_descale), (problem.v, v, v_descale)):
        if descale is not None and problem.new.k.dtype != E4M3:
            x = x / descale[:, None, :, None]
        is_rounded_here = target.dtype == E4M3 and x.dtype != E4M3
        reference.write_cache(target, cache.as_e4m3(x) if is_rounded_here else x.to(target.dtype), *where)
    return problem.after_append(q, after)


def _sequences(problem: Problem) -> list[tuple[Index, Index]]:
    """Indices into q and into k: of the whole batch, or of each sequence, which waits for the GPU."""
    if problem.q.numel() == 0 or problem.sequences == 0:
        return []
    if not (problem.packing or problem.cache or problem.descales):
        return [((slice(None), slice(None)),) * 2]
    cu_q, cu_k, used_q, used_k = problem.packing or Packing()
    queries = _indices(None, *spans(cu_q, used_q, problem.q), is_packed=cu_q is not None)
    if cached := problem.cache:
        starts = torch.zeros_like(cached.cache_seqlens) if cached.cache_leftpad is None else cached.cache_leftpad
        keys = _indices(cached.cache_batch_idx, starts.clamp(min=0), cached.cache_seqlens, is_packed=False)
    else:
        keys = _indices(None, *spans(cu_k, used_k, problem.k), is_packed=cu_k is not None)
    return list(zip(queries, keys, strict=True))


def _indices(entries: Tensor | None, starts: Tensor, ends: Tensor, is_packed: bool) -> Iterator[Index]:
    chosen = range(len(starts)) if entries is None else entries.tolist()
    for entry, start, end in zip(chosen, starts.tolist(), ends.tolist(), strict=True):
        yield slice(0, 1) if is_packed else slice(entry, entry + 1), slice(start, end)


def _attend(problem: Problem) -> Results:
    out, lse = blank(problem)
    for sequence, (queries, keys) in enumerate(_sequences(problem)):
        if problem.cache:
            k, v = (x[None, keys[1]] for x in read(problem, keys[0].start, keys[1].stop))
            if problem.format:  # rounding may have carried a value past the largest float16
                v = v.clamp(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max)
        else:
            k, v = problem.k[keys], problem.v[keys]
        operands = zip((problem.q[queries], k, v), problem.descales or Descales(), strict=True)
        q, k, v = (_widened(x, descale, sequence) for x, descale in operands)
        qv = None if problem.qv is None else problem.qv[queries]
        out[queries], row_lse = reference.attention(
            *with_rope(problem, q, k), v, qv=qv, **problem.weighing, return_softmax_lse=True
        )
        if lse is not None:
            lse.mT[queries] = row_lse.mT
    return out, lse


def _widened(x: Tensor, descale: Tensor | None, sequence: int) -> Tensor:
    if descale is None:
        return x.float() if x.dtype == E4M3 else x
    return x.float() * descale[sequence].repeat_interleave(x.shape[2] // descale.shape[1])[:, None]


def _differentiate(problem: Problem) -> Gradients:
    assert problem.upstream
    _, _, d_out, d_lse = problem.upstream
    d_q, d_k, d_v = (x.new_zeros(x.shape) for x in (problem.q, problem.k, problem.v))
    for queries, keys in _sequences(problem):
        q, k = with_rope(problem, problem.q[queries], problem.k[keys])
        d_row_lse = None if d_lse is None else d_lse.mT[queries].mT
        *rotated, d_v[keys] = reference.gradients(q, k, problem.v[keys], d_out[queries], d_row_lse, **problem.weighing)
        d_q[queries], d_k[keys] = with_rope(problem.with_inverse_rope(), *rotated)
    return d_q, d_k, d_v
