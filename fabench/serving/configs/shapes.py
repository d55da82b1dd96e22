"""The heads, widths and mask of one layer. Every function of a config and a layer is the rule of some model types."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fabench.serving.configs.fields import Fields, whole
from fabench.serving.configs.layers import Kind


class LayerShape(NamedTuple):
    """Its fields are case keys."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    attention_chunk: int = 0
    softcap: float = 0.0
    sinks: bool = False
    head_dim_v: int | None = None
    latent: bool = False

    @property
    def v_dim(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def cached_values(self) -> int:
        """For each token."""
        return self.kv_heads * (self.head_dim + (0 if self.latent else self.v_dim))

    @property
    def most_keys(self) -> float:
        """That one query sees."""
        return min(math.inf if self.window is None else self.window + 1, self.attention_chunk or math.inf)

    def on_one_gpu(self, gpus: int) -> "LayerShape":
        heads, kv_heads = heads_per_gpu(self.heads, self.kv_heads, gpus)
        return self._replace(heads=heads, kv_heads=kv_heads)


class Layer(NamedTuple):
    number: int  # from 0
    kind: Kind
    cached: bool  # whether it is called over a cache


ShapeRule = Callable[[Fields, Layer], LayerShape]


def heads_per_gpu(heads: int, kv_heads: int, gpus: int) -> tuple[int, int]:
    """Under tensor parallelism, as vLLM divides them: with fewer KV heads than GPUs, each GPU has a copy of one."""
    if heads % gpus:
        raise ValueError(f"{heads} heads cannot be divided among {gpus} GPUs")
    if kv_heads % gpus and gpus % kv_heads:
        raise ValueError(f"{kv_heads} KV heads can be neither divided among {gpus} GPUs nor copied evenly to them")
    return heads // gpus, max(1, kv_heads // gpus)


def grouped(config: Fields, layer: Layer) -> LayerShape:
    heads = config.number("num_attention_heads")
    width = config.number("head_dim", 0, least=0) or config.number("hidden_size") // heads
    return _masked(config, layer, heads, config.number("num_key_value_heads", heads), width)


def grouped_evenly(config: Fields, layer: Layer) -> LayerShape:
    """The heads share the hidden size, whatever `head_dim` says."""
    shape = multi_head(config, layer)
    return shape._replace(kv_heads=config.number("num_key_value_heads", shape.heads))


def multi_head(config: Fields, layer: Layer) -> LayerShape:
    heads = config.number("num_attention_heads")
    return _masked(config, layer, heads, heads, config.number("hidden_size") // heads)


def latent(config: Fields, layer: Layer) -> LayerShape:
    """Over a cache all heads read one compressed head. Without a cache it is expanded for each of them."""
    config.skip("head_dim", "qk_head_dim", "num_key_value_heads")  # which follow from the others
    if config.get("qk_rope_head_dim") is None:
        raise ValueError("it has latent attention, but no qk_rope_head_dim")
    heads, rope = config.number("num_attention_heads"), config.number("qk_rope_head_dim", least=0)
    rank, width, v_width = map(config.number, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    if layer.cached:
        return _masked(config, layer, heads, 1, rank + rope)._replace(head_dim_v=rank, latent=True)
    return _masked(config, layer, heads, heads, width + rope)._replace(head_dim_v=v_width)


def glm_latent(config: Fields, layer: Layer) -> LayerShape:
    """Its `head_dim` is another name for `qk_rope_head_dim`."""
    if config.get("head_dim") not in (None, config.get("qk_rope_head_dim")):
        raise ValueError("head_dim and qk_rope_head_dim disagree")
    return latent(config, layer)


def capped(config: Fields, layer: Layer) -> LayerShape:
    return grouped(config, layer)._replace(softcap=_softcap(config))


def with_sinks(config: Fields, layer: Layer) -> LayerShape:
    return grouped(config, layer)._replace(sinks=True)


def multi_query(config: Fields, layer: Layer) -> LayerShape:
    config.skip("num_key_value_heads")  # which follows from the others
    shape = multi_head(config, layer)
    return shape._replace(kv_heads=1) if config.flag("multi_query") else shape


def falcon(config: Fields, layer: Layer) -> LayerShape:
    """Its first files have `n_head_kv` in place of `new_decoder_architecture` and `num_kv_heads`."""
    shape = multi_query(config, layer)
    if config.flag("multi_query") and not (config.flag("new_decoder_architecture") or config.get("n_head_kv")):
        return shape
    return shape._replace(kv_heads=config.number("n_head_kv", 0) or config.number("num_kv_heads", shape.heads))


def dbrx(config: Fields, layer: Layer) -> LayerShape:
    return multi_head(config, layer)._replace(kv_heads=Fields(config.section("attn_config")).number("kv_n_heads", 1))


def gemma4(config: Fields, layer: Layer) -> LayerShape:
    """Its full layers are wider. Newer files say so in `per_layer_config`, which the reader has applied."""
    shape = grouped(config, layer)
    if layer.kind != "full" or "per_layer_config" in config.given:
        return shape
    if config.flag("attention_k_eq_v"):
        shape = shape._replace(kv_heads=config.number("num_global_key_value_heads", shape.kv_heads))
    return shape._replace(head_dim=config.number("global_head_dim", 512))


def gpt_neo(config: Fields, layer: Layer) -> LayerShape:
    return multi_head(config.updated({"sliding_window": config.number("window_size")}), layer)


def hrm(config: Fields, layer: Layer) -> LayerShape:
    return multi_head(config, layer)._replace(head_dim=config.number("head_dim"))


def jetmoe(config: Fields, layer: Layer) -> LayerShape:
    """Each chosen expert has a query head for every KV head."""
    kv_heads = config.number("num_key_value_heads")
    return LayerShape(kv_heads * config.number("num_experts_per_tok"), kv_heads, config.number("head_dim"))


def laguna(config: Fields, layer: Layer) -> LayerShape:
    shape, key = grouped(config, layer), "num_attention_heads_per_layer"
    if config.get(key) is None:
        return shape
    if layer.number >= len(heads := config.items(key)):
        raise ValueError(f"{key} lists only {len(heads)} layers")
    return shape._replace(heads=whole(key, heads[layer.number]))


def mimo(config: Fields, layer: Layer) -> LayerShape:
    """As its makers' files have it: the windowed layers have heads of their own, and either kind may have sinks."""
    prefix, name = ("swa_", "swa") if layer.kind == "sliding" else ("", "full")
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    heads, kv_heads, width, v_width = (config.number(prefix + key) for key in keys)
    shape = _masked(config, layer, heads, kv_heads, width)
    return shape._replace(head_dim_v=v_width, sinks=config.flag(f"add_{name}_attention_sink_bias"))


def mimo_flash(config: Fields, layer: Layer) -> LayerShape:
    """As transformers has it: windowed layers have sinks and twice the KV heads, and one key more in the window."""
    if config.get("sliding_window_size") is not None:
        keys = config.number("sliding_window_size") + 1
        config = config.updated({"sliding_window": keys, "sliding_window_size": keys})
    shape = grouped(config, layer)._replace(head_dim_v=config.number("v_head_dim"))
    if layer.kind != "sliding":
        return shape
    if (kv_heads := config.number("swa_num_key_value_heads", 2 * shape.kv_heads)) != 2 * shape.kv_heads:
        raise ValueError(f"swa_num_key_value_heads is {kv_heads}, but this type has twice num_key_value_heads there")
    return shape._replace(kv_heads=kv_heads, sinks=True)


def modernbert(config: Fields, layer: Layer) -> LayerShape:
    """Its window is half of `local_attention`, unless the file has its own."""
    keys = config.number("sliding_window", 0) or config.number("local_attention") // 2
    return multi_head(config.updated({"sliding_window": keys}), layer)


def recurrent_gemma(config: Fields, layer: Layer) -> LayerShape:
    keys = config.number("sliding_window", 0) or config.number("attention_window_size")
    return grouped(config.updated({"sliding_window": keys}), layer)


def zamba(config: Fields, layer: Layer) -> LayerShape:
    """Its attention reads the hidden state and the embedding side by side. `kv_channels` is not its width."""
    shape = grouped_evenly(config, layer)
    return shape._replace(head_dim=config.number("attention_head_dim", 2 * config.number("hidden_size") // shape.heads))


def usual(config: Fields, layer: Layer) -> LayerShape:
    """For a type that has no rule of its own: the keys that mean the same in every type that has them."""
    if config.get("kv_lora_rank"):
        return latent(config, layer)._replace(softcap=_softcap(config))
    shape = capped(config, layer)
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        shape = shape._replace(kv_heads=1)
    if config.get("multi_query_attention") is False:  # ChatGLM's switch for its multi_query_group_num
        shape = shape._replace(kv_heads=shape.heads)
    return shape._replace(head_dim_v=config.number("v_head_dim", shape.head_dim))


def _masked(config: Fields, layer: Layer, heads: int, kv_heads: int, width: int) -> LayerShape:
    # A model's window counts the query's own key, and FA3's does not.
    window = config.number("sliding_window") - 1 if layer.kind == "sliding" else None
    chunk = config.number("attention_chunk_size") if layer.kind == "chunked" else 0
    return LayerShape(heads, kv_heads, width, window, chunk)


def _softcap(config: Fields) -> float:
    softcap = config.get("attn_logit_softcapping") or 0
    if type(softcap) not in (int, float) or not 0 <= softcap < 1e30:
        raise ValueError(f"attn_logit_softcapping: expected a number above 0; got {softcap!r:.60}")
    return float(softcap)
