"""vLLM's `int8_per_token_head` cache in our int8 format: where its parts lie, and the kernel that writes them.

vLLM gives a token's head 2 x dim + 8 bytes. In each page, a head's bytes hold the codes of all its keys, then those of
its values, and then a word of two scales for each token. The last 4 bytes a token are unused.

Unlike a `KVCache`, it takes no centre off the keys, for which a page has no room. So a token's bytes follow from that
token alone, and any requests can share a page.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_mqa.call.features import Options
from fused_mqa.call.storage import Code
from fused_mqa.common import devices
from fused_mqa.common.integers import cdiv
from fused_mqa.common.launcher import kernel
from fused_mqa.common.tensors import View, row_offsets, view
from fused_mqa.config import UnsupportedError, padded_dim
from fused_mqa.decode import new_rows
from fused_mqa.decode.arguments import Rotations
from fused_mqa.formats import rotation
from fused_mqa.formats.integer.int8 import CODE, FORMAT

NAME = "int8_per_token_head"
SCALE_BYTES = 8  # what vLLM sets aside for each token and head
_ROWS = tl.constexpr(16)


@dataclass(frozen=True)
class WriteSpec:
    kv_heads: int
    head_dim: int
    block_d: int
    page_size: int
    code: Code


def views(cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K's words, V's words and the scales, each [pages, page, kv_heads, ...], of [pages, kv_heads, page, bytes]."""
    (pages, heads, page, size), (stride_page, stride_head, stride_token, _) = cache.shape, cache.stride()
    if stride_token == heads * size and (stride_head == size or heads == 1):  # the page is one run of bytes
        stride_head = page * size
    elif stride_token != size:
        raise UnsupportedError(f"a {NAME} cache needs each page's head in one piece, not strides {cache.stride()}")
    width, start = (size - SCALE_BYTES) // 4, cache.storage_offset() // 2
    words, strides = cache.view(torch.int16), (stride_page // 2, width, stride_head // 2, 1)
    k = words.as_strided((pages, page, heads, width), strides, start)
    v = words.as_strided((pages, page, heads, width), strides, start + page * width)
    strides_of_scales = stride_page // 4, 1, stride_head // 4
    return k, v, cache.view(torch.int32).as_strided((pages, page, heads), strides_of_scales, start // 2 + page * width)


def keywords(head_dim: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Those of `api.CODE_KEYWORDS` that all layers share."""
    return {"format": FORMAT, "hadamard": rotation.matrix(head_dim, Options().seed, 1, dtype, device)}


def write(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Row i of [tokens, kv_heads, dim] goes to `slots[i]`. Further rows, and slots outside the cache, are padding."""
    (pages, heads, page, _), dim, tokens = cache.shape, key.shape[2], min(len(slots), len(key))
    if tokens == 0:
        return
    hadamard = keywords(dim, key.dtype, key.device)["hadamard"]
    rotations = Rotations(None, None, None, None, hadamard, rotation.gain(dim, iterations=1))
    k, v, scales = views(cache)
    stored = view(k), view(v), View(scales, *scales.stride())
    launch = kernel(write_kernel, WriteSpec(heads, dim, padded_dim(dim), page, CODE), num_warps=8 if dim > 128 else 4)
    with devices.current(key.device):
        launch[(cdiv(tokens * heads, _ROWS.value),)](
            View(key, 0, *key.stride()), View(value, 0, *value.stride()), *stored, slots, rotations, tokens, pages
        )


@triton.jit(do_not_specialize=["tokens", "pages"])
def write_kernel(
    key: View, value: View, k: View, v: View, scales: View, slots: tl.tensor, rotations: Rotations, tokens: tl.tensor,
    pages: tl.tensor, spec: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `_ROWS` (token, head) rows."""
    CODES: tl.constexpr = spec.code
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    token, head = rows // spec.kv_heads, rows % spec.kv_heads
    slot = tl.load(slots + token, token < tokens, other=-1)
    page, place = slot // spec.page_size, slot % spec.page_size
    live = (slot >= 0) & (page < pages)
    keys = new_rows.load_rotated(key, row_offsets(key, token * 0, token, head), None, live, rotations, spec)
    k_scale = new_rows.store_scaled(k, row_offsets(k, page, place, head), keys, live, spec.head_dim, CODES)
    values = new_rows.load_rotated(value, row_offsets(value, token * 0, token, head), None, live, rotations, spec)
    v_scale = new_rows.store_scaled(v, row_offsets(v, page, place, head), values, live, spec.head_dim, CODES)
    tl.store(scales.data + row_offsets(scales, page, place, head), k_scale >> 16 & 0xFFFF | v_scale & -0x10000, live)
