"""The stream that a launch goes to. `gpu` is a GPU's index, or None for another device."""

import torch


def current(gpu: int | None) -> int:
    return 0 if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)


def is_capturing(gpu: int | None) -> bool:
    return gpu is not None and torch.cuda.is_current_stream_capturing()
