"""FA4's functions and FlashInfer's wrappers and XQA on a CPU, with their names and the order of their arguments."""

import math
import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

from fabench.contenders.flashinfer.backend import Library
from fused_mqa import reference

E4M3 = torch.float8_e4m3fn


def install(monkeypatch):
    for module in ("flash_attn.cute", "flashinfer"):
        monkeypatch.setitem(sys.modules, module, sys.modules[__name__])
    monkeypatch.setattr(Library, "is_hopper", True)
    monkeypatch.setattr(Library, "workspace", torch.zeros(0, dtype=torch.uint8))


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


class _BackendPlanUnsupportedError(ValueError): ...


class BatchMLAPagedAttentionWrapper:
    def __init__(self, float_workspace_buffer, *, backend):
        assert backend in ("fa2", "fa3")

    def plan(
        self, *, metadata, num_heads, head_dim_ckv, head_dim_kpe, page_size, causal, sm_scale, q_data_type,
        kv_data_type, lse_mode="none",
    ):  # fmt: skip
        self._rows, offsets, indices, lengths = metadata
        assert {x.dtype for x in metadata} == {torch.int32} and sm_scale is not None
        assert torch.equal(offsets.diff(), (lengths + page_size - 1) // page_size)
        assert head_dim_ckv % 128 == head_dim_kpe % 64 == 0
        assert kv_data_type == q_data_type or (q_data_type, head_dim_ckv) == (torch.bfloat16, 512)
        if len(lengths) > 16384:
            raise _BackendPlanUnsupportedError("FA MLA needs more work items than its native capacity")
        self._pages = [(indices[a:b].long(), n) for (a, b), n in zip(pairwise(offsets), lengths, strict=True)]
        self._form = num_heads, head_dim_ckv + head_dim_kpe, q_data_type, page_size, kv_data_type, lse_mode
        self._v_dim, self._mask = head_dim_ckv, {"causal": causal, "softmax_scale": sm_scale}

    def run(self, *, query, kv_cache, out, return_lse=False, ckv_scale=None, kpe_scale=None):
        lse_mode = "base2" if return_lse else "none"
        assert self._form == (*query.shape[1:], query.dtype, kv_cache.shape[1], kv_cache.dtype, lse_mode)
        assert kv_cache.ndim == 3 and (ckv_scale is None) == (kpe_scale is None) == (kv_cache.dtype != E4M3)
        v, rope = kv_cache.float().tensor_split([self._v_dim], -1)
        cache = torch.cat([v * (ckv_scale or 1), rope * (kpe_scale or 1)], -1)
        keys = [cache[pages].flatten(0, 1)[:n, None] for pages, n in self._pages]
        sequences = [(q, k, k[..., : self._v_dim]) for q, k in zip(_split(query, self._rows), keys, strict=True)]
        result, lse = _attend(sequences, query.shape, True, **self._mask)
        return (out.copy_(result), lse.T / math.log(2)) if return_lse else out.copy_(result)


mla = SimpleNamespace(
    BatchMLAPagedAttentionWrapper=BatchMLAPagedAttentionWrapper,
    MLAPlanMetadata=SimpleNamespace(
        csr=lambda qo_indptr, kv_indptr, kv_indices, kv_len_arr: (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
    ),
)


def xqa(
    q, k_cache, v_cache, page_table, seq_lens, output, workspace_buffer, semaphores, num_kv_heads, page_size,
    sinks=None, q_scale=1.0, kv_scale=1.0, sliding_win_size=0, *, q_seq_len=1, mask=None, q_cu_seq_lens=None,
):  # fmt: skip
    """The kernels take bare pointers and K's strides, so these assertions stand for wrong results."""
    heads, dim = q.shape[-2:]
    group, batch = heads // num_kv_heads, len(q if q_cu_seq_lens is None else seq_lens)
    assert all(x is None or x.is_contiguous() for x in (q, output, page_table, seq_lens, sinks, mask))
    assert k_cache.stride() == v_cache.stride() and not any(stride % dim for stride in k_cache.stride()[:-1])
    assert k_cache.shape[1:] == v_cache.shape[1:] == (page_size, num_kv_heads, dim) and page_size in (16, 32, 64, 128)
    assert (page_table.dtype, seq_lens.dtype, seq_lens.shape) == (torch.int32, torch.uint32, (batch, 1))
    assert type(q_scale) is type(kv_scale) is float and dim % 16 == 0 and (dim <= 256 or q_seq_len == 1)
    assert len(semaphores) >= batch * num_kv_heads * math.ceil(q_seq_len * group / 32) and not semaphores.long().any()
    assert (output.shape, output.dtype) == (q.shape, q.dtype) and (q_cu_seq_lens is None or q_seq_len > 1)
    q = q.view(-1, heads, dim).float()
    if k_cache.dtype != E4M3:
        kv_scale = 1
    elif dim <= 256 and (
        q_seq_len == 1 or (sinks is None and q_cu_seq_lens is None and not sliding_win_size and q_seq_len * group > 32)
    ):
        q = q.clamp(-448, 448).to(E4M3).float()
    rows = torch.arange(batch + 1) * q_seq_len if q_cu_seq_lens is None else q_cu_seq_lens
    bits = torch.ones(len(q), 1) if q_seq_len == 1 else mask.view(torch.uint32).view(len(q), 1)
    for b, (start, end) in enumerate(pairwise(rows.tolist())):
        length, drafts = int(seq_lens[b]), torch.arange(end - start)
        k, v = (
            x.float()[page_table[b].long()].flatten(0, 1)[:length].repeat_interleave(group, 1)
            for x in (k_cache, v_cache)
        )
        sees = torch.ones(len(drafts), length, dtype=torch.bool)
        sees[:, -len(drafts) :] = bits[start:end].long() >> drafts & 1
        if sliding_win_size:
            sees = sees.triu(length - len(drafts) + 1 - sliding_win_size)
        logits = torch.einsum("qhd,khd->qhk", q[start:end], k) * q_scale * kv_scale / math.sqrt(dim)
        logits = logits.masked_fill(~sees[:, None], -torch.inf)
        if sinks is not None:  # by the row's place in its tile of 32
            own = sinks[:, torch.arange(len(drafts) * group) % 32 % group].unflatten(1, (-1, group))
            logits = torch.cat([logits, own.transpose(0, 1).reshape(-1, heads, 1)], -1)
        output.view(q.shape)[start:end] = torch.einsum("qhk,khd->qhd", logits.softmax(-1)[..., :length], v) * kv_scale
