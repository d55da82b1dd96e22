"""Unfused attention: `fused_mqa.reference`, in float32, a chunk of rows at a time."""

import torch
from torch import Tensor

from fabench.contenders.base import Contender, Settings
from fabench.inputs.layout import Inputs
from fabench.inputs.unfused import Unfused
from fabench.measure.replay import Call
from fused_mqa import reference


class Reference(Contender):
    takes_mods = takes_chosen_keys = True

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        case = operands.case
        if not (case.ragged or case.page_size or case.kv_dtype or operands.mods):
            return lambda: reference.attention(*operands.qkv, **operands.mask)
        return lambda: operands.joined(_sequence(operands, index)[0] for index in range(case.batch))

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        def both() -> tuple[Tensor, Tensor]:
            outs, lses = zip(*(_sequence(operands, index) for index in range(operands.case.batch)), strict=True)
            return operands.joined(outs), operands.joined(lses).mT

        return both

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "reference", ""


def _sequence(operands: Inputs, index: int) -> tuple[Tensor, Tensor]:
    """The output and the LSE, tokens first."""
    qkv = operands.sequence(index)
    if not (operands.mods or operands.has_own_mask):
        out, lse = reference.attention(*qkv, **operands.mask, return_softmax_lse=True)
        return out[0], lse[0].T
    with torch.no_grad():  # it works in place
        result, lse = Unfused(operands, index, qkv, dtype=torch.float32).forward()
    return result.values.to(operands.q.dtype), lse
