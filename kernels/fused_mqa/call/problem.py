"""The one description of a call. Every entry point makes a `Problem`, and everything after it reads only that."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_mqa.call.features import TENSORS, WEIGHING, Mask, Options, summary, tensors_of
from fused_mqa.call.storage import (
    E4M3,
    Cached,
    CacheFormat,
    Descales,
    Encoding,
    NewTokens,
    Packing,
    Rotary,
    aligned,
    group_of,
)
from fused_mqa.call.values import UNBOUNDED
from fused_mqa.config import padded_dim

# The output and, if wanted, the LSE as [entry, head, row]. A call that only appends has neither.
Results = tuple[Any, Any]
# Of q, k and v, contiguous.
Gradients = tuple[Tensor, Tensor, Tensor]
_LOOSE = tensors_of(None)
_loose = attrgetter("out", *_LOOSE)
_GROUPED = "rotary", "descales", "cache", "new", "packing", "encoding", "upstream"
_grouped = attrgetter(*_GROUPED)


class Upstream(NamedTuple):
    """The forward pass's results, and the loss's gradients with respect to them."""

    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None


class Bounds(NamedTuple):
    """Lengths that the host knows."""

    max_seqlen_q: Any = None
    """In a packed batch, these two guide the choice of tiles."""
    max_seqlen_k: Any = None
    max_len: Any = None
    """The room of a sequence, where k does not tell: a `KVCache`'s may end inside a page."""


@dataclass(slots=True)
class Problem:
    """q is [entry, row, head, dim], and `storage` has the forms of k and v. A packed tensor has one entry."""

    q: Any
    """None in a call that only appends."""
    k: Tensor
    v: Tensor
    options: Options
    out: Any = None
    rotary: Rotary | None = None
    descales: Descales | None = None
    cache: Cached | None = None
    new: NewTokens | None = None
    host_length: Any = None
    """A `cache_seqlens` that came as one integer. Like a tensor's values, it is no part of a plan."""
    packing: Packing | None = None
    bounds: Bounds = Bounds()  # noqa: RUF009 (a tuple)
    encoding: Encoding | None = None
    upstream: Upstream | None = None
    """With it, the call is the backward pass."""
    sinks: Any = None
    format: CacheFormat | None = None
    """With it, k and v are words of codes, and there is an `encoding`."""
    qv: Any = None
    """Over a cache, as in FA3: queries of V's width, whose products with v join the scores."""
    varying: tuple[int, ...] = ()
    """Set by `plan_cache.lookup`: a step's tokens, or a sliced cache's length and its strides that grow with that."""

    @staticmethod
    def of(q: Any, k: Any, v: Any, keywords: dict[str, Any], is_cached: bool = False) -> "Problem":
        """Sorts an entry point's keywords into their groups, by name. The caller refuses unknown ones."""
        options = Options(**{name: x for name, x in keywords.items() if name in Options._fields})
        problem = Problem(q, k, v, options, keywords.get("out"), descales=group_of(Descales, keywords))
        for name in _LOOSE:
            setattr(problem, name, keywords.get(name))
        if keywords.get("rotary_cos") is not None or keywords.get("rotary_sin") is not None:
            problem.rotary = group_of(Rotary, keywords)
        if is_cached:
            if not isinstance(keywords.get("cache_seqlens"), Tensor):
                problem.host_length, keywords = keywords.get("cache_seqlens"), {**keywords, "cache_seqlens": None}
            problem.cache, problem.new = group_of(Cached, keywords) or Cached(), group_of(NewTokens, keywords)
        return problem

    @property
    def groups(self) -> tuple[Any, ...]:
        """Every tensor of the call but q, k and v is in one of these."""
        return _loose(self), *_grouped(self)

    def set_groups(self, groups: Any) -> None:
        """Takes the values of all `groups`, in their order."""
        loose, *grouped = groups
        for name, x in zip(("out", *_LOOSE), loose, strict=True):
            setattr(self, name, x)
        for name, values in zip(_GROUPED, grouped, strict=True):
            setattr(self, name, values and getattr(self, name)._make(values))

    @property
    def tensors(self) -> dict[str, Any]:
        """Those of `features.TENSORS` that the call has."""
        found = {}
        for name, row in TENSORS.items():
            owner = getattr(self, row.group) if row.group else self
            if owner is not None and (x := getattr(owner, name)) is not None:
                found[name] = x
        return found

    @property
    def features(self) -> frozenset[str]:
        """The names of the options and tensors that the call uses, and of what is special about its k and v."""
        special = {"e4m3": self.k.dtype == E4M3, "format": self.encoding, "head_dim_v": self.v_dim != self.head_dim}
        return summary(self.options).used.union(self.tensors, [name for name, applies in special.items() if applies])

    @property
    def lead(self) -> Tensor:
        """q, or the new keys of a call that only appends."""
        return self.new.k if self.q is None and self.new is not None else self.q

    @property
    def packs_q(self) -> bool:
        return self.packing is not None and self.packing.cu_seqlens_q is not None

    @property
    def is_step(self) -> bool:
        """Whether it has packed queries over a cache, as an engine's call does."""
        return self.cache is not None and self.packing is not None and self.packing.cu_seqlens_q is not None

    @property
    def packs_k(self) -> bool:
        return self.packing is not None and self.packing.cu_seqlens_k is not None

    @property
    def sequences(self) -> int:
        packing = self.packing
        if packing is None or packing.cu_seqlens_q is None:
            return (self.lead if self.q is None else self.q).shape[0]
        return packing.cu_seqlens_q.shape[0] - 1

    @property
    def max_q(self) -> int:
        return self.q.shape[1] if (known := self.bounds.max_seqlen_q) is None else known

    @property
    def is_even(self) -> bool:
        """Whether every sequence has `max_q` queries, as far as the host can tell."""
        entries, rows, _, _ = self.q.shape
        return entries * rows >= self.sequences * self.max_q and not self.has_gaps

    @property
    def has_gaps(self) -> bool:
        return self.packing is not None and self.packing.seqused_q is not None

    @property
    def max_k(self) -> int:
        return self.capacity if (known := self.bounds.max_seqlen_k) is None else known

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        if self.bounds.max_len is not None:
            return self.bounds.max_len
        cache = self.cache
        rows = self.k.shape[1]
        return rows if cache is None or cache.page_table is None else rows * cache.page_table.shape[1]

    @property
    def cache_rows(self) -> int:
        """The rows that `cache_batch_idx` chooses among."""
        return (self.k if self.cache is None or self.cache.page_table is None else self.cache.page_table).shape[0]

    @property
    def page_size(self) -> int:
        """0 without pages."""
        return 0 if self.cache is None or self.cache.page_table is None else self.k.shape[1]

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3] * (1 if self.format is None else self.format.keys.parts)

    @property
    def v_dim(self) -> int:
        return self.v.shape[3] * (1 if self.format is None else self.format.values.parts)

    @property
    def is_latent(self) -> bool:
        """Whether the `latent` kernels take it: they alone have `qv` and heads over 512, and read a wide view once."""
        if self.cache is None:
            return False
        width = self.head_dim
        return self.qv is not None or width > 512 or (width > 256 and self.k.data_ptr() == self.v.data_ptr())

    @property
    def values_lie_in_keys(self) -> bool:
        """Whether v is a view of k's first columns."""
        k, v = self.k, self.v
        steps = zip(v.shape, k.stride(), v.stride(), strict=True)
        return k.data_ptr() == v.data_ptr() and all(size == 1 or own == other for size, own, other in steps)

    @property
    def tile_dim(self) -> int:
        return padded_dim(self.head_dim)

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        entries, rows, heads, _ = self.q.shape
        return entries, rows, heads, self.v_dim

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q.dtype == E4M3 else self.q.dtype

    @property
    def lse_shape(self) -> tuple[int, int, int]:
        entries, rows, heads, _ = self.q.shape
        return entries, heads, rows

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The arguments that `sequences.SIZES` names."""
        return self.sequences, self.q.shape[1], self.capacity

    @property
    def reach(self) -> tuple[int, int]:
        """`window_size`, with a distance that no row exceeds in place of -1."""
        left, right = self.options.window_size
        return left if 0 <= left < UNBOUNDED else UNBOUNDED, right if 0 <= right < UNBOUNDED else UNBOUNDED

    @property
    def has_left_edge(self) -> bool:
        """Whether a query may be too late to see its sequence's first key."""
        return self.options.window_size[0] >= 0 or summary(self.options).has_mask

    @property
    def needs_true_logits(self) -> bool:
        """Whether it shows if a constant is taken off all of a row's logits."""
        return self.options.return_softmax_lse or self.sinks is not None

    @property
    def has_linear_scores(self) -> bool:
        return summary(self.options).has_linear_scores

    @property
    def mask(self) -> Mask:
        return summary(self.options).mask

    @property
    def weighing(self) -> dict[str, Any]:
        """What shapes the weights, as keywords of the reference."""
        return {name: getattr(self.options if name in Options._fields else self, name) for name in WEIGHING}

    @property
    def is_masked(self) -> bool:
        """If not, RoPE over a cache puts every query at the first new position, as FA3 does."""
        return self.options.window_size != (-1, -1) or summary(self.options).has_mask

    @property
    def is_empty(self) -> bool:
        return not (self.q.numel() and self.k.numel() and (self.packing is None or self.sequences))

    def q_slots(self, size: int, per_token: int = 1) -> int:
        """How many pieces of `size` rows cover every sequence's queries: see `sequences`."""
        return _slots(self.q.shape[1] * per_token, size, self.sequences, self.packs_q)

    def k_slots(self, size: int) -> int:
        return _slots(self.capacity, size, self.sequences, self.packs_k)

    def new_like(self, x: Tensor, heads: int | None = None) -> Tensor:
        """A contiguous tensor for kernels to fill. Tokens that no sequence owns hold zeros."""
        shape = (*x.shape[:2], heads or x.shape[2], x.shape[3])
        return x.new_zeros(shape) if self.packing else x.new_empty(shape)

    def aligned(self) -> "Problem":
        return replace(self, q=aligned(self.q), k=aligned(self.k), v=aligned(self.v))

    def with_inverse_rope(self) -> "Problem":
        if self.rotary is None:
            return self
        return replace(self, rotary=self.rotary._replace(rotary_sin=-self.rotary.rotary_sin))

    def lengths(self) -> tuple[Tensor, Tensor]:
        """Each cached sequence's length before and after its new tokens, as `decode.scheduler.cache_extent` has it."""
        assert self.cache
        limit, before = self.capacity, self.cache.cache_seqlens
        if before is None:
            length = limit if self.host_length is None else self.host_length
            before = self.lead.new_full([self.sequences], length, dtype=torch.int32)
        else:
            before = before.clamp(0, limit)
        if self.new is None:
            return before, before
        tokens = self.new.k.shape[1]
        wanted = before + (tokens if self.new.counts is None else self.new.counts.clamp(0, tokens))
        return before, torch.where(wanted <= (limit if self.new.room is None else self.new.room), wanted, before)

    def after_append(self, q: Any, lengths: Tensor | None) -> "Problem":
        """What is left once the new tokens are in the cache, and RoPE has made `q`."""
        assert self.cache
        cache = self.cache._replace(cache_seqlens=lengths)
        return replace(self, q=q, cache=cache, new=None, rotary=None, host_length=None)


def _slots(rows: int, size: int, sequences: int, is_packed: bool) -> int:
    return rows // size + sequences if is_packed else sequences * -(-rows // size)
