"""FA4's functions and FlashInfer's wrappers on a CPU, with their names and the order of their arguments."""

import math
from itertools import pairwise

import torch

from fused_mqa import reference


def _attend(sequences, shape, lse, **mask):
    parts = [reference.attention(q[None], k[None], v[None], return_softmax_lse=True, **mask) for q, k, v in sequences]
    logs = torch.cat([logs[0].T for _, logs in parts]).view(shape[:-1]).mT
    return torch.cat([out[0] for out, _ in parts]).unflatten(0, shape[:-2]), logs if lse else None


def _split(x, offsets):
    return x if offsets is None else x.split(offsets.diff().tolist())


def flash_attn_func(q, k, v, *, num_splits, pack_gqa, learnable_sink=None, return_lse=False, **mask):
    assert mask.keys() <= {"causal", "window_size", "softcap", "softmax_scale"} and q.ndim == 4
    return _attend(zip(q, k, v, strict=True), q.shape, return_lse, sinks=learnable_sink, **mask)


def flash_attn_varlen_func(
    q, k, v, *, max_seqlen_q, max_seqlen_k, num_splits, pack_gqa, cu_seqlens_q=None, cu_seqlens_k=None, seqused_k=None,
    page_table=None, learnable_sink=None, return_lse=False, **mask,
):  # fmt: skip
    k, v = (_split(x, cu_seqlens_k) if page_table is None else x[page_table.long()].flatten(1, 2) for x in (k, v))
    used = [None] * len(k) if seqused_k is None else seqused_k.tolist()
    sequences = [(rows, k[n][: used[n]], v[n][: used[n]]) for n, rows in enumerate(_split(q, cu_seqlens_q))]
    return _attend(sequences, q.shape, return_lse, sinks=learnable_sink, **mask)


class BatchPrefillWithRaggedKVCacheWrapper:
    def __init__(self, workspace, layout, backend):
        assert layout == "NHD" and backend in ("fa2", "fa3")

    def plan(self, rows, keys, heads, kv_heads, head_dim, head_dim_v, **scores):
        self._plan(rows, (heads, kv_heads, head_dim), **scores)
        self._keys, self._v_dim = keys, head_dim_v

    def run(self, q, k, v, **keywords):
        assert v.shape[-1] == self._v_dim
        return self._run(q, _split(k, self._keys), _split(v, self._keys), **keywords)

    def _plan(self, rows, shape, *, q_data_type, kv_data_type, sm_scale, logits_soft_cap, causal=False, window_left=-1):
        assert rows.dtype == torch.int32
        self._rows, self._form = rows, (*shape, q_data_type, kv_data_type)
        self._mask = {"causal": causal, "window_size": (window_left, -1), "softcap": logits_soft_cap}
        self._mask["softmax_scale"] = sm_scale

    def _run(self, q, k, v, out, return_lse=False, k_scale=1, v_scale=1):
        assert self._form == (q.shape[1], *k[0].shape[1:], q.dtype, k[0].dtype)
        k, v = [x.float() * k_scale for x in k], [x.float() * v_scale for x in v]
        result, lse = _attend(zip(_split(q, self._rows), k, v, strict=True), q.shape, True, **self._mask)
        return (out.copy_(result), lse.T / math.log(2)) if return_lse else out.copy_(result)


class BatchPrefillWithPagedKVCacheWrapper(BatchPrefillWithRaggedKVCacheWrapper):
    def plan(self, rows, offsets, indices, last_page_lengths, heads, kv_heads, head_dim, page_size, **scores):
        assert indices.dtype == torch.int32 and ((last_page_lengths > 0) & (last_page_lengths <= page_size)).all()
        self._plan(rows, (heads, kv_heads, head_dim), **scores)
        lengths = ((offsets.diff() - 1) * page_size + last_page_lengths).tolist()
        self._pages = [(indices[a:b].long(), n) for (a, b), n in zip(pairwise(offsets), lengths, strict=True)]

    def run(self, q, cache, **keywords):
        k, v = ([x.float()[pages].flatten(0, 1)[:n].to(x.dtype) for pages, n in self._pages] for x in cache)
        return self._run(q, k, v, **keywords)


class BatchDecodeWithPagedKVCacheWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def plan(self, offsets, *arguments, **scores):
        super().plan(torch.arange(len(offsets), dtype=torch.int32), offsets, *arguments, **scores)


class BatchAttention(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(self, layout, device):
        assert layout == "NHD"

    def plan(self, rows, offsets, indices, lengths, heads, kv_heads, head_dim, head_dim_v, page_size, **scores):
        assert "window_left" not in scores
        last = lengths - (offsets.diff() - 1) * page_size
        super().plan(rows, offsets, indices, last, heads, kv_heads, head_dim, page_size, **scores)

    def run(self, q, cache, logits_soft_cap, **keywords):
        return super().run(q, cache, return_lse=True, **keywords)
