"""How much of each prompt of a trace an earlier prompt has cached, from the hashes of their blocks."""

import re
from typing import Any

from fabench.serving.trace_rows import HASHES

_USUAL_BLOCK = 512  # tokens, as in Mooncake's traces
_BLOCKS = [2**power for power in range(17)]


class PrefixCache:
    """A cache that never evicts. A block is found only behind the blocks that stood before it."""

    def __init__(self) -> None:
        self._prefixes: set[int] = set()
        self._found: list[tuple[int, int]] = []  # each prompt's tokens, and its leading blocks that were cached
        self._blocks = _BLOCKS  # the sizes that fit every prompt so far, since no trace states its own

    def add(self, tokens: int, hashes: Any) -> None:
        """`hashes` has one for each block, the last of which may be short. Raises ValueError."""
        if hashes is None:
            raise ValueError(f"prefix_caching needs the column {HASHES}, with a hash for each block of a prompt")
        ids = re.findall(r"[^\s,;|\[\]'\"]+", hashes) if isinstance(hashes, str) else hashes
        if not isinstance(ids, list) or not all(type(each) in (int, float, str) for each in ids):
            raise ValueError(f"{HASHES}: expected a list of numbers or strings; got {hashes!r:.60}")
        if not (fitting := [size for size in self._blocks if -(-tokens // size) == len(ids)]):
            size = f"of {self._block} tokens, as above" if self._found else "whose size is a power of two"
            raise ValueError(f"{HASHES}: {len(ids)} hashes do not fit a prompt of {tokens} tokens in blocks {size}")
        self._blocks, prefix, found = fitting, 0, 0
        for each in ids:
            prefix = hash((prefix, str(each).removesuffix(".0")))
            found += prefix in self._prefixes
            self._prefixes.add(prefix)
        self._found.append((tokens, found))

    def cached_tokens(self) -> list[int]:
        """For each prompt. Its last token is always computed, since the first output needs its logits."""
        return [min(blocks * self._block, tokens - 1) for tokens, blocks in self._found]

    @property
    def _block(self) -> int:
        """Several sizes fit only while every prompt is one block, and then all of them give the same tokens."""
        return _USUAL_BLOCK if _USUAL_BLOCK in self._blocks else self._blocks[0]
