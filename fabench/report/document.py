"""A report as plain text in sections and tables. Each renderer escapes it in its own way."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fabench.catalogue import Room

Tone = Literal["good", "bad", "doubt", "plain"]


class Column(NamedTuple):
    title: str
    numeric: bool = False
    needs: Room = Room.NARROW
    groups: bool = False  # where rows cannot be sorted, its text is shown only when it changes


class Cell(NamedTuple):
    text: str = ""
    value: float | None = None  # what a numeric column sorts by
    tone: Tone = "plain"  # colour only repeats what the text says


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]

    def fitted(self, room: Room) -> "Table":
        """Without the columns that need more room, or are empty."""
        kept = [
            index
            for index, column in enumerate(self.columns)
            if column.needs <= room and any(row[index].text for row in self.rows)
        ]
        return Table([self.columns[index] for index in kept], [[row[index] for index in kept] for row in self.rows])

    def short_columns(self) -> list[int]:
        """Those that hold figures or names, which a page keeps on one line."""
        return [
            index
            for index, column in enumerate(self.columns)
            if column.numeric or all(len(row[index].text) <= 24 for row in self.rows)
        ]

    def grouped_rows(self) -> list[list[Cell]]:
        return [
            [
                Cell() if column.groups and number and cell == self.rows[number - 1][index] else cell
                for index, (column, cell) in enumerate(zip(self.columns, row, strict=True))
            ]
            for number, row in enumerate(self.rows)
        ]


class Plot(NamedTuple):
    name: str  # of its file; never the user's text
    title: str
    png: bytes
    leads: bool = False  # it stands with the summary, and is not folded away


@dataclass(frozen=True)
class Section:
    title: str
    caption: str = ""
    table: Table | None = None
    items: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    footnotes: Sequence[str] = ()
    folded: bool = False  # on a page, it shows its title alone until the reader opens it
    command: str = ""  # a last item, which a terminal leaves on one line to be copied

    @property
    def listed(self) -> list[str]:
        return [*self.items, self.command] if self.command else list(self.items)

    def __bool__(self) -> bool:
        return bool((self.table and self.table.rows) or self.items or self.plots)


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    headlines: Sequence[Cell]
    notices: Sequence[str] = ()
    sections: Sequence[Section] = field(default_factory=list)


def printable(text: str) -> str:
    """One line with no control characters: they would steer a terminal, end a table's row or break XML."""
    if text.isprintable():
        return text
    return "".join(
        " " if char.isspace() else "\ufffd" if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Cn") else char
        for char in text
    )


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
