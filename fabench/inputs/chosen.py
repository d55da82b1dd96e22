"""The keys that each query of a sparse case attends to, in place of a model's indexer.

Every key has a random rank, and a query takes the best of those that it can see. From one query to the next, all but
the share `overlap` of the keys get a new rank. So neighbours have that share in common, and what chance adds.
"""

from functools import lru_cache

import torch
from torch import Tensor

from fabench.inputs.work import Lengths, visible_keys
from fabench.suite import Case

_PRIME = 2**31 - 1
_CHUNK_ELEMENTS = 2**24


def chosen_keys(case: Case, sequence: int, lengths: Lengths, device: torch.device) -> Tensor:
    """Positions in the sequence, `[queries, topk + extra_topk]`, in no order. A row with too few keys ends in -1s."""
    chosen = torch.full((lengths.q, case.chosen_keys), -1, device=device)
    if not (lengths.q and lengths.kv):
        return chosen
    generator = torch.Generator().manual_seed((case.input_seed * _PRIME + sequence) % 2**63)
    offset, stride, phase = torch.randint(1, _PRIME, (lengths.kv, 3), generator=generator).to(device).T
    ends, keys = torch.from_numpy(visible_keys(case, lengths)[1]).to(device), torch.arange(lengths.kv, device=device)
    for rows in torch.arange(lengths.q, device=device).split(max(1, _CHUNK_ELEMENTS // lengths.kv)):
        draws = (rows[:, None] * round((1 - case.overlap) * _PRIME) + phase) // _PRIME  # how many each key has had
        ranks = ((offset + draws * stride) % _PRIME).masked_fill(keys >= ends[rows, None], -1)
        best, places = ranks.topk(min(case.chosen_keys, lengths.kv))
        chosen[rows, : places.shape[1]] = places.masked_fill(best < 0, -1)
    return chosen


@lru_cache(maxsize=2)
def is_chosen(case: Case, sequence: int, lengths: Lengths, device: torch.device) -> Tensor:
    """The same as a mask, `[queries, keys]`."""
    mask = torch.zeros(lengths.q, lengths.kv + 1, dtype=torch.bool, device=device)
    return mask.scatter_(1, chosen_keys(case, sequence, lengths, device) + 1, True)[:, 1:]


def indices_of(case: Case, lengths: list[Lengths], table: Tensor) -> dict[str, Tensor]:
    """Every token's slots in the pages of `table`. The second cache is the same memory from its second page on."""
    assert case.page_size and case.topk
    size, rows = case.page_size, []
    for sequence, each in enumerate(lengths):
        keys = chosen_keys(case, sequence, each, table.device)
        rows.append((table[sequence, keys // size] * size + keys % size).masked_fill(keys < 0, -1).int())
    own, extra = torch.cat(rows).split([case.topk, case.extra_topk], 1)
    more = {"extra_indices": (extra - size).clamp(min=-1).contiguous()} if case.extra_topk else {}
    return {"indices": own.contiguous()} | more
