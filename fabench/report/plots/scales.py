"""An axis of values: its range, ticks, grid and guides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from fabench.report.plots.labels import SIZE

GRID = "#e4e4e4"
GUIDE = "#555555"


@dataclass(frozen=True)
class Scale:
    """An axis of values."""

    label: str
    log: bool = False  # a linear axis starts at 0
    shared: bool = True  # by a sheet's panels, so that they compare at a glance
    guides: dict[float, str] = field(default_factory=dict)  # dashed lines, each with its label
    spell: Callable[[float], str] = lambda value: f"{value:,.12g}"
    figure: str = "amount"  # the metric or unit by which a point's label is spelt


def fit_axis(axes: Axes, which: str, scale: Scale, values: Sequence[float], label: bool = True) -> None:
    """Range, ticks, grid and guides of an axis of values."""
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = min([*values, *scale.guides]), max([*values, *scale.guides])
    if scale.log:
        margin = max((high / low) ** 0.12, 1.04)
        low, high = low / margin, high * margin
    else:
        low, high = 0, high * 1.14
    ticks = _log_ticks(low, high) if scale.log and high > 3 * low else _even_ticks(low, high)
    axes.set(**{f"{which}scale": "log" if scale.log else "linear", f"{which}lim": (low, high)})
    set_ticks(axis, [tick for tick in ticks if low <= tick <= high], scale)
    axis.set_label_text(scale.label if label else "")
    axis.grid(color=GRID)
    for position, text in scale.guides.items():
        (axes.axvline if which == "x" else axes.axhline)(position, color=GUIDE, linestyle="--", linewidth=0.8, zorder=1)
        if which == "x":  # a level one is named with the panel's lines
            axes.text(
                position,
                1,
                text,
                ha="center",
                va="bottom",
                transform=axes.get_xaxis_transform(),
                color=GUIDE,
                size=SIZE,
            )


def _even_ticks(low: float, high: float) -> list[float]:
    return [float(tick) for tick in MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)]


def _log_ticks(low: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for mantissas in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for decade in decades for each in mantissas if low <= (tick := each * 10.0**decade) <= high]
        if len(ticks) <= 7:
            break
    return ticks[:: math.ceil(len(ticks) / 8)]


def set_ticks(axis: Axis, ticks: Sequence[float], scale: Scale) -> None:
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: scale.spell(value)))
