"""Text beside marks and lines, placed where it covers no mark and no other text."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

SIZE = 7.5
_HEIGHT = 8.0  # of a line of text; all lengths are in points
_LETTER = 4.5
_MARK = 3.0
_GAP = 1.5
_INK = 0.7  # small letters need a darker colour than their marks

Spot = tuple[float, float]
ABOVE, BELOW, RIGHT, LEFT = (0, 1), (0, -1), (1, 0), (-1, 0)
CORNERS = ((1, 1), (1, -1), (-1, 1), (-1, -1))


def darker(colour: str) -> tuple[float, float, float]:
    red, green, blue = to_rgb(colour)
    return _INK * red, _INK * green, _INK * blue


class _Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    def meets(self, other: "_Box") -> bool:
        apart = self.right <= other.left or other.right <= self.left
        return not (apart or self.top <= other.bottom or other.top <= self.bottom)


class Labels:
    """For one panel, `wide` by `high` inches, whose scales and limits are set."""

    def __init__(self, axes: Axes, wide: float, high: float) -> None:
        self._axes = axes
        self._wide, self._high = 72 * wide, 72 * high
        self._shares = axes.transScale + axes.transLimits
        self._taken: list[_Box] = []
        self._marks: list[Spot] = []

    def avoid(self, *spots: Spot) -> None:
        """Keeps text off a mark at the first of these spots, and off its interval between the others."""
        self._taken.append(self._around(spots))
        self._marks.append(self._place(spots[0]))

    def avoid_line(self, start: Spot, end: Spot) -> None:
        (x0, y0), (x1, y1) = self._place(start), self._place(end)
        steps = math.ceil(math.dist((x0, y0), (x1, y1)) / _MARK)
        for step in range(steps):
            x, y = x0 + (x1 - x0) * step / steps, y0 + (y1 - y0) * step / steps
            self._taken.append(_Box(x, y, x + 0.1, y + 0.1))

    def avoid_guide(self, position: float, level: bool) -> None:
        """Keeps text off a line across the panel, at this y if it is `level`, else at this x."""
        x, y = self._place((position, position))
        self._taken.append(_Box(0, y, self._wide, y + 0.1) if level else _Box(x, 0, x + 0.1, self._high))

    def is_visible(self, ends: Sequence[Spot]) -> bool:
        """Whether an interval reaches out from under its mark."""
        return math.dist(*map(self._place, ends)) > 1.5 * _MARK

    def beside(self, text: str, spots: Sequence[Spot], colour: str, sides: Iterable[tuple[int, int]]) -> bool:
        """On the first side of such a mark that is free. Whether one was."""
        mark, half_wide, half_high = self._around(spots), _LETTER * len(text) / 2, _HEIGHT / 2
        own_x, own_y = self._place(spots[0])
        for across, up in sides:
            if any(abs(x - own_x) < _MARK and 0 < up * (y - own_y) < _HEIGHT for x, y in self._marks):
                continue  # it would seem to belong to that neighbour
            x = (mark.left + mark.right) / 2 + across * ((mark.right - mark.left) / 2 + _GAP + half_wide)
            y = (mark.bottom + mark.top) / 2 + up * ((mark.top - mark.bottom) / 2 + half_high + 0.1)
            box = _Box(x - half_wide, y - half_high, x + half_wide, y + half_high)
            inside = box.left >= 0 and box.right <= self._wide and box.bottom >= -_GAP and box.top <= self._high + _GAP
            if inside and not any(map(box.meets, self._taken)):
                self._taken.append(box)
                self._write(text, x - across * half_wide, y, colour, ("center", "left", "right")[across])
                return True
        return False

    def name_lines(self, ends: Sequence[tuple[str, Spot, str]]) -> None:
        """Each text to the right of the panel, as near to the height of its line's end as the others allow."""
        ordered = sorted((self._place(spot)[1], text, colour) for text, spot, colour in ends)
        heights: list[float] = []
        for height, _, _ in ordered:
            heights.append(max(height, heights[-1] + _HEIGHT + 1) if heights else height)
        ceiling = self._high
        for height, (_, text, colour) in zip(heights[::-1], ordered[::-1], strict=True):
            height = min(height, ceiling)
            self._write(text, self._wide + 3, height, colour, "left")
            ceiling = height - _HEIGHT - 1

    def _place(self, spot: Spot) -> Spot:
        x, y = self._shares.transform(spot)
        return x * self._wide, y * self._high

    def _around(self, spots: Sequence[Spot]) -> _Box:
        xs, ys = zip(*map(self._place, spots), strict=True)
        return _Box(min(xs) - _MARK, min(ys) - _MARK, max(xs) + _MARK, max(ys) + _MARK)

    def _write(self, text: str, x: float, y: float, colour: str, align: str) -> None:
        place = (x / self._wide, y / self._high)
        self._axes.text(
            *place, text, color=darker(colour), size=SIZE, ha=align, va="center", transform=self._axes.transAxes
        )
