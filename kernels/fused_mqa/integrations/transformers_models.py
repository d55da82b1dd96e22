"""What a model's own code says about its attention."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from fused_mqa.integrations.handover import hand_over
from fused_mqa.integrations.transformers_mask import NEEDS_MASK

_USUAL_ARGUMENTS = {"attention_mask", "dropout", "scaling", "softcap", "s_aux", "sliding_window", "is_causal"}


def check_at_load(base: Any, names: tuple[str, ...]) -> None:
    """transformers takes any registered name for any model, even for one that never calls an attention function."""
    choose = base.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention in names:
            source = type(model).__module__
            if _is_library(source) and _has_own_attention(source):
                kind = model.config.model_type
                hand_over(f"{kind} models do not use transformers' AttentionInterface", "the model's own code")
                requested_attention = None
            elif _is_library(source) and not model._supports_flash_attn:  # which gets None, and is causal by itself
                NEEDS_MASK.add(model.config.model_type)
        return choose(model, requested_attention, *args, **kwargs)

    base.get_correct_attn_implementation = checked


def eager_attention(module_name: str) -> Callable[..., Any] | None:
    """The definition of the attention of the layers in a Python module, by transformers' convention."""
    return getattr(sys.modules[module_name], "eager_attention_forward", None)


@torch.compiler.assume_constant_result
def own_arguments(module_name: str) -> tuple[str, ...]:
    """The keywords that take part in that definition, and that our kernels know nothing of."""
    return _own_arguments(module_name)


@functools.cache
def _own_arguments(module_name: str) -> tuple[str, ...]:
    eager = eager_attention(module_name)
    named = list(inspect.signature(eager).parameters)[4:] if eager else []
    return tuple({"position_bias", *named} - _USUAL_ARGUMENTS - {"kwargs"})


def _is_library(module_name: str) -> bool:
    """In transformers or from a checkpoint. A user's own class may merely wrap a model, and share its config."""
    return module_name.startswith(("transformers.", "transformers_modules."))


def _has_own_attention(module_name: str) -> bool:
    members = vars(sys.modules[module_name])
    if any(name.endswith("_ATTENTION_CLASSES") for name in members):  # a class for each implementation that it knows
        return True
    return "ALL_ATTENTION_FUNCTIONS" not in members and any(
        "Attention" in name and isinstance(member, type) and issubclass(member, torch.nn.Module)
        for name, member in members.items()
    )
