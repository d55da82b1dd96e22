import json

import pytest

from fabench.errors import SuiteError
from fabench.serving.configs import LayerShape, layer_shapes, read_config
from fabench.suite import parse_suite

BASE = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "num_hidden_layers": 12}
PLAIN = LayerShape(32, 8, 128, None, 0, 0, False)
# Keys as each family's files have them, and the shapes that they stand for.
FAMILIES = {
    "llama": ({"head_dim": None}, {PLAIN: 12}),
    "mistral": ({"sliding_window": 4096}, {LayerShape(32, 8, 128, 4095, 0, 0, False): 12}),
    "qwen2": ({"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 3}, {PLAIN: 12}),
    "qwen3_next": ({"head_dim": 256, "full_attention_interval": 4}, {LayerShape(32, 8, 256, None, 0, 0, False): 3}),
    "llama4_text": ({"attention_chunk_size": 8192}, {LayerShape(32, 8, 128, None, 8192, 0, False): 9, PLAIN: 3}),
    "falcon": ({"num_key_value_heads": None, "num_kv_heads": 32}, {LayerShape(32, 1, 128, None, 0, 0, False): 12}),
    "gemma2": (
        {"sliding_window": 8, "attn_logit_softcapping": 50.0},
        {LayerShape(32, 8, 256, 7, 0, 50, False): 6, LayerShape(32, 8, 256, None, 0, 50, False): 6},
    ),
    "gemma4_text": (
        {"sliding_window": 8, "global_head_dim": 512},
        {LayerShape(32, 8, 256, 7, 0, 0, False): 10, LayerShape(32, 8, 512, None, 0, 0, False): 2},
    ),
    "gpt_oss": (
        {"sliding_window": 128, "head_dim": 64, "layer_types": ["sliding_attention", "full_attention"] * 6},
        {LayerShape(32, 8, 64, 127, 0, 0, True): 6, LayerShape(32, 8, 64, None, 0, 0, True): 6},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reads_the_same_before_and_after_transformers_completes_it(family):
    from transformers import AutoConfig

    keys, shapes = FAMILIES[family]
    assert layer_shapes({"text_config": BASE | keys | {"model_type": family}}) == shapes
    given = {key: value for key, value in (BASE | keys).items() if value is not None}
    assert layer_shapes(json.loads(AutoConfig.for_model(family, **given).to_json_string())) == shapes


def test_latent_attention_is_expanded_in_prefill_and_one_wide_head_over_a_cache(tmp_path):
    from transformers import AutoConfig

    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    suite = parse_suite(
        f"workloads: [{{name: w, op: [prefill, decode], kv_len: 8, config: {tmp_path}, kernels: fused}}]"
    )
    shapes = [(case.heads, case.kv_heads, case.head_dim, case.head_dim_v, case.latent) for case in suite.cases]
    assert shapes == [(128, 128, 192, 128, False), (128, 1, 576, 512, True)]


def test_a_folder_stands_for_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BASE), encoding="utf-8-sig")
    assert read_config(tmp_path) == {PLAIN: 12}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n}', r"config.json:\d: not valid JSON"),
        ("[]", "must be a JSON object"),
        ("[" * 100_000, "too deep"),
        ("{}", "no num_attention_heads"),
        (json.dumps(BASE | {"num_key_value_heads": 5}), "over 5 KV heads"),
        (json.dumps(BASE | {"head_dim": "wide"}), "head_dim: expected a whole number"),
        (json.dumps(BASE | {"kv_lora_rank": 512}), "latent attention"),
        (json.dumps(BASE | {"index_topk": 2048}), "chosen keys"),
        (json.dumps(BASE | {"layer_types": ["sparse"]}), "'sparse'"),
        (json.dumps(BASE | {"num_hidden_layers": 10**9}), "at most 4,096 layers"),
    ],
    ids=range(10),
)
def test_a_bad_config_is_an_error_that_names_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SuiteError, match=message):
        read_config(tmp_path)
