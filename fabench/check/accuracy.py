"""An output against float64 attention over the same inputs.

Float64 gives the error figures, from a sample of the rows. Every other row is compared with a 16-bit witness, which
can only accuse: float64 then decides.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabench.check.sampling import sample_rows
from fabench.check.witness import witness
from fabench.inputs.layout import QKV, Inputs
from fused_mqa import reference

# The relative error of one row. A row of zeros scores 1, and another head's row about 1.4.
TOLERANCES = {"fp16": 0.01, "bf16": 0.05, "qk8": 0.25, "fp8": 0.5, "int8": 0.25, "k8v4": 0.35, "int4": 0.75}
# Rounding Q and K to 8 bits can change which of two strong keys wins a row. Where the rounding is not known, such
# rows cannot be told from a fault, so this share of the rows is set aside, unless they come in runs as a tile's do.
_UNKNOWN_ROUNDING_SHARE = 0.05
_RUN = 8
_MAX_WIDENED_ELEMENTS = 2**26  # of Q in float64; beyond that, a few heads at a time
_MAX_STACKED_BYTES = 2**28
_SUSPECTS_AT_ONCE = 256

Sequences = Callable[[int], QKV | None]


@dataclass
class Rounded:
    """An 8-bit kernel's own operands, and what is known of attention over them."""

    operands: Sequences
    sample: Tensor | None = None
    witness: Tensor | None = None  # once a row has needed it


@dataclass(frozen=True)
class Standard:
    """What one kernel is held to."""

    tolerance: float
    eight_bit: bool = False
    rounded: Rounded | None = None  # where the rounding is known


@dataclass(frozen=True)
class Accuracy:
    errors: dict[str, float]  # by the record's field names; none where the output cannot be compared
    fault: str | None = None


class Oracle:
    """The right answer for the values that `inputs` hold now, which they must hold again whenever it is asked."""

    def __init__(self, inputs: Inputs, every_row: bool = True) -> None:
        self._inputs, self._like = inputs, inputs.like_out
        self._starts = np.array([start.q for start in inputs.starts])
        samples = sample_rows(inputs.lengths)
        rows = np.concatenate([self._starts[sample.sequence] + sample.rows for sample in samples])
        weights = np.concatenate([sample.weights for sample in samples])
        self._rows = torch.from_numpy(rows).to(inputs.q.device)
        self._weights = torch.from_numpy(weights / weights.sum()).to(inputs.q.device)
        self._exact = self._attend_rows(inputs.sequence, self._rows)
        self._witness = None
        if len(rows) == self._starts[-1]:
            self._witness = self._exact.to(inputs.q.dtype)
        elif every_row:
            self._witness = witness(inputs, inputs.sequence)

    def over(self, sequence: Sequences) -> Rounded | None:
        """With the sampled rows from other operands, if `sequence` has them."""
        return None if sequence(0) is None else Rounded(sequence, self._attend_rows(sequence, self._rows))

    def check(self, out: Any, standard: Standard) -> Accuracy:
        if fault := malformed(out, self._like):
            return Accuracy({}, fault)
        rows = out.reshape(-1, *out.shape[-2:])
        ours = rows[self._rows].double()
        sampled = row_errors(ours, self._exact)
        errors = {
            "rel_error": self._relative(ours, self._exact),
            "worst_row_error": float(sampled.max()),
            "rmse": self._rms(ours - self._exact),
            "max_error": float((ours - self._exact).abs().max()),
        }
        if standard.rounded and (rounded := standard.rounded.sample) is not None:
            errors["quant_error"] = self._relative(rounded, self._exact)
            errors["kernel_error"] = self._relative(ours, rounded)
            sampled = torch.minimum(sampled, row_errors(ours, rounded))
        fault = self._row_fault(rows, sampled, standard)
        if fault is None and not errors["rel_error"] <= standard.tolerance:
            fault = f"rel_error is {errors['rel_error']:.3g}; the tolerance is {standard.tolerance:g}"
        return Accuracy(errors, fault)

    def screen(self, outs: Sequence[Any], standard: Standard) -> str | None:
        """The first fault in many outputs. Those that agree with the witness take a single pass together."""
        assert self._witness is not None
        if fault := next(filter(None, (misshapen(out, self._like) for out in outs)), None):
            return fault
        for stack in stacks(outs):
            rows = stack.reshape(len(stack), *self._witness.shape)
            errors = row_errors(rows, self._witness)
            if standard.rounded and standard.rounded.witness is not None:
                errors = torch.minimum(errors, row_errors(rows, standard.rounded.witness))
            doubtful = ~(errors <= standard.tolerance).flatten(1).all(1)
            while doubtful.any():
                out = stack[doubtful.int().argmax()]
                if fault := self.check(out, standard).fault:
                    return fault
                doubtful &= (stack != out).flatten(1).any(1)
        return None

    def lse_error(self, lse: Tensor) -> float:
        """`lse` is `[tokens, heads]`."""
        exact = self._attend_rows(self._inputs.sequence, self._rows, lse=True)
        return float(lse_errors(lse[self._rows], exact).max())

    def _row_fault(self, rows: Tensor, sampled: Tensor, standard: Standard) -> str | None:
        errors = sampled.new_zeros(rows.shape[:2], dtype=torch.float32)
        if self._witness is not None:
            errors = row_errors(rows, self._witness).float()
        errors[self._rows] = sampled.float()
        # Every test is written so that a NaN fails it.
        if (errors <= standard.tolerance).all():
            return None
        rounded = standard.rounded
        if rounded and self._witness is not None:
            if rounded.witness is None:
                rounded.witness = witness(self._inputs, rounded.operands)
            errors = torch.minimum(errors, row_errors(rows, rounded.witness).float())
        elif standard.eight_bit and not rounded:
            errors = errors.masked_fill(self._excusable(rows, errors > standard.tolerance), 0)
        worst, order = errors.amax(1).sort(descending=True, stable=True)
        suspects = order[~(worst <= standard.tolerance)]
        for some in suspects.split(_SUSPECTS_AT_ONCE) if len(suspects) else ():
            some = some.sort().values
            found = errors[some].double()
            for sequence in [self._inputs.sequence, *([rounded.operands] if rounded else [])]:
                found = found.fmin(row_errors(rows[some].double(), self._attend_rows(sequence, some)))
            if not (error := float(found.max())) <= standard.tolerance:
                row, head = divmod(int(found.argmax()), found.shape[1])
                place = self._inputs.place(int(some[row]), head)
                return f"{place} is off by {error:.3g}; the tolerance is {standard.tolerance:g}"
        return None

    def _excusable(self, rows: Tensor, beyond: Tensor) -> Tensor:
        """Those of the rows `beyond` the tolerance that unknown rounding can explain."""
        compared = len(self._rows if self._witness is None else rows) * beyond.shape[1]
        in_a_run = len(beyond) >= _RUN and bool(beyond.unfold(0, _RUN, 1).all(-1).any())
        if self._inputs.case.inputs == "normal" or in_a_run or beyond.sum() > _UNKNOWN_ROUNDING_SHARE * compared:
            return torch.zeros_like(beyond)
        return beyond & rows.any(-1)

    def _attend_rows(self, sequence: Sequences, rows: Tensor, lse: bool = False) -> Tensor:
        """These rows, counted through all sequences and ascending, in float64. One sequence is held at a time."""
        wanted = rows.cpu().numpy()
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        parts = []
        for index in np.unique(owners).tolist():
            operands = sequence(index)
            assert operands is not None
            own = torch.from_numpy(wanted[owners == index] - self._starts[index])
            parts.append(self._attend(operands, own, lse, self._inputs.mask))
        return torch.cat(parts)

    def _attend(self, operands: QKV, rows: Tensor, lse: bool, mask: dict[str, Any]) -> Tensor:
        """`[rows, heads, dim]`, or the LSE as `[rows, heads]`."""
        q, k, v = operands
        if q.numel() <= _MAX_WIDENED_ELEMENTS or q.shape[2] == 1:
            out, logs = reference.attention(q.double(), k, v, rows=rows, return_softmax_lse=True, **mask)
            return logs[0].T if lse else out[0]
        if (groups := k.shape[2]) > 1:
            parts = list(zip(q.chunk(groups, 2), k.chunk(groups, 2), v.chunk(groups, 2), strict=True))
        else:
            parts = [(half, k, v) for half in q.chunk(2, 2)]
        masks = [mask] * len(parts)
        if "sinks" in mask:
            masks = [mask | {"sinks": some} for some in mask["sinks"].chunk(len(parts))]
        return torch.cat([self._attend(part, rows, lse, own) for part, own in zip(parts, masks, strict=True)], dim=1)

    def _rms(self, x: Tensor) -> float:
        return float((x.square().mean((1, 2)) * self._weights).sum().sqrt())

    def _relative(self, ours: Tensor, right: Tensor) -> float:
        return self._rms(ours - right) / (self._rms(right) or 1.0)


def misshapen(out: Any, like: Tensor) -> str | None:
    """Why `out` is no output at all."""
    if type(out) is not Tensor:  # a subclass could put its work off until it is read
        return f"returned {type(out).__name__}, not a plain tensor"
    if out.shape != like.shape:
        return f"returned shape {list(out.shape)}, not {list(like.shape)}"
    if out.device != like.device or not out.is_floating_point() or out.element_size() < 2:
        return f"returned {out.dtype} on {out.device}, not floats of 16 bits or more on {like.device}"
    return None


def malformed(out: Any, like: Tensor) -> str | None:
    """Why `out` cannot be compared."""
    if fault := misshapen(out, like):
        return fault
    return None if out.isfinite().all() else "the output holds NaN or infinity, or was left unwritten"


def stacks(outs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Tensors of one shape, along a new first dimension and a bounded number of bytes at a time."""
    step = max(1, _MAX_STACKED_BYTES // max(1, outs[0].nbytes))
    for start in range(0, len(outs), step):
        some = list(outs[start : start + step])
        yield torch.stack(some) if len(some) > 1 else some[0][None]


def row_errors(ours: Tensor, right: Tensor) -> Tensor:
    """Over the last dimension. A row that sees no key is 0, so its error is taken as absolute."""
    norms = row_norms(right)
    return row_norms(ours - right) / norms.masked_fill(norms == 0, 1)


def row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32))


def lse_errors(ours: Tensor, exact: Tensor) -> Tensor:
    """Absolute. A row that sees no key may have either infinity: FA3's is positive."""
    return (ours.double() - exact).abs().masked_fill(ours.isinf() & exact.isinf(), 0)
