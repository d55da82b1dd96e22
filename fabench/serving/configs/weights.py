"""The matrices of a model that one GPU holds under tensor parallelism, counted from its config.

Norms and biases are left out. A test holds every type here to the parameters of its model in transformers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fabench.serving.configs.fields import Fields
from fabench.serving.configs.reader import layer_shapes, text_model
from fabench.serving.configs.shapes import LayerShape


class Weights(NamedTuple):
    """Numbers of parameters."""

    dense: float  # that every token is multiplied with
    routed: float  # of all the experts that a router chooses from
    chosen_share: float  # of those, for one token
    output: float  # that only each request's last token is multiplied with
    embedding: float  # that are only looked up; 0 if they are the output's


class _Mlps(NamedTuple):
    """Over all layers, in columns of the hidden size."""

    dense: int
    routed: int = 0
    chosen_share: float = 0.0
    routers: int = 0  # of which every GPU has a copy


def _gated(config: Fields, layers: int) -> _Mlps:
    return _Mlps(3 * layers * config.number("intermediate_size"))


def _ungated(config: Fields, layers: int) -> _Mlps:
    return _Mlps(2 * layers * config.number("intermediate_size"))


def _experts(config: Fields, layers: int, width: int, shared_width: int = 0, dense_columns: int = 0) -> _Mlps:
    """`layers` have the experts, and `dense_columns` are those of the others."""
    names = [key for key in ("num_experts", "n_routed_experts") if config.get(key) is not None]
    experts, chosen = config.number(next(iter(names), "num_local_experts")), config.number("num_experts_per_tok")
    if chosen > experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, and there are {experts} experts")
    columns = 3 * layers * shared_width + dense_columns
    return _Mlps(columns, 3 * layers * experts * width, chosen / experts, layers * experts)


def _all_experts(config: Fields, layers: int) -> _Mlps:
    return _experts(config, layers, config.number("intermediate_size"))


def _qwen3_moe(config: Fields, layers: int, shared_width: int = 0) -> _Mlps:
    period = config.number("decoder_sparse_step", 1)
    without = config.items("mlp_only_layers") if config.get("mlp_only_layers") else []
    sparse = sum((index + 1) % period == 0 and index not in without for index in range(layers))
    dense = _gated(config, layers - sparse).dense
    return _experts(config, sparse, config.number("moe_intermediate_size"), shared_width, dense)


def _qwen2_moe(config: Fields, layers: int) -> _Mlps:
    return _qwen3_moe(config, layers, config.number("shared_expert_intermediate_size"))


def _deepseek(config: Fields, layers: int) -> _Mlps:
    if config.number("moe_layer_freq", 1) != 1:
        raise ValueError("its moe_layer_freq is not 1")
    dense = min(layers, config.number("first_k_dense_replace", least=0))
    width = config.number("moe_intermediate_size")
    shared = width * config.number("n_shared_experts", least=0)
    return _experts(config, layers - dense, width, shared, _gated(config, dense).dense)


def _llama4(config: Fields, layers: int) -> _Mlps:
    is_listed = config.get("moe_layers") is not None
    sparse = len(config.items("moe_layers")) if is_listed else layers // config.number("interleave_moe_layer_step")
    width = config.number("intermediate_size")
    return _experts(config, sparse, width, width, 3 * (layers - sparse) * config.number("intermediate_size_mlp"))


MLPS: dict[str, Callable[[Fields, int], _Mlps]] = {
    name: rule
    for rule, names in (
        (_gated, "cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 granite llama minicpm3 ministral"),
        (_gated, "ministral3 mistral olmo olmo2 olmo3 phi3 qwen2 qwen3 seed_oss smollm3 stablelm"),
        (_ungated, "apertus arcee gpt_neox nemotron phi starcoder2"),
        (_all_experts, "gpt_oss granitemoe minimax_m2 mixtral olmoe phimoe"),
        (_qwen2_moe, "qwen2_moe"),
        (_qwen3_moe, "qwen3_moe"),
        (_deepseek, "deepseek_v2 deepseek_v3 glm4_moe"),
        (_llama4, "llama4_text"),
    )
    for name in names.split()
}
# Unless the file says otherwise, these share one matrix between the embedding and the output.
_TIED = ("cohere", "cohere2", "ernie4_5", "gemma", "gemma2", "gemma3_text", "minicpm3", "smollm3", "starcoder2")
_QUANTISED = ("quantization_config", "compression_config", "quantization")


def count_weights(fields: dict[str, Any], gpus: int = 1) -> Weights:
    """Of the language model. Raises ValueError with the reason why they are not known."""
    text, model_type = text_model(fields)
    if key := next((key for key in _QUANTISED if fields.get(key) or text.get(key)), None):
        raise ValueError(f"its weights are quantised ({key})")
    if model_type not in MLPS:
        raise ValueError(f"fabench has no rule for the weights of model_type {model_type!r:.60}")
    config = Fields(text, {"tie_word_embeddings": fields.get("tie_word_embeddings", model_type in _TIED)})
    hidden, shapes = config.number("hidden_size"), layer_shapes(fields, cached=True)
    attention = sum(count * _attention(config, shape.on_one_gpu(gpus)) for shape, count in shapes.items())
    mlps, output = MLPS[model_type](config, shapes.total()), hidden * config.number("vocab_size") / gpus
    return Weights(
        dense=attention + hidden * (mlps.dense / gpus + mlps.routers),
        routed=hidden * mlps.routed / gpus,
        chosen_share=mlps.chosen_share,
        output=output,
        embedding=0 if config.flag("tie_word_embeddings") else output,
    )


def _attention(config: Fields, shape: LayerShape) -> int:
    """One layer's projections. Those down to a latent are not divided among the GPUs."""
    hidden = config.number("hidden_size")
    if not shape.latent:
        return hidden * (shape.heads + shape.kv_heads) * (shape.head_dim + shape.v_dim)
    if "q_lora_rank" not in config.given:  # which may be null
        raise ValueError("it has no q_lora_rank")
    q_rank, k_width, v_width = config.number("q_lora_rank", 0), *map(config.number, ("qk_nope_head_dim", "v_head_dim"))
    q_width = k_width + shape.head_dim - shape.v_dim
    per_head = (q_rank or hidden) * q_width + shape.v_dim * (k_width + v_width) + v_width * hidden
    return hidden * (q_rank + shape.head_dim) + shape.heads * per_head
