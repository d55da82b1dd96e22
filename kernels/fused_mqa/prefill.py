"""Takes a checked prefill problem to the kernels of one path."""

from types import ModuleType

import torch

from fused_mqa import devices, plain, rope, tuning
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.fp8.prepare import prepare
from fused_mqa.operands import Operands, logit_factors
from fused_mqa.portable import prefill as portable
from fused_mqa.problem import Problem, Results


def _hopper() -> ModuleType:
    # Imported late: Gluon is not needed elsewhere, and does not work in the interpreter.
    from fused_mqa.hopper import prefill

    return prefill


def plan(problem: Problem, config: KernelConfig | None, want_lse: bool = False) -> Plan:
    path = devices.choose_path(problem.q.device, config, fp8=problem.fp8 is not None)
    wanted = config or KernelConfig()
    if path == "reference":
        if problem.fp8:
            raise UnsupportedError("fp8=True needs a GPU with FP8, or on a CPU TRITON_INTERPRET=1")
        return Plan(path, wanted)
    precision = "" if problem.fp8 is None else "int8" if problem.fp8.qk_int8 else "fp8"
    traits = precision, tuning.mask_name(problem.window), "packed" if problem.packing else ""
    sizes = problem.sequences, problem.max_q, problem.max_k
    key = tuning.key_for("prefill", path, problem.q, problem.k.shape[2], sizes, *traits)
    return tuning.tuned(key, problem.q.device, wanted, lambda chosen: _plan(problem, path, chosen, want_lse))


def _plan(problem: Problem, path: str, wanted: KernelConfig, want_lse: bool) -> Plan:
    resolved = (
        _hopper().configure(problem, wanted, want_lse) if path == "hopper" else portable.configure(problem, wanted)
    )
    details = (
        (("qk", "int8" if problem.fp8.qk_int8 else "e4m3"), ("iterations", problem.fp8.iterations))
        if problem.fp8
        else ()
    )
    return Plan(path, resolved, details)


def run(problem: Problem, plan: Plan, want_lse: bool) -> Results:
    if problem.is_empty or plan.path == "reference":
        return plain.attend(problem, want_lse)
    q = problem.q
    out = q.new_empty(q.shape)
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32) if want_lse else None
    with devices.current(q.device):
        problem = problem.aligned()
        kernels = _hopper() if plan.path == "hopper" else portable
        round_q = plan.path == "portable" or not kernels.rotates_q(problem, want_lse)
        operands = prepare(problem, round_q=round_q, want_lse=want_lse) if problem.fp8 else _operands(problem)
        kernels.launch(problem, operands, plan.config, out, lse)
    return out, lse


def _operands(problem: Problem) -> Operands:
    q, k = rope.rotate(problem) if problem.rotary else (problem.q, problem.k)
    return Operands(q, k, problem.v, *logit_factors(problem))
