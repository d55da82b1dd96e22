"""The tensors of an edge case. Random inputs average a mask's mistake away, so here one key decides each row.

Every key is a random direction, and a query that lies along one picks that key's value.

| Pattern | A query picks |
|---|---|
| `right-edge`, `left-edge` | The last or first key that it sees; but the hidden one beside that, were it to see it |
| `edges` | One or the other, by turns |
| `any-key` | A visible key at random, and most often one at the edge of a tile |
| `huge` | The same, with a logit that overflows any exponential, and that a softcap levels with many others |
| `negative` | All its keys equally, each with a logit that underflows any exponential |
| `tame` | Nothing: small values, and no NaN anywhere, which no kernel has a reason to refuse |

Under a mask of the user's, or among chosen keys, the edges are theirs. In the first four patterns the winning logit is
below 0, so that padding which is not masked wins instead. A sink there weighs about as much as the winner.
"""

import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fabench.check.cases import EdgeCase
from fabench.inputs.e4m3 import movable
from fabench.inputs.generate import DTYPES
from fabench.inputs.layout import QKV, Inputs, latent_values, lay_out
from fabench.inputs.mods import Mods
from fabench.inputs.visibility import Visibility

_DECIDING = ("right-edge", "left-edge", "edges", "any-key")
_LEAD = 24.0  # of the picked key's logit over the usual one
_HIDDEN_LEAD = 36.0
_WINNING_LOGIT = -6.0
# The unscaled scores still fit the type, as an unfused kernel needs.
_HUGE_LOGIT = {"fp16": 2048.0, "bf16": 16384.0}
_LARGE_VALUE = {"fp16": 2.0**11, "bf16": 2.0**20}
_TILE = 16
_E4M3_NAN = 0x7F


def edge_inputs(edge: EdgeCase, seed: int, device: torch.device, mods: Mods) -> Inputs:
    """The same case and seed give the same values on every device."""
    return laid_out(edge, dense_values(edge, seed, device, mods), seed, mods)


def dense_values(edge: EdgeCase, seed: int, device: torch.device, mods: Mods) -> QKV:
    """As `[batch, seq, heads, dim]`, with every sequence as long as the longest."""
    case, generator = edge.case(), _generator(edge, seed)
    q = torch.randn(case.batch, case.q_len, case.heads, case.head_dim, generator=generator)
    k, v = torch.randn(2, case.batch, case.kv_len, case.kv_heads, case.head_dim, generator=generator)
    v = v[..., : case.v_dim].contiguous()
    for index, keys in enumerate(edge.shared_keys):
        k[index, :keys], v[index, :keys] = k[0, :keys], v[0, :keys]
    unit = 1 / (edge.softmax_scale or case.head_dim**-0.5)  # the score of a logit of 1
    if edge.pattern == "large-values":
        v = (v + 4) * _LARGE_VALUE[edge.dtype]
    elif edge.pattern == "tame":
        q, k, v = q / 8, k / 8, v / 8
    elif edge.pattern == "negative":
        q, k = torch.zeros_like(q), torch.zeros_like(k)
        q[..., 0], k[..., 0] = 128, -_HUGE_LOGIT[edge.dtype] * unit / 128
    elif edge.pattern != "normal":
        k[..., 0] = 0
        k = normalize(k, dim=-1)
        masks = without_values(edge, device, mods, seed)
        for index, lengths in enumerate(edge.lengths):
            q[index, : lengths.q] = _aimed(edge, masks, index, k[index], generator)
        lead = _HUGE_LOGIT[edge.dtype] if edge.pattern == "huge" else _LEAD
        q, k = q * math.sqrt(lead * unit), k * math.sqrt(lead * unit)
        if edge.pattern != "huge":
            offset = math.sqrt((_LEAD - _WINNING_LOGIT) * unit)
            own = 2.0 ** round(math.log2(offset)) if edge.operation.sparse else offset  # exact in a format of bytes
            q[..., 0], k[..., 0] = offset * (offset / own), -own
    q, k, v = (x.to(device, DTYPES[edge.dtype]) for x in (q, k, v))
    return q, k, v


def laid_out(edge: EdgeCase, values: QKV, seed: int, mods: Mods) -> Inputs:
    case, generator, (q, k, v) = edge.case(seed), _generator(edge, seed + 1), values
    unused = 0.0 if edge.pattern == "tame" else torch.nan
    if edge.nan_in_unused_slots:
        spare = -case.kv_len % (case.page_size or 1)
        k, v = (pad(x, (0, 0, 0, 0, 0, spare)).clone() for x in (k, v))
        for index, lengths in enumerate(edge.lengths):
            k[index, lengths.kv :] = v[index, lengths.kv :] = unused
            if case.operation.sparse:
                own = k[index, : lengths.kv]
                own.copy_(without_values(edge, k.device, mods, seed).without_unchosen(own, index, unused))
    inputs = replace(lay_out(case, q, k, v, list(edge.lengths)), softmax_scale=edge.softmax_scale, mods=mods)
    _share_pages(edge, inputs)
    (q, k, v), sinks, d_out = inputs.qkv, inputs.sinks, inputs.d_out
    if edge.spare_rows:
        spare_rows = torch.randn(edge.spare_rows, *q.shape[1:], generator=generator).to(q)
        q = torch.cat([q, spare_rows if edge.next_lengths else spare_rows * unused])
    if edge.layout != "contiguous" and case.kv_layout == "interleaved":
        both = _strided(torch.cat([movable(k), movable(v)], -1).view(k.dtype), edge.layout, unused)
        k, v = both.split([k.shape[-1], v.shape[-1]], -1)
    else:
        k, v = (_strided(x, edge.layout, unused) for x in (k, v))
    if sinks is not None and edge.pattern in _DECIDING:
        sinks = (_WINNING_LOGIT + 3 * torch.rand(edge.heads, generator=generator) - 1.5).bfloat16().to(sinks)
    if d_out is not None:
        d_out = _strided(torch.randn(d_out.shape, generator=generator).to(d_out), edge.layout, unused)
    v = latent_values(case, k) if case.latent else v
    return replace(inputs, q=_strided(q, edge.layout, unused), k=k, v=v, d_out=d_out, sinks=sinks)


def without_values(edge: EdgeCase, device: torch.device, mods: Mods, seed: int = 0) -> Inputs:
    """Enough to tell which keys a query sees."""
    empty = torch.empty(0, device=device)
    return Inputs(edge.case(seed), list(edge.lengths), empty, empty, empty, mods=mods)


def _generator(edge: EdgeCase, seed: int) -> torch.Generator:
    """Whichever feature a case is listed under, it has the same values."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {edge.case_id.rpartition('/')[2]}".encode()))


def _aimed(edge: EdgeCase, masks: Inputs, index: int, directions: Tensor, generator: torch.Generator) -> Tensor:
    """One sequence's queries, `[seq, heads, dim]`, from the directions of its keys."""
    visibility, slots, heads = Visibility(masks, index), len(directions), torch.arange(edge.heads)
    first, end = (torch.from_numpy(x)[:, None].expand(-1, edge.heads) for x in (visibility.first, visibility.end))
    draws, device = torch.rand(first.shape, generator=generator), masks.q.device

    def along(keys: Tensor) -> Tensor:
        found = directions[keys.clamp(0, slots - 1), heads // (edge.heads // edge.kv_heads)]
        return found * ((keys >= 0) & (keys < slots))[..., None]

    by_turns = (torch.arange(len(first))[:, None] + heads) % 2 == 0
    is_right = by_turns if edge.pattern == "edges" else torch.tensor(edge.pattern == "right-edge")
    picked, hidden = torch.where(is_right, end - 1, first), torch.where(is_right, end, first - 1)
    if masks.has_own_mask:
        picked, hidden = (x.cpu() for x in visibility.edges(draws.to(device)))
    if edge.pattern in ("any-key", "huge"):
        keys, choice = first + ((end - first) * draws).long(), torch.randint(4, first.shape, generator=generator)
        keys = torch.where(choice < 2, keys // _TILE * _TILE - choice, keys).clamp(first, end - 1)
        seen = visibility.sees(keys.to(device)).cpu() | (not masks.has_own_mask)
        picked, hidden = torch.where(seen, keys, picked), torch.where(seen | (edge.pattern == "huge"), -1, keys)
    return along(picked) + along(hidden) * _HIDDEN_LEAD / _LEAD


def _share_pages(edge: EdgeCase, inputs: Inputs) -> None:
    """The pages that a sequence gives up get other values, so that reading them shows."""
    for index, keys in enumerate(edge.shared_keys):
        if keys and edge.page_size:
            table, pages = inputs.layout["page_table"], slice(keys // edge.page_size)
            for pool in (inputs.k, inputs.v):
                movable(pool)[table[index, pages].long()] = 0
            table[index, pages] = table[0, pages]


def _strided(x: Tensor, layout: str, unused: float) -> Tensor:
    """The same values elsewhere in memory. Rows stay aligned to 16 bytes, as in any slice of a model's tensors."""
    if layout == "heads-first":
        return movable(x).transpose(-3, -2).contiguous().transpose(-3, -2).view(x.dtype)
    if layout == "sliced":
        side, rows = 16 // x.element_size(), (0, 0) if x.ndim == 3 else (3, 70)
        filler = _E4M3_NAN if x.element_size() == 1 and unused else unused
        wider = pad(movable(x), (side, side, 1, 1, *rows), value=filler).view(x.dtype)
        return wider.narrow(-3, rows[0], x.shape[-3])[..., 1:-1, side:-side]
    return x
