"""vLLM's plugin entry point. It runs in every process of every vLLM, so it stays out of `fused_mqa`, which is heavy."""

import functools
import logging
from pkgutil import resolve_name
from typing import Any

BACKEND = "fused_mqa.integrations.vllm.Backend"
_NARROW_VALUES = "fused_mqa.integrations.vllm.NarrowValuesBackend"
_logger = logging.getLogger("vllm.fused_mqa")  # so that it goes where vLLM's own log does


def register() -> None:
    """`--attention-backend CUSTOM` is then ours, unless another plugin has it. VLLM_PLUGINS=fused_mqa settles that."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        take_custom()


def take_custom() -> None:
    """Whoever has it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
    # In vLLM 0.26, MiMo passes over CUSTOM and takes this one. It stays vLLM's own unless CUSTOM was asked for.
    narrow = getattr(AttentionBackendEnum, "FLASH_ATTN_DIFFKV", None)
    if narrow is not None and not narrow.is_overridden():
        register_backend(narrow, f"{__name__}.DiffKVBackend")
    _watch_layers()


def __getattr__(name: str) -> Any:
    if name != "DiffKVBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return resolve_name(
        _NARROW_VALUES if _asked_beside_ours() is not None else AttentionBackendEnum.FLASH_ATTN_DIFFKV.value
    )


def _asked_beside_ours() -> set[str] | None:
    """The back ends that the user chose for some kinds of layer. None unless the model being built is for ours."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    custom, config = AttentionBackendEnum.CUSTOM, get_current_vllm_config_or_none()
    if config is None or config.attention_config.backend is not custom or custom.get_path() != BACKEND:
        return None
    return {backend.name for backend in config.attention_config.backend_per_kind.values()}


@functools.cache
def _watch_layers() -> None:
    """Some models choose their back end without asking. None of ours then runs, so PyTorch tells us of each layer."""
    from torch.nn.modules.module import register_module_module_registration_hook

    register_module_module_registration_hook(_on_new_layer)


def _on_new_layer(parent: Any, name: str, layer: Any) -> None:
    backend = getattr(layer, "attn_backend", None) or getattr(layer, "backend_cls", None)
    if isinstance(backend, type) and hasattr(backend, "get_name"):
        asked = _asked_beside_ours()
        if asked is not None and backend.get_name() not in {"CUSTOM", *asked}:
            _warn_once(type(parent).__name__, backend.get_name())


@functools.cache
def _warn_once(owner: str, backend: str) -> None:
    _logger.warning("The attention back end is CUSTOM, but %s chooses %s: fused_mqa does not serve it", owner, backend)
