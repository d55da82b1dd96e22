"""How far a right kernel may be from float64 on an edge case: a multiple of PyTorch's own error at that precision.

PyTorch's own is that of unfused attention whose every intermediate is rounded to the precision. A row's error is
relative to the row, or to the terms that sum to it where those are larger.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fabench.check.accuracy import Sequences, lse_errors, misshapen, row_norms
from fabench.check.findings import MULTIPLE
from fabench.check.gradients import exact_gradients
from fabench.inputs.generate import DTYPES
from fabench.inputs.layout import Inputs
from fabench.inputs.work import visible_keys
from fused_mqa import reference

_E4M3 = torch.float8_e4m3fn
_EIGHT_BIT_EPS = {"fp8": torch.finfo(_E4M3).eps, "qk8": 2**-6}
_SINKS = "gradient of sinks"
_LEAST_GRADIENT_SHARE = 0.1  # of the usual row's size: a key that no query weighs has a gradient under any rounding


class Miss(NamedTuple):
    share: float  # of the bound; over 1 is wrong
    fault: str | None = None


@dataclass(frozen=True)
class _Target:
    """One result as `[tokens, heads, dim]`."""

    name: str
    like: Tensor
    exact: Tensor
    sizes: Tensor
    pytorch: Tensor  # the error of each row


class Bounds:
    """For the values that `inputs` hold now, or for those that a kernel's cache has `held` in their place."""

    def __init__(self, inputs: Inputs, precision: str, held: Sequences | None = None) -> None:
        self._inputs = inputs
        dtype = max(inputs.q.dtype, DTYPES.get(precision, inputs.q.dtype), key=lambda dtype: torch.finfo(dtype).eps)
        self._eps = _EIGHT_BIT_EPS.get(precision, torch.finfo(dtype).eps)
        d_outs = [None] * inputs.case.batch
        if inputs.d_out is not None:
            d_outs = list(inputs.d_out.flatten(0, -3).split([lengths.q for lengths in inputs.lengths]))  # type: ignore[arg-type]
        parts = [_sequence(inputs, index, d_out, dtype, precision, held) for index, d_out in enumerate(d_outs)]
        joined = {name: [torch.cat(x) for x in zip(*(part[name] for part in parts), strict=True)] for name in parts[0]}
        self._exact_lse, pytorch_lse = joined.pop("lse")
        self._pytorch_lse = lse_errors(pytorch_lse, self._exact_lse)
        likes = {"output": inputs.like_out, **{f"gradient of {name}": x for name, x in inputs.leaves.items()}}
        if _SINKS in joined:  # to which every sequence adds
            exact, theirs, terms = joined[_SINKS]
            joined[_SINKS] = [exact.sum(0, True), theirs.sum(0, True), terms.square().sum(0, True).sqrt()]
        self._targets = []
        for name, (exact, theirs, terms) in joined.items():
            sizes = torch.maximum(row_norms(exact), terms)
            if inputs.d_out is not None:
                sizes = sizes.clamp(min=_LEAST_GRADIENT_SHARE * _rms(sizes))
            sizes = sizes.masked_fill(sizes == 0, 1)
            self._targets.append(_Target(name, likes[name], exact, sizes, row_norms(theirs - exact) / sizes))

    def judge(self, out: Any) -> Miss:
        """`out` is the output, or the gradients."""
        parts = out if self._inputs.d_out is not None else [out]
        misses = [self._judge(part, target) for part, target in zip(parts, self._targets, strict=True)]
        return max(misses, key=lambda miss: miss.share)

    def judge_lse(self, lse: Any) -> Miss:
        if (rows := self._inputs.lse_rows(lse)) is None:
            *outer, tokens, heads, _ = self._inputs.q.shape
            found = f"of shape {list(lse.shape)}" if isinstance(lse, Tensor) else type(lse).__name__
            return Miss(torch.inf, f"the LSE is {found}, not floats of shape {[*outer, heads, tokens]}")
        largest = float(self._exact_lse.nan_to_num(neginf=0).abs().max())
        bound = MULTIPLE * max(float(self._pytorch_lse.max()), self._eps * max(1, largest / 2))
        return self._worst("LSE", lse_errors(rows, self._exact_lse), bound)

    def _judge(self, ours: Any, target: _Target) -> Miss:
        if fault := misshapen(ours, target.like):
            return Miss(torch.inf, f"the {target.name}: {fault}")
        rows = ours.reshape(-1, *target.exact.shape[1:])[: len(target.exact)]  # any others belong to no request
        errors = row_norms(rows - target.exact) / target.sizes
        by_row = self._worst(target.name, errors, MULTIPLE * max(float(target.pytorch.max()), self._eps))
        bound = MULTIPLE * max(_rms(target.pytorch), self._eps / 2)
        if by_row.fault or (error := _rms(errors)) <= by_row.share * bound:
            return by_row
        fault = f"the {target.name} is off by {error:.3g} over all rows, where the bound is {bound:.3g}"
        return Miss(error / bound, fault if error > bound else None)

    def _worst(self, name: str, errors: Tensor, bound: float) -> Miss:
        wrong = ~(errors <= bound)
        if not wrong.any():
            return Miss(float(errors.max()) / bound)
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


def _sequence(
    inputs: Inputs, index: int, d_out: Tensor | None, dtype: torch.dtype, precision: str, held: Sequences | None
) -> dict[str, tuple[Tensor, ...]]:
    """By name, each result in float64, as PyTorch gives it, and the size of its terms; tokens first."""
    q, k, v = (x.double() for x in (held and held(index)) or inputs.sequence(index))
    exact, lse = reference.attention(q, k, v, return_softmax_lse=True, **inputs.mask)
    first, end = (torch.from_numpy(x).to(q.device)[:, None] for x in visible_keys(inputs.case, inputs.lengths[index]))
    keys = torch.arange(k.shape[1], device=q.device)
    hidden, group = (keys < first) | (keys >= end), q.shape[2] // k.shape[2]
    operands = [(_in_e4m3(x[0]) if precision == "fp8" else x[0].to(dtype)).float() for x in (q, k, v)]
    if precision == "qk8":
        operands[:2] = map(_in_int8, operands[:2])
    heads = [
        _unfused(
            *(operands[0][:, head], operands[1][:, head // group], operands[2][:, head // group]),
            d_out=None if d_out is None else d_out[:, head].float(),
            hidden=hidden,
            scale=inputs.softmax_scale or q.shape[-1] ** -0.5,
            softcap=inputs.case.softcap,
            sink=-torch.inf if inputs.sinks is None else float(inputs.sinks[head]),
            rounded=lambda x: x.to(dtype).float(),
        )
        for head in range(q.shape[2])
    ]
    found = {name: torch.stack([head[name] for head in heads], 1) for name in heads[0]}
    results: dict[str, tuple[Tensor, ...]] = {"lse": (lse[0].T, found["lse"])}
    if d_out is None:
        return results | {"output": (exact[0], found["out"], found["out terms"].sqrt())}
    for name, gradient in exact_gradients(inputs, index, d_out).items():
        if name == "sinks":
            theirs, terms = found["sinks"].sum(0, True), found["sinks terms"].sum(0, True)
            results[_SINKS] = gradient[None, :, None], theirs[..., None], terms.sqrt()
            continue
        theirs, terms = (x.unflatten(1, (gradient.shape[2], -1)).sum(2) for x in (found[name], found[f"{name} terms"]))
        results[f"gradient of {name}"] = gradient[0], theirs.to(dtype), terms.sqrt()
    return results


def _unfused(
    *qkv: Tensor,
    d_out: Tensor | None,
    hidden: Tensor,
    scale: float,
    softcap: float,
    sink: float,
    rounded: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """One head. The `terms` of a result are the sums of the squares of what is added up in each row."""
    q, k, v = qkv
    scores, slope = rounded(rounded(q @ k.T) * scale), scale
    if softcap:
        squashed = torch.tanh(scores / softcap)
        scores, slope = rounded(softcap * squashed), scale * (1 - squashed**2)  # type: ignore[assignment]
    scores = pad(scores.masked_fill(hidden, -torch.inf), (0, 1), value=sink)
    weights, sunk = rounded(scores.softmax(-1).nan_to_num()).split([len(k), 1], -1)
    out, squares = rounded(weights @ v), weights.square()
    if d_out is None:
        return {"lse": scores.logsumexp(-1), "out": out, "out terms": squares @ v.square().sum(-1)}
    d_scores = rounded(weights * (rounded(d_out @ v.T) - (d_out * out).sum(-1, keepdim=True)) * slope)
    d_squares = squares * d_out.square().sum(-1)[:, None] * v.square().mean(-1) * scale**2
    return {
        "lse": scores.logsumexp(-1),
        **{"q": rounded(d_scores @ k), "q terms": d_squares @ k.square().sum(-1)},
        **{"k": rounded(d_scores.T @ q), "k terms": d_squares.T @ q.square().sum(-1)},
        **{"v": rounded(weights.T @ d_out), "v terms": squares.T @ d_out.square().sum(-1)},
        **{"sinks": -(sunk * d_out * out).sum(-1), "sinks terms": (sunk * d_out * out).square().sum(-1)},
    }


def _in_e4m3(x: Tensor) -> Tensor:
    """With one scale for each head."""
    if x.numel() == 0:
        return x
    scale = (x.abs().amax((0, 2), keepdim=True) / torch.finfo(_E4M3).max).clamp(min=1e-30)
    return (x / scale).float().to(_E4M3).float() * scale


def _in_int8(x: Tensor) -> Tensor:
    """With one scale for each head."""
    if x.numel() == 0:
        return x
    scale = (x.abs().amax((0, 2), keepdim=True) / 127).clamp(min=1e-30)
    return (x / scale).round() * scale


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())
