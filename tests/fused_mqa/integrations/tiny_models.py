"""Any causal language model of transformers, shrunk from its default config, with random weights."""

import copy
import itertools

import torch
import transformers

VOCABULARY = 96
_LAYERS, _MOST_PARAMETERS = 4, 40_000_000
_SIZES = {
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim embedding_dim lru_width "
    "attention_hidden_size output_embedding_size input_embedding_size max_position_embeddings n_positions",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size q_lora_rank o_lora_rank",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank global_head_dim index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size index_topk",
    6: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads num_heads decoder_attention_heads encoder_attention_heads linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads",
    # Every expert is chosen, so that rounding cannot change the choice.
    2: "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k "
    "num_experts_per_token swa_num_key_value_heads moe_topk top_k_experts linear_num_key_heads index_n_heads",
    1: "n_group num_expert_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SET_IF_NONE = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "head_dim")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4, "mamba_dt_rank": 8}
_GEMMA4 = {"num_kv_shared_layers": 2, "global_head_dim": 32}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
# What the rules above do not settle, and features that a default config has switched off.
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "blt_local_encoder": {"hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 0,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 32},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2, 1], "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 0},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _QWEN4 | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"kv_channels": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default) | changes)


def tiny_model(config, implementation):
    """In float32. Two models of one config have the same weights, under which attention is far from uniform."""
    with torch.device("meta"):
        size = _from_config(config, "eager").num_parameters()
    if size > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = _from_config(config, implementation).float().eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "sink" in name and weight.ndim == 1:
                weight.normal_(1)
            elif weight.ndim > 1:
                weight.normal_(std=1 / 8)
            elif not weight.any():  # such as a gate that starts shut
                weight.normal_(std=0.3)
    return model


def _from_config(config, implementation):
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=implementation)


def _shrunk(default):
    """The keywords of a small config."""
    fields, keys = default.to_dict(), {}
    for name, value in fields.items():
        if isinstance(part := vars(default).get(name), transformers.PreTrainedConfig):
            keys[name] = {"model_type": part.model_type} | _shrunk(part)
        elif (name in _SIZE_OF and type(value) is int and value > 0) or (name in _SET_IF_NONE and value is None):
            keys[name] = _SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
            keys[name] = 1
        elif name in ("layer_types", "layers_block_type") and value:
            keys[name] = list(itertools.islice(itertools.cycle(dict.fromkeys(value)), _LAYERS))
        elif name == "is_decoder":
            keys[name] = True
    if "kv_lora_rank" in keys:
        keys |= {"num_key_value_heads": _LAYERS, "head_dim": 8}
    keys |= _SPECIAL.get(default.model_type, {})
    is_derived = {name for name in keys if isinstance(getattr(type(default), name, None), property)}
    return {name: value for name, value in keys.items() if name not in is_derived}


IS_RECENT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
