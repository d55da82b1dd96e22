"""The forms of call that a kernel may be limited to, such as only pages or one query, and fitting a case to one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from fabench.catalogue import OPS
from fabench.check import sparse_cases
from fabench.check.cases import EdgeCase
from fabench.check.features import FEATURES, LATENT, LONG, USUAL_WIDTH, WHOLE_TILES, features_of, named_by
from fabench.inputs.work import Lengths
from fabench.suite.case import STEP_PAGE_SIZE, Dtype

_LONGEST_SQUARE = LONG + 2 * WHOLE_TILES  # of a case that is given as many queries as keys


def first_calls(op: str, dtypes: Sequence[Dtype], head_dims: Sequence[int] = ()) -> list[EdgeCase]:
    """Plain cases, the likeliest first: every mix of the common forms, and then those with one rare form among them."""
    if OPS[op].sparse:
        return sparse_cases.first_calls(dtypes, head_dims)
    operation, usual = OPS[op], Lengths(OPS[op].usual_q_len(WHOLE_TILES), WHOLE_TILES)
    common: dict[str, list[Any]] = {
        "causal": [True, False],
        "head_dim": list(head_dims or (USUAL_WIDTH, 64)),
        "group": [(4, 2), (4, 1), (2, 2)],
        "page_size": [None] * (not operation.mixed) + [STEP_PAGE_SIZE, 256] * operation.cached,
        "packed": [False] if operation.cached else [False, True],
        "lengths": [(usual,)],
        "dtype": list(dtypes),
    }
    longer = [(Lengths(operation.usual_q_len(512), 512),)]
    rare: dict[str, list[Any]] = {
        "head_dim": [] if head_dims else [256, 32, 96],
        "group": [(8, 1), (16, 1), (32, 1)],
        "page_size": [64, 1, 32, 128] * operation.cached,
        "lengths": longer + [(Lengths(q, WHOLE_TILES),) for q in (2, 4, 8, 16)] * operation.cached,
    }
    cases = [case for key in (None, *rare) for case in _mixes(op, common | ({key: rare[key]} if key else {}))]
    if operation.cached and list(head_dims) == [LATENT["head_dim"]]:  # no model has such a head but a latent one
        return list(dict.fromkeys(replace(case, **LATENT) for case in cases if case.kv_heads == 1))
    return cases


def _mixes(op: str, axes: dict[str, list[Any]]) -> Iterator[EdgeCase]:
    """Those that depart least from the first value of each axis come first."""
    for places in sorted(product(*(range(len(each)) for each in axes.values())), key=lambda at: sum(map(bool, at))):
        keys = {key: values[place] for (key, values), place in zip(axes.items(), places, strict=True)}
        keys["heads"], keys["kv_heads"] = keys.pop("group")
        yield EdgeCase(op, **keys)


class Limit(NamedTuple):
    """A kernel has it if it refuses its first call once that is `lifted`. `narrowed` then brings a case inside."""

    text: str
    lifted: Callable[[EdgeCase], EdgeCase]
    narrowed: Callable[[EdgeCase], EdgeCase]


def limits_to_try(base: EdgeCase) -> list[Limit]:
    (queries, keys), cached = base.lengths[0], base.operation.cached

    def each(change: Callable[[int, int], tuple[int, int]]) -> Callable[[EdgeCase], EdgeCase]:
        def apply(case: EdgeCase) -> EdgeCase:
            now, then = (tuple(Lengths(*change(*x)) for x in batch) for batch in (case.lengths, case.next_lengths))
            return replace(case, lengths=now, next_lengths=then)

        return apply

    def whole(length: int) -> int:
        return -(-length // keys) * keys

    def longest(case: EdgeCase, count: int) -> EdgeCase:
        return replace(case, lengths=(max(case.lengths, key=lambda x: (x.kv, x.q)),) * count, next_lengths=())

    if cached:
        rows = Limit(
            f"{queries} {'query' if queries == 1 else 'queries'} for each sequence",
            each(lambda q, kv: (q + 3, kv)),
            each(lambda q, kv: (queries if q else 0, max(kv, queries) if kv else 0)),
        )
    else:
        rows = Limit(
            "as many queries as keys",
            each(lambda q, kv: (q, 2 * kv)),
            each(lambda q, kv: (min(max(q, kv), _LONGEST_SQUARE),) * 2),
        )
    limits = [
        rows,
        Limit(
            "whole tiles",
            each(lambda q, kv: (q if cached else q + 2, kv + 2)),
            each(lambda q, kv: (q if cached else whole(q), whole(kv))),
        ),
        Limit("one sequence", lambda case: longest(case, 2), lambda case: longest(case, 1)),
        Limit(
            "one length in a batch",
            lambda case: replace(case, lengths=(*case.lengths, Lengths(queries * (2 - cached), 2 * keys))),
            lambda case: longest(case, len(case.lengths)),
        ),
        Limit(
            "a causal mask" if base.causal else "no causal mask",
            lambda case: replace(case, causal=not base.causal),
            lambda case: replace(case, causal=base.causal),
        ),
    ]
    return limits[:1] if base.operation.sparse else limits  # whose kernels know nothing of sequences


@dataclass(frozen=True)
class Form:
    """The first call that a kernel accepts, which lends all other cases its shape; and its limits."""

    base: EdgeCase
    limits: Sequence[Limit] = ()

    def within_limits(self, case: EdgeCase) -> EdgeCase:
        """As far as the features that it is meant to test allow."""
        for limit in self.limits:
            case = _keeping(case, limit.narrowed(case))
        return case

    def fitted(self, case: EdgeCase) -> EdgeCase:
        """For a case that was refused: within the limits, and with the first call's heads and pages."""
        own = {key for name in named_by(case.kind) for key in FEATURES[name].edit}
        for keys in (("heads", "kv_heads"), ("page_size",)):
            if own.isdisjoint(keys):
                case = _keeping(case, replace(case, **{key: getattr(self.base, key) for key in keys}))
        return self.within_limits(case)

    def describe(self) -> str:
        base = self.base
        words = [base.dtype, f"{base.heads} heads over {base.kv_heads}", f"width {base.head_dim}"]
        words += [f"pages of {base.page_size}"] * bool(base.page_size) + ["packed"] * base.packed
        only = f"; it takes only {', '.join(limit.text for limit in self.limits)}" if self.limits else ""
        return f"{base.op}: cases start from {', '.join(words)}{only}."


def _keeping(case: EdgeCase, changed: EdgeCase) -> EdgeCase:
    meant = named_by(case.kind) & features_of(case)
    return changed if meant <= features_of(changed) else case
