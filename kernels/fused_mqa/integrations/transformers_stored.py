"""The keys or the values of a `FusedCache` in a format, as a model holds them between the cache and its attention."""

from typing import Any

import torch
from torch import Tensor

from fused_mqa.integrations.deferred import Deferred
from fused_mqa.integrations.handover import warn_once
from fused_mqa.integrations.pattern import Pattern
from fused_mqa.integrations.transformers_mask import span_of
from fused_mqa.kv_cache import KVCache


class Stored(Deferred):
    """[batch, kv_heads, tokens, dim], in the model's type: the cache's last tokens, from `start` on."""

    cache: KVCache
    start: int
    is_values: bool

    @classmethod
    def of(cls, cache: KVCache, start: int, end: int, is_values: bool) -> "Stored":
        batch, _, heads, _ = cache.k.shape
        stored = cls.shaped((batch, heads, end - start, cache.head_dim), cache.dtype, cache.device)
        stored.cache, stored.start, stored.is_values = cache, start, is_values
        return stored

    def compute(self) -> Tensor:
        warn_once(
            f"a FusedCache in {self.cache.format} is widened to 16 bits in every step, which is slow: the model changes"
            " its keys or values after the cache, or its mask is more than causal with padding on the left"
        )
        rows = [self.cache.read(index)[self.is_values][self.start :][: self.shape[2]] for index in range(len(self))]
        return torch.stack(rows).transpose(1, 2).to(self.dtype)

    def attend(self, q: Tensor, values: Any, mask: Any, causal: bool, options: dict[str, Any]) -> Tensor | None:
        """On the cache as it is. None unless these keys and `values` are just as the cache gave them."""
        is_pair = isinstance(values, Stored) and values.cache is self.cache and values.is_values and not self.is_values
        if not (is_pair and self.is_intact and values.is_intact and q.dtype == self.dtype):
            return None
        if mask is None and (q.shape[1] == 1 or not causal):
            leftpad = None
        elif isinstance(mask, Pattern) and not mask.obstacle and mask.end == mask.kv_len and mask.is_one_span:
            leftpad, options = mask.leftpad, options | mask.mask
        elif (span := span_of(mask)) and mask.fused_mqa_sees_last_key and mask.shape == (len(q), 1, 1, self.shape[2]):
            leftpad = span[0]
        else:
            return None
        if self.start:
            leftpad = torch.full_like(self.cache.lengths, self.start) if leftpad is None else leftpad + self.start
        return self.cache.attend(q, cache_leftpad=leftpad, **options)
