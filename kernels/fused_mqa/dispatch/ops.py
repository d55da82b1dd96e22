"""A `Problem` as the arguments of a `torch.library` operator, for autograd and `torch.compile`.

Programs may call the operators directly, so a schema only ever grows at its end, by arguments with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_mqa import reference
from fused_mqa.call.problem import Bounds, Gradients, Options, Problem, Results, Upstream, is_tracked
from fused_mqa.call.storage import Cached, Descales, NewTokens, Packing, Rotary, group_of
from fused_mqa.config import decode_config, encode_config
from fused_mqa.dispatch import plan_cache

# `rounding` is empty for 16 bits, and else (seed, iterations, qk_int8). A 0 after those keeps P x V in 16 bits.
_PREFILL = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_q, Tensor? cu_k, Tensor? cos, Tensor? sin, SymInt max_q, SymInt max_k, "
    "float scale, SymInt left, SymInt right, float softcap, bool interleaved, int[] rounding, int[] config, "
    "bool deterministic"
)
_USED = "Tensor? seqused_q=None, Tensor? seqused_k=None"
_DESCALES = ", ".join(f"Tensor? {x}=None" for x in Descales._fields)
_WEIGHTS = "Tensor? sinks=None, int attention_chunk=0"
_DECODE = (
    "Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_batch_idx, "
    "Tensor? cache_leftpad, Tensor? page_table, Tensor? rotary_seqlens, Tensor? q_descale, Tensor? k_descale, "
    "Tensor? v_descale, SymInt? length, float? softmax_scale, bool causal, SymInt[] window_size, float softcap, "
    "bool rotary_interleaved, int num_splits, bool? pack_gqa, int sm_margin, bool return_softmax_lse, int[] config, "
    f"Tensor? cu_seqlens_q=None, SymInt? max_seqlen_q=None, {_WEIGHTS}, bool fp8=False, Tensor? qv=None"
)
_PARAMETERS = {
    "attention": f"{_PREFILL}, bool want_lse, {_USED}, {_DESCALES}, {_WEIGHTS}",
    "attention_backward": f"{_PREFILL}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_USED}, {_WEIGHTS}",
    "decode": f"Tensor q, Tensor k_cache, Tensor v_cache, {_DECODE}",
    # Only a call that appends is declared to write the cache, which may otherwise be any view.
    "append_decode": f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_DECODE}",
}
_NAMES = {op: [x.split()[1].partition("=")[0] for x in text.split(", ")] for op, text in _PARAMETERS.items()}

Flat = dict[str, Any]


def call(problem: Problem) -> Results:
    """Runs a checked problem where PyTorch must see it. An operator's dispatch outlasts a short kernel."""
    name = "attention" if problem.cache is None else "decode" if problem.new is None else "append_decode"
    out, lse = getattr(torch.ops.fused_mqa, name)(*arguments(name, problem))
    return out if problem.out is None else problem.out.copy_(out), lse if problem.options.return_softmax_lse else None


def arguments(name: str, problem: Problem) -> list[Any]:
    flat = _flatten_prefill(problem) if problem.cache is None else _flatten_decode(problem, problem.cache)
    return [flat[parameter] for parameter in _NAMES[name]]


def _named(group: Any) -> Flat:
    return dict(zip(group._fields, group, strict=True))


def _flatten_prefill(problem: Problem) -> Flat:
    options, packing, rotary = problem.options, problem.packing or Packing(), problem.rotary or Rotary()
    rounding = [options.seed, options.iterations, int(options.qk_int8)]
    return {
        **{"q": problem.q, "k": problem.k, "v": problem.v, "max_q": problem.max_q, "max_k": problem.max_k},
        **{"cu_q": packing.cu_seqlens_q, "cu_k": packing.cu_seqlens_k, **_named(packing)},
        **{"cos": rotary.rotary_cos, "sin": rotary.rotary_sin, "interleaved": options.rotary_interleaved},
        **{"scale": options.softmax_scale, "left": options.window_size[0], "right": options.window_size[1]},
        **{"softcap": options.softcap, "config": encode_config(options.config), "deterministic": options.deterministic},
        **{"sinks": problem.sinks, "attention_chunk": options.attention_chunk},
        **_named(problem.descales or Descales()),
        "rounding": rounding if options.fp8 else [*rounding, 0] if options.qk_int8 else [],
        "want_lse": options.return_softmax_lse or is_tracked(problem.q, problem.k, problem.v, problem.sinks),
    }


def _prefill_problem(flat: Flat) -> Problem:
    seed, iterations, qk_int8, fp8 = [*flat["rounding"], 1][:4] if flat["rounding"] else (0, 0, 0, 0)
    upstream = Upstream(*(flat[name] for name in Upstream._fields)) if "d_out" in flat else None
    options = Options(
        softmax_scale=flat["scale"],
        window_size=(flat["left"], flat["right"]),
        softcap=flat["softcap"],
        rotary_interleaved=flat["interleaved"],
        return_softmax_lse=flat.get("want_lse", False),
        config=decode_config(flat["config"]),
        deterministic=flat["deterministic"] or torch.are_deterministic_algorithms_enabled(),
        fp8=bool(fp8),
        seed=seed,
        iterations=iterations,
        qk_int8=bool(qk_int8),
        attention_chunk=flat["attention_chunk"],
    )
    packing = group_of(Packing, flat | {"cu_seqlens_q": flat["cu_q"], "cu_seqlens_k": flat["cu_k"]})
    return Problem(
        *(flat["q"], flat["k"], flat["v"], options),
        rotary=None if flat["cos"] is None else Rotary(flat["cos"], flat["sin"]),
        descales=group_of(Descales, flat),
        packing=packing,
        bounds=Bounds(flat["max_q"], flat["max_k"]) if packing else Bounds(),
        upstream=upstream,
        sinks=flat["sinks"],
    )


def _flatten_decode(problem: Problem, cache: Cached) -> Flat:
    flat = {"q": problem.q, "k_cache": problem.k, "v_cache": problem.v, "length": problem.host_length}
    flat |= {"sinks": problem.sinks, "qv": problem.qv, "max_seqlen_q": problem.bounds.max_seqlen_q}
    for group in (
        problem.options,
        cache,
        problem.packing or Packing(),
        problem.new or NewTokens(),
        problem.rotary or Rotary(),
    ):
        flat.update(_named(group))
    return {**flat, **_named(problem.descales or Descales()), "config": encode_config(problem.options.config)}


def _decode_problem(flat: Flat) -> Problem:
    keywords = flat | {"config": decode_config(flat["config"])}
    if flat["length"] is not None:
        keywords["cache_seqlens"] = flat["length"]
    problem = Problem.of(flat["q"], flat["k_cache"], flat["v_cache"], keywords, is_cached=True)
    if flat["cu_seqlens_q"] is not None:
        problem.packing, problem.bounds = Packing(flat["cu_seqlens_q"]), Bounds(flat["max_seqlen_q"])
    return problem


def _flat(name: str, values: Any) -> Flat:
    """PyTorch leaves out trailing arguments that have their defaults."""
    defaults = dict.fromkeys(_NAMES[name]) | {"attention_chunk": 0, "fp8": False}
    return defaults | dict(zip(_NAMES[name], values, strict=False))


def _register_forward(name: str, problem_of: Callable[[Flat], Problem], written: tuple[str, ...] = ()) -> Any:
    def run(*values: Any) -> tuple[Tensor, Tensor]:
        problem = problem_of(_flat(name, values))
        out, lse = plan_cache.lookup(problem)(problem)
        return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse

    def shapes(*values: Any) -> tuple[Tensor, Tensor]:
        problem = problem_of(_flat(name, values))
        out = problem.q.new_empty(problem.out_shape, dtype=problem.out_dtype)
        return out, out.new_empty(problem.lse_shape if problem.options.return_softmax_lse else 0, dtype=torch.float32)

    schema = f"({_PARAMETERS[name]}) -> (Tensor, Tensor)"
    operator = torch.library.custom_op(f"fused_mqa::{name}", run, mutates_args=written, schema=schema)
    operator.register_fake(shapes)
    return operator


@torch.library.custom_op(
    "fused_mqa::attention_backward",
    mutates_args=(),
    schema=f"({_PARAMETERS['attention_backward']}) -> (Tensor, Tensor, Tensor)",
)
def _attention_backward(*values: Any) -> Gradients:
    problem = _prefill_problem(_flat("attention_backward", values))
    return plan_cache.lookup(problem)(problem)


@_attention_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Gradients:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    flat = _flat("attention", inputs) | {"out": output[0], "lse": output[1]}
    ctx.tensor_names = [name for name, x in flat.items() if isinstance(x, Tensor)]
    ctx.save_for_backward(*[flat.pop(name) for name in ctx.tensor_names])
    ctx.settings = flat
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    flat = ctx.settings | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
    flat |= {"d_out": torch.zeros_like(flat["out"]) if d_out is None else d_out, "d_lse": d_lse}
    d_qkv = torch.ops.fused_mqa.attention_backward(*(flat[name] for name in _NAMES["attention_backward"]))
    gradients = dict(zip("qkv", d_qkv, strict=True))
    is_wanted = dict(zip(_NAMES["attention"], ctx.needs_input_grad, strict=False))
    if is_wanted.get("sinks"):
        gradients["sinks"] = reference.sink_gradients(*(flat[name] for name in ("sinks", *Upstream._fields)))
    return tuple(map(gradients.get, is_wanted))


_register_forward("attention", _prefill_problem).register_autograd(_backward, setup_context=_save)
_register_forward("decode", _decode_problem)
_register_forward("append_decode", _decode_problem, ("k_cache", "v_cache"))
