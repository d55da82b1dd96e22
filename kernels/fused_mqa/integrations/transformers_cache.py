"""A transformers cache that keeps each layer in a `KVCache`: allocated once, and if wanted in fewer bits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fused_mqa.api import autocast
from fused_mqa.call.checks import DTYPES, MAX_HEAD_DIM
from fused_mqa.config import UnsupportedError
from fused_mqa.integrations.transformers import NAMES
from fused_mqa.integrations.transformers_stored import Stored
from fused_mqa.kv_cache import KVCache, format_of


class _Layer(CacheLayerMixin):
    is_croppable = True

    def __init__(self, config: Any, max_len: int, format: str | None, window: int | None) -> None:
        super().__init__()
        del self.keys, self.values
        self.is_sliding, self.sliding_window = window is not None, window
        self._config, self._max_len, self._format = config, max_len, format
        self._length = 0
        self.cache: KVCache | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        if value_states.shape != key_states.shape or dim % 8 or dim > MAX_HEAD_DIM:
            raise UnsupportedError(
                f"a FusedCache holds keys and values of one width, a multiple of 8 up to {MAX_HEAD_DIM}, and this model"
                f" caches widths of {dim} and {value_states.shape[-1]}: use the default cache"
            )
        if (dtype := autocast(key_states).dtype) not in DTYPES:
            raise UnsupportedError(
                f"a FusedCache takes float16 or bfloat16, and these keys are {dtype}: load the model in 16 bits, or"
                " run it under torch.autocast"
            )
        self.dtype, self.device = dtype, key_states.device
        self.cache, self.is_initialized = self._allocate(batch, heads, dim), True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._format and (name := self._config._attn_implementation) not in NAMES:
            raise UnsupportedError(
                f"a FusedCache in {self._format} needs attn_implementation='fused_mqa', and the model has {name!r}"
            )
        k, v = key_states.transpose(1, 2), value_states.transpose(1, 2)
        if self.cache is None or (self._length == 0 and not self._suits(autocast(k))):
            self.lazy_initialization(key_states, value_states)
        assert self.cache is not None
        if not k.dtype == v.dtype == self.dtype:
            k, v = autocast(k), autocast(v)
        self.cache.append(k, v)
        was_empty, start, end = self._length == 0, self._start, self._length + key_states.shape[2]
        self._length = end
        return (key_states, value_states) if was_empty else (self._held(start, False), self._held(start, True))

    def __getattr__(self, name: str) -> Any:
        """Some models read a layer's `keys` and `values` directly."""
        if name not in ("keys", "values"):
            raise AttributeError(name)
        return None if self.cache is None else self._held(self._start, name == "values")

    def get_mask_sizes(self, queries: int | Tensor) -> tuple[int, int]:
        """Early releases of transformers 5 give the queries' positions, and later ones their number."""
        return self._length - self._start + (len(queries) if isinstance(queries, Tensor) else queries), self._start

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self._max_len

    get_max_cache_shape = get_max_length

    def crop(self, length: int) -> None:
        """A positive `length` is the tokens to keep, and any other minus the tokens to drop."""
        length = int(length)
        self._keep(min(length, self._length) if length > 0 else max(self._length + length, 0))

    def reset(self) -> None:
        self._keep(0)

    def batch_select_indices(self, indices: Any) -> None:
        """The batch becomes these sequences. If there are as many as before, they stay in the same memory."""
        if self.cache is None or self._length == 0:
            return
        source, (batch, _, heads, _) = self.cache, self.cache.k.shape
        chosen = torch.arange(batch, device=self.device)[
            indices.to(self.device) if torch.is_tensor(indices) else indices
        ]
        if len(chosen) != batch:
            self.cache = self._allocate(len(chosen), heads, source.head_dim)
        self.cache.copy_sequences(source, chosen, self._length)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.cache is not None:
            self.batch_select_indices(torch.arange(len(self.cache.lengths)).repeat_interleave(repeats))

    def offload(self) -> None:
        raise UnsupportedError("a FusedCache stays on its device: use the default cache for offloading")

    @property
    def _start(self) -> int:
        """Like transformers' own cache it shows only a window's keys, since some models have no mask for the rest."""
        return 0 if self.sliding_window is None else max(self._length - self.sliding_window + 1, 0)

    def _held(self, start: int, is_values: bool) -> Tensor:
        assert self.cache is not None
        if self._format:
            return Stored.of(self.cache, start, self._length, is_values)
        return self.cache.tracked(
            (self.cache.v if is_values else self.cache.k)[:, start : self._length].transpose(1, 2)
        )

    def _allocate(self, batch: int, heads: int, dim: int) -> KVCache:
        return KVCache(batch, self._max_len, heads, dim, dtype=self.dtype, device=self.device, format=self._format)

    def _suits(self, k: Tensor) -> bool:
        """A cache that was reset may get another batch."""
        assert self.cache is not None
        return (len(k), k.dtype, k.device) == (len(self.cache.lengths), self.dtype, self.device)

    def _keep(self, length: int) -> None:
        self._length = length
        if self.cache is not None:
            self.cache.truncate(length)


class FusedCache(Cache):
    """Room for `max_len` tokens of each sequence, padding included, in the model that `config` belongs to.

    With a `format` of `KVCache`, or `fp8`, a prompt attends to its own 16-bit keys and values, and later tokens to the
    rounded ones. Layers without attention, such as recurrent ones, keep their state as in transformers' default cache.
    """

    def __init__(self, config: Any, max_len: int, format: str | None = None, *, fp8: bool = False) -> None:
        config, format = config.get_text_config(decoder=True), format_of(format, fp8)
        if not hasattr(config, "num_attention_heads"):
            raise UnsupportedError(
                f"{config.model_type} models have no attention heads whose keys a FusedCache could hold"
            )
        layers = DynamicCache(config=config).layers
        for index, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                layers[index] = _Layer(config, max_len, format, getattr(layer, "sliding_window", None))
            elif isinstance(layer, CacheLayerMixin):
                raise UnsupportedError(
                    f"layer {index} of this model caches more than keys and values, in a {type(layer).__name__}, and a"
                    " FusedCache cannot: use the default cache"
                )
        super().__init__(layers=layers)

    def __iter__(self) -> Iterator[tuple[Any, Any, Tensor | None]]:
        """Each layer's keys, values and window, as the default cache gives them."""
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    @property
    def nbytes(self) -> int:
        """Of the keys, the values and their scales."""
        return sum(layer.cache.nbytes for layer in self.layers if isinstance(layer, _Layer) and layer.cache is not None)
