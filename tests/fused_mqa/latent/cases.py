"""Calls over a cache of wide heads: a table of them, their tensors and their expected results."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch

from fused_mqa import reference
from fused_mqa.call.features import WEIGHING
from fused_mqa.common import devices

SMS = devices.limits(torch.device("cuda" if torch.cuda.is_available() else "cpu")).sms
E4M3 = torch.float8_e4m3fn


@dataclass
class Case:
    lengths: tuple[int, ...]
    tokens: int | tuple[int, ...] = 1  # several are packed
    heads: int = 16
    kv_heads: int = 1
    widths: tuple[int, int] = (512, 64)  # of V, and of the RoPE columns
    form: str = "view"  # or `qv`, over views of one cache; `qv apart`, over two; `own`, where V is no part of K
    page_size: int = 64  # or 0
    dtype: torch.dtype = torch.bfloat16
    e4m3: bool = False  # the cache, with a descale for each sequence and head
    sms: int | None = 4  # the interpreter is slow, and on a GPU few workers have many pieces each
    max_seqlen_q: int | None = None
    padding: int = 0  # packed rows after the last sequence
    sinks: bool = False
    rows: tuple[int, ...] | None = None
    leftpad: tuple[int, ...] | None = None
    growth: float = 0.0  # by how much the first head's logits rise along the keys
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


CAUSAL, NARROW = {"causal": True}, (32, 16)
# fmt: off
EVERY_PATH = {
    "one block": Case((64,)),
    "ragged": Case((200, 0, 1, 65, 31)),
    "logits that keep rising": Case((260,), growth=400, sms=2),
    "two causal tokens, 128 heads": Case((65, 1), tokens=2, heads=128, options=CAUSAL),
    "qv, pages of 16, sinks": Case((150, 17), form="qv", page_size=16, sinks=True, dtype=torch.float16, heads=8),
    "packed, 20 heads": Case((130, 3, 70, 9), tokens=(1, 4, 0, 2), heads=20, form="qv apart", page_size=32, padding=2,
                             options=CAUSAL),
    "no RoPE, no pages, chosen rows": Case((100, 33), widths=(512, 0), page_size=0, rows=(2, 0)),
    "never split": Case((130, 5), options={"num_splits": 1}),
}
IN_E4M3 = {
    "e4m3, ragged": Case((200, 0, 1, 65, 31), e4m3=True),
    "e4m3, packed drafts, sinks": Case((130, 3, 70, 9), tokens=(1, 3, 0, 2), heads=8, page_size=16, padding=2,
                                       e4m3=True, sinks=True, dtype=torch.float16, options=CAUSAL),
    "e4m3, no RoPE, no pages, a window": Case((150, 33), tokens=2, heads=4, kv_heads=2, widths=(512, 0), page_size=0,
                                              rows=(2, 0), e4m3=True, options={"window_size": (70, 0), "softcap": 3.0}),
}
PORTABLE = {
    "e4m3 with a V of its own": Case((40,), form="own", e4m3=True),
    "512 with a V of its own": Case((70, 9), heads=4, kv_heads=2, widths=(512, 0), form="own", page_size=0),
    "576 with a V of its own": Case((40,), form="own"),
    "256 and 64, odd pages": Case((70, 9), widths=(256, 64), page_size=24),
    "window and padding": Case((150, 90, 20), tokens=3, heads=4, widths=NARROW, form="qv", leftpad=(7, 70, 30),
                               options={"window_size": (70, 1)}),
    "chunks and a softcap": Case((150, 105), tokens=3, heads=4, widths=NARROW, form="qv", sinks=True,
                                 options={"attention_chunk": 100, "softcap": 2.0}),
    "negative scale": Case((50,), widths=NARROW, form="qv", options={"softmax_scale": -0.3}),
    "three splits each": Case((200, 40), widths=NARROW, form="qv", options={"num_splits": 3}),
    "more tokens than promised": Case((90, 100, 3), tokens=(1, 5, 4), max_seqlen_q=2, heads=4, widths=NARROW, form="qv",
                                      sinks=True, options=CAUSAL),
    "a long chunk": Case((40,), tokens=17, heads=64, widths=NARROW, form="qv", options=CAUSAL, config={"block_q": 64}),
}
RAGGED = tuple(37 * i**2 % 3001 for i in range(100))
GPU = {
    "every barrier wraps": Case((5000, 3000), sms=1),
    "pieces of one block": Case((1, 64, 30) * 20, sms=2),
    "one sequence on every SM": Case((20001,), sms=None),
    "ragged on every SM": Case(RAGGED, sms=None),
    "even on every SM, 128 heads": Case((1024,) * 128, heads=128, sms=None),
    "ragged on every SM, 128 heads": Case(RAGGED, heads=128, sms=None, growth=60),
    "a chunk among single tokens": Case((900, 700, 3000, 20), tokens=(1, 70, 1, 30), heads=128, page_size=16, sms=None,
                                        sinks=True, options=CAUSAL),
    "many sequences": Case(tuple(i % 150 for i in range(1500)), sms=None),
    "two KV heads, 32 RoPE columns, pages of 256": Case((700, 300), tokens=4, heads=24, kv_heads=2, widths=(512, 32),
                                                        page_size=256, options=CAUSAL),
}
GPU_IN_E4M3 = {
    "e4m3, long": Case((5000, 3000), sms=1, e4m3=True),
    "e4m3, ragged on every SM": Case(RAGGED, sms=None, e4m3=True),
    "e4m3, 128 heads": Case((900, 3000, 20), tokens=2, heads=128, sms=None, e4m3=True, options=CAUSAL),
}
# fmt: on


class Call:
    """A case's arguments for `fused_mqa_kernel`. Every slot that holds no key holds NaN."""

    def __init__(self, case, device):
        self.case, self._generator = case, torch.Generator(device).manual_seed(0)
        batch, (v_dim, rope_dim) = len(case.lengths), case.widths
        self.tokens = case.tokens if isinstance(case.tokens, tuple) else (case.tokens,) * batch
        self.starts = [0, *accumulate(self.tokens)]
        self.q = self._draw(self.starts[-1] + case.padding, case.heads, v_dim + rope_dim)
        unit = case.page_size or 8
        self.places = case.rows or range(batch)
        shape = max(self.places) + 1, (max(case.lengths) // unit + 1) * unit, case.kv_heads
        self.k = self._draw(*shape, v_dim + rope_dim)
        self.v = self._draw(*shape, v_dim) if case.form == "own" else self.k[..., :v_dim]
        self.spans = [slice(*ends) for ends in zip(case.leftpad or [0] * batch, case.lengths, strict=True)]
        is_used = torch.zeros(shape[:2], dtype=torch.bool, device=device)
        for row, span, start in zip(self.places, self.spans, self.starts, strict=False):
            is_used[row, span] = True
            if case.growth:
                query, rise = self.q[start, 0].float(), torch.linspace(0, case.growth, span.stop, device=device)
                self.k[row, span, 0] += rise[:, None] * query * len(query) ** 0.5 / query.square().sum()
        self.k[~is_used], self.v[~is_used] = torch.nan, torch.nan

        given = {"cache_seqlens": case.lengths, "cache_batch_idx": case.rows, "cache_leftpad": case.leftpad}
        self.keywords = {"return_softmax_lse": True, "sm_margin": SMS - (case.sms or SMS), **case.options}
        q = self.q
        if isinstance(case.tokens, tuple):
            given["cu_seqlens_q"], self.keywords["max_seqlen_q"] = self.starts, case.max_seqlen_q or max(self.tokens)
        else:
            q = q.unflatten(0, (batch, case.tokens))
        self.keywords |= {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in given.items() if x}
        self.keywords["sinks"] = self._draw(case.heads).float() + 3 if case.sinks else None
        if case.e4m3:
            self.k, self.v = self.k.to(E4M3).to(case.dtype), self.v.to(E4M3).to(case.dtype)
            self.keywords |= {f"{x}_descale": 0.5 + self._draw(batch, case.kv_heads).abs().float() for x in "kv"}
        k_cache, v_cache = self._stored()
        if case.form.startswith("qv"):  # an engine's comes from a product for each head, so heads are outermost
            self.keywords["qv"] = q[..., :v_dim].movedim(-2, 0).contiguous().movedim(0, -2)
            q, k_cache = q[..., v_dim:], k_cache[..., v_dim:]
        if case.form == "qv apart":
            k_cache, v_cache = k_cache.contiguous(), v_cache.contiguous()
        self.tensors = q, k_cache, v_cache

    def _draw(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self._generator.device).to(self.case.dtype)

    def _stored(self):
        k, v, size = self.k, self.v, self.case.page_size
        if size:
            order = torch.randperm(k.shape[0] * k.shape[1] // size, generator=self._generator, device=k.device)
            self.keywords["page_table"] = order.view(len(k), -1).int()
            k, v = (x.reshape(-1, size, *x.shape[2:])[order.argsort()] for x in (k, v))
        if self.case.e4m3:
            k, v = k.to(E4M3), v.to(E4M3)
        return k, v if self.case.form == "own" else k[..., : v.shape[3]]

    def expected(self):
        """In float64: the output as [tokens, heads, dim], and the LSE as [heads, tokens]."""
        masks = {name: x for name, x in self.case.options.items() if name in WEIGHING}
        out = self.q.new_zeros(*self.q.shape[:2], self.v.shape[3], dtype=torch.float64)
        lse = out.new_full(out.shape[1::-1], -torch.inf)
        for b, (row, span, (start, end)) in enumerate(zip(self.places, self.spans, pairwise(self.starts), strict=True)):
            operands = [x[None].double() for x in (self.q[start:end], self.k[row, span], self.v[row, span])]
            for x, name in zip(operands[1:], ("k_descale", "v_descale"), strict=True):
                x *= self.keywords[name][b, :, None] if self.case.e4m3 else 1
            results = reference.attention(*operands, sinks=self.keywords["sinks"], return_softmax_lse=True, **masks)
            out[start:end], lse[:, start:end] = results[0][0], results[1][0]
        return out, lse

    def check(self, results, assert_rows_close):
        (out, lse), (expected, expected_lse) = results, self.expected()
        if out.ndim == 4:
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
        assert out.dtype == self.case.dtype
        assert_rows_close(out, expected)
        torch.testing.assert_close(lse, expected_lse.float(), atol=1e-3, rtol=1e-5)
