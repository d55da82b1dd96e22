"""The cases of `fabench check --op sparse`. A query's mask is its list of keys, so these vary the lists."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from fabench.check.cases import EdgeCase, Pattern
from fabench.check.features import LATENT
from fabench.inputs.work import Lengths
from fabench.suite.case import Dtype

_V4: dict[str, Any] = {"head_dim": 512, "head_dim_v": None}
_DECIDING: list[Pattern] = ["edges", "normal"]


def first_calls(dtypes: Sequence[Dtype], head_dims: Sequence[int]) -> list[EdgeCase]:
    """Models of this kind are served in bf16, so that comes first."""
    keys: dict[str, Any] = LATENT | {"causal": True, "topk": 128, "lengths": (Lengths(1, 256),)}
    return [
        replace(EdgeCase("sparse", dtype, heads, **keys), head_dim=width, head_dim_v=512 if width > 512 else None)
        for heads, width, dtype in product((16, 64, 128), head_dims or (576, 512), sorted(dtypes))
    ]


def single_cases(base: EdgeCase, full: bool, on_gpu: bool, other_widths: bool) -> Iterator[EdgeCase]:
    def cases(kind: str, batches: Sequence[Any], patterns: Sequence[Pattern], **keys: Any) -> Iterator[EdgeCase]:
        for batch, pattern in product(batches, patterns):
            yield replace(base, kind=kind, lengths=tuple(Lengths(*x) for x in batch), pattern=pattern, **keys)

    one, draft, ragged = [(1, 256)], [(4, 300)], [(2, 300), (2, 70), (2, 2)]
    for topk in (1, 2, 63, 64, 65, 129, 256, *((31, 32, 33, 127, 255, 257) if full else ())):
        yield from cases("list lengths", [[(1, 384)]], _DECIDING, topk=topk)
    yield from cases("holes", [[(1, 1)], [(1, 100)], [(9, 9)], [(4, 130)]], _DECIDING)
    yield from cases("empty rows", [[(1, 256), (1, 0)], [(5, 2)]], ["normal"])
    yield from cases("unequal lengths", [draft, [(70 if on_gpu or full else 17, 200)]], _DECIDING, overlap=0.75)
    yield from cases("batches", [one * 2, draft * 3], _DECIDING)
    yield from cases("cache lengths", [ragged], _DECIDING)
    for heads in (1, 5, 8, 24, 64, 128):
        yield from cases("groups", [[(2, 256)]], _DECIDING if full else ["edges"], heads=heads)
    if other_widths:
        yield from cases("widths", [draft], _DECIDING, **_V4)
        yield from cases("second cache", [draft], _DECIDING, extra_topk=64, sinks=True, **_V4)
    yield from cases("second cache", [one, ragged], _DECIDING, extra_topk=64)
    for page_size in (1, 5, 256):
        yield from cases("pages", [draft * 2], ["edges"], page_size=page_size)
    yield from cases("strides", [draft * 2], ["normal"], layout="sliced")
    yield from cases("unused slots", [one, ragged], ["normal"], nan_in_unused_slots=True, spare_slots=70)
    yield from cases("softmax scale", [one], ["normal"], softmax_scale=0.2)
    yield from cases("sinks", [one, ragged, [(5, 2)]], _DECIDING, sinks=True)
    yield from cases("huge logits", [one, draft], ["huge"])
    yield from cases("negative logits", [one, ragged], ["negative"])
    yield from cases("lse", [one, ragged, [(5, 2)]], ["normal"], lse=True)
    yield from cases("lse", [draft], ["normal"], lse=True, sinks=True)
    yield from cases("repeated calls", [one], ["normal"], manner="repeated")
    yield from cases("overlapping calls", [one], ["normal"], manner="overlapping")
    yield from cases("long", [[(1, 5000)]], _DECIDING, topk=2048)
    if on_gpu:
        yield from cases("long", [[(300, 5000)], [(1, 3000)] * 40], _DECIDING, topk=2048)
        yield from cases("side streams", [draft], ["normal"], manner="side-stream")
        yield from cases("graphs", [draft, [(4, 5000)]], ["normal"], manner="graph", topk=2048)
