"""A quick second opinion on every row of a long output, where float64 would take minutes."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fabench.inputs.layout import Inputs
from fabench.inputs.unfused import Unfused

# The math backend would hold every score at once.
_FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_LONG = 1024  # queries; below that unfused attention is as quick


def witness(inputs: Inputs) -> Tensor:
    """The output as `[tokens, heads, dim]`, in the case's dtype."""
    out = inputs.q.new_empty(inputs.starts[-1].q, *inputs.out_shape[-2:])
    for index, rows in enumerate(out.split([lengths.q for lengths in inputs.lengths])):
        rows.copy_(_attend(inputs, index))
    return out


def _attend(inputs: Inputs, index: int) -> Tensor:
    q, k, _ = qkv = inputs.sequence(index)
    causal = inputs.case.causal
    # SDPA has no window or softcap, and aligns its causal mask top-left.
    is_plain = inputs.mask.keys() == {"causal"} and not (inputs.mods or inputs.has_own_mask)
    fits_sdpa = is_plain and (q.shape[1] == k.shape[1] or not causal)
    if q.is_cuda and q.shape[1] >= _LONG and fits_sdpa:
        with suppress(RuntimeError), sdpa_kernel(_FUSED_BACKENDS):
            query, key, value = (x.to(inputs.q.dtype).transpose(1, 2) for x in qkv)
            return scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)
    return Unfused(inputs, index, qkv, dtype=torch.float32).forward()[0].values
