"""Which keys the queries of one sequence see, under every mask of the case, a bounded block of rows at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fabench.inputs.chosen import is_chosen
from fabench.inputs.layout import Inputs
from fabench.inputs.mods import Mod
from fabench.inputs.work import Seen, visible_keys

# The most scores in a block. A CPU is quicker when a block stays in its cache.
_BLOCK_ELEMENTS = {"cuda": 2**26, "cpu": 2**21}


class Block(NamedTuple):
    part: slice  # of the rows that were asked for
    span: slice  # of the keys; these rows see none outside it
    rows: Tensor  # `[1, rows, 1]`
    keys: Tensor  # `[1, 1, keys]`
    visible: Tensor  # `[heads or 1, rows, keys]`


class Visibility:
    """Of all heads, or of the one that is named."""

    def __init__(self, inputs: Inputs, sequence: int, head: int | None = None) -> None:
        self._inputs = inputs
        self._sequence = sequence
        self._lengths = inputs.lengths[sequence]
        self._device = inputs.q.device
        self._heads = slice(0, inputs.case.heads) if head is None else slice(head, head + 1)
        self.first, self.end = visible_keys(inputs.case, self._lengths)

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[Block]:
        """`rows` ascend. A block has as many of them as memory allows. Blocks with no key are left out.

        The largest come first. A GPU's allocator keeps what is freed, so blocks that grew would fill all its memory.
        """
        rows = np.arange(self._lengths.q) if rows is None else rows
        heads = self._heads.stop - self._heads.start
        chunk_size = max(1, _BLOCK_ELEMENTS[self._device.type] // max(1, heads * self._lengths.kv))
        table = torch.from_numpy(np.stack([rows, self.first[rows], self.end[rows]])).to(self._device)
        parts = [slice(start, min(start + chunk_size, len(rows))) for start in range(0, len(rows), chunk_size)]
        spans = [slice(int(self.first[rows[part]].min()), int(self.end[rows[part]].max())) for part in parts]
        for part, span in sorted(zip(parts, spans, strict=True), key=_area, reverse=True):
            if span.start < span.stop:
                own, first, end = table[:, None, part, None]
                keys = torch.arange(span.start, span.stop, device=self._device)[None, None]
                visible = (keys >= first) & (keys < end)
                if self._inputs.has_own_mask:
                    visible = visible & self._own_mask(own, keys)
                yield Block(part, span, own, keys, visible)

    def sees(self, keys: Tensor) -> Tensor:
        """For a key of each row and head, as `[rows, heads]`. It may lie outside the sequence."""
        first, end = (torch.from_numpy(x).to(self._device)[:, None] for x in (self.first, self.end))
        visible = (keys >= first) & (keys < end)
        if self._inputs.has_own_mask and keys.numel() and self._lengths.kv:
            rows = torch.arange(self._lengths.q, device=self._device)[None, :, None]
            visible &= self._own_mask(rows, keys.clamp(0, self._lengths.kv - 1).T[..., None])[..., 0].T
        return visible

    def scored(self, scores: Tensor, block: Block) -> Tensor:
        """`[heads, rows, keys]` after the case's own score function, if it has one."""
        if (score := self._inputs.mods.score) is None:
            return scores
        return self._apply(score, block.rows, block.keys, scores).to(scores.dtype).expand_as(scores)

    def edges(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """A place in each row and head where visible and hidden keys meet: the visible one, and the hidden one.

        `draws` is `[rows, heads]`, from 0 to 1, and chooses among a row's places. A row that sees no key gets key -1.
        """
        inside, outside = torch.full((2, *draws.shape), -1, device=self._device)
        for block in self.blocks():
            visible = torch.nn.functional.pad(block.visible, (1, 1))
            counts = (visible[..., 1:] != visible[..., :-1]).cumsum(-1, dtype=torch.int32)
            # `[heads or 1, rows, 1 or heads]`, so that a mask which all heads share is never repeated.
            shared = len(counts) == 1
            own = draws[block.part][None] if shared else draws[block.part].T[..., None]
            number = (own * counts[..., -1:]).int().minimum(counts[..., -1:] - 1) + 1
            after = block.span.start + torch.searchsorted(counts, number.contiguous())
            rises = number % 2 == 1
            for found, keys in ((inside, after - (~rises).long()), (outside, after - rises.long())):
                keys = keys.masked_fill(number == 0, -1)
                found[block.part] = keys[0] if shared else keys[..., 0].T
        return inside, outside

    def _own_mask(self, rows: Tensor, keys: Tensor) -> Tensor:
        if mask := self._inputs.mods.mask:
            return self._apply(mask, rows, keys)
        return is_chosen(self._inputs.case, self._sequence, self._lengths, self._device)[rows, keys]

    def _apply(self, mod: Mod, rows: Tensor, keys: Tensor, *scores: Tensor) -> Tensor:
        sequence = torch.full((1, 1, 1), self._sequence, device=self._device)
        heads = torch.arange(self._heads.start, self._heads.stop, device=self._device)[:, None, None]
        return mod(*scores, sequence, heads, rows, keys, lengths=self._lengths, heads=self._inputs.case.heads)


def _area(sides: tuple[slice, slice]) -> int:
    return math.prod(side.stop - side.start for side in sides)


def count_seen(inputs: Inputs) -> Seen:
    """Under the case's own mask."""
    case, pairs, keys = inputs.case, 0, 0
    for index, lengths in enumerate(inputs.lengths):
        read = torch.zeros(case.kv_heads, lengths.kv, dtype=torch.bool, device=inputs.q.device)
        own = read.new_zeros((), dtype=torch.int64)
        for block in Visibility(inputs, index).blocks():
            own += block.visible.sum() * (case.heads // len(block.visible))
            by_head = block.visible.any(1)
            read[:, block.span] |= by_head if len(by_head) == 1 else by_head.unflatten(0, (case.kv_heads, -1)).any(1)
        pairs, keys = pairs + int(own), keys + int(read.sum())
    return Seen(pairs, keys)


def has_empty_rows(inputs: Inputs) -> bool:
    """Whether some query sees no key in some head."""
    for index, lengths in enumerate(inputs.lengths):
        blocks = Visibility(inputs, index).blocks()
        if sum(int(block.visible.any(-1).all(0).sum()) for block in blocks) < lengths.q:
            return True
    return False
