"""How far every row of a right kernel may be from float64: a multiple of PyTorch's own error at that precision.

PyTorch's own is that of unfused attention whose every intermediate is rounded to the precision. A row's error is
relative to the row, or to the terms that sum to it where those are larger.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabench.catalogue.precisions import Precision, coarser
from fabench.check.findings import MULTIPLE
from fabench.check.outputs import Sequences, lse_errors, misshapen, rms, row_norms
from fabench.inputs.layout import Inputs
from fabench.inputs.unfused import Result, Unfused

_SINKS = "gradient of sinks"
_LEAST_GRADIENT_SHARE = 0.1  # of the usual row's size: a key that no query weighs has a gradient under any rounding


class Miss(NamedTuple):
    share: float  # of the bound; over 1 is wrong
    fault: str | None = None


@dataclass(frozen=True)
class Target:
    """One result as `[tokens, heads, dim]`."""

    name: str
    like: Tensor
    exact: Tensor
    sizes: Tensor
    pytorch: float  # the error of its worst row
    row_bound: float
    whole_bound: float  # on the RMS of the rows' errors

    def errors(self, ours: Tensor) -> Tensor:
        """Of each row. Several outputs may be stacked."""
        stacked = ours.shape[: ours.ndim - self.like.ndim]
        rows = ours.reshape(*stacked, -1, *self.exact.shape[1:])
        # Any further rows belong to no request.
        return row_norms(rows.narrow(-3, 0, len(self.exact)) - self.exact) / self.sizes


class Bounds:
    """For the values that `inputs` hold now, or for those that a kernel's cache has `held` in their place."""

    def __init__(self, inputs: Inputs, precision: str, held: Sequences | None = None) -> None:
        self._inputs = inputs
        self.precision = coarser(precision, inputs.case.dtype)
        exact, self._exact_lse = _results(inputs, held or inputs.sequence, None)
        theirs, self._pytorch_lse = _results(inputs, held or inputs.sequence, self.precision)
        likes = {"output": inputs.like_out, **{f"gradient of {name}": x for name, x in inputs.leaves.items()}}
        self.targets = [self._target(name, likes[name], exact[name], theirs[name].values) for name in exact]

    def judge(self, out: Any) -> Miss:
        """`out` is the output, or the gradients."""
        parts = out if self._inputs.d_out is not None else [out]
        misses = [self.judge_one(part, target) for part, target in zip(parts, self.targets, strict=True)]
        return max(misses, key=lambda miss: miss.share)

    def judge_lse(self, lse: Any) -> Miss:
        if (rows := self._inputs.lse_rows(lse)) is None:
            *outer, tokens, heads, _ = self._inputs.q.shape
            found = f"of shape {list(lse.shape)}" if isinstance(lse, Tensor) else type(lse).__name__
            return Miss(torch.inf, f"the LSE is {found}, not floats of shape {[*outer, heads, tokens]}")
        largest = float(self._exact_lse.nan_to_num(neginf=0).abs().max())
        pytorch = float(lse_errors(self._pytorch_lse, self._exact_lse).nan_to_num(0, 0).max())
        bound = MULTIPLE * max(pytorch, self.precision.eps * max(1, largest / 2))
        return self._worst("LSE", lse_errors(rows, self._exact_lse), bound)

    def judge_one(self, ours: Any, target: Target) -> Miss:
        if fault := misshapen(ours, target.like):
            return Miss(torch.inf, f"the {target.name}: {fault}")
        errors, bound = target.errors(ours), target.whole_bound
        by_row = self._worst(target.name, errors, target.row_bound)
        if by_row.fault or (error := rms(errors)) <= by_row.share * bound:
            return by_row
        fault = f"the {target.name} is off by {error:.3g} over all rows, where the bound is {bound:.3g}"
        return Miss(error / bound, fault if error > bound else None)

    def _target(self, name: str, like: Tensor, exact: Result, theirs: Tensor) -> Target:
        sizes = torch.maximum(row_norms(exact.values), exact.terms).float()
        if self._inputs.d_out is not None:
            sizes = sizes.clamp(min=_LEAST_GRADIENT_SHARE * rms(sizes))
        sizes = sizes.masked_fill(sizes == 0, 1)
        # Where PyTorch overflows, its error is no guide, and the precision's own floor holds.
        errors, eps = (row_norms(theirs - exact.values) / sizes).nan_to_num(0, 0), self.precision.eps
        worst = float(errors.max()) if errors.numel() else 0.0
        bounds = MULTIPLE * max(worst, eps), MULTIPLE * max(rms(errors), eps / 2)
        return Target(name, like, exact.values.float(), sizes, worst, *bounds)

    def _worst(self, name: str, errors: Tensor, bound: float) -> Miss:
        wrong = ~(errors <= bound)
        if not wrong.any():
            return Miss(float(errors.max()) / bound if errors.numel() else 0.0)
        errors = errors.nan_to_num(torch.inf, torch.inf)
        error, by_keys = float(errors.max()), name in ("gradient of k", "gradient of v")
        place = self._inputs.place(*divmod(int(errors.argmax()), errors.shape[1]), by_keys)
        place = place.rpartition(", ")[2] if name == _SINKS else place
        how = (
            f"off by {error:.3g}, where the bound is {bound:.3g}" if error < torch.inf else "NaN, infinite or unwritten"
        )
        tokens = wrong.any(1).nonzero().flatten().tolist()
        extent = f"{int(wrong.sum()):,} of {wrong.numel():,} rows are wrong"
        if 1 < len(tokens) < len(wrong):
            ends = (self._inputs.place(token, 0, by_keys).rpartition(",")[0] for token in (tokens[0], tokens[-1]))
            extent += ", from " + " to ".join(ends)
        return Miss(error / bound, f"the {name} at {place} is {how}; {extent}")


def _results(inputs: Inputs, operands: Sequences, precision: Precision | None) -> tuple[dict[str, Result], Tensor]:
    """By name, through all sequences; and the LSE, which a backward pass leaves empty."""
    parts, lses = [], [inputs.q.new_empty(0, inputs.case.heads)]
    for index, (start, lengths) in enumerate(zip(inputs.starts, inputs.lengths, strict=False)):
        unfused = Unfused(inputs, index, operands(index) or inputs.sequence(index), precision=precision)
        if inputs.d_out is None:
            out, lse = unfused.forward()
            parts.append({"output": out})
            lses.append(lse)
        else:
            gradients = unfused.backward(inputs.d_out.flatten(0, -3)[start.q : start.q + lengths.q])
            parts.append({f"gradient of {name}": each for name, each in gradients.items()})
    joined = {name: Result(*map(torch.cat, zip(*(part[name] for part in parts), strict=True))) for name in parts[0]}
    if sinks := joined.get(_SINKS):  # to which every sequence adds
        joined[_SINKS] = Result(sinks.values.sum(0, True), sinks.terms.square().sum(0, True).sqrt())
    return joined, torch.cat(lses)
