"""The cases of `fabench check`. Never imports torch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import Any, Literal

from fabench.catalogue import OPS
from fabench.inputs.work import Lengths
from fabench.suite import Case, format_length, format_value
from fabench.suite.case import STEP_PAGE_SIZE, Dtype, KvLayout

# `check/patterns.py` says what each holds.
Pattern = Literal["normal", "right-edge", "left-edge", "any-key", "huge", "negative", "large-values"]
Layout = Literal["contiguous", "heads-first", "sliced", "nan-in-unused-slots"]
Manner = Literal["once", "lse", "repeated", "side-stream", "graph"]

_TILES = (16, 32, 64, 128, 192, 256, 512)
_FULL_TILES = (*_TILES, 96, 384, 1024)
_THIN = 4
_MOST_SPELT = 40  # lengths in a case's id
_GROUPS = ((2, 2), (8, 1), (6, 2), (10, 2), (6, 1), (7, 1), (12, 1))
_FULL_GROUPS = (*_GROUPS, (1, 1), (5, 1), (24, 2), (28, 4), (32, 1), (71, 1))
_MIX = [(1, 200), (130, 300), (1, 17), (5, 70)]  # single tokens, a chunk and a draft
_STEP_PAGE_SIZES = (1, 7, 16, 24, 48, 64, 256)
_HEAD_DIMS = (64, 96, 128, 256)
_FULL_HEAD_DIMS = (*_HEAD_DIMS, 8, 32, 72, 136)
_NARROW_VALUES = ((128, 64), (192, 128))  # the widths of K and V
_FULL_NARROW_VALUES = (*_NARROW_VALUES, (72, 24), (256, 128), (192, 160))
_LATENT: dict[str, Any] = {"latent": True, "head_dim": 576, "head_dim_v": 512, "kv_heads": 1, "page_size": 64}


@dataclass(frozen=True)
class EdgeCase:
    op: str
    dtype: Dtype
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    kind: str = "first call"  # the feature that it tests
    lengths: tuple[Lengths, ...] = (Lengths(128, 128),)
    pattern: Pattern = "normal"
    window: int | None = None
    softcap: float = 0.0
    softmax_scale: float | None = None
    page_size: int | None = None
    spare_slots: int = 0  # of a cache, beyond its longest sequence
    layout: Layout = "contiguous"
    manner: Manner = "once"
    sinks: bool = False
    attention_chunk: int = 0
    kv_dtype: Literal["e4m3"] | None = None
    kv_layout: KvLayout = "separate"
    head_dim_v: int | None = None
    latent: bool = False
    spare_rows: int = 0  # of a step's q, which belong to no request
    next_lengths: tuple[Lengths, ...] = ()  # of the step that follows in the same tensors

    @cached_property
    def case(self) -> Case:
        return Case(
            workload="check",
            batch=len(self.lengths),
            q_len=max(lengths.q for lengths in self.lengths + self.next_lengths),
            kv_len=max(lengths.kv for lengths in self.lengths + self.next_lengths) + self.spare_slots,
            ragged=len(set(self.lengths)) > 1 or self.spare_slots > 0,
            **{key: getattr(self, key) for key in Case.model_fields.keys() & vars(self).keys()},
        )

    @cached_property
    def case_id(self) -> str:
        """Such as `prefill/window/q=130,kv=130,heads=4:2,dim=128,fp16,causal,window=16,left-edge`."""
        q, kv = ("+".join(map(format_length, side[:_MOST_SPELT])) for side in zip(*self.lengths, strict=True))
        widths = f"{self.head_dim}:{self.head_dim_v}" if self.head_dim_v else self.head_dim
        words = [f"q={q}", f"kv={kv}", f"heads={self.heads}:{self.kv_heads}", f"dim={widths}", self.dtype]
        words += [f"batch={len(self.lengths)}"] * (len(self.lengths) > _MOST_SPELT)
        words += ["causal"] * self.causal + ["sinks"] * self.sinks + ["latent"] * self.latent
        words += ["then-q=" + "+".join(str(q) for q, _ in self.next_lengths)] if self.next_lengths else []
        keys = ("window", "attention_chunk", "softcap", "softmax_scale", "page_size", "spare_slots", "spare_rows")
        for key in (*keys, "kv_dtype", "kv_layout", "layout"):
            if (value := getattr(self, key)) != getattr(EdgeCase, key):
                words.append(value if isinstance(value, str) else f"{key}={format_value(key, value)}")
        return f"{self.op}/{self.kind.replace(' ', '-')}/{','.join([*words, self.pattern])}"

    @property
    def size(self) -> int:
        return self.heads * self.head_dim * sum((q + 1) * (kv + 1) for q, kv in self.lengths)


def first_calls(op: str, dtypes: Sequence[Dtype], head_dims: Sequence[int]) -> list[EdgeCase]:
    """Plain cases, the likeliest first. The first that a kernel accepts lends the others its shape, mask and pages."""
    lengths = (Lengths(OPS[op].usual_q_len(128), 128),)
    forms = product((True, False), head_dims, ((4, 2), (4, 1), (2, 2)), dtypes)
    firsts = [EdgeCase(op, dtype, *heads, dim, causal, lengths=lengths) for causal, dim, heads, dtype in forms]
    if OPS[op].cached and list(head_dims) == [_LATENT["head_dim"]]:  # no model has such a head but a latent one
        return [replace(case, **_LATENT) for case in firsts if case.kv_heads == 1]
    if not OPS[op].mixed:
        return firsts
    return [replace(case, page_size=size) for size in (STEP_PAGE_SIZE, 256) for case in firsts]


def edge_cases(
    base: EdgeCase, *, full: bool, on_gpu: bool, other_widths: bool = True, thin: bool = False
) -> list[EdgeCase]:
    """Every case for the op and dtype of `base`, kind by kind and the smallest of each first.

    `thin` keeps a few of each kind, for a second dtype.
    """
    maker = _Maker(base, full)
    families = [maker.tile_edges(), maker.shapes(other_widths), maker.masks(), maker.values(), maker.manners(on_gpu)]
    families += [maker.sinks(), maker.chunks(), maker.caches() if maker.cached else maker.packed(), maker.long(on_gpu)]
    families += [maker.steps(on_gpu)] if maker.mixed else []
    families += [maker.narrow_values()] if other_widths else []
    families += [maker.latents(on_gpu)] if other_widths and maker.cached else []
    kinds = defaultdict(list)
    for case in dict.fromkeys(chain(*families)):
        if not (case.latent and case.kv_layout == "interleaved"):
            kinds[case.kind].append(case)
    ordered = (sorted(cases, key=lambda case: case.size) for cases in kinds.values())
    return [case for cases in ordered for case in cases[:: max(1, len(cases) // _THIN) if thin else 1]]


class _Maker:
    def __init__(self, base: EdgeCase, full: bool) -> None:
        self._base = base
        self._full = full
        self.cached = OPS[base.op].cached
        self.mixed = OPS[base.op].mixed
        self._gradients = OPS[base.op].gradients

    def tile_edges(self) -> Iterator[EdgeCase]:
        tiles = _FULL_TILES if self._full else _TILES
        for keys in (1, 2, *(tile + side for tile in tiles for side in (-1, 0, 1))):
            patterns: list[Pattern] = ["right-edge"]
            if self._full or self._gradients:
                patterns.append("normal")
            yield from self._cases("lengths", [keys], patterns, causal=self._base.causal and self.cached)
            yield from self._cases("causal", [self._chunk(keys)], patterns, causal=True)

    def shapes(self, other_widths: bool) -> Iterator[EdgeCase]:
        if self.cached and not self.mixed:
            unequal = [(2, 5), (3, 64), (5, 129), (8, 257), (17, 130)]
        else:
            unequal = [(1, 17), (2, 5), (17, 64), (64, 200), (128, 256), (130, 257)]
        for causal in (True, False):
            yield from self._cases("unequal lengths", unequal, ["right-edge", "any-key"], causal=causal)
        yield from self._cases("unequal lengths", [(9, 2), (200, 70)][: 2 - self.cached], ["normal"], causal=False)
        yield from self._cases("batches", [[16] * 2, [128] * 3, [130] * 3], ["normal"])
        for heads, kv_heads in _FULL_GROUPS if self._full else _GROUPS:
            sizes = [[33] * 2, _MIX if self.mixed else 128]
            yield from self._cases("groups", sizes, ["normal"], heads=heads, kv_heads=kv_heads)
        for head_dim in (_FULL_HEAD_DIMS if self._full else _HEAD_DIMS) if other_widths else ():
            yield from self._cases("widths", [33, _MIX if self.mixed else 256], ["normal"], head_dim=head_dim)
        for layout in ("heads-first", "sliced"):
            yield from self._cases(
                "strides", [[17] * 2, [128] * 2, _MIX if self.mixed else [130] * 2], ["normal"], layout=layout
            )

    def narrow_values(self) -> Iterator[EdgeCase]:
        for head_dim, head_dim_v in _FULL_NARROW_VALUES if self._full else _NARROW_VALUES:
            keys: dict[str, Any] = {"head_dim": head_dim, "head_dim_v": head_dim_v}
            yield from self._cases("narrow values", [33, _MIX if self.mixed else [256, 70]], ["normal"], **keys)
            yield from self._cases("narrow values", [self._chunk(130)], ["any-key"], layout="sliced", **keys)

    def latents(self, on_gpu: bool) -> Iterator[EdgeCase]:
        keys = _LATENT | {"heads": 16}
        ragged: list[Any] = _MIX if self.mixed else [(2, 130), (2, 64), (2, 2)]
        yield from self._cases("latent", [33, ragged], ["normal", "right-edge"], **keys)
        yield from self._cases("latent", [ragged], ["normal"], spare_slots=70, layout="nan-in-unused-slots", **keys)
        yield from self._cases("latent", [ragged], ["any-key"], manner="lse", **keys)
        yield from self._cases("latent", [ragged], ["normal"], sinks=True, **keys | {"page_size": 16})
        yield from self._cases("latent", [[70, 9]], ["any-key"], **keys | {"head_dim": 512, "head_dim_v": None})
        if on_gpu:
            yield from self._cases("latent", [[5000, 17, 700]], ["any-key"], manner="graph", **keys)
            yield from self._cases("latent", [[(4, 3000), (4, 129)]], ["right-edge"], **keys | {"heads": 128})

    def masks(self) -> Iterator[EdgeCase]:
        without_keys = [(2, 1), (5, 2)] if self.cached else [(2, 1), (70, 3), (256, 128), (300, 70)]
        yield from self._cases("empty rows", without_keys, ["normal"], causal=True)
        windows = (0, 1, 16, 63, 64, 100, *((15, 127, 128, 129, 1000) if self._full else ()))
        for window in windows:
            sizes: list[Any] = [
                min(window + 5, 300),
                256,
                _MIX if self.mixed else (4, 300) if self.cached else (70, 300),
            ]
            sizes = sizes if self._full else sizes[window % 2 :: 2] + sizes[2:]
            yield from self._cases("window", sizes, ["left-edge"], window=window)
        for window in (1, 64):
            both: list[Pattern] = ["left-edge", "right-edge"]
            yield from self._cases(
                "window", [(4, 9), (8 if self.cached else 200, 200)], both, window=window, causal=False
            )
        yield from self._cases("softcap", [9, 128, 200], ["huge"], softcap=50.0)
        yield from self._cases("softcap", [9, 128, (4, 200)], ["normal"], softcap=1.5)
        yield from self._cases("softmax scale", [9, 128], ["normal"], softmax_scale=0.25)
        if self._full:
            yield from self._cases("softcap", [(4, 300)], ["left-edge", "normal"], softcap=30.0, window=70)
            yield from self._cases("softmax scale", [130], ["normal"], softmax_scale=0.25, softcap=3.0)

    def sinks(self) -> Iterator[EdgeCase]:
        """A sink that is added in each split of a long row's keys weighs too much."""
        sizes = [1, 9, self._chunk(130), _MIX if self.mixed else [70, 9], (4, 1000 if self._gradients else 5000)]
        yield from self._cases("sinks", sizes, ["normal", "any-key"], sinks=True)
        yield from self._cases("sinks", [(5, 2)], ["normal"], sinks=True, causal=True)
        yield from self._cases("sinks", [self._chunk(130)], ["left-edge"], sinks=True, window=16)
        yield from self._cases("sinks", [self._chunk(33)], ["normal"], sinks=True, heads=10, kv_heads=2)
        yield from self._cases("sinks", [self._chunk(33)], ["normal"], sinks=True, softcap=1.5)
        if not self._gradients:
            yield from self._cases("sinks", [9, self._chunk(130)], ["normal", "negative"], sinks=True, manner="lse")

    def chunks(self) -> Iterator[EdgeCase]:
        for chunk in (1, 24, 64, 128, *((16, 200, 256) if self._full else ())):
            # Queries on both sides of a chunk's edge, and the only one just after it.
            sizes = [self._chunk(2 * chunk + 2), chunk + 1 if self.cached else (chunk // 2 + 9, 300)]
            yield from self._cases("attention chunks", sizes, ["left-edge"], attention_chunk=chunk)
        keys: dict[str, Any] = {"attention_chunk": 48}
        yield from self._cases("attention chunks", [self._chunk(98)], ["right-edge"], causal=False, **keys)
        yield from self._cases("attention chunks", [self._chunk(98), 130], ["left-edge"], window=20, **keys)
        yield from self._cases("attention chunks", [_MIX if self.mixed else [130, 49]], ["left-edge", "normal"], **keys)

    def values(self) -> Iterator[EdgeCase]:
        sizes = [2, 128, 130, (4, 1000)]
        yield from self._cases("huge logits", sizes, ["huge"])
        yield from self._cases("negative logits", sizes, ["negative"])
        if not self._gradients:  # which would not fit the type
            yield from self._cases("large values", sizes, ["large-values"])

    def packed(self) -> Iterator[EdgeCase]:
        batches = [[2, 1], [64, 128], [130, 1, 65, 17], [(40, 200), (70, 70), (5, 9)]]
        for causal in (True, False):
            yield from self._cases("packed", batches, ["normal", "right-edge"], causal=causal)
        yield from self._cases("empty sequences", [[2, 0, 1], [0, 70, 0], [(5, 0), (0, 9), (66, 66)]], ["normal"])
        if self._full:
            yield from self._cases("packed", [[200, 17, 130]], ["left-edge"], window=64)

    def caches(self) -> Iterator[EdgeCase]:
        batches = [[1], [2, 1], [64, 63, 65], [(4, 300), (4, 4), (4, 129)], [1000, 17, 256, 1]]
        yield from self._cases("cache lengths", batches, ["right-edge", "normal"], spare_slots=7)
        yield from self._cases("empty sequences", [[2, 0], [0, 130, 0]], ["normal"])
        for page_size in _STEP_PAGE_SIZES if self.mixed else (16, 64, *((1, 5, 256) if self._full else ())):
            sizes = [[page_size + 1] * 2, _MIX if self.mixed else [(4, 300), (4, 64), (4, 129)]]
            yield from self._cases("pages", sizes, ["right-edge", "normal"], page_size=page_size)
        for paging in (16, 24, 256) if self.mixed else (None, 16):
            keys = {"spare_slots": 70, "page_size": paging, "layout": "nan-in-unused-slots"}
            yield from self._cases("unused slots", [batches[1], _MIX] if self.mixed else batches, ["normal"], **keys)
        sizes = [[2, 1], _MIX if self.mixed else batches[3]]
        yield from self._cases("interleaved cache", sizes, ["normal"], kv_layout="interleaved")
        yield from self._cases("e4m3 cache", sizes, ["normal", "right-edge"], kv_dtype="e4m3")
        yield from self._cases("e4m3 cache", sizes[1:], ["normal"], kv_dtype="e4m3", kv_layout="interleaved")
        if self._full:
            yield from self._cases("pages", [[300, 17, 130]], ["left-edge"], window=70, page_size=16)
            yield from self._cases(
                "cache lengths", [[3 * n + 1 for n in range(40)]], ["right-edge"], heads=2, kv_heads=2
            )

    def steps(self, on_gpu: bool) -> Iterator[EdgeCase]:
        orders = [
            [(1, 9), (3, 5)],
            _MIX,
            sorted(_MIX),
            sorted(_MIX, reverse=True),
            [(64, 64), (1, 1), (65, 200), (2, 2)],
        ]
        yield from self._cases("mixes", orders, ["right-edge", "normal"])
        yield from self._cases("mixes", [_MIX], ["right-edge"], causal=False)
        yield from self._cases("mixes", [[(q, 70 + q) for q in (8, 9, 16, 17, 32, 33, 63, 64)]], ["right-edge"])
        yield from self._cases("mixes", [[(n % 3 + 1, n + 3) for n in range(40)]], ["any-key"], heads=2, kv_heads=2)
        yield from self._cases("mixes", [[(70, 70), (2, 5000), (1, 3)]], ["any-key"])
        yield from self._cases("softcap", [_MIX], ["normal"], softcap=1.5)
        yield from self._cases("huge logits", [_MIX], ["huge"])
        yield from self._cases("lse", [_MIX], ["normal"], manner="lse")
        padded = [[(3, 5), (0, 0)], [(0, 0), (130, 200), (0, 0), (0, 40), (1, 70), (0, 0), (0, 0)]]
        yield from self._cases("padded requests", padded, ["normal", "right-edge"])
        yield from self._cases(
            "rows of no request", [[(3, 5)], _MIX, sorted(_MIX), padded[1]], ["normal"], spare_rows=5
        )
        for layout in ("contiguous", "nan-in-unused-slots"):
            keys: dict[str, Any] = {"kv_dtype": "e4m3", "page_size": 48, "spare_slots": 70, "layout": layout}
            yield from self._cases("unused slots" if "nan" in layout else "e4m3 cache", [_MIX], ["normal"], **keys)
        singles = [(1, 30), (1, 300), (1, 5), (0, 0)]
        for first, second in ((singles, _MIX), (_MIX, singles), (_MIX, _MIX[::-1])):
            keys = {"spare_rows": 140 - sum(q for q, _ in first), "next_lengths": tuple(map(self._lengths, second))}
            yield from self._cases("a new mix", [first], ["normal"], **keys)
            if on_gpu:
                yield from self._cases("graphs", [first], ["normal"], manner="graph", **keys)
        if on_gpu:  # more tiles than SMs, and more requests than a block has threads
            yield from self._cases("long", [[(2048, 6000), *[(1, 700)] * 20, (300, 300)]], ["any-key"])
            many = [(n % 2 + 1, n % 90 + 2) for n in range(1100 if self._full else 150)]
            yield from self._cases("mixes", [many], ["any-key"], heads=2, kv_heads=2)

    def manners(self, on_gpu: bool) -> Iterator[EdgeCase]:
        if not self._gradients:
            yield from self._cases("lse", [[9] * 2, 128, (4, 1000)], ["normal", "any-key"], manner="lse")
            yield from self._cases("lse", [(5, 2)], ["normal"], manner="lse", causal=True)
            yield from self._cases("lse", [[70, 9]], ["normal"], manner="lse")
            yield from self._cases("lse", [33], ["normal"], manner="lse", softcap=1.5)
        yield from self._cases("repeated calls", [16, [128] * 2], ["normal"], manner="repeated")
        if on_gpu and not self._gradients:  # autograd runs a backward pass on the stream of its forward pass
            yield from self._cases("side streams", [128, (4, 4096)], ["normal"], manner="side-stream")
        if on_gpu:
            yield from self._cases("graphs", [128, (4, 4096)], ["normal"], manner="graph")

    def long(self, on_gpu: bool) -> Iterator[EdgeCase]:
        yield from self._cases("long", [1000], ["right-edge"], causal=False)
        keys = 4096 if self._gradients else 32_768
        yield from self._cases("long", [(4, keys)], ["right-edge", "any-key"])
        if self._full:
            yield from self._cases("long", [(1, keys + 1), (3, 5000)], ["right-edge", "any-key", "normal"])
        if on_gpu or self._full:
            yield from self._cases("long", [2600], ["normal"])
        if on_gpu:  # more tiles than SMs
            yield from self._cases("long", [8192, [1500] * 12], ["normal", "any-key"])

    def _cases(self, kind: str, sizes: Sequence[Any], patterns: Sequence[Pattern], **keys: Any) -> Iterator[EdgeCase]:
        """A size is a number of keys, a pair of queries and keys, or a list of those for a batch."""
        for size, pattern in product(sizes, patterns):
            lengths = tuple(map(self._lengths, size if isinstance(size, list) else [size]))
            yield replace(self._base, kind=kind, lengths=lengths, pattern=pattern, **keys)

    def _chunk(self, keys: int) -> tuple[int, int]:
        """As many queries as the op is meant for, over so many keys."""
        return min(keys, 4) if self.cached and not self.mixed else keys, keys

    def _lengths(self, size: int | tuple[int, int]) -> Lengths:
        return Lengths(*size) if isinstance(size, tuple) else Lengths(OPS[self._base.op].usual_q_len(size), size)
