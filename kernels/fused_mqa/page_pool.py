"""A `KVCache`'s page table, and the pool of one that has fewer pages than its sequences could fill.

The page table says who holds a page, since the cache's user may rewrite it to share one. A page is free once no
sequence holds it, and a sequence gets its own copy of a shared page before it writes there.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fused_mqa.call.storage import Encoding
from fused_mqa.common.integers import cdiv


class PageTable:
    """Notices when the cache's user rewrites the table, by the count of changes that PyTorch keeps."""

    def __init__(self, entries: Tensor) -> None:
        with torch.inference_mode(False):  # or the tensor would not count its changes
            self.table = entries.clone()
        self._last_table, self._last_version = entries, self._version()
        self.is_rewritten = False
        """Set by `follow`, for the cache to clear."""

    @property
    def may_have_changed(self) -> bool:
        return (version := self._version()) is None or version != self._last_version

    def follow(self) -> None:
        """Takes over what the user has written to the table. It waits for the device."""
        if not torch.equal(self.table, self._last_table):
            self._take_over()
            self._last_table, self.is_rewritten = self.table.clone(), True
        self._last_version = self._version()

    def _take_over(self) -> None:
        """For a pool, which keeps lists of its own."""

    def _version(self) -> int | None:
        """None for a table that was copied in inference mode."""
        return None if self.table.is_inference() else self.table._version


class PagePool(PageTable):
    def __init__(self, stores: Sequence[Tensor], batch: int, max_len: int, encoding: Encoding | None) -> None:
        """Each of `stores` is [pages, ...], and the first [pages, page_size, ...]."""
        self._stores, self._max_len, self._homes = stores, max_len, encoding and encoding.homes
        self._pages, self._page_size = stores[0].shape[:2]
        super().__init__(stores[0].new_zeros(batch, cdiv(max_len, self._page_size), dtype=torch.int32))
        self._free = list(reversed(range(self._pages)))
        self._held: list[list[int]] = [[] for _ in range(batch)]
        self._sharers: Counter[int] = Counter()  # for each shared page, its holders beyond the first
        self.room = self.table.new_zeros(batch)
        """The length up to which each sequence has pages of its own. The kernels read it, and write no further."""
        self._is_room_stale = False

    @property
    def free_pages(self) -> int:
        self.follow()
        return len(self._free)

    def reserve(self, wanted: Mapping[int, int], lengths: Callable[[], list[int]]) -> None:
        """Lets each of these sequences grow to so many tokens, or raises and changes nothing.

        `lengths` gives the tokens that all sequences have now. It is called only if pages are shared.
        """
        if self.may_have_changed:
            self.follow()
        size, held = self._page_size, self._held
        added = [
            (b, c) for b, n in wanted.items() if n > len(held[b]) * size for c in range(len(held[b]), cdiv(n, size))
        ]
        copied = self._shared_places(wanted, lengths()) if self._sharers else []
        if not (added or copied or self._is_room_stale):
            return
        if (count := len(added) + len(copied)) > len(self._free):
            raise ValueError(f"these tokens need {count} more pages, but the pool has {len(self._free)} free")
        for b, _ in added:
            held[b].append(self._free.pop())
        for b, column in copied:
            shared, held[b][column] = held[b][column], self._free.pop()
            self._let_go(shared)
            for store in self._stores:
                store[held[b][column]].copy_(store[shared])
            if column == 0 and self._homes is not None:
                self._homes[b].masked_fill_(self._homes[b] == shared, held[b][0])
        if places := [(b, column, held[b][column]) for b, column in added + copied]:
            rows, columns, pages = torch.tensor(places, dtype=torch.int32).to(self.table.device).T
            self.table[rows, columns] = self._last_table[rows, columns] = pages
            self._last_version = self._version()
        self._publish_room(lengths)

    def release(self, sequences: Iterable[int], lengths: list[int]) -> None:
        """Takes from each of `sequences` the pages past its length."""
        self.follow()
        for b in sequences:
            while len(self._held[b]) > cdiv(lengths[b], self._page_size):
                self._let_go(self._held[b].pop())
        self._publish_room(lambda: lengths)

    def _let_go(self, page: int) -> None:
        if page not in self._sharers:
            self._free.append(page)
        elif self._sharers[page] > 1:
            self._sharers[page] -= 1
        else:
            del self._sharers[page]

    def _shared_places(self, wanted: Mapping[int, int], lengths: list[int]) -> list[tuple[int, int]]:
        """The sequence and the column of each page to copy. The last holder of a page keeps it."""
        places, copies = [], Counter[int]()
        for b, end in wanted.items():
            held = self._held[b]
            for column in range(lengths[b] // self._page_size, min(cdiv(end, self._page_size), len(held))):
                if end > lengths[b] and copies[held[column]] < self._sharers[held[column]]:
                    copies[held[column]] += 1
                    places.append((b, column))
        return places

    def _take_over(self) -> None:
        held = [row[: len(own)] for row, own in zip(self.table.tolist(), self._held, strict=True)]
        holders = Counter(page for row in held for page in row)
        if strays := [page for page in holders if not 0 <= page < self._pages]:
            raise ValueError(f"page_table names page {strays[0]}, but the pool has pages 0 to {self._pages - 1}")
        self._held, self._sharers, self._is_room_stale = held, holders - Counter(holders.keys()), True
        self._free = [page for page in reversed(range(self._pages)) if page not in holders]

    def _publish_room(self, lengths: Callable[[], list[int]]) -> None:
        size = self._page_size
        room = [min(len(held) * size, self._max_len) for held in self._held]
        for b, length in enumerate(lengths() if self._sharers else ()):
            shared = (c for c in range(length // size, len(self._held[b])) if self._held[b][c] in self._sharers)
            if (column := next(shared, None)) is not None:
                room[b] = max(length, column * size)
        self.room.copy_(torch.tensor(room))
        self._is_room_stale = False
