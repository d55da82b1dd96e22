"""A quick second opinion on every row of a long output, where float64 would take minutes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fabench.inputs.layout import QKV, Inputs
from fused_mqa import reference

# The math backend would hold every score at once.
_FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_LONG = 1024  # queries; below that the reference is as quick


def witness(inputs: Inputs, sequence: Callable[[int], QKV | None]) -> Tensor:
    """Attention over each `sequence`, as `[tokens, heads, dim]` in the case's dtype."""
    out = inputs.q.new_empty(inputs.starts[-1].q, *inputs.out_shape[-2:])
    for index, rows in enumerate(out.split([lengths.q for lengths in inputs.lengths])):
        operands = sequence(index)
        assert operands is not None
        rows.copy_(_attend(*operands, out.dtype, inputs.mask)[0])
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, mask: dict[str, Any]) -> Tensor:
    # SDPA has no window or softcap, and aligns its causal mask top-left.
    fits_sdpa = mask.keys() == {"causal"} and (q.shape[1] == k.shape[1] or not mask["causal"])
    if q.is_cuda and q.shape[1] >= _LONG and fits_sdpa:
        with suppress(RuntimeError), sdpa_kernel(_FUSED_BACKENDS):
            query, key, value = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
            out = scaled_dot_product_attention(query, key, value, is_causal=mask["causal"], enable_gqa=True)
            return out.transpose(1, 2)
    return reference.attention(q, k, v, **mask)
