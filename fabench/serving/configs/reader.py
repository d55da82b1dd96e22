"""From a config's keys to its layers' shapes, by the rules of its model type."""

from collections import Counter
from typing import Any

from fabench.serving.configs.families import PROVED, UNPROVED, USUAL
from fabench.serving.configs.fields import Fields, mapping
from fabench.serving.configs.refusals import refuse_stray, refuse_unread, refuse_unsupported
from fabench.serving.configs.shapes import Layer, LayerShape

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_DTYPES = {"float16": "fp16", "bfloat16": "bf16"}


def layer_shapes(fields: dict[str, Any], cached: bool = False) -> Counter[LayerShape]:
    """Each shape with the number of calls that have it. Raises ValueError.

    A model with latent attention has one shape over a cache, and another without.
    """
    return Counter(_calls(fields, cached))


def cache_shapes(fields: dict[str, Any]) -> Counter[LayerShape]:
    """Each shape with the number of caches that have it. Some calls read the cache of an earlier one."""
    (text, model_type), calls = text_model(fields), _calls(fields, True)
    family = PROVED.get(model_type, USUAL)
    shared = Fields(text, family.defaults).number("num_kv_shared_layers", 0, least=0)
    shared = len(calls) // 2 if model_type == "diffllama" else shared
    if shared >= len(calls):
        raise ValueError(f"num_kv_shared_layers is {shared}, and the model has {len(calls)} layers")
    return Counter(calls[: len(calls) - shared])


def _calls(fields: dict[str, Any], cached: bool) -> list[LayerShape]:
    text, model_type = text_model(fields)
    family = PROVED.get(model_type) or UNPROVED.get(model_type, USUAL)
    config = Fields(text, family.defaults)
    refuse_unsupported(config, model_type)
    own = {
        number.lstrip("0") or "0": mapping("a layer's config", keys)
        for number, keys in config.section("per_layer_config").items()
    }
    shapes = []
    for number, kind in enumerate(family.layers(config)):
        if kind:
            layer = config.updated(own.get(str(number), {}))
            shapes.append(_checked(family.shape(layer, Layer(number, kind, cached))))
            refuse_unread(layer.unread().keys() & own.get(str(number), {}).keys(), model_type)
    if not shapes:
        raise ValueError("this model has no attention layers")
    if model_type in PROVED:
        refuse_stray(config.unread(), shapes, model_type)
    else:
        refuse_unread(config.unread(), model_type)
    return shapes


def model_dtype(fields: dict[str, Any]) -> str | None:
    """As a case spells it. None unless the file names a type of 16 bits."""
    named = (part.get(key) for part in (fields, text_model(fields)[0]) for key in ("dtype", "torch_dtype"))
    return _DTYPES.get(str(next(filter(None, named), None)).removeprefix("torch."))


def text_model(fields: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The keys and the type of the language model, which a multimodal config holds in a section."""
    text = next((mapping(key, fields[key]) for key in _TEXT_SECTIONS if fields.get(key)), fields)
    outer, inner = (str(part.get("model_type") or "").strip().lower() for part in (fields, text))
    implied = next((name for name in (f"{outer}_text", f"{outer}_text_model") if name in PROVED), outer)
    return text, inner or implied


def _checked(shape: LayerShape) -> LayerShape:
    if shape.heads % shape.kv_heads or not shape.head_dim:
        raise ValueError(
            f"{shape.heads} heads of width {shape.head_dim} over {shape.kv_heads} KV heads make no attention layer"
        )
    return shape._replace(head_dim_v=None) if shape.head_dim_v == shape.head_dim else shape
