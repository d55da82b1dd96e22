"""How well a model predicts a text, and how far its predictions are from the baseline's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS = 256  # of logits that are widened at a time


@dataclass
class Score:
    """Sums over the tokens so far."""

    tokens: int = 0
    loss: float = 0.0
    divergence: float = 0.0

    def add(self, logits: Tensor, targets: Tensor, baseline: Tensor | None) -> None:
        """`logits` and the `baseline`'s are [tokens, vocabulary]."""
        self.tokens += len(targets)
        for start in range(0, len(targets), _ROWS):
            rows = slice(start, start + _ROWS)
            own = logits[rows].double().log_softmax(-1)
            self.loss += float(torch.nn.functional.nll_loss(own, targets[rows], reduction="sum"))
            if baseline is not None:
                right = baseline[rows].double().log_softmax(-1)
                self.divergence += float(torch.where(right > -torch.inf, right.exp() * (right - own), 0).sum())

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss / self.tokens, 700))

    @property
    def kl_divergence(self) -> float:
        """In nats a token."""
        return self.divergence / self.tokens
