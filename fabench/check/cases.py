"""One case of `fabench check`, and its id, from which it can be made again. Never imports torch."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, get_args

from fabench.catalogue import OPS, Operation
from fabench.catalogue.ops import ATTENTION_OPS
from fabench.inputs.work import Lengths
from fabench.suite import Case, format_length, format_value, scalars
from fabench.suite.case import Dtype, KvLayout

# `check/patterns.py` says what each holds.
Pattern = Literal["normal", "right-edge", "left-edge", "edges", "any-key", "huge", "negative", "large-values", "tame"]
Layout = Literal["contiguous", "heads-first", "sliced"]
Manner = Literal["once", "repeated", "overlapping", "side-stream", "graph", "alone", "in-chunks"]

FIRST_CALL = "first call"
_MOST_REPEATED = 3  # equal lengths in a case's id; more are counted, as in `12x1500`
_FLAGS = ("causal", "sinks", "latent", "packed", "shared_pages", "nan_in_unused_slots", "lse")
_NUMBERS = ("window", "window_right", "attention_chunk", "softcap", "softmax_scale", "page_size")
_NUMBERS += ("spare_slots", "spare_rows", "topk", "extra_topk", "overlap")  # type: ignore[assignment]
_WORDS = {
    "kv_dtype": ("e4m3",),
    "kv_layout": get_args(KvLayout),
    "layout": get_args(Layout),
    "manner": get_args(Manner),
}


class _TwoSided(Case):
    """With a window whose sides differ, which no suite can ask for. A side of -1 is unbounded."""

    window: int | None = None
    window_right: int = 0

    @property
    def window_size(self) -> tuple[int, int]:
        return -1 if self.window is None else self.window, self.window_right


@dataclass(frozen=True)
class EdgeCase:
    op: str
    dtype: Dtype
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    kind: str = FIRST_CALL  # the feature that it tests, or several with ` + ` between
    lengths: tuple[Lengths, ...] = (Lengths(128, 128),)
    pattern: Pattern = "normal"
    window: int | None = None
    window_right: int | None = None  # where it is not what `causal` and `window` make it
    softcap: float = 0.0
    softmax_scale: float | None = None
    page_size: int | None = None
    shared_pages: bool = False  # every sequence begins with pages of the first one
    spare_slots: int = 0  # of a cache, beyond its longest sequence
    nan_in_unused_slots: bool = False
    packed: bool = False  # even if the lengths are all equal
    layout: Layout = "contiguous"
    manner: Manner = "once"
    lse: bool = False
    sinks: bool = False
    attention_chunk: int = 0
    kv_dtype: Literal["e4m3"] | None = None
    kv_layout: KvLayout = "separate"
    head_dim_v: int | None = None
    latent: bool = False
    topk: int | None = None
    extra_topk: int = 0
    overlap: float = 0.0
    spare_rows: int = 0  # of a step's q, which belong to no request
    next_lengths: tuple[Lengths, ...] = ()  # of the step that follows in the same tensors
    # The user's, which every case of one check has, and so no id.
    mask: str | None = None
    score: str | None = None

    def case(self, seed: int = 0) -> Case:
        keys = {key: getattr(self, key) for key in _TwoSided.model_fields.keys() & self.__dataclass_fields__.keys()}
        return (Case if self.window_right is None else _TwoSided)(
            workload="check",
            batch=len(self.lengths),
            q_len=max(lengths.q for lengths in self.lengths + self.next_lengths),
            kv_len=max(lengths.kv for lengths in self.lengths + self.next_lengths) + self.spare_slots,
            ragged=self.ragged,
            input_seed=seed,
            **keys,
        )

    @property
    def operation(self) -> Operation:
        return OPS[self.op]

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1 or self.spare_slots > 0 or self.packed

    @property
    def window_size(self) -> tuple[int, int]:
        if self.window is None:
            return -1, -1
        usual = 0 if self.causal else self.window
        return self.window, usual if self.window_right is None else self.window_right

    @property
    def shared_keys(self) -> list[int]:
        """How many keys each sequence has in pages of the first one."""
        size, first = self.page_size or 0, self.lengths[0].kv
        if not (self.shared_pages and size):
            return [0] * len(self.lengths)
        return [0, *(max(0, min(each.kv, first) - 1) // size * size for each in self.lengths[1:])]

    @cached_property
    def case_id(self) -> str:
        """Such as `prefill/window/q=130,kv=130,heads=4:2,dim=128,fp16,causal,window=16,left-edge`."""
        widths = f"{self.head_dim}:{self.head_dim_v}" if self.head_dim_v else self.head_dim
        words = [*_spelt(self.lengths), f"heads={self.heads}:{self.kv_heads}", f"dim={widths}", self.dtype]
        words += [key.replace("_", "-") for key in _FLAGS if getattr(self, key)]
        words += [f"then-{word}" for word in _spelt(self.next_lengths)]
        for key in (*_NUMBERS, *_WORDS):
            if (value := getattr(self, key)) != getattr(EdgeCase, key):
                words.append(value if key in _WORDS else f"{key}={format_value(key, value)}")
        return f"{self.op}/{self.kind.replace(' + ', '+').replace(' ', '-')}/{','.join([*words, self.pattern])}"

    @property
    def size(self) -> int:
        return self.heads * self.head_dim * sum((q + 1) * (kv + 1) for q, kv in self.lengths)

    def __str__(self) -> str:
        return self.case_id


def case_of(case_id: str) -> EdgeCase | None:
    """None unless the text is the whole id of a case."""
    with suppress(ValueError, KeyError, TypeError):
        op, kind, spelt = case_id.split("/")
        *words, pattern = spelt.split(",")
        values = dict(word.split("=") for word in words if "=" in word)
        keys: dict[str, Any] = {key: key.replace("_", "-") in words for key in _FLAGS}
        for key, choices in (_WORDS | {"dtype": get_args(Dtype)}).items():
            keys.update((key, word) for word in words if word in choices)
        for key in values.keys() & _NUMBERS:
            keys[key] = float(values[key]) if key.startswith(("soft", "overlap")) else scalars.integer(values[key], -1)
        keys["heads"], keys["kv_heads"] = map(int, values["heads"].split(":"))
        keys |= zip(("head_dim", "head_dim_v"), map(int, values["dim"].split(":")), strict=False)
        keys["lengths"] = _read(values["q"], values["kv"])
        keys["next_lengths"] = _read(values["then-q"], values["then-kv"]) if "then-q" in values else ()
        edge = EdgeCase(op, kind=kind.replace("-", " ").replace("+", " + "), **keys)
        if op in ATTENTION_OPS and pattern in get_args(Pattern):
            edge = replace(edge, pattern=pattern)  # type: ignore[arg-type]
            if edge.operation.sparse != bool(edge.topk) or (edge.topk and not (edge.latent and edge.page_size)):
                return None
            return edge if edge.case_id == case_id and edge.case() and edge.heads % edge.kv_heads == 0 else None
    return None


def _spelt(lengths: tuple[Lengths, ...]) -> list[str]:
    def side(values: tuple[int, ...]) -> str:
        runs = [(len(list(run)), format_length(value)) for value, run in groupby(values)]
        return "+".join(f"{n}x{word}" if n > _MOST_REPEATED else "+".join([word] * n) for n, word in runs)

    return [f"{name}={side(values)}" for name, values in zip(("q", "kv"), zip(*lengths, strict=True), strict=False)]


def _read(queries: str, keys: str) -> tuple[Lengths, ...]:
    def side(text: str) -> list[int]:
        runs = (word.rpartition("x") for word in text.split("+"))
        return [scalars.integer(value, 0) for count, _, value in runs for _ in range(int(count or 1))]

    return tuple(Lengths(*pair) for pair in zip(side(queries), side(keys), strict=True))
