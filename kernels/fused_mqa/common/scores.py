"""What happens between a query's product with a key and its weight: the scale, the softcap and the sinks.

Every attention kernel takes one `Scores`. Triton compiles a None away, so a call pays only for what it uses.
Logits and LSEs are in base 2 here.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import contiguous
from fused_mqa.call.values import named
from fused_mqa.common.primitives import LOG2_E, tanh

_LOG2_E = math.log2(math.e)


class Scores(NamedTuple):
    """A logit is `product * scale`, or with a softcap `tanh(product * scale) * cap`."""

    scale: Any
    cap: Any
    sinks: Any


def scores_of(problem: Problem, gain: float = 1.0) -> Scores:
    """`gain` is a further factor of the products."""
    scale, softcap = problem.options.softmax_scale * gain, problem.options.softcap
    sinks = problem.sinks if problem.sinks is None else contiguous(problem.sinks)
    return named(Scores, (scale / softcap, softcap * _LOG2_E, sinks) if softcap else (scale * _LOG2_E, None, sinks))


@triton.jit
def factored_logits(
    products: tl.tensor, scale: tl.tensor, scores: Scores, hardware: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """The logits as a tensor and a factor, which the caller can fold into an FMA. `scale` includes `scores.scale`."""
    if scores.cap is not None:
        products, scale = tanh(products * scale, hardware), scores.cap
    return products, scale


@triton.jit
def logits(x: tl.tensor, scores: Scores, shift: tl.tensor = None) -> tl.tensor:
    """Of products that are scaled already. With `shift`, each row lacks that much, and `shifted_lse` follows."""
    if scores.cap is not None:
        if shift is not None:
            x += shift
        x = tanh(x) * scores.cap
    return x


@triton.jit
def shifted_lse(lse: tl.tensor, scores: Scores, shift: tl.tensor) -> tl.tensor:
    """Gives the LSE the shift that `logits` had no need of."""
    if scores.cap is None:
        lse += shift
    return lse


@triton.jit
def logits_and_slope(products: tl.tensor, scores: Scores, hardware: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For the backward pass. The slope is 1 where a logit grows as the scaled product does."""
    x, slope = products * scores.scale, 1.0
    if scores.cap is not None:
        x = tanh(x, hardware)
        x, slope = x * scores.cap, 1 - x * x
    return x, slope


@triton.jit
def with_sink(
    x: tl.tensor, lse: tl.tensor, scores: Scores, heads: tl.tensor, counts: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """Rows `x` of the output, or a factor of each, and their LSE, once the sinks of those that it `counts` for join."""
    if scores.sinks is not None:
        if counts is None:
            sink = tl.load(scores.sinks + heads).to(tl.float32) * LOG2_E
        else:
            sink = tl.load(scores.sinks + heads, counts, other=float("-inf")).to(tl.float32) * LOG2_E
        top = tl.maximum(tl.maximum(lse, sink), -3.0e38)
        own = tl.exp2(lse - top)
        total = own + tl.exp2(sink - top)
        divisor = tl.where(total == 0, 1.0, total)
        x *= (own / divisor)[:, None] if len(x.shape) == 2 else own / divisor
        lse = tl.where(total == 0, float("-inf"), top + tl.log2(divisor))
    return x, lse
