"""From the flags of `fabench model` to the suite that it runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fabench.catalogue import KERNELS
from fabench.errors import FabenchError
from fabench.models.loading import load_config, load_tokens, most_positions
from fabench.suite import Case, Gate, Suite, Workload, format_length
from fabench.suite.case import FILE_PREFIX

_LENGTHS = (4096, 32_768, 131_072)
_CONTEXT = 2048
_STEP = 16  # tokens at a time through a cache: the most that count as decoding
TIMEOUT_S = 3600.0


def model_suite(
    name: str,
    *,
    lengths: Sequence[int],
    kernels: Sequence[str],
    baseline: str | None,
    dtype: str,
    rounds: int,
    text: Path | None,
    context: int | None,
    max_rise: float,
    max_fp8_rise: float,
    device: str | None,
    min_speedup: float | None = None,
) -> Suite:
    """The rises are in percent."""
    config = load_config(name)
    most = most_positions(config) or max(_LENGTHS)
    for flag, length in [*(("--length", length) for length in lengths), ("--context", context or 0)]:
        if length > (most_positions(config) or length):
            raise FabenchError(f"{flag} {format_length(length)}: {name} takes at most {most}")
    baseline = baseline or ("fa3" if _is_hopper(device) else "sdpa")
    kernels = tuple(dict.fromkeys([baseline, *(kernels or ("fused", "fused-fp8"))]))
    if "vllm-fa3" in kernels:
        raise FabenchError("vllm-fa3 needs --engine vllm")
    shape = shape_of(config)

    def workload(
        title: str, sizes: Sequence[int], names: Sequence[str], gates: Sequence[Gate], step: int = 0, **keys: Any
    ) -> Workload:
        keys |= {"workload": title, "op": "model", "model": name, "dtype": dtype, "causal": True, **shape}
        cases = tuple(Case(q_len=step or size, kv_len=size, **keys) for size in sorted(set(sizes)))
        return Workload(name=title, baseline=baseline, kernels=tuple(names), cases=cases, gates=tuple(gates))

    def rise_gates(names: Sequence[str]) -> list[Gate]:
        """4-bit keys have none: what they cost is for their user to weigh."""
        limits = {"fused-fp8": max_fp8_rise, "fused-k8v4": max_fp8_rise}
        judged = (kernel for kernel in names[1:] if kernel != "fused-kv4")
        return [
            Gate(kernel=kernel, metric="perplexity_rise_pct", max=limits.get(kernel, max_rise)) for kernel in judged
        ]

    lengths = lengths or [min(length, most) for length in _LENGTHS]
    workloads = [workload("generate", lengths, kernels, speed_gates(kernels, min_speedup))]
    if text is not None:
        if (tokens := len(load_tokens(name, text))) < 2:
            raise FabenchError(f"{text} has {tokens} tokens, and a perplexity needs at least 2")
        window, inputs = context or min(_CONTEXT, most), f"{FILE_PREFIX}{text}"
        prompted = [baseline, *(kernel for kernel in kernels[1:] if not KERNELS[kernel].only_caches)]
        if len(prompted) > 1 or len(kernels) == 1:
            workloads.append(workload("perplexity", [window], prompted, rise_gates(prompted), inputs=inputs))
        if any(KERNELS[kernel].cache_format for kernel in kernels) and min(window, tokens - 1) > 1:
            step = min(_STEP, window - 1)
            workloads.append(workload("cached-perplexity", [window], kernels, rise_gates(kernels), step, inputs=inputs))
    return Suite(name=f"model-{Path(name).name}", timeout_s=TIMEOUT_S, rounds=rounds, workloads=tuple(workloads))


def shape_of(config: Any) -> dict[str, Any]:
    """The case keys that describe a model's heads."""
    if not (heads := getattr(config, "num_attention_heads", None)):
        raise FabenchError(f"a {config.model_type} model has no attention heads")
    return {
        "heads": heads,
        "kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
    }


def speed_gates(kernels: Sequence[str], least: float | None) -> tuple[Gate, ...]:
    """For every kernel after the first, which is the baseline."""
    return () if least is None else tuple(Gate(kernel=kernel, metric="speedup", min=least) for kernel in kernels[1:])


def _is_hopper(device: str | None) -> bool:
    index = torch.device(device or "cuda").index or 0
    return device != "cpu" and index < torch.cuda.device_count() and torch.cuda.get_device_capability(index)[0] == 9
