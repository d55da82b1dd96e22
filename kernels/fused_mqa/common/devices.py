"""Which kernels a device can run, and its limits."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton

from fused_mqa.config import KernelConfig, UnsupportedError

INTERPRETED: bool = triton.knobs.runtime.interpret


class Limits(NamedTuple):
    capability: tuple[int, int]
    sms: int
    shared_bytes: int
    """The most shared memory that one thread block can have."""
    l2_bytes: int


H100 = Limits(capability=(9, 0), sms=132, shared_bytes=232_448, l2_bytes=50 << 20)


@functools.cache
def limits(device: torch.device) -> Limits:
    """A CPU stands in for an H100, so that the interpreter takes the decisions that the GPU would."""
    if device.type != "cuda":
        return H100
    gpu: Any = torch.cuda.get_device_properties(device)
    return Limits(
        (gpu.major, gpu.minor), gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.L2_cache_size
    )


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" or (INTERPRETED and device.type == "cpu")


def has_fp8(device: torch.device) -> bool:
    return runs_triton(device) and limits(device).capability >= (8, 9)


def choose_path(device: torch.device, config: KernelConfig | None, *, fp8: bool = False) -> str:
    """Returns `hopper`, `portable` or `reference`."""
    wanted = config.path if config else None
    if not runs_triton(device):
        if config and config.given():
            raise UnsupportedError(
                f"config has no meaning for {device.type} tensors, which take the PyTorch reference; "
                "set TRITON_INTERPRET=1 to run the portable kernels on a CPU"
            )
        return "reference"
    major, minor = limits(device).capability
    if fp8 and not has_fp8(device):
        raise UnsupportedError(f"FP8 needs compute capability 8.9 or later, and this GPU has {major}.{minor}")
    has_hopper = not INTERPRETED and major == 9
    if wanted == "hopper" and not has_hopper:
        found = "Triton's interpreter" if INTERPRETED else f"SM{major}{minor}"
        raise UnsupportedError(f"path='hopper' needs an SM90 GPU, and this call runs on {found}")
    return wanted or ("hopper" if has_hopper else "portable")


class _Thread(threading.local):
    has_context = False


_thread, _ALREADY_CURRENT = _Thread(), nullcontext()


def is_current(gpu: int | None) -> bool:
    """Whether `current` would have nothing to do for the GPU of this index, or with None for another device."""
    return gpu is None or (_thread.has_context and gpu == torch.cuda.current_device())


def current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, so this makes `device` that one."""
    if device.type != "cuda":
        return _ALREADY_CURRENT
    if device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    if not _thread.has_context:
        # A new thread has a current device but no CUDA context, without which no TMA descriptor can be made.
        torch.cuda.set_device(device)
        _thread.has_context = True
    return _ALREADY_CURRENT
