"""FA3's three functions on a CPU, with the argument checks of its C++ that a caller can get wrong."""

import sys
from types import SimpleNamespace

import torch

from fabench.contenders import fa3, vllm_fa3
from fused_mqa import reference


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", sys.modules[__name__])
    monkeypatch.setattr(fa3, "hopper_sm_count", lambda device: 132)
    vllm = SimpleNamespace(flash_attn_varlen_func=vllm_varlen_func, get_scheduler_metadata=vllm_scheduler_metadata)
    monkeypatch.setattr(vllm_fa3, "import_vllm_fa3", lambda: vllm)


def flash_attn_func(q, k, v, *, num_splits, pack_gqa, sinks=None, **keywords):
    return _batch([(q[b], k[b], v[b]) for b in range(len(q))], sinks=sinks, **keywords).unflatten(0, q.shape[:-2])


def flash_attn_varlen_func(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, num_splits, pack_gqa, **keywords
):
    q_lens, kv_lens = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max(q_lens), max(kv_lens)) == (max_seqlen_q, max_seqlen_k)
    return _batch(zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), strict=True), **keywords)


def flash_attn_with_kvcache(
    q, k, v, *, num_splits, pack_gqa, cache_seqlens=None, page_table=None, scheduler_metadata=None,
    cu_seqlens_q=None, max_seqlen_q=None, max_seqlen_k=None, sinks=None, **keywords,
):  # fmt: skip
    page_size = None if page_table is None else k.shape[1]
    if page_table is not None:
        assert page_table.dtype == torch.int32
        k, v = (x.float()[page_table.long()].flatten(1, 2) for x in (k, v))
    queries = q if cu_seqlens_q is None else q.split(cu_seqlens_q.diff().tolist())
    assert len(queries) == len(k) and (cu_seqlens_q is None) == (max_seqlen_q is None) == (q.ndim == 4)
    if scheduler_metadata is not None:
        assert cache_seqlens.dtype == torch.int32
        shape = (len(k), max_seqlen_q or q.shape[1], max_seqlen_k or k.shape[1], q.shape[-2], k.shape[2], q.shape[-1])
        offsets = cu_seqlens_q is not None and cu_seqlens_q.tolist()
        assert scheduler_metadata == (*shape, v.shape[-1], q.dtype, page_size, num_splits, pack_gqa, offsets)
    lengths = [k.shape[1]] * len(q) if cache_seqlens is None else cache_seqlens.tolist()
    sequences = [(queries[b], k[b, :n], v[b, :n]) for b, n in enumerate(lengths)]
    return _batch(sequences, sinks=sinks, **keywords).unflatten(0, q.shape[:-2])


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
    assert keywords.keys() <= {
        "causal",
        "window_size",
        "softcap",
        "softmax_scale",
        "q_descale",
        "k_descale",
        "v_descale",
    }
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
    return flash_attn_with_kvcache(q, k, v, **cache, **keywords)


def vllm_scheduler_metadata(*shape, **keywords):
    return get_scheduler_metadata(*shape, **keywords, pack_gqa=None)


def _batch(sequences, *, softcap=0.0, q_descale=None, k_descale=None, v_descale=None, **mask):
    if softcap:
        raise RuntimeError("This flash attention build does not support tanh softcapping.")
    assert mask.get("sinks") is None or mask["sinks"].dtype == torch.bfloat16
    outs = []
    for b, (q, k, v) in enumerate(sequences):
        dtype = q.dtype
        if dtype == torch.float8_e4m3fn:
            assert q_descale.shape[1:] == k_descale.shape[1:] == v_descale.shape[1:] == (k.shape[1],)
            q = (q.float().unflatten(1, (k.shape[1], -1)) * q_descale[b, :, None, None]).flatten(1, 2)
            k, v, dtype = k.float() * k_descale[b, :, None], v.float() * v_descale[b, :, None], torch.bfloat16
        outs.append(reference.attention(q[None], k[None], v[None], **mask)[0].to(dtype))
    return torch.cat(outs)
