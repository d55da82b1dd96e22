"""The hottest lines of one launch, from the source page that `ncu --csv --print-source cuda,sass` prints."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from fabench.ncu.launch_counters import NO_STALLS
from fabench.results import SourceLine

_Place = tuple[str, int, str]  # file, line and text

_HOTTEST = 8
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


def hottest_lines(page: str) -> tuple[SourceLine, ...]:
    """By their warp samples; and then the line with the most of each fault, if it is not among those."""
    places: dict[_Place, Counter[str]] = defaultdict(Counter)
    for place, figures in _rows(page):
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


def _rows(page: str) -> Iterator[tuple[_Place, dict[str, int]]]:
    """Those of source lines. ncu leaves the quotes in a line's text as they are, so the page is no valid CSV."""
    file, header = "", []
    for row in page.split("\n"):
        fields = row.strip()[1:-1].split('","')
        if fields[0] == "File Path":
            file = fields[1]
        elif fields[0] == "Line No":
            header = fields
        elif fields[0].isdigit() and len(fields) >= len(header) > 0:
            end = 2 + len(fields) - len(header)
            text = '","'.join(fields[1:end]).strip().replace("<Unable to open source file>", "")
            cells = zip(header[2:], fields[end:], strict=True)
            figures = {name: int(cell) for name, cell in cells if cell.isdigit() and "(" not in name}
            yield (file, int(fields[0]), text), figures
