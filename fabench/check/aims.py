"""Inputs on which one key decides each row, planted in the tensors of a timed call to test its mask.

On random inputs one key among thousands hardly moves the output, so a wrong mask passes any tolerance. Here each key is
a direction, and each query of each head points at one key. If it sees that key, its row is that key's value, and
otherwise it is not. The two differ by far more than any precision's error, and telling them apart takes linear time.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fabench.check.accuracy import suspects_by_head
from fabench.check.outputs import malformed, row_errors, row_norms
from fabench.inputs.e4m3 import movable
from fabench.inputs.layout import Inputs, is_packed
from fabench.inputs.unfused import Unfused
from fabench.inputs.visibility import Visibility

# Where a query points, as a place and a distance from it. `end` is one past the last key that `causal` and the window
# leave it, and `inside` and `outside` are the two sides of an edge of the case's own mask.
_AIMS = (
    *(("end", -1), ("end", 0), ("first", 0), ("first", -1), ("tile", 0), ("any", 0), ("inside", 0), ("outside", 0)),
    *(("end", distance) for distance in (-2, -3, -4, -5, -6, -7, -8, 1, 2)),
    *(("length", 0), ("newest", 0), ("tile", -1)),
)
_AIMS_OF_ONE_QUERY = 8  # the others are for what lies between the queries of a draft
_ROWS_THAT_SHARE_AIMS = 16
_LOGIT = 64.0
# A softcap levels large logits. Under one, a channel that all keys share lowers every logit, the largest to this.
_CAPPED_LOGIT = 8.0
_TILE = 16
_CODE_SIZE = 32  # of the entries of an e4m3 cache
_CHUNK_ELEMENTS = 2**26
# Errors relative to the value of the key that is aimed at. Another key's value is off by about 1.4.
_DECIDED, _TAKEN, _WRONG, _ELSEWHERE = 0.01, 0.4, 0.5, 0.8
_MOST_SUSPECTS = 2048  # a score function that outweighs far keys makes many, and float64 clears them


class _Round(NamedTuple):
    """Each is `[tokens, heads]`."""

    keys: Tensor  # counted from the sequence's first
    visible: Tensor
    sequences: Tensor
    slots: Tensor  # in K's leading dimensions, flattened


class Aims:
    """The same for every kernel of a case. It takes several `rounds` where there are few queries and heads."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        several = [lengths.q for lengths in inputs.lengths if lengths.q > 1]
        rows = max(1, min(several, default=1) // _ROWS_THAT_SHARE_AIMS)
        self._count = len(_AIMS) if several else _AIMS_OF_ONE_QUERY
        self.rounds = math.ceil(self._count / (inputs.case.heads * rows))
        self._lowers = bool(inputs.case.softcap) and inputs.sinks is None  # a sink would then outweigh every key
        self._chosen: dict[int, _Round] = {}

    @contextmanager
    def planted(self) -> Iterator[None]:
        """Replaces K and V in place, and at the end puts Q, K and V back."""
        inputs = self._inputs
        saved = [(x, x.clone()) for x in map(movable, inputs.qkv[: 2 if inputs.case.latent else 3])]
        generator = torch.Generator(inputs.q.device).manual_seed(inputs.case.input_seed)
        try:
            for x in inputs.qkv[1 : 2 if inputs.case.latent else 3]:
                size = math.sqrt(x.shape[-1]) * (_CODE_SIZE if x.element_size() == 1 else 1)
                for chunk in _chunks(x.data.flatten(0, -3)):
                    drawn = torch.randn(chunk.shape, generator=generator, device=x.device)
                    if self._lowers and x is inputs.k:
                        drawn[..., -1] = row_norms(drawn[..., :-1])
                    chunk.copy_(normalize(drawn, dim=-1, out=drawn).mul_(size))
            yield
        finally:
            for x, values in saved:
                x.data.copy_(values)

    def aim(self, number: int) -> None:
        """Writes the queries of one round."""
        inputs = self._inputs
        if number not in self._chosen:
            self._chosen[number] = self._choose(number)
        queries = inputs.q.data.flatten(0, -3)
        for tokens, keys in self._aimed_at("k", self._chosen[number]):
            own = keys[..., : -1 if self._lowers else None]
            own *= _LOGIT / row_norms(own)[..., None].square()
            if self._lowers:
                keys[..., -1] = (_CAPPED_LOGIT - _LOGIT) / keys[..., -1]
            queries[tokens] = keys / inputs.scale

    def fault(self, number: int, out: Any, tolerance: float | None) -> str | None:
        """`tolerance` is the suite's own, which may be wider than a wrong key."""
        inputs, chosen = self._inputs, self._chosen[number]
        if fault := malformed(out, inputs.like_out):
            return fault
        rows, wrong = out.reshape(-1, *out.shape[-2:]), max(_WRONG, tolerance or 0)
        errors = torch.cat([row_errors(rows[tokens], values) for tokens, values in self._aimed_at("v", chosen)])
        suspects = torch.where(chosen.visible, errors > wrong, errors < _TAKEN).nonzero()
        some = torch.randperm(len(suspects), generator=torch.Generator().manual_seed(0))[:_MOST_SUSPECTS]
        for sequence, by_head in suspects_by_head(inputs, *suspects[some.sort().values.to(out.device)].T):
            qkv = inputs.sequence(sequence)
            for head, own in by_head:
                tokens = torch.from_numpy(inputs.starts[sequence].q + own).to(out.device)
                exact = Unfused(inputs, sequence, qkv, own, head).forward()[0].values[:, 0]
                values = self._gather("v", chosen, tokens)[:, head]
                away, visible = row_errors(exact, values), chosen.visible[tokens, head]
                decided = torch.where(visible, away < _DECIDED, away > _ELSEWHERE)
                found = tokens[decided & (row_norms(rows[tokens, head] - exact) > wrong * row_norms(values))]
                if len(found):
                    return self._accusation(chosen, int(found[0]), head)
        return None

    def _accusation(self, chosen: _Round, token: int, head: int) -> str:
        place, key = self._inputs.place(token, head), int(chosen.keys[token, head])
        if chosen.visible[token, head]:
            return f"{place} misses key {key}, which the case's mask lets it see"
        return f"{place} sees key {key}, which the case's mask hides"

    def _choose(self, number: int) -> _Round:
        inputs, device, heads = self._inputs, self._inputs.q.device, self._inputs.case.heads
        generator = torch.Generator(device).manual_seed(inputs.case.input_seed + number)
        names = list(dict.fromkeys(name for name, _ in _AIMS))
        table = torch.tensor([(names.index(name), distance) for name, distance in _AIMS], device=device)
        parts = []
        for index, lengths in enumerate(inputs.lengths):
            visibility = Visibility(inputs, index)
            first, end = (torch.from_numpy(x).to(device)[:, None] for x in (visibility.first, visibility.end))
            draws = torch.rand(lengths.q, heads, generator=generator, device=device)
            anywhere, among_seen = (draws * lengths.kv).long(), first + (draws * (end - first)).long()
            inside, outside = visibility.edges(draws) if inputs.has_own_mask else (among_seen, anywhere)
            places = {"end": end, "first": first, "tile": among_seen // _TILE * _TILE, "any": anywhere}
            places |= {"inside": inside, "outside": outside, "length": torch.full_like(end, lengths.kv)}
            places["newest"] = lengths.kv - 1 - (draws * lengths.q).long()
            turns = torch.arange(lengths.q, device=device)[:, None] + torch.arange(heads, device=device)
            place, distance = table[(turns + number * heads + index) % self._count].unbind(-1)
            options = torch.stack([places[name].expand_as(draws) for name in names], -1)
            keys, slots = self._slots(index, options.gather(-1, place[..., None])[..., 0] + distance)
            parts.append((keys, visibility.sees(keys), torch.full_like(keys, index), slots))
        return _Round(*map(torch.cat, zip(*parts, strict=True)))

    def _slots(self, sequence: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest keys that have a place in memory, even an unused or another sequence's; and those places."""
        inputs = self._inputs
        if is_packed(inputs.case):
            start = inputs.starts[sequence].kv
            slots = (start + keys).clamp(0, len(inputs.k) - 1)
            return slots - start, slots
        size, table = inputs.k.shape[1], inputs.layout.get("page_table")
        keys = keys.clamp(0, size * (1 if table is None else table.shape[1]) - 1)
        return keys, size * (sequence if table is None else table[sequence, keys // size].long()) + keys % size

    def _aimed_at(self, name: str, chosen: _Round) -> Iterator[tuple[slice, Tensor]]:
        """The key or the value that each query is aimed at, a few tokens at a time."""
        chunk_size = max(1, _CHUNK_ELEMENTS // (self._inputs.case.heads * self._inputs.case.head_dim))
        for start in range(0, len(chosen.keys), chunk_size):
            yield slice(start, start + chunk_size), self._gather(name, chosen, slice(start, start + chunk_size))

    def _gather(self, name: str, chosen: _Round, tokens: slice | Tensor) -> Tensor:
        inputs, x = self._inputs, getattr(self._inputs, name)
        owners = torch.arange(inputs.case.heads, device=x.device) // (inputs.case.heads // inputs.case.kv_heads)
        found = movable(x).flatten(0, -3)[chosen.slots[tokens], owners].view(x.dtype).float()
        if (scales := inputs.layout.get(f"{name}_descale")) is None:
            return found
        return found * scales[chosen.sequences[tokens], owners][..., None]


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(1, _CHUNK_ELEMENTS // x[0].numel()))
