"""Speed against error, in a panel for each workload."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from fabench.report.document import printable, shortened
from fabench.report.figures import format_figure
from fabench.report.plots.canvas import Mark, Sheet
from fabench.report.plots.labels import ABOVE, BELOW, CORNERS, LEFT, RIGHT
from fabench.report.plots.scales import GUIDE, Scale, fit_axis
from fabench.report.plots.series import MOST_PANELS, span_of
from fabench.results import Record, average, estimate_of
from fabench.verdict.wording import count

_ERROR = Scale("relative error", log=True)
_SPEEDUP = Scale("speedup", spell=lambda value: f"{value:g}x")


class Panel(NamedTuple):
    title: str
    marks: list[Mark]


def panels_of(records: Sequence[Record]) -> list[Panel]:
    """Each kernel's geometric means, over those cases of its workload that every kernel there has."""
    workloads: dict[str, dict[str, dict[str, Record]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        if record.speedup and record.rel_error:
            workloads[record.case.workload][record.kernel][record.case_id] = record
    panels = []
    for name, kernels in workloads.items():
        if len(kernels) > 1 and (common := sorted(set.intersection(*map(set, kernels.values())))):
            marks = [_mark([cases[case] for case in common]) for cases in kernels.values()]
            baseline = next(iter(kernels.values()))[common[0]].baseline
            panels.append(Panel(f"{name}: {count(len(common), 'case')}, over {baseline}", marks))
    return panels


def frontier(marks: Sequence[Mark]) -> list[Mark]:
    """Those that are quicker than every more accurate one, from the most accurate on."""
    best: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (mark.spot[0], -mark.value)):
        if not best or mark.value > best[-1].value:
            best.append(mark)
    return best


def draw_tradeoff(sheet: Sheet, panels: Sequence[Panel], styles: dict[str, dict[str, Any]]) -> None:
    shown = panels[:MOST_PANELS]
    errors = [mark.spot[0] for panel in shown for mark in panel.marks]
    for axes, (title, marks) in zip(sheet.panels(len(shown), min(len(shown), 2), 2.8), shown, strict=True):
        axes.set_title(shortened(printable(title), 60), loc="left", weight="bold")
        best = frontier(marks)
        staircase = [spot for a, b in pairwise(best) for spot in (a.spot, (b.spot[0], a.value), b.spot)]
        axes.plot([x for x, _ in staircase], [y for _, y in staircase], color=GUIDE, linewidth=0.6, zorder=1)
        for mark in marks:
            hollow: dict[str, Any] = {} if mark in best else {"markerfacecolor": "none", "markeredgewidth": 0.9}
            axes.plot(*mark.spot, linestyle="", **styles[mark.kernel] | hollow)
        fit_axis(axes, "x", _ERROR, errors)
        fit_axis(axes, "y", _SPEEDUP, [y for mark in marks for _, y in (mark.spot, *mark.ends)])
        labels = sheet.annotate(axes, marks, styles)
        for start, end in pairwise(staircase):
            labels.avoid_line(start, end)
        for mark in marks:
            text = f"{shortened(printable(mark.kernel), 24)} {format_figure('times', mark.value)}"
            sides = (ABOVE, LEFT, RIGHT, BELOW) if mark in best else (BELOW, RIGHT, LEFT, ABOVE)
            labels.beside(text, [mark.spot, *mark.ends], styles[mark.kernel]["color"], (*sides, *CORNERS))
    sheet.note("Geometric means. For a hollow mark there is another kernel that is as accurate and as quick.")
    if len(panels) > len(shown):
        sheet.note(f"The first {len(shown)} of {len(panels):,} workloads; results.csv has every figure.")


def _mark(records: Sequence[Record]) -> Mark:
    error = statistics.geometric_mean(record.rel_error or 0 for record in records)
    speedup = average([found for record in records if (found := estimate_of(record, "speedup"))], geometric=True)
    ends = [(error, end) for end in span_of(speedup) or ()]
    return Mark(records[0].kernel, (error, speedup.value), ends, speedup.value)
