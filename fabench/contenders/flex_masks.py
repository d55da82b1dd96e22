"""A case's masks and scores as FlexAttention takes them. A packed batch is one long sequence there."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

from fabench.inputs.layout import Inputs, is_packed
from fabench.inputs.work import visible_keys
from fabench.suite import Case

_BLOCK = 128


def score_mod(operands: Inputs) -> Callable[..., Tensor] | None:
    softcap, own, local = operands.case.softcap, operands.bound_mods().get("score_mod"), _local_indices(operands)

    def scored(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return own(score, *local(batch, head, row, key)) if own else score

    return scored if softcap or own else None


def block_mask(operands: Inputs) -> BlockMask | None:
    """From each row's range of keys. `create_block_mask` would test every pair of a query and a key."""
    case, device, keys = operands.case, operands.q.device, operands.k.shape[-3]
    is_uniform = not case.ragged and len(set(operands.lengths)) == 1
    spans = [np.stack(visible_keys(case, each)) for each in operands.lengths[: 1 if is_uniform else None]]
    if is_packed(case):
        spans = [np.concatenate([span + start.kv for span, start in zip(spans, operands.starts, strict=False)], 1)]
    first, end = torch.from_numpy(np.stack(spans, 1)).int()  # each [batch or 1, rows]
    # Without a mask all keys are one block, which flex's decode kernel cannot split among the SMs.
    if (first == 0).all() and (end == keys).all() and not (case.operation.cached or operands.mods.mask):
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
    if operands.mods.mask:
        sees = _with_own_mask(operands, sees)
        seen, whole = _tested_blocks(operands, sees, seen)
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


def _with_own_mask(operands: Inputs, in_range: Callable[..., Tensor]) -> Callable[..., Tensor]:
    own, local = operands.bound_mods()["mask_mod"], _local_indices(operands)

    def sees(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return in_range(batch, head, row, key) & own(*local(batch, head, row, key))

    return sees


def _tested_blocks(operands: Inputs, sees: Callable[..., Tensor], in_range: Tensor) -> tuple[Tensor, Tensor]:
    """Which blocks some pair is seen in, and which all: of those `in_range`, a row of blocks at a time."""
    device, rows, keys = operands.q.device, operands.q.shape[-3], operands.k.shape[-3]
    batches = 1 if is_packed(operands.case) else operands.case.batch
    heads = torch.arange(operands.case.heads, device=device)[:, None, None]
    found = []
    for batch, own in enumerate(in_range[:, 0].expand(batches, -1, -1)):
        for number, columns in enumerate(own):
            listed = columns.nonzero().flatten().tolist() or [0]
            first, end = listed[0], listed[-1] + 1
            row = torch.arange(number * _BLOCK, min(rows, (number + 1) * _BLOCK), device=device)[None, :, None]
            key = torch.arange(first * _BLOCK, min(keys, end * _BLOCK), device=device)[None, None]
            visible = sees(torch.full_like(heads[:1], batch), heads, row, key)
            visible = pad(visible, (0, -key.shape[2] % _BLOCK)).unflatten(2, (-1, _BLOCK))
            found.append(pad(torch.stack([visible.any((1, 3)), visible.all((1, 3))]), (first, len(columns) - end)))
    seen, whole = torch.stack(found, 1).unflatten(1, (batches, -1)).transpose(2, 3)
    return seen, whole


def _local_indices(operands: Inputs) -> Callable[..., tuple[Tensor, ...]]:
    """From FlexAttention's indices to those of a sequence. A key of another sequence becomes the nearest of its own."""
    if not (operands.mods and operands.case.ragged):
        return lambda *indices: indices
    device, packed = operands.q.device, is_packed(operands.case)
    queries, keys = torch.tensor(operands.lengths, device=device).T
    first_rows, first_keys = torch.tensor(operands.starts, device=device).T.contiguous()
    owners, last_keys = torch.repeat_interleave(queries), (keys - 1).clamp(min=0)

    def local(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        if packed:
            batch = owners[row]
            row, key = row - first_rows[batch], (key - first_keys[batch]).clamp(min=0)
        return batch, head, row, torch.minimum(key, last_keys[batch])

    return local
