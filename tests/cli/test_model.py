import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from fabench.models.loading import load_config
from fabench.models.plan import model_suite
from fabench.results import read_run
from fabench.runner.worker import trial
from fabench.runner.worker.model import ModelRun
from tests.cli.tiny_model import SHAPE, WORDS, save
from tests.contenders import fake_fa3
from tests.runner.in_process import measure

MODEL = ("model", "tiny", "--device", "cpu", "--dtype", "fp16", "--out", "run")


@pytest.fixture
def tiny(tmp_path):
    return save(transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1}), tmp_path)


def test_a_run_has_times_memory_and_a_gate_on_perplexity(fabench, tiny):
    flags = ("--length", 24, "--rounds", 1, "--text", "text.txt", "--context", 20, "--kernel", "fa3")
    result = fabench(*MODEL, *flags, "--kernel", "fused", "--kernel", "fused-fp8", "--max-fp8-rise", "-50%")
    run = read_run(Path("run"))
    base, fa3, fused, fp8 = run.records[:4]
    assert [record.path for record in (base, fused, fp8)] == ["sdpa", "fused_mqa", "fused_mqa_fp8"]
    assert fa3.status == "unavailable"
    assert fused.speedup == pytest.approx(base.first_token_ms / fused.first_token_ms, rel=1e-4) and fused.token_ms > 0
    assert fp8.cache_mib / fused.cache_mib == pytest.approx((32 + 4) / 64, rel=1e-4)
    assert fused.logit_error < 0.01 < fp8.logit_error

    ids = torch.arange(len(WORDS))[None]
    with torch.no_grad():
        logits = torch.cat([tiny(window).logits[0] for window in ids[:, :-1].split(20, 1)])
    expected = math.exp(torch.nn.functional.cross_entropy(logits, ids[0, 1:]))
    base, _, fused, fp8 = run.records[4:]
    assert (base.perplexity, fused.perplexity, fused.tokens) == pytest.approx((expected, expected, 39), rel=2e-3)
    assert fp8.perplexity_rise_pct == pytest.approx(100 * (fp8.perplexity / base.perplexity - 1), abs=1e-3)

    assert result.exit_code == fabench("gate", "run").exit_code == 1
    assert "1 gate passed, 2 failed" in result.output
    assert "first token" in Path("run/report.md").read_text() and Path("run/plots/token.png").exists()


def test_fa3_runs_with_the_settings_that_the_search_found(tiny, tmp_path, monkeypatch):
    fake_fa3.install(monkeypatch)
    monkeypatch.setattr(trial, "best_settings", lambda candidates, *_: candidates[-1])
    for name in ("flash_attn_func", "flash_attn_with_kvcache"):
        monkeypatch.setattr(fake_fa3, name, mock.Mock(wraps=getattr(fake_fa3, name)))
    unused = dict.fromkeys(["text", "context", "max_rise", "max_fp8_rise"])
    flags = {"lengths": [24], "kernels": ["fa3"], "baseline": "sdpa", "dtype": "fp16", "rounds": 1, "device": "cpu"}
    with torch.no_grad():
        record = measure(model_suite(str(tmp_path / "tiny"), **flags, **unused), run=ModelRun)["fa3"]
    assert record.config == "prefill num_splits=1 pack_gqa=True; decode num_splits=1 pack_gqa=True"
    assert record.logit_error < 0.01
    for function in (fake_fa3.flash_attn_func, fake_fa3.flash_attn_with_kvcache):
        assert {"num_splits": 1, "pack_gqa": True, "softmax_scale": 0.25}.items() <= function.call_args.kwargs.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*MODEL, "--length", "1K"), "takes at most 64"),
        ((*MODEL, "--length", "long"), "expected a length"),
        ((*MODEL, "--text", "absent.txt"), "cannot read absent.txt"),
        ((*MODEL, "--max-rise", "1"), "need --text"),
        ((*MODEL, "--baseline", "fa3"), "needs a Hopper GPU"),
        (("model", "./absent"), "cannot load ./absent"),
        (("model", "llama3-8b", "--text", "text.txt"), "random weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_nothing_is_written(fabench, tiny, arguments, message):
    result = fabench(*arguments)
    assert result.exit_code == 2 and message in result.output
    assert not Path("run").exists()


def test_the_built_in_shape_has_8_billion_parameters():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(load_config("llama3-8b"))
    assert model.num_parameters() == 8_030_261_248
    assert load_config("llama3-8b-mqa").num_key_value_heads == 1
