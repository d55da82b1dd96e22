"""What is on a plot's axes, read just before it becomes an image."""

from itertools import combinations

import pytest

from fabench.report.plots import canvas, draw_plots, tradeoff
from tests.verdict.runs import LENGTHS, make_run, timed


@pytest.fixture(scope="module")
def panels():
    """Those of the speedup plot: curves over three lengths, and a row for a fourth case."""
    kernels = {"fused": timed(80, spread=0.1), "twin": timed(80.5), "cudnn": timed(125)}
    run = make_run(kernels, cases=[*({"kv_len": length} for length in LENGTHS), {"kv_len": 4096, "batch": 4}])
    sheets, png = [], canvas.Sheet.png
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(canvas.Sheet, "png", lambda sheet: sheets.append(sheet) or png(sheet))
        assert draw_plots(run)[0].name == "speedup"
    return sheets[0]._figure.axes


def test_lines_points_and_the_baseline_are_labelled(panels):
    curves, rows = ([text.get_text() for text in axes.texts] for axes in panels)
    assert {"fused", "twin", "cudnn", "fa3"} <= set(curves)
    assert curves.count("1.25x") == curves.count("0.80x") == len(LENGTHS)
    assert {"1.25x fused", "0.80x cudnn", "fa3"} <= set(rows)


def test_the_labels_of_close_points_keep_their_order(panels):
    heights = {text.get_text(): text.get_position()[1] for text in panels[0].texts}
    assert heights["1.25x"] > heights["1.24x"] and heights["fused"] > heights["twin"]


def test_no_label_covers_another(panels):
    for axes in panels:
        boxes = [text.get_window_extent().padded(-1) for text in axes.texts]
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_a_bar_spans_the_interval(panels):
    curves, rows = panels
    (upright,) = [line.get_ydata()[:2] for line in curves.lines if line.get_marker() == "_"]
    (across,) = [line.get_xdata()[:2] for line in rows.lines if line.get_marker() == "|"]
    assert list(upright) == list(across) == pytest.approx([1.25 / 1.1, 1.25 / 0.9])


def test_speed_against_error_compares_common_cases_and_finds_the_kernels_worth_choosing():
    kernels = {
        "fp8": timed(50, precision="fp8", rel_error=0.04),
        "kv8": timed(49, precision="int8", rel_error=0.01),
        "kv4": lambda case: timed(case.kv_len / 256, precision="int4", rel_error=0.15),
        "gappy": lambda case: timed(200, rel_error=0.01) if case.kv_len < LENGTHS[-1] else None,
    }
    ((title, marks),) = tradeoff.panels_of(make_run(kernels).records)
    assert title == "w: 2 cases, over fa3"
    best = tradeoff.frontier(marks)
    assert [mark.kernel for mark in best] == ["fa3", "kv8", "kv4"]
    assert best[-1].spot == pytest.approx((0.15, 100 / 32))


def test_long_labels_keep_the_end_that_tells_them_apart():
    sheet = canvas.Sheet("speedup", {})
    rows = [canvas.Row(f"a workload: {'key=1 ' * 20}extra_topk={n}", {"fused": 1.2}, {}) for n in (512, 1024)]
    sheet.marks([(canvas.Scale("speedup"), rows)], {"fused": {"color": "black", "marker": "o"}})
    one, other = (text.get_text() for text in sheet._figure.axes[0].get_yticklabels())
    assert one.startswith("a workload") and one.endswith("=512") and other.endswith("=1024") and len(other) <= 64
