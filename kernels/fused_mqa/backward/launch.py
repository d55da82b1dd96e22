"""Takes a checked problem, with its results and their gradients, to the backward kernels of one path."""

from dataclasses import replace

from fused_mqa.backward import portable
from fused_mqa.backward.preprocess import row_stats
from fused_mqa.call import features
from fused_mqa.call.problem import Gradients, Problem
from fused_mqa.call.storage import aligned
from fused_mqa.common import rope

SUPPORTS = features.SHARED | {*features.tensors_of("packing", "rotary"), "head_dim_v"}


def details(problem: Problem, hopper: bool) -> tuple[tuple[str, str], ...]:
    added = "ordered" if problem.options.deterministic else "atomics"
    return ("d_kv", "gluon" if hopper else "triton"), ("d_q", "recomputed" if _recomputes(problem, hopper) else added)


def _recomputes(problem: Problem, hopper: bool) -> bool:
    """Whether dQ takes a kernel of its own. The widest heads leave Hopper's no room to order its additions."""
    return problem.options.deterministic and problem.tile_dim > 128 if hopper else not portable.adds_d_q(problem)


def run(hopper: bool, problem: Problem) -> Gradients:
    problem = problem.aligned()
    if not problem.rotary:
        return _launch(problem, hopper)
    q, k = rope.rotate(problem)
    d_q, d_k, d_v = _launch(replace(problem, q=q, k=k), hopper)
    return *rope.rotate(replace(problem.with_inverse_rope(), q=d_q, k=d_k)), d_v


def _launch(problem: Problem, hopper: bool) -> Gradients:
    assert problem.upstream
    out, lse, d_out, d_lse = problem.upstream
    d_out, kv, recomputes = aligned(d_out), (problem.k, problem.v), _recomputes(problem, hopper)
    stats = row_stats(problem, aligned(out), lse, d_out, d_lse)
    d_q = problem.new_like(problem.q)
    if hopper:
        from fused_mqa.backward.hopper.launch import launch  # Gluon does not work in the interpreter

        d_k, d_v = map(problem.new_like, kv)
        launch(problem, d_out, stats, None if recomputes else d_q, d_k, d_v)
    else:  # a program takes one query head, so that one KV head fills the GPU
        d_k, d_v = (problem.new_like(x, problem.heads) for x in kv)
        portable.key_gradients(problem, d_out, stats, None if recomputes else d_q, d_k, d_v)
        if problem.group > 1:
            d_k, d_v = (x.unflatten(2, (-1, problem.group)).sum(3) for x in (d_k, d_v))
    if recomputes:
        portable.query_gradients(problem, d_out, stats, d_q, hopper)
    return d_q, d_k, d_v
