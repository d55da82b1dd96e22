"""The rows of a trace, from CSV as a spreadsheet saves it or from JSON. Never imports torch."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from fabench.errors import SuiteError

Columns = tuple[str, str]  # the names of the prompt's tokens and the output's

BURSTGPT, VLLM = ("Request tokens", "Response tokens"), ("input_lens", "output_lens")
HASHES = "hash_ids"
_KNOWN = (
    ("ContextTokens", "GeneratedTokens"),
    ("input_length", "output_length"),
    ("num_prefill_tokens", "num_decode_tokens"),
    BURSTGPT,
    VLLM,
)
_HEADER_LINES = 20  # a title may stand above the header
_STARTS_AS_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


class Row(NamedTuple):
    line: int
    columns: Columns
    prompt: Any
    output: Any
    hashes: Any  # None without that column
    label: str | None = None  # a table's first other cell, where a row of totals says that it is one


def trace_rows(text: str, file: str, columns: Columns | None) -> Iterator[Row]:
    """Without `columns`, those of a known format are looked for. Raises `SuiteError` with the line."""
    lines, wanted = io.StringIO(text, newline=None), (columns,) if columns else _KNOWN
    return _json_rows(lines.read(), file, wanted) if _STARTS_AS_JSON.match(text) else _table_rows(lines, file, wanted)


def _json_rows(text: str, file: str, wanted: tuple[Columns, ...]) -> Iterator[Row]:
    """An object is one request, or holds a list for each column."""
    for line, fields in _objects(text, file):
        fields |= {name: cell for name in wanted[0] if "." in name and (cell := _nested(fields, name)) is not None}
        if (found := _find(tuple(fields), wanted)) is None:
            raise SuiteError(_not_found(list(fields), wanted), file, line)
        columns, places = found
        cells = list(fields.values())
        prompt, output, hashes = (None if place is None else cells[place] for place in places)
        if not (isinstance(prompt, list) and isinstance(output, list)):
            yield Row(line, columns, prompt, output, hashes)
            continue
        if len(prompt) != len(output):
            raise SuiteError(f"{columns[0]} has {len(prompt)} entries, and {columns[1]} {len(output)}", file, line)
        hashes = hashes if isinstance(hashes, list) and len(hashes) == len(prompt) else [None] * len(prompt)
        yield from (Row(line, columns, *each) for each in zip(prompt, output, hashes, strict=True))


def _objects(text: str, file: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, whether they stand on a line each or in an array."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            fields, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise SuiteError("what starts on this line is not one JSON object", file, line)
        yield line, fields


def _nested(value: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _table_rows(lines: Iterator[str], file: str, wanted: tuple[Columns, ...]) -> Iterator[Row]:
    above, delimiter, header, (columns, (prompt, output, hashes)) = _header(lines, file, wanted)
    others = [place for place in range(len(header)) if place not in (prompt, output)] or [prompt]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            if not any(map(str.strip, cells)) or cells == header:  # files that were joined repeat it
                continue
            if len(cells) <= max(prompt, output) or any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"this row has {len(cells)} cells, and the header {len(header)}")
            cells += [""] * (len(header) - len(cells))
            label = next(filter(None, (cells[place].strip() for place in others)), "")
            ids = None if hashes is None else cells[hashes]
            yield Row(above + rows.line_num, columns, cells[prompt], cells[output], ids, label)
    except csv.Error as error:
        raise SuiteError(str(error), file, above + rows.line_num) from None


_Found = tuple[Columns, tuple[int, int, int | None]]  # the names, and the places of those two and of the hashes


def _header(lines: Iterator[str], file: str, wanted: tuple[Columns, ...]) -> tuple[int, str, list[str], _Found]:
    """Its line, its delimiter and its cells."""
    widest: list[str] = []
    for line, content in enumerate(islice(lines, _HEADER_LINES), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([content[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            if found := _find(tuple(cells), wanted):
                return line, delimiter, cells, found
            widest = max(widest, cells, key=len)
    raise SuiteError(_not_found(widest, wanted), file, 1)


@lru_cache(16)
def _find(names: tuple[str, ...], wanted: tuple[Columns, ...]) -> _Found | None:
    for columns in wanted:
        prompt, output = (_place(names, name) for name in columns)
        if prompt is not None and output is not None and prompt != output:
            return columns, (prompt, output, _place(names, HASHES))
    return None


def _place(names: Sequence[str], name: str) -> int | None:
    """Of the one column that has this name, in any spelling unless that leaves several."""
    places = [place for place, each in enumerate(names) if plain_name(each) == plain_name(name)]
    places = places if len(places) == 1 else [place for place in places if names[place].strip() == name]
    return places[0] if len(places) == 1 else None


def plain_name(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _not_found(names: Sequence[str], wanted: tuple[Columns, ...]) -> str:
    expected = "; or ".join(" and ".join(pair) for pair in wanted)
    hint = "Name others with `trace_columns: [PROMPT, OUTPUT]`. " if wanted == _KNOWN else ""
    return f"expected CSV or JSON with the columns {expected}. {hint}Found: {', '.join(map(repr, names)):.400}"
