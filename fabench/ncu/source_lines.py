"""The hottest lines of one launch, from the source page that `ncu --csv --print-source cuda,sass` prints."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from fabench.ncu.launch_counters import NO_STALLS
from fabench.results import SourceLine

_Place = tuple[str, int, str]  # file, line and text

_HOTTEST = 8
# In a toolkit or a wheel. Their lines are mostly macros, which tell nothing.
_CUDA_HEADER = re.compile(r"/(targets/[^/]+|cuda(-[\d.]+|_runtime|_nvcc)?|cu\d+)/include/")
_SAMPLES = "# Samples"
_FAULTS = {
    "spills_pct": "L2 Theoretical Sectors Local",
    "conflicts_pct": "L1 Wavefronts Shared Excessive",
    "uncoalesced_pct": "L2 Theoretical Sectors Global Excessive",
}
# The page shortens some of the reasons' names.
_REASONS = {
    **{"long_sb": "long_scoreboard", "short_sb": "short_scoreboard", "dispatch": "dispatch_stall", "imc": "imc_miss"},
    **{"lg": "lg_throttle", "mio": "mio_throttle", "tex": "tex_throttle", "math": "math_pipe_throttle"},
    **{"no_inst": "no_instructions", "sleep": "sleeping"},
}


class _Row(NamedTuple):
    place: _Place
    figures: dict[str, int]
    instructions: dict[int, dict[str, int]]
    """The figures of each, by its address."""


def hottest_lines(page: str) -> tuple[SourceLine, ...]:
    """By their warp samples; and then the line with the most of each fault, if it is not among those."""
    places: dict[_Place, Counter[str]] = defaultdict(Counter)
    for place, figures in _with_callers(_rows(page)):
        places[place].update(figures)
    totals = sum(places.values(), Counter[str]())
    if not totals[_SAMPLES]:
        return ()
    ranked = sorted(places, key=lambda place: places[place][_SAMPLES], reverse=True)
    chosen = [place for place in ranked[:_HOTTEST] if places[place][_SAMPLES]]
    chosen += [max(ranked, key=lambda place: places[place][column]) for column in _FAULTS.values() if totals[column]]
    return tuple(_line(place, places[place], totals) for place in dict.fromkeys(chosen))


def _line(place: _Place, figures: Counter[str], totals: Counter[str]) -> SourceLine:
    reasons = {name.removeprefix("stall_"): number for name, number in figures.items() if name.startswith("stall_")}
    reasons.setdefault("warpgroup_arrive", figures[_SAMPLES] - sum(reasons.values()))  # which has no column
    stalls = {
        _REASONS.get(name, name): number for name, number in reasons.items() if number > 0 and name not in NO_STALLS
    }
    columns = {"samples_pct": _SAMPLES, **_FAULTS}
    shares = {field: round(100 * figures[name] / totals[name], 1) for field, name in columns.items() if totals[name]}
    file, line, text = place
    return SourceLine(
        file=file, line=line, text=text, stall=max(stalls, key=stalls.__getitem__, default=None), **shares
    )


def _with_callers(rows: list[_Row]) -> Iterator[tuple[_Place, dict[str, int]]]:
    """The page does not say who called a header's function. The kernel's last instruction is the best guess."""
    own = {address: row.place for row in rows if not _CUDA_HEADER.search(row.place[0]) for address in row.instructions}
    addresses = sorted(own)
    for place, figures, instructions in rows:
        if not (own and _CUDA_HEADER.search(place[0])):
            yield place, figures
            continue
        for address, part in instructions.items():
            file, line, text = own[addresses[max(bisect.bisect(addresses, address) - 1, 0)]]
            yield (file, line, f"[{PurePosixPath(place[0]).name}, inlined near] {text}"), part


def _rows(page: str) -> list[_Row]:
    """Those of source lines. ncu leaves the quotes in a line's text as they are, so the page is no valid CSV."""
    file, header = "", []
    rows: list[_Row] = []
    for row in page.split("\n"):
        fields = row.strip()[1:-1].split('","')
        if fields[0] == "File Path":
            file = fields[1]
        elif fields[0] == "Line No":
            header = fields
        elif len(fields) >= len(header) > 0:
            end = 2 + len(fields) - len(header)
            cells = zip(header[2:], fields[end:], strict=True)
            figures = {name: int(cell) for name, cell in cells if cell.isdigit() and "(" not in name}
            if fields[0].isdigit():
                text = '","'.join(fields[1:end]).strip().replace("<Unable to open source file>", "")
                rows.append(_Row((file, int(fields[0]), text), figures, {}))
            elif rows and fields[2].startswith("0x"):
                rows[-1].instructions[int(fields[2], 16)] = figures
    return rows
