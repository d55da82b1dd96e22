"""vLLM's `CUSTOM` attention back ends. vLLM has one place for them, so `Backend` is the one that suits the model.

`attention`, `latent`, `latent_prefill` and `sparse` extend vLLM's classes. The other modules import nothing of vLLM's,
and take its objects by their fields.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    **dict.fromkeys(["FusedMqaBackend", "FusedMqaBuilder", "FusedMqaImpl", "NarrowValuesBackend"], "attention"),
    "LatentBackend": "latent",
    "SparseBackend": "sparse",
}


def __getattr__(name: str) -> Any:
    if name == "Backend":
        name = _for_the_current_model()
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def _for_the_current_model() -> str:
    """vLLM then asks that back end about each layer, and refuses a layer of another kind."""
    from vllm.config import get_current_vllm_config_or_none

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model is None or not model.use_mla:
        return "FusedMqaBackend"
    return "SparseBackend" if getattr(model.hf_text_config, "index_topk", None) else "LatentBackend"
