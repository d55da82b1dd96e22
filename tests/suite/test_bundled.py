"""The suites that ship with fabench, and their JSON Schema."""

import json

import jsonschema
import pytest
import torch
import yaml

from fabench.catalogue import FIGURES
from fabench.errors import SuiteError
from fabench.suite import bundled_suites, load_suite
from fabench.suite.grammar import json_schema
from tests.runner.in_process import measure

SCHEMA = json.loads(json_schema())


@pytest.mark.parametrize("name", bundled_suites())
def test_loads_by_name_and_fits_the_schema(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()  # such as the run folder of an earlier sweep
    assert load_suite(name).name == name
    jsonschema.validate(yaml.safe_load(bundled_suites()[name].read_text()), SCHEMA)


@pytest.mark.parametrize("name", bundled_suites())
def test_no_gate_asks_for_an_absolute_speed(name):
    """A healthy card may be slower than the last. A ceiling on a rate is one on traffic, which a slow card holds."""
    for gate in (gate for workload in load_suite(name).workloads for gate in workload.gates if not gate.vs):
        figure = FIGURES[gate.metric]
        assert figure.unit not in ("us", "ms", "mJ") and not (figure.rate and gate.min), gate.describe()


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(SuiteError, match=r"no such file.*did you mean 'smoke'"):
        load_suite("smok")


def test_the_committed_schema_is_current():
    committed = bundled_suites()["smoke"].with_name("suite.schema.json")
    assert json.loads(committed.read_text()) == SCHEMA, "run `make schema`"


def test_the_schema_gives_a_case_keys_description_and_default():
    assert SCHEMA["$defs"]["heads"]["description"] == "Query heads. Default: 32."
    assert "model" not in SCHEMA["$defs"]


@pytest.mark.parametrize(
    "keys",
    [
        {"seqlen": 8},
        {"seq_len": "long"},
        {"batch": 0},
        {"batch": None},
        {"op": "model"},
        {"dtype": "fp32"},
        {"gates": [{"kernel": "fa3", "metric": "x"}]},
    ],
)
def test_the_schema_catches_mistakes(keys):
    validator = jsonschema.Draft202012Validator(SCHEMA)
    good = {"kernels": ["fused"], "kv_len": "4K"}
    assert validator.is_valid({"workloads": [good]})
    assert not validator.is_valid({"workloads": [good | keys]})


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
@pytest.mark.parametrize("workload", ["rotation", "v-block", "fusion"])
@pytest.mark.long
def test_the_ablations_that_need_no_hopper_gpu_are_right(workload):
    suite = load_suite("ablations")
    case = suite.workload(workload).cases[0].model_copy(update={"q_len": 40, "kv_len": 40, "heads": 2})
    assert {record.status for record in measure(suite, case).values()} == {"ok"}
