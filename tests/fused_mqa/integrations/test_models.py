"""A model of each kind that does something of its own with our mask or our cache. `make test-models` runs them all."""

import pytest
import transformers

from tests.fused_mqa.integrations.model_checks import CHECKS, ELSEWHERE, KERNELS, REFUSED, WRONG, check_model
from tests.fused_mqa.integrations.tiny_models import IS_RECENT, tiny_config

pytestmark = pytest.mark.usefixtures("without_triton")
BOTH_CACHES = ("FusedCache", "FP8 FusedCache")
# The usual outcome with words of its reason, and the checks that have another.
MODELS = {
    "falcon": ((KERNELS, ""), {}),
    "gemma2": ((KERNELS, ""), {}),  # a softcap and a window
    "gemma3": ((KERNELS, ""), {}),  # an overlay for images
    "gemma4_text": ((KERNELS, ""), {}),  # slices the mask for layers that share their keys
    "gpt_oss": ((KERNELS, ""), {}),  # sinks
    "llama4_text": ((KERNELS, ""), {}),  # chunks
    "moshi": ((KERNELS, ""), {}),  # only the cache has a window
    "qwen3_next": ((KERNELS, ""), {}),  # recurrent layers
    "diffllama": ((KERNELS, ""), {"FP8 FusedCache": (KERNELS, "widened to 16 bits")}),
    "deepseek_v3": ((KERNELS, ""), dict.fromkeys(BOTH_CACHES, (REFUSED, "widths of 16 and 8"))),
    "falcon_h1": ((KERNELS, ""), dict.fromkeys(BOTH_CACHES, (REFUSED, "more than keys and values"))),
    "doge": ((ELSEWHERE, "a mask of its own"), {}),
    "bloom": ((ELSEWHERE, "AttentionInterface"), {"FP8 FusedCache": (REFUSED, "needs attn_implementation")}),
    "git": ((ELSEWHERE, "AttentionInterface"), {"FP8 FusedCache": (REFUSED, "needs attn_implementation")}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_right_or_refused(name, device):
    if name in ("falcon", "git", "llama4_text", "moshi") and not IS_RECENT:
        pytest.skip("in older transformers it has other attention, or fails on its own eager one")
    usual, others = MODELS[name]
    for check, outcome in check_model(tiny_config(name), device).items():
        kind, words = others.get(check, usual)
        assert outcome.kind == kind and words in outcome.reason and bool(words) == bool(outcome.reason), (
            check,
            outcome,
        )


@pytest.mark.parametrize(
    ("name", "lost"), [("gpt_oss", {"s_aux": None}), ("gemma2", {"softcap": None}), ("llama", {"scaling": 0.1})]
)
def test_the_checks_catch_a_lost_option(name, lost, device, monkeypatch):
    attend = transformers.AttentionInterface()["fused_mqa"]
    faulty = lambda *args, **options: attend(*args, **options | lost)  # noqa: E731
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fused_mqa", faulty)
    checks = [check for check in CHECKS if name == "llama" or "FP8" not in check]
    assert {outcome.kind for outcome in check_model(tiny_config(name), device, checks).values()} == {WRONG}
