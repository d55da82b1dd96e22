"""The features that `fabench check` tells apart: how to see one in a case, and how to add it to another."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from fabench.check.cases import EdgeCase
from fabench.errors import FabenchError, unknown_name
from fabench.inputs.work import visible_keys

LONG = 2048  # keys, past which kernels commonly take another path
USUAL_WIDTH = 128
WHOLE_TILES = 128
LATENT: dict[str, Any] = {"latent": True, "head_dim": 576, "head_dim_v": 512, "kv_heads": 1, "page_size": 64}

Combination = frozenset[str]


@dataclass(frozen=True)
class Feature:
    """`edit` has the fields that add it to a case. One without is a matter of lengths, which `pairs.py` composes."""

    name: str
    is_in: Callable[[EdgeCase], Any]
    edit: dict[str, Any] = field(default_factory=dict)
    varies: bool = False  # its cases have several values of those fields, of which a kernel may take only some


def _has_empty_rows(case: EdgeCase) -> bool:
    return any((first >= end).any() for first, end in (visible_keys(case, each) for each in set(case.lengths)))


def _has_holes(case: EdgeCase) -> bool:
    """Whether a list of chosen keys is longer than the keys that its query can choose from."""
    return bool(case.topk) and any(kv - q + 1 < (case.topk or 0) + case.extra_topk for q, kv in case.lengths)


def _has_several_queries(case: EdgeCase) -> bool:
    return any(q > 1 for q, _ in case.lengths)


def _has_unequal_lengths(case: EdgeCase) -> bool:
    """More queries than keys, where a mask then leaves rows empty, count as that feature alone."""
    several = [(q, kv) for q, kv in case.lengths if q > case.operation.cached]
    return any(q < kv for q, kv in several) or (any(q > kv for q, kv in several) and not _has_empty_rows(case))


def _has_partial_tiles(case: EdgeCase) -> bool:
    return any(kv % WHOLE_TILES or (q % WHOLE_TILES and not case.operation.cached) for q, kv in case.lengths)


def _is(key: str, value: Any) -> tuple[Callable[[EdgeCase], bool], dict[str, Any]]:
    return lambda case: getattr(case, key) == value, {key: value}


FEATURES = {
    feature.name: feature
    for feature in (
        Feature("lengths", _has_partial_tiles),
        Feature("causal", lambda case: case.causal and _has_several_queries(case), {"causal": True}),
        Feature("no causal mask", lambda case: not case.causal and _has_several_queries(case), {"causal": False}),
        Feature("unequal lengths", _has_unequal_lengths),
        Feature("batches", lambda case: len(case.lengths) > 1),
        Feature("groups", lambda case: case.heads > case.kv_heads, {"heads": 10, "kv_heads": 2}, True),
        Feature("widths", lambda case: case.head_dim != USUAL_WIDTH and not case.head_dim_v, {"head_dim": 64}, True),
        Feature(
            "narrow values",
            lambda case: case.head_dim_v and not case.latent,
            {"head_dim": 192, "head_dim_v": 128},
            True,
        ),
        Feature("latent", lambda case: case.latent, LATENT | {"heads": 16, "kv_layout": "separate"}),
        Feature("strides", lambda case: case.layout != "contiguous", {"layout": "sliced"}, True),
        Feature("empty rows", _has_empty_rows),
        Feature("window", lambda case: case.window is not None, {"window": 20, "window_right": None}),
        Feature(
            "window sides",
            lambda case: case.window_right is not None,
            {"window": 20, "window_right": 1, "causal": False},
        ),
        Feature("attention chunks", lambda case: case.attention_chunk, {"attention_chunk": 48}),
        Feature("softcap", lambda case: case.softcap, {"softcap": 1.5}),
        Feature("softmax scale", lambda case: case.softmax_scale is not None, {"softmax_scale": 0.2}),
        Feature("sinks", *_is("sinks", True)),
        Feature("huge logits", *_is("pattern", "huge")),
        Feature("negative logits", *_is("pattern", "negative")),
        Feature("large values", *_is("pattern", "large-values")),
        Feature("long", lambda case: any(kv > LONG for _, kv in case.lengths)),
        Feature("packed", lambda case: case.ragged and not case.operation.cached),
        Feature("empty sequences", lambda case: not all(map(all, case.lengths))),
        Feature("cache lengths", lambda case: case.ragged and case.operation.cached),
        Feature("pages", lambda case: case.page_size, {"page_size": 16}, True),
        Feature("contiguous cache", lambda case: case.operation.cached and not case.page_size, {"page_size": None}),
        Feature("shared pages", lambda case: any(case.shared_keys), {"shared_pages": True}),
        Feature(
            "unused slots",
            lambda case: case.nan_in_unused_slots,
            {"nan_in_unused_slots": True, "spare_slots": 70, "next_lengths": ()},
        ),
        Feature("interleaved cache", *_is("kv_layout", "interleaved")),
        Feature("e4m3 cache", *_is("kv_dtype", "e4m3")),
        Feature("list lengths", lambda case: (case.topk or 0) % WHOLE_TILES, {"topk": 65}, True),
        Feature("holes", _has_holes, {"topk": 2 * WHOLE_TILES}),
        Feature("second cache", lambda case: case.extra_topk, {"extra_topk": 64}),
        Feature("mixes", lambda case: case.operation.mixed and len({q for q, _ in case.lengths} - {0}) > 1),
        Feature("padded requests", lambda case: case.operation.mixed and not all(q for q, _ in case.lengths)),
        Feature("rows of no request", lambda case: case.spare_rows, {"spare_rows": 5}),
        Feature("a new mix", lambda case: case.next_lengths, {"next_lengths": None}),
        Feature("lse", *_is("lse", True)),
        Feature("repeated calls", *_is("manner", "repeated")),
        Feature("overlapping calls", *_is("manner", "overlapping")),
        Feature("side streams", *_is("manner", "side-stream")),
        Feature("graphs", *_is("manner", "graph")),
        Feature("fp16", *_is("dtype", "fp16")),
        Feature("bf16", *_is("dtype", "bf16")),
    )
}


@lru_cache(maxsize=4096)
def features_of(case: EdgeCase) -> Combination:
    return frozenset(name for name, feature in FEATURES.items() if feature.is_in(case))


def named_by(kind: str) -> Combination:
    """The features that a case's `kind` names."""
    return frozenset(kind.split(" + ")) & frozenset(FEATURES)


def kind_of(names: Collection[str]) -> str:
    return " + ".join(name for name in FEATURES if name in names)


def read_combinations(texts: Iterable[str]) -> list[Combination]:
    """Each text is a feature, or several with `+` between."""
    found = []
    for text in texts:
        names = [" ".join(name.lower().replace("-", " ").replace("_", " ").split()) for name in text.split("+")]
        if unknown := [name for name in names if name not in FEATURES]:
            raise FabenchError(f"--skip: {unknown_name('feature', unknown[0], FEATURES)}")
        found.append(frozenset(names))
    return list(dict.fromkeys(found))
