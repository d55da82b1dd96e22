"""The requests of a trace, without its failed ones and its rows of totals. Never imports torch."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from fabench.errors import SuiteError
from fabench.serving.files import read_text, remark
from fabench.serving.prefixes import PrefixCache
from fabench.serving.trace_rows import BURSTGPT, VLLM, Columns, Row, plain_name, trace_rows

MAX_MIB = 64
MAX_TOKENS = 2**24
# A count is whole, so three digits after a separator can only be thousands.
_COUNT = re.compile(r"\+?([0-9]{1,12}|[1-9][0-9]{0,2}(?:[,.'\u2019\s][0-9]{3}){1,3})(?:[.,]00?)?")
_DIGIT = re.compile("[0-9]")
_SCIENTIFIC = re.compile(r"\+?[0-9](?:[.,][0-9]{1,18})?[eE]\+?[0-9]{1,2}")
# These formats record a failed request with its prompt, and no output.
_OUTPUTS_OF_FAILURES = {plain_name(output) for _, output in (BURSTGPT, VLLM)}
_SUMMARY = re.compile(
    r"((\S{1,40}\s)?(sub-?)?totals?|sum|average|avg|mean|median|summe|gesamt(ergebnis)?|mittelwert|moyenne|promedio)"
    r"(\stokens|\s\(.{1,40}\))?[:.]?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(min(imum)?|max(imum)?|count|std(ev)?|p[0-9]{2}|[0-9]{2}%)[:.]?", re.IGNORECASE)


class TracedRequest(NamedTuple):
    prompt_tokens: int
    output_tokens: int


class Trace(NamedTuple):
    requests: list[TracedRequest]  # in the file's order
    cached: list[int]  # for each, the tokens of its prompt that an earlier prompt has left in the cache
    failed: int  # requests that were left out
    summaries: int  # rows of totals, averages and the like that were left out


def read_trace(path: Path, columns: Columns | None = None) -> list[TracedRequest]:
    return load_trace(path, columns).requests


def load_trace(path: Path, columns: Columns | None = None, prefix_caching: bool = False) -> Trace:
    """Logs what it leaves out. Raises `SuiteError` with the file and line."""
    rows = partial(trace_rows, read_text(path, "trace", MAX_MIB), str(path), columns)
    is_summary, prefixes = _summary_test(rows), PrefixCache()
    requests, failed, summaries = list[TracedRequest](), 0, 0
    unstamped: list[int] = []  # requests without a time or a number of their own, which may be totals
    request = None
    for row in rows():
        request = None
        try:
            if is_summary(row):
                summaries += 1
            elif (request := _request(row)) is None:
                failed += 1
            else:
                if row.label is not None and not _DIGIT.search(row.label):
                    unstamped.append(len(requests))
                requests.append(request)
                if prefix_caching:
                    prefixes.add(request.prompt_tokens, row.hashes)
        except ValueError as error:
            raise SuiteError(str(error), str(path), row.line) from None
    cached = prefixes.cached_tokens() if prefix_caching else [0] * len(requests)
    if (total := _total_among([*unstamped, -1] if request else unstamped, requests)) is not None:
        del requests[total], cached[total]
        summaries += 1
    counts = ((failed, "failed request"), (summaries, "summary row"))
    left_out = " and ".join(f"{count:,} {name}{'s' * (count > 1)}" for count, name in counts if count)
    if not requests:
        raise SuiteError("the trace has no requests" + (f", only {left_out}" if left_out else ""), str(path))
    if left_out:
        remark(f"{path}: read {len(requests):,} request{'s' * (len(requests) > 1)}, and left out {left_out}")
    return Trace(requests, cached, failed, summaries)


def _request(row: Row) -> TracedRequest | None:
    """None for one that failed."""
    prompt, output = _count(row.columns[0], row.prompt), _count(row.columns[1], row.output)
    has_failed = not prompt or (not output and plain_name(row.columns[1]) in _OUTPUTS_OF_FAILURES)
    return None if has_failed else TracedRequest(prompt, output)


def _summary_test(rows: Callable[[], Iterator[Row]]) -> Callable[[Row], bool]:
    """A word such as "Max" may also name a customer or a plan, and then it stands in many rows."""
    uses = cache(lambda: Counter(row.label for row in rows()))

    def is_summary(row: Row) -> bool:
        label = row.label or ""
        return bool(_SUMMARY.fullmatch(label) or (_STATISTIC.fullmatch(label) and uses()[label] == 1))

    return is_summary


def _total_among(indices: list[int], requests: list[TracedRequest]) -> int | None:
    """The one whose row is the sum of all other rows in both columns, whatever its label."""
    half = tuple(sum(column) / 2 for column in zip(*requests, strict=True))
    return next((index for index in indices if requests[index] == half), None) if len(requests) > 3 else None


def _count(name: str, cell: Any) -> int:
    text, count = str(cell).strip(), Decimal(-1)
    if _SCIENTIFIC.fullmatch(text):
        count = Decimal(text.replace(",", "."))
    elif not (isinstance(cell, float) and cell % 1) and (match := _COUNT.fullmatch(text)):
        count = Decimal(re.sub(r"\D", "", match[1]))
    if not 0 <= count <= MAX_TOKENS or count % 1:
        raise ValueError(f"{name}: expected a whole number from 0 to {MAX_TOKENS:,}; got {str(cell)[:60]!r}")
    return int(count)
