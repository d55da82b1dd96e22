import json

import pytest

from fabench.errors import SuiteError
from fabench.serving.configs import LayerShape, find_config, heads_per_gpu, layer_shapes, model_dtype, read_kinds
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


MIMO = {
    "model_type": "MiMo_v2",
    "hybrid_layer_pattern": [0, 1, 1, 1.0] * 3,
    **{"head_dim": 192, "v_head_dim": 128, "swa_head_dim": 96, "swa_v_head_dim": 64},
    **{"swa_num_attention_heads": 16, "swa_num_key_value_heads": 4, "swa_rope_theta": 1e4},
    **{"sliding_window": 64, "sliding_window_size": 64, "attention_chunk_size": 64},
    **{"add_full_attention_sink_bias": False, "add_swa_attention_sink_bias": True},
}
FALCON = {"n_head": 64, "n_head_kv": 4, "n_layer": 5, "hidden_size": 4096, "alibi": False, "parallel_attn": True}
# Files as the makers of a model wrote them, which may differ from what transformers saves.
ORIGINALS = {
    "mimo": (
        BASE | MIMO,
        {LayerShape(32, 8, 192, head_dim_v=128): 3, LayerShape(16, 4, 96, 63, sinks=True, head_dim_v=64): 9},
    ),
    "nemotron-h": (BASE | {"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*-MEM*-ME"}, {PLAIN: 2}),
    "jamba": (BASE | {"model_type": "jamba", "attn_layer_period": 4, "attn_layer_offset": 2}, {PLAIN: 3}),
    "zamba2": (
        BASE | {"model_type": "zamba2", "kv_channels": 128, "layers_block_type": ["mamba", "mamba", "hybrid"] * 4},
        {LayerShape(32, 8, 256): 4},
    ),
    "recurrent-gemma": (
        BASE
        | {"model_type": "recurrent_gemma", "attention_window_size": 512, "block_types": ["recurrent", "attention"]},
        {LayerShape(32, 8, 128, 511): 6},
    ),
    "dbrx": (
        {"model_type": "dbrx", "d_model": 4096, "n_heads": 32, "n_layers": 3, "attn_config": {"kv_n_heads": 8}},
        {PLAIN: 3},
    ),
    "refined-web": (FALCON | {"model_type": "RefinedWeb"}, {LayerShape(64, 4, 64): 5}),
    "early-falcon": (FALCON | {"model_type": "falcon"}, {LayerShape(64, 4, 64): 5}),
    "chatglm": (
        {"model_type": "chatglm", "num_layers": 7, "num_attention_heads": 32, "kv_channels": 128}
        | {"multi_query_attention": True, "multi_query_group_num": 8, "apply_query_key_layer_scaling": True}
        | {"attention_softmax_in_fp32": True, "add_qkv_bias": True, "apply_residual_connection_post_layernorm": False},
        {PLAIN: 7},
    ),
    "llava": ({"model_type": "llava", "text_config": {"model_type": "llama", "num_key_value_heads": 8}}, {PLAIN: 32}),
    "a new type": (
        {"llm_config": BASE | {"model_type": "new", "attention_bias": False, "moe_layer_freq": 1, "swa_ratio": None}},
        {PLAIN: 12},
    ),
}


@pytest.mark.parametrize("model", ORIGINALS)
def test_a_models_own_file_is_read(model):
    fields, shapes = ORIGINALS[model]
    assert layer_shapes(fields) == shapes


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
    assert read_kinds(tmp_path, False) == ({PLAIN: 12}, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n}', r"config.json:\d: not valid JSON"),
        ("[]", "must be a JSON object"),
        ("[" * 100_000, "too deep"),
        ('{"num_hidden_layers": 2}', "no num_attention_heads"),
        ('{"num_attention_heads": 2, "head_dim": 64}', "no num_hidden_layers"),
        (json.dumps(BASE | {"num_key_value_heads": 5}), "over 5 KV heads"),
        (json.dumps(BASE | {"head_dim": "wide"}), "head_dim: expected a whole number"),
        (json.dumps(BASE | {"kv_lora_rank": 512}), "latent attention"),
        (json.dumps(BASE | {"index_topk": 2048}), "chosen keys"),
        (json.dumps(BASE | {"layer_types": ["sparse"]}), "'sparse'"),
        (json.dumps(BASE | {"num_hidden_layers": 10**9}), "at most 4,096 layers"),
    ],
    ids=range(11),
)
def test_a_bad_config_is_an_error_that_names_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SuiteError, match=message):
        read_kinds(tmp_path, False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "falcon", "alibi": True}, "^alibi: .*ALiBi"),
        ({"attn_config": {"alibi": True}}, "^attn_config.alibi: "),
        ({"position_embedding_type": "alibi"}, "^position_embedding_type: .*ALiBi"),
        ({"model_type": "bloom"}, "^model_type bloom: .*ALiBi"),
        ({"model_type": "baichuan", "hidden_size": 5120}, "ALiBi"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "^index_topk: .*chosen keys"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "^dual_chunk_attention_config: "),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "^use_bidirectional_attention: "),
        (
            {"model_type": "new", "n_local_heads": 4, "swa_every": 2},
            "^n_local_heads, swa_every: not understood .*'new'",
        ),
        ({"dense_attention_every_n_layers": 2}, "^dense_attention_every_n_layers: not understood"),
        ({"attention_chunk_size": 128}, "^attention_chunk_size: not understood"),
        ({"attention_sink_bias": True}, "^attention_sink_bias: not understood"),
        ({"rope_window_size": 8, "moe_kv_heads": 2}, "^rope_window_size, moe_kv_heads: not understood"),
        (MIMO | {"swa_layers": 3}, "^swa_layers: not understood"),
        ({"model_type": "llama", "per_layer_config": {"3": {"skip": ["attention"]}}}, "^skip: not understood"),
        ({"model_type": "llama", "sliding_window": 128}, "^sliding_window: a llama model does not use it"),
        ({"model_type": "mistral", "use_sliding_window": False}, "^use_sliding_window is false"),
        ({"n_head": 16}, "num_attention_heads 32 and n_head 16 disagree"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types lists 3 layers, and the model has 12"),
        ({"layer_types": [["full_attention"]]}, "^layer_types: no case key"),
    ],
)
def test_what_is_not_understood_is_refused_by_its_key(keys, message):
    with pytest.raises(ValueError, match=message):
        layer_shapes(BASE | keys)


def test_a_proved_type_may_have_keys_that_its_code_ignores():
    keys = {"model_type": "llama", "n_local_heads": 4, "layer_types": ["full_attention"] * 12, "v_head_dim": 128}
    assert layer_shapes(BASE | keys) == {PLAIN: 12}


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({"torch_dtype": "bfloat16"}, "bf16"),
        ({"dtype": "float16", "torch_dtype": "bfloat16"}, "fp16"),
        ({"dtype": None, "text_config": {"dtype": "bfloat16"}}, "bf16"),
        ({"dtype": "float32"}, None),
        ({}, None),
    ],
)
def test_the_dtype_is_the_models_own(fields, dtype):
    assert model_dtype(fields) == dtype


def test_gpus_divide_kv_heads_or_copy_them():
    assert [heads_per_gpu(64, 4, gpus) for gpus in (1, 2, 4, 16)] == [(64, 4), (32, 2), (16, 1), (4, 1)]
    for heads, kv_heads, gpus, message in ((28, 4, 8, "28 heads"), (40, 10, 4, "10 KV"), (24, 3, 4, "3 KV")):
        with pytest.raises(ValueError, match=message):
            heads_per_gpu(heads, kv_heads, gpus)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The names that were asked for. It has every model of the owner `lab`."""
    asked = []

    def download(name, file):
        asked.append(name)
        if not name.startswith("lab/"):
            raise OSError("404\nRepository Not Found")
        (tmp_path / file).write_text(json.dumps(BASE))
        return str(tmp_path / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked


def test_a_hub_name_is_downloaded_once(hub):
    suite = parse_suite("workloads: [{op: [prefill, decode], kv_len: 8, config: lab/model-1.5B, kernels: fused}]")
    assert [case.kv_heads for case in suite.cases] == [8, 8]
    assert hub == ["lab/model-1.5B"]
    with pytest.raises(SuiteError, match=r"other/model: no such file or folder, and the hub .* 404 Repository Not"):
        parse_suite("workloads: [{kv_len: 8, config: other/model, kernels: fused}]")


def test_a_path_never_goes_to_the_hub(hub, tmp_path):
    (tmp_path / "lab" / "local").mkdir(parents=True)
    assert find_config("lab/local", tmp_path) == tmp_path / "lab" / "local" / "config.json"
    for missing in ("lab/gone.json", "./lab/gone", "../gone", "lab/gone/", "a/b/c"):
        assert find_config(missing, tmp_path) == tmp_path / missing
    with pytest.raises(SuiteError, match=r"gone: no such file or folder; .* owner/model"):
        find_config("gone", tmp_path)
    assert hub == []
