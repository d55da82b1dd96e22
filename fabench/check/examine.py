"""One case of `fabench check` from start to finding: whether an exception is a refusal or a fault."""

import re
import traceback
from contextlib import suppress
from dataclasses import replace

from fabench.check.cases import FIRST_CALL, EdgeCase
from fabench.check.faults import classify
from fabench.check.findings import Finding
from fabench.check.invariance import compare_bits
from fabench.check.patterns import edge_inputs, without_values
from fabench.check.probe import Bound, probe
from fabench.contenders import Contender
from fabench.inputs.mods import Mods
from fabench.inputs.visibility import has_empty_rows
from fabench.measure.replay import CaptureError, synchronize
from fabench.refusals import Lacking, Unsupported

# How the checks of a C++ extension, and PyTorch's own attention, say that they do not cover a call.
_REFUSALS = re.compile(
    r"not support|only support|supports? only|unsupported|(must|should) (be|have)|no available kernel", re.I
)


def examine(contender: Contender, edge: EdgeCase, seed: int, mods: Mods) -> Finding:
    """Raises `CaptureError`, which leaves the process unfit for more."""
    try:
        finding = (compare_bits if edge.manner in ("alone", "in-chunks") else probe)(contender, edge, seed, mods)
        synchronize(contender.device)
    except (CaptureError, KeyboardInterrupt):
        raise
    except BaseException as error:
        finding = _of_error(error, contender, edge, seed, mods)
    if finding.failed and edge.dtype == "bf16" and contender.interpreted:
        return Finding(edge, "unsupported", "Triton's interpreter cannot compute in bf16; check that on a GPU")
    if finding.failed and mods.mask:
        with suppress(Unsupported, RuntimeError):  # the fault may have ended the CUDA context
            return replace(finding, has_empty_rows=has_empty_rows(without_values(edge, contender.device, mods)))
    return finding


def _of_error(error: BaseException, contender: Contender, edge: EdgeCase, seed: int, mods: Mods) -> Finding:
    status, reason = classify(error, contender)
    if isinstance(error, Unsupported):  # the harness's own, which reads no values of a user's
        return Finding(edge, status, reason, required=error.keywords if isinstance(error, Lacking) else ())
    if status != "unsupported" and not (contender.spec.call and _declines(error)):
        return Finding(edge, status, reason)
    if edge.kind != FIRST_CALL and edge.manner not in ("alone", "in-chunks") and _accepts(contender, edge, seed, mods):
        rule = "A refusal may depend on shapes and options, but never on values"
        return Finding(edge, "wrong", f"it takes this call with tame values, and refuses it here: {reason}. {rule}")
    return Finding(edge, "unsupported", reason)


def _accepts(contender: Contender, edge: EdgeCase, seed: int, mods: Mods) -> bool:
    """Whether it takes the same call with other values, and any new mix of requests that follows."""
    try:
        for lengths in filter(None, (edge.lengths, edge.next_lengths)):
            inputs = edge_inputs(replace(edge, pattern="tame", lengths=lengths), seed, contender.device, mods)
            Bound(contender, inputs, edge.lse).call()
    except Exception:
        return False
    return True


def _declines(error: BaseException) -> bool:
    """Kernels commonly refuse a call by an `assert` or an error of their own, or pass on a keyword in vain."""
    if isinstance(error, TypeError):
        return "unexpected keyword argument" in str(error)
    if type(error) is RuntimeError:
        return bool(_REFUSALS.search(str(error))) and "CUDA error" not in str(error)
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return isinstance(error, AssertionError) or (isinstance(error, ValueError) and "raise " in line)
