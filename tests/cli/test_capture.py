import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention

from fabench.inputs.generate import make_inputs
from fabench.suite import load_suite
from tests.cli.tiny_model import SHAPE, save

CAPTURE = ("capture", "tiny", "--text", "text.txt", "--out", "qkv.safetensors", "--tokens", 24, "--device", "cpu")


@pytest.fixture
def save_model(tmp_path):
    return lambda config: save(config, tmp_path)


@pytest.fixture
def llama(save_model):
    return save_model(transformers.LlamaConfig(**SHAPE))


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**SHAPE),
        transformers.GraniteConfig(**SHAPE, attention_multiplier=0.1),
        transformers.Gemma3TextConfig(
            **SHAPE, head_dim=16, sliding_window=4, layer_types=["sliding_attention"] * 2 + ["full_attention"]
        ),
    ],
    ids=["llama", "its own softmax scale", "windows in earlier layers"],
)
def test_attention_over_the_stored_tensors_is_what_the_layer_computed(fabench, save_model, config):
    model, seen = save_model(config), []
    model.model.layers[2].self_attn.o_proj.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    model(torch.arange(24)[None])

    assert fabench(*CAPTURE, "--layer", 2).exit_code == 0
    q, k, v = (load_file("qkv.safetensors")[name].transpose(1, 2) for name in "qkv")
    out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(out.transpose(1, 2).flatten(2), seen[0], atol=1e-4, rtol=1e-4)


def test_the_printed_keys_make_a_case_that_reads_the_whole_file(fabench, llama):
    keys = fabench(*CAPTURE).stdout
    assert keys == "{heads: 4, kv_heads: 2, head_dim: 16, seq_len: 24}\n"
    with safe_open("qkv.safetensors", framework="pt") as file:
        assert file.metadata() == {"model": "tiny", "layer": "1", "tokens": "24"}
    Path("s.yaml").write_text(f"defaults: {keys}workloads: [{{inputs: {{file: qkv.safetensors}}, kernels: fused}}]")
    suite = load_suite("s.yaml")
    inputs = make_inputs(suite, suite.cases[0], torch.device("cpu"))
    for name, x in zip("qkv", inputs.qkv, strict=True):
        assert torch.equal(x, load_file("qkv.safetensors")[name].half())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer 3", "has layers 0 to 2"),
        ("--layer -1", "has layers 0 to 2"),
        ("--tokens 41", "has 40 tokens, fewer than --tokens 41"),
        ("--tokens 1K", "--tokens 1024: tiny takes at most 64"),
        ("--tokens 0", "such as 2048 or 2K"),
        ("--text gone.txt", "cannot read gone.txt"),
        ("--text tiny/model.safetensors", "not UTF-8"),
        ("--out tiny", "is a folder"),
        ("--device cuda:99", "--device cuda:99"),
    ],
)
def test_what_cannot_be_captured_exits_2_and_writes_nothing(fabench, llama, flags, message):
    result = fabench(*CAPTURE, *flags.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not Path("qkv.safetensors").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.Gemma2Config(**SHAPE, head_dim=16), "only its --layer 0"),
        (transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2), "has no attention"),
    ],
    ids=["softcap", "no attention"],
)
def test_a_model_that_cannot_be_captured_says_why(fabench, save_model, config, message):
    save_model(config)
    result = fabench(*CAPTURE)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_folder_without_a_model_is_named(fabench, llama):
    Path("tiny/config.json").unlink()
    result = fabench(*CAPTURE)
    assert result.exit_code == 2
    assert "cannot load tiny" in result.stderr


def test_a_file_is_replaced_only_with_force(fabench, llama):
    Path("qkv.safetensors").write_text("mine")
    assert "--force replaces it" in fabench(*CAPTURE).stderr
    assert Path("qkv.safetensors").read_text() == "mine"
    assert fabench(*CAPTURE, "--force").exit_code == 0
    assert set(load_file("qkv.safetensors")) == set("qkv")


def test_without_transformers_the_error_names_the_extra(fabench, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in ("fabench.models", "fabench.models.capture"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    result = fabench(*CAPTURE)
    assert result.exit_code == 2
    assert "pip install '.[models]'" in result.stderr
