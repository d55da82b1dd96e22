"""What can be timed: our kernels, their peers, and a user's function. The catalogue names each built-in one's class."""

from pkgutil import resolve_name

import torch

from fabench.catalogue import KERNELS, OPS
from fabench.contenders.backward import Backward
from fabench.contenders.base import Contender, Settings
from fabench.contenders.user import load_user_kernel
from fabench.suite import Suite

__all__ = ["Contender", "Settings", "load_contender"]


def load_contender(suite: Suite, name: str, device: torch.device, op: str = "prefill") -> Contender:
    """Raises `Unavailable` where this machine lacks it."""
    spec = suite.kernel(name)
    contender: Contender
    if spec.use is None:
        contender = load_user_kernel(spec, device, suite)
    else:
        row = KERNELS[spec.use]
        contender = resolve_name(f"{__name__}.{(OPS[op].sparse and row.sparse) or row.contender}")(spec, device)
    return Backward(contender) if OPS[op].gradients else contender
