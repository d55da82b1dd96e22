"""Compiles the kernels of an engine's steps beforehand, so that no request waits for a compiler."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fused_mqa import api
from fused_mqa.call import checks
from fused_mqa.call.features import tensors_of
from fused_mqa.call.problem import Bounds, Problem
from fused_mqa.call.storage import E4M3, Cached, CacheFormat, Descales, Packing
from fused_mqa.common import devices
from fused_mqa.common.integers import next_power_of_2
from fused_mqa.common.launcher import Recorded
from fused_mqa.common.recording import Operand, recording, without_memory
from fused_mqa.config import padded_dim
from fused_mqa.dispatch import plan
from fused_mqa.dispatch.planner import Planner
from fused_mqa.dispatch.routes import Copied, InPlace, Route
from fused_mqa.prefill.hopper.merge import ROOM
from fused_mqa.prefill.staging import ROOM_BYTES

_PER_REQUEST = {*tensors_of("cache", "descales"), "qv"}
_FROM_THE_STEP = {"cu_seqlens_q", "max_seqlen_q", "cache_seqlens", "out", "k", "v"}


def warm_up(
    k_cache: Tensor, v_cache: Tensor, *, heads: int, max_batch: int = 256, max_tokens: int = 8192,
    dtype: torch.dtype | None = None, page_table: Tensor | None = None, **options: Any,
) -> int:  # fmt: skip
    """Compiles, in parallel, every kernel that a step over such a paged cache can launch. Returns how many were new.

    A step has packed queries of `heads` heads in `dtype`, which is by default the cache's, or bfloat16 over e4m3. It
    has up to `max_batch` requests and `max_tokens` tokens. `options` are those of `plan_step`. Give the engine's
    `page_table`, of which only the width counts, or every width is covered, which takes longer. Nothing is launched.
    """
    for name, value in (("heads", heads), ("max_batch", max_batch), ("max_tokens", max_tokens)):
        if checks.check_count(name, value) == 0:
            raise ValueError(f"{name} must be at least 1")
    if given := sorted(_FROM_THE_STEP & options.keys()):
        raise TypeError(f"warm_up covers every step, so it takes no {given[0]}")
    codes = options["format"] if isinstance(options.get("format"), CacheFormat) else None
    usual = {name: x for name, x in options.items() if not (codes and name in api.CODE_KEYWORDS)}
    checks.check_keywords(api.fused_mqa_kernel, usual)
    if checks.check_tensor("k_cache", k_cache).ndim != 4:
        raise ValueError(f"k_cache must be [pages, page_size, kv_heads, dim], but its shape is {list(k_cache.shape)}")
    dtype = dtype or (torch.bfloat16 if k_cache.dtype == E4M3 else k_cache.dtype)
    widths = spread(len(k_cache)) if page_table is None else [checks.check_tensor("page_table", page_table).shape[-1]]
    dim = k_cache.shape[3] * (codes.keys.parts if codes else 1)
    q, numbers = k_cache.new_empty(1, heads, dim, dtype=dtype), k_cache.new_zeros(2, dtype=torch.int32)
    one = {name: x[:1] if isinstance(x, Tensor) and name in _PER_REQUEST else x for name, x in options.items()}
    one |= {"cu_seqlens_q": numbers, "max_seqlen_q": 1, "cache_seqlens": numbers[:1], "page_table": numbers[None]}
    model = checks.checked(api.cached_problem(q, k_cache, v_cache, one))
    if (planner := Planner(model)).path == "reference":
        return 0
    # A latent kernel is compiled for each number of tiles that a request's rows fill, up to 16.
    steps = _steps(min(max_batch, checks.MAX_REQUESTS), max_tokens, 1.03 if model.is_latent else 1.15)
    return compile_ahead(_distinct_steps(planner, model, steps, widths), k_cache.device)


def compile_ahead(calls: Iterable[Callable[[], object]], device: torch.device) -> int:
    """Compiles, in parallel, the kernels that these calls would launch, and returns how many were new.

    The calls' PyTorch operations do run. An entry point that keeps its launches must go through `run_stages`.
    """
    if devices.INTERPRETED or devices.choose_path(device, None) == "reference":
        return 0
    found: dict[Any, Recorded] = {}
    with devices.current(device):
        for call in calls:
            with recording() as recorded:
                call()
            for launch in recorded:
                if (own := launch.kernel.key(launch.arguments)) not in launch.kernel.compiled:
                    found.setdefault((launch.kernel, own), without_memory(launch))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda launch: _compile(launch, device), found.values()))
    return len(found)


def run_stages(problem: Problem, planner: Planner | None = None, route: Route | None = None) -> None:
    """Runs a checked problem, and keeps no plan of it."""
    planner = planner or Planner(problem)
    stages = plan.Stages(problem, route or planner.route(problem), planner.path == "hopper")
    stages.run(problem, *stages.allocate(problem))


def scratch_bytes(kv_heads: int, head_dim: int, max_len: int, *, copies: bool) -> int:
    """The most scratch memory that a step takes, but for copies of q. Some steps make `copies` of their keys."""
    dim = padded_dim(head_dim)
    partial_results = 4 * ROOM.value * (dim + 2)
    return 2 * partial_results + (max(ROOM_BYTES, 4 * kv_heads * dim * max_len) if copies else 0)


def spread(high: int, every: int = 1, growth: float = 2.0) -> list[int]:
    """All numbers up to `every`, and then some up to `high`. Choices change at powers of two, so those are in."""
    grown = [math.ceil(every * growth**power) for power in range(math.ceil(math.log(max(high / every, 1), growth)))]
    powers = [(1 << power) + offset for power in range(high.bit_length()) for offset in (0, 1)]
    return sorted({x for x in (*range(1, every), *grown, *powers, high) if x <= high})


def _steps(max_batch: int, max_tokens: int, growth: float) -> Iterator[tuple[int, int, int]]:
    """(requests, the longest one's tokens, all tokens)."""
    for batch, longest in product(spread(min(max_batch, max_tokens), 48, 1.06), spread(max_tokens, 24, growth)):
        for tokens in {min(longest + batch - 1, max_tokens), min(batch * longest, max_tokens)}:
            yield batch, longest, tokens


def _distinct_steps(
    planner: Planner, model: Problem, steps: Iterator[tuple[int, int, int]], widths: list[int]
) -> Iterator[Callable[[], None]]:
    """A call for each step that may launch other kernels than those before it."""
    assert model.cache
    device, (_, _, heads, dim), seen = model.k.device, model.q.shape, set()
    for (batch, longest, tokens), width in product(steps, widths[::-1]):  # a route's widest table launches the most
        problem = replace(
            model,
            q=Operand((1, tokens, heads, dim), model.q.dtype, device),
            packing=Packing(Operand([batch + 1], torch.int32, device)),
            cache=model.cache._replace(page_table=Operand([batch, width], torch.int32, device)),
            bounds=Bounds(longest),
        )
        route = planner.route(problem)
        is_prefill = all(isinstance(choice, InPlace | Copied) for choice in route)
        if (key := (next_power_of_2(batch) if is_prefill else batch, *[x.launch_key for x in route])) in seen:
            continue
        seen.add(key)
        yield partial(run_stages, _with_tensors(problem), planner, route)


def _with_tensors(problem: Problem) -> Problem:
    assert problem.cache
    batch, new = problem.sequences, partial(problem.k.new_empty, dtype=problem.q.dtype)
    numbers, table = new(batch + 1, dtype=torch.int32), new(problem.cache.page_table.shape, dtype=torch.int32)
    tables = [None if x is None else numbers[:batch] for x in problem.cache[:3]]
    descales = problem.descales and Descales(*(_for_batch(x, batch) for x in problem.descales))
    qv = None if problem.qv is None else new(problem.out_shape)
    cache = Cached._make((*tables, table, None))
    return replace(problem, q=new(problem.q.shape), packing=Packing(numbers), cache=cache, descales=descales, qv=qv)


def _for_batch(descale: Tensor | None, batch: int) -> Tensor | None:
    """With the same strides."""
    return None if descale is None else descale.new_empty_strided((batch, descale.shape[1]), descale.stride())


def _compile(launch: Recorded, device: torch.device) -> None:
    with devices.current(device):
        launch.kernel.compile(launch.arguments)
