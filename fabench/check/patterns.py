"""The tensors of an edge case. Random inputs average a mask's mistake away, so here one key decides each row.

Every key is a random direction, and a query that lies along one picks that key's value.

| Pattern | A query picks |
|---|---|
| `right-edge`, `left-edge` | The last or first key that it sees; but the hidden one beside that, were it to see it |
| `any-key` | A visible key at random, and most often one at the edge of a tile |
| `huge` | The same, with a logit that overflows any exponential, and that a softcap levels with many others |
| `negative` | All its keys equally, each with a logit that underflows any exponential |

In the first three the winning logit is below 0, so that padding which is not masked wins instead. A sink there weighs
about as much as the winner.
"""

import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fabench.check.cases import EdgeCase
from fabench.inputs.generate import DTYPES
from fabench.inputs.layout import QKV, Inputs, latent_values, lay_out
from fabench.inputs.work import visible_keys

_LEAD = 24.0  # of the picked key's logit over the usual one
_HIDDEN_LEAD = 36.0
_WINNING_LOGIT = -6.0
# The unscaled scores still fit the type, as an unfused kernel needs.
_HUGE_LOGIT = {"fp16": 2048.0, "bf16": 16384.0}
_LARGE_VALUE = {"fp16": 2.0**11, "bf16": 2.0**20}
_TILE = 16


def edge_inputs(edge: EdgeCase, seed: int, device: torch.device) -> Inputs:
    """The same case and seed give the same values on every device."""
    case = edge.case.model_copy(update={"input_seed": seed})
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {edge.case_id}".encode()))
    q, k, v = _values(edge, generator)
    if edge.layout == "nan-in-unused-slots":
        spare = -case.kv_len % (case.page_size or 1)
        k, v = (pad(x, (0, 0, 0, 0, 0, spare)) for x in (k, v))
        for index, lengths in enumerate(edge.lengths):
            k[index, lengths.kv :] = v[index, lengths.kv :] = torch.nan
    q, k, v = (x.to(device, DTYPES[edge.dtype]) for x in (q, k, v))
    inputs = replace(lay_out(case, q, k, v, list(edge.lengths)), softmax_scale=edge.softmax_scale)
    q, k, v = (_strided(x, edge.layout) for x in inputs.qkv)
    if case.latent:
        v = latent_values(case, k)
    if edge.spare_rows:
        spare_rows = torch.randn(edge.spare_rows, *q.shape[1:], generator=generator).to(q)
        q = torch.cat([q, spare_rows if edge.next_lengths else spare_rows * torch.nan])
    sinks, d_out = inputs.sinks, inputs.d_out
    if sinks is not None and edge.pattern in ("right-edge", "left-edge", "any-key"):
        sinks = (_WINNING_LOGIT + 3 * torch.rand(edge.heads, generator=generator) - 1.5).bfloat16().to(sinks)
    if d_out is not None:
        d_out = _strided(torch.randn(d_out.shape, generator=generator).to(d_out), edge.layout)
    return replace(inputs, q=q, k=k, v=v, d_out=d_out, sinks=sinks)


def _values(edge: EdgeCase, generator: torch.Generator) -> QKV:
    case = edge.case
    q = torch.randn(case.batch, case.q_len, case.heads, case.head_dim, generator=generator)
    k, v = torch.randn(2, case.batch, case.kv_len, case.kv_heads, case.head_dim, generator=generator)
    v = v[..., : case.v_dim].contiguous()
    unit = math.sqrt(case.head_dim)  # the score of a logit of 1
    if edge.pattern == "large-values":
        return q, k, (v + 4) * _LARGE_VALUE[edge.dtype]
    if edge.pattern == "negative":
        q, k = torch.zeros_like(q), torch.zeros_like(k)
        q[..., 0], k[..., 0] = 128, -_HUGE_LOGIT[edge.dtype] * unit / 128
    elif edge.pattern != "normal":
        k[..., 0] = 0
        k = normalize(k, dim=-1)
        for index in range(case.batch):
            _aim(edge, index, q[index], k[index].repeat_interleave(case.heads // case.kv_heads, 1), generator)
        lead = _HUGE_LOGIT[edge.dtype] if edge.pattern == "huge" else _LEAD
        q, k = q * math.sqrt(lead * unit), k * math.sqrt(lead * unit)
        if edge.pattern != "huge":
            offset = math.sqrt((_LEAD - _WINNING_LOGIT) * unit)
            q[..., 0], k[..., 0] = offset, -offset
    return q, k, v


def _aim(edge: EdgeCase, index: int, q: Tensor, directions: Tensor, generator: torch.Generator) -> None:
    """Fills one sequence's queries, `[seq, heads, dim]`, from its keys' directions for each query head."""
    rows, (slots, heads, _) = edge.lengths[index].q, directions.shape
    first, end = (torch.from_numpy(x)[:, None].expand(-1, heads) for x in visible_keys(edge.case, edge.lengths[index]))

    def along(keys: Tensor) -> Tensor:
        return directions[keys.clamp(0, slots - 1), torch.arange(heads)] * ((keys >= 0) & (keys < slots))[..., None]

    if edge.pattern == "right-edge":
        q[:rows] = along(end - 1) + along(end) * _HIDDEN_LEAD / _LEAD
    elif edge.pattern == "left-edge":
        q[:rows] = along(first) + along(first - 1) * _HIDDEN_LEAD / _LEAD
    else:
        keys = first + ((end - first) * torch.rand(first.shape, generator=generator)).long()
        choice = torch.randint(4, first.shape, generator=generator)
        keys = torch.where(choice < 2, keys // _TILE * _TILE - choice, keys)
        q[:rows] = along(keys.clamp(first, end - 1))


def _strided(x: Tensor, layout: str) -> Tensor:
    """The same values elsewhere in memory. Rows stay aligned to 16 bytes, as in any slice of a model's tensors."""
    if layout == "heads-first":
        return x.transpose(-3, -2).contiguous().transpose(-3, -2)
    if layout == "sliced" and x.ndim == 3:
        return pad(x, (8, 8, 1, 1), value=torch.nan)[:, 1:-1, 8:-8]
    if layout == "sliced":
        return pad(x, (8, 8, 1, 1, 3, 70), value=torch.nan)[:, 3:-70, 1:-1, 8:-8]
    return x
