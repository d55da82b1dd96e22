"""A report as GitHub's Markdown, short enough for a comment on a pull request."""

import html
import re
from collections.abc import Iterator

from fabench.report.document import Cell, Document, Room, Section, printable, shortened

# GitHub refuses a comment of over 65,536 characters.
MOST_CHARACTERS = 60_000
# An underscore inside a word, and `<` or `>` before `=`, mean nothing to Markdown, and read better unescaped.
_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_ENTITY = re.compile(r"&|<(?!= )|>(?!=)")
# GitHub makes mentions of these, and notifies whoever is named, even through an escape.
_MENTION = re.compile(r"(?<!\w)([@#])(?=\w)")


def render_markdown(document: Document, full_report: str) -> str:
    """Long tables and lists are cut to fit, with a pointer to the file named `full_report`."""
    head = [f"# {_escape(document.title)}", *(f"**{_escape(line.text)}**" for line in document.headlines)]
    head += [f"> {_escape(notice)}" for notice in document.notices] + [_escape(document.subtitle)]
    sections = [section for section in document.sections if section]
    for most_rows in (1000, 300, 100, 30, 10, 3):
        blocks = ["\n\n".join(_blocks(section, most_rows, full_report)) for section in sections]
        if sum(len(block) + 2 for block in head + blocks) <= MOST_CHARACTERS:
            return "\n\n".join(head + blocks) + "\n"
    # The plots always stay: their links are how a later report knows them from the user's files.
    plots = [block for section, block in zip(sections, blocks, strict=True) if section.plots]
    size = sum(len(block) + 2 for block in head + plots)
    fitting = [block for block in blocks if block in plots or (size := size + len(block) + 2) <= MOST_CHARACTERS]
    return "\n\n".join([*head, *fitting, f"The rest is in {full_report}."]) + "\n"


def _blocks(section: Section, most_rows: int, full_report: str) -> Iterator[str]:
    if section.folded:
        yield f"<details><summary>{html.escape(printable(section.title))}</summary>"
    else:
        yield f"## {_escape(section.title)}"
    if section.caption:
        yield _escape(section.caption)
    if section.table:
        table = section.table.fitted(Room.WIDE)
        lines = [
            [_escape(column.title) for column in table.columns],
            ["--:" if column.numeric else "---" for column in table.columns],
            *([_cell(cell) for cell in row] for row in table.grouped_rows()[:most_rows]),
        ]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if section.items:
        yield "\n".join(f"- {_escape(item)}" for item in section.listed[:most_rows])
    if (more := len(section.table.rows if section.table else section.listed) - most_rows) > 0:
        yield f"{more:,} more in {full_report}."
    for plot in section.plots:
        yield f"![{_escape(plot.title)}](plots/{plot.name}.png)"
    if section.footnotes:
        yield _escape(" ".join(section.footnotes), 2000)
    if section.folded:
        yield "</details>"


def _cell(cell: Cell) -> str:
    return f"**{_escape(cell.text)}**" if cell.tone == "bad" else _escape(cell.text)


def _escape(text: str, limit: int = 1000) -> str:
    text = _SPECIAL.sub(r"\\\g<0>", shortened(printable(text), limit).strip())
    text = _ENTITY.sub(lambda found: html.escape(found[0]), _MENTION.sub("\\1\u200b", text))
    # At the start of a list's item, these would open a heading or another list.
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+#]+ |>))", r"\1\\", text)
