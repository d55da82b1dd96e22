"""A problem on FA3, with the results that our own kernels promise.

FA3 trusts what ours do not, so it is given less to trust:

| FA3                                         | So                                                    |
|---------------------------------------------|-------------------------------------------------------|
| Appends wherever the lengths point          | PyTorch appends beforehand                            |
| Faults on rows that are not aligned         | Those are copied                                      |
| Follows any offset, length or page id       | They are held within the tensors                      |
| Drops a window that `max_seqlen` says fits  | It gets the number of all tokens instead              |
| Leaves rows of no sequence unwritten        | They are cleared afterwards                           |
| Reads V past a sequence's end               | A result with a NaN is left to the reference instead  |
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fused_mqa import reference
from fused_mqa.call import features
from fused_mqa.call.problem import Gradients, Problem, Results
from fused_mqa.call.storage import E4M3, Descales, aligned
from fused_mqa.call.values import UNBOUNDED
from fused_mqa.common import devices
from fused_mqa.fallback.pytorch import spans

FA3_MODULES = ("flash_attn_interface", "flash_attn_3.flash_attn_interface")
# What every build of FA3 computes. Some take further arguments, and ignore them in silence.
SUPPORTS = frozenset(
    {"softmax_scale", "window_size", "softcap", "return_softmax_lse", "e4m3"}
    | {*features.tensors_of("packing", "cache", "descales")}
)


@functools.cache
def installed() -> ModuleType | None:
    for name in FA3_MODULES:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError):
            continue
    return None


def attend(problem: Problem) -> Results | None:
    """For a problem without new tokens. None if FA3 cannot do it."""
    return _attempt(problem, _attend)


def differentiate(problem: Problem) -> Gradients | None:
    assert problem.upstream
    return _attempt(problem, _differentiate) if problem.upstream.d_lse is None and not problem.is_empty else None


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and devices.limits(device).capability[0] == 9


def _attempt(problem: Problem, call: Callable[[Any, Problem], Any]) -> Any:
    # A prebuilt FA3 aborts the process on another GPU, and its masks assume a positive scale.
    if problem.options.softmax_scale <= 0 or not _is_hopper(problem.q.device) or (fa3 := installed()) is None:
        return None
    if features.missing(problem.features, SUPPORTS) or (problem.packing and not (problem.packs_q and problem.packs_k)):
        return None
    if problem.cache and problem.k.dtype == E4M3:  # it would round the softmax weights, which we do not
        return None
    try:
        results = call(fa3, replace(problem, q=_readable(problem.q), k=_readable(problem.k), v=_readable(problem.v)))
    except (RuntimeError, TypeError, AssertionError, AttributeError):
        return None
    is_ragged = problem.packing or problem.cache
    can_wait = not (problem.q.is_cuda and torch.cuda.is_current_stream_capturing())
    if is_ragged and can_wait and any(x is not None and x.isnan().any() for x in results):
        return None
    return results


def _attend(fa3: Any, problem: Problem) -> Results:
    options = problem.options
    if cache := problem.cache:
        lengths, rows, leftpad, table, _ = cache
        k, v, batch = problem.k, problem.v, problem.sequences
        if table is not None:
            table = reference.held_to(table, len(k))
        if rows is None:  # FA3 wants no row to spare
            k, v, table = (k[:batch], v[:batch], None) if table is None else (k, v, table[:batch])
        else:
            rows = reference.held_to(rows, problem.cache_rows)
        out, lse, *_ = fa3.flash_attn_with_kvcache(
            *(problem.q, k, v),
            cache_seqlens=lengths,
            cache_batch_idx=rows,
            cache_leftpad=None if leftpad is None else leftpad.clamp(min=0).minimum(lengths),
            page_table=table,
            num_splits=options.num_splits,
            pack_gqa=options.pack_gqa,
            sm_margin=options.sm_margin,
            return_softmax_lse=True,
            **_mask(problem),
        )
    else:
        descales = (problem.descales or Descales())._asdict()
        out, lse = _prefill(fa3, problem, _operands(problem), return_attn_probs=True, **descales)
    if packing := problem.packing:
        unowned = _padding_rows(packing.cu_seqlens_q, packing.seqused_q, problem.q)
        out, lse = out.masked_fill(unowned[:, None, None], 0)[None], lse.masked_fill(unowned, -torch.inf)[None]
    lse = lse.masked_fill(lse == torch.inf, -torch.inf).contiguous() if options.return_softmax_lse else None
    return out.contiguous(), lse


def _differentiate(fa3: Any, problem: Problem) -> Gradients:
    assert problem.upstream
    # Leaves of FA3's own shapes: inside an operator, autograd records no views.
    leaves = [x.detach().requires_grad_() for x in _operands(problem)]
    with torch.enable_grad():
        out = _prefill(fa3, problem, leaves, deterministic=problem.options.deterministic)
    d_out = problem.upstream.d_out.clone(memory_format=torch.contiguous_format)
    d_q, d_k, d_v = torch.autograd.grad(out, leaves, d_out.view(out.shape))
    if packing := problem.packing:
        queries = _padding_rows(packing.cu_seqlens_q, packing.seqused_q, problem.q)[None, :, None, None]
        keys = _padding_rows(packing.cu_seqlens_k, packing.seqused_k, problem.k)[None, :, None, None]
        d_q, d_k, d_v = d_q.masked_fill(queries, 0), d_k.masked_fill(keys, 0), d_v.masked_fill(keys, 0)
    return d_q.contiguous(), d_k.contiguous(), d_v.contiguous()


def _readable(x: Tensor) -> Tensor:
    """FA3 also hands TMA the stride of an axis of size 1, which in PyTorch may be anything."""
    x = aligned(x)
    return x.as_strided(x.shape, [step if size > 1 else 256 for size, step in zip(x.shape, x.stride(), strict=True)])


def _operands(problem: Problem) -> list[Tensor]:
    return [x[0] if problem.packing else x for x in (problem.q, problem.k, problem.v)]


def _mask(problem: Problem) -> dict[str, Any]:
    scale, softcap, sides = problem.options.softmax_scale, problem.options.softcap, problem.options.window_size
    return {"softmax_scale": scale, "softcap": softcap, "window_size": tuple(min(side, UNBOUNDED) for side in sides)}


def _prefill(fa3: Any, problem: Problem, qkv: list[Tensor], **keywords: Any) -> Any:
    if not problem.packing:
        return fa3.flash_attn_func(*qkv, **_mask(problem), **keywords)
    cu_q, cu_k, used_q, used_k = problem.packing
    offsets = []
    for name, cu, used, x in (("seqused_q", cu_q, used_q, problem.q), ("seqused_k", cu_k, used_k, problem.k)):
        offsets.append(cu.clamp(0, x.shape[1]).cummax(0).values)
        if used is not None:
            keywords[name] = used.clamp(min=0).minimum(offsets[-1].diff())
    longest = problem.q.shape[1], problem.k.shape[1]
    return fa3.flash_attn_varlen_func(*qkv, *offsets, *longest, **_mask(problem), **keywords)


def _padding_rows(offsets: Tensor, used: Tensor | None, x: Tensor) -> Tensor:
    """Which rows of the packed `x` belong to no sequence."""
    (starts, ends), row = spans(offsets, used, x), torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    sequence = torch.searchsorted(starts.contiguous(), row, right=True) - 1
    return (sequence < 0) | (row >= ends[sequence])
