"""Masks and scores in FlexAttention's convention, for a case's `mask:` and `score:`, or `--mask` and `--score`.

`q_idx` counts from a sequence's first query, so `q_idx + kv_len - q_len` is the query's position among the keys.
"""

import torch
from torch import Tensor

DOCUMENT = 1000  # tokens
PREFIX = 100


def documents(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, q_len: int, kv_len: int) -> Tensor:
    """Documents of equal length are packed into one sequence, and a token sees only its own."""
    return (q_idx + kv_len - q_len) // DOCUMENT == kv_idx // DOCUMENT


def prefix_lm(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, q_len: int, kv_len: int) -> Tensor:
    """Causal, but every token sees the whole prefix. Use it with `causal: false`."""
    return (kv_idx < PREFIX) | (kv_idx <= q_idx + kv_len - q_len)


def tree(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, q_len: int, kv_len: int) -> Tensor:
    """The queries are a binary tree of draft tokens, level by level. Each sees the context, its ancestors, itself."""
    node, other = q_idx + 1, kv_idx - (kv_len - q_len) + 1  # counted from 1, so that a node's parent is node // 2
    seen = other < 1
    for level in range(16):
        seen = seen | (node // 2**level == other)
    return seen


def alibi(
    score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, q_len: int, kv_len: int, heads: int
) -> Tensor:
    """A penalty that grows with the distance, at a slope for each head."""
    return score - torch.exp2(-8 * (h + 1) / heads) * (q_idx + kv_len - q_len - kv_idx).abs()
