"""Models that attend to chosen keys of a latent cache, in every layer and in prefill too."""

from collections import Counter
from pathlib import Path
from typing import Any

from fabench.errors import SuiteError
from fabench.serving.configs.fields import Fields
from fabench.serving.configs.reader import layer_shapes, text_model
from fabench.serving.configs.shapes import LayerShape
from fabench.serving.configs.source import read_fields

# Apart from their indexer, which no case measures, these have DeepSeek-V3's attention.
_TYPES = ("deepseek_v32", "glm_moe_dsa")
_USUAL_TOPK = 2048
_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")


def read_kinds(path: Path, cached: bool) -> tuple[Counter[LayerShape], int | None]:
    """The `layer_shapes` of a file or its folder, and the keys that each token chooses, if any. Raises `SuiteError`."""
    try:
        fields, topk = without_indexer(read_fields(path))
        return layer_shapes(fields, cached or topk is not None), topk
    except ValueError as error:
        raise SuiteError(str(error), str(path)) from None


def without_indexer(fields: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """The config as a dense model's, and the keys that each token chooses. Any other config stays, with None."""
    text, model_type = text_model(fields)
    if model_type not in _TYPES:
        return fields, None
    config = Fields(text)
    kinds = config.items("layer_types") if config.get("layer_types") else []
    if others := [kind for kind in kinds if kind not in _LAYER_TYPES]:
        raise ValueError(f"layer_types: {others[0]!r:.60} is not understood in a {model_type} model")
    dense = {key: value for key, value in text.items() if not key.startswith("index") and key != "layer_types"}
    return dense | {"model_type": "deepseek_v3"}, config.number("index_topk", _USUAL_TOPK)
