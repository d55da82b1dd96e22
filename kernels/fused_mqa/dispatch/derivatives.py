"""Calls that autograd, `torch.func` or a compiler follows. A derivative is either right, or raises when it is taken.

PyTorch's operators carry a backward pass through `torch.compile` and `torch.export`, but not through `torch.func`, and
they drop a forward-mode tangent in silence. So under those two transforms an `autograd.Function` wraps them. It does
so in eager calls too, where it takes less time than the operator's own record for autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _is_in_torch_func
from torch.autograd import forward_ad

from fused_mqa import reference
from fused_mqa.call import checks
from fused_mqa.call.problem import Problem, Results, Upstream
from fused_mqa.config import UnsupportedError
from fused_mqa.dispatch import ops, plan_cache

NO_FORWARD_MODE = "fused_mqa has no forward-mode derivatives, which forward_ad, jvp, jacfwd and hessian take"


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Inside `torch.func` or forward mode, `requires_grad` does not tell whether a derivative is being taken."""
    return forward_ad._current_level >= 0 or _is_in_torch_func()


def _allow_in_graph() -> None:
    """torch.compile cannot trace our functions under a transform, but the tracer after it can."""
    torch.compiler.allow_in_graph([_wrapped_attention, _wrapped_without_backward])


# torch.compile runs these while it traces. This is `torch.compiler.assume_constant_result`, which is slow to import.
is_transformed._dynamo_marked_constant = _allow_in_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_tracked(problem: Problem) -> bool:
    """Whether autograd follows any tensor of the call. It may be unchecked, and hold anything in a tensor's place."""
    if not torch.is_grad_enabled():
        return False
    try:
        if problem.k.requires_grad or problem.v.requires_grad or (problem.q is not None and problem.q.requires_grad):
            return True
        for group in (problem.new, problem.rotary, problem.descales):
            if group is not None:
                for x in group:
                    if x is not None and x.requires_grad:
                        return True
        sinks, qv = problem.sinks, problem.qv
        return (sinks is not None and sinks.requires_grad) or (qv is not None and qv.requires_grad)
    except AttributeError:  # the checks will name the argument
        return False


def run(problem: Problem) -> Results:
    """For a problem that PyTorch must see, and that need not be checked yet."""
    is_compiling, is_wrapped = torch.compiler.is_compiling(), is_transformed()
    if is_wrapped and is_compiling:
        _allow_in_graph()
    is_followed = is_wrapped or is_tracked(problem)
    if problem.cache is not None and not (is_compiling or is_wrapped):
        with torch.no_grad():
            results = plan_cache.lookup(problem)(problem)
        return without_backward(problem, results, inputs_of(problem), checks.NO_DECODE_BACKWARD)
    cause = checks.lacks_backward(checks.checked(problem))
    if cause and is_followed:
        with torch.no_grad():
            results = ops.call(problem)
        return without_backward(problem, results, inputs_of(problem), cause)
    if cause:
        return ops.call(problem)
    # An exported program may be given tensors that require a gradient, although its examples did not.
    values = ops.arguments("attention", problem, keeps_lse=is_followed or checks.is_exporting())
    is_eager = is_followed and not (is_compiling or torch.jit.is_tracing())
    attend = _wrapped_attention if is_wrapped or is_eager else torch.ops.fused_mqa.attention
    return ops.delivered(problem, *attend(*values))


def inputs_of(problem: Problem) -> list[Tensor]:
    """The tensors that the results could be differentiated in."""
    tensors = problem.q, problem.k, problem.v, *problem.tensors.values()
    return [x for x in tensors if x is not None and x.is_floating_point()]


def without_backward(problem: Problem, results: Results, inputs: Sequence[Tensor], cause: str) -> Results:
    """The problem's results, which were computed under `no_grad`, as `refusing` gives them."""
    out, lse = (None if x is None else refusing(x, inputs, cause) for x in results)
    return out if problem.out is None else problem.out.copy_(out), lse


def refusing(x: Tensor, inputs: Sequence[Tensor], cause: str) -> Tensor:
    """`x` as a function of `inputs`, whose backward pass raises `UnsupportedError(cause)`."""
    if torch.compiler.is_compiling() and not is_transformed():
        return torch.ops.fused_mqa.without_backward(x.detach(), list(inputs), cause)
    return _wrapped_without_backward(x.detach(), cause, *inputs)


def _wrapped_attention(*values: Any) -> Any:
    return _Attention.apply(*values)


def _wrapped_without_backward(*values: Any) -> Any:
    return _WithoutBackward.apply(*values)


class _Function(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise UnsupportedError(NO_FORWARD_MODE)


class _WithoutBackward(_Function):
    @staticmethod
    def forward(x: Tensor, cause: str, *inputs: Tensor) -> Tensor:
        return x.detach()  # x itself would count as a view, which its caller may not write to

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.cause = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError(ctx.cause)


class _AttentionBackward(_Function):
    @staticmethod
    def forward(*values: Any) -> Any:
        return torch.ops.fused_mqa.attention_backward(*values)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError("fused_mqa has no second derivatives")


class _Attention(_Function):
    @staticmethod
    def forward(*values: Any) -> Any:
        return torch.ops.fused_mqa.attention(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        flat = dict(zip(ops.NAMES["attention"], inputs, strict=True)) | {"out": output[0], "lse": output[1]}
        ctx.tensor_names = [name for name, x in flat.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(*[flat.pop(name) for name in ctx.tensor_names])
        ctx.settings = flat
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        flat = ctx.settings | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        is_wanted = dict(zip(ops.NAMES["attention"], ctx.needs_input_grad, strict=True))
        # `run` keeps such calls from here, but an exported program, or `torch.vmap` under autograd, can bring one.
        if flat["fp8"] or flat["qk_int8"]:
            raise UnsupportedError("attention in 8 bits has no backward pass")
        if is_wanted["rotary_cos"] or is_wanted["rotary_sin"]:
            raise UnsupportedError(checks.NO_ROTARY_GRADIENTS)
        flat |= {"d_out": torch.zeros_like(flat["out"]) if d_out is None else d_out, "d_lse": d_lse}
        is_recorded = torch.is_grad_enabled() or is_transformed()
        differentiate = _AttentionBackward.apply if is_recorded else torch.ops.fused_mqa.attention_backward
        d_qkv = differentiate(*(flat[name] for name in ops.NAMES["attention_backward"]))
        gradients = dict(zip("qkv", d_qkv, strict=True))
        if is_wanted["sinks"]:
            gradients["sinks"] = reference.sink_gradients(*(flat[name] for name in ("sinks", *Upstream._fields)))
        return tuple(map(gradients.get, is_wanted))


ops.attention.register_autograd(_Attention.backward, setup_context=_Attention.setup_context)


# A compiler traces the backward pass along with the forward one, so the error must wait inside an operator.
@torch.library.custom_op("fused_mqa::without_backward", mutates_args=())
def _without_backward(x: Tensor, inputs: list[Tensor], cause: str) -> Tensor:
    return x.clone()


@torch.library.custom_op("fused_mqa::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, cause: str) -> Tensor:
    raise UnsupportedError(cause)


def _save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes, ctx.cause = [(x.shape, x.dtype) for x in inputs[1]], inputs[2]


def _refused_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    never = _refuse_backward(gradient, ctx.cause)
    return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.shapes], None


_without_backward.register_fake(lambda x, inputs, cause: torch.empty_like(x))
_without_backward.register_autograd(_refused_gradients, setup_context=_save_shapes)
_refuse_backward.register_fake(lambda gradient, cause: gradient.new_empty(()))
