"""A table in the columns that a terminal has."""

from rich import box
from rich.cells import cell_len
from rich.table import Table as Grid
from rich.text import Text

from fabench.report.document import Table, printable
from fabench.report.wrapping import pieces, wrap

STYLES = {"good": "green", "bad": "bold red", "doubt": "yellow", "plain": ""}
# Laying out a table takes about a millisecond a row, and nobody reads thousands.
MOST_ROWS = 300
_SHORT = 14  # a text column this narrow is never wrapped
_LONGEST_PIECE = 32
_ALWAYS_SHOWN = 4


def grid_of(table: Table, width: int) -> tuple[Grid, list[str]]:
    """Text wraps between words, and figures stay whole. Also gives the titles of those that found no room."""
    rows = table.grouped_rows()[:MOST_ROWS]
    least, most = {}, {}
    for index, column in enumerate(table.columns):
        texts = [printable(row[index].text) for row in rows]
        longest, title = max(map(cell_len, texts), default=0), printable(column.title)
        most[index] = max(longest, cell_len(title))
        if column.numeric or longest <= _SHORT:
            least[index] = max(longest, _longest_piece([title]))
        else:
            least[index] = min(_longest_piece([title, *texts]), _LONGEST_PIECE)

    left_out: list[str] = []
    figures = [index for index, column in enumerate(table.columns) if column.numeric and index >= _ALWAYS_SHOWN]
    while figures and _span(least) > width:
        del least[index := figures.pop()]
        left_out.insert(0, table.columns[index].title)
    widths = {index: most[index] for index in least}
    while _span(widths) > width and max(widths.values()) > 1:
        loose = [index for index in widths if widths[index] > least[index]]
        widths[max(loose or widths, key=widths.__getitem__)] -= 1

    def cell(index: int, text: str, style: str = "") -> Text:
        return Text("\n".join(wrap(printable(text), widths[index])), style=style)

    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0))
    for index in widths:
        column = table.columns[index]
        grid.add_column(cell(index, column.title), justify="right" if column.numeric else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(cell(index, row[index].text, STYLES[row[index].tone]) for index in widths))
    return grid, left_out


def _longest_piece(texts: list[str]) -> int:
    return max((cell_len(piece.rstrip()) for text in texts for piece in pieces(text)), default=1)


def _span(widths: dict[int, int]) -> int:
    return sum(widths.values()) + len(widths) - 1
