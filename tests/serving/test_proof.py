"""A sample of `prove_configs`, which `make test-models` runs on every model type and every form of its config."""

import pytest

from fabench.serving.configs import shapes
from fabench.serving.configs.families import PROVED
from tests.fused_mqa.integrations.tiny_models import IS_RECENT, tiny_config
from tests.serving.attention_calls import attention_calls
from tests.serving.prove_configs import REFUSED, RIGHT, UNBUILT, WRONG, forms_of, judge, saved

pytestmark = pytest.mark.skipif(not IS_RECENT, reason="the tiny models need a recent transformers")


@pytest.mark.parametrize(
    "model", ["deepseek_v3", "falcon", "gemma2", "gpt_oss", "jamba", "llama4_text", "mimo_v2_flash", "zamba2"]
)
def test_the_reader_gives_the_calls_that_the_model_makes(model):
    assert judge(saved(tiny_config(model))) == (RIGHT, "")


def test_no_form_of_a_config_is_misread():
    assert {judge(fields)[0] for _, fields in forms_of(saved(tiny_config("mistral")))} - {UNBUILT} == {
        RIGHT,
        REFUSED,
    }


@pytest.mark.parametrize(("model", "key"), [("bloom", "softcap"), ("deepseek_v32", "window")])
def test_a_model_whose_calls_no_case_describes_is_refused(model, key):
    fields = saved(tiny_config(model))
    assert attention_calls(fields)[0][key] in ("a bias", "another mask")
    assert judge(fields)[0] == REFUSED


@pytest.mark.parametrize(
    ("change", "missing"), [({"shape": shapes.grouped}, None), ({"defaults": {"sliding_window": 99}}, "sliding_window")]
)
def test_a_wrong_row_of_the_readers_table_is_found(monkeypatch, change, missing):
    monkeypatch.setitem(PROVED, "gpt_oss", PROVED["gpt_oss"]._replace(**change))
    fields = {key: value for key, value in saved(tiny_config("gpt_oss")).items() if key != missing}
    assert judge(fields)[0] == WRONG
