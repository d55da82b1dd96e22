"""Measures what fewer bits cost on given tensors, and picks the fastest setting that meets a tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fused_mqa import reference
from fused_mqa.api import attention, prefill_problem
from fused_mqa.call.features import WEIGHING
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.common import devices
from fused_mqa.dispatch.planner import Planner
from fused_mqa.fallback import pytorch
from fused_mqa.formats import codes, rotation
from fused_mqa.formats.prepare import prepare
from fused_mqa.kv_cache import KVCache

_ROTARY_OPTIONS = ("rotary_cos", "rotary_sin", "rotary_interleaved")
_SETTINGS: dict[str, dict[str, Any]] = {
    "FP8": {"fp8": True, "iterations": 1},
    "FP8 with 2 rotation iterations": {"fp8": True, "iterations": 2},
    "FP8 with int8 Q and K": {"fp8": True, "iterations": 1, "qk_int8": True},
    "int8 Q and K with 16-bit V": {"fp8": False, "iterations": 1, "qk_int8": True},
    "16 bits": {"fp8": False},
}
# e4m3 is not among them, since int8 takes the same bytes and errs less.
_CACHES = {"an int4 cache": "int4", "a k8v4 cache": "k8v4", "an int8 cache": "int8", "16 bits": None}
# A setting's name, its keywords, and the output with them.
_Trials = Iterator[tuple[str, dict[str, Any], torch.Tensor]]


@dataclass(frozen=True)
class Choice:
    options: dict[str, Any]
    """Keywords for `attention`, or for `KVCache`."""
    error: float
    """The relative L2 error with them, on the sampled rows."""
    meets_tolerance: bool
    reason: str
    errors: dict[str, float]
    """The error of each setting that was tried, fastest first."""


def _in_16_bits(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Problem:
    problem = prefill_problem(q, k, v, **options)
    if problem.q.dtype == E4M3:
        raise TypeError("q must be float16 or bfloat16: e4m3 operands are rounded already")
    return problem


def choose_precision(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    tolerance: float,
    rows: int = 64,
    seed: int = 42,
    cache: bool = False,
    **options: Any,
) -> Choice:
    """Tries FP8, a second rotation, int8 Q and K with FP8 and then 16-bit V, and 16 bits, until one meets `tolerance`.

    With `cache` it tries the formats of a `KVCache` that holds k and v instead: int4, k8v4, int8 and 16 bits.

    The error is the L2 norm of the difference from float64 over that of the result, on `rows` query positions.
    `options` are the mask, score and RoPE keywords of `attention`. It runs the kernels and waits for them, so call it
    once for a layer, not in each step.
    """
    if unknown := options.keys() - {*WEIGHING, *_ROTARY_OPTIONS}:
        raise TypeError(f"choose_precision takes no {', '.join(sorted(unknown))}")
    if not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise ValueError(f"tolerance must be a positive number, not {tolerance!r}")
    if type(rows) is not int or rows < 1:
        raise ValueError(f"rows must be a positive integer, not {rows!r}")
    problem = _in_16_bits(q, k, v, seed=seed, **options)
    if q.numel() == 0 or k.numel() == 0:
        raise ValueError("q and k must not be empty: there would be nothing to measure")
    # From the last row back, so that a sample of one has the longest row.
    sample = torch.linspace(q.shape[1] - 1, 0, min(rows, q.shape[1]), device=q.device).round().long()
    errors: dict[str, float] = {}
    with torch.no_grad():
        exact = _exact(problem, sample)
        trials = _cache_trials(problem, seed) if cache else _prefill_trials(problem, seed, options)
        for name, setting, out in trials:
            chosen, errors[name] = setting, _error(out[:, sample], exact)
            if errors[name] <= tolerance:
                break
    reason = _reason(errors, tolerance, exact, q)
    if not (cache or devices.has_fp8(q.device)):
        reason += f" FP8 does not run on {q.device}."
    return Choice(chosen, errors[name], errors[name] <= tolerance, reason, errors)


def _prefill_trials(problem: Problem, seed: int, options: dict[str, Any]) -> _Trials:
    for name, setting in _SETTINGS.items():
        rounds = "iterations" in setting
        if not rounds or (devices.has_fp8 if setting["fp8"] else devices.runs_triton)(problem.q.device):
            chosen = {**setting, "seed": seed} if rounds else dict(setting)
            yield name, chosen, attention(problem.q, problem.k, problem.v, **options, **chosen)


def _cache_trials(problem: Problem, seed: int) -> _Trials:
    q, k = pytorch.with_rope(problem, problem.q, problem.k)
    for name, format in _CACHES.items():
        chosen: dict[str, Any] = {"format": format, "seed": seed} if format else {"format": None}
        cache = KVCache(*k.shape, dtype=k.dtype, device=k.device, **chosen)
        cache.append(k, problem.v)
        yield name, chosen, cache.attend(q, **problem.weighing)


def _exact(problem: Problem, sample: torch.Tensor) -> torch.Tensor:
    results = []
    for entry in range(problem.sequences):  # one at a time, as float64 takes four times the memory
        q, k, v = (x[entry, None].double() for x in (problem.q, problem.k, problem.v))
        results.append(reference.attention(*pytorch.with_rope(problem, q, k), v, rows=sample, **problem.weighing))
    return torch.cat(results)


def _error(out: torch.Tensor, exact: torch.Tensor) -> float:
    return float((out.double() - exact).norm() / exact.norm().clamp(min=1e-300))


def _reason(errors: dict[str, float], tolerance: float, exact: torch.Tensor, q: torch.Tensor) -> str:
    *rejected, (name, error) = errors.items()
    within = error <= tolerance
    parts = [f"Chose {name}: its error of {error:.2g} {'is within' if within else 'exceeds'} {tolerance:g}."]
    if rejected:
        parts.append("Over the tolerance: " + "; ".join(f"{name}, {error:.2g}" for name, error in rejected) + ".")
    if not within:
        if math.isnan(error):
            parts.append("The inputs or the result hold a NaN or an infinity.")
        elif (rounding := _error(exact.half(), exact)) > tolerance and math.isfinite(rounding):
            parts.append(f"Even fp16's rounding of the exact result exceeds it, at {rounding:.2g}.")
        elif q.dtype == torch.bfloat16:
            parts.append("fp16 inputs have three more bits than bf16.")
    return " ".join(parts)


def round_trip(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    incoherent: bool = True,
    seed: int = 42,
    iterations: int = 1,
    qk_int8: bool = False,
    softcap: float = 0.0,
    fp8: bool = True,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """q, k and v as the FP8 kernels see them, in float32: smoothed, rotated, rounded and scaled back.

    Exact attention over them shows the error of quantisation alone. With a `softcap`, k is not smoothed. With
    `fp8=False`, which needs `qk_int8`, v stays as it is.
    """
    if not (fp8 or qk_int8):
        raise ValueError("fp8=False needs qk_int8=True: nothing would be rounded")
    problem = _in_16_bits(
        q, k, v, fp8=fp8, incoherent=incoherent, seed=seed, iterations=iterations, qk_int8=qk_int8, softcap=softcap
    )
    Planner(problem)  # raises where there is no FP8
    if q.numel() == 0 or k.numel() == 0:
        return q.float(), k.float(), v.float()
    with devices.current(q.device):
        made = prepare(problem.aligned(), round_q=True)
    (batch, k_len, kv_heads, head_dim), dim = k.shape, problem.tile_dim
    gain = rotation.gain(head_dim, problem.options.iterations)
    queries = made.q.float().mul_((made.factors.q_scale.transpose(1, 2) * gain)[..., None])
    keys = (made.k.float() * (made.factors.k_scale.T * gain)[:, None, :, None]).reshape(batch, -1, kv_heads, dim)
    if not fp8:
        return queries[..., :head_dim], keys[:, :k_len, :, :head_dim], v.float()
    # Undoes `key_order`, which swaps two axes within each 16 keys.
    values = made.v.float().permute(0, 3, 2, 1).reshape(-1, codes.BLOCK // 16, 4, 2, 2, kv_heads, dim).transpose(2, 3)
    values = values.reshape(batch, -1, kv_heads, dim) * made.factors.v_scale[:, None, :, None]
    return queries[..., :head_dim], keys[:, :k_len, :, :head_dim], values[:, :k_len, :, : problem.v_dim]
