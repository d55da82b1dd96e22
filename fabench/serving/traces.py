"""Request traces: Azure's CSV and Mooncake's JSON Lines, also as a spreadsheet saves them. Never imports torch."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fabench.errors import SuiteError
from fabench.serving.files import read_text

MAX_MIB = 64
MAX_TOKENS = 2**24
# The prompt's and the output's column, in Azure's traces and in Mooncake's.
_COLUMNS = (("ContextTokens", "GeneratedTokens"), ("input_length", "output_length"))
_EXPECTED = " or ".join(" and ".join(pair) for pair in _COLUMNS)
_HEADER_LINES = 20  # a title may stand above the header
# A count is whole, so three digits after a separator can only be thousands.
_COUNT = re.compile(r"\+?([0-9]{1,12}|[1-9][0-9]{0,2}(?:[,.'\u2019\s][0-9]{3}){1,3})(?:[.,]00?)?")

_Row = tuple[int, list[tuple[str, Any]]]  # its line, and the name and cell of both columns


class TracedRequest(NamedTuple):
    prompt_tokens: int
    output_tokens: int


def read_trace(path: Path) -> list[TracedRequest]:
    """In the file's order. Raises `SuiteError` with the file and line."""
    text, file = read_text(path, "trace", MAX_MIB), str(path)
    rows = _json_rows(text, file) if text.lstrip().startswith("{") else _table_rows(text, file)
    requests = []
    for line, (prompt, output) in rows:
        try:
            requests.append(TracedRequest(_count(*prompt, least=1), _count(*output, least=0)))
        except ValueError as error:
            raise SuiteError(str(error), file, line) from None
    if not requests:
        raise SuiteError("the trace has no requests", file)
    *others, last = requests
    is_a_total = len(others) > 2 and last == tuple(map(sum, zip(*others, strict=True)))  # which a spreadsheet adds
    return others if is_a_total else requests


def _json_rows(text: str, file: str) -> Iterator[_Row]:
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        if not content.strip():
            continue
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError):
            raise SuiteError("this line is not one JSON object", file, line) from None
        if not isinstance(fields, dict) or (columns := _columns(list(fields))) is None:
            raise SuiteError(f"expected an object with {_EXPECTED}", file, line)
        yield line, [list(fields.items())[column] for column in columns]


def _table_rows(text: str, file: str) -> Iterator[_Row]:
    lines = io.StringIO(text, newline=None)
    above, delimiter, header, columns = _header(lines, file)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            if not any(map(str.strip, cells)) or cells == header:  # files that were joined repeat it
                continue
            if len(cells) <= max(columns) or any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"this row has {len(cells)} cells, and the header {len(header)}")
            yield above + rows.line_num, [(header[column].strip(), cells[column]) for column in columns]
    except csv.Error as error:
        raise SuiteError(str(error), file, above + rows.line_num) from None


def _header(lines: Iterator[str], file: str) -> tuple[int, str, list[str], list[int]]:
    """Its line, its delimiter, its cells, and the two columns."""
    for line, content in enumerate(islice(lines, _HEADER_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([content[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            if columns := _columns(cells):
                return line, delimiter, cells, columns
    raise SuiteError(f"a trace is CSV or JSON Lines with the columns {_EXPECTED}", file, 1)


def _columns(names: list[str]) -> list[int] | None:
    found = list(map(_plain, names))
    pairs = ([_plain(name) for name in pair] for pair in _COLUMNS)
    return next((list(map(found.index, pair)) for pair in pairs if all(found.count(name) == 1 for name in pair)), None)


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _count(name: str, cell: Any, least: int) -> int:
    match = None if isinstance(cell, float) and cell % 1 else _COUNT.fullmatch(str(cell).strip())
    if not match or not least <= (count := int(re.sub(r"\D", "", match[1]))) <= MAX_TOKENS:
        raise ValueError(f"{name}: expected a whole number from {least} to {MAX_TOKENS:,}; got {str(cell)[:60]!r}")
    return count
