"""One case over a range of commits, laid out for the page to draw as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fabench.report.document import shortened
from fabench.report.figures import format_figure
from fabench.results import Estimate
from fabench.revisions.commits import Commit
from fabench.verdict.history.judgement import status_of
from fabench.verdict.history.search import Search, Step

_WIDTH, _HEIGHT = 640, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 616, 26, 200
_INSET = 14  # of the first and last commit from the frame
_STYLES = 6  # of lines, in charts.css
_LEAST_REACH = 3  # tolerances to either side, so that noise looks flat
_LETTER = 6.4  # the width of one, in a label
_MOST_TICKS = 6


class Label(NamedTuple):
    at: float
    text: str
    below: str = ""


class Point(NamedTuple):
    x: float
    y: float
    lines: Sequence[str]  # what it says on hover
    bar: tuple[float, float] | None = None  # None: it was passed over


class Line(NamedTuple):
    kernel: str
    times: str  # of its first commit and its last
    style: int
    path: str
    points: Sequence[Point]


class Mark(NamedTuple):
    """A step, as wide as the commits that it may belong to."""

    left: float
    right: float
    tone: str
    label: Label | None  # None where it would cover a larger step's


@dataclass
class Chart:
    title: str
    rank: tuple[int, float]  # the most alarming comes first
    band: tuple[float, float]
    zero: float
    x_ticks: Sequence[Label]
    y_ticks: Sequence[Label]
    lines: Sequence[Line]
    marks: Sequence[Mark]
    words: str  # that the filter finds it by
    size: tuple[int, int] = (_WIDTH, _HEIGHT)
    frame: tuple[int, int, int, int] = (_LEFT, _TOP, _RIGHT, _BOTTOM)


def percent(cost: float) -> str:
    return f"{cost - 1:+.2%}" if abs(cost - 1) < 0.1 else f"{cost - 1:+.1%}"


def interval_of(cost: Estimate) -> str:
    return f"{percent(cost.low)} to {percent(cost.high)}" if cost.low and cost.high and cost.low < cost.high else ""


def chart_of(title: str, searches: Mapping[str, Search], commits: Sequence[Commit], kernels: Sequence[str]) -> Chart:
    """`kernels` are those of all charts, so that each keeps its style."""
    levels = {kernel: search.levels() for kernel, search in searches.items()}
    tolerance = max(search.tolerance for search in searches.values())
    axes = _Axes(len(commits), [level for each in levels.values() for level in each.values()], tolerance)
    lines = [
        Line(
            kernel,
            _times(search, levels[kernel], commits),
            kernels.index(kernel) % _STYLES,
            "M" + "L".join(f"{axes.x(position)} {axes.y(level.value)}" for position, level in levels[kernel].items()),
            list(_points(kernel, search, levels[kernel], commits, axes)),
        )
        for kernel, search in searches.items()
    ]
    steps = sorted((step for search in searches.values() for step in search.steps), key=_alarm)
    creeps = [(0, -math.log(search.creep.cost.value)) for search in searches.values() if search.creep]
    return Chart(
        title,
        min([*map(_alarm, steps), *creeps], default=(2, 0)),
        (axes.y(1 + tolerance), axes.y(1 / (1 + tolerance))),
        axes.y(1),
        _commit_ticks(commits, axes),
        axes.y_ticks(),
        lines,
        _marks(steps, commits, axes),
        " ".join([title, *searches, *(f"{commits[s.after].short} {commits[s.after].subject}" for s in steps)]),
    )


class _Axes:
    """Commits at even distances, and time on a log scale, so that a change and its undoing are equally tall."""

    def __init__(self, commits: int, levels: Sequence[Estimate], tolerance: float) -> None:
        self._spacing = (_RIGHT - _LEFT - 2 * _INSET) / (commits - 1)
        reach = math.log1p(_LEAST_REACH * max(tolerance, 1e-3))
        logs = [-reach, reach, *(math.log(level.value) for level in levels)]
        margin = 0.1 * (max(logs) - min(logs))
        self._low, self._high = min(logs) - margin, max(logs) + margin

    def x(self, position: float) -> float:
        return round(_LEFT + _INSET + position * self._spacing, 1)

    def y(self, cost: float) -> float:
        """A bar that is longer than the chart ends at its frame."""
        share = (math.log(cost) - self._low) / (self._high - self._low)
        return round(_BOTTOM - min(max(share, 0), 1) * (_BOTTOM - _TOP), 1)

    def y_ticks(self) -> list[Label]:
        low, high = math.exp(self._low), math.exp(self._high)
        if high > 3 * low:
            decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
            for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
                factors = [each for power in decades for digit in digits if low <= (each := digit * 10**power) <= high]
                if len(factors) <= _MOST_TICKS:
                    break
            return [Label(self.y(each), f"{each:.6g}x") for each in factors]
        unit = 10 ** math.floor(math.log10((high - low) / _MOST_TICKS))
        gap = next(unit * each for each in (1, 2, 5, 10) if (high - low) / (unit * each) <= _MOST_TICKS)
        changes = (gap * each for each in range(math.ceil((low - 1) / gap), math.floor((high - 1) / gap) + 1))
        return [Label(self.y(1 + each), f"{100 * each:+.6g}%" if each else "0") for each in changes]


def _times(search: Search, levels: Mapping[int, Estimate], commits: Sequence[Commit]) -> str:
    first_us = search.timeline.latency_us[commits[min(levels)].id]
    return " to ".join(format_figure("us", first_us * levels[end].value) for end in sorted({min(levels), max(levels)}))


def _points(
    kernel: str, search: Search, levels: Mapping[int, Estimate], commits: Sequence[Commit], axes: _Axes
) -> Iterator[Point]:
    timeline, steps = search.timeline, {step.after: step for step in search.steps}
    first_us = timeline.latency_us[commits[timeline.working[0]].id]
    for position in timeline.tried:
        commit = commits[position]
        lines = ["  ".join([commit.short, commit.date, *commit.tags]), shortened(commit.subject, 200)]
        if level := levels.get(position):
            figure = f"{kernel}: {format_figure('us', first_us * level.value)}"
            lines.append(f"{figure}, {percent(level.value)} ({span})" if (span := interval_of(level)) else figure)
            if step := steps.get(position):
                lines.append(f"A step of {percent(step.cost.value)} from {commits[step.before].short}")
            yield Point(axes.x(position), axes.y(level.value), lines, (axes.y(level.high or 1), axes.y(level.low or 1)))
        elif (attempt := timeline.attempts[commit.id]).status != "ok":
            yield Point(axes.x(position), _BOTTOM, [*lines, f"{kernel}: {status_of(attempt)}"])


def _alarm(step: Step) -> tuple[int, float]:
    return 1 if step.stands is False else 0, -abs(math.log(step.cost.value))


def _marks(steps: Sequence[Step], commits: Sequence[Commit], axes: _Axes) -> list[Mark]:
    marks: list[Mark] = []
    for step in steps:
        left, right = axes.x(step.before), axes.x(step.after)
        text = f"{percent(step.cost.value)} {commits[step.after].short}"
        half = _LETTER * len(text) / 2
        label = Label(round(min(max((left + right) / 2, _LEFT + half), _WIDTH - half), 1), text)
        is_free = _is_free(label, [mark.label for mark in marks if mark.label])
        tone = "gain" if not step.is_slower else "undone" if step.stands is False else "loss"
        marks.append(Mark(min(left, right - 3), right, tone, label if is_free else None))
    return marks


def _commit_ticks(commits: Sequence[Commit], axes: _Axes) -> list[Label]:
    """Both ends, then tags, then commits at even distances, as far as they have room."""
    end = len(commits) - 1
    tagged = [position for position, commit in enumerate(commits) if commit.tags]
    ticks: list[Label] = []
    for position in [0, end, *tagged, *(round(end * part / 4) for part in (2, 1, 3))]:
        commit = commits[position]
        label = Label(axes.x(position), shortened((*commit.tags, commit.short)[0], 12), commit.date)
        if _is_free(label, ticks):
            ticks.append(label)
    return ticks


def _is_free(label: Label, others: Sequence[Label]) -> bool:
    def half(each: Label) -> float:
        return _LETTER * (max(len(each.text), len(each.below)) + 1) / 2

    return all(abs(label.at - other.at) >= half(label) + half(other) for other in others)
