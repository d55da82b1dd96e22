"""Attention step by step: in float64, which is the truth, or rounded after each step, as PyTorch computes it.

It is the harness's own, so that no revision of a library under test can change what counts as right.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fabench.catalogue.precisions import PRECISIONS, Precision, Rounding
from fabench.inputs.e4m3 import E4M3
from fabench.inputs.generate import DTYPES
from fabench.inputs.layout import QKV, Inputs
from fabench.inputs.visibility import Block, Visibility

# A sink can leave a row less than any type holds. So among the row's terms it counts as so much of a usual value.
_SINK_SHARE = 2.0**-14


class Result(NamedTuple):
    values: Tensor  # `[tokens, heads, dim]`
    terms: Tensor  # `[tokens, heads]`: the norm that each row would have if nothing in its sum cancelled


class _Softmax(NamedTuple):
    weights: Tensor  # `[heads, rows, keys]`
    lse: Tensor  # `[heads, rows, 1]`
    slope: Tensor | float  # of the logits over the products of q and k, where it was asked for


class Unfused:
    """One sequence's `qkv`, a batch of one: its ascending `rows` or all, and one `head` or all.

    With a `precision`, the operands and every intermediate are rounded to it. Without, nothing is rounded, and the
    arithmetic is in `dtype`.
    """

    def __init__(
        self,
        inputs: Inputs,
        sequence: int,
        qkv: QKV,
        rows: np.ndarray | None = None,
        head: int | None = None,
        precision: Precision | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        case, (q, k, v), sinks = inputs.case, (x[0] for x in qkv), inputs.sinks
        if head is not None:
            own = head // (case.heads // case.kv_heads)
            q, k, v = q[:, head, None], k[:, own, None], v[:, own, None]
            sinks = None if sinks is None else sinks[head, None]
        q = q if rows is None else q[torch.from_numpy(rows).to(q.device)]
        self._coarse = precision and DTYPES.get(precision.name, DTYPES[case.dtype])
        if precision:
            q, k, v = map(self._rounded, map(_quantised, (q, k, v), precision.operands))
        dtype = torch.float32 if precision else dtype
        self._q, self._k, self._v = (x.transpose(0, 1).to(dtype) for x in (q, k, v))
        self._sinks = None if sinks is None else sinks.to(dtype)[:, None, None]
        self._scale, self._softcap = inputs.scale, case.softcap
        self._visibility, self._rows = Visibility(inputs, sequence, head), rows
        self._has_own_scores = inputs.mods.score is not None

    def forward(self) -> tuple[Result, Tensor]:
        """The output, and the log-sum-exp as `[rows, heads]`. A row that sees no key is 0."""
        out, terms, lse = self._zeros(self._v.shape[-1]), self._zeros(1), self._zeros(1)
        lse += -torch.inf if self._sinks is None else self._sinks
        squares = _squares(self._v)
        for block, softmax in self._softmaxes():
            out[:, block.part] = self._rounded(_times(softmax.weights, self._v[:, block.span]))
            terms[:, block.part] = _times(softmax.weights.square_(), squares[:, block.span])
            lse[:, block.part] = softmax.lse
            if self._sinks is not None:
                usual = squares[:, block.span].mean(1, keepdim=True).repeat_interleave(len(terms) // len(squares), 0)
                terms[:, block.part] += (_SINK_SHARE * (self._sinks - softmax.lse).exp()).square() * usual
        return _result(out, terms), lse[..., 0].T

    def backward(self, d_out: Tensor) -> dict[str, Result]:
        """The gradients of q, k, v and any sinks, whose result has one token. `d_out` is `[rows, heads, dim]`."""
        q, k, v, d_out = self._q, self._k, self._v, d_out.transpose(0, 1).to(self._q.dtype)
        shapes = {"q": q.shape, "k": k.shape, "v": v.shape} | ({} if self._sinks is None else {"sinks": (len(q), 1, 1)})
        sums = {name: q.new_zeros(shape) for name, shape in shapes.items()}
        terms = {name: q.new_zeros(*shape[:2], 1) for name, shape in shapes.items()}
        q_squares, k_squares, v_squares, d_out_squares = map(_squares, (q, k, v, d_out))
        for block, (weights, lse, slope) in self._softmaxes(with_slope=True):
            rows, keys = (slice(None), block.part), (slice(None), block.span)
            along_out = (d_out[rows] * self._rounded(_times(weights, v[keys]))).sum(-1, keepdim=True)
            d_weights = self._rounded(_times(d_out[rows], v[keys].mT))
            d_scores = self._rounded(d_weights.sub_(along_out).mul_(weights).mul_(slope))
            sums["q"][rows] = _times(d_scores, k[keys])
            sums["k"][keys] += _summed(d_scores, q[rows], len(k))
            sums["v"][keys] += _summed(weights, d_out[rows], len(k))
            # The square of a term of d_scores, with the product of d_out and a value at its usual size.
            squares, usual = weights.square_(), v_squares[keys] * (self._scale**2 / v.shape[-1])
            terms["q"][rows] = _times(squares, usual * k_squares[keys]) * d_out_squares[rows]
            terms["k"][keys] += _summed(squares, d_out_squares[rows] * q_squares[rows], len(k)) * usual
            terms["v"][keys] += _summed(squares, d_out_squares[rows], len(k))
            if self._sinks is not None:
                sunk = self._rounded((self._sinks - lse).exp()) * along_out
                sums["sinks"] -= sunk.sum(1, keepdim=True)
                terms["sinks"] += sunk.square().sum(1, keepdim=True)
        return {name: _result(self._rounded(x), terms[name]) for name, x in sums.items()}

    def leeway(self, multiple: float, eps: float, in_8_bits: bool) -> Tensor:
        """How far each row can move when its logits are rounded, as `[rows, heads]`.

        It matters where a few strong keys compete, since rounding can then change which of them wins. A logit is off by
        up to `multiple` times half of `eps`, and with `in_8_bits` each of its products by that of e4m3 too.
        """
        moves, (q, k), values = self._zeros(1), (self._q, self._k), _squares(self._v)
        for block, (weights, _, _) in self._softmaxes():
            queries, keys = q[:, block.part], k[:, block.span]
            noise = (eps * _times(queries, keys.mT)).square_()
            if in_8_bits:  # with or without a rotation that spreads each outlier over the channels
                spread = _times(_squares(queries), _squares(keys).mT) / q.shape[-1]
                noise += PRECISIONS["fp8"].eps ** 2 * _times(queries.square(), keys.square().mT).maximum(spread)
            # A weight depends on its key's logit less the strongest one's.
            shift = (noise + noise.gather(-1, weights.argmax(-1, keepdim=True))).sqrt_() * (self._scale * multiple / 2)
            odds = weights.logit()
            change = torch.maximum((odds + shift).sigmoid() - weights, weights - (odds - shift).sigmoid())
            moves[:, block.part] = 2 * _times(change.square_(), values[:, block.span])
        return moves[..., 0].T.sqrt()

    def _softmaxes(self, with_slope: bool = False) -> Iterator[tuple[Block, _Softmax]]:
        for block in self._visibility.blocks(self._rows):
            products = self._rounded(_times(self._q[:, block.part], self._k[:, block.span].mT))
            logits, slope = self._logits(self._rounded(products.mul_(self._scale)), block, with_slope)
            logits = torch.where(block.visible, logits, -torch.inf)
            top = logits.amax(-1, keepdim=True)
            top = (top if self._sinks is None else top.maximum(self._sinks)).nan_to_num(torch.nan, neginf=0)
            weights = logits.sub_(top).exp_()
            total = weights.sum(-1, keepdim=True) + (0 if self._sinks is None else (self._sinks - top).exp())
            weights = self._rounded(weights.div_(total.masked_fill(total == 0, 1)))
            yield block, _Softmax(weights, top + total.log(), slope * self._scale)

    def _logits(self, scores: Tensor, block: Block, with_slope: bool) -> tuple[Tensor, Tensor | float]:
        slope: Tensor | float = 1.0
        if self._softcap:
            squashed = torch.tanh(scores / self._softcap)
            scores, slope = self._rounded(self._softcap * squashed), 1 - squashed.square() if with_slope else 1.0
        if not self._has_own_scores:
            return scores, slope
        with torch.set_grad_enabled(with_slope):
            logits = self._visibility.scored(scores.requires_grad_(with_slope), block)
            if logits.requires_grad:  # a function of one score at a time, so this is each one's own slope
                slope = slope * torch.autograd.grad(logits.sum(), scores)[0].nan_to_num()
            elif with_slope:
                slope = 0.0
        # A bias can be far larger than a score, and than what 16 bits hold.
        return logits.detach(), slope

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._coarse).float() if self._coarse else x

    def _zeros(self, width: int) -> Tensor:
        return self._q.new_zeros(*self._q.shape[:2], width)


def _times(x: Tensor, y: Tensor) -> Tensor:
    """`[heads, rows, n]` by `[kv_heads, n, m]`. A group's heads share one product, so `y` is never repeated."""
    return (x.reshape(len(y), -1, x.shape[-1]) @ y).view(*x.shape[:2], -1)


def _summed(x: Tensor, y: Tensor, kv_heads: int) -> Tensor:
    """`[heads, rows, n]` and `[heads, rows, m]` give `[kv_heads, n, m]`, summed over the rows of a group's heads."""
    return x.reshape(kv_heads, -1, x.shape[-1]).mT @ y.reshape(kv_heads, -1, y.shape[-1])


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()


def _result(values: Tensor, squares: Tensor) -> Result:
    return Result(values.transpose(0, 1), squares[..., 0].T.sqrt())


def _quantised(x: Tensor, rounding: Rounding) -> Tensor:
    """`x` is `[tokens, heads, dim]`."""
    if rounding == "none" or x.numel() == 0:
        return x
    x = x.float()
    largest = {"e4m3": torch.finfo(E4M3).max, "4-bit codes": 7}.get(rounding, 127)
    scale = (x.abs().amax(-1 if rounding.endswith("codes") else (0, 2), keepdim=True) / largest).clamp(min=1e-30)
    return ((x / scale).to(E4M3).float() if rounding == "e4m3" else (x / scale).round()) * scale
