"""The shapes of a model's attention, from its config.json. Never imports torch or transformers."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from fabench.errors import SuiteError
from fabench.serving.files import read_text

MAX_MIB = 4
_MAX_LAYERS = 4096
# What a family's code assumes where its files say nothing.
_GEMMA = {"head_dim": 256}
_IMPLIED: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6, "num_attention_heads": 8, "num_key_value_heads": 4},
    "gemma4_text": _GEMMA | {"sliding_window_pattern": 6},
    "cohere2": {"sliding_window_pattern": 4},
    "gpt_oss": {"sliding_window_pattern": 2},
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
}
_WITH_SINKS = ("gpt_oss",)
_ATTENTION_LAYERS = ("full_attention", "attention", "sliding_attention", "chunked_attention")
_OTHER_LAYERS = ("linear_attention", "mamba", "conv", "mlp", "moe")


class LayerShape(NamedTuple):
    """Its fields are case keys."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    attention_chunk: int
    softcap: float
    sinks: bool
    head_dim_v: int | None = None
    latent: bool = False


def read_config(path: Path, cached: bool = False) -> Counter[LayerShape]:
    """Each shape with the number of layers that have it. `path` is the file or its folder. Raises `SuiteError`.

    A model with latent attention has one shape over a cache, and another without.
    """
    try:
        return layer_shapes(read_fields(path), cached)
    except ValueError as error:
        raise SuiteError(str(error), str(_file(path))) from None


def read_fields(path: Path) -> dict[str, Any]:
    """The file's contents. `path` is the file or its folder. Raises `SuiteError`."""
    path = _file(path)
    try:
        fields = json.loads(read_text(path, "config", MAX_MIB))
    except json.JSONDecodeError as error:
        raise SuiteError(f"not valid JSON: {error.msg}", str(path), error.lineno) from None
    except (ValueError, RecursionError):
        raise SuiteError("a number is too long, or the nesting too deep", str(path)) from None
    if not isinstance(fields, dict):
        raise SuiteError("a config must be a JSON object", str(path))
    return fields


def _file(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def layer_shapes(config: Any, cached: bool = False) -> Counter[LayerShape]:
    """The same from the file's contents. Raises ValueError."""
    config = _mapping("a config", config)
    config = _mapping("text_config", config.get("text_config") or config)
    config = _IMPLIED.get(str(config.get("model_type")), {}) | config
    if config.get("index_topk"):
        raise ValueError("this model attends to chosen keys (index_topk), which no case key describes")
    per_layer = _mapping("per_layer_config", config.get("per_layer_config") or {})
    own = {index.lstrip("0") or "0": keys for index, keys in per_layer.items()}
    shapes = Counter(
        _shape(config | _mapping("a layer's config", own.get(str(index), {})), kind, cached)
        for index, kind in enumerate(_layer_types(config))
        if kind not in _OTHER_LAYERS
    )
    if not shapes:
        raise ValueError("this model has no attention layers")
    return shapes


def _layer_types(config: dict[str, Any]) -> list[Any]:
    if isinstance(listed := config.get("layer_types"), list):
        return listed
    layers = _number(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1)
    if layers > _MAX_LAYERS:
        raise ValueError(f"a model may have at most {_MAX_LAYERS:,} layers")
    kind, period, first = "full_attention", 0, 0  # every `period`th layer is a full one, as are those before `first`
    if config.get("full_attention_interval"):
        kind, period = "linear_attention", _number(config, "full_attention_interval")
    elif config.get("attention_chunk_size"):
        kind, period = "chunked_attention", _number(config, "no_rope_layer_interval", default=4)
    elif config.get("sliding_window") and config.get("use_sliding_window", True):
        kind, period = "sliding_attention", _number(config, "sliding_window_pattern", default=0)
        first = _number(config, "max_window_layers", default=0)
    return ["full_attention" if n < first or (period and (n + 1) % period == 0) else kind for n in range(layers)]


def _shape(config: dict[str, Any], kind: Any, cached: bool) -> LayerShape:
    if kind not in _ATTENTION_LAYERS:
        raise ValueError(f"no case key describes a layer of type {kind!r}")
    heads = _number(config, "num_attention_heads", "n_head", "n_heads")
    kv_heads = _number(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=heads)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    head_dim = _number(config, "head_dim", "kv_channels", default=0)
    head_dim = head_dim or _number(config, "hidden_size", "n_embd", "d_model") // heads
    if kind == "full_attention":  # Gemma 4's differ from its windowed ones
        head_dim = _number(config, "global_head_dim", default=head_dim)
        kv_heads = _number(config, "num_global_key_value_heads", default=kv_heads)
    v_dim, rank = _number(config, "v_head_dim", default=head_dim), _number(config, "kv_lora_rank", default=0)
    if rank:
        if config.get("qk_rope_head_dim") is None:
            raise ValueError("it has latent attention (kv_lora_rank), but no qk_rope_head_dim")
        rope = _number(config, "qk_rope_head_dim", default=0)
        kv_heads, head_dim = (1, rank + rope) if cached else (heads, _number(config, "qk_nope_head_dim") + rope)
        v_dim = rank if cached else _number(config, "v_head_dim")
    if heads % kv_heads or not head_dim:
        raise ValueError(f"{heads} heads of width {head_dim} over {kv_heads} KV heads make no attention layer")
    softcap = config.get("attn_logit_softcapping") or 0
    if type(softcap) not in (int, float) or not 0 <= softcap < 1e30:
        raise ValueError(f"attn_logit_softcapping: expected a number above 0; got {softcap!r:.60}")
    return LayerShape(
        *(heads, kv_heads, head_dim),
        # A model's window counts the query's own key, and FA3's does not.
        window=_number(config, "sliding_window") - 1 if kind == "sliding_attention" else None,
        attention_chunk=_number(config, "attention_chunk_size") if kind == "chunked_attention" else 0,
        softcap=float(softcap),
        sinks=config.get("model_type") in _WITH_SINKS,
        head_dim_v=None if v_dim == head_dim else v_dim,
        latent=cached and rank > 0,
    )


def _number(config: dict[str, Any], *names: str, default: int | None = None) -> int:
    """The value of the first of `names` that is set."""
    name = next((name for name in names if config.get(name) is not None), None)
    if name is None or config[name] == default == 0:
        if default is None:
            raise ValueError(f"it has no {names[0]}")
        return default
    if type(value := config[name]) not in (int, float) or not 0 < value < 2**31 or value % 1:
        raise ValueError(f"{name}: expected a whole number above 0; got {value!r:.60}")
    return int(value)


def _mapping(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return value
