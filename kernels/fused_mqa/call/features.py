"""One row for each option and each optional tensor of a call.

The checks, the plan's key and the operators' schemas follow from these rows. Each kernel and fallback lists the names
that it supports, and `missing` finds what a call asks for beyond those. So a new row is refused wherever it is not
listed. `SHARED` lists what a kernel gets by using `common/mask.py` and `common/scores.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import make_dataclass
from typing import Annotated, Any, NamedTuple

import torch
import triton.language as tl

from fused_mqa.call import values
from fused_mqa.config import KernelConfig, UnsupportedError

# What an option changes. A `MASK` is compiled into the kernels. A `SETTING` changes no result by more than rounding,
# so nothing has to list it.
WINDOW, MASK, SCORES, RESULT, SETTING = "window", "mask", "scores", "result", "setting"
# The entry points that take it.
PREFILL, DECODE, BOTH = ("prefill",), ("decode",), ("prefill", "decode")
DTYPES = (torch.float16, torch.bfloat16)


class Option(NamedTuple):
    kind: str
    check: Callable[[str, Any], Any]
    schema: str | None
    """Its type in a PyTorch operator. None if the checks fold it into another option."""
    calls: tuple[str, ...] = BOTH


class Options(NamedTuple):
    """Once checked, the scale is a number, `causal` is part of `window_size`, and `incoherent` of `iterations`."""

    softmax_scale: Annotated[Any, Option(SCORES, values.finite_or_none, "float")] = None
    causal: Annotated[bool, Option(WINDOW, values.flag, None)] = False
    window_size: Annotated[tuple[int, int], Option(WINDOW, values.window, "SymInt[]")] = (-1, -1)
    softcap: Annotated[float, Option(SCORES, values.positive_or_0, "float")] = 0.0
    rotary_interleaved: Annotated[bool, Option(SETTING, values.flag, "bool")] = True
    return_softmax_lse: Annotated[bool, Option(RESULT, values.flag, "bool")] = False
    config: Annotated[KernelConfig | None, Option(SETTING, values.kernel_config, "int[]")] = None
    num_splits: Annotated[int, Option(SETTING, values.count, "int", DECODE)] = 0
    pack_gqa: Annotated[bool | None, Option(SETTING, values.flag_or_none, "bool?", DECODE)] = None
    sm_margin: Annotated[int, Option(SETTING, values.count, "int", DECODE)] = 0
    deterministic: Annotated[bool, Option(SETTING, values.flag, "bool", PREFILL)] = False
    fp8: Annotated[bool, Option(SETTING, values.flag, "bool")] = False
    incoherent: Annotated[bool, Option(SETTING, values.flag, None, PREFILL)] = True
    seed: Annotated[int, Option(SETTING, values.check_count, "int", PREFILL)] = 42
    iterations: Annotated[int, Option(SETTING, values.check_count, "int", PREFILL)] = 1
    qk_int8: Annotated[bool, Option(SETTING, values.flag, "bool", PREFILL)] = False
    attention_chunk: Annotated[int, Option(MASK, values.count, "int")] = 0


class TensorRow(NamedTuple):
    group: str | None
    """The field of `Problem` whose tuple holds it, or None if it is a field itself."""
    dtypes: tuple[torch.dtype, ...] = ()
    """Empty if they depend on other arguments."""
    calls: tuple[str, ...] = BOTH


_INDEX, _FLOAT = (torch.int32,), (*DTYPES, torch.float32)
TENSORS = {
    "sinks": TensorRow(None, _FLOAT),
    "qv": TensorRow(None, (), DECODE),
    "rotary_cos": TensorRow("rotary"),
    "rotary_sin": TensorRow("rotary"),
    "rotary_seqlens": TensorRow("rotary", _INDEX, DECODE),
    "q_descale": TensorRow("descales"),
    "k_descale": TensorRow("descales"),
    "v_descale": TensorRow("descales"),
    "cu_seqlens_q": TensorRow("packing", _INDEX),
    "cu_seqlens_k": TensorRow("packing", _INDEX, PREFILL),
    "seqused_q": TensorRow("packing", _INDEX, PREFILL),
    "seqused_k": TensorRow("packing", _INDEX, PREFILL),
    "cache_seqlens": TensorRow("cache", _INDEX, DECODE),
    "cache_batch_idx": TensorRow("cache", _INDEX, DECODE),
    "cache_leftpad": TensorRow("cache", _INDEX, DECODE),
    "page_table": TensorRow("cache", _INDEX, DECODE),
    "k": TensorRow("new", (), DECODE),
    "v": TensorRow("new", (), DECODE),
}
OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()}


def options_of(*kinds: str) -> tuple[str, ...]:
    return tuple(name for name, row in OPTIONS.items() if row.kind in kinds)


def tensors_of(*groups: str | None) -> tuple[str, ...]:
    return tuple(name for name, row in TENSORS.items() if row.group in groups)


# Keywords of `reference.attention` too.
WEIGHING = (*options_of(WINDOW, MASK, SCORES), "sinks")
SHARED = frozenset({*WEIGHING, "return_softmax_lse"})

_MaskOptions = make_dataclass("MaskOptions", options_of(MASK), frozen=True)


class Mask(tl.constexpr):
    """The `MASK` options as a kernel's constant, with an attribute for each."""

    def __init__(self, *options: Any) -> None:
        super().__init__(_MaskOptions(*options))
        for name, value in vars(self.value).items():
            setattr(self, name, value)
        self._hash = hash(options)

    def __hash__(self) -> int:  # Triton's own takes ten times as long, and each choice of tiles takes it
        return self._hash


class Summary(NamedTuple):
    """What follows from a call's checked options."""

    used: frozenset[str]
    """Those that are neither at their default nor a `SETTING`."""
    mask: Mask
    has_mask: bool
    """Whether any `MASK` option is used."""
    has_linear_scores: bool
    """Whether a logit is a multiple of its product, so that taking a constant off a row's products moves no weight."""


_last: tuple[Any, Any] = None, None


def summary(options: Options) -> Summary:
    global _last  # a call asks several times, and hashing its options takes longer than all else here
    if (known := _last)[0] is not options:
        known = _last = options, _summary(options)
    return known[1]


@functools.lru_cache(maxsize=1024)
def _summary(options: Options) -> Summary:
    named, defaults = options._asdict(), Options._field_defaults
    used = frozenset(name for name, x in named.items() if x != defaults[name] and OPTIONS[name].kind != SETTING)
    mask = Mask(*(named[name] for name in options_of(MASK)))
    is_linear = used & {*options_of(SCORES)} <= {"softmax_scale"}
    return Summary(used, mask, not used.isdisjoint(options_of(MASK)), is_linear)


def missing(used: frozenset[str], supported: frozenset[str]) -> str:
    """The features that a call uses beyond the `supported` ones, as text."""
    return ", ".join(sorted(used - supported))


def require(used: frozenset[str], supported: frozenset[str], who: str) -> None:
    if names := missing(used, supported):
        raise UnsupportedError(f"{who} does not support {names}")
