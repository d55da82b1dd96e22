"""Cases in which every two features meet, built from the features that a kernel gets right alone."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from fabench.check.cases import EdgeCase
from fabench.check.features import FEATURES, Combination, features_of
from fabench.check.forms import Form
from fabench.inputs.work import Lengths, visible_keys

PAIRS = "pairs"
# With more in one case there are fewer cases, but a fast path that only two of them take is likelier to be missed.
_MOST_IN_A_CASE = 6
_KEYS, _LONG_KEYS = 200, 4190
_CHUNK, _CHUNK_OVER_LONG_KEYS, _DRAFT = 70, 33, 4  # queries
_WIDE_SOFTCAP = 30.0  # which leaves one key able to decide a row
# Each mask with the fields that remove it. It counts only where that would change what some query sees.
_MASKS: dict[str, dict[str, Any]] = {
    "window": {"window": None},
    "window sides": {"window_right": None},
    "attention chunks": {"attention_chunk": 0},
}


def accepted_edits(base: EdgeCase, right: Sequence[EdgeCase]) -> dict[str, dict[str, Any]]:
    """For each feature that the `right` cases test and the first call lacks, the fields that add it."""
    edits = {}
    for name, feature in FEATURES.items():
        own = [case for case in right if name in (case.kind, case.dtype)]
        options = [{key: getattr(case, key) for key in feature.edit} for case in own]
        if feature.varies:
            options = [each for each in options if replace(base, **each) != base]
        if options and name != "lengths" and (feature.varies or name not in features_of(base)):
            edits[name] = options[-1] if feature.varies and feature.edit not in options else feature.edit
    return edits


class Pairing:
    """Knows which pairs have yet to meet. No case has all the features of a combination that is `banned`."""

    def __init__(self, form: Form, edits: dict[str, dict[str, Any]], banned: Iterable[Combination], full: bool) -> None:
        self._form = form
        self._edits = edits
        self._banned = list(banned)
        self._most = 2 if full else _MOST_IN_A_CASE
        self._waiting = [frozenset(pair) for pair in combinations(edits, 2) if self._fields(pair) is not None]
        self.met: set[Combination] = set()
        self.possible: set[Combination] = set()  # that one case can hold, whether or not the kernel takes it

    def plan(self) -> list[Combination]:
        """Sets of features that between them hold every pair that is still waiting."""
        planned, waiting = [], dict.fromkeys(pair for pair in self._waiting if pair not in self.met)
        while waiting:
            pair = chosen = next(iter(waiting))
            gained = self._pairs_in(chosen) & waiting.keys()
            # A pair may need a third feature, as a window and a chunk need several queries for both to count.
            while len(chosen) < self._most or (pair not in gained and len(chosen) == 2):
                larger = [chosen | {name} for name in self._edits if name not in chosen]
                options = [(each, self._pairs_in(each) & waiting.keys()) for each in larger]
                best, more = max(options, key=lambda each: (pair in each[1], len(each[1])), default=(chosen, gained))
                if (pair in more, len(more)) <= (pair in gained, len(gained)):
                    break
                chosen, gained = best, more
            if pair not in gained:
                self._waiting.remove(pair)
                del waiting[pair]
                continue
            planned.append(chosen)
            self.possible |= gained
            waiting = {each: None for each in waiting if each not in gained}
        return planned

    def passed(self, chosen: Combination) -> None:
        self.met |= self._pairs_in(chosen) & self.possible

    def ban(self, combination: Combination) -> None:
        self._banned.append(combination)

    def allows(self, chosen: Combination) -> bool:
        return self._case(chosen) is not None

    def without(self, chosen: Combination, name: str) -> list[Combination]:
        """The others; and the others with what that feature brought along, as a latent cache brings pages."""
        rest = chosen - {name}
        before, after = self._case(chosen), self._case(rest)
        brought = (features_of(before) - features_of(after) - chosen) & self._edits.keys() if before and after else ()
        return [rest, *(rest | {each} for each in sorted(brought))]

    def cases(self, chosen: Combination, kind: str = PAIRS) -> list[EdgeCase]:
        """One shape under several patterns: normal values show wrong scores, and deciding keys a wrong mask."""
        if (case := self._case(chosen)) is None:
            return []
        patterns = dict.fromkeys(["normal", "edges", case.pattern])
        wide = _WIDE_SOFTCAP if "softcap" in chosen else case.softcap
        return [
            replace(case, kind=kind, pattern=each, softcap=case.softcap if each == "normal" else wide)  # type: ignore[arg-type]
            for each in patterns
        ]

    def _pairs_in(self, chosen: Combination) -> set[Combination]:
        if (case := self._case(chosen)) is None:
            return set()
        present = {name for name in chosen & features_of(case) if name not in _MASKS or _bites(case, _MASKS[name])}
        pairs = set(map(frozenset, combinations(present, 2)))
        if chosen & _MASKS.keys():  # under which no row has many keys
            pairs = {pair for pair in pairs if "long" not in pair or pair & _MASKS.keys()}
        return pairs

    def _case(self, chosen: Combination) -> EdgeCase | None:
        base = self._form.base
        needs_pages = "shared pages" in chosen and not base.page_size and "latent" not in chosen
        if (fields := self._fields([*chosen, *["pages"] * (needs_pages and "pages" in self._edits)])) is None:
            return None
        lengths = tuple(_lengths(base, chosen, fields.get("page_size") or base.page_size or 0))
        fields["next_lengths"] = lengths[::-1] if "a new mix" in chosen else ()
        case = self._form.within_limits(replace(base, kind=PAIRS, lengths=lengths, **fields))
        present = features_of(case) | chosen
        if (case.latent and case.kv_heads > 1) or (case.head_dim_v or 0) > case.head_dim:
            return None
        return None if any(each <= present for each in self._banned) else case

    def _fields(self, names: Collection[str]) -> dict[str, Any] | None:
        """None if two of the features set one field differently."""
        fields: dict[str, Any] = {}
        for name in names:
            for key, value in self._edits[name].items():
                if fields.setdefault(key, value) != value:
                    return None
        return fields


def _lengths(base: EdgeCase, chosen: Combination, page_size: int) -> Iterator[Lengths]:
    operation = base.operation
    is_decode = operation.cached and not operation.mixed
    keys, chunk = (_LONG_KEYS, _CHUNK_OVER_LONG_KEYS) if "long" in chosen else (max(_KEYS, page_size + 30), _CHUNK)
    # Only a mask with several queries can show whether it is causal.
    several = not chosen.isdisjoint({"unequal lengths", "mixes", "causal", "no causal mask", "window sides"})
    if operation.cached:
        queries = base.lengths[0].q if not several else _DRAFT if is_decode else chunk
    else:
        queries = chunk if chosen & {"unequal lengths", "long"} else keys
    ragged = chosen & {"packed", "cache lengths", "mixes", "a new mix", "empty sequences", "padded requests"}
    if "empty rows" in chosen and not (operation.cached or ragged or "long" in chosen):
        queries = keys + 30
    elif "empty rows" in chosen:
        ragged |= {"empty rows"}
    yield from [Lengths(queries, keys)] * (2 if chosen & {"batches", "shared pages"} else 1)
    if ragged:
        yield Lengths(queries if is_decode else 1 if operation.mixed else 65, 65)
    if "mixes" in chosen:
        yield Lengths(5, 40)
    if "empty rows" in ragged:
        rows = queries if is_decode else 5 if several or not operation.mixed else 1
        yield Lengths(rows, 2 * (rows > 2))
    if chosen & {"empty sequences", "padded requests"}:
        yield Lengths(queries * is_decode, 0)


def _bites(case: EdgeCase, removal: dict[str, Any]) -> bool:
    without = replace(case, **removal)
    return any(not np.array_equal(visible_keys(case, each), visible_keys(without, each)) for each in set(case.lengths))
