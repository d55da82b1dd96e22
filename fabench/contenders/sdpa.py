"""PyTorch's scaled_dot_product_attention: its own choice of backend, or held to cuDNN or to FlashAttention-2."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fabench.contenders.base import Contender, Settings
from fabench.inputs.layout import Inputs, gather_pages, is_packed
from fabench.inputs.visibility import Visibility, has_empty_rows
from fabench.inputs.work import Lengths, visible_keys
from fabench.measure.replay import Call
from fabench.refusals import Unavailable, Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec

_MAX_MASK_ELEMENTS = 2**29


class Sdpa(Contender):
    """Covers every layout as a PyTorch user would: packed queries one sequence at a time, pages by gathering them."""

    path: ClassVar[str] = "sdpa"
    backend: ClassVar[SDPBackend | None] = None
    takes_mods = True
    reads_unused_slots: str | None = "scaled_dot_product_attention masks a cache's unused slots, and so reads them"

    def candidates(self, case: Case) -> list[Settings]:
        """`fold` makes a group's heads rows of one query, so that their K and V are read once."""
        if case.heads == case.kv_heads:
            return [{}]
        folds = case.operation.cached and not case.functions
        return [{"grouping": "enable_gqa"}, *([{"grouping": "fold"}] if folds else [])]

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        case = operands.case
        if case.softcap or case.sinks:
            raise Unsupported(f"scaled_dot_product_attention has no {'softcap' if case.softcap else 'sinks'}")
        if case.kv_dtype:
            raise Unsupported("scaled_dot_product_attention reads no e4m3 cache")
        if not all(map(all, operands.lengths)):
            raise Unsupported("scaled_dot_product_attention takes no empty sequence")
        fold = settings.get("grouping") == "fold"
        q, k, v = operands.qkv
        if case.operation.mixed:
            each = [_Attention(operands, [n], own.kv, fold, self.backend) for n, own in enumerate(operands.lengths)]
            return lambda: operands.joined(attend(*operands.sequence(n))[0] for n, attend in enumerate(each))
        if is_packed(case):
            parts = [
                (_Attention(operands, [index], lengths.kv, fold, self.backend), operands.sequence(index))
                for index, lengths in enumerate(operands.lengths)
            ]
            return lambda: torch.cat([attend(*sequence)[0] for attend, sequence in parts])
        attend = _Attention(operands, range(case.batch), case.kv_len, fold, self.backend)
        if case.page_size is None:
            return lambda: attend(q, k, v)
        table = operands.layout["page_table"].long()
        return lambda: attend(q, *(gather_pages(pool, table)[:, : case.kv_len] for pool in (k, v)))

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        case = operands.case
        singly = is_packed(case) or case.operation.mixed
        batches = [[lengths] for lengths in operands.lengths] if singly else [operands.lengths]
        masks = {_mask_kind(case, lengths, settings.get("grouping") == "fold") for lengths in batches}
        shown = settings | {"mask": "+".join(sorted(masks))}
        if is_packed(case) or case.page_size:
            shown["layout"] = "per-sequence" if singly else "gathered"
        return self.path, spell(shown)

    def is_refusal(self, error: Exception) -> bool:
        phrases = ("no available kernel", "no viable backend", "no execution plans", "no valid execution plans")
        return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)


class _OneBackend(Sdpa):
    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        if device.type != "cuda":
            raise Unavailable(f"{self.path} needs an NVIDIA GPU and a CUDA build of PyTorch. On a CPU, use sdpa.")

    def prepare(self, inputs: Inputs) -> Inputs:
        if inputs.case.page_size is not None:
            raise Unsupported(f"PyTorch does not offer {self.path} on a paged cache")
        return inputs


class Cudnn(_OneBackend):
    path = "cudnn"
    backend = SDPBackend.CUDNN_ATTENTION

    def prepare(self, inputs: Inputs) -> Inputs:
        case = inputs.case
        if is_packed(case):
            raise Unsupported("scaled_dot_product_attention does not offer cudnn on a packed batch")
        is_masked = case.causal or case.window is not None or case.attention_chunk
        if (case.q_len > case.kv_len and is_masked) or (inputs.mods.mask and has_empty_rows(inputs)):
            raise Unsupported("cuDNN leaves a row that sees no key undefined")
        return super().prepare(inputs)


class Fa2(_OneBackend):
    """This backend takes no mask. What would need one goes to the operator behind it, which aligns bottom-right."""

    path = "fa2"
    backend = SDPBackend.FLASH_ATTENTION
    reads_unused_slots = None
    takes_mods = False

    def candidates(self, case: Case) -> list[Settings]:
        plain = not case.ragged and _mask_kind(case, [Lengths(case.q_len, case.kv_len)], fold=False) != "explicit"
        return super().candidates(case) if plain else [{"operator": "_flash_attention_forward"}]

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        case = operands.case
        if "operator" not in settings or case.softcap or case.sinks or case.kv_dtype:
            return super().bind(operands, settings)
        if case.attention_chunk:
            raise Unsupported("FlashAttention-2 has no attention_chunk")
        if case.head_dim_v:
            raise Unsupported("FlashAttention-2 has one width for K and V")
        q, k, v = operands.qkv
        shape = q.shape
        starts = [operands.layout.get("cu_seqlens_q"), operands.layout.get("cu_seqlens_k")]
        used = operands.layout.get("cache_seqlens") if case.ragged else None
        if used is not None:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            sequences = torch.arange(case.batch + 1, dtype=torch.int32, device=q.device)
            starts = [sequences * case.q_len, sequences * case.kv_len]
        left, right = case.window_size
        arguments = (q, k, v, *starts, case.q_len, case.kv_len, 0.0, case.causal, False)
        forward = torch.ops.aten._flash_attention_forward
        keywords = {"scale": operands.softmax_scale, "window_size_left": left, "window_size_right": right}
        return lambda: forward(*arguments, **keywords, seqused_k=used)[0].reshape(shape)

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        if "operator" in settings:
            return self.path, spell(settings)
        return super().describe(operands, settings)


class _Attention:
    """One SDPA call on `[batch, seq, heads, dim]` tensors, with its mask made beforehand."""

    def __init__(
        self, operands: Inputs, sequences: Sequence[int], slots: int, fold: bool, backend: SDPBackend | None
    ) -> None:
        case, q, self._scale = operands.case, operands.q, operands.softmax_scale
        lengths = [operands.lengths[index] for index in sequences]
        kind = _mask_kind(case, lengths, fold)
        self._fold = case.heads // case.kv_heads if fold else 1
        self._mask: Tensor | None = None
        if operands.mods:
            self._mask = torch.stack([_own_mask(operands, index, slots, len(sequences)) for index in sequences])
        elif kind == "explicit":
            self._mask = _additive_mask(case, lengths, slots, self._fold, q)
        self._is_causal = kind == "is_causal"
        self._backend = backend

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shape = *q.shape[:-1], v.shape[-1]
        q = q.unflatten(2, (-1, self._fold)).transpose(1, 2).flatten(2, 3) if self._fold > 1 else q.transpose(1, 2)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        with nullcontext() if self._backend is None else sdpa_kernel(self._backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, self._mask, is_causal=self._is_causal, scale=self._scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        if self._fold > 1:
            return out.unflatten(2, (-1, self._fold)).transpose(1, 2).reshape(shape)
        return out.transpose(1, 2)


def _mask_kind(case: Case, lengths: Sequence[Lengths], fold: bool) -> str:
    """SDPA's `is_causal` aligns top-left, so it serves only where the lengths are equal."""
    if case.functions:
        return "explicit"
    if len(set(lengths)) > 1 or (case.operation.cached and not case.operation.mixed and lengths[0].kv < case.kv_len):
        return "explicit"
    first, end = visible_keys(case, lengths[0])
    if first[-1] == 0 and end[0] == lengths[0].kv:
        return "none"
    return "is_causal" if case.causal and first[-1] == 0 and lengths[0].q == lengths[0].kv and not fold else "explicit"


def _additive_mask(case: Case, lengths: Sequence[Lengths], slots: int, fold: int, like: Tensor) -> Tensor:
    """`[batch or 1, 1, rows, slots]`. SDPA would convert a boolean mask inside every call."""
    if len(set(lengths)) == 1:
        lengths = lengths[:1]
    rows = 1 if lengths[0].q == 1 else lengths[0].q * fold
    _check_size(len(lengths) * rows * slots)
    bounds = torch.from_numpy(np.array([visible_keys(case, each) for each in lengths])).to(like.device)
    first, end = bounds.repeat_interleave(rows // lengths[0].q, dim=-1)[..., None].unbind(1)
    keys = torch.arange(slots, device=like.device)
    hidden = ((keys < first) | (keys >= end))[:, None]
    return like.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)


def _own_mask(operands: Inputs, sequence: int, slots: int, batch: int) -> Tensor:
    """`[heads or 1, rows, slots]`, from the case's own mask and from a score function that only adds to the score."""
    rows, visibility, mask = operands.lengths[sequence].q, Visibility(operands, sequence), None
    for block in visibility.blocks():
        heads = operands.case.heads if operands.mods.score else len(block.visible)
        if mask is None:
            _check_size(batch * heads * rows * slots)
            mask = operands.q.new_full((heads, rows, slots), -torch.inf)
        zeros = torch.zeros(heads, *block.visible.shape[1:], dtype=torch.float64, device=mask.device)
        bias, *others = (visibility.scored(zeros + score, block) - score for score in (0, -20, 3))
        if not all((torch.isclose(bias, other, atol=1e-4) | ~block.visible).all() for other in others):
            raise Unsupported(
                "scaled_dot_product_attention can only add to the scores, and the score function does more"
            )
        bias = bias.masked_fill(~block.visible, -torch.inf)
        # With each row's largest at 0, rounding the mask to 16 bits costs least.
        mask[:, block.part, block.span] = bias - bias.amax(-1, keepdim=True).nan_to_num(neginf=0)
    if mask is None:
        raise Unsupported("scaled_dot_product_attention takes no sequence that sees no key")
    return mask


def _check_size(elements: int) -> None:
    if elements > _MAX_MASK_ELEMENTS:
        raise Unsupported("scaled_dot_product_attention needs an explicit mask here, which would take over 1 GiB")
