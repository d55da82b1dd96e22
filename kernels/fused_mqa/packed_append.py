"""A step whose new keys and values are packed, as FA3's `cu_seqlens_k_new` describes them.

The append kernel takes as many tokens from each sequence. So a first call appends each new token as a sequence of its
own, without queries, and a second one attends. Neither waits for the GPU.
"""

from typing import Any

import torch
from torch import Tensor

from fused_mqa import reference
from fused_mqa.api import decode_problem, fused_mqa_kernel
from fused_mqa.call import checks
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3, Descales, Rotary
from fused_mqa.dispatch import derivatives
from fused_mqa.fallback import pytorch


def append_and_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, offsets: Any, **keywords: Any
) -> Any:
    """`fused_mqa_kernel`, where sequence i appends rows `offsets[i]` to `offsets[i + 1] - 1` of k and v.

    Without `offsets`, k and v are [batch, tokens, kv_heads, dim].
    """
    rotary = Rotary(*(keywords.pop(name) for name in Rotary._fields))
    problem = decode_problem(q, k_cache, v_cache, **keywords)
    k, v, offsets = _checked(problem, k, v, offsets, rotary)
    before, _ = problem.lengths()
    counts, sequence, place = _owners(offsets, len(k))
    after = torch.where(before + counts <= problem.capacity, before + counts, before)
    origins = before if rotary.rotary_seqlens is None else rotary.rotary_seqlens
    is_written = (place >= 0) & (place < (after - before)[sequence])
    rows, descales = keywords["cache_batch_idx"], problem.descales or Descales()

    appended = fused_mqa_kernel(
        *(q.new_empty(len(k), 0, *q.shape[-2:]), k_cache, v_cache, k[:, None], v[:, None]),
        qv=None if problem.qv is None else q.new_empty(len(k), 0, problem.heads, problem.v_dim),
        cache_seqlens=torch.where(is_written, before[sequence] + place, problem.capacity),  # a full one takes nothing
        cache_batch_idx=sequence if rows is None else rows[sequence],
        page_table=keywords["page_table"],
        rotary_cos=rotary.rotary_cos,
        rotary_sin=rotary.rotary_sin,
        rotary_seqlens=origins[sequence] + place,
        rotary_interleaved=problem.options.rotary_interleaved,
        k_descale=None if descales.k_descale is None else descales.k_descale[sequence],
        v_descale=None if descales.v_descale is None else descales.v_descale[sequence],
    )
    if rotary.rotary_cos is not None and problem.sequences:
        q, keywords["q_descale"] = _rotated(problem, rotary, origins).reshape(q.shape), None
    keywords["cache_seqlens"] = after
    results = fused_mqa_kernel(q, k_cache, v_cache, **keywords)
    with torch.no_grad():
        out, lse = (results, None) if isinstance(results, Tensor) else results
        if problem.packs_q:
            out, lse = out[None], None if lse is None else lse[None]
        pytorch.spoil(problem, (out, lse), after < before + counts)
    if not appended.requires_grad:
        return results
    if isinstance(results, Tensor):
        return derivatives.refusing(results, [results, appended], checks.NO_DECODE_BACKWARD)
    return tuple(derivatives.refusing(x, [x, appended], checks.NO_DECODE_BACKWARD) for x in results)


def _checked(problem: Problem, k: Any, v: Any, offsets: Any, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
    """Packed k and v, and their offsets. The call that appends them checks the rest."""
    assert problem.cache
    batch, device = problem.sequences, problem.k.device
    if problem.cache.cache_seqlens is None and problem.host_length is None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    form = "[batch, tokens, kv_heads, dim]" if offsets is None else "[tokens, kv_heads, dim] beside cu_seqlens_k_new"
    for name, x, width in (("k", k, problem.head_dim), ("v", v, problem.v_dim)):
        shape = checks.check_tensor(name, x, device).shape
        if shape != (*((batch, *k.shape[1:2]) if offsets is None else k.shape[:1]), problem.kv_heads, width):
            raise ValueError(f"{name} must be {form}, like the cache and each other, but its shape is {list(shape)}")
    if offsets is None:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=device) * k.shape[1]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    checks.check_int32("cu_seqlens_k_new", offsets, device)
    if offsets.shape != (batch + 1,):
        raise ValueError(f"cu_seqlens_k_new must be [{batch + 1}] for {batch} sequences, not {list(offsets.shape)}")
    longest = problem.capacity
    if problem.host_length is not None:
        longest = min(longest, checks.check_count("cache_seqlens", problem.host_length) + len(k))
    if rotary.rotary_seqlens is not None:
        checks.check_int32("rotary_seqlens", rotary.rotary_seqlens, device)
        checks.check_entries("rotary_seqlens", rotary.rotary_seqlens, batch)
    elif isinstance(cos := rotary.rotary_cos, Tensor) and cos.ndim == 2:
        checks.check_positions(cos, longest)
    return (k, v, offsets) if batch else (k[:0], v[:0], offsets)


def _owners(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's number of rows, and each row's sequence and its place there. A row of none lies outside one."""
    offsets = offsets.clamp(0, rows).cummax(0).values
    row = torch.arange(rows, dtype=torch.int32, device=offsets.device)
    # Not a search of `offsets[1:-1]`, which gives other results under torch 2.11's Inductor on a GPU.
    sequence = (torch.searchsorted(offsets, row, right=True, out_int32=True) - 1).clamp(0, max(0, len(offsets) - 2))
    return offsets.diff(), sequence, row - offsets[sequence]


def _rotated(problem: Problem, rotary: Rotary, origins: Tensor) -> Tensor:
    """q in 16 bits, after its descale and RoPE."""
    entries, rows, _, _ = problem.q.shape
    if problem.packing is None:
        sequence, place = (torch.arange(size, device=origins.device) for size in (entries, rows))
        sequence = sequence[:, None]
    else:
        _, sequence, place = _owners(problem.packing.cu_seqlens_q, rows)
    q = problem.q.float()
    if problem.descales and (descale := problem.descales.q_descale) is not None:
        q = q * descale.repeat_interleave(problem.group, 1)[sequence][..., None]
    cos, sin = (table.float() if table.dtype == E4M3 else table for table in rotary[:2])
    positions = (origins[sequence] + place * problem.is_masked).clamp(0, len(cos) - 1)
    return reference.rotate(q, cos, sin, problem.options.rotary_interleaved, positions).to(problem.out_dtype)
