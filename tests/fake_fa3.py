"""FA3's functions in plain PyTorch, for the harness's tests and those of the library's fallback.

They have the argument checks of FA3's C++ that a caller can get wrong, and the hazards that `fallback/fa3.py` lists.
Like the prebuilt wheels, they have no softcap.
"""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

from fabench.contenders import fa3, vllm_fa3
from fused_mqa import fallback, reference

_DESCALES = ("q_descale", "k_descale", "v_descale")


class Fault(BaseException):
    """What would end the process on a GPU, and so must not be caught."""


def install(monkeypatch):
    """As the harness's peers `fa3` and `vllm-fa3`."""
    monkeypatch.setitem(sys.modules, "flash_attn_interface", sys.modules[__name__])
    monkeypatch.setattr(fa3, "hopper_sm_count", lambda device: 132)
    vllm = SimpleNamespace(flash_attn_varlen_func=vllm_varlen_func, get_scheduler_metadata=vllm_scheduler_metadata)
    monkeypatch.setattr(vllm_fa3, "import_vllm_fa3", lambda: vllm)


def install_as_fallback(monkeypatch):
    monkeypatch.setattr(fallback.fa3, "installed", lambda: sys.modules[__name__])
    monkeypatch.setattr(fallback.fa3, "_is_hopper", lambda device: True)


def flash_attn_func(
    q, k, v, *, num_splits=1, pack_gqa=None, deterministic=False, return_attn_probs=False, sinks=None, **keywords
):
    _check_rows(q, k, v)
    results = [_attend(b, q[b], k[b], v[b], k.shape[1], k.shape[1], sinks=sinks, **keywords) for b in range(len(q))]
    out, lse = map(torch.stack, zip(*results, strict=True))
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, seqused_q=None, seqused_k=None, num_splits=1,
    pack_gqa=None, deterministic=False, return_attn_probs=False, **keywords,
):  # fmt: skip
    _check_rows(q, k, v)
    if cu_seqlens_q.max() > len(q) or cu_seqlens_q.diff().max() > max_seqlen_q:
        raise Fault("queries outside the tensor, or outside the grid")
    dtype = q.dtype if q.itemsize == 2 else torch.bfloat16
    out = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan, dtype=dtype)
    lse = q.new_full((q.shape[1], len(q)), torch.nan, dtype=torch.float32)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for b, ((q_start, q_end), (k_start, k_end)) in enumerate(spans):
        rows = slice(q_start, q_end if seqused_q is None else q_start + int(seqused_q[b]))
        length = k_end - k_start if seqused_k is None else int(seqused_k[b])
        if rows.stop > len(q):
            raise Fault("queries outside the tensor")
        out[rows], lse[:, rows] = _attend(b, q[rows], k[k_start:], v[k_start:], length, max_seqlen_k, **keywords)
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k, v, *, num_splits, pack_gqa, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None,
    scheduler_metadata=None, cu_seqlens_q=None, max_seqlen_q=None, max_seqlen_k=None, sm_margin=0,
    return_softmax_lse=False, sinks=None, **keywords,
):  # fmt: skip
    _check_rows(q, k, v)
    page_size = None if page_table is None else k.shape[1]
    if page_table is not None:
        assert page_table.dtype == torch.int32
        k, v = (x.float()[page_table.long()].flatten(1, 2).to(x.dtype) for x in (k, v))
    if cache_batch_idx is not None:
        k, v = k[cache_batch_idx], v[cache_batch_idx]
    queries = q if cu_seqlens_q is None else q.split(cu_seqlens_q.diff().tolist())
    if len(queries) != len(k):
        raise RuntimeError("batch_size must be equal to batch_size_k")
    assert (cu_seqlens_q is None) == (max_seqlen_q is None) == (q.ndim == 4)
    longest = max_seqlen_k or k.shape[1]
    if scheduler_metadata is not None:
        assert cache_seqlens.dtype == torch.int32
        shape = (len(k), max_seqlen_q or q.shape[1], longest, q.shape[-2], k.shape[2], q.shape[-1])
        offsets = cu_seqlens_q is not None and cu_seqlens_q.tolist()
        assert scheduler_metadata == (*shape, v.shape[-1], q.dtype, page_size, num_splits, pack_gqa, offsets)
    starts = [0] * len(k) if cache_leftpad is None else cache_leftpad.tolist()
    ends = [k.shape[1]] * len(k) if cache_seqlens is None else cache_seqlens.tolist()
    results = [
        _attend(b, queries[b], k[b, start:], v[b, start:], end - start, longest, sinks=sinks, **keywords)
        for b, (start, end) in enumerate(zip(starts, ends, strict=True))
    ]
    outs, lses = zip(*results, strict=True)
    out, lse = (torch.stack(outs), torch.stack(lses)) if q.ndim == 4 else (torch.cat(outs), torch.cat(lses, 1))
    return (out, lse, None, None) if return_softmax_lse else out


def get_scheduler_metadata(
    *shape, cache_seqlens, qkv_dtype, page_size, causal, window_size, has_softcap, num_splits, pack_gqa,
    cu_seqlens_q=None, attention_chunk=0, headdim_v=None,
):  # fmt: skip
    shape = *shape, headdim_v or shape[-1]
    return (*shape, qkv_dtype, page_size, num_splits, pack_gqa, cu_seqlens_q is not None and cu_seqlens_q.tolist())


def vllm_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, block_table=None,
    scheduler_metadata=None, num_splits=0, fa_version=2, s_aux=None, q_v=None, **keywords,
):  # fmt: skip
    assert fa_version == 3 and q.ndim == 3 and (cu_seqlens_k is None) != (seqused_k is None)
    assert keywords.keys() <= {"causal", "window_size", "softcap", "softmax_scale", "return_softmax_lse", *_DESCALES}
    if s_aux is not None and q.shape[-1] != v.shape[-1]:
        raise RuntimeError("We don't support S aux with hdim != hdim_v")
    keywords |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    keywords |= {"num_splits": num_splits, "pack_gqa": None, "sinks": s_aux}
    if cu_seqlens_k is not None:
        return flash_attn_varlen_func(q, k, v, cu_seqlens_k=cu_seqlens_k, **keywords)
    assert block_table is not None or k.shape[1] == max_seqlen_k
    cache = {"cache_seqlens": seqused_k, "page_table": block_table, "scheduler_metadata": scheduler_metadata}
    if q_v is not None:
        assert q.shape[-1] <= 64 and q_v.shape == (*q.shape[:-1], v.shape[-1])
        keywords.setdefault("softmax_scale", q.shape[-1] ** -0.5)  # vLLM's default does not count q_v
        if scheduler_metadata is not None:
            assert scheduler_metadata[5] == q.shape[-1]
            cache["scheduler_metadata"] = None
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    result = flash_attn_with_kvcache(q, k, v, **cache, **keywords)
    return result[:2] if keywords.get("return_softmax_lse") else result


def vllm_scheduler_metadata(*shape, **keywords):
    return get_scheduler_metadata(*shape, **keywords, pack_gqa=None)


def _check_rows(*tensors):
    if any(x.stride(-1) != 1 or x.data_ptr() % 16 or any(stride % 8 for stride in x.stride()[:-1]) for x in tensors):
        raise Fault("rows that are not aligned")


def _attend(b, q, k, v, length, longest, /, *, window_size=(-1, -1), softcap=0.0, **keywords):
    """The output and LSE of sequence `b`. Its k and v may go on past its `length`."""
    if softcap:
        raise RuntimeError("This flash attention build does not support tanh softcapping.")
    if not 0 <= length <= min(len(k), longest):
        raise Fault("a length outside the tensor")
    assert keywords.get("sinks") is None or keywords["sinks"].dtype == torch.bfloat16
    dtype, descales = q.dtype, [keywords.pop(name, None) for name in _DESCALES]
    if dtype == torch.float8_e4m3fn:
        q, k, v = (_descaled(x, descale, b, k.shape[1]) for x, descale in zip((q, k, v), descales, strict=True))
        dtype = torch.bfloat16
    keywords["window_size"] = (-1 if window_size[0] >= longest - 1 else window_size[0], window_size[1])
    out, lse = reference.attention(q[None], k[None, :length], v[None, :length], **keywords, return_softmax_lse=True)
    past_the_end = 0 * v[length : length + 8].float().sum()
    return (out[0] + past_the_end).to(dtype), lse[0].masked_fill(lse[0] == -torch.inf, torch.inf)


def _descaled(x, descale, b, kv_heads):
    if descale is None:
        return x.float()
    assert descale.shape[1:] == (kv_heads,)
    return (x.float().unflatten(1, (kv_heads, -1)) * descale[b, :, None, None]).flatten(1, 2)
