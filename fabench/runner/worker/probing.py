"""One case of `fabench check` in the worker, and whether the process can go on after it."""

from collections.abc import Callable

import torch

from fabench.check.examine import examine
from fabench.check.findings import Finding
from fabench.check.seal import Seal
from fabench.contenders import load_contender
from fabench.errors import FabenchError
from fabench.inputs.mods import load_mods
from fabench.measure.replay import CaptureError
from fabench.refusals import Unavailable
from fabench.runner.protocol import Done, Notice, Probe, Running
from fabench.runner.worker.device import is_healthy
from fabench.suite import Suite


def answer_probe(
    suite: Suite, request: Probe, device: torch.device, seal: Seal, notify: Callable[[Notice], None]
) -> Done:
    notify(Running(request.kernel))
    edge, broken = request.case, seal.broken
    try:
        contender = load_contender(suite, request.kernel, device, edge.op)
        finding = examine(contender, edge, request.seed, load_mods(edge.case(), suite.resolve(".")))
        spent = not is_healthy(device)
    except Unavailable as error:
        raise FabenchError(str(error)) from None
    except CaptureError as error:
        finding, spent = Finding(edge, "unsupported", f"no graph can hold it: {str(error).splitlines()[0]}"), True
    if replaced := broken():
        return Done(Finding(edge, "wrong", f"it replaced {replaced}, which fabench checks with"), spent=True)
    return Done(finding, spent=spent)
