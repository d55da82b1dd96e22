"""An engine's step: packed queries over a paged cache, and its check against float64."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch

from fused_mqa import fused_mqa_kernel, reference
from fused_mqa.call.features import WEIGHING
from fused_mqa.prefill.staging import LEAST_TOKENS

E4M3 = torch.float8_e4m3fn


@dataclass
class Step:
    """Each request is (queries, keys). Every slot and page that holds no key holds NaN."""

    requests: list[tuple[int, int]]
    heads: tuple[int, int] = (4, 1)
    dim: int = 64
    v_dim: int | None = None
    dtype: torch.dtype = torch.float16
    cache_dtype: torch.dtype | None = None
    page_size: int | None = 16
    capacity: int = 0
    leftpad: int = 0
    spare_rows: int = 0
    max_q: int | None = None
    packed: bool = True
    sinks: bool = False
    options: dict = field(default_factory=dict)

    def build(self, device, seed=0):
        """q, the caches, and the keywords. K and V are interleaved in one tensor, as vLLM has them."""
        generator, (heads, kv_heads) = torch.Generator(device).manual_seed(seed), self.heads

        def draw(*shape):
            return torch.randn(shape, generator=generator, device=device)

        def ints(values):
            return torch.tensor(values, dtype=torch.int32, device=device)

        (q_lens, k_lens), batch = zip(*self.requests, strict=True), len(self.requests)
        ends, size = ints(k_lens) + self.leftpad, self.page_size or 1
        capacity = -(-max(self.capacity, max(k_lens) + self.leftpad + 1) // size) * size
        memory, position = draw(batch, capacity, kv_heads, 2 * self.dim), torch.arange(capacity, device=device)
        memory[(position < self.leftpad) | (position >= ends[:, None])] = torch.nan
        keywords = {"causal": True, "cache_seqlens": ends, **self.options}
        if self.page_size:
            order = torch.randperm(batch * capacity // size, generator=generator, device=device)
            memory, keywords["page_table"] = (
                memory.view(-1, size, *memory.shape[2:])[order.argsort()],
                order.view(batch, -1).int(),
            )
        if self.leftpad:
            keywords["cache_leftpad"] = ints([self.leftpad] * batch)
        k, v = memory.to(self.cache_dtype or self.dtype).split(self.dim, -1)
        for name, dtype in (("q", self.dtype), ("k", k.dtype), ("v", k.dtype)):
            if dtype == E4M3:
                keywords[f"{name}_descale"] = 0.7 + draw(batch, kv_heads).abs() / 2
        if self.sinks:
            keywords["sinks"] = 3 + 2 * draw(heads)
        q = draw(sum(q_lens) + self.spare_rows, heads + 2, self.dim).to(self.dtype)[:, :heads]
        if self.packed:
            longest = max(q_lens) if self.max_q is None else self.max_q
            keywords |= {"cu_seqlens_q": ints([0, *accumulate(q_lens)]), "max_seqlen_q": longest}
        return q if self.packed else q.unflatten(0, (batch, -1)), k, v[..., : self.v_dim], keywords

    def check(self, out, lse, q, k, v, keywords):
        if not self.packed:
            out, lse, q = out.flatten(0, 1), None if lse is None else lse.transpose(0, 1).flatten(1), q.flatten(0, 1)
        masks, start = {name: keywords[name] for name in WEIGHING if name in keywords}, 0
        for b, (q_len, k_len) in enumerate(self.requests):
            rows, table = slice(start, start + q_len), keywords.get("page_table")
            stored = [reference.read_cache(x, b, self.leftpad + k_len, table)[self.leftpad :] for x in (k, v)]
            operands = [x.double()[None] for x in (q[rows], *stored)]
            for name, x in zip("qkv", operands, strict=True):
                if (descale := keywords.get(f"{name}_descale")) is not None:
                    x *= descale[b].repeat_interleave(x.shape[2] // descale.shape[1])[:, None]
            (exact,), (exact_lse,) = reference.attention(*operands, return_softmax_lse=True, **masks)
            in_8_bits = self.options.get("fp8") and max(q_len, self.max_q or 0) >= LEAST_TOKENS
            error, size = (out[rows] - exact).norm(dim=-1), exact.norm(dim=-1)
            assert (error <= (0.35 if in_8_bits else 1.25 * torch.finfo(out.dtype).eps) * size + 1e-6).all(), (
                f"request {b}"
            )
            assert error.norm() <= 0.1 * size.norm()
            if lse is not None:
                torch.testing.assert_close(
                    lse[:, rows].double(), exact_lse, atol=0.25 if in_8_bits else 1e-3, rtol=1e-5
                )
            start += q_len
        assert (out[start:] == 0).all() and (lse is None or (lse[:, start:] == -torch.inf).all())

    def run(self, device, config=None, lse=True):
        q, k, v, keywords = self.build(device)
        dtype = torch.bfloat16 if q.dtype == E4M3 else q.dtype
        out = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan, dtype=dtype)
        results = fused_mqa_kernel(q, k, v, out=out, return_softmax_lse=lse, config=config, **keywords)
        assert (results[0] if lse else results) is out
        self.check(out, results[1] if lse else None, q, k, v, keywords)
        return out
