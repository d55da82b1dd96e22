"""Calls of `sparse_attention`, each with its answer from dense attention over the keys that the cache holds."""

from dataclasses import dataclass

import torch

from fused_mqa import new_sparse_cache, read_sparse_cache, reference, write_sparse_cache

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Case:
    format: object = 656  # bytes a token, or a type
    heads: int = 8
    tokens: int = 3
    listed: int = 70
    dim: int = 576
    v_dim: int = 512
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 16
    padded: bool = False  # the pages, the rows of q and the rows of the indices have gaps between them
    lengths: bool = False
    sinks: bool = False
    extra: object = None
    splits: int = 1
    scale: float | None = None
    size: float = 1.0  # of the keys, and the inverse of q's


CASES = {
    "656": Case(),
    "656, 16 heads, split, lengths and sinks": Case(heads=16, listed=200, splits=3, lengths=True, sinks=True),
    "656, 1 head, padded, more splits than blocks": Case(heads=1, tokens=2, listed=5, padded=True, splits=2),
    "656, 20 heads, a negative scale, small keys": Case(heads=20, lengths=True, sinks=True, scale=-0.05, size=1e-3),
    "656, float16": Case(dtype=torch.float16, tokens=2),
    "584, pages of 2, and a second one": Case(584, 17, dim=512, page_size=2, extra=584, sinks=True, lengths=True),
    "528 and 288, split": Case(528, dim=512, heads=3, extra=288, splits=2, padded=True),
    "bfloat16, 128 heads": Case(torch.bfloat16, heads=128, tokens=2, listed=33),
    "float16, 512 wide, and e4m3": Case(torch.float16, dim=512, dtype=torch.float16, extra=E4M3, padded=True),
    "e4m3, narrow": Case(E4M3, dim=80, v_dim=64, heads=40, lengths=True),
    "no indices": Case(listed=0, sinks=True),
}
ON_A_GPU = {
    "656, 300 tokens of 2K": Case(tokens=300, listed=2048, splits=0),
    "656, 16 heads, 5 tokens of 2K": Case(heads=16, tokens=5, listed=2048, splits=0, lengths=True, sinks=True),
    "656, 70 heads, padded, split": Case(heads=70, listed=700, padded=True, splits=3, lengths=True, sinks=True),
    "656, 12 heads, small keys": Case(heads=12, listed=700, scale=-0.05, size=1e-6),
    "bfloat16, 16 heads, 300 tokens": Case(torch.bfloat16, heads=16, tokens=300, listed=1000, lengths=True),
    "float16, 512 wide, split": Case(torch.float16, 64, 3, 900, 512, dtype=torch.float16, padded=True, splits=32),
    "584 twice, 64 heads": Case(584, 64, 150, 128, 512, page_size=64, extra=584, splits=0, sinks=True),
    "288 and 528, 16 heads": Case(288, 16, 4, 1000, 512, extra=528, splits=4, lengths=True),
    "656, 64 heads, large keys": Case(heads=64, tokens=140, listed=500, splits=0, size=1e6),
    "bfloat16, 8 heads, shared lists": Case(
        torch.bfloat16, tokens=1043, listed=600, splits=0, lengths=True, sinks=True
    ),
    "float16, 20 heads, shared lists": Case(
        torch.float16, 20, 777, 1100, 512, dtype=torch.float16, padded=True, splits=0
    ),
    "584 twice, 12 heads, shared lists": Case(584, 12, 1050, 900, 512, extra=584, splits=0, lengths=True),
}


def filled(format, keys, page_size, padded=False):
    """A cache that holds `keys`, `[slots, dim]`."""
    pages, room = len(keys) // page_size, page_size + (padded and format != 584)
    if isinstance(format, int):
        cache = new_sparse_cache(pages, room, format, keys.device)[:, :page_size]
    else:
        cache = torch.zeros(pages, room, 1, keys.shape[1], dtype=format, device=keys.device)[:, :page_size]
    write_sparse_cache(cache, keys, torch.arange(len(keys), device=keys.device))
    return cache


class Call:
    """Lists have holes, repeats and indices past the cache. The last token has no key. Unchosen slots hold NaN."""

    def __init__(self, case, device, seed=0):
        self.case, self._device, self._random = case, device, torch.Generator().manual_seed(seed)
        q = 2 * torch.randn(case.tokens, case.heads + case.padded, case.dim, generator=self._random) / case.size
        self.keywords = {"q": q.to(device, case.dtype)[:, : case.heads], "head_dim_v": case.v_dim}
        self.keywords["softmax_scale"] = case.scale
        self._seen = [[] for _ in range(case.tokens)]
        self._add_cache("", case.format, case.listed)
        if case.extra:
            self._add_cache("extra_", case.extra, 40)
        if case.sinks:
            self.keywords["sinks"] = (5 + 2 * torch.randn(case.heads, generator=self._random)).to(device)

    def _add_cache(self, prefix, format, listed):
        case, random, slots = self.case, self._random, max(128, listed // 16 * 64)
        indices = torch.randint(-8, slots + 8, (case.tokens, listed + case.padded), generator=random, dtype=torch.int32)
        indices[0, 1:3], indices[0, 3:4], indices[-1] = indices[0, :1], 2**31 - 1, -1
        lengths = torch.randint(listed // 2, listed + 1, (case.tokens,), generator=random, dtype=torch.int32)
        lengths[0] = listed + 9
        rows = [row[: min(listed, n) if case.lengths else listed] for row, n in zip(indices, lengths, strict=True)]
        rows = [row[(row >= 0) & (row < slots)].long() for row in rows]
        keys = torch.full((slots, case.dim), torch.nan)
        chosen = torch.cat(rows).unique()
        sizes = case.size * 2 ** (2 * torch.rand(len(chosen), case.dim // 16, 1, generator=random) - 1)
        keys[chosen] = (torch.randn(*sizes.shape[:2], 16, generator=random) * sizes).flatten(1)
        cache = filled(format, keys.to(self._device), case.page_size, case.padded)
        held = read_sparse_cache(cache, torch.arange(slots, device=self._device)).double()
        for seen, row in zip(self._seen, rows, strict=True):
            seen.append(held[row.to(self._device)])
        self.keywords |= {f"{prefix}cache": cache, f"{prefix}indices": indices.to(self._device)[:, :listed]}
        self.keywords[f"{prefix}lengths"] = lengths.to(self._device) if case.lengths else None

    def expected(self, sinks=True):
        """The output, and the LSE as `[heads, tokens]`."""
        keywords = {"softmax_scale": self.case.scale, "sinks": self.keywords.get("sinks") if sinks else None}
        results = []
        for q, seen in zip(self.keywords["q"].double(), self._seen, strict=True):
            k = torch.cat(seen)[None, :, None]
            v = k[..., : self.case.v_dim]
            results.append(reference.attention(q[None, None], k, v, **keywords, return_softmax_lse=True))
        return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)

    def largest_logits(self):
        scores = [q @ torch.cat(seen).T for q, seen in zip(self.keywords["q"].double(), self._seen, strict=True)]
        return torch.stack([torch.nn.functional.pad(x, (0, 1), value=-torch.inf).amax(1) for x in scores])
