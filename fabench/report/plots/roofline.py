"""TFLOP/s against FLOP per byte, under the GPU's peaks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fabench.report.document import printable, shortened
from fabench.report.figures import CaseNames
from fabench.report.plots.canvas import Mark, Sheet
from fabench.report.plots.labels import ABOVE, BELOW, LEFT, RIGHT
from fabench.report.plots.scales import GUIDE, Scale, fit_axis
from fabench.report.plots.series import span_of
from fabench.results import Environment, Record, estimate_of

_MOST_LABELS = 200  # that are tried


def draw_roofline(
    sheet: Sheet,
    records: Sequence[Record],
    environment: Environment,
    styles: dict[str, dict[str, Any]],
    names: CaseNames,
) -> None:
    """Every record has `tflops` and a bandwidth, and the GPU's peak bandwidth is known."""
    bandwidth = environment.peak_hbm_gbps or 0
    marks = list(map(_mark, records))
    (axes,) = sheet.panels(1, 1, 4.6)
    spots = defaultdict(list)
    for record, mark in zip(records, marks, strict=True):
        spots[record.kernel, bool(record.hbm_gbps)].append(mark.spot)
    for (kernel, counted), each in spots.items():
        hollow: dict[str, Any] = {} if counted else {"markerfacecolor": "none", "markeredgewidth": 0.8}
        axes.plot(*zip(*each, strict=True), linestyle="", **styles[kernel] | hollow)

    roofs = defaultdict(list)
    for precision, peak in environment.peak_tflops.items():
        roofs[peak].append(precision)
    ridges = [1e3 * peak / bandwidth for peak in roofs]
    fit_axis(axes, "x", Scale("FLOP per byte of HBM traffic", log=True), [*(mark.spot[0] for mark in marks), *ridges])
    fit_axis(axes, "y", Scale("TFLOP/s", log=True), [*(mark.value for mark in marks), *roofs])
    labels = sheet.annotate(axes, marks, styles)
    left, right = axes.get_xlim()
    end = max(ridges, default=right)
    axes.plot([left, end], [left * bandwidth / 1e3, end * bandwidth / 1e3], color=GUIDE, linewidth=1, zorder=1)
    for (peak, precisions), ridge in zip(roofs.items(), ridges, strict=True):
        axes.plot([ridge, right], [peak, peak], color=GUIDE, linewidth=1, zorder=1)
        labels.beside(printable(f"{', '.join(precisions)}: {peak:,.0f} TFLOP/s"), [(ridge / 1.1, peak)], GUIDE, [LEFT])
    slope = min(ridges, default=right) / 1.6
    labels.beside(f"HBM: {bandwidth:,.0f} GB/s", [(slope / 1.1, slope * bandwidth / 1e3)], GUIDE, [LEFT, RIGHT])

    named = set()
    for record, mark in list(zip(records, marks, strict=True))[:_MOST_LABELS]:
        text = shortened(printable(f"{record.case.op} {names.name(record.case, ('op', 'dtype', 'input_seed'))}"), 40)
        if text not in named and labels.beside(
            text, [mark.spot], styles[record.kernel]["color"], (RIGHT, LEFT, BELOW, ABOVE)
        ):
            named.add(text)
    sheet.note(
        "Filled marks use the bytes that ncu counted; hollow ones, the bytes that any kernel must move. "
        "A case is named once, where there is room."
    )


def _mark(record: Record) -> Mark:
    tflops = estimate_of(record, "tflops")
    assert tflops is not None
    intensity = 1e3 * tflops.value / (record.hbm_gbps or record.effective_gbps or 0)
    return Mark(
        record.kernel, (intensity, tflops.value), [(intensity, end) for end in span_of(tflops) or ()], tflops.value
    )
