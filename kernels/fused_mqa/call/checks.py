"""The checks of a `Problem`. Each error names its argument, and none reads a tensor that a kernel would.

They come in the order in which a plan remembers them: `check_static` once for each variant, `check_sizes` once for each
set of lengths, and `check_call` every time.
"""

from typing import Any

import torch
from torch import Tensor

from fused_mqa.call.features import DTYPES, OPTIONS, TENSORS, Options
from fused_mqa.call.problem import Problem
from fused_mqa.call.storage import E4M3
from fused_mqa.call.values import UNBOUNDED, check_count, check_tensor
from fused_mqa.call.values import on_host as on_host
from fused_mqa.config import UnsupportedError

MAX_HEAD_DIM = 256  # on every path, and in every format
MAX_PORTABLE_HEAD_DIM = 512  # in 16 bits
MAX_LATENT_HEAD_DIM = 576  # over a cache: a latent and its RoPE columns
_MAX_HEAD_DIM_BESIDE_QV = 128
MAX_REQUESTS = 4096  # of packed queries over a cache, whose schedule is worked out in one program's registers
NO_DECODE_BACKWARD = "attention over a cache has no backward pass: train with attention(), or detach its output"
NO_ROTARY_GRADIENTS = "rotary_cos and rotary_sin get no gradients: detach them, or apply RoPE beforehand"


def checked(problem: Problem) -> Problem:
    """All but `check_call`, for a problem that has no plan. It gets its checked options."""
    problem.options = check_static(problem)
    check_sizes(problem)
    return problem


def check_static(problem: Problem) -> Options:
    """All that no length decides: types, devices, heads, widths and options. Returns the options, resolved."""
    if problem.q is not None or problem.new is None or problem.new.overflowed is None:
        _check_qkv(problem)
    if problem.new is not None:
        _check_new_tokens(problem)
    device = problem.k.device
    for name, x in problem.tensors.items():
        if check_tensor(name, x, device).dtype not in (dtypes := TENSORS[name].dtypes) and dtypes:
            wanted = " or ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
            raise TypeError(f"{name} must be {wanted}, not {x.dtype}")
    for name, _ in _given(problem.descales):
        if (described := (problem.q if name == "q_descale" else problem.k).dtype) != E4M3:
            raise ValueError(f"{name} describes an FP8 tensor, but this one is {described}")
    if problem.rotary is not None:
        _check_rotary(problem)
    if problem.out is not None and check_tensor("out", problem.out, device).dtype != problem.out_dtype:
        raise TypeError(f"out must be {problem.out_dtype}, not {problem.out.dtype}")
    return _check_options(problem)


def check_sizes(problem: Problem) -> None:
    """Whether the tensors agree in their batch and their lengths."""
    k, v, cache, new = problem.k, problem.v, problem.cache, problem.new
    (entries, rows, kv_heads, _), (v_entries, v_rows, v_heads, _) = k.shape, v.shape
    if v_entries != entries or v_rows != rows or v_heads != kv_heads:
        k_name, v_name = _kv_names(problem)
        raise ValueError(f"{v_name} has shape {list(v.shape)}, but {k_name} has {list(k.shape)}")
    if problem.packing is not None:
        _check_packing(problem)
    batch = problem.sequences
    if cache is not None:
        _check_cache(problem, batch)
    elif entries != batch and not problem.packs_k:
        raise ValueError(f"k has batch {entries}, but q has batch {batch}")
    # An exported length may have no bound. Its operator checks again when it runs.
    if not is_exporting() and (capacity := problem.capacity) >= UNBOUNDED:
        raise UnsupportedError(
            f"{_kv_names(problem)[0]} holds {capacity} tokens a sequence; the limit is {UNBOUNDED - 1}"
        )
    if new is not None:
        for name, x, width in (("k", new.k, problem.head_dim), ("v", new.v, problem.v_dim)):
            if x.ndim != 4 or (x.shape[0], *x.shape[2:]) != (batch, kv_heads, width):
                raise ValueError(f"{name} must be [{batch}, tokens, {kv_heads}, {width}], not {list(x.shape)}")
        if new.v.shape[1] != new.k.shape[1]:
            raise ValueError(f"v has shape {list(new.v.shape)}, but k has {list(new.k.shape)}")
    if problem.descales is not None:
        for name, x in _given(problem.descales):
            if x.dtype != torch.float32 or x.shape != (batch, kv_heads):
                wanted = f"float32 {[batch, kv_heads]} (batch, KV heads)"
                raise ValueError(f"{name} must be {wanted}, not {x.dtype} {list(x.shape)}")
    if problem.rotary is not None:
        _check_rotary_sizes(problem, batch)
    if problem.sinks is not None and problem.sinks.shape != (problem.heads,):
        raise ValueError(f"sinks must be [{problem.heads}], one for each head of q, not {list(problem.sinks.shape)}")
    if problem.out is None and problem.qv is None:
        return
    for name, x in (("out", problem.out), ("qv", problem.qv)):
        if x is not None and x.shape != problem.out_shape:
            wanted_shape, shape = (list(sizes)[int(problem.packs_q) :] for sizes in (problem.out_shape, x.shape))
            raise ValueError(f"{name} must have shape {wanted_shape}, not {shape}")


def check_call(problem: Problem) -> None:
    """What may differ between two calls of one plan: a length on the host, and where `out` lies."""
    if problem.host_length is not None:
        problem.host_length = length = check_count("cache_seqlens", problem.host_length)
        new = 0 if problem.new is None else problem.new.k.shape[1]
        if length + new > problem.capacity:
            raise ValueError(
                f"cache_seqlens is {length} and {new} tokens are new, but the cache holds {problem.capacity}"
            )
        if problem.rotary is not None and problem.rotary.rotary_seqlens is None:
            check_positions(problem.rotary.rotary_cos, length + new)
    if (out := problem.out) is not None:
        if out.numel() and out.data_ptr() in (problem.q.data_ptr(), problem.k.data_ptr(), problem.v.data_ptr()):
            raise ValueError("out must not share its memory with q, the keys or the values")
        if out.numel() and problem.qv is not None and out.data_ptr() == problem.qv.data_ptr():
            raise ValueError("out must not share its memory with qv")
        if out.requires_grad and torch.is_grad_enabled():
            raise ValueError("out must not require a gradient, since autograd would not see it being written")


def lacks_backward(problem: Problem) -> str | None:
    """Why a checked problem has no backward pass."""
    if problem.cache is not None:
        return NO_DECODE_BACKWARD
    if problem.options.fp8 or problem.options.qk_int8:
        option = "fp8" if problem.options.fp8 else "qk_int8"
        cause = "e4m3 operands have" if problem.q.dtype == E4M3 else f"{option}=True has"
        return f"{cause} no backward pass: train in 16 bits, or detach q, k and v"
    return NO_ROTARY_GRADIENTS if any(x.requires_grad for _, x in _given(problem.rotary)) else None


def check_keywords(function: Any, keywords: dict[str, Any]) -> None:
    """For a function that passes `keywords` on as those of `function`."""
    for name in keywords:
        if name not in function.__kwdefaults__:
            raise TypeError(f"{function.__name__} takes no argument {name!r}")


def check_int32(name: str, x: object, device: torch.device) -> None:
    if (dtype := check_tensor(name, x, device).dtype) != torch.int32:
        raise TypeError(f"{name} must be int32, not {dtype}")


def check_entries(name: str, x: Tensor | None, batch: int) -> None:
    if x is not None and x.shape != (batch,):
        _check_rank(name, x, 1)
        raise ValueError(f"{name} has {len(x)} entries, but there are {batch} sequences")


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting` says so under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def _given(group: Any) -> list[tuple[str, Any]]:
    return [] if group is None else [(name, x) for name, x in zip(group._fields, group, strict=True) if x is not None]


def _kv_names(problem: Problem) -> tuple[str, str]:
    return ("k", "v") if problem.cache is None else ("k_cache", "v_cache")


def _check_qkv(problem: Problem) -> None:
    q, k, v, (k_name, v_name) = problem.q, problem.k, problem.v, _kv_names(problem)
    for name, x in (("q", q), (k_name, k), (v_name, v)):
        if check_tensor(name, x, None if x is q else q.device).ndim != 4:
            raise ValueError(f"{name} must be [batch, seq, heads, dim], but its shape is {list(x.shape)}")
    if q.dtype not in (*DTYPES, E4M3):
        raise TypeError(f"q must be float16 or bfloat16, or else e4m3, not {q.dtype}")
    if k.dtype != q.dtype and (k.dtype != E4M3 or problem.cache is None) and problem.format is None:
        raise TypeError(f"{k_name} is {k.dtype}, but q is {q.dtype}")
    if v.dtype != k.dtype:
        raise TypeError(f"{v_name} is {v.dtype}, but {k_name} is {k.dtype}")
    (heads, head_dim), kv_heads, v_dim = q.shape[2:], k.shape[2], problem.v_dim
    widest = MAX_PORTABLE_HEAD_DIM if problem.cache is None else MAX_LATENT_HEAD_DIM
    if not 0 < head_dim <= widest or head_dim % 8:
        raise ValueError(f"q's head_dim must be a multiple of 8 up to {widest}, not {head_dim}")
    is_rounded = problem.options.fp8 or problem.options.qk_int8 or q.dtype == E4M3 or problem.encoding is not None
    if head_dim > MAX_HEAD_DIM and (is_rounded or (k.dtype == E4M3 and not problem.is_latent)):
        raise UnsupportedError(
            f"q's head_dim is {head_dim}, but 8 bits take only heads of up to {MAX_HEAD_DIM}, or a latent cache in e4m3"
            " with q in 16 bits"
        )
    if problem.head_dim != head_dim:
        raise ValueError(f"{k_name}'s head_dim is {problem.head_dim}, but q's is {head_dim}")
    if v_dim == 0 or v_dim % 8:
        raise ValueError(f"{v_name}'s head_dim must be a positive multiple of 8, not {v_dim}")
    if v_dim > MAX_PORTABLE_HEAD_DIM:
        raise UnsupportedError(f"{v_name}'s head_dim is {v_dim}; the limit is {MAX_PORTABLE_HEAD_DIM}")
    if problem.qv is not None:
        _check_qv(problem)
    elif v_dim > head_dim:
        raise UnsupportedError(f"{v_name}'s head_dim is {v_dim}; it may be less than q's {head_dim}, but not more")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q's {heads} heads are not divisible by {k_name}'s {kv_heads} heads")


def _check_qv(problem: Problem) -> None:
    q, qv = problem.q, check_tensor("qv", problem.qv, problem.q.device)
    if problem.k.dtype not in DTYPES or problem.options.fp8:
        raise UnsupportedError("qv needs a float16 or bfloat16 cache, and has no fp8=True")
    if qv.dtype != q.dtype:
        raise TypeError(f"qv is {qv.dtype}, but q is {q.dtype}")
    if problem.head_dim > _MAX_HEAD_DIM_BESIDE_QV:
        raise UnsupportedError(
            f"beside qv, q's head_dim may be up to {_MAX_HEAD_DIM_BESIDE_QV}, not {problem.head_dim}"
        )


def _check_new_tokens(problem: Problem) -> None:
    assert problem.new is not None and problem.cache is not None
    if problem.packs_q:
        raise UnsupportedError("k and v cannot be appended beside cu_seqlens_q: write them into the cache beforehand")
    if problem.new.k is None or problem.new.v is None:
        raise ValueError("k and v must be given together")
    if problem.cache.cache_seqlens is None and problem.host_length is None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    for name, x in (("k", problem.new.k), ("v", problem.new.v)):
        if check_tensor(name, x, problem.k.device).dtype != problem.lead.dtype:
            raise TypeError(f"{name} must be {problem.lead.dtype}, not {x.dtype}")


def _check_rotary(problem: Problem) -> None:
    assert problem.rotary is not None
    cos, sin, _ = problem.rotary
    if problem.cache is not None and problem.new is None:
        raise ValueError("rotary_cos and rotary_sin apply to new tokens, so they need k and v")
    if problem.cache is None and problem.q.dtype == E4M3:
        raise UnsupportedError("rotary_cos and rotary_sin cannot be applied to e4m3 operands in prefill")
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        if check_tensor(name, table, problem.k.device).dtype not in (*DTYPES, torch.float32, problem.lead.dtype):
            raise TypeError(f"{name} must be float16, bfloat16, float32 or of q's type, not {table.dtype}")


def _check_options(problem: Problem) -> Options:
    own = {name: row.check(name, x) for (name, row), x in zip(OPTIONS.items(), problem.options, strict=True)}
    config, pack_gqa = own["config"], own["pack_gqa"]
    if config is not None and pack_gqa is not None and config.pack_gqa not in (None, pack_gqa):
        raise ValueError("pack_gqa and config.pack_gqa disagree")
    is_rounded = problem.cache is None and problem.q.dtype == E4M3
    if own["qk_int8"] and is_rounded:
        raise ValueError("qk_int8=True needs 16-bit operands to round")
    if own["softmax_scale"] is None:
        own["softmax_scale"] = (problem.head_dim + (0 if problem.qv is None else problem.v_dim)) ** -0.5
    if own.pop("causal"):
        own["window_size"] = own["window_size"][0], 0
    if not own.pop("incoherent") or is_rounded:
        own["iterations"] = 0
    own["fp8"] |= is_rounded
    return Options(**own)


def _check_rank(name: str, x: Tensor, rank: int) -> None:
    if x.ndim != rank:
        raise ValueError(f"{name} must have {rank} dimension(s), but its shape is {list(x.shape)}")


def _check_packing(problem: Problem) -> None:
    assert problem.packing is not None
    cu_q, cu_k, used_q, used_k = problem.packing
    for name, x in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)):
        if x is not None:
            _check_rank(name, x, 1)
    batch = problem.sequences
    if problem.cache is not None and cu_q is not None:
        if batch < 0:
            raise ValueError("cu_seqlens_q must have batch + 1 entries, but is empty")
        if batch > MAX_REQUESTS:
            raise UnsupportedError(f"cu_seqlens_q describes {batch} requests; the limit is {MAX_REQUESTS}")
    k_entries = batch + 1 if cu_k is None else cu_k.shape[0]
    if batch < 0 or k_entries != batch + 1:
        raise ValueError(
            f"cu_seqlens_q and cu_seqlens_k must both have batch + 1 entries, but have {batch + 1} and {k_entries}"
        )
    check_entries("seqused_q", used_q, batch)
    check_entries("seqused_k", used_k, batch)


def _check_cache(problem: Problem, batch: int) -> None:
    assert problem.cache is not None
    lengths, chosen_rows, leftpad, table, _ = problem.cache
    check_entries("cache_seqlens", lengths, batch)
    check_entries("cache_batch_idx", chosen_rows, batch)
    check_entries("cache_leftpad", leftpad, batch)
    name, rows = "k_cache", problem.k
    if table is not None:
        name, rows = "page_table", table
        _check_rank(name, table, 2)
        if 0 in problem.k.shape[:2]:
            raise ValueError(f"a paged k_cache needs pages with room in them, but its shape is {list(problem.k.shape)}")
    if rows.shape[0] < (batch if chosen_rows is None else min(batch, 1)):
        raise ValueError(f"{name} has {rows.shape[0]} rows, but q's batch size is {batch}")


def _check_rotary_sizes(problem: Problem, batch: int) -> None:
    assert problem.rotary is not None
    cos, sin, origins = problem.rotary
    if cos.ndim != 2 or not 0 < 2 * cos.shape[1] <= problem.head_dim:
        raise ValueError(f"rotary_cos must be [positions, at most head_dim / 2], but its shape is {list(cos.shape)}")
    if sin.shape != cos.shape:
        raise ValueError(f"rotary_sin has shape {list(sin.shape)}, but rotary_cos has {list(cos.shape)}")
    check_entries("rotary_seqlens", origins, batch)
    if problem.cache is None:
        check_positions(cos, max(problem.max_k, 1))
    else:  # `check_call` holds a length on the host against the tables
        check_positions(cos, problem.capacity if problem.host_length is None and origins is None else 1)


def check_positions(cos: Tensor, positions: int) -> None:
    if cos.shape[0] < positions:
        raise ValueError(f"rotary_cos has {cos.shape[0]} positions, but {positions} are needed")
