"""How an exception becomes a record's status and reason."""

import traceback
from pathlib import Path

import torch

from fabench.check.integrity import Wrong
from fabench.contenders import Contender
from fabench.refusals import Misuse, Unavailable, Unsupported
from fabench.results import Status

_MAX_REASON = 400


def classify(error: BaseException, contender: Contender | None = None) -> tuple[Status, str]:
    if isinstance(error, Wrong):
        return "wrong", str(error)
    if isinstance(error, Misuse):
        return "crashed", str(error)
    if isinstance(error, Unavailable):
        return "unavailable", str(error)
    if isinstance(error, Unsupported) or (isinstance(error, Exception) and contender and contender.is_refusal(error)):
        return "unsupported", _gist(error) or "the kernel does not cover this case"
    if is_out_of_memory(error):
        return "oom", _gist(error) or "out of memory"
    return "crashed", describe_error(error)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def describe_error(error: BaseException) -> str:
    """One line, with the file and line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {_gist(error)}".removesuffix(": ") + place


def _gist(error: BaseException) -> str:
    """PyTorch's messages lead with the cause and Triton's end with it, so a long one keeps both ends."""
    text = " ".join(str(error).split())
    return text if len(text) <= _MAX_REASON else f"{text[: _MAX_REASON // 2]} ... {text[-_MAX_REASON // 2 :]}"
