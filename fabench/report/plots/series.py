"""Which cases make a curve, and which stand alone. Cases that differ only in their seed are averaged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fabench.report.figures import CaseNames
from fabench.results import Estimate, Record, Run, average, estimate_of
from fabench.suite import Case

MOST_PANELS = 12
_CURVE_POINTS = 3

Span = tuple[float, float]  # the ends of a 95% interval


@dataclass
class Curves:
    """One panel: a line per kernel."""

    title: str
    lines: dict[str, dict[float, float]] = field(default_factory=dict)
    spans: dict[str, dict[float, Span]] = field(default_factory=dict)  # of the points that have an interval


@dataclass
class Row:
    """One case: a mark per kernel."""

    label: str
    values: dict[str, float]
    spans: dict[str, Span] = field(default_factory=dict)


@dataclass
class Point:
    """One case with its seeds averaged."""

    case: Case
    values: dict[str, float]
    spans: dict[str, Span] = field(default_factory=dict)


def span_of(estimate: Estimate) -> Span | None:
    return (estimate.low, estimate.high) if estimate.low and estimate.high and estimate.low > 0 else None


class Series:
    def __init__(self, run: Run) -> None:
        self.names = CaseNames(run.suite.cases)

    def points(self, records: Iterable[Record], metric: str) -> list[Point]:
        """Only figures over 0 are drawn, since most axes are logarithmic; the tables have the others."""
        cases: dict[str, Case] = {}
        seeds: dict[str, dict[str, list[Estimate]]] = defaultdict(lambda: defaultdict(list))
        for record in records:
            estimate = estimate_of(record, metric)
            if record.status == "ok" and estimate and 0 < estimate.value < math.inf:
                key = self._label(record.case)
                cases.setdefault(key, record.case)
                seeds[key][record.kernel].append(estimate)
        points = []
        for key, case in cases.items():
            means = {kernel: average(each, geometric=False) for kernel, each in seeds[key].items()}
            spans = {kernel: span for kernel, mean in means.items() if (span := span_of(mean))}
            points.append(Point(case, {kernel: mean.value for kernel, mean in means.items()}, spans))
        return points

    def split(self, points: Sequence[Point], along: str) -> tuple[list[Curves], list[Point]]:
        """Curves of the cases that differ only in the key `along`, and the points that belong to none."""
        groups: dict[str, list[Point]] = defaultdict(list)
        for point in points:
            groups[self._label(point.case, along)].append(point)
        sizes = defaultdict(list)
        for group in groups.values():
            sizes[group[0].case.workload].append(len(group))
        curves: list[Curves] = []
        rest = []
        for title, group in groups.items():
            # Two points make a curve only where they are all that the workload has, not among chosen points.
            if len(curves) < MOST_PANELS and (len(group) >= _CURVE_POINTS or set(sizes[group[0].case.workload]) == {2}):
                curves.append(Curves(title))
                for point in sorted(group, key=lambda point: getattr(point.case, along)):
                    for kernel, value in point.values.items():
                        curves[-1].lines.setdefault(kernel, {})[getattr(point.case, along)] = value
                    for kernel, span in point.spans.items():
                        curves[-1].spans.setdefault(kernel, {})[getattr(point.case, along)] = span
            else:
                rest += group
        alone = set(map(id, rest))
        return curves, [point for point in points if id(point) in alone]

    def rows(self, points: Iterable[Point]) -> list[Row]:
        return [Row(self._label(point.case), point.values, point.spans) for point in points]

    def _label(self, case: Case, *without: str) -> str:
        return self.names.label(case, without=("input_seed", *without))
