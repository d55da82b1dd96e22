"""`sparse_attention`, its PyTorch operator, and what runs where Triton does not."""

from typing import Any

import torch
from torch import Tensor

from fused_mqa import reference
from fused_mqa.call.values import kernel_config
from fused_mqa.common import devices
from fused_mqa.config import KernelConfig, Plan, UnsupportedError
from fused_mqa.sparse import launch
from fused_mqa.sparse.cache import read_sparse_cache
from fused_mqa.sparse.call import Call, checked


def sparse_attention(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    lengths: Tensor | None = None,
    head_dim_v: int = 512,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    num_splits: int = 0,
    config: KernelConfig | None = None,
) -> Any:
    """Each token of q, `[tokens, heads, dim]`, attends to its own list of a cache's slots. It has no gradient.

    Args:
        cache: `[pages, page_size, 1, dim]` in q's type or e4m3; or bytes, with a last size of 656, 584, 528 or 288.
        indices: int32 `[tokens, k]`, each `page x page_size + offset`. One outside the cache is no key, and a repeated
            one counts each time. A token without keys gives 0.
        lengths: int32 `[tokens]`: how many of a token's first indices count. By default all.
        head_dim_v: How many of a key's first columns are its value.
        softmax_scale: By default 1 / sqrt(dim).
        sinks: A logit for each head, which joins the softmax's sum and the LSE, and has no value.
        extra_cache: A second cache in any format, whose `extra_indices` and `extra_lengths` join the same softmax.
        return_softmax_lse: Return `(out, lse)`. The LSE is float32 `[heads, tokens]`, and -inf for an empty sum.
        num_splits: How many programs share a token's keys; 0 chooses by the number of tokens. With any other value, a
            token's result does not depend on the rest of the call.
        config: Only its `path` may be set.
    """
    keys = cache, indices, lengths, extra_cache, extra_indices, extra_lengths
    statistics = "lse" if return_softmax_lse else ""
    result = run(Call(q, *keys, sinks, head_dim_v, softmax_scale, num_splits, _path(config), statistics), out)
    return result if return_softmax_lse else result[0]


def explain_sparse(q: Tensor, cache: Tensor, indices: Tensor, **keywords: Any) -> Plan:
    """The path, tiles and splits that `sparse_attention` takes with these arguments."""
    ignored, path = ("return_softmax_lse", "out", "config"), _path(keywords.get("config"))
    fields: dict[str, Any] = dict.fromkeys(Call._fields[3:10]) | {"head_dim_v": 512, "path": path}
    call = checked(Call(q, cache, indices, **fields | {key: x for key, x in keywords.items() if key not in ignored}))
    if (path := launch.path_of(call)) == "reference":
        return Plan(path, KernelConfig())
    _, spec, splits = launch.choose(call, path)
    details = ("num_splits", splits), *[("tokens_per_list", spec.block_tokens)] * (spec.block_tokens > 1)
    return Plan(path, KernelConfig(block_q=spec.block_q, block_k=spec.block_k), details)


def _path(config: KernelConfig | None) -> str | None:
    if (config := kernel_config("config", config)) is None:
        return None
    if others := [name for name in config.given() if name != "path"]:
        raise UnsupportedError(f"sparse attention takes only a config's path, not {', '.join(others)}")
    return config.path


def run(call: Call, out: Tensor | None = None) -> tuple[Tensor, Any]:
    """Checks the call. PyTorch's operator takes it only where PyTorch must see it, since its dispatch is slow."""
    call = checked(call, out)
    is_tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:8])  # type: ignore[attr-defined]
    if torch.compiler.is_compiling() or is_tracked or type(call.q) is not Tensor or call.q.is_meta:
        result, statistics = torch.ops.fused_mqa.sparse_attention(*call)
    else:
        result, statistics = _attend(call, out if out is not None and out.is_contiguous() else None)
    return result if out is None or out is result else out.copy_(result), statistics


def _attend(call: Call, out: Tensor | None = None) -> tuple[Tensor, Any]:
    path, out = launch.path_of(call), call.q.new_empty(call.out_shape) if out is None else out
    statistics = call.new_statistics() if call.statistics else None
    if path == "reference":
        _in_pytorch(call, out, statistics)
    elif out.numel():
        with devices.current(out.device):
            launch.launch(call, launch.choose(call, path), out, statistics)
    return out, statistics


def _in_pytorch(call: Call, out: Tensor, statistics: Any) -> None:
    keywords = {name: getattr(call, name) for name in Call._fields[:10]}
    result, lse, keys_lse, top = reference.sparse_statistics(**keywords, read=read_sparse_cache)
    out.copy_(result)
    if call.statistics == "lse":
        statistics.copy_(lse.T)
    elif call.statistics:
        statistics.copy_(torch.stack([top, keys_lse.masked_fill(keys_lse == -torch.inf, torch.inf)]))


def _operator(*fields: Any) -> tuple[Tensor, Tensor]:
    out, statistics = _attend(call := Call(*fields))
    return out, call.new_statistics() if statistics is None else statistics


def _shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    return call.q.new_empty(call.out_shape), call.new_statistics()


_TYPES = *["Tensor"] * 3, *["Tensor?"] * 5, "int", "float", "int", "str?", "str"
_SCHEMA = f"({', '.join(map(' '.join, zip(_TYPES, Call._fields, strict=True)))}) -> (Tensor, Tensor)"
torch.library.custom_op("fused_mqa::sparse_attention", _operator, mutates_args=(), schema=_SCHEMA).register_fake(
    _shapes
)
