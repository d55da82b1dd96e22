"""The lengths of a `KVCache`'s sequences. They live on the device, and the host waits for them as seldom as it can."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_mqa.call import checks

PerSequence = Tensor | Sequence[int]


class CacheLengths:
    def __init__(self, batch: int, max_len: int, device: torch.device) -> None:
        self.on_device, self._max_len = torch.zeros(batch, dtype=torch.int32, device=device), max_len
        self.bound: int | None = 0
        """No length is greater. It is None once a graph may be advancing them unseen."""
        self.known: list[int] | None = [0] * batch
        """The lengths themselves, or None once they may have changed."""

    def on_host(self) -> list[int]:
        if self.known is None or self.bound is None:
            self.known = self.on_device.tolist()
        return self.known

    def bound_after(self, tokens: int, counts: Tensor | None, rows: Tensor | None) -> int | None:
        """The bound after an append, which must fit. It waits for the device only if that bound exceeds `max_len`."""
        if self.bound is not None and self.bound + tokens <= self._max_len:
            return self.bound + tokens
        wanted = self.on_device.clone()
        wanted[slice(None) if rows is None else rows] += tokens if counts is None else counts.clamp(0, tokens)
        longest, index = (int(x) for x in wanted.max(0))
        if longest > self._max_len:
            raise ValueError(f"sequence {index} would have {longest} tokens, but max_len is {self._max_len}")
        return None if self.bound is None else longest

    def after(self, tokens: int, counts: PerSequence | None, rows: PerSequence | None) -> dict[int, int]:
        """The length of each of `rows` after an append. Lists are read without waiting for the device."""
        before = self.on_host()
        chosen = range(len(before)) if rows is None else checks.on_host(rows)
        wanted = [tokens] * len(chosen) if counts is None else checks.on_host(counts)
        return {b: before[b] + min(max(count, 0), tokens) for b, count in zip(chosen, wanted, strict=True)}

    def truncate(self, lengths: PerSequence | int, overflowed: Tensor, is_captured: bool) -> bool:
        """Returns whether the host can tell that no token is left. Clears `overflowed` of the sequences it reaches."""
        if isinstance(lengths, Tensor | Sequence):
            limits = self.per_sequence("lengths", lengths, len(self.on_device))
            overflowed.logical_and_(self.on_device < limits)
            self.on_device.clamp_(max=limits).clamp_(min=0)
            most = self._max_len
        else:
            limit = min(checks.check_count("lengths", lengths), self._max_len + 1)
            overflowed.logical_and_(self.on_device < limit)
            most = min(limit, self._max_len)
            self.on_device.clamp_(max=most)
        self.known = None
        if self.bound is not None and not is_captured:
            self.bound = min(self.bound, most)
        return most == 0

    def rows(self, sequences: PerSequence, is_captured: bool) -> Tensor:
        """Outside a graph's capture, a tensor is read to check it, which waits for the device."""
        chosen = self.per_sequence("sequences", sequences, None)
        if not is_captured:
            rows, batch = checks.on_host(sequences), len(self.on_device)
            if len(set(rows)) < len(rows) or not all(0 <= row < batch for row in rows):
                raise ValueError(f"sequences must be distinct numbers from 0 to {batch - 1}, not {list(rows)}")
        return chosen

    def per_sequence(
        self, name: str, values: PerSequence, batch: int | None, of: str = "", most: int | None = None
    ) -> Tensor:
        """An argument with a number for each sequence, as a tensor. In a list, none may exceed the `most` of `of`."""
        if isinstance(values, Sequence):
            given = numbers(name, values)
            if most is not None and max(given, default=0) > most:
                raise ValueError(f"{name} asks for {max(given)} tokens, but {of} has {most}")
            values = torch.tensor(given, dtype=torch.int32, device=self.on_device.device)
        checks.check_int32(name, values, self.on_device.device)
        checks.check_entries(name, values, values.numel() if batch is None else batch)
        return values


def numbers(name: str, values: Sequence[int]) -> list[int]:
    return [checks.check_count(f"each of {name}", value) for value in values]
