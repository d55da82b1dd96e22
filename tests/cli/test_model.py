import dataclasses
import itertools
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from fabench.models import running
from fabench.models.loading import load_config, load_model
from fabench.models.plan import model_suite
from fabench.models.running import IMPLEMENTATIONS, LanguageModel
from fabench.models.scoring import Score
from fabench.results import read_run
from fabench.runner.worker import kernel_run
from tests import fake_fa3
from tests.cli.tiny_model import SHAPE, WORDS, save
from tests.runner.in_process import measure

MODEL = ("model", "tiny", "--device", "cpu", "--dtype", "fp16", "--out", "run")


@pytest.fixture
def tiny(tmp_path):
    return save(transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1}), tmp_path)


def records(folder, **flags):
    """Of the last case: the perplexity if there is a `text`, and else a generation."""
    usual = {"lengths": [24], "kernels": ["fused"], "baseline": "sdpa", "dtype": "fp16", "rounds": 1, "device": "cpu"}
    usual |= {"text": None, "context": 20, "max_rise": 1, "max_fp8_rise": 1}
    suite = model_suite(str(folder / "tiny"), **usual | flags)
    with torch.no_grad():
        return measure(suite, suite.cases[-1])


def plain_attention(module, q, k, v, mask, **options):
    """Stands in for our kernels, which are slow on a CPU. It calls nothing that counts as another path."""
    q, k, v = q.float(), *(x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * options["scaling"]
    weights = (scores - scores.amax(-1, keepdim=True)).exp().tril(k.shape[2] - q.shape[2])
    return (weights / weights.sum(-1, keepdim=True) @ v).transpose(1, 2).half(), None


@pytest.fixture
def implement(monkeypatch):
    """Puts a function behind `attn_implementation="fused_mqa"`."""
    return lambda attend: monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fused_mqa", attend)


@pytest.mark.long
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
    base, _, fused, fp8 = run.records[4:8]
    assert [record.path for record in (base, fused, fp8)] == ["sdpa", "fused_mqa", "fused_mqa_fp8"]
    assert (base.perplexity, fused.perplexity, fused.tokens) == pytest.approx((expected, expected, 39), rel=2e-3)
    assert fp8.perplexity_rise_pct == pytest.approx(100 * (fp8.perplexity / base.perplexity - 1), abs=1e-3)

    assert base.kl_divergence == 0 < fused.kl_divergence < fp8.kl_divergence / 100
    assert [record.tokens for record in run.records[8:]] == [10 + 9, None, 10 + 9, 10 + 9]

    assert result.exit_code == fabench("gate", "run").exit_code == 1
    assert "2 gates passed, 4 failed" in result.output
    assert "first token" in Path("run/report.md").read_text() and Path("run/plots/token.png").exists()


def test_perplexity_and_divergence_are_measured_through_the_cache(tiny, tmp_path):
    found = records(tmp_path, text=tmp_path / "text.txt", context=39, kernels=["fused-kv8", "fused-kv4"])
    ids = torch.arange(len(WORDS))
    with torch.no_grad():  # the first half of the window is the prompt
        expected = math.exp(torch.nn.functional.cross_entropy(tiny(ids[None, :-1]).logits[0, 20:], ids[21:]))
    base, kv8, kv4 = found.values()
    assert [(record.path, record.tokens) for record in found.values()] == [("sdpa", 19), *[("fused_mqa", 19)] * 2]
    assert (base.perplexity, kv8.perplexity) == pytest.approx((expected, expected), rel=0.01)
    assert 0 < 30 * kv8.kl_divergence < kv4.kl_divergence


@pytest.mark.parametrize(("most_tokens", "batches"), [(1, [1] * 5), (27, [3, 1, 1]), (1000, [4, 1])])
def test_windows_that_are_read_together_each_start_afresh(tiny, tmp_path, monkeypatch, most_tokens, batches):
    monkeypatch.setattr(running, "_BATCH_TOKENS", most_tokens)
    with mock.patch.object(LanguageModel, "predict", autospec=True, side_effect=LanguageModel.predict) as predict:
        found = records(tmp_path, text=tmp_path / "text.txt", context=9, kernels=["fused-kv8"])
    assert [len(call.args[1]) for call in predict.call_args_list[::2]] == batches
    ids = torch.arange(len(WORDS))
    with torch.no_grad():  # the last window has 3 tokens, and the first half of each is its prompt
        losses = [
            torch.nn.functional.cross_entropy(tiny(window[None]).logits[0], targets, reduction="none")
            for window, targets in zip(ids[:-1].split(9), ids[1:].split(9), strict=True)
        ]
    expected = math.exp(torch.cat([loss[(len(loss) + 1) // 2 :] for loss in losses]).mean())
    for record in found.values():
        assert (record.tokens, record.perplexity) == (4 * 4 + 1, pytest.approx(expected, rel=0.01))
        assert record.kl_divergence < 1e-3


@pytest.mark.parametrize("context", [13, 20, 64])
def test_a_model_gives_its_perplexity_without_a_suite(tiny, tmp_path, context):
    model, ids = LanguageModel(str(tmp_path / "tiny"), "fp16", torch.device("cpu")), torch.arange(len(WORDS))
    with torch.no_grad():
        logits = torch.cat([tiny(window[None]).logits[0] for window in ids[:-1].split(context)])
        expected = math.exp(torch.nn.functional.cross_entropy(logits, ids[1:]))
        assert model.perplexity(ids.tolist(), context) == pytest.approx(expected, rel=2e-3)


def test_the_divergence_is_of_the_kernels_predictions_from_the_baselines():
    score = Score()
    score.add(torch.tensor([[0.25, 0.5, 0.25]]).log(), torch.tensor([1]), torch.tensor([[1.0, 0.0, 0.0]]).log())
    assert (score.perplexity, score.kl_divergence) == pytest.approx((2, math.log(4)))


def test_int8_scores_serve_a_prompt(tiny, tmp_path):
    _, fused, qk8 = records(tmp_path, text=tmp_path / "text.txt", context=39, kernels=["fused", "fused-qk8"]).values()
    assert (qk8.path, qk8.precision) == ("fused_mqa_qk8", "qk8") and qk8.kl_divergence > 10 * fused.kl_divergence


def test_fa3_runs_with_the_settings_that_the_search_found(tiny, tmp_path, monkeypatch):
    fake_fa3.install(monkeypatch)
    monkeypatch.setattr(kernel_run, "best_settings", lambda candidates, *_: candidates[-1])
    for name in ("flash_attn_func", "flash_attn_with_kvcache"):
        monkeypatch.setattr(fake_fa3, name, mock.Mock(wraps=getattr(fake_fa3, name)))
    record = records(tmp_path, kernels=["fa3"])["fa3"]
    assert record.config == "prefill num_splits=1 pack_gqa=True; decode num_splits=1 pack_gqa=True"
    assert record.logit_error < 0.01
    for function in (fake_fa3.flash_attn_func, fake_fa3.flash_attn_with_kvcache):
        assert {"num_splits": 1, "pack_gqa": True, "softmax_scale": 0.25}.items() <= function.call_args.kwargs.items()


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(
    ("config", "path"),
    [
        (transformers.FalconConfig(vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=4), "sdpa"),
        (transformers.BloomConfig(vocab_size=64, hidden_size=64, n_layer=1, n_head=4), "eager"),
    ],
    ids=["falcon", "bloom"],
)
def test_a_model_that_computes_attention_itself_gives_the_path_that_ran(tmp_path, monkeypatch, config, path, text):
    save(config, tmp_path)
    # transformers warns that it cannot switch such a model, and goes on.
    monkeypatch.setattr(transformers.PreTrainedModel, "set_attn_implementation", lambda *_: None)
    fused = records(tmp_path, text=tmp_path / "text.txt" if text else None)["fused"]
    assert (fused.status, fused.path, fused.speedup, fused.perplexity) == ("unsupported", path, None, None)


@pytest.mark.parametrize(
    ("hands_on", "calls"),
    [
        (lambda module, q, k: module.layer_idx == 1, "1 prefill call on sdpa"),
        (lambda module, q, k: q.shape[2] == 1, "3 prefill calls on fused_mqa, 48 decode calls on sdpa"),
        (lambda module, q, k: k.shape[2] == 40, "45 decode calls on fused_mqa, 3 decode calls on sdpa"),
    ],
    ids=["one layer", "decode", "the last token"],
)
def test_calls_that_are_handed_to_sdpa_are_counted(tmp_path, implement, hands_on, calls):
    save(transformers.LlamaConfig(**SHAPE), tmp_path)
    sdpa = transformers.AttentionInterface()["sdpa"]
    implement(lambda *args, **options: (sdpa if hands_on(*args[:3]) else plain_attention)(*args, **options))
    found = records(tmp_path)
    base, fused = found["sdpa"], found["fused"]
    assert (base.status, base.path) == ("ok", "sdpa")
    assert (fused.status, fused.path) == ("unsupported", "fused_mqa+sdpa")
    assert calls in fused.reason


def test_the_softmax_of_a_router_is_no_attention(tmp_path, implement):
    save(transformers.MixtralConfig(**SHAPE, num_local_experts=4), tmp_path)
    implement(plain_attention)
    assert [(record.status, record.path) for record in records(tmp_path).values()] == [
        ("ok", "sdpa"),
        ("ok", "fused_mqa"),
    ]


@pytest.mark.parametrize("baseline", ["sdpa", "fused"])
@pytest.mark.parametrize("right_calls", [0, 17], ids=["always", "only when timed"])
def test_logits_that_are_far_off_are_wrong(tiny, tmp_path, implement, baseline, right_calls):
    calls = itertools.count()

    def attend(*args, **options):
        out, _ = plain_attention(*args, **options)
        return out if next(calls) < right_calls else -out, None

    implement(attend)
    found = records(tmp_path, baseline=baseline, kernels=["sdpa", "fused"])
    assert (found["sdpa"].status, found["fused"].status, found["fused"].path) == ("ok", "wrong", "fused_mqa")
    assert "off sdpa's; the tolerance is 25%" in found["fused"].reason


@pytest.mark.parametrize(
    ("kernel", "error", "status"),
    [("fused", 0.05, "ok"), ("fused", 0.34, "wrong"), ("fused-fp8", 0.34, "ok"), ("fused-fp8", 1.3, "wrong")],
)
def test_the_tolerance_follows_the_precision(tiny, tmp_path, monkeypatch, kernel, error, status):
    generate, use = LanguageModel.generate, LanguageModel.use
    scales = []

    def use_sdpa(model, name, settings):
        scales.append(1 if name == "sdpa" else 1 + error)
        use(model, "sdpa")

    def scaled(model, *args):
        result = generate(model, *args)
        return dataclasses.replace(result, logits=result.logits * scales[-1])

    monkeypatch.setattr(LanguageModel, "use", use_sdpa)
    monkeypatch.setattr(LanguageModel, "generate", scaled)
    monkeypatch.setitem(IMPLEMENTATIONS, kernel, "sdpa")
    record = records(tmp_path, kernels=[kernel])[kernel]
    assert (record.status, record.logit_error) == (status, pytest.approx(error))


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_alone_gives_a_model_with_random_weights(tmp_path, encoding):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"}), encoding)
    by_folder, by_file = (
        load_model(str(tmp_path / name), torch.device("cpu")) for name in ("tiny", "tiny/config.json")
    )
    assert len(by_folder.model.layers) == 3 and torch.equal(by_folder.lm_head.weight, by_file.lm_head.weight)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"model_type": "lama"}', "knows no model_type 'lama'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "no valid llama config"),
        ('{"model_type": "vit"}', "no causal language model"),
        ('{"model_type": "mamba"}', "no attention heads"),
    ],
)
def test_a_bad_config_is_named(fabench, config, message):
    Path("config.json").write_text(config)
    result = fabench("model", "config.json")
    assert result.exit_code == 2 and message in result.output


def test_peers_that_lack_a_models_sinks_decline_it(tmp_path, monkeypatch):
    fake_fa3.install(monkeypatch)
    monkeypatch.setattr(kernel_run, "best_settings", lambda candidates, *_: candidates[0])
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 16, "num_hidden_layers": 1}
    transformers.GptOssConfig(**SHAPE | experts).save_pretrained(tmp_path / "tiny")
    found = records(tmp_path, kernels=["fa3"])
    assert [record.status for record in found.values()] == ["unsupported"] * 2 and "sinks" in found["fa3"].reason


def test_the_built_in_shape_has_8_billion_parameters():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(load_config("llama3-8b"))
    assert model.num_parameters() == 8_030_261_248
    assert load_config("llama3-8b-mqa").num_key_value_heads == 1
