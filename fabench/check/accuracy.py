"""A sweep's output against float64 attention over the same inputs.

Float64 gives the error figures, from a sample of the rows, and PyTorch's error on that sample gives the bounds. Every
other row is compared with a 16-bit witness, which can only accuse: float64 then decides.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabench.catalogue.precisions import Precision, coarser
from fabench.check.findings import MULTIPLE
from fabench.check.outputs import (
    Accuracy,
    Sequences,
    lse_errors,
    malformed,
    misshapen,
    row_errors,
    row_norms,
    row_sizes,
    stacks,
)
from fabench.check.sampling import sample_rows
from fabench.check.witness import witness
from fabench.inputs.layout import Inputs
from fabench.inputs.unfused import Unfused

_SUSPECTS_AT_ONCE = 2048


class Oracle:
    """The right answer for the values that `inputs` hold now, which they must hold again whenever it is asked."""

    def __init__(self, inputs: Inputs, every_row: bool = True) -> None:
        self.inputs = inputs
        self._samples = sample_rows(inputs.lengths)
        rows = np.concatenate([inputs.starts[sample.sequence].q + sample.rows for sample in self._samples])
        weights = np.concatenate([sample.weights for sample in self._samples])
        self.rows = torch.from_numpy(rows).to(inputs.q.device)  # the sample, counted through all sequences
        self._weights = torch.from_numpy(weights / weights.sum()).to(inputs.q.device)
        self.exact, terms, self._lse = self.sample(inputs.sequence)
        self.sizes = row_sizes(self.exact, terms)
        self._pytorch: dict[Precision, tuple[float, float]] = {}
        # What outputs are compared with: every row, or the sample alone.
        self.every_row = every_row and len(rows) < inputs.starts[-1].q
        self.expected = self.exact.to(inputs.q.dtype)
        if self.every_row:
            self.expected = witness(inputs).index_copy_(0, self.rows, self.expected)

    def sampled(self, operands: Sequences, precision: Precision | None = None) -> Iterator[Unfused]:
        """The sample's rows, one sequence at a time."""
        for sample in self._samples:
            qkv = operands(sample.sequence)
            assert qkv is not None
            yield Unfused(self.inputs, sample.sequence, qkv, sample.rows, precision=precision)

    def sample(self, operands: Sequences, precision: Precision | None = None) -> list[Tensor]:
        """The output of the sample's rows, its terms and its LSE."""
        parts = [(*out, lse) for out, lse in map(Unfused.forward, self.sampled(operands, precision))]
        return [torch.cat(same) for same in zip(*parts, strict=True)]

    def pytorch(self, precision: Precision) -> tuple[float, float]:
        """PyTorch's own error: that of its worst row, and that of the whole output."""
        if precision not in self._pytorch:
            # Where PyTorch overflows, its error is no guide, and the precision's own floor holds.
            missed = (self.sample(self.inputs.sequence, precision)[0] - self.exact).nan_to_num(0, 0, 0)
            self._pytorch[precision] = float((row_norms(missed) / self.sizes).max()), self.relative(missed, self.exact)
        return self._pytorch[precision]

    def lse_error(self, lse: Tensor) -> float:
        """`lse` is `[tokens, heads]`."""
        return float(lse_errors(lse[self.rows], self._lse).max())

    def rms(self, x: Tensor) -> float:
        """Of the whole output that these rows of the sample stand for."""
        return float((x.square().mean((1, 2)) * self._weights).sum().sqrt())

    def relative(self, missed: Tensor, right: Tensor) -> float:
        return self.rms(missed) / (self.rms(right) or 1.0)


class OutputJudge:
    """`fixed` is a tolerance of the suite's. `operands` are an 8-bit kernel's own, where its rounding is known."""

    def __init__(
        self, oracle: Oracle, precision: str, fixed: float | None = None, operands: Sequences | None = None
    ) -> None:
        self._oracle = oracle
        self._inputs = inputs = oracle.inputs
        self._precision = coarser(precision, inputs.case.dtype)
        self._fixed = fixed
        self._operands = operands
        if fixed:
            self.tolerance = self._whole_tolerance = fixed
        else:
            (worst, whole), eps, ceiling = oracle.pytorch(self._precision), self._precision.eps, self._precision.ceiling
            self.tolerance = min(MULTIPLE * max(worst, eps), ceiling)
            self._whole_tolerance = min(MULTIPLE * max(whole, eps / 2), ceiling)
        sizes = oracle.sizes.float()
        self._allowed = self.tolerance * (
            row_sizes(oracle.expected).index_copy_(0, oracle.rows, sizes) if oracle.every_row else sizes
        )
        self._cleared = self._allowed  # wider for the rows that float64 has cleared, which spares repeating that

    def check(self, out: Any) -> Accuracy:
        oracle = self._oracle
        if fault := malformed(out, self._inputs.like_out):
            return Accuracy({}, fault)
        rows = out.reshape(-1, *out.shape[-2:])
        missed = (ours := rows[oracle.rows].double()) - oracle.exact
        errors = {
            "rel_error": oracle.relative(missed, oracle.exact),
            "worst_row_error": float(row_errors(ours, oracle.exact).max()),
            "rmse": oracle.rms(missed),
            "max_error": float(missed.abs().max()),
        }
        if self._operands:
            rounded = oracle.sample(self._operands)[0]
            errors["quant_error"] = oracle.relative(rounded - oracle.exact, oracle.exact)
            errors["kernel_error"] = oracle.relative(ours - rounded, rounded)
        return Accuracy(errors, self._row_fault(rows) or self._whole_fault(errors["rel_error"]))

    def screen(self, outs: Sequence[Any]) -> str | None:
        if fault := next(filter(None, (misshapen(out, self._inputs.like_out) for out in outs)), None):
            return fault
        for stack in stacks(outs):
            distances = self._distances(stack.reshape(len(stack), -1, *stack.shape[-2:]))
            doubtful = ~(distances <= self._cleared).flatten(1).all(1)
            while doubtful.any():
                out = stack[doubtful.int().argmax()]
                if fault := self.check(out).fault:
                    return fault
                doubtful &= (stack != out).flatten(1).any(1)
        return None

    def _distances(self, rows: Tensor) -> Tensor:
        oracle = self._oracle
        return row_norms((rows if oracle.every_row else rows.index_select(-3, oracle.rows)) - oracle.expected)

    def _whole_fault(self, error: float) -> str | None:
        tolerance, oracle = self._whole_tolerance, self._oracle
        if error > tolerance and not self._fixed:  # over a few rows, PyTorch may have been lucky with a close race
            each = oracle.sampled(self._inputs.sequence)
            leeway = torch.cat([part.leeway(MULTIPLE, self._eps, self._precision.rounds_operands) for part in each])
            usual = oracle.relative(leeway[..., None], row_norms(oracle.exact)[..., None])
            tolerance = min(max(tolerance, usual / 2), self._precision.ceiling)
        return None if error <= tolerance else f"rel_error is {error:.3g}; the tolerance is {tolerance:.3g}"

    def _row_fault(self, rows: Tensor) -> str | None:
        distances = self._distances(rows)
        # Every test is written so that a NaN fails it.
        suspects = ~(distances <= self._allowed)
        if not suspects.any():
            return None
        places, heads = suspects.nonzero().T
        tokens = places if self._oracle.every_row else self._oracle.rows[places]
        for sequence, by_head in suspects_by_head(self._inputs, tokens, heads):
            operands = [self._inputs.sequence(sequence), self._operands and self._operands(sequence)]
            for head, own in by_head:
                for some in np.split(own, range(_SUSPECTS_AT_ONCE, len(own), _SUSPECTS_AT_ONCE)):
                    if fault := self._verdict(rows, sequence, operands, some, head):
                        return fault
        self._cleared = self._cleared.maximum(self._allowed + distances * suspects)
        return None

    def _verdict(self, rows: Tensor, sequence: int, operands: list[Any], some: np.ndarray, head: int) -> str | None:
        """A row may be near attention over the kernel's own operands instead, or as far as its rounding explains."""
        tokens = torch.from_numpy(self._inputs.starts[sequence].q + some).to(rows.device)
        unfused = [Unfused(self._inputs, sequence, qkv, some, head) for qkv in operands if qkv]
        results = [each.forward()[0] for each in unfused]
        distances = torch.stack([row_norms(rows[tokens, head, None] - each.values) for each in results]).amin(0)
        sizes = row_sizes(*results[0])
        excess = distances / sizes - self.tolerance
        in_8_bits = self._precision.rounds_operands and not self._operands
        if not (excess <= 0).all() and (in_8_bits or not self._fixed):
            excess -= unfused[-1].leeway(MULTIPLE, self._eps, in_8_bits) / sizes
        if (excess <= 0).all():
            return None
        first = int((~(excess <= 0)).int().argmax())
        place, error = self._inputs.place(int(tokens[first]), head), float((distances / sizes)[first])
        return f"{place} is off by {error:.3g}; the tolerance is {self.tolerance:.3g}"

    @property
    def _eps(self) -> float:
        """Of the type that logits may be rounded to."""
        own = self._inputs.case.dtype if self._precision.rounds_operands else self._precision.name
        return coarser(own, self._inputs.case.dtype).eps


def suspects_by_head(
    inputs: Inputs, tokens: Tensor, heads: Tensor
) -> Iterator[tuple[int, list[tuple[int, np.ndarray]]]]:
    """Each sequence that has some of these rows, with each head and its queries. `tokens` ascend through the batch."""
    starts, wanted, own_heads = (
        np.array([start.q for start in inputs.starts]),
        tokens.cpu().numpy(),
        heads.cpu().numpy(),
    )
    owners = np.searchsorted(starts, wanted, side="right") - 1
    for sequence in np.unique(owners).tolist():
        rows, of_head = wanted[owners == sequence] - starts[sequence], own_heads[owners == sequence]
        yield sequence, [(head, rows[of_head == head]) for head in np.unique(of_head).tolist()]
