"""`requests`, `trace` and `config`: keys that stand for several of a case's own."""

import itertools
import json
from pathlib import Path

import pytest

from fabench.errors import SuiteError
from fabench.inputs.work import work_of
from fabench.suite import Suite, load_suite, parse_suite

MIX = "[{q_len: 2K, kv_len: 16K}, {kv_len: 4K, count: 64}]"
GPT_OSS = {"model_type": "gpt_oss", "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}


@pytest.fixture
def cases(tmp_path):
    layers = {"sliding_window": 128, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS | layers))
    rows = "".join(f"0,{100 + 37 * n},{n % 9 + 1}\n" for n in range(40))
    (tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)

    def parse(keys, defaults="op: step"):
        text = f"defaults: {{{defaults}}}\nworkloads:\n  - {{name: w, kernels: fused, {keys}}}"
        return parse_suite(text, tmp_path / "suite.yaml").cases

    return parse


def test_requests_give_the_lengths_the_id_and_the_work(cases):
    [case] = cases(f"requests: {MIX}", "op: step, batch: 2, kv_len: 8")
    assert case.case_id == "w/op=step,causal=true,page_size=16,requests=2K:16K+64x1:4K"
    assert (case.batch, case.q_len, case.kv_len, case.weight) == (65, 2048, 16384, None)
    pairs = sum(range(16384 - 2047, 16385)) + 64 * 4096
    assert work_of(case).flops == 4 * 128 * 32 * pairs
    assert work_of(case, (2, 1, 1)).input_bytes == 128 * (2 * 32 * (2048 + 64) + 2 * (16384 + 64 * 4096))


def test_a_list_of_mixes_gives_a_case_each_with_its_own_bound(cases):
    found = cases(f"requests: [{MIX}, [{{kv_len: 9}}]], causal: no, page_size: 64")
    assert [(case.bound, case.causal, case.page_size) for case in found] == [
        ("compute", False, 64),
        ("memory", False, 64),
    ]


def test_a_config_gives_a_weighted_case_for_each_kind_of_layer(cases):
    found = cases("config: ., kv_len: 99", "heads: 2, softcap: 30")
    assert [(case.heads, case.softcap, case.sinks, case.window, case.weight) for case in found] == [
        (64, 0, True, 127, 3),
        (64, 0, True, None, 1),
    ]
    [case] = cases("config: config.json, kv_len: 99, heads: 8, window: none")
    assert (case.heads, case.kv_heads, case.weight) == (8, 8, None)


def test_a_trace_gives_the_same_weighted_steps_for_every_kind_of_layer(cases):
    keys = "trace: trace.csv, steps: 5, token_budget: 512, max_requests: 8"
    plain, layered = cases(keys), cases(f"{keys}, config: .")
    assert plain == cases(keys) != cases(f"{keys}, input_seed: 1")
    assert len({case.case_id for case in plain}) == 5
    assert all(case.batch <= 8 and sum(q * n for q, _, n in case.requests) <= 512 for case in plain)
    assert [case.requests for case in layered] == [case.requests for case in plain] * 2
    assert [case.weight for case in layered[:5]] == pytest.approx([3 * case.weight for case in plain], rel=1e-5)


def test_a_config_gives_its_dtype_unless_the_suite_names_one(cases, tmp_path):
    (tmp_path / "bf16.json").write_text(json.dumps(GPT_OSS | {"num_hidden_layers": 1, "torch_dtype": "bfloat16"}))
    keys = "config: bf16.json, kv_len: 8"
    found = [*cases(keys), *cases(f"{keys}, dtype: fp16"), *cases(keys, "dtype: fp16")]
    assert [case.dtype for case in found] == ["bf16", "fp16", "fp16"]


def test_tp_gives_the_cases_of_one_gpus_heads(cases):
    assert cases("config: ., kv_len: 8, tp: 4") == cases("config: ., kv_len: 8, heads: 16, kv_heads: 2")
    assert cases("config: ., kv_len: 8, tp: 1") == cases("config: ., kv_len: 8")
    assert cases("kv_len: 8, heads: 64, kv_heads: 4, tp: 8") == cases("kv_len: 8, heads: 8")


def test_fewer_heads_beside_a_config_point_to_tp(cases, caplog):
    cases("config: ., kv_len: 8, heads: 32, kv_heads: 4")
    cases("config: ., kv_len: 8, heads: 32")
    assert caplog.messages == ["heads 32 keeps every KV head of .; one GPU's share is `tp: 2`"]


def test_prefix_caching_leaves_short_chunks_over_long_prefixes(cases, tmp_path):
    rows = [{"in": 1100, "out": 1, "hash_ids": [0, 1, last]} for last in (2, 3)]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    keys = "trace: t.json, trace_columns: [in, out]"
    assert [case.requests for case in cases(keys)] == [((1100, 1100, 2),)]
    assert [case.requests for case in cases(f"{keys}, prefix_caching: yes")] == [((1100, 1100, 1), (76, 1100, 1))]


def test_each_value_of_tp_and_prefix_caching_is_a_workload_with_its_own_total(tmp_path):
    (tmp_path / "t.json").write_text('{"input_length": 9, "output_length": 2, "hash_ids": [0]}')
    gates = "[{kernel: fused, metric: speedup, min: 1}, {kernel: fused, metric: speedup, min: 2, where: {heads: 8}}]"
    keys = f"op: step, trace: t.json, tp: [1, 4], prefix_caching: [no, yes], kernels: fused, gates: {gates}"
    suite = parse_suite(f"workloads: [{{{keys}}}]", tmp_path / "suite.yaml")
    assert [(each.name, [case.heads for case in each.cases], len(each.gates)) for each in suite.workloads] == [
        ("step tp=1 prefix_caching=false", [32, 32], 1),
        ("step tp=1 prefix_caching=true", [32, 32], 1),
        ("step tp=4 prefix_caching=false", [8, 8], 2),
        ("step tp=4 prefix_caching=true", [8, 8], 2),
    ]
    assert len({case.case_id for case in suite.cases}) == 8


def test_a_gate_on_total_time_holds_for_each_cache_format(tmp_path):
    (tmp_path / "t.csv").write_text("input_length,output_length\n9,3\n")
    gate = "{kernel: fused, metric: speedup, min: 1, over: time}"
    keys = f"op: step, kv_dtype: [none, e4m3], input_seed: [0, 1], kernels: fused, gates: [{gate}]"
    text = f"workloads: [{{trace: t.csv, {keys}}}, {{name: unweighted, kv_len: 8, {keys}}}]"
    suite = parse_suite(text, tmp_path / "suite.yaml")
    assert [[gate.where for gate in workload.gates] for workload in suite.workloads] == [
        [{"kv_dtype": (None,)}, {"kv_dtype": ("e4m3",)}],
        [{}],
    ]
    assert Suite.model_validate_json(suite.model_dump_json()) == suite


def test_each_config_and_trace_of_a_list_has_a_whole_total_and_keeps_its_case_ids(cases, tmp_path):
    (tmp_path / "deep.json").write_text(json.dumps(GPT_OSS | {"num_hidden_layers": 10, "sliding_window": 128}))
    (tmp_path / "short.csv").write_text("input_length,output_length\n9,3\n")
    configs, traces = ("config.json", "deep.json"), ("trace.csv", "short.csv")
    together = cases(f"steps: 3, config: [{', '.join(configs)}], trace: [{', '.join(traces)}]")
    assert len({case.case_id for case in together}) == len(together) == 24
    for config, trace in itertools.product(configs, traces):
        alone = cases(f"steps: 3, config: {config}, trace: {trace}")
        own = [case for case in together if case.total == f"config={config} trace={trace}"]
        suffix = ",repeat=1" * (config == "deep.json")  # whose layers have the shapes of the first config's
        assert [(case.case_id, case.weight) for case in own] == [(case.case_id + suffix, case.weight) for case in alone]


@pytest.mark.parametrize(
    ("keys", "totals"),
    [
        ("config: [a.json, b.json], kv_len: [8, 16]", ["config=a.json", "config=b.json"]),
        ("trace: t.csv, heads: [8, 16], input_seed: [0, 1]", ["heads=8", "heads=16"]),
        ("trace: t.csv, cases: [{token_budget: 4}, {}]", ["token_budget=4", "token_budget=8192"]),
        ("kv_len: 8, heads: [8, 16]", [""]),
    ],
)
def test_a_gate_on_total_time_holds_for_each_model_and_each_engine(tmp_path, keys, totals):
    (tmp_path / "t.csv").write_text("input_length,output_length\n9,3\n")
    for name, heads in (("a.json", 2), ("b.json", 4)):
        (tmp_path / name).write_text(json.dumps({"model_type": "llama", "num_attention_heads": heads}))
    gate = "{kernel: fused, metric: speedup, min: 1, over: time}"
    suite = parse_suite(f"workloads: [{{op: step, {keys}, kernels: fused, gates: [{gate}]}}]", tmp_path / "suite.yaml")
    assert [gate.describe().partition(" where ")[2] for gate in suite.workloads[0].gates] == totals
    assert Suite.model_validate_json(suite.model_dump_json()) == suite


def test_stratified_sampling_follows_the_layers_and_needs_enough_steps(cases):
    keys = "trace: trace.csv, token_budget: 512, max_requests: 8, sampling: stratified"
    narrow, wide = (cases(f"{keys}, steps: 6, heads: {heads}") for heads in (1, 128))
    assert [case.weight for case in narrow] != [case.weight for case in wide]
    assert {case.q_len > 1 for case in wide} == {True, False}
    with pytest.raises(SuiteError, match="stratified sampling needs at least 6"):
        cases(f"{keys}, steps: 5")


def test_too_many_drawn_requests_are_refused_before_a_step_is_made(cases, tmp_path, monkeypatch):
    (tmp_path / "long.csv").write_text("input_length,output_length\n" + "1,3000\n" * 1024)
    monkeypatch.delattr("fabench.serving.schedule.Sampler.steps")
    with pytest.raises(SuiteError, match=r"suite.yaml:3: .*requests in all; draw fewer `steps`"):
        cases("trace: long.csv, max_requests: 1K, steps: 300, input_seed: [0, 1, 2, 3], config: .")


def test_the_example_trace_survives_being_stored():
    suite = load_suite(Path(__file__).parents[2] / "docs" / "examples" / "trace.yaml")
    assert Suite.model_validate_json(suite.model_dump_json()) == suite
    assert all(len(case.case_id) < 120 for case in suite.cases)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"op: decode, requests: {MIX}", "needs `op: step`"),
        (f"batch: 2, requests: {MIX}", "requests gives the lengths, so leave out"),
        ("requests: []", "the list is empty"),
        ("requests: [{q_len: 9, kv_len: 8}]", "q_len 9 is more than kv_len 8"),
        ("q_len: 9, kv_len: 8", "q_len 9 is more than kv_len 8"),
        ("requests: [{kv_len: 8, cuont: 2}]", "did you mean 'count'"),
        ("requests: [{kv_len: 8, count: 1M}]", "at most 65,536 requests"),
        ("kv_len: 8, steps: 4", "steps has no effect: it needs `trace`"),
        ("trace: trace.csv, max_requests: 2K", "at most 1,024"),
        ("kv_len: 8, prefix_caching: true", "prefix_caching has no effect: it needs `trace`"),
        ("kv_len: 8, trace_columns: [a, b]", "trace_columns has no effect: it needs `trace`"),
        ("trace: trace.csv, trace_columns: a", "expected the names of two columns"),
        ("trace: trace.csv, trace_columns: [a, a]", "expected the names of two columns"),
        ("config: ., kv_len: 8, tp: 3", "tp: 64 heads cannot be divided among 3 GPUs"),
        ("op: prefill, kv_len: 8, kv_dtype: fp8", "kv_dtype has no effect"),
        ("config: ., kv_len: 8, heads: 4", "kv_heads 8 does not divide heads 4"),
        ("kv_len: 8, gates: [{kernel: fused, metric: rel_error, over: time, max: 1}]", "needs `metric: speedup`"),
    ],
)
def test_a_mistake_is_an_error_with_its_line(cases, keys, message):
    with pytest.raises(SuiteError, match=f"suite.yaml:3: .*{message}"):
        cases(keys)


def test_a_missing_file_is_named(cases):
    with pytest.raises(SuiteError, match=r"gone.csv: cannot read the trace"):
        cases("trace: gone.csv")
