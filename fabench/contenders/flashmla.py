"""DeepSeek's FlashMLA as vLLM builds it, through the operator behind `flash_mla_with_kvcache`."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch

from fabench.contenders.base import Contender, Settings
from fabench.contenders.vllm_fa3 import INSTALL, vllm_folders
from fabench.inputs.layout import Inputs, latent_values
from fabench.measure.replay import Call
from fabench.refusals import Unavailable, Unsupported
from fabench.suite import Case, KernelSpec

_WIDTHS, _PAGE_SIZE = ((576, 512), (512, 512)), 64


def load_flashmla(device: torch.device, operator: str = "dense_decode_fwd") -> Callable[..., Any]:
    """Loads just its library. Its Python interface imports vLLM, which would patch PyTorch's compiler."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        raise Unavailable("FlashMLA needs a Hopper GPU.")
    libraries = [library for folder in vllm_folders() for library in folder.glob("_flashmla_C*.so")]
    if not libraries:
        raise Unavailable(f"this vLLM was built without FlashMLA. {INSTALL}")
    try:
        torch.ops.load_library(str(libraries[0]))
        return getattr(torch.ops._flashmla_C, operator)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this vLLM has no FlashMLA that loads: {error}. {INSTALL}") from None


class FlashMla(Contender):
    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._decode = load_flashmla(device)

    def preparation(self, case: Case) -> Literal["excluded"] | None:
        return "excluded" if case.kv_dtype else None

    def prepare(self, inputs: Inputs) -> Inputs:
        case = inputs.case
        if case.op != "decode" or not case.latent or (case.head_dim, case.v_dim) not in _WIDTHS:
            raise Unsupported("FlashMLA takes only decode over a latent cache of 576 or 512 columns, with a V of 512")
        if case.page_size != _PAGE_SIZE:
            raise Unsupported(f"FlashMLA takes only pages of {_PAGE_SIZE}")
        if case.window is not None or case.softcap or case.sinks or case.attention_chunk:
            raise Unsupported("FlashMLA's dense decode has no window, softcap, sinks or attention_chunk")
        return _widened(inputs) if case.kv_dtype else inputs

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        call = self.bind_with_lse(operands, settings)
        return lambda: call()[0]

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        """A call without a schedule makes one. vLLM keeps that for a step's other layers, which are what is timed."""
        case, layout = operands.case, operands.layout
        scale = case.head_dim**-0.5 if operands.softmax_scale is None else operands.softmax_scale
        cache = operands.k, case.v_dim, layout["cache_seqlens"], layout["page_table"]
        decode = functools.partial(self._decode, operands.q, *cache, scale, case.causal)
        _, _, schedule, splits = decode(None, None, None)
        return lambda: tuple(decode(schedule, splits, None)[:2])

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "flashmla", ""


def _widened(inputs: Inputs) -> Inputs:
    """With the values of an e4m3 cache in q's type. Each page is scaled as its sequence's."""
    table, descales = inputs.layout["page_table"], inputs.layout["k_descale"]
    counts = torch.tensor([math.ceil(each.kv / _PAGE_SIZE) for each in inputs.lengths], device=table.device)
    is_used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    pages = table[is_used].long()
    if len(pages.unique()) < len(pages):
        raise Unsupported("FlashMLA reads 16 bits, and an e4m3 page that sequences share has a scale for each of them")
    scales = descales.new_ones(len(inputs.k)).index_put_((pages,), descales.expand_as(table)[is_used])
    k = inputs.k.to(inputs.q.dtype).mul_(scales[:, None, None, None])
    layout = {name: x for name, x in inputs.layout.items() if not name.endswith("_descale")}
    return replace(inputs, k=k, v=latent_values(inputs.case, k), layout=layout)
