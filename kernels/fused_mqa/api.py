"""The entry points. Each describes its call as a `Problem`, and hands that to `dispatch`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from fused_mqa.call import checks
from fused_mqa.call.problem import Bounds, Options, Problem, Results
from fused_mqa.call.storage import Cached, Descales, Encoding, NewTokens, Packing, Rotary
from fused_mqa.call.values import named
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.dispatch import derivatives, plan_cache
from fused_mqa.dispatch.planner import Planner

_AUTOCAST_DTYPES = (torch.float32, *checks.DTYPES)
# What describes an engine's own cache of integer codes, beside the keywords of `fused_mqa_kernel`.
CODE_KEYWORDS = "format", "scales", "hadamard"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    fp8: bool = False,
    incoherent: bool = True,
    seed: int = 42,
    iterations: int = 1,
    qk_int8: bool = False,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    return_softmax_lse: bool = False,
    deterministic: bool = False,
    config: KernelConfig | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
) -> Any:
    """softmax(q k^T x scale) v, for float16, bfloat16 or e4m3 tensors [batch, seq, heads, dim].

    k and v may have fewer heads than q, and another length, and v may be narrower. Masks align bottom-right, and a row
    that sees no key gives 0. In 16 bits it is differentiable in q, k, v and the sinks.

    Args:
        causal: A query sees no key after its own position.
        softmax_scale: By default 1 / sqrt(dim).
        window_size: Keys visible to the (left, right) of a query's position; -1 for all.
        softcap: If positive, a scaled score s becomes softcap * tanh(s / softcap).
        fp8: Multiply in 8 bits. Inputs and output stay in 16.
        incoherent: Rotate q and k before rounding them to 8 bits, `iterations` times, with signs drawn from `seed`.
        qk_int8: Round q and k to int8. Without `fp8`, the softmax weights and v stay in 16 bits.
        rotary_cos, rotary_sin: [positions, rotary_dim / 2]. RoPE is applied to q and k; keys count from position 0.
        rotary_interleaved: Pair dimensions 0 and 1, 2 and 3, ...; otherwise the first half with the second.
        return_softmax_lse: Also return each row's log-sum-exp, as float32 [batch, heads, seq].
        deterministic: Make the backward pass repeat bit for bit, at some cost in speed. The forward pass always does.
        config: Kernel settings to use in place of the chosen ones.
        q_descale, k_descale, v_descale: float32 [batch, kv_heads] factors for e4m3 tensors, whose output is bfloat16.
        out: A tensor to write the output into.
        sinks: [heads]. A logit for each head that joins the softmax's denominator and the LSE, and has no value.
        attention_chunk: If positive, positions are cut into chunks of this many, and a query sees only its own chunk.
    """
    options = Options(
        softmax_scale, causal, window_size, softcap, rotary_interleaved, return_softmax_lse, config,
        deterministic=deterministic, fp8=fp8, incoherent=incoherent, seed=seed, iterations=iterations, qk_int8=qk_int8,
        attention_chunk=attention_chunk,
    )  # fmt: skip
    rotary, descales = _rotary(rotary_cos, rotary_sin), _descales(q_descale, k_descale, v_descale)
    out, lse = _prefill(Problem(q, k, v, options, out, rotary, descales, sinks=sinks))
    return out if lse is None else (out, lse)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> Any:
    """`attention`, with the same keywords, over sequences packed into tensors [tokens, heads, dim].

    Sequence i has rows `cu_seqlens[i]` to `cu_seqlens[i + 1] - 1`, of which only the first `seqused[i]` count; all
    are int32, on the device. A side without offsets is [batch, seq, heads, dim]. Rows of no sequence give 0. The
    longest lengths guide the choice of tiles and do not affect what is computed. The log-sum-exp is [heads, tokens].
    """
    checks.check_keywords(attention, options)
    rotary, descales = _rotary(rotary_cos, rotary_sin), _descales(q_descale, k_descale, v_descale)
    problem = Problem(q, k, v, Options(**options), out, rotary, descales, sinks=sinks)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return returned(_prefill(packed(problem, packing, max_seqlen_q, max_seqlen_k)), out, cu_seqlens_q)


def fused_mqa_kernel(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    config: KernelConfig | None = None,
    out: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    sinks: Tensor | None = None,
    attention_chunk: int = 0,
    fp8: bool = False,
    qv: Tensor | None = None,
) -> Any:
    """Attention of q over a KV cache, after appending k and v to it, as FA3's `flash_attn_with_kvcache`.

    q is `[batch, q_len, heads, head_dim]`. The caches are `[batch, max_len, kv_heads, head_dim]`, or with a
    `page_table` `[pages, page_size, kv_heads, head_dim]`, in q's dtype or in e4m3, with any strides. Returns the
    output, or `(out, lse)` with lse `[batch, heads, q_len]`.

    With `cu_seqlens_q`, q is `[tokens, heads, head_dim]` and lse `[heads, tokens]`: requests of any lengths, in any
    order. `max_seqlen_q` guides the choice of kernels. `fp8` computes long chunks in 8 bits.

    A latent cache is read once. Give it as a `v_cache` that is a view of `k_cache`'s first columns, or in FA3's form:
    `qv` has q's shape but V's width, and the scores are `q x k + qv x v`.

    `cache_seqlens` counts the tokens already cached, and is not changed. As a tensor it is read on the device: the
    call never waits for the GPU, and a CUDA graph that holds it follows the lengths as they grow. A sequence whose new
    tokens do not all fit then gets none of them. docs/decode.md describes every argument.
    """
    options = Options(
        softmax_scale, causal, window_size, softcap, rotary_interleaved, return_softmax_lse, config, num_splits,
        pack_gqa, sm_margin, fp8=fp8, attention_chunk=attention_chunk,
    )  # fmt: skip
    rotary, descales = _rotary(rotary_cos, rotary_sin, rotary_seqlens), _descales(q_descale, k_descale, v_descale)
    lengths, host_length = (cache_seqlens, None) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)
    cache = named(Cached, (lengths, cache_batch_idx, cache_leftpad, page_table, None))
    new = None if k is None and v is None else NewTokens(k, v)
    problem = Problem(q, k_cache, v_cache, options, out, rotary, descales, cache, new, host_length, sinks=sinks, qv=qv)
    if cu_seqlens_q is not None:
        packed(problem, named(Packing, (cu_seqlens_q, None, None, None)), max_seqlen_q, None)
    is_plain = not (torch.compiler.is_compiling() or derivatives.is_transformed() or derivatives.is_tracked(problem))
    results = plan_cache.lookup(problem)(problem) if is_plain else derivatives.run(problem)
    return returned(results, out, cu_seqlens_q)


def explain(q: Tensor, k: Tensor, v: Tensor, *, op: str = "prefill", **options: Any) -> Plan:
    """The path and the configuration that a call would take. Nothing is compiled or run.

    `options` are the keywords of `attention` or `attention_varlen`, or with `op="decode"` of `fused_mqa_kernel`.
    RoPE tables there stand for a call that also appends. `op="backward"` describes the backward pass of the former.
    """
    if op not in ("prefill", "backward", "decode"):
        raise ValueError(f"op must be 'prefill', 'backward' or 'decode', not {op!r}")
    problem = (decode_problem if op == "decode" else prefill_problem)(q, k, v, **options)
    if op == "backward":
        if cause := checks.lacks_backward(problem):
            raise UnsupportedError(cause)
        return Planner(problem).describe_backward(problem)
    return Planner(problem).describe(problem)


def prefill_problem(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Problem:
    """The checked problem of `attention` or `attention_varlen` with these keywords."""
    packing = Packing(*(keywords.pop(name, None) for name in Packing._fields))
    longest = keywords.pop("max_seqlen_q", None), keywords.pop("max_seqlen_k", None)
    checks.check_keywords(attention, keywords)
    problem = Problem.of(autocast(q), autocast(k), autocast(v), keywords)
    return checks.checked(packed(problem, packing, *longest))


def cached_problem(q: Tensor, k_cache: Tensor, v_cache: Tensor, keywords: dict[str, Any]) -> Problem:
    """The problem of `fused_mqa_kernel` with these keywords, and any `CODE_KEYWORDS`, unchecked."""
    problem = Problem.of(q, k_cache, v_cache, keywords, is_cached=True)
    if codes := keywords.get("format"):
        problem.format, problem.encoding = codes, Encoding(keywords["scales"], keywords["hadamard"])
    return packed(problem, Packing(keywords.get("cu_seqlens_q")), keywords.get("max_seqlen_q"), None)


def attend_to_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, keywords: dict[str, Any]) -> Any:
    """`fused_mqa_kernel`, which with `CODE_KEYWORDS` reads words of codes that are written already."""
    if keywords.get("format") is None:
        return fused_mqa_kernel(q, k_cache, v_cache, **{name: x for name, x in keywords.items() if name != "scales"})
    problem = cached_problem(q, k_cache, v_cache, keywords)
    return returned(plan_cache.lookup(problem)(problem), keywords.get("out"), keywords.get("cu_seqlens_q"))


def decode_problem(q: Tensor, k_cache: Tensor, v_cache: Tensor, **keywords: Any) -> Problem:
    """The checked problem of `fused_mqa_kernel` with these keywords. RoPE tables give it k and v of no tokens."""
    checks.check_keywords(fused_mqa_kernel, keywords)
    problem = cached_problem(q, k_cache, v_cache, keywords)
    if problem.rotary is not None:
        checks.check_static(replace(problem, rotary=None))
        problem.new = NewTokens(*(q.new_empty(len(problem.q), 0, *x.shape[2:]) for x in (k_cache, v_cache)))
    return checks.checked(problem)


def autocast(x: Any) -> Any:
    """Under `torch.autocast`, a float tensor in that context's type."""
    if _is_any_autocast_enabled() and isinstance(x, Tensor) and x.dtype in _AUTOCAST_DTYPES:
        kind = x.device.type
        if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


def _prefill(problem: Problem) -> Results:
    q, k, v = problem.q, problem.k, problem.v
    if _is_any_autocast_enabled():
        problem.q, problem.k, problem.v = q, k, v = autocast(q), autocast(k), autocast(v)
    is_eager = not torch.compiler.is_compiling() and type(q) is type(k) is type(v) is Tensor
    if is_eager and not (derivatives.is_transformed() or derivatives.is_tracked(problem)):
        return plan_cache.lookup(problem)(problem)
    return derivatives.run(problem)


def returned(results: Results, out: Tensor | None, cu_seqlens_q: Tensor | None) -> Any:
    """As the caller gets them: packed ones lose their batch entry."""
    result, lse = results
    if cu_seqlens_q is not None:
        result, lse = result.squeeze(0) if out is None else out, None if lse is None else lse.squeeze(0)
    return result if lse is None else (result, lse)


def _rotary(cos: Any, sin: Any, origins: Any = None) -> Rotary | None:
    return None if cos is None and sin is None else Rotary(cos, sin, origins)


def _descales(q: Any, k: Any, v: Any) -> Descales | None:
    return None if q is None and k is None and v is None else Descales(q, k, v)


def packed(problem: Problem, packing: Packing, max_q: Any, max_k: Any) -> Problem:
    """Gives `problem` its sequences, and each packed tensor one batch entry."""
    cu_q, cu_k, used_q, used_k = packing
    if cu_q is None and cu_k is None and used_q is None and used_k is None:
        return problem
    if cu_q is not None:
        problem.q = _one_entry("q", problem.q)
        problem.out = None if problem.out is None else _one_entry("out", problem.out)
        problem.qv = None if problem.qv is None else _one_entry("qv", problem.qv)
    if cu_k is not None:
        problem.k, problem.v = _one_entry("k", problem.k), _one_entry("v", problem.v)
    max_q = None if cu_q is None else _longest("max_seqlen_q", max_q)
    max_k = None if cu_k is None else _longest("max_seqlen_k", max_k)
    problem.packing, problem.bounds = packing, named(Bounds, (max_q, max_k, problem.bounds.max_len))
    return problem


def _longest(name: str, value: Any) -> int:
    return value if type(value) is int and value >= 0 else checks.check_count(name, checks.on_host(value))


def _one_entry(name: str, x: Any) -> Tensor:
    if (x if type(x) is Tensor else checks.check_tensor(name, x)).ndim != 3:
        raise ValueError(f"{name} must be [tokens, heads, dim], but its shape is {list(x.shape)}")
    return x.unsqueeze(0)
