"""The pages of a `KVCache` that has fewer of them than its sequences could fill. The host hands them out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fused_mqa.common.integers import cdiv


class PagePool:
    def __init__(self, pages: int, page_size: int, max_len: int, table: Tensor) -> None:
        self._page_size, self._max_len, self._table = page_size, max_len, table
        self.free = list(reversed(range(pages)))
        self._held: list[list[int]] = [[] for _ in range(len(table))]
        self.room = table.new_zeros(len(table))
        """The tokens that each sequence has pages for. The kernels read it, so a graph's replay never outgrows them."""

    def reserve(self, lengths: Mapping[int, int]) -> None:
        """Gives each of these sequences pages for so many tokens, or raises and gives none."""
        lacking = {b: cdiv(length, self._page_size) - len(self._held[b]) for b, length in lengths.items()}
        lacking = {b: count for b, count in lacking.items() if count > 0}
        if (wanted := sum(lacking.values())) > len(self.free):
            raise ValueError(f"these tokens need {wanted} more pages, but the pool has {len(self.free)} free")
        places = []
        for b, count in lacking.items():
            for _ in range(count):
                places.append((b, len(self._held[b]), self.free[-1]))
                self._held[b].append(self.free.pop())
        if places:
            rows, columns, pages = torch.tensor(places, dtype=torch.int32).to(self._table.device).T
            self._table[rows, columns] = pages
            self._publish_room()

    def release(self, lengths: list[int]) -> None:
        """Takes back the pages past each sequence's length."""
        for held, length in zip(self._held, lengths, strict=True):
            while len(held) > cdiv(length, self._page_size):
                self.free.append(held.pop())
        self._publish_room()

    def _publish_room(self) -> None:
        self.room.copy_(torch.tensor([min(len(held) * self._page_size, self._max_len) for held in self._held]))
