"""The shapes of a model's attention, from its config.json. Never imports torch or transformers."""

from fabench.serving.configs.chosen import read_kinds
from fabench.serving.configs.reader import layer_shapes, model_dtype
from fabench.serving.configs.shapes import LayerShape, heads_per_gpu
from fabench.serving.configs.source import find_config, read_fields

__all__ = [
    "LayerShape",
    "find_config",
    "heads_per_gpu",
    "layer_shapes",
    "model_dtype",
    "read_fields",
    "read_kinds",
]
