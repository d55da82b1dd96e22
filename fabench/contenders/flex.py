"""PyTorch's FlexAttention, compiled for each case."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from fabench.contenders.base import Contender, Settings
from fabench.inputs.layout import Inputs, is_packed
from fabench.inputs.work import visible_keys
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec

_BLOCK = 128
_LEAST_HEAD_DIM = 16


class Flex(Contender):
    """A packed batch is one long sequence, whose mask keeps the documents apart."""

    reads_unused_slots = "FlexAttention masks a cache's unused slots, and so reads them"

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._autotune = device.type == "cuda" and spec.options.get("autotune", True)
        self._attend = compiled(_attend, self._autotune)
        self._masks: dict[Case, BlockMask | None] = {}  # one serves all copies of the inputs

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
        return partial(block_mask, operands)

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "flex", spell({"autotune": self._autotune})

    def _call(self, operands: Inputs, with_lse: bool) -> Call:
        case = operands.case
        if case not in self._masks:
            self._masks[case] = block_mask(operands)
        qkv = [(x[None] if is_packed(case) else x).transpose(1, 2) for x in operands.qkv]
        scores = self._masks[case], operands.softmax_scale, case.softcap, operands.sinks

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
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Heads first."""

    def capped(score: Tensor, *indices: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    arguments = q, k, v, capped if softcap else None, mask, scale, q.shape[1] != k.shape[1]
    result: Any
    if sinks is None and not with_lse:
        result = flex_attention(*arguments)
        return result, None
    result = flex_attention(*arguments, return_aux=AuxRequest(lse=True))
    out, lse = result[0], result[1].lse
    if sinks is not None:
        out, lse = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype), lse.logaddexp(sinks[:, None])
    return out, lse if with_lse else None


def block_mask(operands: Inputs) -> BlockMask | None:
    """From each row's range of keys. `create_block_mask` would test every pair of a query and a key."""
    case, device, keys = operands.case, operands.q.device, operands.k.shape[-3]
    is_uniform = not case.ragged and len(set(operands.lengths)) == 1
    spans = [np.stack(visible_keys(case, each)) for each in operands.lengths[: 1 if is_uniform else None]]
    if is_packed(case):
        spans = [np.concatenate([span + start.kv for span, start in zip(spans, operands.starts, strict=False)], 1)]
    first, end = torch.from_numpy(np.stack(spans, 1)).int()  # each [batch or 1, rows]
    # Without a mask all keys are one block, which flex's decode kernel cannot split among the SMs.
    if (first == 0).all() and (end == keys).all() and not case.operation.cached:
        return None

    def by_block(x: Tensor) -> Tensor:
        """The last row fills its block."""
        return torch.cat([x, x[:, -1:].expand(-1, -x.shape[1] % _BLOCK)], 1).unflatten(1, (-1, _BLOCK))[:, None]

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.int().argsort(dim=-1, descending=True, stable=True)
        return blocks.sum(-1).to(device, torch.int32), order.to(device, torch.int32)

    starts, firsts, ends = torch.arange(0, keys, _BLOCK), by_block(first), by_block(end)
    seen = (starts + _BLOCK > firsts.amin(-1, True)) & (starts < ends.amax(-1, True))
    whole = (starts >= firsts.amax(-1, True)) & (starts + _BLOCK <= ends.amin(-1, True))
    sees = _by_arithmetic(case) if is_uniform else _by_table(first.to(device), end.to(device))
    blocks = *listed(seen & ~whole), *listed(whole)
    return BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=_BLOCK, mask_mod=sees, seq_lengths=(first.shape[1], keys))


def _by_arithmetic(case: Case) -> Callable[..., Tensor]:
    shift, chunk = case.kv_len - case.q_len, case.attention_chunk
    left, right = case.window_size[0], 0 if case.causal else case.window_size[1]

    def sees(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        position = row + shift
        seen = key <= position + right if right >= 0 else key >= 0
        seen = seen & (key >= position - left) if left >= 0 else seen
        return seen & (position >= 0) & (key // chunk == position // chunk) if chunk else seen

    return sees


def _by_table(first: Tensor, end: Tensor) -> Callable[..., Tensor]:
    def sees(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key >= first[batch, row]) & (key < end[batch, row])

    return sees
