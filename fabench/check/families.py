"""The cases of `fabench check` that test each feature alone, at the sizes where kernels go wrong."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any

from fabench.check import sparse_cases
from fabench.check.cases import EdgeCase, Pattern
from fabench.check.features import LATENT
from fabench.inputs.work import Lengths

PROPERTIES = ("batch invariance", "chunk invariance")
_TILES = (16, 32, 64, 128, 192, 256, 512)
_FULL_TILES = (*_TILES, 96, 384, 1024)
_THIN = 4
_GROUPS = ((2, 2), (8, 1), (6, 2), (10, 2), (6, 1), (7, 1), (12, 1))
_FULL_GROUPS = (*_GROUPS, (1, 1), (5, 1), (24, 2), (28, 4), (32, 1), (71, 1))
_MIX = [(1, 200), (130, 300), (1, 17), (5, 70)]  # single tokens, a chunk and a draft
_STEP_PAGE_SIZES = (1, 7, 16, 24, 48, 64, 256)
_HEAD_DIMS = (64, 96, 128, 256)
_FULL_HEAD_DIMS = (*_HEAD_DIMS, 8, 32, 72, 136)
_NARROW_VALUES = ((128, 64), (192, 128))  # the widths of K and V
_FULL_NARROW_VALUES = (*_NARROW_VALUES, (72, 24), (256, 128), (192, 160))


def single_cases(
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
    if base.operation.sparse:
        families = [sparse_cases.single_cases(base, full, on_gpu, other_widths)]
    kinds = defaultdict(list)
    for case in dict.fromkeys(chain(*families)):
        if not (case.latent and case.kv_layout == "interleaved"):
            kinds[case.kind].append(case)
    ordered = (sorted(cases, key=lambda case: case.size) for cases in kinds.values())
    return [case for cases in ordered for case in cases[:: max(1, len(cases) // _THIN) if thin else 1]]


def property_cases(base: EdgeCase, on_gpu: bool) -> list[EdgeCase]:
    return [] if base.operation.gradients else list(_Maker(base, False).properties(on_gpu))


class _Maker:
    def __init__(self, base: EdgeCase, full: bool) -> None:
        self._base = base
        self._full = full
        self.cached = base.operation.cached
        self.mixed = base.operation.mixed
        self._gradients = base.operation.gradients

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
        yield from self._cases("no causal mask", [self._chunk(128), self._chunk(130)], ["right-edge"], causal=False)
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
        keys = LATENT | {"heads": 16}
        ragged: list[Any] = _MIX if self.mixed else [(2, 130), (2, 64), (2, 2)]
        yield from self._cases("latent", [33, ragged], ["normal", "right-edge"], **keys)
        yield from self._cases("latent", [ragged], ["normal"], spare_slots=70, nan_in_unused_slots=True, **keys)
        yield from self._cases("latent", [ragged], ["any-key"], lse=True, **keys)
        yield from self._cases("latent", [ragged], ["normal"], sinks=True, **keys | {"page_size": 16})
        yield from self._cases("latent", [[70, 9]], ["any-key"], **keys | {"head_dim": 512, "head_dim_v": None})
        if on_gpu:
            yield from self._cases("latent", [[5000, 17, 700]], ["any-key"], manner="graph", **keys)
            yield from self._cases("latent", [[(4, 3000), (4, 129)]], ["right-edge"], **keys | {"heads": 128})

    def masks(self) -> Iterator[EdgeCase]:
        without_keys: list[Any] = [(2, 1), (70, 3), (256, 128), (300, 70)]
        if self.cached:
            without_keys = [(2, 1), (5, 2), [(1, 128), (1, 0)]]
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
        for left, right in ((3, 40), (40, 3), (-1, 2), (16, -1)):
            keys: dict[str, Any] = {"window": left, "window_right": right, "causal": False}
            yield from self._cases("window sides", [(8, 130) if self.cached else 130], ["edges"], **keys)
        yield from self._cases("softcap", [9, 128, 200], ["huge"], softcap=50.0)
        yield from self._cases("softcap", [9, 128, (4, 200)], ["normal"], softcap=1.5)
        yield from self._cases("softmax scale", [9, 128], ["normal"], softmax_scale=0.2)
        if self._full:
            yield from self._cases("softcap", [(4, 300)], ["left-edge", "normal"], softcap=30.0, window=70)
            yield from self._cases("softmax scale", [130], ["normal"], softmax_scale=0.2, softcap=3.0)

    def sinks(self) -> Iterator[EdgeCase]:
        """A sink that is added in each split of a long row's keys weighs too much."""
        sizes = [1, 9, self._chunk(130), _MIX if self.mixed else [70, 9], (4, 1000 if self._gradients else 5000)]
        yield from self._cases("sinks", sizes, ["normal", "any-key"], sinks=True)
        yield from self._cases("sinks", [(5, 2)], ["normal"], sinks=True, causal=True)
        yield from self._cases("sinks", [self._chunk(130)], ["left-edge"], sinks=True, window=16)
        yield from self._cases("sinks", [self._chunk(33)], ["normal"], sinks=True, heads=10, kv_heads=2)
        yield from self._cases("sinks", [self._chunk(33)], ["normal"], sinks=True, softcap=1.5)
        if not self._gradients:
            yield from self._cases("sinks", [9, self._chunk(130)], ["normal", "negative"], sinks=True, lse=True)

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
        for size in dict.fromkeys((self._base.page_size or 16, 256)):
            sizes = [[2 * size] * 2, [3 * size + 5, size + 1, 2 * size + 3]]
            yield from self._cases("shared pages", sizes, ["any-key", "normal"], page_size=size, shared_pages=True)
        if self._base.page_size and not self.mixed:
            yield from self._cases("contiguous cache", [128, [130, 17]], ["right-edge"], page_size=None)
        for paging in (16, 24, 256) if self.mixed else (None, 16):
            keys = {"spare_slots": 70, "page_size": paging, "nan_in_unused_slots": True}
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
        yield from self._cases("lse", [_MIX], ["normal"], lse=True)
        padded = [[(3, 5), (0, 0)], [(0, 0), (130, 200), (0, 0), (0, 40), (1, 70), (0, 0), (0, 0)]]
        yield from self._cases("padded requests", padded, ["normal", "right-edge"])
        yield from self._cases(
            "rows of no request", [[(3, 5)], _MIX, sorted(_MIX), padded[1]], ["normal"], spare_rows=5
        )
        keys: dict[str, Any] = {"kv_dtype": "e4m3", "page_size": 48, "spare_slots": 70}
        yield from self._cases("e4m3 cache", [_MIX], ["normal"], **keys)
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
            yield from self._cases("lse", [[9] * 2, 128, (4, 1000)], ["normal", "any-key"], lse=True)
            yield from self._cases("lse", [(5, 2)], ["normal"], lse=True, causal=True)
            yield from self._cases("lse", [[70, 9]], ["normal"], lse=True)
            yield from self._cases("lse", [33], ["normal"], lse=True, softcap=1.5)
        yield from self._cases("repeated calls", [16, [128] * 2], ["normal"], manner="repeated")
        yield from self._cases("overlapping calls", [16, [128] * 2], ["normal"], manner="overlapping")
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

    def properties(self, on_gpu: bool) -> Iterator[EdgeCase]:
        """On a GPU, with enough keys and sequences to change how a kernel splits its work."""
        keys, others = (4096 if self.cached else 1024, 40) if on_gpu else (256, 2)
        ragged = [keys, *(2 * keys // number for number in range(1, others + 1)), *[(130, 300)] * self.mixed]
        yield from self._cases(PROPERTIES[0], [[keys] * others, ragged], ["normal"], manner="alone")
        prompts = [self._chunk(length) for length in ((2304, 2300) if on_gpu else (256, 200))]
        yield from self._cases(PROPERTIES[1], prompts, ["normal"], manner="in-chunks", causal=True)

    def _cases(self, kind: str, sizes: Sequence[Any], patterns: Sequence[Pattern], **keys: Any) -> Iterator[EdgeCase]:
        """A size is a number of keys, a pair of queries and keys, or a list of those for a batch."""
        for size, pattern in product(sizes, patterns):
            lengths = tuple(map(self._lengths, size if isinstance(size, list) else [size]))
            yield replace(self._base, kind=kind, lengths=lengths, pattern=pattern, **keys)

    def _chunk(self, keys: int) -> tuple[int, int]:
        """As many queries as the op is meant for, over so many keys."""
        return min(keys, 4) if self.cached and not self.mixed else keys, keys

    def _lengths(self, size: int | tuple[int, int]) -> Lengths:
        return Lengths(*size) if isinstance(size, tuple) else Lengths(self._base.operation.usual_q_len(size), size)
