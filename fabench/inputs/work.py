"""The lengths of a case's sequences, and the work that any kernel must do on them."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fabench.suite import Case

_SHORTEST_SHARE = 1 / 8
_OUTPUT_ELEMENT_BYTES = 2
_INDEX_BYTES = 4


class Lengths(NamedTuple):
    q: int
    kv: int


def sequence_lengths(case: Case) -> list[Lengths]:
    """A ragged batch has one sequence of the full length; the others are uniform between an eighth and all of it."""
    if case.requests:
        return [Lengths(q_len, kv_len) for q_len, kv_len, number in case.requests for _ in range(number)]
    if not case.ragged:
        return [Lengths(case.q_len, case.kv_len)] * case.batch
    draw = random.Random(case.input_seed)
    shares = [draw.uniform(_SHORTEST_SHARE, 1) for _ in range(case.batch)]
    shares[shares.index(max(shares))] = 1
    if case.operation.cached:
        shortest = min(case.q_len, case.kv_len)
        return [Lengths(case.q_len, max(shortest, round(share * case.kv_len))) for share in shares]
    return [Lengths(max(1, round(share * case.q_len)), max(1, round(share * case.kv_len))) for share in shares]


class Masked(Protocol):
    """The masks of a case that follow from positions alone."""

    @property
    def causal(self) -> bool: ...
    @property
    def window_size(self) -> tuple[int, int]: ...
    @property
    def attention_chunk(self) -> int: ...


def visible_keys(case: Masked, lengths: Lengths) -> tuple[np.ndarray, np.ndarray]:
    """For each query, the first key that it sees and the one past its last. Masks align bottom-right."""
    positions = np.arange(lengths.q, dtype=np.int64) + lengths.kv - lengths.q
    left, right = case.window_size[0], 0 if case.causal else case.window_size[1]
    first = np.zeros_like(positions) if left < 0 else positions - left
    end = np.full_like(positions, lengths.kv) if right < 0 else positions + right + 1
    if chunk := case.attention_chunk:
        first, end = np.maximum(first, positions // chunk * chunk), np.minimum(end, (positions // chunk + 1) * chunk)
    return first.clip(0, lengths.kv), end.clip(0, lengths.kv)


@dataclass(frozen=True)
class Work:
    flops: int
    input_bytes: int  # Q, the K and V that some query sees, and a sparse case's indices
    output_bytes: int

    @property
    def moved_bytes(self) -> int:
        return self.input_bytes + self.output_bytes


class Seen(NamedTuple):
    pairs: int  # of a query and a key that it sees, over all heads
    keys: int  # that some query sees, over all KV heads


def work_of(case: Case, element_bytes: tuple[float, float, float] = (2, 2, 2), seen: Seen | None = None) -> Work:
    """`element_bytes` are those of Q, K and V as the timed call receives them.

    A case's own mask needs `seen`. Without it, a sparse case's queries count as sharing as few keys as they can.
    """
    pairs = queries = keys = 0
    for lengths, count in Counter(sequence_lengths(case)).items():
        first, end = visible_keys(case, lengths)
        own = int((end - first).clip(max=case.chosen_keys or None).sum())
        pairs += count * own
        queries += count * lengths.q
        keys += count * min(int(end[-1] - first[0]), own if case.chosen_keys else lengths.kv)
    seen = seen or Seen(pairs * case.heads, keys * case.kv_heads)
    q, out = (queries * case.heads * width for width in (case.head_dim, case.v_dim))
    k, v = (seen.keys * width for width in (case.head_dim, case.v_dim))
    v_read = 0 if case.latent else v
    q_bytes, k_bytes, v_bytes = element_bytes
    k_products, v_products = case.operation.products
    flops = 2 * (k_products * case.head_dim + v_products * case.v_dim) * seen.pairs
    if case.operation.gradients:  # it also reads the output and its gradient
        read, written = q + k + v_read + 2 * out, q + k + v
        return Work(flops, read * _OUTPUT_ELEMENT_BYTES, written * _OUTPUT_ELEMENT_BYTES)
    return Work(
        flops=flops,
        input_bytes=round(q * q_bytes + k * k_bytes + v_read * v_bytes) + queries * case.chosen_keys * _INDEX_BYTES,
        output_bytes=out * _OUTPUT_ELEMENT_BYTES,
    )
