"""Which kind of attention each layer has. Every function is the rule of one or more model types."""

from collections.abc import Callable, Mapping
from itertools import cycle, islice
from typing import Any, Literal

from fabench.serving.configs.fields import Fields, layer_range

Kind = Literal["full", "sliding", "chunked"]
Layers = list[Kind | None]  # None for a layer without softmax attention
LayerRule = Callable[[Fields], Layers]

_TYPES: dict[Any, Kind | None] = {
    **dict.fromkeys(("linear_attention", "mamba", "conv", "mlp", "moe")),
    "full_attention": "full",
    "attention": "full",
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
}
_HYBRID_TYPES: dict[Any, Kind | None] = _TYPES | {"hybrid": "full", "hybrid_sliding": "sliding"}


def all_full(config: Fields) -> Layers:
    return ["full" for _ in config.layers()]


def all_sliding(config: Fields) -> Layers:
    """Every layer has the window, if there is one."""
    kind: Kind = "sliding" if _has_window(config) else "full"
    return [kind for _ in config.layers()]


def switched(config: Fields) -> Layers:
    """Every layer has the window, if it is switched on."""
    return all_sliding(config) if _uses_window(config) else all_full(config)


def listed(otherwise: LayerRule | None = None, names: Mapping[Any, Kind | None] = _TYPES) -> LayerRule:
    """As `layer_types` lists them. A file without that list follows the other rule, or is refused if there is none."""

    def rule(config: Fields) -> Layers:
        if otherwise and config.get("layer_types") is None:
            return otherwise(config)
        config.skip("sliding_window")  # the list says which layers have it, and that may be none
        kinds = _one_each(config, "layer_types", names)
        if "sliding" in kinds and _is_switched_off(config):
            raise ValueError("layer_types lists layers with a window, but use_sliding_window is false")
        return kinds

    return rule


def full_every(period: int | str, others: Kind | None = "sliding") -> LayerRule:
    """The last layer of each period is a full one. `period` is a number, or the key that holds it."""

    def rule(config: Fields) -> Layers:
        length = config.number(period) if isinstance(period, str) else period
        return [others if (index + 1) % length else "full" for index in config.layers()]

    return rule


def qwen(config: Fields) -> Layers:
    """Layers from `max_window_layers` on have the window, if it is switched on."""
    if not _uses_window(config):
        config.skip("max_window_layers")
        return all_full(config)
    first = config.number("max_window_layers", least=0)
    return ["full" if index < first else "sliding" for index in config.layers()]


def windowless(config: Fields) -> Layers:
    """For types whose pattern of windows only `layer_types` can tell."""
    return listed()(config) if _uses_window(config) else all_full(config)


def exaone4(config: Fields) -> Layers:
    return full_every("sliding_window_pattern")(config) if _has_window(config) else all_full(config)


def minimax(config: Fields) -> Layers:
    """Its window, if it has one, is in the layers that it lists as full."""
    kind: Kind = "sliding" if _has_window(config) else "full"
    return [each and kind for each in listed()(config)]


def gemma4(config: Fields) -> Layers:
    """The last layer is a full one, whatever the file lists."""
    return [*listed(full_every(6))(config)[:-1], "full"]


def llama4(config: Fields) -> Layers:
    """Layers with RoPE, which `no_rope_layers` marks with 1, attend in chunks."""
    if config.get("attention_chunk_size") is None:
        return all_full(config)
    if config.get("no_rope_layers"):
        return _one_each(config, "no_rope_layers", {0: "full", 1: "chunked"})
    return full_every("no_rope_layer_interval", "chunked")(config)


def mimo(config: Fields) -> Layers:
    config.skip("attention_chunk_size")  # its files repeat the window there
    if config.get("layer_types") is not None:
        return listed()(config)
    return _one_each(config, "hybrid_layer_pattern", {0: "full", 1: "sliding"})


def jamba(config: Fields) -> Layers:
    period, offset = config.number("attn_layer_period"), config.number("attn_layer_offset", least=0)
    return ["full" if index % period == offset else None for index in config.layers()]


def zamba(config: Fields) -> Layers:
    if config.get("layers_block_type") is not None:
        return zamba2(config)
    return [None, None, "full", *jamba(config)[:-3]]


def zamba2(config: Fields) -> Layers:
    return _one_each(config, "layers_block_type", _HYBRID_TYPES)


def zaya(config: Fields) -> Layers:
    return listed(all_full, _HYBRID_TYPES)(config)


def nemotron_h(config: Fields) -> Layers:
    if config.get("layers_block_type") is not None:
        return _kinds("layers_block_type", config.items("layers_block_type"), _TYPES)
    if not isinstance(pattern := config.get("hybrid_override_pattern"), str):
        raise ValueError("it has neither hybrid_override_pattern nor layers_block_type")
    layer_range(len(pattern))
    return _kinds("hybrid_override_pattern", list(pattern), {"*": "full", "M": None, "E": None, "-": None})


def recurrent_gemma(config: Fields) -> Layers:
    period = _kinds("block_types", config.items("block_types"), {"recurrent": None, "attention": "sliding"})
    return list(islice(cycle(period), len(config.layers())))


def gpt_neo(config: Fields) -> Layers:
    return _one_each(config, "attention_layers", {"global": "full", "local": "sliding"})


def full_at(key: str) -> LayerRule:
    """`key` lists the indices of the attention layers."""
    return lambda config: ["full" if index in config.items(key) else None for index in config.layers()]


def lfm2(config: Fields) -> Layers:
    return all_full(config) if config.get("full_attn_idxs") is None else full_at("full_attn_idxs")(config)


def kimi_linear(config: Fields) -> Layers:
    """Its files count layers from 1."""
    numbers = Fields(config.section("linear_attn_config")).items("full_attn_layers")
    return ["full" if index + 1 in numbers else None for index in config.layers()]


def mllama(config: Fields) -> Layers:
    """The other layers attend to images."""
    others = config.items("cross_attention_layers")
    return [None if index in others else "full" for index in config.layers()]


def longcat(config: Fields) -> Layers:
    """Each layer attends twice."""
    return ["full" for _ in layer_range(2 * config.number("num_layers"))]


def diffllama(config: Fields) -> Layers:
    """Each layer makes a call for each half of its values."""
    return all_full(config) * 2


def hrm(config: Fields) -> Layers:
    """Its stack of layers runs many times for each token."""
    stack = config.number("num_layers_per_stack", 0) or config.number("num_hidden_layers")
    return ["full" for _ in layer_range(stack * config.number("H_cycles") * (config.number("L_cycles") + 1))]


def usual(config: Fields) -> Layers:
    """For a type that has no rule of its own: the keys that mean the same in every type that has them."""
    if config.get("layer_types") is not None:
        config.skip("use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval")
        return listed()(config)
    if config.get("full_attention_interval") is not None:
        return full_every("full_attention_interval", None)(config)
    if _uses_window(config) and config.get("sliding_window_pattern") is not None:
        return full_every("sliding_window_pattern")(config)
    return qwen(config) if "max_window_layers" in config.given else switched(config)


def _has_window(config: Fields) -> bool:
    """For types without a switch. Transformers ignores one there, and engines may not."""
    if config.get("sliding_window") and _is_switched_off(config):
        raise ValueError(
            "use_sliding_window is false, but this type's code does not read it; set sliding_window to null"
        )
    return bool(config.get("sliding_window"))


def _uses_window(config: Fields) -> bool:
    is_on = not _is_switched_off(config)
    return bool(config.get("sliding_window")) and is_on


def _is_switched_off(config: Fields) -> bool:
    return config.get("use_sliding_window") is not None and not config.flag("use_sliding_window")


def _one_each(config: Fields, key: str, names: Mapping[Any, Kind | None]) -> Layers:
    kinds = _kinds(key, config.items(key), names)
    if len(kinds) != (count := len(config.layers(default=len(kinds)))):
        raise ValueError(f"{key} lists {len(kinds)} layers, and the model has {count}")
    return kinds


def _kinds(key: str, items: list[Any], names: Mapping[Any, Kind | None]) -> Layers:
    for item in items:
        if not isinstance(item, str | int | float) or item not in names:
            raise ValueError(f"{key}: no case key describes a layer of type {item!r:.60}")
    return [names[item] for item in items]
