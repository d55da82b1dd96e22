"""Sends a call elsewhere: when FLASH_ATTN_VERSION=3 asks for it, or when our kernels fail."""

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fused_mqa.call.problem import Problem
from fused_mqa.common.compat import getenv
from fused_mqa.config import UnsupportedError
from fused_mqa.fallback import fa3, pytorch
from fused_mqa.fallback.fa3 import FA3_MODULES

__all__ = ["FA3_MODULES", "FallbackWarning", "Guard", "is_rerouted"]

_warned: set[Hashable] = set()


class FallbackWarning(RuntimeWarning):
    """A call did not run on the kernels that it asked for."""


class Guard(threading.local):
    """Runs our kernels, and falls back if they raise. A thread then avoids them, unless it only lacked memory."""

    has_failed = False

    def run(self, ours: Callable[[Problem], Any], problem: Problem) -> Any:
        if is_rerouted():
            if fa3.installed() is None:
                _warn_once("no FA3", "FLASH_ATTN_VERSION=3, but FA3 does not import; fused_mqa's calls go to PyTorch")
        elif not (self.has_failed and _is_allowed()):
            try:
                return ours(problem)
            except UnsupportedError:
                raise
            except Exception as error:
                if not _is_allowed():
                    raise
                self.has_failed = not isinstance(error, torch.OutOfMemoryError)
                _report(problem, error)
        # Out here, the traceback no longer holds the failed call's tensors.
        return pytorch.run(problem, _fastest, fa3.differentiate)


def is_rerouted() -> bool:
    return getenv("FLASH_ATTN_VERSION") == "3"


def _fastest(problem: Problem) -> Any:
    return fa3.attend(problem) or pytorch.attend_fused(problem)


def _is_allowed() -> bool:
    return getenv("FUSED_MQA_FALLBACK") != "0"


def _report(problem: Problem, error: Exception) -> None:
    name = "backward" if problem.upstream else "decode" if problem.cache else "prefill"
    cause = f"{type(error).__name__}: {str(error).strip()[-300:]}"
    advice = "Such calls go to FA3 or PyTorch; FUSED_MQA_FALLBACK=0 raises instead"
    _warn_once((name, type(error).__name__), f"fused_mqa's {name} kernel failed ({cause}). {advice}")


def _warn_once(topic: Hashable, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, FallbackWarning, stacklevel=3)
