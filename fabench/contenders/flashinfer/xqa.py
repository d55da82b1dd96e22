"""XQA, the decode kernels of TensorRT-LLM that FlashInfer ships. They need no plan, and check few of their limits."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fabench.contenders.flashinfer.backend import Backend, first_needed, pages_of, table_of
from fabench.inputs.layout import Inputs
from fabench.measure.replay import Call
from fabench.refusals import Unsupported
from fabench.suite import Case

_PAGE_SIZES = (16, 32, 64, 128)
_WIDEST, _WIDEST_WITH_DRAFTS = 512, 256
_LONGEST_DRAFT = 32  # a row of its mask is then one word
_ROWS, _ROWS_IF_WIDE, _FP8_ROWS = 32, 16, 64  # of a tile, each a head of a token


class Xqa(Backend):
    """The kernel that multiplies in 16 bits."""

    def lack(self, case: Case) -> str | None:
        is_fp8 = case.kv_dtype and _has_fp8_kernel(case)
        return self._shared_lack(case) or ("this e4m3 cache with q in 16 bits; see flashinfer-fp8" if is_fp8 else None)

    def bind(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        case, layout, q = operands.case, operands.layout, operands.q
        k, v = pages_of(operands, max(_PAGE_SIZES))
        # It is given only K's strides, and counts them in heads.
        if k.stride() != v.stride() or any(stride % case.head_dim for stride in k.stride()[:-1]):
            raise Unsupported("XQA needs K and V with the same strides, in whole heads")
        if k.shape[1] not in _PAGE_SIZES:
            raise Unsupported(f"XQA cannot read this cache as pages of {_PAGE_SIZES}")
        # It multiplies the logits by `q_scale * kv_scale / sqrt(head_dim)`, and the output by `kv_scale`.
        k_scale, v_scale = layout.get("k_scale", 1.0), layout.get("v_scale", 1.0)
        attend = partial(
            self._library.module.xqa,
            k_cache=k,
            v_cache=v,
            page_table=table_of(operands, k),
            seq_lens=layout["cache_seqlens"].view(torch.uint32)[:, None],
            workspace_buffer=self._library.workspace,
            # At most one for each row. A call needs zeros in them, and leaves zeros.
            semaphores=torch.zeros(case.batch * case.q_len * case.heads, dtype=torch.int32, device=q.device).view(
                torch.uint32
            ),
            num_kv_heads=case.kv_heads,
            page_size=k.shape[1],
            sinks=None if operands.sinks is None else operands.sinks.view(case.kv_heads, -1),
            q_scale=operands.scale * math.sqrt(case.head_dim) * k_scale / v_scale,
            kv_scale=v_scale,
            sliding_win_size=case.window_size[0] + 1,
            **_drafts(operands),
        )
        shape = _query_shape(operands)

        def call() -> Tensor:
            out = q.new_empty(shape)
            attend(q=q.contiguous().view(shape), output=out)
            return out

        return call

    def bind_with_lse(self, operands: Inputs, plan: dict[str, Any]) -> Call:
        raise Unsupported("XQA returns no LSE")

    def _shared_lack(self, case: Case) -> str | None:
        group, is_wide = case.heads // case.kv_heads, case.head_dim > _WIDEST_WITH_DRAFTS
        page_size = case.page_size or math.gcd(case.kv_len, max(_PAGE_SIZES))
        lacks = {
            "a case without a cache": not case.operation.cached,
            "a GPU other than Hopper": not self._library.is_hopper,
            f"a head_dim of {case.head_dim}": case.head_dim % 16 or case.head_dim > _WIDEST,
            f"a head_dim_v of {case.v_dim}": case.v_dim != case.head_dim,
            "softcap": case.softcap,
            f"{group} heads for each KV head": group > (_ROWS_IF_WIDE if is_wide else _ROWS),
            f"{case.q_len} queries a sequence": case.q_len > (1 if is_wide else _LONGEST_DRAFT),
            "drafts that are not causal": case.q_len > 1 and not case.causal,
            f"pages of {page_size}": page_size not in _PAGE_SIZES,
            # It picks a row's sink as if every tile began with a token's first head.
            "sinks with these drafts": case.sinks and case.q_len * group > _ROWS and _ROWS % group,
        }
        return first_needed(lacks)


class XqaFp8(Xqa):
    """The kernel that multiplies in e4m3. It takes every case as one with an e4m3 cache."""

    def lack(self, case: Case) -> str | None:
        lacks = {
            "this case with q in e4m3; see flashinfer": not _has_fp8_kernel(case),
            "drafts whose heads fill no whole tile": case.q_len > 1 and _FP8_ROWS % (case.heads // case.kv_heads),
        }
        return self._shared_lack(case) or first_needed(lacks)


def _has_fp8_kernel(case: Case) -> bool:
    """Whether `xqa` runs that over an e4m3 cache. Its caller has no say."""
    rows = case.q_len * case.heads // case.kv_heads
    takes_drafts = rows > _ROWS and not (case.sinks or case.window is not None or case.operation.mixed)
    return case.head_dim <= _WIDEST_WITH_DRAFTS and (case.q_len == 1 or takes_drafts)


def _query_shape(operands: Inputs) -> tuple[int, ...]:
    """The drafts of a step stay packed. Other queries get a dimension for the beams of a search."""
    case, shape = operands.case, operands.q.shape
    if case.q_len == 1:
        return case.batch, 1, *shape[-2:]
    return shape if case.operation.mixed else (case.batch, 1, *shape[1:])


def _drafts(operands: Inputs) -> dict[str, Any]:
    """Each query's row of the mask has a bit for every token of the draft that it sees."""
    case = operands.case
    if case.q_len == 1:
        return {}
    words = [[2 ** (row + 1) - 1] for each in operands.lengths for row in range(each.q)]
    mask = torch.tensor(words, dtype=torch.uint32).view(torch.uint16).to(operands.q.device)
    if case.operation.mixed:
        return {"q_seq_len": case.q_len, "mask": mask, "q_cu_seq_lens": operands.layout["cu_seqlens_q"]}
    return {"q_seq_len": case.q_len, "mask": mask.view(case.batch, case.q_len, -1)}
