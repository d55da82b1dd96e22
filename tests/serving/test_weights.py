"""Weights and caches, against the models that transformers builds."""

import json

import pytest
import torch
import transformers

from fabench.models.loading import SHAPES, load_config
from fabench.serving.configs import find_config, layer_shapes, read_fields
from fabench.serving.configs.reader import cache_shapes
from fabench.serving.configs.source import BUILT_IN
from fabench.serving.configs.weights import MLPS, count_weights
from tests.fused_mqa.integrations.tiny_models import IS_RECENT, tiny_config
from tests.serving import attention_calls as calls
from tests.serving.prove_configs import saved

pytestmark = pytest.mark.skipif(not IS_RECENT, reason="the tiny models need a recent transformers")
# No two alike, so that a key which is taken for another shows.
SIZES = {
    **{"intermediate_size": 40, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 56},
    **{"intermediate_size_mlp": 72, "q_lora_rank": 48, "kv_lora_rank": 20, "qk_nope_head_dim": 12, "v_head_dim": 28},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 6),
    **{"n_shared_experts": 3, "decoder_sparse_step": 2, "mlp_only_layers": [1], "moe_layers": [2]},
}


def tiny(model_type):
    fields = saved(tiny_config(model_type))
    return fields | {key: size for key, size in SIZES.items() if key in fields}


def built(fields):
    """The parameters of all matrices, and of the routed experts among them."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(calls.load_config(fields))
    sizes = {name: x.numel() for name, x in model.named_parameters() if x.squeeze().ndim > 1 and "bias" not in name}
    return sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)


def counted(fields, gpus=1):
    weights = count_weights(fields, gpus)
    return weights.dense + weights.routed + weights.output + weights.embedding, weights.routed


@pytest.mark.parametrize("model_type", MLPS)
def test_the_weights_are_those_of_the_model(model_type):
    fields = tiny(model_type)
    tied = fields.pop("tie_word_embeddings")
    for form in (fields, fields | {"tie_word_embeddings": not tied}):
        assert counted(form) == built(form)


@pytest.mark.parametrize(
    ("model_type", "change"),
    [("deepseek_v2", {"q_lora_rank": None}), ("llama4_text", {"moe_layers": None, "interleave_moe_layer_step": 2})],
)
def test_other_forms_of_a_model(model_type, change):
    fields = tiny(model_type) | change
    assert counted(fields) == built(fields) != built(tiny(model_type))


def test_each_gpu_has_copies_of_what_is_not_divided():
    """Four GPUs have each of the two KV heads twice; and each has the routers, and the projections to a latent."""
    llama, deepseek = tiny("llama"), tiny("deepseek_v3")
    assert 4 * counted(llama, 4)[0] - counted(llama)[0] == 4 * 64 * 2 * (2 * 16)
    assert 4 * counted(deepseek, 4)[0] - counted(deepseek)[0] == 3 * 64 * (4 * (48 + 20 + 8) + 3 * 6)
    assert count_weights(deepseek).chosen_share == 2 / 6


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "sarvam_mla"}, "no rule for the weights of model_type 'sarvam_mla'"),
        ({"moe_intermediate_size": ...}, "it has no moe_intermediate_size"),
        ({"q_lora_rank": ...}, "it has no q_lora_rank"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"num_experts_per_tok": 7}, "there are 6 experts"),
    ],
)
def test_weights_are_never_guessed(change, reason):
    with pytest.raises(ValueError, match=reason):
        count_weights({key: value for key, value in (tiny("deepseek_v3") | change).items() if value is not ...})


@pytest.mark.parametrize("model_type", ["diffllama", "gemma3n_text", "gemma4_text", "jamba", "deepseek_v3"])
def test_the_caches_are_those_that_the_model_fills(model_type):
    fields = saved(tiny_config(model_type))
    stored = [call["cache"] for call in calls.attention_calls(fields) if call["cache"]]
    values = sum(shape.cached_values * count for shape, count in cache_shapes(fields).items())
    assert values == sum(heads * (k + v) for heads, k, v in stored)


@pytest.mark.parametrize("name", SHAPES)
def test_a_built_in_shape_is_that_of_fabench_model(name, tmp_path):
    ours, theirs = read_fields(find_config(name, tmp_path)), json.loads(load_config(name).to_json_string())
    assert set(BUILT_IN) == set(SHAPES)
    assert (layer_shapes(ours), count_weights(ours)) == (layer_shapes(theirs), count_weights(theirs))
