"""How each model type is read. `make test-models` holds every row of `PROVED` to the model's code in transformers."""

from typing import Any, NamedTuple

from fabench.serving.configs import layers, shapes
from fabench.serving.configs.layers import LayerRule, all_full, all_sliding, full_every, listed
from fabench.serving.configs.shapes import ShapeRule, grouped, grouped_evenly, latent, multi_head, with_sinks


class Family(NamedTuple):
    layers: LayerRule
    shape: ShapeRule
    defaults: dict[str, Any]  # what its code assumes for keys that a file leaves out


def _types(
    names: str,
    layer_rule: LayerRule = all_full,
    shape: ShapeRule = grouped,
    *,
    kv: int | None = None,
    width: int | None = None,
    window: int | None = None,
    **defaults: Any,
) -> dict[str, Family]:
    defaults |= {"num_key_value_heads": kv, "head_dim": width, "sliding_window": window}
    return dict.fromkeys(names.split(), Family(layer_rule, shape, defaults))


_BY_PATTERN = listed(full_every("sliding_window_pattern"))
_BY_INTERVAL = listed(full_every("full_attention_interval", None))
_QWEN: dict[str, Any] = {"window": 4096, "use_sliding_window": False, "max_window_layers": 28}
# LLaVA's files leave these out. For most other types they are required.
_7B: dict[str, Any] = {"num_attention_heads": 32, "num_hidden_layers": 32, "hidden_size": 4096}
_GEMMA: dict[str, Any] = {"kv": 4, "width": 256}

PROVED: dict[str, Family] = {
    # Every layer is a full one.
    **_types("apertus apertus1p5_text arcee aria_text cohere flex_olmo granite granitemoe granitemoeshared"),
    **_types("hunyuan_v1_dense hunyuan_v1_moe hyperclovax jais2 nanochat nemotron olmo olmo2 olmoe phi"),
    **_types("llama", **_7B),
    **_types("bitnet", kv=5),
    **_types("emu3_text_model exaone falcon_h1 glm4_moe", kv=8),
    **_types("ernie4_5 glm glm4 internlm3 minicpm5_moe", kv=2, width=128),
    **_types("ernie4_5_moe", kv=4),
    **_types("gemma", kv=16, width=256),
    **_types("helium", kv=20, width=128),
    **_types("hy_v3 iquestcoder minimax_m2 seed_oss solar_open", kv=8, width=128),
    **_types("param2moe", kv=8, width=64),
    **_types("sarvam_moe", kv=4, width=64),
    **_types("stablelm", shape=grouped_evenly, kv=32),
    **_types("bert bert-generation biogpt camembert codegen ctrl data2vec-text electra", shape=multi_head),
    **_types("ernie git gpt2 gpt_neox gpt_neox_japanese gptj megatron-bert openai-gpt opt persimmon", shape=multi_head),
    **_types("rembert roberta roberta-prelayernorm roc_bert roformer xglm xlm-roberta", shape=multi_head),
    **_types("xlm-roberta-xl xmod", shape=multi_head),
    **_types("big_bird", shape=multi_head, attention_type="block_sparse"),
    **_types("dbrx", shape=shapes.dbrx),
    **_types("falcon", shape=shapes.falcon, multi_query=True),
    **_types("gpt_bigcode", shape=shapes.multi_query, multi_query=True),
    **_types("jetmoe", shape=shapes.jetmoe, kv=16, width=128),
    **_types("diffllama", layers.diffllama),
    **_types("hrm_text", layers.hrm, shapes.hrm, width=128),
    # Latent attention.
    **_types("axk1 deepseek_v2 deepseek_v3 minicpm3 sarvam_mla youtu", shape=latent),
    **_types("glm4_moe_lite", shape=shapes.glm_latent),
    **_types("bailing_hybrid", listed(full_every("layer_group_size", None)), latent),
    **_types("kimi_linear", listed(layers.kimi_linear), latent),
    **_types("longcat_flash", layers.longcat, latent),
    # Every layer has the window, if there is one.
    **_types("ministral mistral", listed(all_sliding), kv=8, window=4096, **_7B),
    **_types("ministral3", all_sliding, kv=8, width=128),
    **_types("mixtral phi4_multimodal phimoe", all_sliding, kv=8),
    **_types("phi3", all_sliding),
    **_types("qwen3_moe", layers.switched, kv=4, **_QWEN),
    **_types("starcoder2", all_sliding, kv=2),
    # Some layers have a window or chunks.
    **_types("afmoe", listed(full_every("global_attn_every_n_layers")), width=128, window=1024),
    **_types("beam", listed(), kv=8, width=128, window=512),
    **_types("cohere2", _BY_PATTERN, window=4096, sliding_window_pattern=4),
    **_types("cohere2_moe", listed(), width=128, window=4096),
    **_types("cohere_compass_text", listed(all_full), window=4096),
    **_types("cwm", listed(), kv=8, width=128, window=8192),
    **_types("dots1", listed(layers.qwen), kv=32, window=4096, max_window_layers=62),
    **_types("ergo", listed(full_every("global_attention_every_n_layers")), kv=8, window=512),
    **_types("exaone4 exaone_moe", listed(layers.exaone4), kv=32, window=4096, sliding_window_pattern=4),
    **_types("flint", listed(), with_sinks, kv=4, width=128, window=513),
    **_types(
        "gemma2 vaultgemma", listed(full_every(2)), shapes.capped, **_GEMMA, window=4096, attn_logit_softcapping=50
    ),
    **_types("gemma3_text", _BY_PATTERN, **_GEMMA, window=4096, sliding_window_pattern=6, num_attention_heads=8),
    **_types("gemma3n_text", listed(full_every(5)), kv=2, width=256, window=512, num_kv_shared_layers=15),
    **_types("gemma4_text", layers.gemma4, shapes.gemma4, **_GEMMA, window=512),
    **_types("gemma4_unified_text", layers.gemma4, shapes.gemma4, **_GEMMA, window=1024),
    **_types("gpt_neo", layers.gpt_neo, shapes.gpt_neo, window_size=256),
    **_types("gpt_oss", listed(full_every(2)), with_sinks, kv=8, width=64, window=128),
    **_types("granite_swa", listed(), with_sinks, kv=4, window=128),
    **_types("granitemoe_swa", listed(), with_sinks, window=128),
    **_types("kolibri1", listed(full_every(5)), kv=4, width=128, window=513),
    **_types("laguna", listed(all_full), shapes.laguna, kv=8, width=128, window=512),
    **_types(
        "llama4_text", listed(layers.llama4), kv=8, width=128, attention_chunk_size=8192, no_rope_layer_interval=4
    ),
    **_types("mellum", listed(all_full), kv=4, width=128, window=1024),
    **_types("mimo_v2_flash", layers.mimo, shapes.mimo_flash, kv=4, width=192, window=129),
    **_types("minimax_m3_vl_text", listed(), kv=4, width=128),
    **_types("modernbert-decoder", listed(), shapes.modernbert),
    **_types("olmo3", listed(full_every(4)), window=4096),
    **_types("qwen2", listed(layers.qwen), kv=32, **_QWEN),
    **_types("qwen2_moe", listed(layers.windowless), kv=16, **_QWEN),
    **_types("qwen3", listed(layers.qwen), kv=32, width=128, **_QWEN),
    **_types("smollm3", listed(layers.windowless), kv=4, use_sliding_window=False),
    **_types("zaya", layers.zaya, kv=2, width=128),
    # Some layers have no softmax attention.
    **_types("bamba", layers.full_at("attn_layer_indices"), kv=8),
    **_types("granitemoehybrid olmo_hybrid", listed()),
    **_types("jamba", layers.jamba, kv=8),
    **_types("lara_mini", listed(), kv=4, width=128, window=512),
    **_types("lfm2", listed(layers.lfm2), kv=8),
    **_types("lfm2_moe", listed(), kv=8),
    **_types("lfm3", listed(), kv=4, width=128, window=256),
    **_types("minimax", layers.minimax, kv=8),
    **_types("mllama_text_model", layers.mllama, grouped_evenly, kv=8),
    **_types("nemotron_h", layers.nemotron_h, kv=8, width=128),
    **_types("qwen3_5_moe_text qwen3_next", _BY_INTERVAL, kv=2, width=256, full_attention_interval=4),
    **_types("qwen3_5_text", _BY_INTERVAL, kv=4, width=256, full_attention_interval=4),
    **_types("recurrent_gemma", layers.recurrent_gemma, shapes.recurrent_gemma),
    **_types("zamba", layers.zamba, shapes.zamba, kv=16),
    **_types("zamba2", layers.zamba2, shapes.zamba),
}
# Types that transformers lacks. These follow vLLM's code, and every key of theirs about attention must be understood.
UNPROVED = _types("mimo_v2", layers.mimo, shapes.mimo)
USUAL = Family(layers.usual, shapes.usual, {})
