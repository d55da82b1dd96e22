import math

import pytest

from fabench.report.figures import CaseNames, format_figure
from fabench.report.plots.series import MOST_PANELS, Series
from tests.verdict.runs import LENGTHS, make_run, timed


def split(cases, fields, metric="rel_error"):
    run = make_run({"fused": fields}, cases=cases)
    series = Series(run)
    curves, rest = series.split(series.points(run.records, metric), "kv_len")
    return curves, series.rows(rest)


def test_lengths_make_a_curve_seeds_are_averaged_and_chosen_points_stand_alone():
    cases = [{"kv_len": length, "input_seed": seed} for length in LENGTHS[::-1] for seed in (0, 1)]
    curves, rows = split([*cases, {"kv_len": 4096, "batch": 4}], lambda case: timed(50, rel_error=1 + case.input_seed))
    assert [list(panel.lines["fused"].items()) for panel in curves] == [[(length, 1.5) for length in LENGTHS]]
    assert [(row.label, row.values["fused"]) for row in rows] == [("w: 4K batch=4", 1)]


def test_a_workload_that_mixes_ops_keeps_them_apart():
    _, rows = split([{"kv_len": 4096}, {"kv_len": 4096, "op": "decode", "q_len": 1}], timed(50, rel_error=1))
    assert [row.label for row in rows] == ["w: prefill 4K", "w: decode 4K"]


def test_curves_beyond_a_sheets_panels_become_rows():
    curves, rows = split([{"kv_len": n, "batch": b} for b in range(1, MOST_PANELS + 2) for n in LENGTHS], timed(50))
    assert (len(curves), len(rows)) == (MOST_PANELS, len(LENGTHS))


@pytest.mark.parametrize("fields", [timed(50, rel_error=math.nan), {"status": "wrong", "rel_error": 3}])
def test_what_is_wrong_is_not_drawn(fields):
    (panel,), _ = split([{"kv_len": length} for length in LENGTHS], fields)
    assert list(panel.lines) == ["fa3"]


def test_names_say_what_departs_from_the_usual_case():
    changes = [{}, {"causal": False}, {"q_len": 16}, {"dtype": "bf16"}, {"inputs": "outliers", "outlier_share": 0.01}]
    cases = make_run({}, cases=[{"kv_len": 4096, "causal": True, **change} for change in changes]).cases
    names = CaseNames(cases)
    assert names.caption == "Unless noted: batch=1 heads=32 kv_heads=1 head_dim=128 fp16 causal."
    expected = ["4K", "4K causal=false", "4K q_len=16", "4K bf16", "4K outliers share=0.01"]
    assert [names.name(case) for case in cases] == expected


@pytest.mark.parametrize(
    ("metric", "value", "text"),
    [
        ("latency_us", 5.6, "5.60 us"),
        ("latency_us", 212_345, "212 ms"),
        ("speedup", 0.0012, "0.0012x"),
        ("rel_error", 4.6e-4, "4.6e-4"),
        ("rel_error", math.nan, "nan"),
        ("tflops", None, ""),
    ],
)
def test_figures(metric, value, text):
    assert format_figure(metric, value) == text
