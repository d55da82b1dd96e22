"""Tensors in e4m3, with the scales that FA3 takes: one for each sequence and KV head."""

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
_CHUNK_ELEMENTS = 2**26


def quantise(x: Tensor, owners: Tensor, batch: int, kv_heads: int, shared: bool = False) -> tuple[Tensor, Tensor]:
    """The values, and their `[batch, kv_heads]` scales, which with `shared` are views of one number.

    `owners` has the sequence of each index of the first dimension. A NaN stays one, and moves no scale.
    """
    grouped = x.reshape(len(x), -1, kv_heads, x.shape[-2] // kv_heads * x.shape[-1])
    rows = max(1, _CHUNK_ELEMENTS // grouped[0].numel())
    largest = torch.cat([chunk.abs().nan_to_num_().amax((1, 3)) for chunk in grouped.split(rows)]).float()
    scales = largest.new_zeros(batch, kv_heads).scatter_reduce(0, owners[:, None].expand_as(largest), largest, "amax")
    scales = (scales.amax() if shared else scales) / torch.finfo(E4M3).max
    scales = scales.masked_fill(scales == 0, 1).expand(batch, kv_heads)
    rounded = torch.empty(grouped.shape, dtype=E4M3, device=x.device)
    for source, target, owner in zip(grouped.split(rows), rounded.split(rows), owners.split(rows), strict=True):
        target.copy_(source / scales[owner][:, None, :, None])
    return rounded.view(x.shape), scales


def rescale(x: Tensor, scales: Tensor) -> Tensor:
    """One sequence's `[..., heads, dim]` in float32, from its `[kv_heads]` scales."""
    return x.float() * scales.repeat_interleave(x.shape[-2] // len(scales))[:, None]


def movable(x: Tensor) -> Tensor:
    """Not every device can index or join FP8 tensors."""
    return x.view(torch.uint8) if x.element_size() == 1 else x
