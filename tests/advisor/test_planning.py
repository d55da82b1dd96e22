import json

import pytest
import torch

import fused_mqa
from fabench.advisor.options import token_bytes
from fabench.serving.configs import LayerShape
from fabench.serving.mix import KINDS
from fabench.suite import Suite
from tests.advisor.made_up import lognormal_requests, planned, step_of


def write_trace(path, requests):
    path.write_text("input_length,output_length\n" + "".join(f"{prompt},{output}\n" for prompt, output in requests))
    return str(path)


def test_the_weights_stand_for_all_of_a_trace_of_over_20000_steps(tmp_path):
    requests = lognormal_requests(150, 2000, 200)
    suite = planned(trace=write_trace(tmp_path / "t.csv", requests), max_requests=2)
    keys = sum(sum(range(prompt + 1, prompt + output)) for prompt, output in requests)
    drawn = sum(case.weight * kv for case in suite.workloads[0].cases for q, kv in step_of(case) if q == 1)
    assert sum(stratum.steps for stratum in suite.deployment.strata) > 22_000
    assert suite.deployment.played_tokens == suite.deployment.tokens == sum(map(sum, requests)) - 150
    assert drawn / 32 == pytest.approx(keys, rel=0.06)


def test_every_cache_gets_the_same_steps_and_the_suite_survives_being_stored():
    suite = planned(tp=4)
    steps = [[(case.requests, case.weight) for case in workload.cases] for workload in suite.workloads]
    assert [workload.name for workload in suite.workloads] == ["16-bit", "fp8", "integer"]
    assert steps[0] == steps[1] == steps[2] and len(steps[0]) == 12
    assert {(case.heads, case.kv_heads, case.dtype) for case in suite.cases} == {(8, 2, "bf16")}
    assert suite.deployment.requests == sum(number for number, _ in KINDS)
    assert Suite.model_validate_json(suite.model_dump_json()) == suite


@pytest.mark.parametrize(("length", "in_flight"), [(100, 256), (14_000, 32), (2**20, 1)])
def test_long_requests_are_fewer_in_flight(tmp_path, length, in_flight):
    assert planned(trace=write_trace(tmp_path / "t.csv", [(length, 2)])).deployment.max_requests == in_flight


@pytest.mark.parametrize("name", ["int8", "k8v4", "int4", "bf16"])
def test_a_formats_bytes_are_those_of_a_real_cache(name):
    options = {"dtype": torch.bfloat16, "device": "cpu", "format": None if name == "bf16" else name}
    assert 16 * token_bytes(LayerShape(6, 3, 96))[name] == fused_mqa.KVCache(1, 16, 3, 96, **options).nbytes


def test_a_window_and_a_copied_head_show_in_the_bytes_of_a_token(tmp_path):
    layers = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 100}
    shape = {"model_type": "gpt_oss", "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(shape | layers))
    trace = write_trace(tmp_path / "t.csv", [(50, 1), (900, 51)])
    sizes = planned(tmp_path, trace=trace, tp=4).deployment.cache_bytes
    assert sizes["bf16"] == 2 * sizes["fp8"] == pytest.approx(256 * (1 + 3 * 150 / 1000))
