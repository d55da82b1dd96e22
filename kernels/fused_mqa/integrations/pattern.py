"""Which keys each query of a padded batch sees, in memory that is linear in its length; and the kernel for that."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_mqa.api import attention_varlen, fused_mqa_kernel
from fused_mqa.integrations.sdpa import bottom_right, is_decode

NO_WINDOW = (-1, -1)


class _Packed(NamedTuple):
    rows: tuple[Tensor, ...] | None  # indices into [batch, seq]; None for all
    offsets: Tensor


@dataclass(eq=False)
class Pattern:
    """Query i stands at key `first + i`. What waits for the GPU is kept, so that only a model's first layer does."""

    batch: int
    q_len: int
    kv_len: int
    first: int
    device: torch.device
    window_size: tuple[int, int] = NO_WINDOW
    """As `attention`'s: causal is (-1, 0)."""
    chunk: int = 0
    kept: Tensor | None = None
    """bool [batch, kv_len]: the keys that are no padding."""
    groups: Tensor | None = None
    """[batch, kv_len], never falling along a row: a query sees only the keys with its own number."""
    _copies: dict[torch.device, "Pattern"] = field(default_factory=dict, init=False, repr=False)

    @property
    def mask(self) -> dict[str, Any]:
        """The keywords of the kernels."""
        return {"window_size": self.window_size} | ({"attention_chunk": self.chunk} if self.chunk else {})

    @property
    def is_positional(self) -> bool:
        """False if it does not matter where a query stands, as in cross-attention."""
        return self.window_size != NO_WINDOW or self.chunk > 0 or self.groups is not None

    @property
    def is_only_a_window(self) -> bool:
        return self.kept is None and self.groups is None and not self.chunk and self.end == self.kv_len

    @property
    def end(self) -> int:
        """No query sees a key from here on, as in the unused part of a static cache."""
        return self.first + self.q_len if self.window_size[1] == 0 else self.kv_len

    def on(self, device: torch.device) -> "Pattern":
        if device != self.device and device not in self._copies:
            kept, groups = (x if x is None else x.to(device) for x in (self.kept, self.groups))
            self._copies[device] = replace(self, device=device, kept=kept, groups=groups)
        return self._copies.get(device, self)

    def split(self, groups: Tensor) -> "Pattern":
        """With a boundary also wherever `groups` changes. It needs no order."""
        changes = groups.diff(prepend=groups[:, :1]) != 0
        keys = torch.arange(self.kv_len, device=self.device)[None]
        for own in (self.groups, keys // self.chunk if self.chunk else None):
            if own is not None:
                changes = changes | (own.diff(prepend=own[:, :1]) != 0)
        return replace(self, chunk=0, groups=changes.cumsum(1).expand(self.batch, -1))

    def dense(self) -> Tensor:
        """bool [batch, 1, q_len, kv_len]."""
        keys = torch.arange(self.kv_len, device=self.device)
        queries = torch.arange(self.first, self.first + self.q_len, device=self.device)[:, None]
        seen, (left, right) = keys.new_ones((1, self.q_len, self.kv_len), dtype=torch.bool), self.window_size
        if left >= 0:
            seen = seen & (keys >= queries - left)
        if right >= 0:
            seen = seen & (keys <= queries + right)
        if self.chunk:
            seen = seen & (keys // self.chunk == queries // self.chunk)
        if self.groups is not None:
            seen = seen & (self.groups[:, None] == self.groups[:, queries])
        if self.kept is not None:
            seen = seen & self.kept[:, None]
        return seen[:, None].expand(self.batch, 1, -1, -1)

    @cached_property
    def obstacle(self) -> str | None:
        """Why the kernels cannot compute it."""
        if self.is_positional and not 0 <= self.first == self.end - self.q_len <= self.kv_len - self.q_len:
            return "the mask's last query does not stand at its last key"
        if self.kept is not None and max(self.window_size) > 0:
            kept = self.kept[:, : self.end]
            if bool((kept[:, :1].sum(1) + (kept[:, 1:] > kept[:, :-1]).sum(1) > 1).any()):
                return "padding inside a sequence, under a sliding window"  # closing the gap would move the window
        return None

    @cached_property
    def is_one_span(self) -> bool:
        """Whether `leftpad` says all that `kept` and `groups` do."""
        if self.kept is None and self.groups is None:
            return True
        holds = (self._last_query_sees[:, 1:] >= self._last_query_sees[:, :-1]).all()
        if self.groups is not None:
            holds &= (self.groups[:, self.first] == self.groups[:, self.end - 1]).all()
        return bool(holds)

    @cached_property
    def leftpad(self) -> Tensor | None:
        if self.kept is None and self.groups is None:
            return None
        return (~self._last_query_sees).sum(1, dtype=torch.int32)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rounding: dict[str, Any], **options: Any) -> Tensor:
        """Of tensors [batch, seq, heads, dim]. Where positions matter, a query that is padding may give 0."""
        if self.end < self.kv_len:
            k, v = k[:, : self.end], v[:, : self.end]
        options |= self.mask
        if self.kept is None and self.groups is None:
            return bottom_right(q, k, v, **rounding, **options)
        if is_decode(q, k, v, options.get("sinks")) and self.is_one_span:
            return fused_mqa_kernel(q, k, v, cache_leftpad=self.leftpad, **options)
        queries, keys, longest = self._packing
        packed = _take(q, queries.rows), _take(k, keys.rows), _take(v, keys.rows)
        out = attention_varlen(*packed, queries.offsets, keys.offsets, *longest, **(rounding | options))
        if queries.rows is None:
            return out.unflatten(0, q.shape[:2])
        return out.new_zeros(*q.shape[:2], *out.shape[1:]).index_put(queries.rows, out)

    @cached_property
    def _last_query_sees(self) -> Tensor:
        """bool [batch, end], but for the window."""
        if self.groups is None:
            assert self.kept is not None
            return self.kept[:, : self.end]
        same = self.groups[:, : self.end] == self.groups[:, self.end - 1 : self.end]
        return same if self.kept is None else same & self.kept[:, : self.end]

    @cached_property
    def _packing(self) -> tuple[_Packed, _Packed, list[int]]:
        """Each group of each row is one sequence. The numbers are the most queries and keys that one has."""
        begins = torch.zeros(self.batch, self.end, dtype=torch.bool, device=self.device)
        begins[:, 0] = True
        if self.groups is not None:
            begins[:, 1:] = self.groups[:, : self.end].diff() != 0
        sequence = begins.flatten().cumsum(0).view_as(begins) - 1
        count, kept = int(sequence[-1, -1]) + 1, None if self.kept is None else self.kept[:, : self.end]
        keys = _pack(sequence, kept, count)
        if self.is_positional:
            queries = _pack(sequence[:, self.first :], None if kept is None else kept[:, self.first :], count)
        else:
            queries = _pack(sequence[:, :1].expand(-1, self.q_len), None, count)
        return queries, keys, torch.stack([queries.offsets, keys.offsets]).diff().amax(1).tolist()


def _pack(sequence: Tensor, kept: Tensor | None, count: int) -> _Packed:
    rows = None if kept is None else kept.nonzero(as_tuple=True)
    firsts = torch.arange(count + 1, device=sequence.device)
    return _Packed(rows, torch.searchsorted(_take(sequence, rows).contiguous(), firsts, out_int32=True))


def _take(x: Tensor, rows: tuple[Tensor, ...] | None) -> Tensor:
    """[batch, seq, ...] as [tokens, ...]."""
    return x.flatten(0, 1) if rows is None else x[rows]
