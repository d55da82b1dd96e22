"""Models and texts, by the names that a user types."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fabench.errors import FabenchError
from fabench.serving.configs import read_fields

# Llama-3-8B's shape, by KV heads. Times and memory do not depend on the weights, which are random.
SHAPES = {"llama3-8b": 8, "llama3-8b-mqa": 1}
_LLAMA3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
}


_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


def has_random_weights(name: str) -> bool:
    """A built-in shape, a config's file, or a folder with a config.json and no weights."""
    path = Path(name)
    if name in SHAPES or os.path.isfile(path):
        return True
    return os.path.isfile(path / "config.json") and not any(_WEIGHT_SUFFIXES & {*x.suffixes} for x in path.iterdir())


def load_config(name: str) -> Any:
    return _whole_config(name).get_text_config()


def save_config(name: str, folder: str) -> None:
    """For an engine that reads a folder, and finds a model's code by its `architectures`."""
    config = _whole_config(name)
    config.architectures = config.architectures or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)


def load_model(name: str, device: torch.device, **options: Any) -> Any:
    if not has_random_weights(name):
        return _pretrained(transformers.AutoModelForCausalLM, name, **options).to(device).eval()
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(_whole_config(name), **options).eval()


def load_tokens(name: str, text: Path) -> list[int]:
    if has_random_weights(name):
        raise FabenchError(f"{name} has random weights, so it cannot read --text; name a real model")
    try:
        content = text.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FabenchError(f"cannot read {text}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FabenchError(f"{text} is not UTF-8 text") from None
    return _pretrained(transformers.AutoTokenizer, name)(content, verbose=False)["input_ids"]


def most_positions(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def _whole_config(name: str) -> Any:
    if name in SHAPES:
        return transformers.LlamaConfig(**_LLAMA3_8B, num_key_value_heads=SHAPES[name])
    if not has_random_weights(name):
        return _pretrained(transformers.AutoConfig, name)
    fields = read_fields(Path(name))
    if str(kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise FabenchError(f"{name}: transformers knows no model_type {kind!r:.60}")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:  # each config checks its fields in its own way
        raise FabenchError(f"{name} is no valid {kind} config: {' '.join(str(error).split())}") from None
    if not {kind, config.get_text_config().model_type} & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        raise FabenchError(f"{name}: {kind} is no causal language model")
    return config


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FabenchError(f"cannot load {name} as a causal language model from the hub or a folder: {cause}") from None
