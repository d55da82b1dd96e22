"""FA3's three functions on a CPU, with the argument checks of its C++ that a caller can get wrong."""

import sys

import torch

from fabench.contenders import fa3
from fused_mqa import reference


def install(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", sys.modules[__name__])
    monkeypatch.setattr(fa3, "hopper_sm_count", lambda device: 132)


def flash_attn_func(q, k, v, *, num_splits, pack_gqa, **keywords):
    return _batch([(q[b], k[b], v[b]) for b in range(len(q))], **keywords).view(q.shape)


def flash_attn_varlen_func(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, num_splits, pack_gqa, **keywords
):
    q_lens, kv_lens = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max(q_lens), max(kv_lens)) == (max_seqlen_q, max_seqlen_k)
    return _batch(zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), strict=True), **keywords)


def flash_attn_with_kvcache(
    q, k, v, *, num_splits, pack_gqa, cache_seqlens=None, page_table=None, scheduler_metadata=None, **keywords
):
    page_size = None if page_table is None else k.shape[1]
    if page_table is not None:
        assert page_table.dtype == torch.int32
        k, v = (x.float()[page_table.long()].flatten(1, 2) for x in (k, v))
    if scheduler_metadata is not None:
        assert cache_seqlens.dtype == torch.int32
        shape = (len(q), q.shape[1], k.shape[1], q.shape[2], k.shape[2], q.shape[3])
        assert scheduler_metadata == (*shape, q.dtype, page_size, num_splits, pack_gqa)
    lengths = [k.shape[1]] * len(q) if cache_seqlens is None else cache_seqlens.tolist()
    return _batch([(q[b], k[b, :n], v[b, :n]) for b, n in enumerate(lengths)], **keywords).view(q.shape)


def get_scheduler_metadata(
    *shape, cache_seqlens, qkv_dtype, page_size, causal, window_size, has_softcap, num_splits, pack_gqa
):
    return (*shape, qkv_dtype, page_size, num_splits, pack_gqa)


def _batch(sequences, *, softcap=0.0, q_descale=None, k_descale=None, v_descale=None, **mask):
    if softcap:
        raise RuntimeError("This flash attention build does not support tanh softcapping.")
    outs = []
    for b, (q, k, v) in enumerate(sequences):
        dtype = q.dtype
        if dtype == torch.float8_e4m3fn:
            assert q_descale.shape[1:] == k_descale.shape[1:] == v_descale.shape[1:] == (k.shape[1],)
            q = (q.float().unflatten(1, (k.shape[1], -1)) * q_descale[b, :, None, None]).flatten(1, 2)
            k, v, dtype = k.float() * k_descale[b, :, None], v.float() * v_descale[b, :, None], torch.bfloat16
        outs.append(reference.attention(q[None], k[None], v[None], **mask)[0].to(dtype))
    return torch.cat(outs)
