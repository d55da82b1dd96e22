"""Where a call's queries, keys and values lie, and how they are scaled.

Each group holds tensors or None, under the names of the arguments that they came as.

| Storage | k and v are                         | Described by                       |
|---------|-------------------------------------|------------------------------------|
| Dense   | [batch, seq, kv_heads, dim]         | Nothing                            |
| Packed  | [1, tokens, kv_heads, dim]          | `Packing`                          |
| Cached  | [rows, max_len, kv_heads, dim]      | `Cached`                           |
| Paged   | [pages, page_size, kv_heads, dim]   | `Cached`, with its `page_table`    |

Over a cache, a `Packing` describes the queries alone.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


class Packing(NamedTuple):
    """Sequence i has rows `cu_seqlens[i]` to `cu_seqlens[i + 1] - 1`, or without offsets batch entry i.

    Only the first `seqused[i]` of those count.
    """

    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None


class Cached(NamedTuple):
    """Sequence i has slots `cache_leftpad[i]` to `cache_seqlens[i] - 1` of row `cache_batch_idx[i]`."""

    cache_seqlens: Any = None
    cache_batch_idx: Any = None
    cache_leftpad: Any = None
    page_table: Any = None
    is_lost: Any = None
    """A `KVCache`'s `overflowed`, in a call without new tokens. The queries of those sequences get NaN."""


class NewTokens(NamedTuple):
    """Keys and values that go into the cache before it is read. The last three fields are a `KVCache`'s."""

    k: Any = None
    v: Any = None
    counts: Any = None
    """How many of them each sequence takes."""
    overflowed: Any = None
    """With it, the call advances `cache_seqlens`, and flags here the sequences that had no room."""
    room: Any = None
    """The tokens that each sequence has pages for, where that may be less than the capacity."""


class Rotary(NamedTuple):
    """RoPE tables, each [positions, rotary_dim / 2], and the position of each sequence's first new token."""

    rotary_cos: Any = None
    rotary_sin: Any = None
    rotary_seqlens: Any = None


class Descales(NamedTuple):
    """Factors for e4m3 tensors, [sequence, kv_head]."""

    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None


class Encoding(NamedTuple):
    """How a `KVCache` of under 16 bits holds its tokens: see `formats.cache`."""

    scales: Tensor
    hadamard: Any
    centres: Any = None
    """These three are those of `formats.centre`. An engine's cache of codes has none."""
    first_keys: Any = None
    homes: Any = None


@dataclass(frozen=True)
class Code:
    """How a row is rounded to `2**bits` levels, a scale apart and symmetric about 0: see `formats.integer.words`."""

    bits: int
    unpack: tuple[str, ...]
    """For each code of a word, PTX that makes two words, `$1`, into two float16 subnormals, `$0`."""
    gains: tuple[float, ...]
    """How many times as large as the code those subnormals' bits are."""
    greatest_scale: float | None = None
    """Over the row's RMS. Without it nothing is clipped."""
    is_e4m3: bool = False
    """If so, a word holds two neighbouring values, and `unpack` gives those."""

    @property
    def parts(self) -> int:
        return 16 // self.bits

    @property
    def middle(self) -> float:
        """What is taken off a code to give its level."""
        return 0.0 if self.is_e4m3 else (2**self.bits - 1) / 2


@dataclass(frozen=True)
class CacheFormat:
    """Of a cache whose k and v are int16 words of integer codes."""

    name: str
    keys: Code
    values: Code

    def __hash__(self) -> int:  # every call takes it
        return hash(self.name)


def group_of(kind: Any, keywords: dict[str, Any]) -> Any:
    """The group of that kind among `keywords`, or None if they hold no part of it."""
    parts = [keywords.get(name) for name in kind._fields]
    return kind(*parts) if any(part is not None for part in parts) else None


def is_aligned(x: Tensor) -> bool:
    """Whether the rows of a 4-D tensor can be read 16 bytes at a time."""
    vector = 16 // x.itemsize
    if x.is_contiguous() and x.size(3) % vector == 0:
        return x.data_ptr() % 16 == 0
    strides = [stride for stride, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
    return (
        x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(stride > 0 and stride % vector == 0 for stride in strides)
    )


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def contiguous(x: Tensor | None) -> Tensor | None:
    """With a last stride of 1. Whether it is copied follows from that stride alone, and not from a length."""
    return x if x is None or x.stride()[-1] == 1 else x.clone(memory_format=torch.contiguous_format)
