"""No call that asked for our kernels goes elsewhere in silence."""

import os
import warnings

from fused_mqa.config import UnsupportedError
from fused_mqa.fallback import FallbackWarning

_warned: set[str] = set()


def hand_over(reason: str, target: str = "PyTorch") -> None:
    """Call it before giving a call to other code. It warns once for each reason, or raises."""
    if os.environ.get("FUSED_MQA_FALLBACK") == "0":
        raise UnsupportedError(f"{reason}, and FUSED_MQA_FALLBACK=0 forbids handing it to {target}")
    warn_once(f"fused_mqa hands attention to {target}: {reason}")


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=3)


# torch.compile runs it while it traces. This is `torch.compiler.assume_constant_result`, which takes seconds to import.
hand_over._dynamo_marked_constant = True  # type: ignore[attr-defined]
