"""FlashAttention-3, through its own Python interface, whoever built it."""

import importlib
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from fabench.contenders.base import Contender, Settings
from fabench.errors import install_hint
from fabench.inputs.layout import QKV, Inputs, is_packed
from fabench.inputs.work import sequence_lengths, visible_keys
from fabench.measure.replay import Call
from fabench.refusals import Unavailable, Unsupported
from fabench.results import spell
from fabench.suite import Case, KernelSpec
from fused_mqa.fallback import FA3_MODULES

INSTALL = (
    f"Install it with {install_hint('fa3')}, a third party's prebuilt wheel, "
    "or build the hopper/ folder of github.com/Dao-AILab/flash-attention."
)
KNOBS = ("num_splits", "pack_gqa")  # the settings that are keywords of every call
_TILE = 128  # rows and keys, to within a factor of two for every head_dim
_MAX_SPLITS = 256
_MAX_PARTIAL_BYTES = 2**30


def import_fa3() -> ModuleType:
    for name in FA3_MODULES:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and name.startswith(error.name or "?")):
                raise Unavailable(f"FA3 is installed but does not load: {error}. {INSTALL}") from None
    raise Unavailable(f"FA3 (flash_attn_interface) is not installed. {INSTALL}")


def hopper_sm_count(device: torch.device) -> int:
    """FA3's other builds hold FA2's algorithm, and the prebuilt ones abort the process on another GPU."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if gpu is None or gpu.major != 9:
        raise Unavailable(f"FA3 needs a Hopper GPU, and the device is {gpu.name if gpu else 'a CPU'}.")
    return gpu.multi_processor_count


class Fa3Build(Contender):
    """What all builds have in common."""

    reads_unused_slots = "FA3 reads whole tiles of a cache, so a NaN past a sequence's length reaches its output"
    reads_lengths = True  # with its first settings, which have no scheduler metadata

    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._sm_count = hopper_sm_count(device)

    def prepare(self, inputs: Inputs) -> Inputs:
        if inputs.q.dtype != inputs.k.dtype:
            raise Unsupported(f"FA3 reads an e4m3 cache only with queries in e4m3, as {self.spec.use}-fp8 has them")
        return inputs if inputs.sinks is None else replace(inputs, sinks=inputs.sinks.bfloat16())

    def is_refusal(self, error: Exception) -> bool:
        phrases = ("does not support", "only support", "should be a multiple of")
        return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)

    def _varlen_candidates(self, case: Case) -> list[Settings]:
        """FA3's own number of splits, without metadata and with it; then none, and a few that may fit better."""
        counts = (0, 1, *varlen_splits(case, self._sm_count))
        planned = [{"num_splits": count, "scheduler_metadata": True} for count in counts]
        return [{"num_splits": 0, "scheduler_metadata": False}, *planned]


class Fa3(Fa3Build):
    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._fa3 = import_fa3()

    def candidates(self, case: Case) -> list[Settings]:
        """`num_splits=0` and `pack_gqa=None` leave the choice to FA3."""
        if case.operation.mixed:
            return self._step_candidates(case)
        packings = [False, True] if case.heads > case.kv_heads else [False]
        unsplit: list[Settings] = [{"num_splits": 1, "pack_gqa": packing} for packing in packings]
        split: list[Settings] = [{"num_splits": count, "pack_gqa": None} for count in self._split_counts(case)]
        if case.operation.gradients:  # both settings are the forward pass's
            return unsplit[:1]
        if not case.operation.cached:
            return unsplit + split
        automatic: Settings = {"num_splits": 0, "pack_gqa": None}
        # Without cache_seqlens FA3 reads the whole cache, on a simpler schedule that is often faster.
        cache_is_full = not case.ragged and case.kv_len % (case.page_size or 1) == 0
        pinned = self.spec.options.get("cache_seqlens")
        ways: list[tuple[bool, bool, list[Settings]]] = []
        if pinned is not False or not cache_is_full:
            ways += [(True, True, [automatic, unsplit[-1], *split]), (True, False, [automatic, unsplit[-1]])]
        if pinned is not True and cache_is_full:
            ways += [(False, False, [automatic, *unsplit, *split])]
        return [
            choice | {"cache_seqlens": lengths, "scheduler_metadata": metadata}
            for lengths, metadata, choices in ways
            for choice in choices
        ]

    def _step_candidates(self, case: Case) -> list[Settings]:
        """FA3 always packs a group's heads unless it reads the pages through TMA, which takes whole tiles."""
        choices = [each | {"pack_gqa": None} for each in self._varlen_candidates(case)]
        if case.heads > case.kv_heads and (case.page_size or 0) >= _TILE:
            # Metadata that was made for the other packing would leave tiles out.
            choices += [{"num_splits": 1, "scheduler_metadata": False, "pack_gqa": each} for each in (False, True)]
        return choices

    def bind(self, operands: Inputs, settings: Settings) -> Call:
        return partial(_output_of, self._call(operands, settings))

    def bind_with_lse(self, operands: Inputs, settings: Settings) -> Call:
        keyword = "return_softmax_lse" if operands.case.operation.cached else "return_attn_probs"
        call = self._call(operands, settings, **{keyword: True})
        return lambda: call()[:2]

    def _call(self, operands: Inputs, settings: Settings, **more: bool) -> Call:
        case = operands.case
        keywords = operands.keywords | {name: settings[name] for name in KNOBS} | more
        if not case.operation.cached:
            function = self._fa3.flash_attn_varlen_func if is_packed(case) else self._fa3.flash_attn_func
        else:
            function = self._fa3.flash_attn_with_kvcache
            keywords |= self.planned(operands, settings)
            if not settings.get("cache_seqlens", True):
                del keywords["cache_seqlens"]
        if case.sinks and not _takes(function, "sinks"):
            raise Unsupported("this build of FA3 has no sinks")
        return partial(function, *operands.qkv, **keywords)

    def planner(self, operands: Inputs, settings: Settings) -> Call | None:
        if not settings.get("scheduler_metadata"):
            return None
        return lambda: {"scheduler_metadata": self._metadata(operands, settings)}

    def describe(self, operands: Inputs, settings: Settings) -> tuple[str, str]:
        return "fa3", spell(settings)

    def _split_counts(self, case: Case) -> list[int]:
        """Those that fill between an eighth of the SMs and eight waves of them, with a tile of keys or more each."""
        tiles = case.batch * case.kv_heads * math.ceil(case.q_len * (case.heads // case.kv_heads) / _TILE)
        if not case.operation.cached and tiles >= 2 * self._sm_count:
            return []
        most = min(_MAX_SPLITS, case.kv_len // _TILE, max(2, 8 * self._sm_count // tiles))
        least = max(2, min(self._sm_count // (8 * tiles), most // 4))
        counts = {2**power for power in range(1, 9)} | {waves * self._sm_count // tiles for waves in (1, 2)}
        return sorted(count for count in counts if least <= count <= most)

    def _metadata(self, operands: Inputs, settings: Settings) -> Tensor:
        """Untimed, as a serving engine computes it once a step for all its layers."""
        case = operands.case
        # The call takes the cache's capacity for its longest length, and the two must plan alike.
        capacity = operands.k.shape[1] * (operands.layout["page_table"].shape[1] if case.page_size else 1)
        given = {key: value for key, value in operands.keywords.items() if key in ("cu_seqlens_q", "attention_chunk")}
        given |= {"headdim_v": case.v_dim} if case.head_dim_v else {}
        return self._fa3.get_scheduler_metadata(
            *(case.batch, case.q_len, capacity, case.heads, case.kv_heads, case.head_dim),
            cache_seqlens=operands.layout["cache_seqlens"],
            qkv_dtype=operands.q.dtype,
            page_size=case.page_size,
            causal=case.causal,
            window_size=case.window_size,
            has_softcap=case.softcap > 0,
            num_splits=settings["num_splits"],
            pack_gqa=settings["pack_gqa"],
            **given,
        )


class InE4m3(Contender):
    """Gets e4m3 operands ready-made, with the finest scales that FA3 takes: one per sequence and KV head."""

    def preparation(self, case: Case) -> Literal["excluded"]:
        return "excluded"

    def prepare(self, inputs: Inputs) -> Inputs:
        return super().prepare(inputs.in_e4m3("q" if inputs.case.kv_dtype else "qkv"))

    def rounded(self, operands: Inputs, sequence: int) -> QKV:
        return operands.sequence(sequence)


class Fa3Fp8(InE4m3, Fa3): ...


def varlen_splits(case: Case, sm_count: int) -> list[int]:
    """Bounds on the splits that are worth a try where FA3 has the lengths on the device.

    It then splits only a sequence with more tiles of keys than an SM's share of all the work.
    """
    group, lengths = case.heads // case.kv_heads, sequence_lengths(case)
    keys = [int(end[-1] - first[0]) for first, end in (visible_keys(case, each) for each in lengths if each.q)]
    rows = [each.q for each in lengths if each.q]
    tiles = sum(math.ceil(q * group / _TILE) * math.ceil(kv / _TILE) for q, kv in zip(rows, keys, strict=True))
    shares = math.ceil(max(keys) / _TILE) * sm_count / max(1, tiles * case.kv_heads)
    most = min(_MAX_SPLITS, max(keys) // _TILE, _MAX_PARTIAL_BYTES // (4 * sum(rows) * case.heads * case.v_dim))
    counts = {min(most, math.ceil(shares * factor)) for factor in (0.5, 1, 2)}
    return sorted(count for count in counts if count > 1)


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def _output_of(call: Call) -> Tensor:
    result = call()
    return result[0] if isinstance(result, tuple) else result  # older builds always add the LSE
