from pathlib import Path

import torch
from torch import Tensor

torch.ops.load_library(Path(__file__).with_name("_attention.so"))


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    if q.is_cuda:
        raise NotImplementedError("this extension runs on a CPU: pass --device cpu")
    return torch.ops.example.attention(q.float(), k.float(), v.float(), causal).to(q.dtype)
