"""Importing a peer that comes as an extra."""

import importlib
import warnings
from types import ModuleType

import torch

from fabench.errors import install_hint
from fabench.refusals import Unavailable


def import_peer(module: str, extra: str, device: torch.device) -> ModuleType:
    if device.type != "cuda":
        raise Unavailable(f"{extra} needs an NVIDIA GPU, and the device is a CPU.")
    try:
        with warnings.catch_warnings(record=True):  # pages of them, about the peer's own dependencies
            return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        cause = "is not installed" if is_absent else f"is installed but does not load: {error}"
        raise Unavailable(f"{module} {cause}. Install it with {install_hint(extra)}.") from None
