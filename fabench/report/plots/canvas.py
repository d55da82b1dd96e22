"""Drawing. Panels are placed by hand, in inches: matplotlib's layout engines would double the time."""

import io
import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from fabench.report.document import printable, shortened
from fabench.report.figures import format_figure
from fabench.report.plots.labels import ABOVE, BELOW, CORNERS, LEFT, RIGHT, Labels, Spot, darker
from fabench.report.plots.scales import GUIDE, Scale, fit_axis, set_ticks
from fabench.report.plots.series import MOST_PANELS, Curves, Row

WIDTH = 11.0
MOST_ROWS = 60
RC = {
    "font.size": 9,
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.axisbelow": True,
}
# Okabe and Ito's colours stay apart for the colour-blind, and the marks do without colour.
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
_MARKS = "osD^vPX<>*p"
_LONGEST_NAME = 24
_BREAK = (math.nan, math.nan)  # in a line


class Mark(NamedTuple):
    kernel: str
    spot: Spot
    ends: Sequence[Spot]  # of its interval, if it has one
    value: float


def kernel_styles(kernels: Iterable[str]) -> dict[str, dict[str, Any]]:
    looks = zip(dict.fromkeys(kernels), itertools.cycle(_COLOURS), itertools.cycle(_MARKS))
    return {
        kernel: {"color": colour, "marker": mark, "markersize": 5.5, "markeredgewidth": 0, "linewidth": 1.3}
        for kernel, colour, mark in looks
    }


class Sheet:
    """One picture, filled from the top down."""

    def __init__(self, title: str, legend: dict[str, dict[str, Any]]) -> None:
        self._figure = Figure(dpi=90)
        self._boxes: list[tuple[Axes, float, float, float, float]] = []
        self._texts: list[tuple[float, str, dict[str, Any]]] = [(0.12, title, {"size": 12, "weight": "bold"})]
        # The space keeps matplotlib from hiding a label that starts with an underscore.
        self._legend = {f" {_plain(label, 40)}": style for label, style in legend.items()}
        self._legend_columns = max(1, int(WIDTH / (0.5 + 0.07 * max(map(len, self._legend), default=0))))
        self._has_intervals = False
        self._top = 0.55 + 0.2 * math.ceil(len(legend) / self._legend_columns)

    def panels(self, count: int, columns: int, height: float, left: float = 0.85, right: float = 0) -> list[Axes]:
        """A grid of axes, each with room above for its title, below for its ticks, and `right` for names."""
        pitch = (WIDTH - left + 0.55) / columns
        row_pitch = height + 0.95
        added = []
        for index in range(count):
            row, column = divmod(index, columns)
            axes = self._figure.add_axes((0, 0, 1, 1))
            top = self._top + row * row_pitch + 0.35
            self._boxes.append((axes, left + column * pitch, top, pitch - 0.85 - right, height))
            added.append(axes)
        self._top += math.ceil(count / columns) * row_pitch
        return added

    def note(self, text: str) -> None:
        for line in textwrap.wrap(_plain(text, 1000), 160):
            self._texts.append((self._top, line, {"color": GUIDE}))
            self._top += 0.17

    def curves(self, panels: Sequence[Curves], styles: dict[str, dict[str, Any]], x: Scale, y: Scale) -> None:
        shown = panels[:MOST_PANELS]
        columns = 1 if len(shown) == 1 else 2
        names = {kernel: _plain(kernel, _LONGEST_NAME) for panel in shown for kernel in panel.lines}
        right = 0.062 * max(map(len, [*names.values(), *y.guides.values()]), default=0) - 0.1
        crowd = max((len(panel.lines) for panel in shown), default=0)
        height = max(2.8 if columns == 1 else 2.1, 0.13 * crowd)
        for index, axes in enumerate(self.panels(len(shown), columns, height, right=right)):
            panel = shown[index]
            axes.set_title(
                textwrap.fill(_plain(panel.title, 200), 108 // columns, max_lines=2, placeholder="…"),
                loc="left",
                weight="bold",
            )
            if x.log:
                axes.set_xscale("log")
            ticks = sorted({position for line in panel.lines.values() for position in line})
            ticks = ticks[:: math.ceil(len(ticks) / 8)]
            set_ticks(axes.xaxis, ticks, x)
            axes.set_xlabel(x.label)
            axes.margins(x=0.13)
            fit_axis(axes, "y", y, _extent(shown if y.shared else [panel]), label=index % columns == 0)
            marks = []
            for kernel, line in panel.lines.items():
                axes.plot(list(line), list(line.values()), **styles[kernel])
                for place, value in line.items():
                    span = panel.spans.get(kernel, {}).get(place, ())
                    marks.append(Mark(kernel, (place, value), [(place, end) for end in span], value))
            axes.autoscale_view(scaley=False)
            labels = self._label(axes, marks, styles, y, ticks)
            ends = ((kernel, max(line.items())) for kernel, line in panel.lines.items())
            guides = [(text, (ticks[0], level), GUIDE) for level, text in y.guides.items() if text]
            labels.name_lines([*((names[kernel], end, styles[kernel]["color"]) for kernel, end in ends), *guides])
        if len(panels) > len(shown):
            self.note(f"The first {len(shown)} of {len(panels):,} panels; results.csv has every figure.")

    def marks(self, columns: Sequence[tuple[Scale, Sequence[Row]]], styles: dict[str, dict[str, Any]]) -> None:
        """A row per case, in one panel for each of `columns`, side by side."""
        every_label = list(dict.fromkeys(row.label for _, rows in columns for row in rows))
        places = {label: place for place, label in enumerate(every_label[:MOST_ROWS])}
        if not places:
            return
        labels = [_both_ends(printable(label)) for label in places]
        crowd = max(len(row.values) for _, rows in columns for row in rows)
        height = len(places) * min(0.14 + 0.055 * crowd, 0.5)
        panels = self.panels(len(columns), len(columns), height, left=0.3 + 0.073 * max(map(len, labels)))
        drawn = [row for _, rows in columns for row in rows if row.label in places]
        values = [value for row in drawn for each in (row.values.values(), *row.spans.values()) for value in each]
        for axes, (scale, rows) in zip(panels, columns, strict=True):
            marks = []
            for row in rows:
                # Each kernel has its own lane within the row, so that equal figures stay visible.
                for lane, (kernel, value) in enumerate(row.values.items() if row.label in places else ()):
                    place = places[row.label] + 0.9 * ((lane + 0.5) / len(row.values) - 0.5)
                    marks.append(
                        Mark(kernel, (value, place), [(end, place) for end in row.spans.get(kernel, ())], value)
                    )
            for kernel in dict.fromkeys(mark.kernel for mark in marks):
                spots = [mark.spot for mark in marks if mark.kernel == kernel]
                axes.plot(*zip(*spots, strict=True), linestyle="", **styles[kernel])
            axes.barh(range(0, len(places), 2), 1, 1, color="#f2f2f2", zorder=0, transform=axes.get_yaxis_transform())
            axes.set_ylim(len(places) - 0.5, -0.5)
            named = labels if axes is panels[0] else []
            axes.set_yticks(range(len(named)), named)
            axes.tick_params(axis="y", length=0)
            axes.tick_params(axis="x", labeltop=len(places) > 15)
            axes.tick_params(axis="x", pad=10 if len(places) > 15 and scale.guides else 3.5)
            fit_axis(axes, "x", scale, values)
            self._label(axes, marks, styles, scale)
        if len(every_label) > len(places):
            self.note(f"The first {len(places)} of {len(every_label):,} cases; results.csv has every figure.")

    def annotate(
        self, axes: Axes, marks: Sequence[Mark], styles: dict[str, dict[str, Any]], across: bool = False
    ) -> Labels:
        """Draws the marks' intervals, upright or `across`. Text that the result places keeps off both."""
        labels = next(Labels(axes, wide, high) for each, _, _, wide, high in self._boxes if each is axes)
        looks: dict[str, Any] = {"marker": "|" if across else "_", "markersize": 5, "linewidth": 0.9}
        bars: dict[str, list[Spot]] = defaultdict(list)
        for mark in marks:
            labels.avoid(mark.spot, *mark.ends)
            self._has_intervals |= bool(mark.ends)
            if mark.ends and labels.is_visible(mark.ends):
                bars[mark.kernel] += [*mark.ends, _BREAK]
        for kernel, ends in bars.items():
            axes.plot(*zip(*ends, strict=True), color=styles[kernel]["color"], scalex=False, scaley=False, **looks)
        return labels

    def _label(
        self,
        axes: Axes,
        marks: Sequence[Mark],
        styles: dict[str, dict[str, Any]],
        scale: Scale,
        ticks: Sequence[float] = (),
    ) -> Labels:
        """Gives marks their figures where there is room: those of curves at the `ticks` of x, and else those of rows.

        In rows, a kernel's first mark also gets its name.
        """
        across = not ticks
        labels = self.annotate(axes, marks, styles, across)
        for before, after in itertools.pairwise(() if across else marks):
            if before.kernel == after.kernel:
                labels.avoid_line(before.spot, after.spot)
        for position in scale.guides:
            labels.avoid_guide(position, level=not across)
        sides = (RIGHT, LEFT) if across else (ABOVE, BELOW)
        unnamed = {mark.kernel for mark in marks if across}
        for mark in (each for each in marks if across or each.spot[0] in ticks):
            text, colour = format_figure(scale.figure, mark.value), styles[mark.kernel]["color"]
            named, spots = f"{text} {_plain(mark.kernel, _LONGEST_NAME)}", [mark.spot, *mark.ends]
            if mark.kernel in unnamed and labels.beside(named, spots, colour, sides):
                unnamed.remove(mark.kernel)
            elif not labels.beside(text, spots, colour, sides) and not across:
                labels.beside(text, [mark.spot], colour, CORNERS)
        return labels

    def png(self) -> bytes:
        if self._has_intervals:
            self.note("Bars are 95% intervals; a narrow one lies under its mark.")
        figure, height = self._figure, self._top + 0.08
        figure.set_size_inches(WIDTH, height)
        for axes, left, top, wide, high in self._boxes:
            axes.set_position((left / WIDTH, 1 - (top + high) / height, wide / WIDTH, high / height))
        for top, text, looks in self._texts:
            figure.text(0.15 / WIDTH, 1 - top / height, text, va="top", **looks)
        handles = [Line2D([], [], **style) for style in self._legend.values()]
        corner = (0.08 / WIDTH, 1 - 0.33 / height)
        figure.legend(
            handles,
            list(self._legend),
            loc=2,
            bbox_to_anchor=corner,
            ncols=self._legend_columns,
            frameon=False,
            columnspacing=1,
            handletextpad=0.1,
        )
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        image = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
        return _compress(image, {style["color"] for style in self._legend.values()})


def _extent(panels: Sequence[Curves]) -> list[float]:
    spans = (span for panel in panels for line in panel.spans.values() for span in line.values())
    values = (value for panel in panels for line in panel.lines.values() for value in line.values())
    return [*values, *itertools.chain.from_iterable(spans)]


def _both_ends(label: str) -> str:
    """Neighbouring cases often differ in their last key alone."""
    return label if len(label) <= 64 else f"{label[:32]}…{label[-31:]}"


def _plain(text: str, limit: int) -> str:
    return shortened(printable(text), limit)


def _compress(image: Image.Image, used: set[str]) -> bytes:
    """A PNG with a small fixed palette, a fraction of the size: runs get committed, and the page embeds its plots."""
    greys = [(level,) * 3 for level in (255, 242, 228, 170, 128, 85, 0)]
    colours = [colour for colour in _COLOURS[1:] if colour in used]
    tints = [tuple(round(255 * (1 - ink + ink * part)) for part in to_rgb(c)) for c in colours for ink in (1, 0.5)]
    tints += [tuple(round(255 * part) for part in darker(colour)) for colour in colours]
    palette = Image.new("P", (1, 1))
    palette.putpalette([part for colour in greys + tints for part in colour])
    buffer = io.BytesIO()
    image.convert("RGB").quantize(palette=palette, dither=Image.Dither.NONE).save(buffer, "PNG", optimize=True)
    return buffer.getvalue()
