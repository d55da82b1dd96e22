"""A sweep audits steps, sinks and 8-bit caches as it does everything else."""

import pytest
import torch

from fabench.errors import SuiteError
from fabench.inputs.generate import make_inputs
from tests.inputs.cases import CPU, EXTRAS, NO_SUITE, small_case
from tests.runner.in_process import measure, write_suite

SOURCE = """
from tests.gallery.mistaken import tiled as right
KEPT = {}

def keeps_its_cache(q, k, v, **keywords):
    return right(q, *KEPT.setdefault(k.data_ptr(), (k.clone(), v.clone())), **keywords)

def skips_a_request(q, k, v, **keywords):
    return right(q, k, v, **keywords).index_fill(0, torch.tensor([1]), 0)

def ignores_sinks(q, k, v, sinks, **keywords):
    return right(q, k, v, sinks=sinks - 99, **keywords)
"""
STEP = "op: step, requests: [{kv_len: 20, count: 2}, {q_len: 9, kv_len: 40}]"


def statuses(tmp_path, keys, *kernels):
    suite = write_suite(tmp_path, SOURCE, dict.fromkeys(kernels, ""), keys, top="baseline: reference")
    return [record.status for record in measure(suite).values()]


@pytest.mark.parametrize(
    "cache", ["kv_layout: interleaved", "kv_dtype: e4m3", "kv_dtype: e4m3, kv_layout: interleaved"]
)
def test_a_step_gets_new_values_and_every_row_is_compared(tmp_path, cache):
    found = statuses(tmp_path, f"{STEP}, {cache}", "right", "keeps_its_cache", "skips_a_request")
    assert found == ["ok", "ok", "wrong", "wrong"]


def test_one_request_may_have_a_shared_scale(tmp_path):
    assert statuses(tmp_path, "op: step, kv_len: 9, kv_dtype: e4m3, kv_layout: interleaved", "right") == ["ok", "ok"]


@pytest.mark.parametrize("keys", [STEP, "op: decode, kv_len: 2K", "op: backward, seq_len: 20, attention_chunk: 8"])
def test_sinks_show_in_the_result(tmp_path, keys):
    assert statuses(tmp_path, f"{keys}, sinks: true", "right", "ignores_sinks") == ["ok", "ok", "wrong"]


def test_a_step_has_only_the_pages_that_it_fills_and_its_copies_keep_vllms_layout():
    inputs = make_inputs(NO_SUITE, small_case(**EXTRAS["e4m3-vllm-step"]), CPU).clone()
    table = inputs.layout["page_table"]
    assert sorted(table.unique().tolist()) == list(range(len(inputs.k))) == list(range(2 + 2 + 3 + 1 + 1))
    assert inputs.k.stride() == inputs.v.stride() == (16 * 2 * 64, 2 * 64, 64, 1)
    assert inputs.v.data_ptr() - inputs.k.data_ptr() == 32
    assert inputs.layout["k_descale"].stride() == (0, 0)


def test_max_len_widens_the_page_table_with_the_page_of_no_request(tmp_path):
    def inputs(more):
        suite = write_suite(tmp_path, SOURCE, {"right": ""}, STEP + more, top="baseline: reference")
        return make_inputs(suite, suite.workloads[0].cases[0], torch.device("cpu"))

    narrow, wide = (inputs(more).layout["page_table"] for more in ("", ", max_len: 1K"))
    assert wide.shape == (3, 64) and torch.equal(wide[:, :3], narrow) and (wide[:, 3:] == narrow[0, 2]).all()
    assert statuses(tmp_path, STEP + ", max_len: 1K", "right") == ["ok", "ok"]
    with pytest.raises(SuiteError, match="max_len is 32, but a request has 40 keys"):
        inputs(", max_len: 32")
