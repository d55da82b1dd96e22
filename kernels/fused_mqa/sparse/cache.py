"""Making, writing and reading the cache of `sparse_attention`, in PyTorch. None of it waits for the device."""

from typing import Any

import torch
from torch import Tensor

from fused_mqa import reference
from fused_mqa.call.features import DTYPES
from fused_mqa.call.storage import E4M3
from fused_mqa.call.values import check_count, check_tensor
from fused_mqa.common.integers import cdiv
from fused_mqa.sparse.formats import FORMATS, plain

_BYTES = torch.uint8, torch.int8, E4M3  # FlashMLA takes a format of bytes as any of these
_SIZES = ", ".join(map(str, FORMATS))
_ALIGNMENT = 4  # of the widest number in a token


def format_of(name: str, cache: Any, device: torch.device | None = None) -> int:
    """The bytes of a token in a format of bytes, and 0 for plain values. Checks the cache."""
    if check_tensor(name, cache, device).ndim != 4 or cache.shape[2] != 1 or cache.shape[1] == 0:
        raise ValueError(f"{name} must be [pages, page_size, 1, size], but its shape is {list(cache.shape)}")
    size = cache.shape[3]
    if cache.stride(3) != 1:
        raise ValueError(f"{name} must have a last stride of 1, but its strides are {cache.stride()}")
    if cache.dtype in _BYTES and size in FORMATS:
        if FORMATS[size].APART and cache.shape[1] > 1 and cache.stride(1) != size:
            raise ValueError(f"each page of {name} must be one run of bytes, but its strides are {cache.stride()}")
        if cache.stride(0) % _ALIGNMENT or cache.stride(1) % _ALIGNMENT:
            raise ValueError(f"the strides of {name} must be multiples of {_ALIGNMENT} bytes, not {cache.stride()}")
        return size
    if cache.dtype not in (*DTYPES, E4M3):
        raise ValueError(
            f"{name} must hold float16, bfloat16 or e4m3 values, or one of {_SIZES} bytes a token, "
            f"not {size} of {cache.dtype}"
        )
    return 0


def width_of(cache: Tensor, size: int) -> int:
    return FORMATS[size].WIDTH if size else cache.shape[3]


def new_sparse_cache(pages: int, page_size: int, token_bytes: int, device: torch.device | str | None = None) -> Tensor:
    """A cache of zeros with 656, 584, 528 or 288 bytes a token. Pages of 584 are padded as FlashMLA needs them."""
    if token_bytes not in FORMATS:
        raise ValueError(f"token_bytes must be one of {_SIZES}, not {token_bytes!r}")
    used, unit = check_count("page_size", page_size) * token_bytes, token_bytes - FORMATS[token_bytes].APART
    data = torch.zeros(check_count("pages", pages), cdiv(used, unit) * unit, dtype=torch.uint8, device=device)
    return data[:, :used].view(pages, page_size, 1, token_bytes)


def write_sparse_cache(cache: Tensor, keys: Tensor, slots: Tensor) -> None:
    """Rounds `keys`, `[tokens, dim]`, into the cache's format. A slot outside the cache, such as -1, takes nothing.

    `slots` is `[tokens]`, each `page x page_size + offset`. No slot of the cache may be named twice.
    """
    size, slots = format_of("cache", cache), _checked(slots, cache)
    shape = len(slots) if slots.ndim == 1 else "tokens", width_of(cache, size)
    if check_tensor("keys", keys, cache.device).shape != shape or not keys.is_floating_point():
        raise ValueError(
            f"keys must be [tokens, {shape[1]}] floats and slots [tokens], not {list(keys.shape)} of {keys.dtype} "
            f"and {list(slots.shape)}"
        )
    parts, keys = _parts(cache, size), keys.detach()
    data = FORMATS[size].encode(keys) if size else plain.encode(keys, cache.dtype)
    pages, offsets = slots // cache.shape[1], slots % cache.shape[1]
    for part, new in zip(parts, data.split([x.shape[2] for x in parts], -1), strict=True):
        reference.write_cache(part, new[:, None], offsets, torch.ones_like(slots), pages)


def read_sparse_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """The float32 keys in `slots`, which may have any shape. A slot outside the cache gives zeros."""
    size, slots = format_of("cache", cache), _checked(slots, cache)
    if len(cache) == 0 or slots.numel() == 0:
        return torch.zeros(*slots.shape, width_of(cache, size), device=cache.device)
    exists = (slots >= 0) & (slots < len(cache) * cache.shape[1])
    pages, offsets = (slots * exists) // cache.shape[1], slots % cache.shape[1]
    data = torch.cat([part.view(torch.uint8)[pages, offsets] for part in _parts(cache, size)], -1)
    return (FORMATS[size].decode(data) if size else data.view(cache.dtype).float()).where(exists[..., None], 0)


def _checked(slots: Any, cache: Tensor) -> Tensor:
    if check_tensor("slots", slots, cache.device).dtype not in (torch.int32, torch.int64):
        raise ValueError(f"slots must be int32 or int64, not {slots.dtype}")
    return slots.long()


def _parts(cache: Tensor, size: int) -> list[Tensor]:
    """Views `[pages, page_size, n]`, which side by side hold each token."""
    tokens = cache[:, :, 0].view(torch.uint8) if size else cache[:, :, 0]
    if not (size and (apart := FORMATS[size].APART)):
        return [tokens]
    page_size, widths = cache.shape[1], (size - apart, apart)
    halves = tokens.flatten(1).split([page_size * width for width in widths], 1)
    return [x.unflatten(1, (page_size, width)) for x, width in zip(halves, widths, strict=True)]
