"""Configs that no case can describe, and keys that were not understood. Each is a ValueError that names the key."""

import re
from collections.abc import Collection
from typing import Any

from fabench.serving.configs.fields import Fields
from fabench.serving.configs.shapes import LayerShape

_CHOSEN, _ALIBI, _BIAS = "attends to chosen keys", "adds ALiBi to its scores", "adds a bias to its scores"
_CROSS, _BOTH_WAYS = "has cross-attention", "attends in both directions, with another window"
# What a model does if it sets the key.
_KEYS = {
    **dict.fromkeys(("index_topk", "indexer_budget", "keep_window_size", "sparse_attention_config"), _CHOSEN),
    **dict.fromkeys(("alibi", "use_alibi"), _ALIBI),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention"), _CROSS),
    "dual_chunk_attention_config": "attends in three passes over chunks",
    "d_rel": _BIAS,
}
# The same for keys of which only some values matter.
_VALUES = {
    "position_embedding_type": {"alibi": _ALIBI, "relative_key": _BIAS, "relative_key_query": _BIAS},
    "attention_type": {"block_sparse": _CHOSEN},
}
# And for types whose code does it even where the file leaves the key out.
_TYPES = {
    **dict.fromkeys(("bloom", "mpt"), _ALIBI),
    **dict.fromkeys(("cpmant", "inkling_text", "inkling2_text", "inkling2_loop_text", "xlnet"), _BIAS),
    **dict.fromkeys(("axk2", "deepseek_v32", "deepseek_v4", "doge", "glm_moe_dsa", "hy_v4", "kolibri1_1"), _CHOSEN),
    **dict.fromkeys(("dots3_note_text", "qwen4_text", "qwen4_exp_text", "qwen4_moe_text", "reformer"), _CHOSEN),
    **dict.fromkeys(("falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm"), "has no softmax attention"),
    "dory": "runs some layers n_recurrent_loops times",
    "moshi": "applies its sliding_window only through its cache",
}
_BAICHUAN_WITH_ROPE = 4096  # the hidden size of its 7B; its 13B has ALiBi, and no key that says so

_ABOUT_ATTENTION = re.compile(
    r"head|layer|window|att(n|ention)|sink|alibi|softcap|sparse|chunk|block|hybrid|mamba|recurren|sliding|relative"
    r"|(^|_)(kv|qk|swa|mla|ssm|local|global|query|index|indexer|loops?|cycles|pattern|skip)(_|$)"
)
# Among those, the keys about what happens before and after the attention call, or only in training.
_HARMLESS = re.compile(
    r"drop|norm|eps|(^|_)(rope|rotary)_|lm_head|head_(bias|multiplier)|output_attentions"
    r"|(^|_)(moe|mlp|ffn|experts?|nextn|mtp|dense_layers|vision)(_|$)|decoder_sparse_step|feed_forward|final_logit"
    r"|(attn|attention|out|output|proj|projection)_(bias|multiplier|scalar)$|scal(e|ing)|fp32|implementation|flash"
    r"|parallel_attn|token_index|^linear_(num_)?(key|value)_head|pruned_heads"
)
# Unless they also count heads, or name a window or a sink.
_ALWAYS_MATTERS = re.compile(r"^(?!linear_|pruned_|vision_).*(heads|head_dim|window|sink)")
# Keys that shape attention in other types. A proved type may set one that its code ignores only to what it has anyway.
_SHAPING = ("layer_types", "sliding_window", "attention_chunk_size", "attn_logit_softcapping", "kv_lora_rank")
_REMEDY = "give the layers' shapes with case keys, or name a copy of the file without that key"


def refuse_unsupported(config: Fields, model_type: str) -> None:
    found = [(key, does) for key, does in _KEYS.items() if config.get(key)]
    found += [(key, values[value]) for key, values in _VALUES.items() if (value := str(config.get(key))) in values]
    if config.get("use_bidirectional_attention") in (True, "all") and config.get("sliding_window"):
        found.append(("use_bidirectional_attention", _BOTH_WAYS))
    if isinstance(section := config.given.get("attn_config"), dict) and section.get("alibi"):
        found.append(("attn_config.alibi", _ALIBI))
    if model_type == "baichuan" and config.get("hidden_size") != _BAICHUAN_WITH_ROPE:
        found.append(("model_type baichuan", _ALIBI))
    if model_type in _TYPES:
        found.append((f"model_type {model_type}", _TYPES[model_type]))
    if found:
        key, does = found[0]
        raise ValueError(f"{key}: this model {does}, so `config` has no cases for it")


def refuse_unread(keys: Collection[str], model_type: str) -> None:
    """For a type whose code nobody has compared with the reader, any key about attention may change the calls."""
    if unknown := [key for key in keys if _may_matter(key.lower())]:
        owner = f"model_type {model_type!r:.60}" if model_type else "a config without model_type"
        raise ValueError(f"{', '.join(unknown):.300}: not understood in {owner}; {_REMEDY}")


def refuse_stray(unread: dict[str, Any], shapes: Collection[LayerShape], model_type: str) -> None:
    """Transformers ignores such a key, and an engine or a model's own code may not."""
    harmless: dict[str, list[Any]] = {key: [0] for key in _SHAPING}
    harmless["num_key_value_heads"] = [shape.kv_heads for shape in shapes]
    harmless["head_dim"] = [shape.head_dim for shape in shapes]
    harmless["v_head_dim"] = [shape.head_dim_v or shape.head_dim for shape in shapes]
    for key in harmless:
        is_all_full = isinstance(value := unread.get(key), list) and all(each == "full_attention" for each in value)
        if key in unread and value not in harmless[key] and not is_all_full:
            raise ValueError(f"{key}: a {model_type} model does not use it as the file sets it; {_REMEDY}")


def _may_matter(key: str) -> bool:
    return bool(_ALWAYS_MATTERS.search(key) or (_ABOUT_ATTENTION.search(key) and not _HARMLESS.search(key)))
