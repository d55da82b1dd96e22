"""A sweep's backward pass against float64 gradients from the same inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fabench.check.bounds import Bounds, Target
from fabench.check.outputs import Accuracy, malformed, misshapen, rms, row_norms, stacks


class GradientJudge:
    """Of every entry of every gradient: a key's depends on every query, so no sample would be cheaper.

    `fixed` is a tolerance of the suite's.
    """

    def __init__(self, bounds: Bounds, fixed: float | None = None) -> None:
        self._bounds = bounds
        self._targets = [
            replace(target, row_bound=fixed, whole_bound=fixed) if fixed else self._capped(target)
            for target in bounds.targets
        ]
        self.tolerance = max(target.row_bound for target in self._targets)

    def check(self, out: Any) -> Accuracy:
        """Each figure is that of the worst gradient."""
        errors: dict[str, float] = {}
        faults = []
        for ours, target in zip(out, self._targets, strict=True):
            if fault := malformed(ours, target.like):
                return Accuracy({}, f"the {target.name}: {fault}")
            errors = {metric: max(value, errors.get(metric, 0.0)) for metric, value in _errors(ours, target).items()}
            faults.append(self._bounds.judge_one(ours, target).fault)
        return Accuracy(errors, next(filter(None, faults), None))

    def screen(self, outs: Sequence[Any]) -> str | None:
        for parts, target in zip(zip(*outs, strict=True), self._targets, strict=True):
            if fault := next(filter(None, (misshapen(part, target.like) for part in parts)), None):
                return f"the {target.name}: {fault}"
            for stack in stacks(parts):
                wrong = ~(target.errors(stack) <= target.row_bound).flatten(1).all(1)
                if wrong.any():
                    return self._bounds.judge_one(stack[wrong.int().argmax()], target).fault
        return None

    def _capped(self, target: Target) -> Target:
        """Among very many rows PyTorch has a bad one, and a multiple of that would let a row of zeros pass."""
        ceiling = max(self._bounds.precision.ceiling, 2 * target.pytorch)
        return replace(target, row_bound=min(target.row_bound, ceiling))


def _errors(ours: Tensor, target: Target) -> dict[str, float]:
    difference = ours.reshape(target.exact.shape) - target.exact
    missed, usual = rms(row_norms(difference).double()), rms(row_norms(target.exact).double())
    return {
        # With a single key, q and k have no gradient, and the error is absolute.
        "rel_error": missed / (usual if usual > 1e-9 else 1.0),
        "worst_row_error": float(target.errors(ours).max()),
        "rmse": missed / ours.shape[-1] ** 0.5,
        "max_error": float(difference.abs().max()),
    }
