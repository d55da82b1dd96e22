"""A backward pass against float64 gradients from the same inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from fabench.check.accuracy import Accuracy, Standard, malformed, misshapen, row_norms, stacks
from fabench.inputs.layout import Inputs
from fused_mqa import reference

# Gradients go through more roundings than the output does.
TOLERANCE_FACTOR = 2
# A row's error is relative to its own norm, or to this share of its tensor's usual row if that is more. A query that
# one key dominates has a gradient near 0, made of terms that are not.
_FLOORS = {"q": 1.0, "k": 0.1, "v": 0.1, "sinks": 1.0}
_NEARBY = 9  # tokens


class GradientOracle:
    """Every entry of every gradient: a key's depends on every query, so no sample would be cheaper."""

    def __init__(self, inputs: Inputs) -> None:
        assert inputs.d_out is not None
        self._like = inputs.leaves
        d_outs = inputs.d_out.flatten(0, -3).split([lengths.q for lengths in inputs.lengths])
        parts = [exact_gradients(inputs, index, d_out) for index, d_out in enumerate(d_outs)]
        self._exact = [torch.cat([part[name] for part in parts], 1)[0].float() for name in "qkv"]
        if inputs.sinks is not None:  # as one row
            self._exact.append(torch.stack([part["sinks"] for part in parts]).sum(0).float()[None])

    def check(self, out: Any, standard: Standard) -> Accuracy:
        """Each figure is that of the worst gradient."""
        errors: dict[str, float] = {}
        faults = []
        for (name, like), ours, exact in zip(self._like.items(), out, self._exact, strict=True):
            if fault := malformed(ours, like):
                return Accuracy({}, f"the gradient of {name}: {fault}")
            figures = _errors(ours.reshape(exact.shape).float() - exact, exact, name)
            errors = {metric: max(value, errors.get(metric, 0.0)) for metric, value in figures.items()}
            if not (worst := max(figures["worst_row_error"], figures["rel_error"])) <= standard.tolerance:
                faults.append(_too_far(name, worst, standard))
        return Accuracy(errors, faults[0] if faults else None)

    def screen(self, outs: Sequence[Any], standard: Standard) -> str | None:
        """The first fault in many outputs, which take a single pass together."""
        for (name, like), parts, exact in zip(self._like.items(), zip(*outs, strict=True), self._exact, strict=True):
            if fault := next(filter(None, (misshapen(part, like) for part in parts)), None):
                return f"the gradient of {name}: {fault}"
            scales = _row_scales(exact, name)
            for stack in stacks(parts):
                worst = float((row_norms(stack.reshape(len(stack), *exact.shape) - exact) / scales).max())
                if not worst <= standard.tolerance:
                    return _too_far(name, worst, standard)
        return None


def exact_gradients(inputs: Inputs, sequence: int, d_out: Tensor) -> dict[str, Tensor]:
    """By name, in float64. `d_out` is the sequence's own rows."""
    (q, k, v, d_out), mask = (x.double() for x in (*inputs.sequence(sequence), d_out[None])), inputs.mask
    gradients = dict(zip("qkv", reference.gradients(q, k, v, d_out, **mask), strict=True))
    if inputs.sinks is not None:
        out, lse = reference.attention(q, k, v, return_softmax_lse=True, **mask)
        gradients["sinks"] = reference.sink_gradients(inputs.sinks.double(), out, lse, d_out)
    return gradients


def _too_far(name: str, error: float, standard: Standard) -> str:
    return f"the gradient of {name} is off by {error:.3g}; the tolerance is {standard.tolerance:g}"


def _usual_norm(exact: Tensor) -> float:
    usual = float(row_norms(exact).double().square().mean().sqrt())
    return usual if usual > 1e-9 else 1.0  # with a single key, q and k have no gradient, and errors are absolute


def _row_scales(exact: Tensor, name: str) -> Tensor:
    norms = row_norms(exact)
    scales = norms.clamp(min=_FLOORS[name] * _usual_norm(exact))
    if name != "q" or not len(norms):
        return scales
    # The first queries of a causal sequence have terms many times those of its usual row, and so have their neighbours.
    nearby = avg_pool1d(pad(norms.square().mean(1)[None], (_NEARBY // 2,) * 2), _NEARBY, 1).sqrt()
    return scales.maximum(nearby.T)


def _errors(difference: Tensor, exact: Tensor, name: str) -> dict[str, float]:
    misses = row_norms(difference)
    missed = float(misses.double().square().mean().sqrt())
    return {
        "rel_error": missed / _usual_norm(exact),
        "worst_row_error": float((misses / _row_scales(exact, name)).max()),
        "rmse": missed / exact.shape[-1] ** 0.5,
        "max_error": float(difference.abs().max()),
    }
