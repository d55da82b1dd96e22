"""Line breaks for a terminal: at spaces, and within a case id only after a comma, a slash or a plus."""

import os
import re

from rich.cells import cell_len, chop_cells
from rich.console import Console

# Not the comma of 1,024, the slash of GB/s or 3/4, or the plus of 1e+09.
_PIECE = re.compile(r"\S+?(?:,(?=[^\W\d])|/(?=[^\W\d]\w)|\|(?=\w)|(?<!e)\+(?=\d)| +|$)")


def pieces(text: str) -> list[str]:
    """The parts that stay whole, each with the space that follows it."""
    return _PIECE.findall(text)


def wrap(text: str, width: int) -> list[str]:
    """Only a piece that is longer than a whole line is cut."""
    lines = [""]
    for piece in pieces(text):
        for part in chop_cells(piece, width) if cell_len(piece.rstrip()) > width else [piece]:
            if lines[-1] and cell_len(lines[-1] + part.rstrip()) > width:
                lines.append("")
            lines[-1] += part
    return [line.rstrip() for line in lines]


def fill(text: str, console: Console, bullet: str = "") -> str:
    """A terminal would break a long line in mid-word. A log keeps it whole, to be searched, unless COLUMNS is set."""
    if not (console.is_terminal or os.environ.get("COLUMNS")):
        return bullet + text
    return bullet + f"\n{' ' * len(bullet)}".join(wrap(text, max(1, console.width - len(bullet))))
