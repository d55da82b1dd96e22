"""One call of `sparse_attention`, and its checks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_mqa.call import values
from fused_mqa.call.features import DTYPES, TENSORS
from fused_mqa.call.values import check_tensor
from fused_mqa.config import UnsupportedError
from fused_mqa.sparse.cache import format_of, width_of

V_DIMS, ROPE_DIMS = (64, 128, 256, 512), (0, 16, 32, 64)
MOST_SPLITS = 32


class Call(NamedTuple):
    """The fields are those of the PyTorch operator too."""

    q: Tensor
    cache: Tensor
    indices: Tensor
    lengths: Tensor | None
    extra_cache: Tensor | None
    extra_indices: Tensor | None
    extra_lengths: Tensor | None
    sinks: Tensor | None
    head_dim_v: int
    softmax_scale: Any
    num_splits: int = 0
    path: str | None = None
    statistics: str = ""
    """What it returns beside the output: nothing, `lse` or `flash_mla`."""

    @property
    def out_shape(self) -> tuple[int, int, int]:
        return self.q.shape[0], self.q.shape[1], self.head_dim_v

    def new_statistics(self) -> Tensor:
        tokens, heads, _ = self.q.shape
        shape = {"": (0,), "lse": (heads, tokens), "flash_mla": (2, tokens, heads)}[self.statistics]
        return self.q.new_empty(shape, dtype=torch.float32)


def checked(call: Call, out: Tensor | None = None) -> Call:
    """With a number for the scale."""
    q = check_tensor("q", call.q)
    if q.ndim != 3 or q.dtype not in DTYPES:
        raise ValueError(f"q must be [tokens, heads, dim] in float16 or bfloat16, not {list(q.shape)} of {q.dtype}")
    (_, heads, dim), v_dim = q.shape, values.count("head_dim_v", call.head_dim_v)
    if v_dim not in V_DIMS or dim - v_dim not in ROPE_DIMS:
        raise UnsupportedError(
            f"head_dim_v must be one of {V_DIMS}, and q wider by one of {ROPE_DIMS}; they are {v_dim} and {dim} wide"
        )
    _check_keys("", call.cache, call.indices, call.lengths, q, v_dim)
    if any(x is not None for x in (call.extra_cache, call.extra_indices, call.extra_lengths)):
        _check_keys("extra_", call.extra_cache, call.extra_indices, call.extra_lengths, q, v_dim)
    if call.sinks is not None:
        _check("sinks", call.sinks, q, (heads,), TENSORS["sinks"].dtypes)
    if out is not None:
        _check("out", out, q, (*q.shape[:2], v_dim), (q.dtype,))
    if (splits := values.count("num_splits", call.num_splits)) > MOST_SPLITS:
        raise ValueError(f"num_splits must be at most {MOST_SPLITS}, not {splits}")
    scale = dim**-0.5 if call.softmax_scale is None else values.finite("softmax_scale", call.softmax_scale)
    return Call(*call[:8], v_dim, scale, splits, call.path, call.statistics)


def _check_keys(prefix: str, cache: Any, indices: Any, lengths: Any, q: Tensor, v_dim: int) -> None:
    name = f"{prefix}cache"
    size = format_of(name, cache, q.device)
    if (width := width_of(cache, size)) != q.shape[2]:
        raise ValueError(f"{name} holds keys of {width} columns, but q has {q.shape[2]}")
    if size and v_dim != 512:
        raise ValueError(f"over a cache of {size} bytes a token, head_dim_v must be 512, not {v_dim}")
    if cache.itemsize == 2 and cache.dtype != q.dtype:
        raise ValueError(f"{name} is {cache.dtype}, but q is {q.dtype}")
    listed = indices.shape[-1] if check_tensor(f"{prefix}indices", indices).ndim == 2 else "k"
    _check(f"{prefix}indices", indices, q, (q.shape[0], listed), (torch.int32,))
    if listed > values.UNBOUNDED:  # type: ignore[operator]
        raise ValueError(f"a token may have at most {values.UNBOUNDED} {prefix}indices, not {listed}")
    if lengths is not None:
        _check(f"{prefix}lengths", lengths, q, (q.shape[0],), (torch.int32,))


def _check(name: str, x: Any, q: Tensor, shape: tuple[Any, ...], dtypes: tuple[torch.dtype, ...]) -> None:
    if check_tensor(name, x, q.device).shape != shape or x.dtype not in dtypes:
        sizes, types = ", ".join(map(str, shape)), " or ".join(map(str, dtypes))
        raise ValueError(f"{name} must be [{sizes}] of {types}, not {list(x.shape)} of {x.dtype}")
