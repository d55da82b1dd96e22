"""Sets a process up for one device. Runs before Triton is imported."""

import os
import re

import torch

from fabench.errors import MachineError


def take_device(name: str | None) -> torch.device:
    torch.set_grad_enabled(False)
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        # On a busy machine, threads that wait for each other make a short call tens of times slower in some runs.
        torch.set_num_threads(1)
        return torch.device("cpu")
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise MachineError(f"unknown device {name!r}; choose cpu, cuda or cuda:N")
    index, count = int(found[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise MachineError(f"there is no {name}: PyTorch {torch.__version__} finds {count} GPUs. Run `fabench doctor`")
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        torch.cuda.set_device(index)
        # The default stream cannot be captured, and kernels may keep state per stream: one stream serves throughout.
        torch.cuda.set_stream(torch.cuda.Stream())
    except RuntimeError as error:
        raise MachineError(f"cannot use {name}: {str(error).splitlines()[0]}. Run `fabench doctor`") from None
    return torch.device("cuda", index)


def is_healthy(device: torch.device) -> bool:
    """False after an illegal address or a failed device assertion, which end the CUDA context for good."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False


def release_memory(device: torch.device) -> None:
    """Also frees the pools of finished CUDA graphs, which nothing else can use."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
