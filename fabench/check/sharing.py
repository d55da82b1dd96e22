"""Whether calls that are timed together each do their own work.

They all get the same values, so one could copy another's answer. Here some get a Q of zeros instead, for just the
length of their call.
"""

import random
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fabench.check.fresh import storage_bytes
from fabench.check.integrity import parts_of
from fabench.check.outputs import row_norms
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call, Replay, Timing

_CLEARLY = 10  # times nearer to the other answer than to its own
_LEAST_DIFFERENCE = 0.05  # between the two answers; with a single key there is none


def shares_answers(calls: Sequence[tuple[Call, Inputs]], timing: Timing) -> bool:
    """`calls` are in the order in which they are timed, each with its operands."""
    if len(calls) < 2:
        return False
    usual, zeroed = (_call(*calls[-1], zeros) for zeros in (False, True))
    if not _distance(usual, zeroed) > _LEAST_DIFFERENCE * _distance(usual, 0):
        return False
    draw = random.Random(0)
    pattern = [True, False, *(draw.random() < 0.5 for _ in calls[2:])]
    verdicts: list[Tensor] = []

    def judged(call: Call, operands: Inputs, zeros: bool) -> None:
        out, (own, other) = _call(call, operands, zeros), (zeroed, usual) if zeros else (usual, zeroed)
        verdicts.append(_distance(out, own) > _CLEARLY * _distance(out, other))

    Replay([partial(judged, *each, zeros) for each, zeros in zip(calls, pattern, strict=True)], timing).time_slice(0)
    return bool(torch.stack(verdicts).any())


def _call(call: Call, operands: Inputs, zeros: bool) -> Tensor:
    """The output, or the first gradient. In a backward pass it is the output's gradient that is zeroed."""
    if not zeros:
        return parts_of(call())[0].clone()
    memory = storage_bytes(operands.q if operands.d_out is None else operands.d_out)
    values = memory.clone()
    memory.zero_()
    out = parts_of(call())[0].clone()
    memory.copy_(values)
    return out


def _distance(first: Tensor, second: Tensor | int) -> Tensor:
    return row_norms((first - second).flatten())
