"""Models whose heads keep their real widths, on the kernels themselves."""

import pytest

from tests.fused_mqa.integrations.fallbacks import fallbacks
from tests.fused_mqa.integrations.model_checks import KERNELS, batch, check_model
from tests.fused_mqa.integrations.tiny_models import tiny_config, tiny_model

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2}
DEEPSEEK = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192, "head_dim": 64, "v_head_dim": 128}
MODELS = {
    "deepseek_v3": SMALL | DEEPSEEK | {"num_key_value_heads": 2},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_and_its_steps_run_on_the_kernels(name, device):
    outcomes = check_model(tiny_config(name, **MODELS[name]), device, ["generate"])
    assert [outcome[:2] for outcome in outcomes.values()] == [(KERNELS, "")]


def test_deepseek_trains_on_the_kernels(device):
    def gradients(model):
        ids = batch(device)["input_ids"]
        model(ids, labels=ids).loss.backward()
        return [x.grad.float() for x in model.model.layers[0].self_attn.parameters()]

    config = tiny_config("deepseek_v3", **MODELS["deepseek_v3"])
    with fallbacks() as reasons:
        ours = gradients(tiny_model(config, "fused_mqa").to(device).half())
    exact = gradients(tiny_model(config, "eager").to(device))
    assert not reasons and all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, exact, strict=True))
