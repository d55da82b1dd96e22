"""Attention over all keys, from attention over disjoint sets of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_mqa.call.checks import check_tensor


def merge_attention(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The output and the LSE over all the parts' keys together. It is differentiable.

    Each output is `[batch, seq, heads, dim]` with an LSE of `[batch, heads, seq]`, or packed, without the batch. A row
    that saw no key in a part has an infinite LSE there, and what the part's output holds is ignored. Sinks belong in
    one part only.
    """
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(f"outs and lses need the same number of parts, at least 1, not {len(outs)} and {len(lses)}")
    first = check_tensor("each of outs", outs[0])
    if first.ndim not in (3, 4):
        raise ValueError(f"an output is [batch, seq, heads, dim] or [tokens, heads, dim], not {list(first.shape)}")
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for name, parts, shape in (("outs", outs, first.shape), ("lses", lses, lse_shape)):
        for index, x in enumerate(parts):
            if check_tensor(f"{name}[{index}]", x, first.device).shape != shape:
                raise ValueError(f"{name}[{index}] must have shape {list(shape)}, not {list(x.shape)}")

    logits = torch.stack(list(lses)).to(torch.promote_types(first.dtype, torch.float32))
    saw_none = logits.isinf()  # FA3 gives such a row +inf
    is_empty = saw_none.all(0)
    logits = logits.masked_fill(saw_none, -torch.inf).masked_fill(is_empty, 0)
    values = torch.stack(list(outs)).masked_fill(saw_none.mT[..., None], 0)
    out = (logits.softmax(0).mT[..., None] * values).sum(0)
    return out.to(first.dtype), logits.logsumexp(0).masked_fill(is_empty, -torch.inf)
