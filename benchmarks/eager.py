"""What a call costs from Python, beside FA3: `python benchmarks/eager.py`.

Each figure is `eager_us`, the time per call in a loop. The calls are so short that the host is the limit. With new
lengths, a shape comes round again only after a thousand others, which is more than a plan cache keeps.

The second table has an engine's steps, planned beforehand, beside vLLM's build of FA3 if that is installed.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fused_mqa
from fused_mqa import flash_attn_interface
from fused_mqa.fallback import FA3_MODULES

CALLS, ROUNDS, HEAD_DIM = 1000, 3, 128
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def tokens(memory: Tensor, length: int, heads: int) -> Tensor:
    """A contiguous tensor, whose strides change with its length as a fresh one's would."""
    return memory[: length * heads * HEAD_DIM].view(1, length, heads, HEAD_DIM)


def prefill(memory: Tensor, length: int) -> Arguments:
    return (tokens(memory[0], length, 8), tokens(memory[1], length, 1), tokens(memory[2], length, 1)), {}


def packed(memory: Tensor, length: int) -> Arguments:
    offsets = torch.tensor([0, length // 2, length], dtype=torch.int32, device=memory.device)
    return (*(x[0] for x in prefill(memory, length)[0]), offsets, offsets, length, length), {}


def decode(memory: Tensor, length: int) -> Arguments:
    return (tokens(memory[0], 1, 32), tokens(memory[1], 3072 + length, 1), tokens(memory[2], 3072 + length, 1)), {}


def decode_with_lengths(memory: Tensor, length: int) -> Arguments:
    lengths = torch.tensor([3072 + length], dtype=torch.int32, device=memory.device)
    return decode(memory, 1024)[0], {"cache_seqlens": lengths}


def step(memory: Tensor, length: int) -> Arguments:
    """A chunk and three single tokens over pages of 16."""
    as_ints = partial(torch.tensor, dtype=torch.int32, device=memory.device)
    k, v = (x.view(-1, 16, 1, HEAD_DIM) for x in memory[1:])
    return (tokens(memory[0], length // 2 + 3, 8)[0], k, v), {
        "cu_seqlens_q": as_ints([0, 1, 2, 3, length // 2 + 3]),
        "max_seqlen_q": length // 2,
        "cache_seqlens": as_ints([600, 700, 800, length]),
        "page_table": as_ints(range(4 * 64)).view(4, 64),
    }


# The arguments at a length, our function, and FA3's.
CASES = {
    "prefill": (prefill, fused_mqa.attention, "flash_attn_func"),
    "packed prefill": (packed, fused_mqa.attention_varlen, "flash_attn_varlen_func"),
    "decode": (decode, fused_mqa.fused_mqa_kernel, "flash_attn_with_kvcache"),
    "decode, cache_seqlens": (decode_with_lengths, fused_mqa.fused_mqa_kernel, "flash_attn_with_kvcache"),
    "step": (step, fused_mqa.fused_mqa_kernel, "flash_attn_with_kvcache"),
}


def with_metadata(fa3: Any, calls: list[Arguments]) -> list[Arguments]:
    """Each gets its schedule beforehand, as an engine would make it once for all layers."""
    made = {id(arguments): _with_metadata(fa3, arguments) for arguments in calls}
    return [made[id(arguments)] for arguments in calls]


def _with_metadata(fa3: Any, arguments: Arguments) -> Arguments:
    (q, k, *_), keywords = arguments
    if "cache_seqlens" not in keywords:
        return arguments
    lengths, capacity, paging = keywords["cache_seqlens"], k.shape[1], {}
    if "page_table" in keywords:
        capacity *= keywords["page_table"].shape[1]
        paging = {"cu_seqlens_q": keywords["cu_seqlens_q"], "page_size": k.shape[1]}
    sizes = len(lengths), keywords.get("max_seqlen_q", 1), capacity, q.shape[-2], 1, HEAD_DIM
    metadata = fa3.get_scheduler_metadata(*sizes, lengths, q.dtype, causal=True, **paging)
    return arguments[0], keywords | {"scheduler_metadata": metadata}


def eager_us(calls: list[Callable[[], Any]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(calls) * 1e6


def installed_fa3() -> Any:
    for name in FA3_MODULES:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    sys.exit("FA3 is not installed: pip install '.[fa3]'")


def compare(fa3: Any, memory: Tensor) -> None:
    print(f"{'eager_us':36}{'ours':>8}{'drop-in':>9}{'FA3':>8}{'ours / FA3':>12}")
    for name, (make, ours, theirs) in CASES.items():
        repeated, new = [make(memory, 512)] * CALLS, [make(memory, 24 + index) for index in range(CALLS)]
        for kind, arguments in (("repeated", repeated), ("new lengths", new)):
            contenders = [
                (ours, arguments),
                (getattr(flash_attn_interface, theirs), with_metadata(flash_attn_interface, arguments)),
                (getattr(fa3, theirs), with_metadata(fa3, arguments)),
            ]
            loops: list[Any] = [[partial(f, *a, causal=True, **k) for a, k in given] for f, given in contenders]
            rounds = [[eager_us(loop) for loop in loops] for _ in range(1 + ROUNDS)]
            own, drop_in, other = map(statistics.median, zip(*rounds[1:], strict=True))  # the first one compiles
            print(f"{name + ', ' + kind:36}{own:8.1f}{drop_in:9.1f}{other:8.1f}{own / other:12.2f}", flush=True)


def planned_steps(vllm: Any, memory: Tensor) -> None:
    print(f"\n{'eager_us':36}{'plan':>8}{'run':>9}{'vLLM FA3':>10}{'run / FA3':>11}")
    for name, longest in (("single tokens", 1), ("with a chunk", 256)):
        (q, k, v), keywords = step(memory, 2 * longest)
        plan, out = partial(fused_mqa.plan_step, q, k, v, causal=True, **keywords), torch.empty_like(q)
        calls = [plan, partial(plan().run, q, k, v, out), *([vllm_call(vllm, q, k, v, out, keywords)] if vllm else [])]
        rounds = [[eager_us([call] * CALLS) for call in calls] for _ in range(1 + ROUNDS)]
        planning, own, *other = map(statistics.median, zip(*rounds[1:], strict=True))
        beside = "".join(f"{theirs:10.1f}{own / theirs:11.2f}" for theirs in other)
        print(f"{name:36}{planning:8.1f}{own:9.1f}{beside}", flush=True)


def vllm_call(vllm: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor, keywords: dict[str, Any]) -> Callable[[], Any]:
    """As vLLM's own back end makes it."""
    lengths, offsets, longest = keywords["cache_seqlens"], keywords["cu_seqlens_q"], keywords["max_seqlen_q"]
    most_keys = int(lengths.max())
    metadata = vllm.get_scheduler_metadata(
        *(len(lengths), longest, most_keys, q.shape[1], 1, HEAD_DIM),
        **{"cache_seqlens": lengths, "qkv_dtype": q.dtype, "cu_seqlens_q": offsets, "page_size": k.shape[1]},
        causal=True,
    )
    return partial(
        vllm.flash_attn_varlen_func, q, k, v, out=out, cu_seqlens_q=offsets, max_seqlen_q=longest, seqused_k=lengths,
        max_seqlen_k=most_keys, causal=True, block_table=keywords["page_table"], scheduler_metadata=metadata,
        fa_version=3,
    )  # fmt: skip


if __name__ == "__main__":
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("FA3 needs an SM90 GPU")
    print(torch.cuda.get_device_name())
    values = torch.randn(3, 1024 * 8 * HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    compare(installed_fa3(), values)
    planned_steps(importlib.util.find_spec("vllm") and importlib.import_module("vllm.vllm_flash_attn"), values)
