"""A `Problem` as the arguments of a `torch.library` operator, for autograd, `torch.compile` and `torch.vmap`.

An argument has the name that it has in `api`, and options are checked ones.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fused_mqa.call.features import OPTIONS, TENSORS, tensors_of
from fused_mqa.call.problem import Bounds, Gradients, Options, Problem, Results, Upstream
from fused_mqa.call.storage import Cached, Descales, NewTokens, Packing, Rotary, group_of
from fused_mqa.config import decode_config, encode_config
from fused_mqa.dispatch import plan_cache


def _parameters(call: str) -> str:
    tensors = [f"Tensor? {name}" for name, row in TENSORS.items() if call in row.calls]
    options = [f"{row.schema} {name}" for name, row in OPTIONS.items() if call in row.calls and row.schema]
    return ", ".join([*tensors, *options, "SymInt? max_seqlen_q"])


_PREFILL = f"Tensor q, Tensor k, Tensor v, {_parameters('prefill')}, SymInt? max_seqlen_k"
_DECODE = f"{_parameters('decode')}, SymInt? host_length"
_PARAMETERS = {
    "attention": _PREFILL,
    "attention_backward": f"{_PREFILL}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse",
    "decode": f"Tensor q, Tensor k_cache, Tensor v_cache, {_DECODE}",
    # Only a call that appends is declared to write the cache, which may otherwise be any view.
    "append_decode": f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_DECODE}",
}
_LOOSE = tensors_of(None)
NAMES = {op: [x.split()[1] for x in text.split(", ")] for op, text in _PARAMETERS.items()}
# In dense prefill, these have an entry for each sequence.
_BATCHED = {"q", "k", "v", "seqused_q", "seqused_k", *Descales._fields, *Upstream._fields}

Flat = dict[str, Any]


def call(problem: Problem) -> Results:
    """Runs a checked problem where PyTorch must see it. An operator's dispatch outlasts a short kernel."""
    name = "attention" if problem.cache is None else "decode" if problem.new is None else "append_decode"
    return delivered(problem, *getattr(torch.ops.fused_mqa, name)(*arguments(name, problem)))


def delivered(problem: Problem, out: Tensor, lse: Tensor) -> Results:
    """An operator's results, as the problem asks for them."""
    return out if problem.out is None else problem.out.copy_(out), lse if problem.options.return_softmax_lse else None


def arguments(name: str, problem: Problem, keeps_lse: bool = False) -> list[Any]:
    """With `keeps_lse` the operator returns the LSE even if the problem does not ask for it."""
    flat: Flat = {"q": problem.q, "host_length": problem.host_length}
    flat.update({name: getattr(problem, name) for name in _LOOSE})
    tensors = problem.packing, problem.cache, problem.new, problem.rotary, problem.descales
    for group in (problem.options, problem.bounds, *tensors):
        if group is not None:
            flat.update(zip(group._fields, group, strict=True))
    flat.update(
        zip(("k", "v") if problem.cache is None else ("k_cache", "v_cache"), (problem.k, problem.v), strict=True)
    )
    flat["config"] = encode_config(problem.options.config)
    flat["return_softmax_lse"] = keeps_lse or problem.options.return_softmax_lse
    return [flat.get(parameter) for parameter in NAMES[name]]


def problem_of(name: str, values: Any) -> Problem:
    """The inverse of `arguments`."""
    flat = dict(zip(NAMES[name], values, strict=True))
    flat["config"], flat["window_size"] = decode_config(flat["config"]), tuple(flat["window_size"])
    options = Options(**{field: flat[field] for field in Options._fields if field in flat})
    is_cached = "k_cache" in flat
    problem = Problem(
        *(flat["q"], flat["k_cache" if is_cached else "k"], flat["v_cache" if is_cached else "v"], options),
        rotary=group_of(Rotary, flat),
        descales=group_of(Descales, flat),
        packing=group_of(Packing, flat),
        bounds=Bounds(flat["max_seqlen_q"], flat.get("max_seqlen_k")),
        **{name: flat[name] for name in _LOOSE if name in flat},
    )
    if is_cached:
        problem.cache, problem.new = group_of(Cached, flat) or Cached(), group_of(NewTokens, flat)
        problem.host_length = flat["host_length"]
    elif name == "attention_backward":
        problem.upstream = group_of(Upstream, flat)
        if torch.are_deterministic_algorithms_enabled():
            problem.options = options._replace(deterministic=True)
    return problem


def _shapes(name: str, *values: Any) -> Results | Gradients:
    problem = problem_of(name, values)
    q, k, v = problem.q, problem.k, problem.v
    if problem.upstream:
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    lse_shape = problem.lse_shape if problem.options.return_softmax_lse else 0
    return q.new_empty(problem.out_shape, dtype=problem.out_dtype), q.new_empty(lse_shape, dtype=torch.float32)


def _vmap(name: str, info: Any, in_dims: tuple[Any, ...], *values: Any) -> tuple[Any, Any]:
    """Dense prefill takes the mapped axis as more sequences. Anything else is one call for each entry."""
    operator, size = getattr(torch.ops.fused_mqa, name), info.batch_size
    flat = dict(zip(NAMES[name], values, strict=True))
    mapped = {key: flat[key].movedim(dim, 0) for key, dim in zip(flat, in_dims, strict=True) if isinstance(dim, int)}
    if name == "append_decode" and not {"k_cache", "v_cache"} <= mapped.keys():
        raise ValueError("under vmap, a call that appends needs a k_cache and a v_cache for each entry")
    is_dense = "k_cache" not in flat and flat["cu_seqlens_q"] is None and flat["cu_seqlens_k"] is None
    if is_dense and mapped.keys() <= _BATCHED:
        batch = mapped["q"].shape[1] if "q" in mapped else flat["q"].shape[0]
        for key in _BATCHED & flat.keys():
            if (x := flat[key]) is not None:
                flat[key] = (mapped[key] if key in mapped else x.expand(size, *x.shape)).flatten(0, 1)
        results = [x.unflatten(0, (size, batch if x.ndim > 1 else 0)) for x in operator(*flat.values())]
    else:
        calls = [operator(*(flat | {key: x[i] for key, x in mapped.items()}).values()) for i in range(size)]
        results = [torch.stack(parts) for parts in zip(*calls, strict=True)]
    return tuple(results), (0,) * len(results)


def _register(name: str, results: str = "Tensor, Tensor", written: tuple[str, ...] = ()) -> Any:
    def run(*values: Any) -> Any:
        problem = problem_of(name, values)
        tensors = plan_cache.lookup(problem)(problem)
        return (tensors[0], tensors[0].new_empty(0, dtype=torch.float32)) if tensors[1] is None else tensors

    schema = f"({_PARAMETERS[name]}) -> ({results})"
    operator = torch.library.custom_op(f"fused_mqa::{name}", run, mutates_args=written, schema=schema)
    operator.register_fake(functools.partial(_shapes, name))
    operator.register_vmap(functools.partial(_vmap, name))
    return operator


attention = _register("attention")
attention_backward = _register("attention_backward", "Tensor, Tensor, Tensor")
_register("decode")
_register("append_decode", written=("k_cache", "v_cache"))
