"""The masks that transformers asks us for. To a model each is what its eager attention would get, or SDPA's None.

transformers describes a mask as a function of positions, which it composes from a few closures. We read those back
into a `Pattern`. A closure that we do not know makes a dense mask, so a new one costs speed and never the result.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fused_mqa.integrations.deferred import Deferred
from fused_mqa.integrations.pattern import Pattern

NEEDS_MASK: set[str] = set()
"""The types of the loaded models in which None cannot stand for a causal mask."""


class Mask(Deferred):
    """An additive [batch, 1, q_len, kv_len] mask."""

    pattern: Pattern

    @classmethod
    def of(cls, pattern: Pattern, dtype: torch.dtype) -> "Mask":
        mask = cls.shaped((pattern.batch, 1, pattern.q_len, pattern.kv_len), dtype, pattern.device)
        mask.pattern = pattern
        return mask

    def compute(self) -> Tensor:
        return additive(self.pattern.dense(), self.dtype)

    def moved(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return Mask.of(self.pattern.on(device), dtype) if dtype == self.dtype else super().moved(dtype, device)

    def __getitem__(self, index: Any) -> Tensor:
        """A run of queries keeps the pattern. Gemma 4 takes one for the layers that share their keys."""
        if self.is_intact and isinstance(index, tuple) and [type(each) for each in index] == [slice] * 4:
            batch, heads, queries, keys = (range(size)[each] for size, each in zip(self.shape, index, strict=True))
            pattern = self.pattern
            if (batch, heads, keys) == (range(pattern.batch), range(1), range(pattern.kv_len)) and queries.step == 1:
                if len(queries) < pattern.q_len:
                    pattern = replace(pattern, q_len=len(queries), first=pattern.first + queries.start)
                return Mask.of(pattern, self.dtype)
        return self.computed()[index]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), torch.finfo(dtype).min)


def make_mask(**arguments: Any) -> Tensor | None:
    """Takes the keywords of transformers' `sdpa_mask`."""
    q_len, kv_len = arguments.get("q_length"), arguments["kv_length"]
    function, kept = arguments.get("mask_function", masking_utils.causal_mask_function), arguments.get("attention_mask")
    if q_len is None:  # early releases of transformers 5 give the queries' positions
        positions = arguments["cache_position"]
        q_len, q_offset = len(positions), positions[0]
    else:
        q_offset = arguments.get("q_offset", 0)
    kv_offset, may_skip = arguments.get("kv_offset", 0), arguments.get("allow_is_causal_skip", True)
    may_wait = not torch.compiler.is_compiling() and not _is_capturing()
    if kept is not None:
        kept = masking_utils.prepare_padding_mask(kept, kv_len, kv_offset)[:, kv_offset : kv_offset + kv_len]
    if q_len == 1 and not may_skip and "allow_is_bidirectional_skip" not in arguments:
        return _single_query_mask(arguments) if may_wait else _dense(arguments)
    if may_wait:
        q_offset, kept = int(q_offset), None if kept is None or bool(kept.all()) else kept
    elif isinstance(q_offset, Tensor):
        return _dense(arguments)

    if kept is None:
        if function is masking_utils.bidirectional_mask_function and arguments.get("allow_is_bidirectional_skip"):
            return None
        is_whole = q_len in (1, kv_len) and q_offset + q_len == kv_offset + kv_len
        if function is masking_utils.causal_mask_function and may_skip and is_whole and _takes_none(arguments):
            return None
    if torch.compiler.is_compiling() or (kept is not None and not may_wait):
        return _dense(arguments)
    device = torch.empty(0, device=arguments.get("device") or arguments["cache_position"].device).device
    whole = Pattern(arguments["batch_size"], q_len, kv_len, q_offset - kv_offset, device, kept=kept)
    pattern = _restricted(whole, function, kv_offset, may_wait)
    return _dense(arguments) if pattern is None else Mask.of(pattern, arguments.get("dtype", torch.float32))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _takes_none(arguments: dict[str, Any]) -> bool:
    """Layers that share their keys may drop queries, and None would not tell us which."""
    config = arguments.get("config")
    return getattr(config, "model_type", "") not in NEEDS_MASK and not getattr(config, "num_kv_shared_layers", 0)


def _dense(arguments: dict[str, Any]) -> Tensor:
    seen = masking_utils.sdpa_mask(**arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return additive(seen, arguments.get("dtype", torch.float32))


def _single_query_mask(arguments: dict[str, Any]) -> Tensor:
    """A step over a static cache. `generate` compiles those, and passes this in, so it has to be a plain tensor.

    Where each row sees one span of keys, its two ends ride on the tensor. Whatever is computed from it lacks them.
    """
    with torch.inference_mode(False):  # or the tensor would not count its changes
        mask: Any = _dense(arguments).contiguous()
    seen = mask[:, 0, 0] == 0
    starts = (seen.cumsum(1) == 0).sum(1, dtype=torch.int32)
    ends = seen.shape[1] - (seen.flip(1).cumsum(1) == 0).sum(1, dtype=torch.int32)
    facts = torch.stack([seen.sum(1) == (ends - starts).clamp(min=0), ends == seen.shape[1]])
    is_one_span, mask.fused_mqa_sees_last_key = facts.all(1).tolist()
    if is_one_span:
        mask.fused_mqa_span, mask.fused_mqa_version = (starts, ends), mask._version
    return mask


def span_of(mask: Any) -> tuple[Tensor, Tensor] | None:
    """The first key and the end of each row, if `_single_query_mask` found them."""
    span = getattr(mask, "fused_mqa_span", None)
    if span is None or not (torch.compiler.is_compiling() or mask._version == mask.fused_mqa_version):
        return None
    return span


def _restricted(pattern: Pattern, function: Any, kv_offset: int, may_wait: bool) -> Pattern | None:
    """`pattern` under a mask function, or None if that has a part that we do not know."""
    left, right = pattern.window_size
    keys = slice(kv_offset, kv_offset + pattern.kv_len)
    parts = list(_parts(function, may_wait))
    is_packed = any(name == "packed_sequence_mask_function" for name, _, _ in parts)
    for name, values, positions in parts:
        if positions is not None and not is_packed:  # only within a document do they rise in steps of one
            return None
        if name == "causal_mask_function":
            right = 0
        elif name == "sliding_window_overlay" and left < 0 < values["sliding_window"]:
            left = values["sliding_window"] - 1
        elif name == "sliding_window_bidirectional_overlay" and left < 0 and right < 0:
            left = right = values["sliding_window"]
        elif name == "packed_sequence_mask_function" and may_wait:
            pattern = pattern.split(values["packed_sequence_mask"][:, keys])
        elif name == "chunked_overlay" and may_wait:
            size = values["chunk_size"]
            if pattern.kept is None and not is_packed and not ((kv_offset - values["left_padding"]) % size).any():
                pattern = replace(pattern, chunk=size)
            else:
                at = torch.arange(keys.start, keys.stop, device=pattern.device) if positions is None else positions
                pattern = pattern.split((at - values["left_padding"][:, None]) // size)
        elif name != "bidirectional_mask_function":
            return None
    return replace(pattern, window_size=(left, right))


def _parts(function: Any, may_wait: bool, positions: Any = None) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """Of each function that must hold: its maker's name and arguments, and the positions that it gets for indices."""
    name, values = _closure(function)
    if name == "and_masks":
        for part in values["mask_functions"]:
            yield from _parts(part, may_wait, positions)
    elif name == "remap_positions_for_packed_sequence":
        yield from _parts(values["mask_function"], may_wait, values["position_ids"])
    elif name == "or_masks" and may_wait and all(map(_adds_nothing, values["mask_functions"][1:])):
        yield from _parts(values["mask_functions"][0], may_wait, positions)
    else:
        yield name, values, positions


def _adds_nothing(function: Any) -> bool:
    """The overlay of a multimodal model, on a text without images."""
    name, values = _closure(function)
    return name == "blockwise_overlay" and bool((values["block_sequence_ids"] < 0).all())


def _closure(function: Any) -> tuple[str, dict[str, Any]]:
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return "", {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__qualname__.partition(".")[0], {name: cell.cell_contents for name, cell in cells}
