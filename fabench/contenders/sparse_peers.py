"""FlashMLA and vLLM's FA3 over chosen keys, called as vLLM's back ends call them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fabench.contenders.base import Contender, Settings
from fabench.contenders.flashmla import load_flashmla
from fabench.contenders.sparse import InBytes
from fabench.contenders.vllm_fa3 import VllmFa3
from fabench.inputs.layout import Inputs, latent_values
from fabench.inputs.work import sequence_lengths
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.suite import Case, KernelSpec

_HEADS = 64  # FlashMLA takes so many, or twice as many


class FlashMlaSparse(Contender):
    """Its prefill kernel, which reads 16 bits. The heads and the indices are padded before the timed call."""

    takes_chosen_keys = True
    _operator, _block = "sparse_prefill_fwd", 128

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._attend = load_flashmla(device, self._operator)

    def prepare(self, inputs: Inputs) -> Inputs:
        case = inputs.case
        if case.dtype != "bf16" or case.head_dim not in (512, 576) or case.v_dim != 512 or case.heads > 2 * _HEADS:
            raise Unsupported("FlashMLA takes only bf16, 576 or 512 columns with a V of 512, and up to 128 heads")
        if not isinstance(self, InBytes) and (case.extra_topk or not inputs.k.is_contiguous()):
            raise Unsupported("FlashMLA reads one contiguous cache in 16 bits; flashmla-fp8 takes a second")
        lists = {name: x for name, x in inputs.layout.items() if name.endswith("indices")}
        lists = {name: pad(x, (0, -x.shape[1] % self._block), value=-1) for name, x in lists.items()}
        spare = -case.heads % _HEADS
        sinks = None if inputs.sinks is None else pad(inputs.sinks, (0, spare))
        return replace(
            inputs, q=pad(inputs.q, (0, 0, 0, spare)).contiguous(), sinks=sinks, layout=inputs.layout | lists
        )

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        call, heads = self._call(operands), operands.case.heads
        return lambda: call()[0][:, :heads]

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        if operands.sinks is not None:
            raise Unsupported("FlashMLA's LSE leaves the sinks out")
        call, heads = self._call(operands), operands.case.heads

        def both() -> tuple[Tensor, Tensor]:
            out, lse = call()
            return out[:, :heads], lse.flatten(0, -2)[:, :heads].T

        return both

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "flashmla", f"heads={operands.q.shape[1]}"

    def _call(self, x: Inputs) -> Call:
        """It returns the output and the LSE, tokens first."""
        arguments = x.q, x.k.flatten(0, 1), x.layout["indices"][:, None], x.scale, x.case.v_dim, x.sinks, None, None
        return lambda: self._attend(*arguments)[::2]


class FlashMlaSparseBytes(InBytes, FlashMlaSparse):
    """Its decode kernel. A first call makes the schedule, which vLLM keeps for a step's other layers."""

    _operator, _block = "sparse_decode_fwd", 64

    def prepare(self, inputs: Inputs) -> Inputs:
        if not inputs.case.operation.sparse:
            raise Unsupported("FlashMLA reads a cache of bytes only for chosen keys")
        if inputs.case.extra_topk and inputs.case.head_dim != 512:
            raise Unsupported("FlashMLA takes a second cache only at 512 columns")
        return super().prepare(inputs)

    def _call(self, x: Inputs) -> Call:
        """A sequence's tokens are one entry of its batch."""
        entries = x.case.batch if len({each.q for each in x.lengths}) == 1 else len(x.q)
        q, indices, extra = (
            None if each is None else each.unflatten(0, (entries, -1))
            for each in (x.q, x.layout["indices"], x.layout.get("extra_indices"))
        )
        decode = partial(self._attend, q, x.k, indices, None, x.sinks)
        others = x.keywords.get("extra_cache"), extra, None, x.case.v_dim, x.scale, None
        _, _, schedule, splits = decode(None, None, *others)

        def call() -> tuple[Tensor, Tensor]:
            out, lse, _, _ = decode(schedule, splits, *others)
            return out.flatten(0, 1), lse.mT

        return call


class VllmFa3Sparse(VllmFa3):
    """Each token is a sequence of dense decode, whose page table is its indices, over pages of one key."""

    takes_chosen_keys = True
    reads_unused_slots = ""  # it reads only the slots that are listed

    def prepare(self, inputs: Inputs) -> Inputs:
        case, indices = inputs.case, inputs.layout["indices"]
        if case.extra_topk or (case.head_dim, case.v_dim) != (576, 512) or not inputs.k.is_contiguous():
            raise Unsupported("FA3 takes chosen keys only from one contiguous cache of 576 columns, with a V of 512")
        k = inputs.k.flatten(0, 1)[:, None]
        layout = {"cache_seqlens": (indices >= 0).sum(1, dtype=torch.int32), "page_table": indices}
        dense = _as_decode(case).model_copy(update={"batch": len(indices)})
        return super().prepare(replace(inputs, case=dense, k=k, v=latent_values(case, k), layout=layout))

    def candidates(self, case: Case) -> list[Settings]:
        return super().candidates(_as_decode(case))


def _as_decode(case: Case) -> Case:
    tokens = sum(each.q for each in sequence_lengths(case))
    lengths = {"batch": tokens, "q_len": 1, "kv_len": case.topk, "ragged": False, "requests": ()}
    return case.model_copy(update={"op": "decode", "page_size": 1, "topk": None, "causal": True, **lengths})
