"""`fabench model --engine vllm`, with a stand-in for vLLM around our real back end."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fabench.cli import commands
from fabench.models import engines, serving
from fabench.models.serving_plan import requests_of
from fabench.results import Environment, RunInfo, RunWriter, read_run
from fabench.runner.worker.serving import close_engines
from fabench.suite import Selection
from fused_mqa.integrations.vllm import step
from tests.cli.tiny_model import SHAPE
from tests.fused_mqa.integrations import fake_vllm
from tests.runner.in_process import measure
from tests.runner.test_executors import listening

SERVE = ("model", "config.json", "--engine", "vllm", "--dtype", "fp16", "--out", "run")
SMALL_STEPS = ("--engine-args", '{"max_num_batched_tokens": 48}')
GATES = """
baseline: vllm-fa3
workloads:
  - name: load
    seq_len: 30
    kernels: [fused]
    gates:
      - {kernel: fused, metric: token_ms, vs: vllm-fa3, min: 0.001}
      - {kernel: fused, metric: first_token_ms, max: 100000}
      - {kernel: fused, metric: tokens_per_s, min: 1}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(SHAPE | {"model_type": "llama", "max_position_embeddings": 128}))
    Path("trace.csv").write_text("ContextTokens,GeneratedTokens\n60,3\n5,0\n20,2\n500,1\n")
    yield
    close_engines()


@pytest.fixture
def planned(fabench, monkeypatch):
    """The suite that these flags make."""

    def suite(*flags):
        suites = []
        monkeypatch.setattr(commands, "sweep", lambda suite, *_, **__: suites.append(suite) or 0)
        result = fabench(*SERVE, *flags)
        assert result.exit_code == 0, result.output
        return suites[0]

    return suite


@pytest.fixture
def started(monkeypatch, fresh_library):
    """Engines then live in this process. Lists the path of each that starts."""
    paths = []

    def in_process(device, name, path, arguments):
        paths.append(path + "+int8" * ("kv_cache_dtype" in arguments))
        engine = serving.Engine(name, path, arguments)
        ask = lambda method, *arguments: getattr(engine, method)(*arguments)  # noqa: E731
        return SimpleNamespace(facts=engine.facts(), usable=True, ask=ask, close=lambda: None)

    fake_vllm.install(partial(monkeypatch.setitem, sys.modules))
    monkeypatch.setattr(engines, "EngineProcess", in_process)
    return paths


@pytest.fixture
def fresh_library(monkeypatch):
    """Plain PyTorch serves our calls, which is quick, and has no FP8."""
    from fused_mqa.common import devices
    from fused_mqa.dispatch import plan_cache

    monkeypatch.setattr(devices, "INTERPRETED", False)
    plan_cache.clear()
    yield
    plan_cache.clear()


def test_a_run_has_its_figures_with_intervals_and_can_be_gated(fabench, planned, started):
    loads = ("--length", 70, "--load", "3x30+4", "--trace", "trace.csv", "--requests", 3)
    suite = planned(*loads, *SMALL_STEPS, "--kernel", "fused", "--min-speedup", 1000)
    with RunWriter(
        Path("run"), RunInfo(environment=Environment(device="cpu"), suite=suite, selection=Selection())
    ) as run:
        for case in suite.cases:
            run.add_case(list(measure(suite, case).values()))
    records = read_run(Path("run")).records
    assert started == ["vllm_fa3", "fused_mqa"]
    assert [(record.status, record.path) for record in records] == [("ok", "vllm_fa3"), ("ok", "fused_mqa")] * 3
    assert {record.config for record in records} == {f"vllm=0.0 cache_blocks={fake_vllm.PAGES}"}
    prompt, load, trace = records[1::2]
    for record, tokens in ((prompt, 71), (load, 102), (trace, 63 + 6 + 22)):
        assert record.tokens_per_s == pytest.approx(tokens / record.latency_us * 1e6, rel=1e-3)
        assert record.logit_error < 0.01 and record.speedup_low <= record.speedup <= record.speedup_high
    assert prompt.first_token_ms == pytest.approx(prompt.latency_us / 1e3, rel=1e-3) and prompt.token_ms is None
    assert load.first_token_ms + 3 * load.token_ms < 2 * load.latency_us / 1e3 and len(load.token_samples_ms) == 6

    assert "3 failed" in fabench("gate", "run").output
    Path("gates.yaml").write_text(GATES)
    result = fabench("gate", "run", "--suite", "gates.yaml")
    assert result.exit_code == 0 and "3 gates passed" in result.output
    assert fabench("report", "run").exit_code in (0, 1)
    table = Path("run/report.md").read_text().partition("Serving: load")[2]
    row = next(line for line in table.splitlines() if line.startswith("|") and "fused" in line)
    assert row.count(" to ") == 4


@pytest.mark.parametrize(("budget_s", "rounds"), [(1e-9, 1), (1000, 3)])
def test_a_budget_ends_the_rounds_of_all_kernels_together(budget_s, rounds, planned, started):
    records = measure(planned("--length", 20, "--rounds", 3, "--budget", budget_s, "--kernel", "fused"))
    assert [len(record.samples_us) for record in records.values()] == [rounds] * 2


def test_a_back_end_with_wrong_scores_is_wrong(planned, started, monkeypatch):
    options_of = step.options_of
    monkeypatch.setattr(step, "options_of", lambda *a: options_of(*a) | {"softmax_scale": 0.0})
    records = measure(planned("--length", 70, "--rounds", 1, "--kernel", "fused"))
    assert [record.status for record in records.values()] == ["ok", "wrong"] and not records["fused"].samples_us


def test_fp8_is_a_switch_on_the_same_engine(planned, started, monkeypatch):
    run, asked = step.run_planned, []

    def in_16_bits(metadata, q, k, v, options, own):
        asked.append(options["fp8"])
        return run(metadata, q, k, v, options | {"fp8": False}, own)

    monkeypatch.setattr(step, "run_planned", in_16_bits)
    records = measure(planned("--length", 70, "--rounds", 1))
    assert len(started) == 2 and asked[:2] == [False, True] and sorted(asked[2:]) == [False, True]
    assert [record.precision for record in records.values()] == ["fp16", "fp16", "fp8"]


def test_the_int8_cache_has_an_engine_of_its_own_that_starts_last(planned, started):
    records = measure(planned("--length", 70, "--rounds", 1, "--baseline", "fused-kv8", "--kernel", "fused"))
    rounded, wide = records["fused-kv8"], records["fused"]
    assert started == ["fused_mqa", "fused_mqa+int8"] and (rounded.status, rounded.precision) == ("ok", "int8")
    assert wide.precision == "fp16" and 0.002 < wide.logit_error < 0.05


def test_engines_get_room_for_as_many_tokens_as_the_first(monkeypatch):
    given = []
    engine = SimpleNamespace(facts=SimpleNamespace(cache_blocks=7), usable=True)
    monkeypatch.setattr(engines, "EngineProcess", lambda *arguments: given.append(arguments[-1]) or engine)
    pool = engines.Engines("config.json", {}, 2, torch.device("cpu"))
    for cache in (None, "int8_per_token_head", None):
        pool.of(serving.OURS, cache)
    assert given == [{}, {"num_gpu_blocks_override": 7, "kv_cache_dtype": "int8_per_token_head"}]


@pytest.mark.long
def test_engines_in_processes_of_their_own_and_a_refusal_at_start_up(planned, tmp_path, monkeypatch, pytestconfig):
    Path("config.json").write_text(json.dumps(SHAPE | {"model_type": "llama", "alibi": [1, 1]}))
    Path("vllm.py").write_text("from tests.fused_mqa.integrations import fake_vllm\nfake_vllm.install()\n")
    folders = [tmp_path, pytestconfig.rootpath, os.environ.get("PYTHONPATH", tmp_path)]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    base, *ours = measure(planned("--load", "2x20+2", "--rounds", 1)).values()
    assert base.status == "ok" and base.token_ms > 0
    assert [(record.status, "ALiBi" in record.reason) for record in ours] == [("unsupported", True)] * 2


ENGINE = """
import torch.distributed
from tests.fused_mqa.integrations import fake_vllm
fake_vllm.install()
class LLM(fake_vllm.LLM):
    def __init__(self, **arguments):
        torch.distributed.init_process_group(backend="gloo", init_method="tcp://127.0.0.1:0", world_size=1, rank=0)
        torch.distributed.barrier(torch.distributed.new_group([0], backend="gloo"))
        super().__init__(**arguments)
__import__("sys").modules["vllm"].LLM = LLM
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_an_engine_that_starts_its_process_group_as_vllm_does_listens_on_loopback_only(
    tmp_path, monkeypatch, pytestconfig
):
    Path("vllm.py").write_text(ENGINE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{pytestconfig.rootpath}", prepend=os.pathsep)
    arguments = {"max_num_batched_tokens": 48, "enable_prefix_caching": False}
    engine = engines.EngineProcess(torch.device("cpu"), "config.json", serving.THEIRS, arguments)
    try:
        addresses = set(listening(engine._process.pid))
    finally:
        engine.close()
    assert addresses and all(address.is_loopback for address in addresses)


def test_the_default_cases_are_cut_to_the_model(planned):
    suite = planned()
    assert [(len(each), *each[0]) for each in map(partial(requests_of, suite), suite.cases)] == [
        *((1, 127, 1), (1, 64, 64), (16, 64, 64))
    ]
    assert suite.engine_args == {"max_model_len": 128, "max_num_seqs": 16, "max_num_batched_tokens": 8192}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--length", 128), "a request of 129 tokens in all, and config.json takes at most 128"),
        (("--trace", "trace.csv"), "trace.csv has a request of 501 tokens"),
        (("--trace", "trace.csv", "--requests", 5), "has only 4"),
        (("--trace", "absent.csv"), "cannot read the trace"),
        (("--requests", 3), "--requests needs --trace"),
        (("--load", "16x8K"), "such as 16x8K+128"),
        (("--load", "1Mx8+1"), "at most 4,096 requests"),
        (("--kernel", "sdpa"), "cannot serve on sdpa"),
        (("--text", "trace.csv"), "--text needs --engine transformers"),
        (("--engine-args", '{"kv_cache_dtype": "int8_per_token_head"}'), "use --kernel fused-kv8"),
        (("--engine-args", "[1]"), "a JSON object"),
        (("--engine-args", '{"tensor_parallel_size": 2}'), "cannot set tensor_parallel_size"),
        (("--engine", "transformers", "--load", "1x8+1"), "--load needs --engine vllm"),
        (("--engine", "transformers", "--kernel", "vllm-fa3"), "vllm-fa3 needs --engine vllm"),
        pytest.param((), "needs a Hopper GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_nothing_is_written(fabench, flags, message):
    result = fabench(*SERVE, *flags)
    assert result.exit_code == 2 and message in " ".join(result.output.split())
    assert not Path("run").exists()
