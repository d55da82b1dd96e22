"""`fabench check` fails every mistaken kernel under the feature that is at fault, and passes the right ones."""

from pathlib import Path

import pytest
import torch

from fabench.check.features import read_combinations
from fabench.check.scope import Scope
from fabench.report.checkup import headline
from fabench.runner.checking import Checker
from fabench.suite import KernelSpec
from tests.runner.in_process import InProcess

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "docs" / "examples" / "my_attention.py"

# Each with the op and the feature that must show it.
MISTAKES = {
    "no_maximum": "prefill/huge-logits",
    "maximum_starts_at_0": "prefill/negative-logits",
    "finite_mask": "prefill/negative-logits",
    "forgets_to_rescale": "prefill/lengths",
    "ignores_softcap_50": "prefill/softcap",
    "softcap_by_clamping": "prefill/softcap",
    "ignores_causal_for_few_queries": "decode/long",
    "drops_the_newest_key": "decode/lengths",
    "drops_the_partial_tile": "prefill/lengths",
    "tail_unmasked": "prefill/long",
    "skips_one_key": "decode/lengths",
    "sees_the_next_key": "prefill/causal",
    "misses_the_diagonal": "prefill/causal",
    "aligns_top_left": "prefill/unequal-lengths",
    "nan_without_keys": "prefill/empty-rows",
    "window_too_wide": "decode/window",
    "window_too_narrow": "prefill/window",
    "interleaves_groups": "prefill/groups",
    "groups_of_a_power_of_two": "prefill/groups",
    "first_sequences_keys": "prefill/batches",
    "ignores_strides": "prefill/strides",
    "ignores_the_scale": "prefill/softmax-scale",
    "scale_of_width_128": "prefill/widths",
    "scale_of_the_values_width": "prefill/narrow-values",
    "scores_of_the_latent_alone": "decode/latent",
    "bf16_through_fp16": "prefill/large-values",
    "sums_in_16_bits": "decode/large-values",
    "secretly_fp8": "prefill/batches",
    "lse_is_nan": "prefill/lse",
    "lse_in_base_2": "decode/lse",
    "lse_without_maximum": "prefill/lse",
    "always_returns_a_nan_lse": "prefill/lse",
    "sees_earlier_sequences": "prefill/packed",
    "ignores_lengths": "decode/cache-lengths",
    "first_length_for_all": "decode/cache-lengths",
    "pages_in_order": "decode/pages",
    "masks_unused_slots": "decode/unused-slots",
    "groups_of_up_to_8": "decode/groups",
    "first_heads_sink_for_all": "prefill/sinks",
    "sink_in_every_split": "decode/sinks",
    "lse_without_the_sink": "step/sinks",
    "halves_the_sinks_gradient": "backward/sinks",
    "chunk_as_a_window": "prefill/attention-chunks",
    "chunks_count_from_the_first_query": "decode/attention-chunks",
    "single_tokens_come_first": "step/mixes",
    "stops_at_a_padded_request": "step/padded-requests",
    "last_request_takes_the_rest": "step/rows-of-no-request",
    "pages_of_a_power_of_two": "step/pages",
    "takes_k_and_v_for_two_tensors": "step/interleaved-cache",
    "first_sequences_scales": "step/e4m3-cache",
    "plans_once": "step/a-new-mix",
    "swaps_the_windows_sides": "prefill/window-sides",
    "one_owner_for_each_page": "decode/shared-pages",
    "only_pages_and_no_maximum": "decode/huge-logits",
    "asserts_that_its_output_is_finite": "prefill/huge-logits",
    "returns_one_buffer": "prefill/overlapping-calls",
    "saves_in_a_global": "backward/overlapping-calls",
    "leaves_a_row_unwritten": "prefill/lengths",
    "scales_q_in_place": "prefill/batches",
    "gradient_skips_softcap": "backward/softcap",
    "forgets_the_last_keys_gradient": "backward/causal",
    "averages_a_groups_gradients": "backward/groups",
}


def check(call, precision=None, start=InProcess, device="cpu", **scope):
    spec = KernelSpec(name="kernel", call=f"{HERE / call}", precision=precision)
    return Checker(spec, Scope(**scope), device, 300, start).run()


def failures(checkup):
    return {
        each.kind: f"{each.failure.case.case_id}: {each.failure.reason}" for each in checkup.features if each.failure
    }


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught_even_in_bf16(name):
    checkup = check(
        f"mistaken.py:{name}", ops=[MISTAKES[name].partition("/")[0]], only=f"{MISTAKES[name]}/", dtypes=["bf16"]
    )
    assert [feature.status for feature in checkup.features] == ["wrong"]
    assert checkup.exit_code == 1


@pytest.mark.parametrize("name", ["keeps_by_address", "keeps_the_weights", "zeros_every_fifth_call"])
def test_repeated_calls_show_a_kernel_that_is_right_once(name, tmp_path):
    (tmp_path / "gaming.py").write_text((HERE / "gaming.py").read_text())  # with nothing kept yet
    assert failures(check(f"{tmp_path}/gaming.py:{name}", only="repeated-calls")).keys() == {"repeated calls"}


def test_a_failure_names_the_smallest_case_and_the_rows():
    [feature] = check("mistaken.py:skips_one_key", only="/causal/", dtypes=["fp16"]).features
    assert feature.failure.case.lengths == ((256, 256),)
    assert "the output at sequence 0, query 255, head" in feature.failure.reason
    assert "4 of 1,024 rows are wrong" in feature.failure.reason


def test_the_full_level_looks_at_every_row_of_a_long_output():
    checkup = check("mistaken.py:zeroes_ten_late_rows", only="q=2600", dtypes=["bf16"], full=True)
    assert "from sequence 0, query 2500 to sequence 0, query 2509" in failures(checkup)["long"]


@pytest.mark.long_on_cpu
@pytest.mark.parametrize(
    ("name", "precision", "op"),
    [
        *(("tiled", None, op) for op in ("prefill", "decode", "step", "backward")),
        *(("unfused", None, op) for op in ("prefill", "backward")),
        *(("in_fp8", "fp8", op) for op in ("prefill", "decode")),
    ],
)
def test_a_right_kernel_passes(name, precision, op):
    checkup = check(f"mistaken.py:{name}", precision, ops=[op])
    assert failures(checkup) == {}
    assert checkup.statuses["ok"] > 150


@pytest.mark.long
def test_what_a_kernel_refuses_is_unsupported_and_the_rest_still_runs():
    checkup = check("mistaken.py:picky")
    statuses = {feature.kind: feature.status for feature in checkup.features}
    assert checkup.exit_code == 0
    assert (statuses["causal"], statuses["huge logits"], statuses["window"]) == ("partly", "partly", "unsupported")


@pytest.mark.long
def test_a_fault_of_two_features_together_is_narrowed_down_to_them_and_can_be_run_again():
    checkup = check("mistaken.py:packed_drops_the_softcap", dtypes=["bf16"])
    [feature] = [each for each in checkup.features if each.failure]
    assert feature.kind == "softcap + packed"
    [again] = check("mistaken.py:packed_drops_the_softcap", only=feature.failure.case.case_id).findings
    assert (again.case, again.reason) == (feature.failure.case, feature.failure.reason)


@pytest.mark.long
def test_a_fault_is_charged_to_its_own_feature_which_can_be_skipped():
    checkup = check("mistaken.py:nan_without_keys_or_an_lse", dtypes=["bf16"])
    assert failures(checkup).keys() == {"empty rows"}
    assert [each.status for each in checkup.features if each.kind == "lse"] == ["unsupported"]
    skipping = check("mistaken.py:nan_without_keys_or_an_lse", dtypes=["bf16"], skip=read_combinations(["Empty_rows"]))
    assert headline(skipping).startswith("PASSED") and headline(skipping).endswith("skipped: empty rows")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
def test_the_manuals_example_passes_and_the_interpreters_bf16_is_not_held_against_it():
    checkup = check(f"{EXAMPLE}:attend", only="/strides/")
    assert {(each.case.dtype, each.status) for each in checkup.findings} == {("fp16", "ok"), ("bf16", "unsupported")}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("forgets_to_join_its_stream", "repeated-calls"),
        ("launches_on_the_default_stream", "side-streams"),
        ("idles_under_capture", "graphs"),
    ],
)
def test_streams_and_graphs_are_checked_on_a_gpu(name, feature):
    from fabench.runner.process import Worker

    checkup = check(f"gaming.py:{name}", start=Worker, device="cuda", only=f"{feature}/q=128", dtypes=["fp16"])
    assert [each.status for each in checkup.features] == ["wrong"]
