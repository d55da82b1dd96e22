"""Our own kernels on the cases of `fabench check`: all of `--full` on a GPU, and a small one of each kind without."""

from itertools import groupby

import pytest
import torch

from fabench.catalogue.ops import ATTENTION_OPS
from fabench.check.families import single_cases
from fabench.check.forms import first_calls
from fabench.check.probe import probe
from fabench.contenders import load_contender
from fabench.inputs.mods import Mods
from fabench.refusals import Unsupported
from fused_mqa import UnsupportedError
from tests.inputs.cases import NO_SUITE

ON_GPU = torch.cuda.is_available()
KINDS = {
    f"{op}-{kind}": list(cases)
    for op in ATTENTION_OPS
    for base in first_calls(op, ["bf16"], [] if op == "sparse" else [128 if ON_GPU else 32])[:1]
    for kind, cases in groupby(single_cases(base, full=ON_GPU, on_gpu=ON_GPU), lambda case: case.kind)
    if ON_GPU or kind not in ("long", "repeated calls")
    if ON_GPU or op != "sparse" or kind in ("holes", "second cache", "unused slots", "lse")
}
# The interpreter is slow, so without a GPU a step takes only what decode does not have.
STEP_KINDS = (
    "mixes",
    "padded requests",
    "rows of no request",
    "a new mix",
    "shared pages",
    "e4m3 cache",
    "interleaved cache",
)
PAIRS = [
    (kind, kernel)
    for kind in KINDS
    for kernel in ("fused", "fused-fp8")
    if ON_GPU or not kind.startswith("step") or kind.removeprefix("step-") in STEP_KINDS[: 1 if "8" in kernel else None]
]
NOT_IN_FP8 = (
    "backward",
    "decode-large values",
    "decode-interleaved cache",
    "decode-e4m3 cache",
    "decode-narrow values",
    "decode-latent",
    "step-latent",
)


@pytest.mark.long_on_cpu
@pytest.mark.parametrize(("kind", "kernel"), PAIRS)
def test_is_right(kind, kernel, device):
    cases = KINDS[kind] if ON_GPU else [KINDS[kind][len(KINDS[kind]) // 8]]
    contender = load_contender(
        NO_SUITE, kernel, torch.device(device, 0) if ON_GPU else torch.device(device), cases[0].op
    )
    with torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None), torch.no_grad():
        if kernel == "fused-fp8" and kind.startswith(NOT_IN_FP8):
            with pytest.raises(UnsupportedError if kind == "step-latent" else Unsupported):
                probe(contender, cases[0], 0, Mods())
            return
        findings = [probe(contender, case, 0, Mods()) for case in cases]
    assert [(each.case.case_id, each.reason) for each in findings if each.status != "ok"] == []
