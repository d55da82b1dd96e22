"""PyTorch's FlexAttention, compiled for each case."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from fabench.contenders.base import Contender, Settings
from fabench.contenders.flex_masks import block_mask, score_mod
from fabench.inputs.layout import Inputs, is_packed
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import KernelSpec

_LEAST_HEAD_DIM = 16


class Flex(Contender):
    """A packed batch is one long sequence, whose mask keeps the documents apart."""

    reads_unused_slots = "FlexAttention masks a cache's unused slots, and so reads them"
    takes_mods = True

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._autotune = device.type == "cuda" and spec.options.get("autotune", True)
        self._attend = compiled(_attend, self._autotune)

    def prepare(self, inputs: Inputs) -> Inputs:
        case = inputs.case
        if case.page_size or case.kv_dtype:
            raise Unsupported("flex_attention takes neither pages nor an e4m3 cache")
        if min(case.head_dim, case.v_dim) < _LEAST_HEAD_DIM:
            raise Unsupported(f"flex_attention needs a head_dim of at least {_LEAST_HEAD_DIM}")
        if self.device.type == "cpu" and (case.operation.gradients or case.sinks):
            raise Unsupported("on a CPU, flex_attention has no backward pass, and no LSE to apply sinks with")
        return inputs

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        call = self._call(operands, with_lse=False)
        return lambda: call()[0]

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        if self.device.type == "cpu":
            raise Unsupported("on a CPU, flex_attention returns no LSE")
        return self._call(operands, with_lse=True)

    def planner(self, operands: Inputs, settings: Settings) -> Call:
        return lambda: {"block_mask": block_mask(operands), "score_mod": score_mod(operands)}

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "flex", spell({"autotune": self._autotune})

    def _call(self, operands: Inputs, with_lse: bool) -> Call:
        case, plan = operands.case, self.planned(operands, {})
        qkv = [(x[None] if is_packed(case) else x).transpose(1, 2) for x in operands.qkv]
        scores = plan["block_mask"], plan["score_mod"], operands.softmax_scale, operands.sinks

        def call() -> tuple[Tensor, Tensor | None]:
            out, lse = self._attend(*qkv, *scores, with_lse)
            return out.transpose(1, 2).view(operands.out_shape), lse[0] if with_lse and is_packed(case) else lse

        return call


def compiled(function: Any, autotune: bool) -> Callable[..., Any]:
    """Compiles a copy of the code. Dynamo allows each code object eight shapes, and a sweep has more."""
    from torch._functorch import config

    config.donated_buffer = False  # the backward pass runs many times over what one forward pass saved
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs" if autotune else None)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask | None,
    scores: Callable[..., Tensor] | None,
    scale: float | None,
    sinks: Tensor | None,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Heads first."""
    arguments = q, k, v, scores, mask, scale, q.shape[1] != k.shape[1]
    result: Any
    if sinks is None and not with_lse:
        result = flex_attention(*arguments)
        return result, None
    result = flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    out, lse = result[0], result[1].lse
    if sinks is not None:
        out, lse = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype), lse.logaddexp(sinks[:, None])
    return out, lse if with_lse else None
