"""Unfused attention: `fused_mqa.reference`, in float32, a chunk of rows at a time."""

from torch import Tensor

from fabench.contenders.base import Contender, Settings
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fused_mqa import reference


class Reference(Contender):
    def bind(self, operands: Inputs, settings: Settings) -> Call:
        case = operands.case
        if not (case.ragged or case.page_size or case.kv_dtype):
            return lambda: reference.attention(*operands.qkv, **operands.mask)

        def by_sequence() -> Tensor:
            outs = [reference.attention(*operands.sequence(index), **operands.mask)[0] for index in range(case.batch)]
            return operands.joined(outs)

        return by_sequence

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        def both() -> tuple[Tensor, Tensor]:
            sequences = map(operands.sequence, range(operands.case.batch))
            parts = [reference.attention(*qkv, **operands.mask, return_softmax_lse=True) for qkv in sequences]
            return operands.joined(out[0] for out, _ in parts), operands.joined(lse[0].T for _, lse in parts).mT

        return both

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "reference", ""
